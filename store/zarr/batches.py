"""Passes over a store in batches, in order or shuffled, in memory that does not grow with it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from tailrace.kernels import allowance
from tailrace.kernels.buffers import Bytes, Recycler
from tailrace.store.errors import StoreError
from tailrace.store.rows import Selection, as_array
from tailrace.store.threads import prefetch
from tailrace.store.zarr.array import PIECE_BYTES
from tailrace.store.zarr.joined import JoinedArray

Pool: TypeAlias = tuple[NDArray[np.int64], Bytes]  # row numbers, and [layers, rows, bytes a row]

BLOCK_CHUNKS = 4  # what a shuffled pass reads from one place: fewer mix better, more read faster


class Batches(IterableDataset[tuple[Tensor, Tensor]]):
    """Pairs of row numbers [size] and vectors [size, d_model], or [layers, size, d_model].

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
        row_bytes = arrays[0].row_bytes
        if cache is None:
            cache = _fits_page_cache(len(arrays) * len(rows) * row_bytes)
        self._arrays = [array.with_cache(cache) for array in arrays]
        self._size, self._stacked, self._seed = int(size), stacked, seed
        # Ascending, so that a run of chosen rows lies in few chunks.
        self._rows = rows if seed is None or isinstance(rows, range) else np.sort(rows)
        most = max(1, buffer_bytes // (self._size * row_bytes * len(arrays)))
        if seed is None:
            pool_batches = min(most, PIECE_BYTES // (self._size * row_bytes))
        else:
            n_pools = max(1, -(-len(self) // most))
            pool_batches = -(-len(self) // n_pools)  # evenly, so that the last is mixed as well
        self._pool_rows = max(1, pool_batches) * self._size
        # Small pools are read side by side; a large one is split among the threads.
        n_fitting = buffer_bytes // (self._pool_rows * row_bytes * len(arrays))
        self._depth = max(1, min(n_fitting, arrays[0].threads)) if seed is None else 1

    def __len__(self) -> int:
        return -(-len(self._rows) // self._size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        starts = range(0, len(self._rows), self._pool_rows)
        if worker := get_worker_info():
            starts = starts[worker.id :: worker.num_workers]
        read = partial(self._read_pool, Recycler(keep=self._depth + 2))
        pools = prefetch(read, starts, threads=self._depth, depth=self._depth)
        memory = Recycler(keep=2)
        for start in starts:
            yield from self._deal(memory, start, *next(pools))

    def _read_pool(self, memory: Recycler, start: int) -> Pool:
        rows = self._rows[start : start + self._pool_rows]
        if self._seed is not None:
            places = self._scatter(np.arange(start, start + len(rows)))
            rows = self._rows[0] + places if isinstance(self._rows, range) else self._rows[places]
        data = memory.empty(len(self._arrays), len(rows), self._arrays[0].row_bytes)
        for array, out in zip(self._arrays, data, strict=True):
            array.read_into(rows, out, array.threads // self._depth)
        return as_array(rows), data

    def _scatter(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where `places` come from, ascending, once the blocks are shuffled."""
        size = self._arrays[0].first.chunk_rows * BLOCK_CHUNKS
        blocks, slots = np.unique(places // size, return_inverse=True)
        n_blocks = len(self._rows) // size
        whole = blocks < n_blocks  # a short last block keeps its place
        blocks[whole] = permute(blocks[whole], n_blocks, np.random.default_rng(self._seed))
        return np.sort(blocks[slots] * size + places % size)

    def _deal(
        self, memory: Recycler, start: int, rows: NDArray[np.int64], pool: Bytes
    ) -> Iterator[tuple[Tensor, Tensor]]:
        order = np.arange(len(rows))
        if self._seed is not None:
            np.random.default_rng([self._seed, 1 + start]).shuffle(order)
        for first in range(0, len(rows), self._size):
            chosen, data = order[first : first + self._size], pool
            if self._seed is not None or len(chosen) < len(rows):
                # A copy, as a view would keep its whole pool alive. "clip" spares NumPy a buffer.
                data = memory.empty(len(pool), len(chosen), pool.shape[2])
                pool.take(chosen, axis=1, out=data, mode="clip")
            x = self._arrays[0].first.as_tensor(data)
            yield torch.from_numpy(rows[chosen]), x if self._stacked else x[0]


def read_ahead(
    array: JoinedArray, parts: Iterable[Selection], *, pinned: bool = False, depth: int = 2
) -> Iterator[Tensor]:
    """The rows [len(part), d_model] of each of `parts`, with `depth` more read in the background.

    With `pinned`, the disk fills memory that a GPU can copy from while it computes. A tensor may be
    dropped while that copy is under way: torch reuses its memory only afterwards.
    """
    array = array.with_cache(_fits_page_cache(array.shape[0] * array.row_bytes))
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


def permute(numbers: NDArray[np.int64], n: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """The images of `numbers` under a random permutation of range(n), which is never built.

    A Feistel network permutes the next power of four; what lands past `n` goes round again.
    """
    half = np.uint64(max(1, ((n - 1).bit_length() + 1) // 2))
    mask = np.uint64((1 << int(half)) - 1)
    keys = rng.integers(2**64, size=(6, 2), dtype=np.uint64)
    images, outside = numbers.astype(np.uint64), np.arange(len(numbers))
    while len(outside):
        left, right = images[outside] >> half, images[outside] & mask
        for offset, factor in keys:
            mixed = (right + offset) * (factor | np.uint64(1))
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        images[outside] = (left << half) | right
        outside = outside[images[outside] >= n]
    return images.astype(np.int64)
