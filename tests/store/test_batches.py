import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tailrace.store.errors import StoreError
from tailrace.store.zarr.batches import read_ahead
from tailrace.store.zarr.shuffle import permute
from tests.store.making import expected, make_store

N_ROWS, ROW_BYTES = 3001, 512


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store")
    return make_store(path, n_rows=N_ROWS, d_model=256, dtype="bfloat16", shard_rows=448)


@pytest.fixture(scope="module")
def want(store):
    return torch.stack([expected(store, 2), expected(store, 1)])


@settings(max_examples=60)
@given(
    size=st.sampled_from([17, 64, 129, 5000]),
    seed=st.none() | st.integers(0, 9),
    rows=st.sampled_from([slice(None), slice(77, 2900), slice(None, None, -3), [9, 2, 9], []]),
    buffer_rows=st.sampled_from([1, 700, 10_000]),
    cache=st.booleans(),
)
def test_each_chosen_row_comes_once(store, want, size, seed, rows, buffer_rows, cache):
    options = {"seed": seed, "rows": rows, "buffer_bytes": buffer_rows * ROW_BYTES, "cache": cache}
    batches = store.batches([2, 1], size, **options)
    kept = list(batches)  # all are checked at the end, so none may have been overwritten
    assert len(kept) == len(batches)
    assert all(len(numbers) == size for numbers, _ in kept[:-1])
    assert all(torch.equal(x, want[:, numbers]) for numbers, x in kept)
    order = [row for numbers, _ in kept for row in numbers.tolist()]
    chosen = np.arange(N_ROWS)[rows].tolist()
    assert order == chosen if seed is None else sorted(order) == sorted(chosen)


@pytest.mark.parametrize("seed", [None, 0])
def test_a_kept_view_is_never_overwritten(store, want, seed):
    batches = store.batches(2, 100, seed=seed, buffer_bytes=100 * ROW_BYTES)
    views = [(rows[-1], x[-1, :9].view(torch.int16).numpy()[1:]) for rows, x in batches]
    for row, view in views:
        assert np.array_equal(view, want[0, row, 1:9].view(torch.int16))


@pytest.mark.parametrize("pinned", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_reading_ahead_gives_each_part_and_overwrites_none(store, want, pinned):
    parts = [range(start, min(start + 333, N_ROWS)) for start in range(0, N_ROWS, 333)]
    kept = list(read_ahead(store.array(2), iter(parts), pinned=pinned))
    assert [len(x) for x in kept] == [len(part) for part in parts]
    assert torch.equal(torch.cat(kept), want[0])
    assert not pinned or all(x.is_pinned() for x in kept)


def order_of(batches):
    return torch.cat([rows for rows, _ in batches])


def test_the_seed_decides_the_order(store):
    batches = store.batches(1, 100, seed=1, buffer_bytes=500 * ROW_BYTES)
    assert torch.equal(order_of(batches), order_of(batches))
    other = store.batches(1, 100, seed=2, buffer_bytes=500 * ROW_BYTES)
    assert (order_of(batches) == order_of(other)).sum() < 20


def test_a_batch_draws_on_the_whole_store(tmp_path):
    store = make_store(tmp_path, [1], n_rows=200_000, d_model=1, shard_rows=12_800)
    batches = [rows for rows, _ in store.batches(1, 1000, seed=0, buffer_bytes=4 * 20_000)]
    assert min(len(torch.unique(rows // 20_000)) for rows in batches) >= 9  # of ten tenths
    assert abs(np.corrcoef(torch.cat(batches), np.arange(200_000))[0, 1]) < 0.15
    assert (torch.cat(batches).diff().abs() == 1).float().mean() < 0.001


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("seed", [None, 0])
def test_loader_workers_share_the_same_batches(store, want, seed):
    batches = store.batches([2, 1], 100, seed=seed, buffer_bytes=1000 * ROW_BYTES)
    loaded = list(DataLoader(batches, batch_size=None, num_workers=3))
    assert all(torch.equal(x, want[:, rows]) for rows, x in loaded)
    assert sorted(rows.tolist() for rows, _ in loaded) == sorted(r.tolist() for r, _ in batches)
    assert sorted(order_of(loaded).tolist()) == list(range(N_ROWS))


@pytest.mark.parametrize("seed", [None, 0])
def test_memory_does_not_follow_the_store(tmp_path, seed):
    store = make_store(tmp_path, [1], n_rows=8192, d_model=512, shard_rows=4096)  # 16 MiB
    batches = store.batches(1, 64, seed=seed, buffer_bytes=1 << 20)
    tracemalloc.start()
    try:
        assert sum(len(rows) for rows, _ in batches) == 8192
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("n", [0, 1, 2, 3, 16, 17, 1000, 4097])
def test_permute_is_a_permutation(n):
    assert sorted(permute(np.arange(n), n, np.random.default_rng(n))) == list(range(n))


def test_permute_is_uniform():
    images = np.array([permute(np.arange(10), 10, np.random.default_rng(s)) for s in range(1000)])
    counts = np.array([np.bincount(column, minlength=10) for column in images.T])
    assert ((counts - 100) ** 2 / 100).sum() < 150  # chi-squared with 81 degrees: 5 deviations


@pytest.mark.parametrize(
    "call", [(1, 0, None), (1, 2.5, None), (1, 8, -1), ([], 8, None), ([1, 5], 8, None)]
)
def test_bad_arguments_are_refused_at_once(store, call):
    with pytest.raises(StoreError):
        store.batches(*call[:2], seed=call[2])
