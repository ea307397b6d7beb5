"""Sites other than layers, and reading a store through zarr-python and xarray."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
import xarray
import zarr

from tailrace import InputError, StoreError
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.layers import choose_sites, read_sites
from tailrace.jobs.core.store import Store
from tailrace.store.zarr import view
from tailrace.store.zarr.batches import read_ahead
from tests.store.making import append, arguments, expected, flip, make_store, snapshot, values

Z, NEXT_Z, K = "blocks.0.attn.hook_z", "blocks.1.attn.hook_z", "blocks.0.attn.hook_k"
NEURONS, ROUTER = "blocks.1.mlp.hook_post", "model.layers.1.mlp.gate"
SHAPES = {NEXT_Z: (4, 6), Z: (4, 6), K: (2, 6), NEURONS: (1500,), ROUTER: (8,)}


def site_values(store, site):
    number, shape = 10 + list(SHAPES).index(site), SHAPES[site]
    return values(number, store.n_rows, math.prod(shape), store.dtype).view(-1, *shape)


def with_sites(path, **changes):
    """Two segments, whose sites were added after both."""
    store = append(make_store(path, provenance={"model": "tiny", "depth": 2}, **changes), 70)
    store.add_sites(SHAPES)
    return fill_sites(store)


def fill_sites(store):
    for shard, sites in store.pending().items():
        rows = store.shard_range(shard)
        store.write(shard, {s: site_values(store, s)[rows.start : rows.stop] for s in sites})
    return store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(with_sites(tmp_path_factory.mktemp("store")).path)


def test_sites_come_back_in_their_shapes(store):
    assert store.sites == [K, Z, 1, NEXT_Z, NEURONS, 2, ROUTER] and store.layers == [1, 2]
    for site, shape in SHAPES.items():
        want = site_values(store, site)
        assert store.shape(site) == shape and torch.equal(store.read(site), want)
        assert torch.equal(pickle.loads(pickle.dumps(store)).read(site, [200, 3]), want[[200, 3]])
        assert torch.equal(next(read_ahead(store.array(site), [range(140, 160)])), want[140:160])
    assert store.verify() == [] and store.info()["shapes"][K] == [2, 6]
    assert "blocks.{0,1}.attn.hook_z [4, 6]" in store._repr_html_()


def test_the_residual_has_its_other_names(store):
    for name in "blocks.0.hook_resid_post", "blocks.1.hook_resid_pre", "1", np.int64(1):
        assert torch.equal(store.read(name), expected(store, 1))


def test_batches_and_map_take_sites_and_patterns(store):
    both = torch.stack([site_values(store, Z), site_values(store, NEXT_Z)])
    for rows, x in store.batches("blocks.*.attn.hook_z", 50, seed=0):
        assert torch.equal(x, both[:, rows])
    norms = store.map(lambda rows, x: x.norm(dim=-1), name="norms", sites=Z)
    assert np.array_equal(norms.array(), both[0].norm(dim=-1))
    with pytest.raises(StoreError, match=r"layer 1 is \[24\] and one of .*hook_k is \[2, 6\]"):
        store.batches([1, K], 8)
    with pytest.raises(InputError, match="not both"):
        store.map(len, name="both", layers=1, sites=Z)


@pytest.mark.parametrize("site", ["blocks.0.hook_mlp_out", "blocks.*.attn.hook_q", "../up", 1.5])
def test_a_site_that_the_store_lacks_is_refused(store, site):
    for read in store.read, lambda site: store.batches(site, 8), lambda s: choose_sites(store, s):
        with pytest.raises(StoreError, match=f"it has {K}, {Z}, 1,|is not a site"):
            read(site)


def test_jobs_choose_sites_and_key_their_results_by_them(store, tmp_path):
    assert choose_sites(store) == [1, 2]
    sites = choose_sites(store, "blocks.*.attn.hook_z,blocks.0.hook_resid_post", layers=2)
    assert sites == [Z, 1, NEXT_Z, 2]
    context = Context(store, tmp_path)
    results = context.results("names", {}, version=1)
    context.map_layers(results, sites, lambda site: pa.table({"name": [str(site)]}), "names")
    summary = context.summarise(sites, lambda some: [{"n": 1}] * len(some))
    assert read_sites(results, sites)["name"].to_pylist() == summary["site"].to_pylist()


def test_a_site_keeps_its_shape_and_is_resumed_and_repaired(tmp_path):
    store = with_sites(tmp_path)
    before = snapshot(tmp_path)
    for shapes in {Z: (6, 4)}, {1: (4, 6)}, {"head": (3,)}:
        with pytest.raises(StoreError, match=r"a row of|cannot hold"):
            store.add_sites(shapes)
    (path,) = tmp_path.glob(f"segments/*/activations.zarr/{Z}/c.1.0.0")
    flip(path, 600)
    (tmp_path / f"activations.zarr/{K}/c.0.0.0").unlink()
    assert store.pending() == {0: [K]}
    with pytest.raises(StoreError, match=f"not complete at {K}"):
        choose_sites(store, [Z, K])
    with pytest.raises(StoreError, match=r"takes float32 \[64, 2, 6\]"):
        store.write(0, {K: torch.zeros(64, 12)})
    faults = store.verify()
    assert [(fault.layer, fault.shard) for fault in faults] == [(K, 0), (Z, 4)]
    store.discard(faults)
    fill_sites(store).add_sites(SHAPES)
    assert snapshot(tmp_path) == before


def test_xarray_has_every_site_of_every_segment_and_reads_on_demand(tmp_path, monkeypatch):
    monkeypatch.setattr(view, "CHUNK_BYTES", 10_000)
    store = with_sites(tmp_path, dtype="bfloat16")
    dataset = store.to_xarray()
    assert list(dataset.data_vars) == list(map(str, store.sites))
    assert dataset[Z].dims == ("row", "head_index", "d_head") and dataset["1"].dims[1] == "d_model"
    assert np.array_equal(dataset["item"], range(220)) and "position" in dataset[Z].coords
    for site in Z, K, 2:
        assert np.array_equal(dataset[str(site)], store.read(site).float())
    chosen = pickle.loads(pickle.dumps(store.to_xarray()))[Z].isel(row=[219, 0], head_index=3)
    assert np.array_equal(chosen, site_values(store, Z)[[219, 0], 3].float())
    (tmp_path / "activations.zarr/resid/1/c.0.0").unlink()
    assert np.array_equal(store.to_zarr()["1"][140:], expected(store, 1)[140:].float())
    with pytest.raises(StoreError, match="missing"):
        store.to_xarray()["1"].load()


@pytest.mark.filterwarnings("ignore:Failed to open Zarr store with consolidated")
@pytest.mark.parametrize("n_tokens", [0, 3])
def test_plain_xarray_opens_a_float32_store_of_a_bfloat16_model(tmp_path, n_tokens):
    head = arguments(dtype="bfloat16")["head"]
    head = replace(head, tokens=head.tokens[:n_tokens], unembed=head.unembed[:n_tokens])
    store, group = with_sites(tmp_path, head=head), tmp_path / "activations.zarr"
    assert "bfloat16" not in (group / "head/unembed/zarr.json").read_text()
    assert np.array_equal(xarray.open_zarr(group / "resid")["2"], expected(store, 2)[:150])
    assert np.array_equal(xarray.open_zarr(group)[K], site_values(store, K)[:150])
    tree = xarray.open_datatree(group, engine="zarr")
    assert np.array_equal(tree["head/unembed"], head.unembed.float())
    (second,) = tmp_path.glob("segments/*/activations.zarr")
    assert np.array_equal(zarr.open_group(second, mode="r")[Z][:], site_values(store, Z)[150:])
