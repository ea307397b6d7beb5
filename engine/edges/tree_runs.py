"""Altered copies of some prompts as branches of one token tree, which share their first tokens."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.anatomy.places import Visit
from tailrace.engine.edges.runs import ContrastLine, Runs, Stopped, unchanged
from tailrace.engine.models.weights import BlockInputs, Weights
from tailrace.engine.request import Ints
from tailrace.engine.sites import Site
from tailrace.engine.tree.mixer import Queries, Table, TreeMixer
from tailrace.kernels.tree_attention import to_device


class _Step(NamedTuple):
    """Some rows of the copies, going through a block together."""

    rows: Tensor
    inputs: BlockInputs
    queries: Queries
    # Puts the keys and values of the shared tokens, the other rows and these in the tree's order.
    order: Tensor | None


class _Branches:
    """The tree of `copies` of each line: its shared tokens, and then each copy's rows."""

    def __init__(self, runs: "TreeRuns", copies: int) -> None:
        self._inputs, self._device, width = runs.inputs, runs.device, runs.n_rows
        ends, positions, shared = [], [], []
        for line in runs.lines:
            first = len(ends) + line.start
            shared += range(len(ends), first)
            ends += [first + copies * width] * line.start
            ends += [first + (copy + 1) * width for copy in range(copies) for _ in range(width)]
            positions += [*range(line.start), *list(range(line.start, line.start + width)) * copies]
        self._ends, self._positions = np.array(ends), np.array(positions)
        self._shared = np.array(shared, np.int64)
        self._nodes = np.delete(np.arange(len(ends)), self._shared)
        self._rows = np.arange(len(self._nodes)).reshape(len(runs.lines), copies, width)
        self._scored = np.take_along_axis(self._rows, runs.scored_rows[:, None], 2).ravel()

    @cached_property
    def whole(self) -> _Step:
        return self._step(self._rows.ravel())

    @cached_property
    def scored(self) -> _Step:
        return self._step(self._scored)

    @cached_property
    def unscored(self) -> _Step:
        return self._step(np.delete(self._rows, self._scored))

    def _step(self, rows: Ints) -> _Step:
        device, (_, copies, width) = self._device, self._rows.shape
        queries = self._nodes[rows]
        order = np.concatenate([self._shared, np.delete(self._nodes, rows), queries]).argsort()
        in_one_copy = rows // (copies * width) * width + rows % width
        return _Step(
            to_device(rows, device),
            self._inputs.take(to_device(in_one_copy, device)),
            Queries(self._ends, self._positions, np.ones(len(order), bool), queries, device),
            None if (np.diff(order) > 0).all() else to_device(order, device),
        )


