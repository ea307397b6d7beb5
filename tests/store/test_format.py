"""The bytes on disk: what other readers make of them, and what later releases must."""

import json
import os
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorstore
import torch
import zarr

import tailrace.store.zarr_bfloat16  # noqa: F401
from tailrace.jobs.core.store import Store
from tailrace.store.errors import StoreError
from tests.store.making import (
    arguments,
    expected,
    fill,
    flip,
    make_store,
    segment_arguments,
    shard,
    snapshot,
    write,
)

VERSION_1 = Path(__file__).parent / "version_1"


@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_other_readers_get_the_values(tmp_path, dtype, compression):
    store = make_store(tmp_path, d_model=1100, dtype=dtype, compression=compression)
    assert store.layout.chunk_rows < store.shard_rows
    want = expected(store, 2)
    assert store.read(2).dtype == want.dtype
    assert torch.equal(store.read(2), want)
    group = zarr.open_group(tmp_path / "activations.zarr", mode="r")
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}/activations.zarr/resid/2/"}
    for array in group["resid/2"], tensorstore.open(spec).result():
        assert np.asarray(array[:]).dtype.name == dtype
        assert np.array_equal(np.asarray(array[:], np.float32), want.float())
        assert np.array_equal(np.asarray(array[70:131], np.float32), want[70:131].float())
    assert sorted(group["resid"].array_keys()) == ["1", "2"]
    assert group.attrs["provenance"] == {"model": "tiny"}
    assert group["head/tokens"][:].tolist() == [3, 5, 8]
    assert pq.read_table(tmp_path / "items.parquet").equals(store.items)


def test_other_readers_see_nan_where_nothing_is_committed(tmp_path):
    store = Store.create(tmp_path, **arguments())
    store.add_layers([1])
    write(store, 1, [1])
    x = zarr.open_array(tmp_path / "activations.zarr/resid/1", mode="r")[:]
    assert np.isnan(x).all(1).tolist() == [not 64 <= row < 128 for row in range(150)]


@pytest.mark.parametrize("changes", [{}, {"norm_bias": None, "softcap": None}, "empty"])
def test_the_head_comes_back(tmp_path, changes):
    head = arguments(dtype="bfloat16")["head"]
    if changes == "empty":
        changes = {"tokens": head.tokens[:0], "unembed": head.unembed[:0]}
    head = type(head)(**vars(head) | changes)
    store = make_store(tmp_path, head=head)
    for field in fields(head):
        ours, theirs = getattr(store.head, field.name), getattr(head, field.name)
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        else:
            assert ours == theirs
    assert store.verify() == []


def version_1_arguments(compression):
    return arguments(70, 4, "bfloat16", compression=compression)


@pytest.mark.parametrize("name", ["plain", "zstd", "lz4"])
def test_a_store_of_version_1_opens_and_resumes(tmp_path, name):
    """Commit 41e3029 wrote these stores. Never make them again."""
    compression = None if name == "plain" else name
    path = shutil.copytree(VERSION_1 / name, tmp_path / "store")
    before = snapshot(path)
    store = Store(path)
    assert store.verify() == []
    assert torch.equal(store.read(3), expected(store, 3))
    assert store.items.slice(1, 1).to_pylist() == [{"prompt": "p1", "id": 1001, "honest": True}]
    assert store.rows["position"].to_pylist() == [row % 7 for row in range(70)]
    assert torch.equal(store.head.unembed, version_1_arguments(None)["head"].unembed)
    assert store.scores().to_pydict() == {"item": [0, 1], "scores": [[0.5], [1.5]]}
    assert Store.create(path, **version_1_arguments(compression)).pending() == {}
    assert snapshot(path) == before
    os.truncate(shard(store, 3, 1), shard(store, 3, 1).stat().st_size - 1)
    assert store.pending() == {1: [3]}
    assert torch.equal(fill(store).read(3), expected(store, 3))
    flip(shard(store, 3, 0), 30)
    assert [fault.problem for fault in store.verify()] == ["damaged"]


