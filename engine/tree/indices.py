"""A batch's index arrays: gathered on the host, and sent to the device in one copy.

For a CUDA graph they are padded to a few sizes. A padding entry reads a real row and writes to a
spare one that nothing reads, so its values are as finite as real ones and have no effect.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.request import Ints
from tailrace.engine.sites import Site
from tailrace.engine.tree.token_tree import runs


class MoveLists(NamedTuple):
    """Lists of (source, target) pairs, one after another, and the sites that use each list."""

    sites: Sequence[Sequence[Site]]  # ranges or tuples
    counts: Ints
    sources: Ints
    targets: Ints

    def reversed(self) -> "MoveLists":
        """The moves back."""
        return self._replace(sources=self.targets, targets=self.sources)

    def padded(self, counts: Ints, spare: int) -> "MoveLists":
        """Each list made as long as its entry in `counts`. An empty list must stay empty."""
        if len(counts) == 1:  # the usual case, in a third of the time
            sources, targets = self.sources[:1].repeat(counts), np.array([spare]).repeat(counts)
            sources[: len(self.sources)], targets[: len(self.sources)] = self.sources, self.targets
            return MoveLists(self.sites, counts, sources, targets)
        firsts = self.counts.cumsum() - self.counts
        real = runs(counts.cumsum() - counts, self.counts)
        sources = self.sources.take(firsts, mode="clip").repeat(counts)
        targets = np.full(len(sources), spare)
        sources[real], targets[real] = self.sources, self.targets
        return MoveLists(self.sites, counts, sources, targets)


class Indices:
    """Every index of one batch. Set `tensor` to `joined()`, on the device, before reading any."""

    def __init__(self) -> None:
        self.tensor = torch.empty(0)
        self.signature: list[Hashable] = []  # batches that agree in this run the same kernels
        self._arrays: list[Ints] = []
        self._size = 0

    def add(self, name: str, array: Ints) -> slice:
        """Returns where the array will be in `tensor`."""
        self.signature.append((name, len(array)))
        self._arrays.append(array)
        self._size += len(array)
        return slice(self._size - len(array), self._size)

    def add_moves(self, name: str, lists: MoveLists) -> "Moves":
        """Returns the lists as moves, which can be read once `tensor` is set."""
        self.signature.append((tuple(lists.sites), tuple(lists.counts.tolist())))
        sources = self.add(name, lists.sources)
        targets = sources if lists.targets is lists.sources else self.add(name, lists.targets)
        return Moves(self, lists, sources.start, targets.start)

    def joined(self) -> Ints:
        return np.concatenate(self._arrays, dtype=np.int64)

    def __getitem__(self, place: slice) -> Tensor:
        return self.tensor[place]


@dataclass(eq=False)
class Move:
    """Rows to read from one tensor, and the rows of another that they go to."""

    sources: Tensor
    targets: Tensor
    host_targets: Ints

    @cached_property
    def run(self) -> slice | None:
        """The targets as a slice, if they are consecutive."""
        first, count = self.host_targets.item(0), len(self.host_targets)
        return slice(first, first + count) if (np.diff(self.host_targets) == 1).all() else None

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Copy the rows from `source` to `target`, which may be one tensor."""
        self.write(source.index_select(0, self.sources), target)

    def write(self, values: Tensor, target: Tensor) -> None:
        """Put `values` at the targets, in the precision and on the device of `target`."""
        target.index_copy_(0, self.targets.to(target.device), values.to(target))


@dataclass(eq=False)
class Moves:
    """A move for each site that has one."""

    indices: Indices
    lists: MoveLists
    first_source: int
    first_target: int
    _made: dict[range, Move] = field(default_factory=dict)

    def __contains__(self, site: Site) -> bool:
        return site in self._spans

    def at(self, site: Site) -> Move | None:
        if (span := self._spans.get(site)) is None:
            return None
        if span not in self._made:
            tensor, source, target = self.indices.tensor, self.first_source, self.first_target
            sources = targets = tensor[source + span.start : source + span.stop]
            if target != source:
                targets = tensor[target + span.start : target + span.stop]
            self._made[span] = Move(sources, targets, self.lists.targets[span.start : span.stop])
        return self._made[span]

    @cached_property
    def _spans(self) -> dict[Site, range]:
        counts = self.lists.counts.tolist()
        lists = zip(self.lists.sites, counts, accumulate(counts), strict=True)
        return {
            site: range(stop - count, stop)
            for sites, count, stop in lists
            if count
            for site in sites
        }


def columns_of(mask: np.ndarray) -> tuple[Ints, Ints]:
    """How many entries of each row are true, and their columns, one row after another."""
    rows, columns = mask.nonzero()
    return np.bincount(rows, minlength=len(mask)), columns


_NONE = np.empty(0, np.int64)
NO_MOVES = Moves(Indices(), MoveLists((), _NONE, _NONE, _NONE), 0, 0)
