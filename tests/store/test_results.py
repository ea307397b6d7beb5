"""What is added to a store after its capture: results and labels."""

import errno
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tailrace.jobs.core.store import Store
from tailrace.store.errors import StoreError
from tests.store.making import make_store, snapshot


@pytest.fixture
def store(tmp_path):
    return make_store(tmp_path / "store", [1])


def part(*values):
    return pa.table({"x": pa.array(values)})


def test_parts_are_kept_once_and_read_in_order(store):
    results = store.results("mine", {"layers": (1, 2), "k": float("nan")})
    for unit, table in (10**9, part(3)), (2, part(None)), (0, part(1, 2)), (0, part(9)):
        results.commit(unit, table)
    again = pickle.loads(pickle.dumps(store.results("mine", {"k": float("nan"), "layers": [1, 2]})))
    assert again.committed() == {0, 2, 10**9}
    assert again.read()["x"].to_pylist() == [1, 2, None, 3]
    assert again.read([10**9, 0])["x"].to_pylist() == [1, 2, 3]
    assert pq.read_table(results.path).num_rows == 4
    with pytest.raises(StoreError, match=r"00000001\.parquet is missing"):
        again.read(range(3))


def test_results_of_other_settings_or_another_store_are_refused(store, tmp_path):
    store.results("mine", {"k": 1}, out=tmp_path / "out")
    with pytest.raises(StoreError, match=r"other settings: k \(1 there, 2 now\)"):
        store.results("mine", {"k": 2}, out=tmp_path / "out")
    other = make_store(tmp_path / "other", [], identity={"weights": "w2", "tokens": "last"})
    with pytest.raises(StoreError, match="another store: weights"):
        other.results("mine", {"k": 1}, out=tmp_path / "out")
    with pytest.raises(StoreError, match="is not empty"):
        store.results("mine", {}, out=tmp_path)


@pytest.mark.parametrize("name", ["", "..", "../up", "a/b", ".hidden", "a\nb"])
def test_a_name_cannot_leave_the_results_folder(store, name):
    with pytest.raises(StoreError, match="cannot name results"):
        store.results(name, {})


@pytest.mark.parametrize("harm", [lambda a, b: os.truncate(b, 40), shutil.copy])
def test_a_harmed_part_does_not_count(store, harm):
    results = store.results("mine", {})
    results.commit(0, part(0))
    results.commit(1, part(1))
    harm(*sorted(Path(results.path).glob("*.parquet")))
    assert results.committed() == {0}
    assert [fault.file for fault in store.verify()] == ["results/mine/00000001.parquet"]
    with pytest.raises(StoreError, match=r"00000001\.parquet is"):
        results.read()
    results.commit(1, part(1))
    assert results.read()["x"].to_pylist() == [0, 1]


def test_scores_are_whole_or_an_error(store):
    with pytest.raises(StoreError, match="Capture its last layer"):
        store.scores()
    scores = store.results("scores", {})
    scores.commit(0, part(0))
    scores.commit(2, part(2))
    with pytest.raises(StoreError, match="lacks some scores"):
        store.scores()
    assert [(fault.shard, fault.problem) for fault in store.verify()] == [(1, "missing")]
    scores.commit(1, part(1))
    assert store.scores()["x"].to_pylist() == [0, 1, 2]


def test_a_read_only_store_is_read_and_its_results_go_to_out(store, tmp_path):
    store.results("old", {}).commit(0, part(7))
    before, real_open = snapshot(store.path), Path.open

    def guarded(path, mode="r", *args):  # permissions would not stop root
        if "r" not in mode and str(path).startswith(store.path):
            raise OSError(errno.EROFS, "Read-only file system")
        return real_open(path, mode, *args)

    with mock.patch.object(Path, "open", guarded):
        store = Store(store.path)
        assert store.verify() == []
        assert store.results("old", {}).read().equals(part(7))
        with pytest.raises(StoreError, match=r"read-only.*\n.*out="):
            store.results("new", {})
        store.results("new", {}, out=tmp_path / "out").commit(0, part(1))
    assert snapshot(store.path) == before