Z = "blocks.0.attn.hook_z"


def make_version_2(path):
    """Three segments of two inputs, with a site, labels that were extended, and a map."""
    store = Store.create(path, **arguments(70, 4, "bfloat16", note={"data": "a"}, ended=False))
    store.add_segment(**segment_arguments(70, 5, 4, "bfloat16", head=None, note={"data": "a"}))
    store.add_labels({"item": [1], "honest": [True]})
    store.add_segment(**segment_arguments(75, 3, 4, "bfloat16", head=None, note={"data": "b"}))
    store.add_labels({"item": [77], "honest": [False]})
    store.add_sites({3: [4], Z: [2, 2]})
    for index in store.pending():
        rows = store.shard_range(index)
        x = expected(store, 3)[rows.start : rows.stop]
        store.write(index, {3: x, Z: -x.view(-1, 2, 2)})
    store.finish()
    store.map(lambda rows, x: x[:, 0], name="first", layers=3, version="1")
    return store


def test_a_store_of_version_2_opens_resumes_and_grows(tmp_path):
    """`make_version_2` wrote this store when the format was new. Never make it again."""
    path = shutil.copytree(VERSION_1.with_name("version_2"), tmp_path / "store")
    store, before = Store(path), snapshot(path)
    want = expected(store, 3)
    assert (
        store.verify() == [] and store.info()["complete"] and store.info()["inputs"] == ["a", "b"]
    )
    assert torch.equal(store.read(3), want) and torch.equal(store.read(Z), -want.view(78, 2, 2))
    assert torch.equal(store.head.unembed, version_1_arguments(None)["head"].unembed)
    assert store.rows["item"].to_pylist() == list(range(78))
    assert store.items["honest"].to_pylist() == [None, True, *[None] * 75, False]
    assert np.array_equal(store.mapped("first").array(), want[:, 0].float())
    store.add_segment(**segment_arguments(78, 1, 4, "bfloat16"))
    assert Store(path).pending() == {4: [3, Z]} and before.items() <= snapshot(path).items()

    # Parquet files name the library that wrote them. Every other byte is still made the same.
    again = snapshot(make_version_2(tmp_path / "again").path)
    assert again.keys() == before.keys()
    assert all(again[name] == before[name] for name in again if not name.endswith(".parquet"))


def edit_attributes(path, **changes):
    root = path / "activations.zarr/zarr.json"
    group = json.loads(root.read_text())
    group["attributes"] |= changes
    root.write_text(json.dumps(group))


def test_a_newer_format_is_refused(tmp_path):
    make_store(tmp_path)
    edit_attributes(tmp_path, format_version=3, checksum=None)
    for open_it in Store, lambda path: Store.create(path, **arguments()):
        with pytest.raises(StoreError, match=r"format version 3.*Upgrade"):
            open_it(tmp_path)


def test_only_the_provenance_may_be_edited(tmp_path):
    make_store(tmp_path)
    edit_attributes(tmp_path, provenance={"model": "/moved"})
    assert Store(tmp_path).provenance == {"model": "/moved"}
    assert Store(tmp_path).verify() == []
    edit_attributes(tmp_path, dtype="float16", d_model=48)  # would read as other numbers
    with pytest.raises(StoreError, match=r"zarr\.json is damaged"):
        Store(tmp_path)


def test_items_keep_their_values_and_types(tmp_path):
    items = pa.table(
        {
            "weight": [float("nan"), 1.0],
            "when": pa.array([1, 2], pa.timestamp("ns")),
            "kind": pa.array(["a", "b"]).dictionary_encode(),
            "meta": [{"tags": [b"\xff"]}, None],
        }
    )
    Store.create(tmp_path, **arguments(2, items=items))
    chunked = pa.concat_tables([items[:1], items[1:]])
    stored = Store.create(tmp_path, **arguments(2, items=chunked)).items
    assert stored.drop_columns("weight").equals(items.drop_columns("weight"))
    assert stored.schema.metadata is None