class TreeRuns(Runs):
    """The shared tokens are run once, when this is made, and only their keys and values stay."""

    def __init__(self, weights: Weights, lines: Sequence[ContrastLine]) -> None:
        super().__init__(lines, weights.checkpoint.depth, weights.like)
        self._weights, self._branches = weights, dict[int, _Branches]()
        self.inputs = self._inputs(corrupted=False)
        self._shared_kv = self._run_shared()

    @property
    def rows_per_copy(self) -> int:
        return len(self.lines) * self.n_rows

    def embed(self, *, corrupted: bool) -> Tensor:
        inputs = self._inputs(corrupted=True) if corrupted else self.inputs
        return inputs.hidden.view(len(self.lines), 1, self.n_rows, -1)

    def run(
        self, layer: int, x: Tensor, sites: Collection[Site] = (), visit: Visit = unchanged
    ) -> Tensor:
        return self._through(range(layer, self.depth), x, sites, visit)

    def finish(self, layer: int, x: Tensor) -> Tensor:
        """In the last block, the rows that are not scored stop at their keys and values."""
        last, branches = self.depth - 1, self._branches_of(x)
        if layer > last or self.n_rows == self.scored_rows.shape[1]:
            return super().finish(layer, x)
        hidden = self._through(range(layer, last), x).flatten(0, 2)
        unscored, scored, kv = branches.unscored, branches.scored, list[Tensor]()
        with suppress(Stopped):
            mixer = TreeMixer(unscored.queries, partial(_keep, kv, stop=True))
            self._weights.run_block(last + 1, hidden[unscored.rows], unscored.inputs, mixer)
        return self._block(last, hidden[scored.rows], scored, kv).unflatten(0, (*x.shape[:2], -1))

    def _through(
        self, blocks: range, x: Tensor, sites: Collection[Site] = (), visit: Visit = unchanged
    ) -> Tensor:
        def visit_rows(site: Site, rows: Tensor) -> Tensor:
            if site not in sites:
                return rows
            own = rows.unflatten(0, x.shape[:3])
            return rows if (new := visit(site, own)) is own else new.flatten(0, 2)

        all_sites, step = self._weights.checkpoint.sites, self._branches_of(x).whole
        hidden = visit_rows(blocks.start, x.to(self.dtype).flatten(0, 2))
        for block in blocks:
            module = self._weights.blocks[block + 1]
            inner = [s for s in sites if isinstance(s, str) and all_sites.layer(s) == block + 1]
            with all_sites.visiting(module, inner, visit_rows, block=block):
                hidden = self._block(block, hidden, step)
            hidden = visit_rows(block + 1, hidden)
        return hidden.unflatten(0, x.shape[:3])

    def _block(self, block: int, x: Tensor, step: _Step, others: Sequence[Tensor] = ()) -> Tensor:
        def with_earlier(kv: Tensor) -> Table:
            joined = torch.cat([*self._shared_kv[block : block + 1], *others, kv])
            return Table(joined if step.order is None else joined.index_select(0, step.order))

        mixer = TreeMixer(step.queries, with_earlier)
        return self._weights.run_block(block + 1, x, step.inputs, mixer)

    def _branches_of(self, x: Tensor) -> _Branches:
        if (copies := x.shape[1]) not in self._branches:
            self._branches[copies] = _Branches(self, copies)
        return self._branches[copies]

    def _inputs(self, *, corrupted: bool) -> BlockInputs:
        # Padding repeats the last token at its position, since the next may be past the context.
        positions = [
            np.minimum(np.arange(self.n_rows) + line.start, len(line.clean) - 1)
            for line in self.lines
        ]
        return self._inputs_at(positions, corrupted=corrupted)

    def _inputs_at(self, positions: list[Ints], *, corrupted: bool = False) -> BlockInputs:
        ids = [line.corrupted if corrupted else line.clean for line in self.lines]
        tokens = [own[places] for own, places in zip(ids, positions, strict=True)]
        both = to_device(np.array([np.concatenate(tokens), np.concatenate(positions)]), self.device)
        return self._weights.inputs(both[0], both[1], self.dtype)

    def _run_shared(self) -> list[Tensor]:
        """Each block's keys and values of the shared tokens. There are none if no line has any."""
        starts, kv = np.array([line.start for line in self.lines]), list[Tensor]()
        if not starts.any():
            return kv
        positions = [np.arange(start) for start in starts]
        ends, inputs = starts.cumsum().repeat(starts), self._inputs_at(positions)
        live, rows = np.ones(len(ends), bool), np.arange(len(ends))
        queries = Queries(ends, np.concatenate(positions), live, rows, self.device)
        hidden = inputs.hidden
        with suppress(Stopped):
            for layer in range(1, self.depth + 1):
                mixer = TreeMixer(queries, partial(_keep, kv, stop=layer == self.depth))
                hidden = self._weights.run_block(layer, hidden, inputs, mixer)
        return kv


def _keep(kept: list[Tensor], kv: Tensor, *, stop: bool) -> Table:
    kept.append(kv)
    if stop:
        raise Stopped
    return Table(kv)
