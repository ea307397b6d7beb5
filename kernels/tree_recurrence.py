"""A recurrence over a token tree, where each row goes on from its parent's state.

The rows, which are in depth-first order, are cut into tiles. A tile is the top of a large subtree,
or several small subtrees with one parent, so it follows one state. A state is made only where a
tile hangs, and the tiles that are as many tiles deep run together.

Every row's update comes packed in one `table` [rows, width], as keys and values do for attention.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels.recurrence import Rule, Tile
from tailrace.kernels.tree_attention import all_to_device, to_device

# A tile's work grows with its square, but a GPU would sooner have few and large ones.
TILE_ROWS = {"cpu": 64, "cuda": 128}
_TILE_SIZES = 4  # tiles are padded to one of this many sizes
_START = -1  # the parent of a sequence's first row


class _Cut(NamedTuple):
    """One tile's rows, and the row whose state they follow."""

    parent: int
    rows: np.ndarray


class _Group(NamedTuple):
    """Tiles of one depth and size. Each is padded with copies of its last row."""

    rows: Tensor  # [tiles * size] rows of the table
    queries: Tensor  # [tiles * size]: each one's number among the queries; empty if none is one
    before: Tensor  # [tiles] among the states of the depth before; empty at a sequence's start
    exit_tiles: Tensor  # the rows after which a state is made, by their tile
    exit_rows: Tensor  # and their place in it
    visible: Tensor  # [tiles, size, size]


