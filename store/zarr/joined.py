"""The arrays that a site has in several segments, read as one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.kernels.buffers import Bytes, aligned
from tailrace.store.rows import Selection, split, starts_of
from tailrace.store.threads import run_all
from tailrace.store.zarr.array import PIECE_BYTES, Array

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class JoinedArray:
    """Rows [n_rows, ...] of one shape and dtype, one segment's after another's."""

    arrays: Sequence[Array]

    @property
    def first(self) -> Array:
        """The first segment's array, whose rows are like every other's."""
        return self.arrays[0]

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """Each segment's first row, and then the number of rows."""
        return starts_of(array.shape[0] for array in self.arrays)

    @property
    def shape(self) -> tuple[int, ...]:
        return int(self.starts[-1]), *self.first.shape[1:]

    @property
    def row_bytes(self) -> int:
        return self.first.row_bytes

    @property
    def threads(self) -> int:
        return self.first.files.threads

    def key(self, shard: int) -> str:
        """The file of a shard, by its number among all segments' shards."""
        (share,) = split(range(shard, shard + 1), starts_of(a.n_shards for a in self.arrays))
        return self.arrays[share.piece].key(int(share.rows[0]))

    def for_pass(self, cache: bool) -> Self:
        """The same rows, for one pass over them through the page cache or past it."""
        return type(self)([replace(a, cache=cache, checked=set()) for a in self.arrays])

    def read(self, rows: Selection) -> "Tensor":
        """The values of `rows`, [len(rows), ...], as they are stored."""
        out = aligned(len(rows), self.row_bytes)
        self.read_into(rows, out, self.threads)
        return self.first.as_tensor(out)

    def read_into(self, rows: Selection, out: Bytes, threads: int) -> None:
        """Put `rows`, in any order and with repeats, in `out`."""
        run_all(self.reads(rows, out), threads)

    def reads(self, rows: Selection, out: Bytes) -> list[Callable[[], None]]:
        """Calls, for any threads, that put `rows` in `out`. Each chunk is read once."""
        shares = split(rows, self.starts)
        return [read for s in shares for read in self.arrays[s.piece].reads(s.rows, s.places, out)]

    def reads_of_runs(self, rows: NDArray[np.int64], out: Bytes) -> list[Callable[[], None]]:
        """As `reads`, and with less work, for rows that come in runs of whole chunks."""
        owners = np.searchsorted(self.starts, rows, side="right") - 1
        cuts = np.flatnonzero((np.diff(rows) != 1) | (np.diff(owners) != 0)) + 1
        step = max(1, PIECE_BYTES // self.first.codec.chunk_bytes) * self.first.chunk_rows
        places = np.union1d(cuts, np.arange(0, len(rows), step))
        owners, lengths = owners[places], np.diff(places, append=len(rows))
        runs = np.stack([owners, rows[places] - self.starts[owners], lengths, places], 1)
        pieces = np.split(runs, np.flatnonzero(np.diff(places // step)) + 1)
        return [partial(self._read_runs, piece.tolist(), out) for piece in pieces]

    def _read_runs(self, runs: list[list[int]], out: Bytes) -> None:
        """Each run is a segment, a first row there, a length, and a place in `out`."""
        for segment, group in groupby(runs, itemgetter(0)):
            _, firsts, lengths, places = zip(*group, strict=True)
            own = [range(first, first + n) for first, n in zip(firsts, lengths, strict=True)]
            self.arrays[segment].read_runs(own, out[places[0] : places[-1] + lengths[-1]])
