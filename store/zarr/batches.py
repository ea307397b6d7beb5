"""Passes over a store in batches, in order or shuffled, in memory that does not grow with it."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from tailrace.kernels import allowance
from tailrace.kernels.buffers import Bytes, Recycler
from tailrace.store.errors import StoreError
from tailrace.store.rows import Selection, as_array
from tailrace.store.threads import prefetch, thread_pool
from tailrace.store.zarr.array import PIECE_BYTES
from tailrace.store.zarr.joined import JoinedArray
from tailrace.store.zarr.shuffle import BlockShuffle

BLOCK_CHUNKS = 4  # what a shuffled pass reads from one place: fewer mix better, more read faster


class Pool(NamedTuple):
    """Rows that are read together, and dealt to whole batches."""

    start: int  # its place in the pass
    rows: NDArray[np.int64]
    data: Bytes  # [sites, rows, bytes a row], once `reads` are done
    reads: list[Future[None]]


class Batches(IterableDataset[tuple[Tensor, Tensor]]):
    """Pairs of row numbers [size] and values [size, *shape], or [sites, size, *shape].

    Rows are read a pool at a time, in the background. A shuffled pool is made of small blocks from
    the whole store, and its rows are dealt to its batches at random. DataLoader workers take turns
    at pools, so the batches are the same however many there are.
    """

    def __init__(
        self,
        arrays: Sequence[JoinedArray],
        size: int,
        *,
        stacked: bool,
        seed: int | None,
        rows: Selection,
        buffer_bytes: int,
        cache: bool | None,
    ) -> None:
        if not isinstance(size, int | np.integer) or size < 1:
            raise StoreError(f"a batch's size must be a whole number above 0, not {size!r}.")
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise StoreError(f"seed must be None or a whole number from 0, not {seed!r}.")
        row_bytes, self._threads = arrays[0].row_bytes, arrays[0].threads
        self._cache = (
            _fits_page_cache(len(arrays) * len(rows) * row_bytes) if cache is None else cache
        )
        # Ascending for a shuffle, so that a run of chosen rows lies in few chunks.
        rows = rows if seed is None or isinstance(rows, range) else np.sort(rows)
        self._arrays, self._rows = arrays, rows
        self._size, self._stacked, self._seed = int(size), stacked, seed
        self._shuffle = None
        most = max(1, buffer_bytes // (self._size * row_bytes * len(arrays)))
        if seed is None:
            pool_batches = min(most, PIECE_BYTES // (self._size * row_bytes))
        else:
            n_pools = max(1, -(-len(self) // most))
            pool_batches = -(-len(self) // n_pools)  # evenly, so that the last is mixed as well
            block_rows = arrays[0].first.chunk_rows * BLOCK_CHUNKS
            self._shuffle = BlockShuffle(rows, arrays[0].starts, block_rows, seed)
        self._pool_rows = max(1, pool_batches) * self._size
        # How many pools are read beyond the one that is dealt. Small ones go side by side.
        n_fitting = buffer_bytes // (self._pool_rows * row_bytes * len(arrays))
        self._depth = max(1, min(n_fitting, self._threads)) if seed is None else 1

    def __len__(self) -> int:
        return -(-len(self._rows) // self._size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        starts = range(0, len(self._rows), self._pool_rows)
        if worker := get_worker_info():
            starts = starts[worker.id :: worker.num_workers]
        arrays = [array.for_pass(self._cache) for array in self._arrays]
        pool_memory, batch_memory = Recycler(keep=self._depth + 2), Recycler(keep=2)
        begun: deque[Pool] = deque()
        with thread_pool(self._threads) as threads:
            # A pool's reads are queued before the last one's are done, so the disk never waits.
            for start in starts:
                begun.append(self._begin(arrays, pool_memory, threads, start))
                if len(begun) > self._depth:
                    yield from self._deal(batch_memory, begun.popleft())
            while begun:
                yield from self._deal(batch_memory, begun.popleft())

    def _begin(
        self, arrays: list[JoinedArray], memory: Recycler, threads: Executor, start: int
    ) -> Pool:
        places = range(len(self._rows))[start : start + self._pool_rows]
        rows = self._shuffle.rows_at(places) if self._shuffle else self._rows[start : places.stop]
        in_runs = self._shuffle is not None and isinstance(self._rows, range)
        data, reads = memory.empty(len(arrays), len(rows), arrays[0].row_bytes), []
        for array, out in zip(arrays, data, strict=True):
            calls = array.reads_of_runs(as_array(rows), out) if in_runs else array.reads(rows, out)
            reads += [threads.submit(call) for call in calls]
        return Pool(start, as_array(rows), data, reads)

    def _deal(self, memory: Recycler, pool: Pool) -> Iterator[tuple[Tensor, Tensor]]:
        order = np.arange(len(pool.rows))
        if self._seed is not None:
            np.random.default_rng([self._seed, 1 + pool.start]).shuffle(order)
        for read in reversed(pool.reads):  # the last first, so that this thread wakes but once
            read.result()
        n_sites, n_rows, row_bytes = pool.data.shape
        for first in range(0, n_rows, self._size):
            chosen, data = order[first : first + self._size], pool.data
            if self._seed is not None or len(chosen) < n_rows:
                # A copy, as a view would keep its whole pool alive. "clip" spares NumPy a buffer.
                data = memory.empty(n_sites, len(chosen), row_bytes)
                pool.data.take(chosen, axis=1, out=data, mode="clip")
            x = self._arrays[0].first.as_tensor(data)
            yield torch.from_numpy(pool.rows[chosen]), x if self._stacked else x[0]


def read_ahead(
    array: JoinedArray, parts: Iterable[Selection], *, pinned: bool = False, depth: int = 2
) -> Iterator[Tensor]:
    """The rows [len(part), d_model] of each of `parts`, with `depth` more read in the background.

    With `pinned`, the disk fills memory that a GPU can copy from while it computes. A tensor may be
    dropped while that copy is under way: torch reuses its memory only afterwards.
    """
    array = array.for_pass(_fits_page_cache(array.shape[0] * array.row_bytes))
    memory, dtype = Recycler(keep=depth + 2), getattr(torch, array.first.dtype)

    def read(rows: Selection) -> Tensor:
        if pinned:
            x = torch.empty(len(rows), *array.shape[1:], dtype=dtype, pin_memory=True)
        else:
            x = array.first.as_tensor(memory.empty(len(rows), array.row_bytes))
        data = x.view(-1).view(torch.uint8).numpy().reshape(len(rows), array.row_bytes)
        array.read_into(rows, data, max(1, array.threads // depth))
        return x

    return prefetch(read, parts, threads=depth, depth=depth)


def _fits_page_cache(n_bytes: int) -> bool:
    """A larger pass would only evict its own beginning, so it goes past the cache."""
    return n_bytes < allowance.total_memory() // 4