def test_labels_join_by_id_and_change_no_committed_byte(store):
    before, fingerprint = snapshot(store.path), store.fingerprint
    assert store.items.column_names == ["prompt", "id"]
    labels = {"id": ["1002", "1000"], "lie": [True, False], "prompt": ["p2", "p0"]}
    assert store.add_labels(labels) == ["lie"]
    assert store.add_labels(labels) == []
    assert store.add_labels([{"item": 1}, {"item": 2, "grade": 0.5}]) == ["grade"]
    for opened in store, Store(store.path):
        assert opened.items["lie"].to_pylist() == [False, None, True] + [None] * 147
        assert opened.items["grade"].to_pylist() == [None, None, 0.5] + [None] * 147
    assert before.items() <= snapshot(store.path).items()
    assert make_store(store.path, [1]).fingerprint == fingerprint
    assert store.verify() == []


def test_labels_of_items_that_were_not_captured_are_counted(store):
    with pytest.warns(UserWarning, match="2 of 3 labels match no item, such as prompt 'q'"):
        store.add_labels(pa.table({"prompt": ["q", "p1", None], "y": [1, 2, 3]}), on="prompt")
    assert store.items["y"].to_pylist() == [None, 2] + [None] * 148


@pytest.mark.parametrize(
    ("labels", "on", "message"),
    [
        ({"id": [1000, 1000], "y": [1, 2]}, "id", "twice"),
        ({"id": [1], "y": [1]}, "id", "no label matches"),
        ({"id": [1000], "prompt": ["other"]}, "id", "already have a column 'prompt'"),
        ({"key": [1000], "y": [1]}, None, "the labels have no column to join on"),
        ({"key": [1000], "y": [1]}, "key", "the items have no column 'key'"),
        ({"id": [1000]}, "id", "no labels"),
        ({"item": range(1, 151), "y": range(150)}, None, "count from 1"),
        ({"id": [1000], "Prompt": ["other"]}, "id", "already have a column 'prompt'"),
        ({"id": [[1000]], "y": [1]}, "id", "cannot join"),
        ([1, 2], "id", "not a table"),
        ("labels.csv", "id", "not a table"),
    ],
)
def test_bad_labels_add_nothing(store, labels, on, message):
    with pytest.raises(StoreError, match=message):
        store.add_labels(labels, on=on)
    assert not Path(store.path, "labels").exists()


def test_labels_added_at_once_are_all_kept(store):
    def add(number):
        Store(store.path).add_labels({"item": [0], f"y{number}": [number]})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(4)))
    assert [store.items[f"y{number}"][0].as_py() for number in range(4)] == [0, 1, 2, 3]


def test_labels_are_never_joined_on_a_guess_or_by_position(tmp_path):
    items = {"prompt": ["a", "b", "a"], "kind": ["x", "x", "y"]}
    store = make_store(tmp_path / "no", n_rows=3, items=pa.table(items | {"No": [7, 5, 6]}))
    labels = {"no ": [5, 6, 7], "Kind": ["x", "y", "x"], "y": [50, 60, 70]}
    with pytest.raises(StoreError, match=r"no column to join on.*\n.*pass on='No'"):
        store.add_labels(labels)
    assert store.add_labels(labels, on="No") == ["y"]
    assert store.items["y"].to_pylist() == [70, 50, 60]
    assert store.info()["columns"] == ["prompt", "kind", "No", "y"]

    store = make_store(tmp_path / "repeats", n_rows=3, items=pa.table(items))
    frame = store.items.to_pandas().assign(y=[1, 2, 3])
    for unsafe in ({"y": [1, 2, 3]}, frame.iloc[[1, 0, 2]]):
        with pytest.raises(StoreError, match="no column to join on"):
            store.add_labels(unsafe)
    assert store.add_labels(frame) == ["y"]
    assert store.items["y"].to_pylist() == [1, 2, 3]


def test_labels_join_on_the_prompt_in_any_order(store):
    assert store.add_labels({"Prompt": ["p2", "p0"], "y": [2, 0]}) == ["y"]
    assert store.items["y"].to_pylist()[:3] == [0, None, 2]


def test_an_item_column_with_two_meanings_is_refused(tmp_path):
    items = pa.table({"prompt": ["a", "b", "c"], "item": [2, 0, 1]})
    store, labels = make_store(tmp_path, n_rows=3, items=items), {"item": [0], "y": [True]}
    with pytest.raises(StoreError, match="own column 'item'"):
        store.add_labels(labels)
    store.add_labels(labels, on="item")
    assert store.items["y"].to_pylist() == [None, True, None]
