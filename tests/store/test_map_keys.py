"""`store.map` reuses results only while everything that decides them is the same."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tailrace
from tailrace import InputError, StoreError
from tests.store.making import expected, fill, make_store

RELEASED = Path(__file__).parent / "version_1" / "mapped"


@pytest.fixture
def store(tmp_path):
    return make_store(tmp_path / "store")


def test_the_labels_that_a_function_reads_are_in_the_key(store):
    def graded(rows, x):
        return store.items["grade"].take(rows.numpy())

    def everything(rows, x):
        return store.items.take(rows.numpy())

    store.add_labels({"item": [0], "grade": [1]})
    store.map(graded, name="graded"), store.map(everything, name="everything")
    store.add_labels({"item": [0], "other": [2]})
    assert store.map(graded, name="graded").array()[0] == 1
    with pytest.raises(StoreError, match="other settings: stores"):
        store.map(everything, name="everything")

    shutil.rmtree(Path(store.path, "labels"))
    store.add_labels({"item": [0], "grade": [5]})
    with pytest.raises(StoreError, match="other settings: stores"):
        store.map(graded, name="graded")


def test_so_are_the_layers_that_it_looks_up(store):
    def last(rows, x):
        return store.read(store.layers[-1], rows)[:, 0]

    store.map(last, name="last", layers=1)
    store.add_layers([3])
    with pytest.raises(StoreError, match="other settings: stores"):
        fill(store).map(last, name="last", layers=1)


def test_a_model_counts_by_its_weights_and_not_by_what_it_has_run(store, checkpoint):
    def using(model):
        return lambda rows, x: model.residuals([[5]], 1)[0]

    model = tailrace.load(checkpoint())
    for _ in range(2):
        store.map(using(model), name="mine", rows=[0])
    with pytest.raises(StoreError, match="other settings: function"):
        store.map(using(tailrace.load(checkpoint(seed=1))), name="mine", rows=[0])


def test_results_open_without_their_function_once_complete(store):
    result = store.map(lambda rows, x: rows, name="rows", rows=slice(9, 99), size=16)
    assert store.mapped("rows").array().tolist() == list(range(9, 99))
    max(Path(result.path).glob("*.parquet")).unlink()
    with pytest.raises(StoreError, match="not complete"):
        store.mapped("rows")
    with pytest.raises(InputError, match="size is 'many'"):
        store.map(lambda rows, x: rows, name="other", size="many")


def test_results_that_the_release_saved_open_and_resume(tmp_path):
    """Tailrace 0.2.0 wrote this store, and mapped `x[:, 0]` over it. Never make it again."""
    store = tailrace.open(shutil.copytree(RELEASED, tmp_path / "store"))
    values = expected(store, 3)[:, 0].float()
    np.testing.assert_array_equal(store.mapped("first").array(), values)
    Path(store.path, "results/first/00000001.parquet").unlink()
    with pytest.raises(StoreError, match="not complete"):
        store.mapped("first")
    resumed = store.map(lambda rows, x: x[:, 0], name="first", layers=3, version="1")
    np.testing.assert_array_equal(resumed.array(), values)
    assert store.verify() == []
