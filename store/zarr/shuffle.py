"""A random order of a store's rows, by blocks, in memory that does not grow with their number."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tailrace.store.rows import Selection, starts_of


class BlockShuffle:
    """The chosen rows are lined up and cut into blocks, and the blocks are permuted.

    Each segment's chunks begin at its own first row. So a range is lined up with each segment's
    whole blocks first, which a disk reads straight into place, and then the rows left over.
    """

    def __init__(self, rows: Selection, starts: NDArray[np.int64], size: int, seed: int) -> None:
        """`rows` ascend. `starts` are where the segments begin and end. `size` is a block's."""
        self._size, self._seed, self._n_blocks = size, seed, len(rows) // size
        self._listed = None if isinstance(rows, range) else rows
        runs = _line_up(rows, starts, size) if isinstance(rows, range) else []
        self._places = starts_of(map(len, runs))[:-1]
        self._shifts = np.array([run.start for run in runs], np.int64) - self._places

    def rows_at(self, places: range) -> NDArray[np.int64]:
        """The rows that come at these places of the shuffled order, as they are lined up."""
        size = self._size
        blocks = np.arange(places[0] // size, places[-1] // size + 1)
        whole = blocks < self._n_blocks  # a short last block keeps its place
        blocks[whole] = permute(blocks[whole], self._n_blocks, np.random.default_rng(self._seed))
        lined = (blocks[:, None] * size + np.arange(size)).ravel()
        lined = np.sort(lined[places[0] % size :][: len(places)])
        if self._listed is not None:
            return np.asarray(self._listed[lined])
        lined += self._shifts[np.searchsorted(self._places, lined, side="right") - 1]
        return lined


def _line_up(rows: range, starts: NDArray[np.int64], size: int) -> list[range]:
    """Runs that make up `rows`: first those of whole blocks, and then the rest."""
    whole, rest = [], []
    for start, stop in pairwise(starts.tolist()):
        low, high = max(start, rows.start), min(stop, rows.stop)
        if low < high:
            first = min(low + (start - low) % size, high)
            last = high - (high - first) % size
            whole.append(range(first, last))
            rest += [range(low, first), range(last, high)]
    return [run for run in whole + rest if run]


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
