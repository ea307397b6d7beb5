"""Passes over a store much larger than the process may be, against reading its files raw.

    python -m benchmarks.store_passes [--gb 10.7] [--d-model 4096] [--segments 1] [--shuffled-only]
                                      [--cached]

The process is held to 2 GB by RLIMIT_DATA. So that the page cache cannot stand in for memory, the
files are dropped from it before each pass and after every gigabyte read, on every side.
TensorStore reads copies of its own, so the run needs three times the store's size on disk, or twice
with --shuffled-only. --rounds 0 only makes the files. With --cached the files stay in the page
cache, which stands for a disk that is faster than the CPU.
"""

import argparse
import itertools
import os
import resource
import statistics
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import tensorstore
import torch

from benchmarks.timing import seconds
from tailrace.jobs.core.store import Store
from tailrace.kernels.buffers import aligned
from tailrace.store.threads import prefetch
from tailrace.store.zarr.batches import BLOCK_CHUNKS
from tests.store.making import arguments

BATCH, SHARD_BYTES, LIMIT = 4096, 64 << 20, 2 * 10**9
# Its fastest of chunks of 64 and 512 rows, read in the modes default, direct and memmap.
TENSORSTORE = {
    "TensorStore, in order": (512, "memmap", None),
    "TensorStore, shuffled": (64, "direct", 0),
}


def build(folder, gb, d_model, n_segments):
    """One bfloat16 layer whose rows begin with their own number. Segments end at ragged places."""
    shard_rows = SHARD_BYTES // (2 * d_model) // 64 * 64
    ends = np.linspace(0, gb * 1e9 / (2 * d_model), n_segments + 1).astype(int)
    keywords = arguments(1, d_model, "bfloat16", shard_rows=shard_rows)
    first, *later = (
        keywords | {"n_rows": n_rows, "rows": keywords["rows"].take(np.zeros(n_rows, int))}
        for n_rows in np.diff(ends)
    )
    store = Store.create(folder, **first)
    store.add_layers([0])
    for contents in later[len(store.segments) - 1 :]:
        store.add_segment(**contents)
    x = torch.randn(shard_rows, d_model).bfloat16()
    for shard in store.pending():
        rows = store.shard_range(shard)
        x[: len(rows), :4] = digits(torch.arange(rows.start, rows.stop))
        store.write(shard, {0: x[: len(rows)]})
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


def tensorstore_copy(store, folder, chunk_rows):
    """The same rows as TensorStore writes them: sharded, with a checksum for each chunk."""
    ours = store.array(0)
    metadata = replace(ours.first, shape=ours.shape, chunk_rows=chunk_rows).metadata()
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}/", "metadata": metadata}
    array = tensorstore.open(spec, create=True, open=True).result()
    for shard, start in enumerate(range(0, store.n_rows, store.shard_rows)):
        rows = range(store.n_rows)[start : start + store.shard_rows]
        if not Path(folder, f"c.{shard}.0").exists():
            x = store.read(0, rows).view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            array[rows.start : rows.stop] = x


