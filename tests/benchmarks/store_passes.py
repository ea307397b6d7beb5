"""Passes over a store much larger than the process may be, against reading its files raw.

    python -m tests.benchmarks.store_passes [--gb 10.7] [--d-model 4096]

The process is held to 2 GB by RLIMIT_DATA. So that the page cache cannot stand in for memory, the
files are dropped from it before each pass and after every gigabyte read, on every side.
"""

import argparse
import os
import resource
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

from tailrace.store.readers import aligned
from tailrace.store.store import Store
from tests.benchmarks.timing import seconds
from tests.store.making import arguments

BATCH, SHARD_BYTES, LIMIT = 4096, 64 << 20, 2 * 10**9


def build(folder, gb, d_model):
    """One bfloat16 layer whose rows begin with their own number."""
    window_rows = SHARD_BYTES // (2 * d_model) // 64 * 64
    n_rows = int(gb * 1e9 / (2 * d_model))
    keywords = arguments(1, d_model, "bfloat16", window_rows=window_rows)
    rows = keywords["rows"].take(np.zeros(n_rows, int))
    store = Store.create(folder, **keywords | {"n_rows": n_rows, "rows": rows})
    store.add_layers([0])
    x = torch.randn(window_rows, d_model).bfloat16()
    for window in range(store.n_windows):
        rows = store.window(window)
        x[: len(rows), :4] = digits(torch.arange(rows.start, rows.stop))
        store.write(window, {0: x[: len(rows)]})
    return store


def digits(rows):
    return (rows[:, None] >> torch.arange(0, 32, 8) & 255).bfloat16()


def drop_cache(paths):
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def drain(sizes, paths):
    """Run a pass that yields how many bytes it has read."""
    cached = 0
    for size in sizes:
        cached += size
        if cached >= 10**9:
            drop_cache(paths)
            cached = 0


def raw_pass(paths, flags):
    """Eight files at a time, each into one small buffer, with nothing checked or kept."""

    def read(path):
        buffer, fd = aligned(4 << 20), os.open(path, flags)
        try:
            return sum(iter(lambda: os.readv(fd, [buffer]), 0))
        finally:
            os.close(fd)

    with ThreadPoolExecutor(8) as pool:
        yield from pool.map(read, paths)


def our_pass(store, seed, seen):
    seen.clear()
    for rows, x in store.batches(0, BATCH, seed=seed):
        assert torch.equal(x[:, :4], digits(rows))
        seen.append(rows.numpy())
        yield x.nbytes


def mixing(batches, n_rows):
    """How batches differ from a sorted pass, taking each 1,024 rows as one document."""
    order = np.concatenate(batches)
    assert np.array_equal(np.sort(order), np.arange(n_rows))
    batch_of = np.empty(n_rows, int)
    batch_of[order] = np.arange(n_rows) // BATCH
    documents = [np.bincount(rows // 1024) for rows in batches[:-1]]
    return {
        "documents in a batch": np.mean([np.count_nonzero(counts) for counts in documents]),
        "largest document's share, %": np.mean([100 * c.max() / BATCH for c in documents]),
        "neighbours in one batch, %": 100 * np.mean(batch_of[1:] == batch_of[:-1]),
        "correlation of row and time": np.corrcoef(order, np.arange(n_rows))[0, 1],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=10.7)
    parser.add_argument("--d-model", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    options = parser.parse_args()
    torch.set_num_threads(1)  # for the check of each batch, which should not take a core
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        store = build(folder, options.gb, options.d_model)
        memory = psutil.Process().memory_info()
        limit = LIMIT + memory.data - memory.rss  # Arrow's allocator reserves addresses in advance
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        paths = [Path(folder, store.array(0).key(window)) for window in range(store.n_windows)]
        n_bytes = sum(path.stat().st_size for path in paths)
        in_order, shuffled = [], []
        passes = {
            "raw": partial(raw_pass, paths, os.O_RDONLY),
            "raw, O_DIRECT": partial(raw_pass, paths, os.O_RDONLY | os.O_DIRECT),
            "in order": partial(our_pass, store, None, in_order),
            "shuffled": partial(our_pass, store, 0, shuffled),
        }
        times = {name: [] for name in passes}
        for _ in range(options.rounds):
            for name, begin in passes.items():
                drop_cache(paths)
                times[name].append(seconds(partial(drain, begin(), paths)))
    rates = {name: n_bytes / 1e6 / statistics.median(values) for name, values in times.items()}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{n_bytes / 1e9:.1f} GB, {store.n_rows:,} rows, peak resident memory {peak:.2f} GB")
    print(f"  {'':<16}{'MB/s':>8}{'of raw':>8}{'of direct':>11}  seconds in each round")
    for name, rate in rates.items():
        shares = f"{rate / rates['raw']:>8.0%}{rate / rates['raw, O_DIRECT']:>11.0%}"
        print(f"  {name:<16}{rate:>8.0f}{shares}  {np.round(times[name], 1)}")
    perfect = np.random.default_rng(0).permutation(store.n_rows)
    orders = in_order, shuffled, np.split(perfect, range(BATCH, store.n_rows, BATCH))
    columns = [mixing(batches, store.n_rows) for batches in orders]
    print(f"  {'':<30}{'in order':>10}{'shuffled':>10}{'perfect':>10}")
    for name in columns[0]:
        print(f"  {name:<30}" + "".join(f"{column[name]:>10.2f}" for column in columns))


if __name__ == "__main__":
    main()