class _Tiling(NamedTuple):
    depths: list[list[_Group]]
    outputs: np.ndarray  # [queries, 3]: the rows before its tile, its tile's size, its place there
    states: np.ndarray  # each wanted state's number: the given ones, and then in the order made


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

    def cuts(self) -> Iterator[_Cut]:
        """Tiles of all the rows that are needed. Each comes after the one that holds its parent."""
        targets = np.union1d(self.queries, self.wanted)
        starts = np.full(len(targets), _START)  # the last given state on each one's path
        for row in self.given.tolist():
            starts[(row <= targets) & (targets < self.ends[row])] = row
        for start in np.unique(starts).tolist():
            count = np.zeros(len(self.ends) + 1, np.int64)  # of the targets before each row
            count[targets[starts == start] + 1] = 1
            count = count.cumsum()
            rows = np.flatnonzero(count[self.ends] > count[:-1])
            yield from self._cut(rows[rows > start])

    def _cut(self, rows: np.ndarray) -> Iterator[_Cut]:
        size, parents = TILE_ROWS[self.device.type], self.parents[rows].tolist()
        stops = rows.searchsorted(self.ends[rows]).tolist()
        branches = [0, *(np.flatnonzero(self.parents[rows[1:]] != rows[:-1]) + 1).tolist()]
        start = 0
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

    @cached_property
    def tiling(self) -> _Tiling:
        step = max(1, TILE_ROWS[self.device.type] // _TILE_SIZES)
        depth_after = np.zeros(len(self.ends) + 1, np.int64)  # of a tile that hangs from each row
        has_state = np.zeros(len(self.ends) + 1, bool)
        has_state[self.wanted] = True
        alike = defaultdict(list)
        for cut in self.cuts():
            depth = depth_after.item(cut.parent)
            depth_after[cut.rows], has_state[cut.parent] = depth + 1, True
            alike[depth, cut.parent == _START, -(-len(cut.rows) // step) * step].append(cut)
        tiler = _Tiler(self, has_state)
        for (depth, _, size), cuts in sorted(alike.items()):
            tiler.add(cuts, depth, size)
        return tiler.tiling()


class _Tiler:
    """Gathers the groups' indices on the host, a depth at a time, to send them in one copy."""

    def __init__(self, layout: RecurrenceLayout, has_state: np.ndarray) -> None:
        self.layout, self.has_state = layout, has_state
        self.query_of = np.full(len(layout.ends), -1)
        self.query_of[layout.queries] = np.arange(len(layout.queries))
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

        queries = self.query_of[rows]
        tiles, inside = (real & (queries >= 0)).nonzero()
        where = self.n_outputs + tiles * size, np.full(len(tiles), size), inside
        self.outputs[queries[tiles, inside]] = np.stack(where, 1)
        queries = queries.clip(0) if len(tiles) else queries[:0]
        self.n_outputs += queries.size
        self.groups.append((depth, [rows, queries, before, *exits], visible))

    def tiling(self) -> _Tiling:
        device = self.layout.device
        arrays = [array for _, indices, _ in self.groups for array in indices]
        tensors = iter(all_to_device(arrays, np.int64, device))
        depths: list[list[_Group]] = [[] for _ in self.first_states[1:]]
        for depth, indices, visible in self.groups:
            own = [next(tensors) for _ in indices]
            depths[depth].append(_Group._make([*own, to_device(visible, device).float()]))
        return _Tiling(depths, self.outputs, self.state_of[self.layout.wanted])


def tree_recurrence(
    query: Tensor, table: Tensor, layout: RecurrenceLayout, rule: Rule, given: Tensor | None = None
) -> Tensor:
    """The output [queries, heads, d_value], for `query` [queries, key_heads, d_key].

    `given` holds the states of `layout.given`.
    """
    outputs = []
    for group, tile, _ in _tiles(table, layout, rule, given):
        if len(group.queries):
            q = query.index_select(0, group.queries).unflatten(0, group.visible.shape[:2])
            outputs.append(tile.outputs(q).flatten(0, 2))
    out = torch.cat(outputs).index_select(0, layout.output_places(rule.heads))
    return out.view(len(query), rule.heads, -1).to(table.dtype)


def tree_states(
    table: Tensor, layout: RecurrenceLayout, rule: Rule, given: Tensor | None = None
) -> Tensor:
    """The states [wanted, *rule.state_shape] after the rows `layout.wanted`."""
    numbers = layout.tiling.states
    wanted = table.new_empty(len(numbers), *rule.state_shape, dtype=torch.float32)
    first = 0
    # A long prompt makes many states on its way, so each is let go unless it is wanted.
    for made in chain([given], (after for _, _, after in _tiles(table, layout, rule, given))):
        if made is not None:
            for place in np.flatnonzero(
                (first <= numbers) & (numbers < first + len(made))
            ).tolist():
                wanted[place] = made[numbers.item(place) - first]
            first += len(made)
    return wanted


def _tiles(
    table: Tensor, layout: RecurrenceLayout, rule: Rule, given: Tensor | None
) -> Iterator[tuple[_Group, Tile, Tensor | None]]:
    """Each group with its tiles, and the states that it makes. Only two depths' are held."""
    states = given
    for groups in layout.tiling.depths:
        made = []
        for group in groups:
            rows = table.index_select(0, group.rows).unflatten(0, group.visible.shape[:2])
            before = None
            if states is not None and len(group.before):
                before = states.index_select(0, group.before)
            tile = Tile(rows, group.visible, before, rule)
            after = tile.states(group.exit_tiles, group.exit_rows) if len(group.exit_rows) else None
            made += [] if after is None else [after]
            yield group, tile, after
        states = torch.cat(made) if len(made) > 1 else next(iter(made), None)


def dense_recurrence(
    query: Tensor, table: Tensor, places: Tensor, visible: Tensor, rule: Rule
) -> Tensor:
    """As `tree_recurrence`, with a small tree as one tile. Its shapes suit a CUDA graph.

    `places` are the queries' rows, and `visible` is [rows, rows]. All of `table` must be finite.
    """
    spread = query.new_zeros(len(table), *query.shape[1:]).index_copy(0, places, query)
    out = Tile(table[None], visible[None].float(), None, rule).outputs(spread[None])
    return out[0].transpose(0, 1).index_select(0, places).to(table.dtype)
