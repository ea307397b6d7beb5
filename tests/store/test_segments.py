"""A store of several segments, and several stores as one, read like a store that was made whole."""

import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tailrace
from tailrace import StoreError
from tailrace.jobs.core.layers import choose_layers
from tailrace.jobs.core.store import Store
from tailrace.store import columns, summary
from tailrace.store.errors import OvertakenError
from tailrace.store.io.files import LocalFiles
from tests.store.making import (
    append,
    arguments,
    expected,
    fill,
    flip,
    make_store,
    segment_arguments,
    snapshot,
    values,
    write,
)

SIZES = [150, 1, 200, 64, 37]
N_ROWS = sum(SIZES)


def grown(path, sizes=SIZES, **changes):
    store = make_store(path, n_rows=sizes[0], **changes)
    for number, size in enumerate(sizes[1:]):
        append(store, size, shard_rows=64 * (1 + number % 2))
    return store


def other_store(path, first, n_rows, layers=(1, 2), **changes):
    """A store that holds what `grown` would from row `first`."""
    store = Store.create(path, **segment_arguments(first, n_rows, **changes))
    store.add_layers(layers)
    for index in store.pending():
        rows = store.shard_range(index)
        whole = {n: values(n, first + n_rows, store.d_model)[first:] for n in layers}
        store.write(index, {n: x[rows.start : rows.stop] for n, x in whole.items()})
    return store


@pytest.fixture(scope="module", params=["appended", "together"])
def store(tmp_path_factory, request):
    """Chunks of 16 rows, so that no later segment begins on the first one's grid."""
    path = tmp_path_factory.mktemp("store")
    if request.param == "appended":
        return Store(grown(path, d_model=1100).path)
    rest = other_store(path / "b", 351, 101, d_model=1100, compression="zstd")
    return tailrace.open([grown(path / "a", SIZES[:3], d_model=1100).path, rest])


@pytest.fixture(scope="module")
def want():
    return values(1, N_ROWS, 1100)


bound = st.none() | st.integers(-500, 500)
selections = (
    st.builds(slice, bound, bound, st.sampled_from([None, None, 3, -1]))
    | st.lists(st.integers(0, N_ROWS - 1), max_size=80)
    | st.integers(0, N_ROWS).map(lambda start: np.arange(start, N_ROWS))
)


@settings(max_examples=40)
@given(rows=selections)
def test_values_and_tables_are_those_of_one_store(store, want, rows):
    numbers = np.arange(N_ROWS)[rows]
    assert torch.equal(store.read(1, rows), want[numbers.copy()])
    assert store.read_rows(rows).to_pydict() == {
        "item": numbers.tolist(),
        "position": (numbers % 7).tolist(),
    }
    assert store.read_items(rows, ["id"]).to_pydict() == {"id": (numbers + 1000).tolist()}
    assert store.read_tokens(rows)["prompt"].to_pylist() == [[i, i + 1] for i in numbers]


@settings(max_examples=30)
@given(
    size=st.sampled_from([17, 64, 5000]),
    seed=st.none() | st.integers(0, 9),
    rows=st.sampled_from([slice(None), slice(77, 400), slice(160, 170), slice(None, None, -3)]),
    buffer_rows=st.sampled_from([1, 100, 10_000]),
)
def test_a_pass_has_each_row_once(store, want, size, seed, rows, buffer_rows):
    batches = list(store.batches(1, size, seed=seed, rows=rows, buffer_bytes=4400 * buffer_rows))
    assert all(len(numbers) == size for numbers, _ in batches[:-1])
    assert all(torch.equal(x, want[numbers]) for numbers, x in batches)
    order, chosen = torch.cat([n for n, _ in batches]).tolist(), np.arange(N_ROWS)[rows].tolist()
    assert order == chosen if seed is None else sorted(order) == sorted(chosen)


def test_parts_and_pickles_hold_the_same_rows(store, want):
    for part in map(pickle.loads, map(pickle.dumps, [*store.parts(), store])):
        rows = slice(part.first_row, part.first_row + part.n_rows)
        assert torch.equal(part.read(1), want[rows])
        assert part.rows["item"].to_pylist() == list(range(part.n_items))
        assert part.items["id"].to_pylist() == list(range(1000, 1000 + N_ROWS))[rows]
    assert part.fingerprint == store.fingerprint and store.verify() == []
    assert (store.info()["rows"], store.info()["complete"]) == (N_ROWS, True)


def test_an_append_changes_no_byte_and_no_earlier_reader(tmp_path):
    store = make_store(tmp_path)
    reader, before, fingerprint = pickle.dumps(store), snapshot(tmp_path), store.fingerprint
    assert len(store.items) == 150
    append(store, 10)
    assert before.items() <= snapshot(tmp_path).items()
    assert len(store.items) == 160 and store.fingerprint != fingerprint
    assert pickle.loads(reader).n_rows == 150 and store.part(0).fingerprint == fingerprint


