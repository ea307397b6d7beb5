"""How the rows of a token tree are cut up for a recurrence, and which states that takes.

Rows are in depth-first order, and every piece follows one state. A state is made only where another
piece hangs, and the pieces that are equally many pieces deep run together.

A **tile** is the top of a large subtree, or several small subtrees with one parent: matrix products
take it whole. A **chain** is a run of rows, each the parent of the next, for a kernel to walk.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels.tree_attention import all_to_device, to_device

# A tile's work grows with its square, but a GPU would sooner have few and large ones.
TILE_ROWS = {"cpu": 64, "cuda": 128}
_TILE_SIZES = 4  # tiles are padded to one of this many sizes
_START = -1  # the parent of a sequence's first row


class _Cut(NamedTuple):
    """The rows of a tile or a chain, and the row whose state they follow."""

    parent: int
    rows: np.ndarray


class TileGroup(NamedTuple):
    """Tiles of one depth and size. Each is padded with copies of its last row."""

    rows: Tensor  # [tiles * size] rows of the table
    queries: Tensor  # [tiles * size]: each one's number among the queries; empty if none is one
    before: Tensor  # [tiles] among the states of the depth before; empty at a sequence's start
    exit_tiles: Tensor  # the rows after which a state is made, by their tile
    exit_rows: Tensor  # and their place in it
    visible: Tensor  # [tiles, size, size]


class Tiling(NamedTuple):
    depths: list[list[TileGroup]]
    outputs: np.ndarray  # [queries, 3]: the rows before its tile, its tile's size, its place there
    states: np.ndarray  # each wanted state's number: the given ones, and then in the order made


class Chains(NamedTuple):
    """The kernel's view. An entry is one row of one chain, and -1 stands for none."""

    offsets: Tensor  # [chains + 1]: where each one's entries begin
    befores: Tensor  # [chains]: the state that each follows
    rows: Tensor  # [entries] of the table
    queries: Tensor  # [entries]: its number among the queries
    afters: Tensor  # [entries]: where the state after it is kept


class Chaining(NamedTuple):
    chains: Chains
    depths: list[range]  # of chains, which may run together
    n_states: int  # the given ones come first
    wanted: Tensor  # each wanted state's number


