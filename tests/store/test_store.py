"""Making, writing and reading a store that nothing has harmed."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.jobs.core.store import Store
from tailrace.store import tables
from tailrace.store.errors import StoreError
from tailrace.store.io.files import check_space
from tailrace.store.zarr import array
from tests.store.making import arguments, expected, fill, make_store, snapshot, write

N_ROWS = 333


@pytest.fixture(scope="module", params=[None, "zstd"])
def store(tmp_path_factory, request):
    """Several chunks a shard, several pieces a read, and ragged ends."""
    options = {"n_rows": N_ROWS, "d_model": 2000, "shard_rows": 128, "compression": request.param}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(array, "PIECE_BYTES", 400_000)
        store = make_store(tmp_path_factory.mktemp("store"), [1], **options)
        yield store, expected(store, 1)


bound = st.none() | st.integers(-400, 400)
selections = (
    st.builds(slice, bound, bound, st.sampled_from([None, None, 3, -1]))
    | st.lists(st.integers(0, N_ROWS - 1), max_size=80)
    | st.permutations(range(16, 64))
    | st.integers(0, N_ROWS).map(lambda start: np.arange(start, N_ROWS))
    | st.integers(1, 9).map(lambda step: np.arange(N_ROWS) % step == 0)
)


@settings(max_examples=150)
@given(rows=selections)
def test_reading_is_numpy_indexing(store, rows):
    store, want = store
    assert np.array_equal(store.read(1, rows), want.numpy()[rows])


def test_rows_may_be_any_kind_of_array(store):
    store, want = store
    for kind in list, tuple, np.uint16, torch.tensor, pa.array, lambda r: pa.chunked_array([r]):
        assert torch.equal(store.read(1, kind([5, 0, 5, 332])), want[[5, 0, 5, 332]])


@pytest.mark.parametrize("rows", [[N_ROWS], [-1], range(330, 340), [1.5], [[1]], [True], 3, "1"])
def test_bad_rows_are_refused(store, rows):
    with pytest.raises(StoreError, match="row"):
        store[0].read(1, rows)


def test_a_shard_of_more_chunks_than_one_system_call_takes(tmp_path):
    store = make_store(tmp_path, [1], n_rows=64 * 600, d_model=2, shard_rows=64 * 600)
    assert torch.equal(store.read(1), expected(store, 1))


def test_added_layers_leave_the_rest_alone(tmp_path):
    store = make_store(tmp_path, [10, 2])
    reader, before = Store(tmp_path), snapshot(tmp_path)
    with pytest.raises(StoreError, match="no layer 7; it has 2, 10"):
        reader.read(7)
    store.add_layers([2, 7])
    write(store, 1, [7])
    assert store.pending() == {0: [7], 2: [7]}
    assert store.pending([2, 9]) == {0: [9], 1: [9], 2: [9]}
    assert (store.info()["committed"], store.info()["complete"]) == (7, False)
    fill(store)
    assert reader.layers == [2, 7, 10]
    assert torch.equal(reader.read(7), expected(store, 7))
    assert before.items() <= snapshot(tmp_path).items()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"identity": {"weights": "w2", "tokens": "last"}}, r'weights \("w1" there, "w2" now\)'),
        ({"identity": {"weights": "w1", "tokens": "last", "pool": "mean"}}, "pool"),
        ({"dtype": "bfloat16"}, "dtype"),
        ({"n_rows": 149}, "n_rows"),
        ({"compression": "zstd"}, "compression"),
        ({"items": arguments()["items"].set_column(1, "id", [range(150)])}, "column 'id'"),
    ],
)
def test_another_capture_cannot_mix_in(tmp_path, changes, named):
    make_store(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(StoreError, match=named):
        Store.create(tmp_path, **arguments(**changes))
    assert snapshot(tmp_path) == before


def test_a_resumed_store_keeps_its_own_layout(tmp_path):
    make_store(tmp_path, compression="lz4")
    again = Store.create(tmp_path, **arguments(shard_rows=256, provenance={"model": "copy"}))
    assert (again.shard_rows, again.compression, again.pending()) == (64, "lz4", {})
    assert again.provenance == {"model": "tiny"}


def test_of_racing_captures_one_kind_wins(tmp_path):
    def capture(number):
        try:
            identity = {"weights": number % 2}
            return make_store(tmp_path, identity=identity, shard_rows=64 * (1 + number)).identity
        except StoreError as error:
            assert "holds another capture" in str(error)

    with ThreadPoolExecutor(6) as pool:
        winners = [identity for identity in pool.map(capture, range(6)) if identity]
    assert winners == [Store(tmp_path).identity] * 3
    assert Store(tmp_path).verify() == []


@pytest.mark.parametrize("name", ["notes.txt", "items.parquet", "activations.zarr/old"])
def test_a_folder_with_other_files_is_refused(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    assert not Store.exists(tmp_path)
    with pytest.raises(StoreError, match="not a store and is not empty"):
        Store.create(tmp_path, **arguments())
    with pytest.raises(StoreError, match="not a folder"):
        Store.create(tmp_path / name, **arguments())
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compression": "zip"}, "zstd or lz4"),
        ({"shard_rows": 100}, "multiple of 64"),
        ({"items": pa.table({"meta": pa.array([{}] * 150)})}, "column 'meta'"),
    ],
)
def test_bad_arguments_leave_nothing_behind(tmp_path, changes, message):
    with pytest.raises(StoreError, match=message):
        Store.create(tmp_path / "new", **arguments(**changes))
    assert not (tmp_path / "new").exists()


def test_values_are_never_narrowed(tmp_path):
    store = Store.create(tmp_path / "a", **arguments(n_rows=1, d_model=3, dtype="bfloat16"))
    store.add_layers([0])
    x = torch.tensor([[19_000 * 8, -3e38, 1e-38]])  # none of them fits float16
    with pytest.raises(StoreError, match=r"takes bfloat16 \[1, 3\], but layer 0 is float32"):
        store.write(0, {0: x})
    store.write(0, {0: x.bfloat16()})
    assert torch.equal(store.read(0), x.bfloat16())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_a_value_that_is_not_finite_is_an_error(tmp_path, dtype, value):
    store = Store.create(tmp_path, **arguments(dtype=dtype, d_model=23))
    store.add_layers([1, 2])
    for row, column in (0, 0), (9, 11), (21, 22):
        x = expected(store, 2)[128:]
        x[row, column] = float(value)
        with pytest.raises(StoreError, match=f"layer 2 is not finite at row {128 + row}"):
            store.write(2, {1: expected(store, 1)[128:], 2: x})
    assert store.pending()[2] == [1, 2]


def test_a_strided_tensor_is_stored_by_value(tmp_path):
    store = Store.create(tmp_path, **arguments(n_rows=64))
    store.add_layers([1])
    store.write(0, {1: expected(store, 1).T.contiguous().T.requires_grad_()})
    assert torch.equal(store.read(1), expected(store, 1))


def test_rows_are_written_in_batches_and_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "GROUP_ROWS", 32)
    whole = arguments()["rows"]
    sizes = [0, 5, 27, 70, 1, 47]
    ends = np.cumsum(sizes)
    batch = whole.to_batches()[0]
    rows = (batch.slice(end - size, size) for size, end in zip(sizes, ends, strict=True))
    store = Store.create(tmp_path, **arguments(rows=rows))
    assert store.rows.equals(whole)
    for chosen in slice(30, 97), slice(0, 0), [149, 0, 64, 0], slice(None, None, -7):
        assert store.read_rows(chosen).equals(whole.take(np.arange(150)[chosen]))
    assert store.read_rows([8], ["position"]).to_pylist() == [{"position": 1}]
    with pytest.raises(StoreError, match="no column 'role'"):
        store.read_rows([8], ["role"])


def test_too_few_rows_are_not_published(tmp_path):
    with pytest.raises(StoreError, match="must have 150 rows"):
        Store.create(tmp_path, **arguments(rows=arguments()["rows"][:149]))
    assert not (tmp_path / "rows.parquet").exists()


def test_a_store_pickles_as_its_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = make_store("relative")
    assert len(store.items) == 150
    data = pickle.dumps(store)
    monkeypatch.chdir("/")
    assert len(data) < 300
    assert torch.equal(pickle.loads(data).read(1), expected(store, 1))
    shutil.move(tmp_path / "relative", tmp_path / "moved")
    assert Store(tmp_path / "moved").verify() == []
    with pytest.raises(StoreError, match="there is no store at"):
        pickle.loads(data)


def test_space_is_checked_before_the_folder_exists(tmp_path):
    check_space(tmp_path / "a/b", 1000)
    with pytest.raises(StoreError, match=r"needs 9000 TB more, and its disk has .* free"):
        check_space(tmp_path / "a/b", 9 * 10**15)
    assert not (tmp_path / "a").exists()


def test_the_notebook_display_keeps_text_as_text(tmp_path):
    page = make_store(tmp_path, provenance={"model": "<script>x</script>"})._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert ">complete<" in page
