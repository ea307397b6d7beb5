"""The arrays that a site has in several segments, read as one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.kernels.buffers import Bytes, aligned
from tailrace.store.rows import Selection, split, starts_of
from tailrace.store.threads import run_all
from tailrace.store.zarr.array import Array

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

    def with_cache(self, cache: bool) -> Self:
        """The same rows, read through the page cache or past it."""
        if cache == self.first.cache:
            return self
        return type(self)([replace(array, cache=cache) for array in self.arrays])

    def read(self, rows: Selection) -> "Tensor":
        """The values of `rows`, [len(rows), ...], as they are stored."""
        out = aligned(len(rows), self.row_bytes)
        self.read_into(rows, out, self.threads)
        return self.first.as_tensor(out)

    def read_into(self, rows: Selection, out: Bytes, threads: int) -> None:
        """Put `rows`, in any order and with repeats, in `out`. Each chunk is read once."""
        shares = split(rows, self.starts)
        run_all(
            [r for s in shares for r in self.arrays[s.piece].reads(s.rows, s.places, out)], threads
        )