def tensorstore_batches(store, folder, mode, seed):
    """Batches read ahead by TensorStore; if seeded, from pools and blocks of Tailrace's size."""
    context = {"file_io_mode": {"mode": mode}, "cache_pool": {"total_bytes_limit": 0}}
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}/", "context": context}
    array = tensorstore.open(spec | {"fill_missing_data_reads": False}).result()

    block = BATCH if seed is None else store.layout.chunk_rows * BLOCK_CHUNKS
    per_pool, depth = (1, 4) if seed is None else ((256 << 20) // (2 * store.d_model * block), 1)
    shape = depth + 1, per_pool * block, store.d_model
    buffers = itertools.cycle(np.empty(shape, ml_dtypes.bfloat16))  # reused, as ours are

    def read_pool(task):
        starts, pool = task
        spans = [range(start, min(start + block, store.n_rows)) for start in np.sort(starts)]
        target, copies = tensorstore.array(pool, copy=False, write=True), deque()
        for i, rows in enumerate(spans):
            source = array[rows.start : rows.stop].translate_to[0]
            copies.append(target[i * block : i * block + len(rows)].translate_to[0].write(source))
            if len(copies) > 32:
                copies.popleft().result()
        for copy in copies:
            copy.result()
        return np.concatenate([np.arange(r.start, r.stop) for r in spans]), pool.view(np.int16)

    rng, starts = np.random.default_rng(seed), np.arange(0, store.n_rows, block)
    pools = np.split(
        starts if seed is None else rng.permutation(starts), range(per_pool, len(starts), per_pool)
    )
    out = np.empty((BATCH, store.d_model), np.int16)
    tasks = list(zip(pools, buffers, strict=False))
    for rows, pool in prefetch(read_pool, tasks, threads=depth, depth=depth):
        if seed is None:
            yield rows, pool[: len(rows)]
            continue
        for chosen in np.split(rng.permutation(len(rows)), range(BATCH, len(rows), BATCH)):
            yield rows[chosen], pool.take(chosen, axis=0, out=out[: len(chosen)], mode="clip")


def tensorstore_pass(*options):
    for rows, x in tensorstore_batches(*options):
        x = torch.from_numpy(x).view(torch.bfloat16)
        assert torch.equal(x[:, :4], digits(torch.from_numpy(rows)))
        yield x.nbytes


def our_pass(store, seed, cache, seen):
    seen.clear()
    for rows, x in store.batches(0, BATCH, seed=seed, cache=cache):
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
    parser.add_argument("--segments", type=int, default=1)
    parser.add_argument("--shuffled-only", action="store_true", help="of TensorStore's passes")
    parser.add_argument("--cached", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="keep the files here between runs")
    options = parser.parse_args()
    torch.set_num_threads(1)  # for the check of each batch, which should not take a core
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or temporary
        store = build(f"{folder}/store", options.gb, options.d_model, options.segments)
        paths = [Path(store.path, store.array(0).key(shard)) for shard in range(store.n_shards)]
        n_bytes = sum(path.stat().st_size for path in paths)
        in_order, shuffled = [], []
        passes = {
            "raw": partial(raw_pass, paths, os.O_RDONLY),
            "raw, O_DIRECT": partial(raw_pass, paths, os.O_RDONLY | os.O_DIRECT),
            "in order": partial(our_pass, store, None, options.cached or None, in_order),
            "shuffled": partial(our_pass, store, 0, options.cached or None, shuffled),
        }
        for name, (chunk_rows, mode, seed) in TENSORSTORE.items():
            if seed is None and options.shuffled_only:
                continue
            tensorstore_copy(store, f"{folder}/{chunk_rows}", chunk_rows)
            mode = "memmap" if options.cached else mode
            passes[name] = partial(tensorstore_pass, store, f"{folder}/{chunk_rows}", mode, seed)
        if not options.rounds:
            return
        memory = psutil.Process().memory_info()
        limit = LIMIT + memory.data - memory.rss  # Arrow's allocator reserves addresses in advance
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        times, shards = {name: [] for name in passes}, list(Path(folder).rglob("c.*"))
        busy = dict.fromkeys(passes, 0.0)
        if options.cached:
            deque(raw_pass(shards, os.O_RDONLY), 0)
            shards = []
        for _ in range(options.rounds):
            for name, begin in passes.items():
                drop_cache(shards)
                before = time.process_time()
                times[name].append(seconds(partial(drain, begin(), shards)))
                busy[name] += (time.process_time() - before) / options.rounds / (n_bytes / 1e9)
                if name == "shuffled" and len(times[name]) == 1:  # before TensorStore has read
                    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    rates = {name: n_bytes / 1e6 / statistics.median(values) for name, values in times.items()}
    size = f"{n_bytes / 1e9:.1f} GB, {store.n_rows:,} rows in {len(store.segments):,} segments"
    print(f"{size}, peak resident memory {peak:.2f} GB")
    headings = f"{'MB/s':>8}{'of raw':>8}{'of direct':>11}{'CPU s/GB':>10}"
    print(f"  {'':<24}{headings}  seconds in each round")
    for name, rate in rates.items():
        shares = f"{rate / rates['raw']:>8.0%}{rate / rates['raw, O_DIRECT']:>11.0%}"
        print(f"  {name:<24}{rate:>8.0f}{shares}{busy[name]:>10.2f}  {np.round(times[name], 1)}")
    perfect = np.random.default_rng(0).permutation(store.n_rows)
    orders = in_order, shuffled, np.split(perfect, range(BATCH, store.n_rows, BATCH))
    columns = [mixing(batches, store.n_rows) for batches in orders]
    print(f"  {'':<30}{'in order':>10}{'shuffled':>10}{'perfect':>10}")
    for name in columns[0]:
        print(f"  {name:<30}" + "".join(f"{column[name]:>10.2f}" for column in columns))


if __name__ == "__main__":
    main()