def test_a_store_is_incomplete_until_its_input_ends(tmp_path):
    store = make_store(tmp_path, note={"line": 150}, ended=False)
    append(store, 10, note={"line": 160}, ended=False)
    store = Store(tmp_path)
    assert store.notes == [{"line": 150}, {"line": 160}] and store.pending() == {}
    assert not store.info()["complete"] and "its input has more" in store._repr_html_()
    for readout in (
        lambda: choose_layers(store),
        lambda: store.read(1),
        lambda: store.batches(1, 8),
        lambda: store.map(lambda rows, x: rows, name="rows"),
        store.to_xarray,
    ):
        with pytest.raises(StoreError, match="not complete"):
            readout()
    assert torch.equal(store.read(1, [155]), expected(store, 1)[[155]])
    store.finish()
    before = snapshot(tmp_path)
    Store(tmp_path).finish()
    assert snapshot(tmp_path) == before
    assert Store(tmp_path).info()["complete"] and choose_layers(Store(tmp_path)) == [1, 2]


def test_a_store_with_no_arrays_is_complete_once_finished(tmp_path):
    store = append(make_store(tmp_path, []), 5)
    assert not store.info()["complete"]
    store.finish()
    assert Store(tmp_path).info()["complete"] and store.verify() == []


def test_of_two_writers_only_one_gets_a_number(tmp_path):
    first, same, other = make_store(tmp_path), Store(tmp_path), Store(tmp_path)
    append(first, 70)
    assert same.add_segment(**segment_arguments(150, 70, shard_rows=128)).shard_rows == 64
    with pytest.raises(OvertakenError, match="other items"):
        other.add_segment(**segment_arguments(150, 9))
    assert Store(tmp_path).n_rows == same.n_rows == 220 and Store(tmp_path).verify() == []


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"identity": {"weights": "w2", "tokens": "last"}}, r'weights \("w1" there, "w2" now\)'),
        ({"identity": {"weights": "w1", "tokens": "all"}}, "tokens"),
        ({"dtype": "float16"}, "dtype"),
    ],
)
def test_another_model_or_other_settings_are_refused(tmp_path, changes, named):
    store, keywords = make_store(tmp_path / "a"), segment_arguments(150, 5, **changes)
    before = snapshot(store.path)
    with pytest.raises(StoreError, match=named):
        store.add_segment(**keywords)
    with pytest.raises(StoreError, match=named):
        tailrace.open([store, Store.create(tmp_path / "b", **keywords)])
    assert snapshot(store.path) == before


@pytest.mark.parametrize("number", [1, 2, 4])
def test_a_lost_segment_is_an_error_and_never_a_shorter_store(tmp_path, number):
    grown(tmp_path).finish()
    (folder,) = tmp_path.glob(f"segments/{number:06}-*")
    shutil.rmtree(folder)
    store = Store(tmp_path)
    assert store.n_rows == N_ROWS and not store.info()["complete"]
    assert {fault.file.split("/")[1] for fault in store.verify()} == {folder.name}
    for read in lambda: store.read(1), lambda: store.items, lambda: store.rows:
        with pytest.raises(StoreError, match=folder.name):
            read()


def test_so_is_a_lost_or_damaged_log(tmp_path):
    grown(tmp_path, SIZES[:4])
    for name in "000002.json", "000003.json":
        path = tmp_path / "log" / name
        content = path.read_bytes()
        for harm in Path.unlink, lambda path: flip(path, 90):
            harm(path)
            with pytest.raises(StoreError, match=f"log/{name} is (missing|damaged)"):
                Store(tmp_path)
            path.write_bytes(content)
    before = snapshot(tmp_path)
    (tmp_path / "log/000001.json").unlink()  # the second file repeats it
    store = Store(tmp_path)
    assert [fault.file for fault in store.verify()] == ["log/000001.json"]
    store.discard(store.verify())
    assert snapshot(tmp_path) == before
    with pytest.raises(StoreError, match="only segment 1"):
        Store(min(tmp_path.glob("segments/*")))


def test_opening_and_info_read_few_files_however_many_segments(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda fd: None)
    store = make_store(tmp_path, [1], n_rows=1, d_model=2, head=None)
    for _ in range(46):
        write(
            store,
            store.add_segment(**segment_arguments(store.n_rows, 1, 2, head=None)).first_row,
            [1],
        )
    store.finish()
    monkeypatch.setattr(summary, "MOST_LISTED", 8)
    calls = []
    for name in "open", "exists", "_entries":
        real = getattr(LocalFiles, name)
        monkeypatch.setattr(LocalFiles, name, lambda *a, real=real: calls.append(a) or real(*a))
    assert Store(tmp_path).info()["complete"] and len(calls) < 20
    assert list(store.unchecked_parts()) == []
    shutil.rmtree(max(tmp_path.glob("segments/*")))
    assert Store(tmp_path).info()["committed"] == 46


