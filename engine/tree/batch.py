"""One batch of a plan: a run of the tree's nodes, and the rows that each block works on.

All of it is worked out on the host. What is derived from it on the device belongs to one run of
the batch and is never kept here, or a CUDA graph would keep the first batch's values.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np
from torch import Tensor

from tailrace.engine.request import Ints
from tailrace.engine.sites import Site
from tailrace.engine.tree.indices import NO_MOVES, Indices, MoveLists, Moves, columns_of
from tailrace.engine.tree.padding import (
    pad_copies,
    pad_steps,
    padded_copies,
    padded_keys,
    padded_rows,
)
from tailrace.engine.tree.plan import Plan
from tailrace.engine.tree.site_moves import Rows, SiteMoves, in_batch
from tailrace.engine.tree.token_tree import distinct

# Rows of which only the keys and values are needed; rows that go through the whole block; and rows
# that also have their gradient taken.
StepKind: TypeAlias = Literal["kv_only", "forward", "taped"]
SPARE_SLOT = 0  # of the prefix cache's pool, in which slot i is row i + 1


class OutputRows(NamedTuple):
    """How many rows each part of an output has."""

    taps: int
    logits: int
    targets: int

    @classmethod
    def of(cls, plan: Plan) -> Self:
        taps = len(next(iter(plan.taps.values()), ()))
        if plan.pools is not None:
            taps = int(plan.pools.max(initial=-1)) + 1
        return cls(taps, len(plan.logit_nodes), len(plan.target_nodes))

    def padded(self, tree_rows: int) -> "OutputRows":
        """For a graph. Each part that is wanted at all ends in a spare row."""
        taps, logits = (count and padded_copies(count) + 1 for count in (self.taps, self.logits))
        targets = tree_rows if self.targets <= tree_rows else padded_copies(self.targets)
        return OutputRows(taps, logits, self.targets and targets + 1)


@dataclass(eq=False)
class Step:
    """Some of a batch's rows going through a block together."""

    kind: StepKind
    sources: Tensor  # the rows that are read
    targets: Tensor  # and written: the same, except for padding
    rows: Ints  # the targets, on the host
    live: np.ndarray  # which rows of the KV cache hold keys by then
    whole: bool  # whether these are all the rows

    def take(self, hidden: Tensor) -> Tensor:
        return hidden if self.whole else hidden.index_select(0, self.sources)

    def put(self, hidden: Tensor, values: Tensor) -> Tensor:
        return values if self.whole else hidden.index_copy_(0, self.targets, values)

    def part(self, span: slice) -> Self:
        sources, targets, rows = self.sources[span], self.targets[span], self.rows[span]
        return replace(self, sources=sources, targets=targets, rows=rows, whole=False)