@dataclass(frozen=True, kw_only=True, eq=False)
class RecurrenceLayout:
    """Which outputs and states are computed, and from what. Many blocks use one."""

    ends: np.ndarray  # [rows]: row i's subtree is the rows from i to ends[i]
    parents: np.ndarray  # [rows], -1 at position 0
    queries: np.ndarray  # ascending rows whose outputs are computed
    wanted: np.ndarray  # rows whose states are returned
    given: np.ndarray  # ascending rows whose states are given, so the table may lack their paths
    device: torch.device
    _output_places: dict[int, Tensor] = field(default_factory=dict, init=False)

    def output_places(self, heads: int) -> Tensor:
        """Where each head of each query is among the tiles' outputs, [tiles, heads, size] each."""
        if heads not in self._output_places:
            before, sizes, inside = self.tiling.outputs.T[:, :, None]
            places = before * heads + sizes * np.arange(heads) + inside
            self._output_places[heads] = to_device(places.ravel(), self.device)
        return self._output_places[heads]

    def _needed(self) -> Iterator[np.ndarray]:
        """The rows that must be computed from a sequence's start, and from each given state."""
        targets = np.union1d(self.queries, self.wanted)
        starts = np.full(len(targets), _START)  # the last given state on each one's path
        for row in self.given.tolist():
            starts[(row <= targets) & (targets < self.ends[row])] = row
        for start in np.unique(starts).tolist():
            count = np.zeros(len(self.ends) + 1, np.int64)  # of the targets before each row
            count[targets[starts == start] + 1] = 1
            count = count.cumsum()
            rows = np.flatnonzero(count[self.ends] > count[:-1])
            if len(rows := rows[rows > start]):
                yield rows

    def _branches(self, rows: np.ndarray) -> list[int]:
        """Which of `rows` are not the child of the one before."""
        return [0, *(np.flatnonzero(self.parents[rows[1:]] != rows[:-1]) + 1).tolist()]

    def _tiles(self, rows: np.ndarray) -> Iterator[_Cut]:
        size, parents = TILE_ROWS[self.device.type], self.parents[rows].tolist()
        stops = rows.searchsorted(self.ends[rows]).tolist()
        branches, start = self._branches(rows), 0
        while start < len(rows):
            stop, limit = stops[start], start + size
            if stop > limit:  # a cut where a branch begins often needs no state of its own
                branch = branches[bisect_right(branches, limit) - 1]
                stop = branch if branch > start + size // 2 else limit
            else:
                while stop < len(rows) and parents[stop] == parents[start] and stops[stop] <= limit:
                    stop = stops[stop]
            yield _Cut(parents[start], rows[start:stop])
            start = stop

    def _chains(self, rows: np.ndarray) -> Iterator[_Cut]:
        for own in np.split(rows, self._branches(rows)[1:]):
            yield _Cut(self.parents.item(own.item(0)), own)

    def _by_depth(
        self, cut_up: Callable[[np.ndarray], Iterator[_Cut]]
    ) -> tuple[list[list[_Cut]], np.ndarray]:
        """The pieces at each depth, and a mask of the rows after which a state is needed."""
        # Both have a last entry for the start of a sequence.
        depth_after = np.zeros(len(self.ends) + 1, np.int64)  # of a piece that hangs from each row
        has_state = np.zeros(len(self.ends) + 1, bool)
        has_state[self.wanted] = True
        depths = defaultdict(list)
        for cut in (cut for rows in self._needed() for cut in cut_up(rows)):
            depth = depth_after.item(cut.parent)
            depth_after[cut.rows], has_state[cut.parent] = depth + 1, True
            depths[depth].append(cut)
        return list(depths.values()), has_state[:-1]

    @cached_property
    def query_of(self) -> np.ndarray:
        """Each row's number among the queries, or -1."""
        numbers = np.full(len(self.ends), -1)
        numbers[self.queries] = np.arange(len(self.queries))
        return numbers

    @cached_property
    def tiling(self) -> Tiling:
        step = max(1, TILE_ROWS[self.device.type] // _TILE_SIZES)
        depths, has_state = self._by_depth(self._tiles)
        tiler = _Tiler(self, has_state)
        for depth, cuts in enumerate(depths):
            alike = defaultdict(list)
            for cut in cuts:
                alike[cut.parent == _START, -(-len(cut.rows) // step) * step].append(cut)
            for (_, size), group in alike.items():
                tiler.add(group, depth, size)
        return tiler.tiling()

    @cached_property
    def chaining(self) -> Chaining:
        depths, has_state = self._by_depth(self._chains)
        has_state[self.given] = False
        kept = np.concatenate([self.given, np.flatnonzero(has_state)])
        state_of = np.full(len(self.ends) + 1, -1)
        state_of[kept] = np.arange(len(kept))
        cuts = [cut for each in depths for cut in each]
        rows = np.concatenate([self.given[:0], *(cut.rows for cut in cuts)])
        offsets = np.cumsum([0, *(len(cut.rows) for cut in cuts)])
        befores = state_of[[cut.parent for cut in cuts]]
        arrays = offsets, befores, rows, self.query_of[rows], state_of[rows], state_of[self.wanted]
        *chains, wanted = all_to_device(arrays, np.int64, self.device)
        spans = [range(*pair) for pair in pairwise(accumulate(map(len, depths), initial=0))]
        return Chaining(Chains(*chains), spans, len(kept), wanted)


class _Tiler:
    """Gathers the groups' indices on the host, a depth at a time, to send them in one copy."""

    def __init__(self, layout: RecurrenceLayout, has_state: np.ndarray) -> None:
        self.layout, self.has_state = layout, has_state
        self.state_of = np.full(len(layout.ends), -1)
        self.state_of[layout.given] = np.arange(len(layout.given))
        self.outputs = np.zeros((len(layout.queries), 3), np.int64)
        self.n_states, self.n_outputs = len(layout.given), 0
        self.first_states = [0]  # the number of the first state that each depth may follow
        self.groups: list[tuple[int, list[np.ndarray], np.ndarray]] = []

    def add(self, cuts: list[_Cut], depth: int, size: int) -> None:
        if depth + 1 == len(self.first_states):
            self.first_states.append(self.n_states)
        counts, places = np.array([len(cut.rows) for cut in cuts])[:, None], np.arange(size)
        real, firsts = places < counts, counts.cumsum()[:, None] - counts
        rows = np.concatenate([cut.rows for cut in cuts])[firsts + np.minimum(places, counts - 1)]
        visible = (places <= places[:, None]) & (rows[:, :, None] < self.layout.ends[rows][:, None])

        parents = np.array([cut.parent for cut in cuts if cut.parent != _START], np.int64)
        before = self.state_of[parents] - self.first_states[depth]
        exits = (real & self.has_state[rows]).nonzero()
        self.state_of[rows[exits]] = self.n_states + np.arange(len(exits[0]))
        self.n_states += len(exits[0])

        queries = self.layout.query_of[rows]
        tiles, inside = (real & (queries >= 0)).nonzero()
        where = self.n_outputs + tiles * size, np.full(len(tiles), size), inside
        self.outputs[queries[tiles, inside]] = np.stack(where, 1)
        queries = queries.clip(0) if len(tiles) else queries[:0]
        self.n_outputs += queries.size
        self.groups.append((depth, [rows, queries, before, *exits], visible))

    def tiling(self) -> Tiling:
        device = self.layout.device
        arrays = [array for _, indices, _ in self.groups for array in indices]
        tensors = iter(all_to_device(arrays, np.int64, device))
        depths: list[list[TileGroup]] = [[] for _ in self.first_states[1:]]
        for depth, indices, visible in self.groups:
            own = [next(tensors) for _ in indices]
            depths[depth].append(TileGroup._make([*own, to_device(visible, device).float()]))
        return Tiling(depths, self.outputs, self.state_of[self.layout.wanted])