def test_a_head_has_the_tokens_of_every_segment(tmp_path):
    store, head = make_store(tmp_path), arguments()["head"]
    more = replace(
        head,
        tokens=torch.tensor([4, 8]),
        unembed=torch.stack([head.unembed[0] + 1, head.unembed[2]]),
    )
    append(store, 5, head=more)
    assert store.head.tokens.tolist() == [3, 4, 5, 8]
    assert torch.equal(store.head.unembed[[0, 2, 3]], head.unembed)
    assert torch.equal(store.head.unembed[1], head.unembed[0] + 1)


def test_columns_and_their_types_may_differ_by_segment(tmp_path):
    first = pa.table({"prompt": ["a"], "n": [1], "id": [7], "gone": [True]})
    second = pa.table({"prompt": ["b"], "n": [0.5], "id": ["x"], "source_file": ["two.csv"]})
    store = make_store(tmp_path, n_rows=1, items=first, provenance={"data": "one.csv"})
    append(store, 1, items=second, unhashed=["source_file"])
    assert store.items.to_pydict() == {
        "prompt": ["a", "b"],
        "n": [1.0, 0.5],
        "id": ["7", "x"],
        "gone": [True, None],
        "source_file": ["one.csv", "two.csv"],
    }
    assert store.read_items([1], ["gone", "prompt"]).to_pylist() == [{"gone": None, "prompt": "b"}]
    assert store.columns == store.items.column_names == store.info()["columns"]


def test_large_columns_get_wide_offsets(tmp_path, monkeypatch):
    items = pa.table({"prompt": ["a" * 60], "choices": [["b" * 60]], "id": ["x"]})
    store = append(make_store(tmp_path, n_rows=1, items=items), 1, items=items)
    monkeypatch.setattr(columns, "WIDE_BYTES", 100)
    assert store.items.to_pylist() == 2 * items.to_pylist()
    assert store.items.schema.types == [
        pa.large_string(),
        pa.large_list(pa.large_string()),
        pa.string(),
    ]


def test_labels_extend_to_appended_items_and_never_change(tmp_path):
    store = make_store(tmp_path, n_rows=3)
    store.add_labels({"id": [1000, 1002], "lie": [True, False]})
    append(store, 2)
    assert store.items["lie"].to_pylist() == [True, None, False, None, None]
    with pytest.raises(StoreError, match="holds bool"):
        store.add_labels({"id": [1003], "lie": ["yes"]})
    assert store.add_labels({"id": [1000, 1003], "Lie": [True, False]}) == ["lie"]
    assert store.add_labels({"id": [1000, 1003], "lie": [True, False]}) == []
    for changed in {"id": [1003], "lie": [True]}, {"id": [1001], "lie": [True]}:
        with pytest.raises(StoreError, match="already have a column 'lie'"):
            store.add_labels(changed)
    append(store, 1, items=pa.table({"prompt": ["p5"], "id": [1005], "lie": [True]}))
    assert Store(tmp_path).items["lie"].to_pylist() == [True, None, False, False, None, True]
    assert store.part(1).items["lie"].to_pylist() == [False, None] and store.verify() == []


def test_stores_as_one_name_their_items_and_keep_their_own_labels(tmp_path):
    a = make_store(tmp_path / "a,1", n_rows=2)
    b = other_store(
        tmp_path / "b", 2, 2, [2, 3], items=pa.table({"prompt": ["x", "y"], "id": [1000, 5]})
    )
    both = tailrace.open([a.path, tmp_path / "b"])
    assert both.layers == [2] and both.items["store"].to_pylist() == [a.path] * 2 + [b.path] * 2
    with pytest.raises(StoreError, match="several captures have the id '1000'"):
        both.add_labels({"id": [1000], "y": [1]})
    assert both.add_labels({"item": [1, 2], "y": [10, 20]}) == ["y"]
    assert [Store(each.path).items["y"].to_pylist() for each in (a, b)] == [[None, 10], [20, None]]
    assert both.items["y"].to_pylist() == [None, 10, 20, None]
    assert tailrace.open(a.path).n_rows == 2
    shutil.copytree(a.path, tmp_path / "copy")
    assert tailrace.open(f"{tmp_path}/copy,{b.path}").fingerprint == both.fingerprint
    with pytest.raises(StoreError, match="count twice"):
        tailrace.open([both, tmp_path / "copy"])
    with pytest.raises(StoreError, match="not one whole store"):
        both.add_segment(**segment_arguments(4, 1))