class Batch:
    """The indices with which `nodes` go through `layers`, of a model with `depth` blocks.

    Its rows are the computed nodes. The rows of its KV cache are the ancestors of `nodes`, and then
    all of `nodes`. A `padded` batch is a whole plan, with spare rows at the end of both.
    """

    def __init__(
        self, plan: Plan, nodes: range, layers: range, depth: int, *, padded: bool = False
    ) -> None:
        self.plan, self.nodes, self.padded = plan, nodes, padded
        self.layers = range(layers.start, min(layers.stop, plan.depth + 1))
        self.indices = Indices()
        self.indices.signature += [self.layers, plan.gradients, tuple(plan.taps)]
        span = np.arange(nodes.start, nodes.stop)
        ancestors = (plan.ends[: nodes.start] > nodes.start).nonzero()[0]
        self.n_ancestors, self.kv_nodes = len(ancestors), np.concatenate([ancestors, span])
        self.row_nodes = span[plan.computed[nodes.start : nodes.stop]]
        self.row_places = self.row_nodes + (len(ancestors) - nodes.start)  # in the KV cache
        self.n_rows, self.n_kv_rows = len(self.row_nodes), len(self.kv_nodes)
        self.output_rows = OutputRows.of(plan)
        if padded:
            self.n_rows = self.n_kv_rows = padded_keys(self.n_kv_rows + 1)
            self.output_rows = self.output_rows.padded(self.n_rows)
            self.indices.signature.append(self.output_rows)
        self._row_of = np.full(len(plan.ends), -1)
        self._row_of[self.row_nodes] = np.arange(len(self.row_nodes))
        self._steps: dict[int, list[Step]] = {}
        self._index_rows()
        self._index_blocks()
        self._index_copies()
        self._index_sites()
        self._index_head(depth)

    def steps(self, layer: int) -> list[Step]:
        """What block `layer` does, in order. The blocks of one phase share their steps."""
        phase = self._phase_of[layer]
        if phase not in self._steps:
            self._steps[phase] = steps = []
            for kind, moves in self._step_rows.items():
                if move := moves.at(layer):
                    live = self._live[phase]
                    if self.plan.gradients and kind != "taped":  # which has yet to write its keys
                        live = live & ~self._taped_kv_rows
                    whole = len(move.host_targets) == self.n_rows
                    whole = whole and not self.padded and kind != "taped"
                    steps.append(
                        Step(kind, move.sources, move.targets, move.host_targets, live, whole)
                    )
        return self._steps[phase]

    def live(self, layer: int) -> np.ndarray:
        """Which rows of the KV cache hold keys in block `layer`, once all its steps have run."""
        live: np.ndarray = self._live[self._phase_of[layer]]
        return live

    @property
    def taped_rows(self) -> int:
        """The rows whose gradient is taken, summed over the blocks."""
        lists = self._step_rows.get("taped", NO_MOVES).lists
        return int(lists.counts @ np.array([len(layers) for layers in lists.sites], np.int64))

    @cached_property
    def kv_ends(self) -> Ints:
        """For each row of the KV cache, the row at which its subtree ends."""
        return np.asarray(self.kv_nodes.searchsorted(self.plan.ends[self.kv_nodes]))

    @cached_property
    def _phase_of(self) -> dict[int, int]:
        return {layer: phase for phase, layers in enumerate(self._phases) for layer in layers}

    @cached_property
    def _taped_kv_rows(self) -> np.ndarray:
        taped = np.zeros(len(self.kv_nodes), bool)
        taped[self.row_places] = self.plan.fork_layer[self.row_nodes] >= 0
        return taped

    def _index_rows(self) -> None:
        plan, rows = self.plan, self.n_rows
        self.tokens = self._add("tokens", plan.tokens[self.row_nodes], rows)
        self.positions = self._add("positions", plan.positions[self.row_nodes], rows)
        self.places = self._add("places", self.row_places, rows, self.n_kv_rows - 1)
        # The rows of the KV cache that are ancestors of the next batch.
        onward = (plan.ends[self.kv_nodes] > self.nodes.stop).nonzero()[0]
        self.onward = self.indices.add("onward", onward) if len(onward) else None
        if self.padded:  # its mask is made on the device
            self.mask_ends = self._add("ends", plan.ends, self.n_kv_rows)
            self.mask_positions = self._add("kv positions", plan.positions, self.n_kv_rows)

    def _index_blocks(self) -> None:
        """Within a phase, which is a run of blocks, no row joins or leaves."""
        plan, blocks = self.plan, range(max(1, self.layers.start), self.layers.stop)
        fork_layer, last_kv = plan.fork_layer[self.kv_nodes], plan.last_kv_layer[self.kv_nodes]
        last_output = plan.last_output_layer[self.row_nodes]
        # A graph's row runs to the end of its last block: that costs less than a second step.
        changes = [fork_layer, last_kv] if self.padded else [fork_layer, last_kv, last_output]
        firsts = [layer + 1 for layer in distinct(np.concatenate(changes))]
        firsts = [*blocks[:1], *(first for first in firsts if blocks.start < first < blocks.stop)]
        self._phases = [range(*pair) for pair in pairwise([*firsts, blocks.stop])]
        layer = np.array(firsts, np.int64)[:, None]
        self._live = (fork_layer < layer) & (layer <= last_kv)  # [phases, rows of the KV cache]

        masks: dict[StepKind, np.ndarray] = {"forward": self._live[:, self.row_places]}
        if plan.gradients:
            masks["taped"] = masks["forward"] & self._taped_kv_rows[self.row_places]
            masks["forward"] &= ~masks["taped"]
        if not self.padded:
            masks = {"kv_only": masks["forward"] & (layer > last_output), **masks}
            masks["forward"] &= layer <= last_output
        self._step_masks = masks  # each [phases, rows]
        self._step_rows: dict[StepKind, Moves] = {}
        for kind, mask in masks.items():
            counts, rows = columns_of(mask)
            if len(rows):
                lists = MoveLists(self._phases, counts, rows, rows)
                lists = pad_steps(lists, self.n_rows - 1) if self.padded else lists
                self._step_rows[kind] = self.indices.add_moves(kind, lists)

        loads = self._cached(plan.load_slots)
        self.loads = self._moves("loads", loads, self.n_kv_rows - 1)
        saves = self._cached(plan.save_slots)
        saves = saves and saves.reversed()
        self.saves = self._moves("saves", saves, SPARE_SLOT)

    def _cached(self, slots: Ints) -> MoveLists | None:
        """For each phase, rows of the pool and the live rows of the KV cache that they hold."""
        own = slots[self.nodes.start : self.nodes.stop]
        if not len(which := (own >= 0).nonzero()[0]):
            return None
        rows = which + self.n_ancestors
        counts, live = columns_of(self._live[:, rows])
        return MoveLists(self._phases, counts, (own[which] + 1)[live], rows[live])

    def _index_copies(self) -> None:
        self.copies = self.imports = self.exports = NO_MOVES
        layers, nodes, sources = self.plan.changes.copies
        if not len(nodes):
            return
        places = np.arange(len(layers))
        if len(self.nodes) < len(self.plan.ends):  # a sweep has far more copies than one batch's
            start, stop = self.nodes.start, self.nodes.stop
            is_ours = ((start <= nodes) & (nodes < stop)) | ((start <= sources) & (sources < stop))
            places = is_ours.nonzero()[0]
            layers, nodes, sources = self.plan.changes.copies.select(places)
        sources, targets = self._row_of[sources], self._row_of[nodes]
        has_source, has_target, spare = sources >= 0, targets >= 0, self.n_rows - 1
        within = _by_layer(has_source & has_target, layers, sources, targets)
        self.copies = self._moves("copies", within, spare)
        if (has_source != has_target).any():
            # A base that is in an earlier batch than its fork leaves its row in a buffer.
            numbers = places - self.plan.changes.copies.layers.searchsorted(layers)
            arriving = _by_layer(has_target & ~has_source, layers, numbers, targets)
            leaving = _by_layer(has_source & ~has_target, layers, sources, numbers)
            self.imports = self._moves("in", arriving, spare)
            self.exports = self._moves("out", leaving, spare=0)

    def _index_sites(self) -> None:
        """Outside blocks a hook sees every row, and inside one it sees those of a step."""
        plan, padded = self.plan, self.padded
        make = partial(SiteMoves, plan, spare_tap=self.output_rows.taps - 1, add=self._moves)
        row_of = self._row_of[self.nodes.start : self.nodes.stop]
        span = self.nodes.start, len(self.nodes) == len(plan.ends)
        lines: dict[Site, int] = dict.fromkeys([*self.layers, *plan.outer_sites], 0)
        elsewhere = [site for site, layer in plan.outer_sites.items() if layer not in self.layers]
        rows = Rows(lines, row_of[None], *span, self.n_rows - 1, padded, elsewhere)
        self.at_sites = make(rows)

        self.in_steps: dict[StepKind, SiteMoves] = {}
        inner = [(layer, own) for layer, own in plan.sites_in_block.items() if layer in self.layers]
        lines = {site: self._phase_of[layer] for layer, own in inner for site in own}
        for kind, mask in self._step_masks.items() if lines else ():
            in_step = np.where(mask, mask.cumsum(1) - 1, -1)  # [phases, rows]
            by_node = np.where(row_of >= 0, in_step[:, row_of], -1)
            self.indices.signature.append(kind)
            self.in_steps[kind] = make(Rows(lines, by_node, *span, 0, padded, shift=padded))

    def _index_head(self, depth: int) -> None:
        plan, last = self.plan, [(depth,)]
        self.logit_rows = self.scored_rows = self.targets = NO_MOVES
        if depth in self.layers and len(plan.logit_nodes):
            lists = in_batch(last, [self._row_of[plan.logit_nodes]])
            self.logit_rows = self._unembedded("logits", lists, self.output_rows.logits - 1)
        if depth not in self.layers or not len(plan.target_nodes):
            return
        targets = in_batch(last, [self._row_of[plan.target_nodes]])
        if targets is None or not len(targets.sources):
            return
        # Each row that predicts a token is unembedded once, however many tokens follow it.
        is_scored = np.bincount(targets.sources) > 0
        rows = np.flatnonzero(is_scored)
        scored = MoveLists(last, np.array([len(rows)]), rows, rows)
        self.scored_rows = self._unembedded("scored", scored, self.n_rows - 1)
        among_scored = targets._replace(sources=(is_scored.cumsum() - 1)[targets.sources])
        if self.padded:
            spare = self.output_rows.targets - 1
            among_scored = among_scored.padded(np.array([spare]), spare)
        self.targets = self.indices.add_moves("targets", among_scored)
        tokens, size = plan.target_tokens[targets.targets], len(self.targets.lists.sources)
        self.target_tokens = self._add("target tokens", tokens, size)

    def _unembedded(self, name: str, lists: MoveLists | None, spare: int) -> Moves:
        """The move of some rows to the unembedding."""
        if lists is None or not len(lists.sources):
            return NO_MOVES
        if self.padded:
            count = len(lists.sources)
            # With about as many rows as a block, it takes that size and so needs no more graphs.
            steps = [moves.lists.counts.item(-1) for moves in self._step_rows.values()]
            alike = [size for size in steps if size / 2 < count <= size]
            lists = lists.padded(np.array(alike[:1] or [padded_rows(count)]), spare)
        return self.indices.add_moves(name, lists)

    def _add(self, name: str, array: Ints, size: int, fill: int = 0) -> slice:
        if len(array) < size:
            array = np.concatenate([array, np.full(size - len(array), fill)])
        return self.indices.add(name, array)

    def _moves(self, name: str, lists: MoveLists | None, spare: int) -> Moves:
        if lists is None or not len(lists.sources):
            return NO_MOVES
        return self.indices.add_moves(name, pad_copies(lists, spare) if self.padded else lists)


def _by_layer(which: np.ndarray, layers: Ints, sources: Ints, targets: Ints) -> MoveLists:
    """The pairs where the mask `which` is true, in a list for each of the ascending `layers`."""
    counts = np.bincount(layers[which])
    present = np.flatnonzero(counts)
    names = [(layer,) for layer in present.tolist()]
    return MoveLists(names, counts[present], sources[which], targets[which])