def commit_rows(store, **options):
    """Commit what is lacking, and return the rows that were computed."""
    results, computed = store.row_results("mine", {"k": 1}, **options), []
    for unit in sorted(set(range(results.n_units)) - results.committed()):
        rows = results.rows(unit)
        results.commit(unit, pa.table({"row": rows, "x": store.read(1, rows)[:, 0].numpy()}))
        computed += rows
    return computed


@pytest.mark.parametrize("elsewhere", [False, True])
def test_results_by_row_extend_and_results_of_the_whole_are_new(tmp_path, elsewhere):
    store, out = make_store(tmp_path / "a"), tmp_path / "out" if elsewhere else None
    store.results("whole", {})
    assert commit_rows(store, unit_rows=100, out=out) == list(range(150))
    append(store, 70)
    assert not store.find_row_results("mine", out=out).complete
    assert commit_rows(store, out=out) == list(range(150, 220))
    found = pickle.loads(pickle.dumps(Store(store.path).find_row_results("mine", out=out)))
    assert found.complete and found.read()["row"].to_pylist() == list(range(220))
    assert np.array_equal(found.read()["x"], expected(store, 1)[:, 0])
    assert np.array_equal(
        found.locate(np.array([99, 100, 150, 219])), [[0, 1, 2, 3], [99, 0, 0, 5]]
    )
    with pytest.raises(StoreError, match="another store"):
        store.results("whole", {})


def test_stores_as_one_share_their_results_by_row(tmp_path):
    a, b = make_store(tmp_path / "a"), other_store(tmp_path / "b", 150, 20)
    commit_rows(b)
    assert commit_rows(tailrace.open([a, b])) == list(range(150)) and commit_rows(a) == []
    table = tailrace.open([b, a]).find_row_results("mine").read()
    assert table["row"].to_pylist() == list(range(170))
    assert np.array_equal(table["x"], values(1, 170)[:, 0].roll(20))


def test_a_map_computes_only_the_appended_rows(tmp_path):
    store, seen = make_store(tmp_path), []

    def first(rows, x):
        seen.extend(rows.tolist())
        return {"row": rows, "x": x[:, 0]}

    store.map(first, name="first", layers=1, version=1)
    store.map(first, name="some", layers=1, rows=[9, 3], version=1)
    append(store, 70)
    with pytest.raises(StoreError, match="not complete"):
        store.mapped("first")
    seen.clear()
    result = store.map(first, name="first", layers=1, version=1)
    assert store.map(first, name="some", layers=1, rows=[9, 3], version=1).array(
        "row"
    ).tolist() == [9, 3]
    assert seen == list(range(150, 220))
    for table in result.details, store.mapped("first").details, pq.read_table(result.path):
        assert table["row"].to_pylist() == list(range(220))
        assert np.array_equal(table["x"], expected(store, 1)[:, 0])
    store.map(first, name="late", layers=1, rows=[200, 3], version=1)
    assert append(store, 5).mapped("late").array("row").tolist() == [200, 3]
    flip(max(Path(result.path).glob("segments/*/0*.parquet")), 20)
    assert [fault.file[:23] for fault in store.verify()] == ["results/first/segments/"]


def test_a_map_that_may_depend_on_all_rows_is_not_extended(tmp_path):
    store = make_store(tmp_path / "a")

    def places(rows, x):
        return store.read_rows(rows)

    def shares(rows, x):
        return rows / store.n_rows

    store.map(places, name="places"), store.map(shares, name="shares")
    append(store, 10)
    assert store.map(places, name="places").details.equals(store.rows)
    with pytest.raises(StoreError, match="other settings: stores"):
        store.map(shares, name="shares")
    both = tailrace.open([other_store(tmp_path / "b", 160, 7), store])
    assert both.map(lambda rows, x: rows, name="rows").array().tolist() == list(range(167))
    assert both.mapped("rows").path.startswith(f"{tmp_path}/b/results/rows+")


def test_a_released_store_is_appended_to_and_none_of_its_bytes_changes(tmp_path):
    path = shutil.copytree(Path(__file__).parent / "version_1/mapped", tmp_path / "store")
    store, before = Store(path), snapshot(path)
    append(store, 30)
    store = fill(Store(path))
    result = store.map(lambda rows, x: x[:, 0] * (rows >= 70), name="first", layers=3, version="1")
    assert np.array_equal(result.array(), expected(store, 3)[:, 0].float())  # old rows were kept
    assert store.items["honest"].null_count == 99 and store.verify() == []
    assert before.items() < snapshot(path).items()
