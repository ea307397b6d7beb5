"""Edits and reads, as hooks on a batch's packed rows. At each site the edits come first."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from tailrace.engine.changes import Change
from tailrace.engine.errors import ModelError
from tailrace.engine.models.shell import BlockInputs
from tailrace.engine.models.weights import Weights
from tailrace.engine.sites import Site
from tailrace.engine.tree.batch import Batch, Step
from tailrace.engine.tree.blocks import Block
from tailrace.engine.tree.indices import Move
from tailrace.engine.tree.outer_sites import visited_inputs
from tailrace.engine.tree.site_moves import SiteMoves
from tailrace.engine.tree.state import PassState
from tailrace.kernels.tree_attention import to_device


class Hooks:
    """The hooks of one run of one batch. Running the batch again writes the same rows again."""

    def __init__(self, state: PassState, weights: Weights) -> None:
        self.state, self.weights, self.model = state, weights, weights.checkpoint.sites
        # A sum cannot be written twice, so these wait until the batch has succeeded.
        self.pooled: dict[Site, Tensor] = {}

    @contextmanager
    def at(self, block: Block, batch: Batch) -> Iterator[None]:
        """While inside, the block's sites are edited and read, and then its output is."""
        block.output_hook = partial(self._at_layer, batch)
        if batch.plan.sites_in_block.get(block.layer):
            block.inner_hooks = partial(self._inside, batch, block.layer)
        try:
            yield
        finally:
            block.output_hook = block.inner_hooks = None

    def inputs(self, batch: Batch) -> BlockInputs:
        """Layer 0 and the blocks' arguments, with the sites of the embedding edited and read."""
        return visited_inputs(
            self.weights,
            batch.indices[batch.tokens],
            batch.indices[batch.positions],
            batch.plan.dtype,
            embed=0 in batch.layers,
            outer=batch.plan.outer_sites,
            visit=partial(self.visit, batch.at_sites),
        )

    def visit(self, moves: SiteMoves, site: Site, rows: Tensor) -> Tensor:
        """Edit and read the rows of a site that is no layer. They are not changed in place."""
        self._give_donors(moves, site, rows)
        if any(site in edits for edits in moves.edits):
            spare = moves.rows.shift
            rows = self._edit(moves, site, torch.cat([rows[:spare], rows]))[spare:]
        self._read(moves, site, rows)
        if rows.requires_grad and (move := moves.gradients.at(site)):
            rows = rows.view_as(rows)  # so that the model goes on from this very tensor
            rows.register_hook(lambda x: move.copy(x, self.state.output.gradients[site]))
        return rows

    def _inside(
        self, batch: Batch, layer: int, module: nn.Module, step: Step
    ) -> AbstractContextManager[None]:
        moves = batch.in_steps[step.kind]
        if not (sites := list(filter(moves.uses, batch.plan.sites_in_block[layer]))):
            return nullcontext()

        def visit(site: Site, rows: Tensor) -> Tensor:
            if rows.shape[0] != len(step.rows):
                raise ModelError(f"{site} does not have one row for each token. Use another site.")
            return self.visit(moves, site, rows)

        return self.model.visiting(module, sites, visit, block=layer - 1)

    def _at_layer(self, batch: Batch, layer: int, hidden: Tensor) -> None:
        if move := batch.exports.at(layer):
            move.copy(hidden, self._bases(layer, hidden))
        if move := batch.imports.at(layer):
            move.copy(self._bases(layer, hidden), hidden)
        if move := batch.copies.at(layer):
            move.copy(hidden, hidden)
        self._give_donors(batch.at_sites, layer, hidden)
        self._edit(batch.at_sites, layer, hidden)
        self._read(batch.at_sites, layer, hidden)

    def _give_donors(self, moves: SiteMoves, site: Site, rows: Tensor) -> None:
        """A donor's row waits in a buffer, since its forks may be in a later step or batch."""
        state = self.state
        for number, donors in enumerate(moves.donors):
            if move := donors.at(site):
                if number not in state.donors:
                    nodes = state.plan.changes.rounds[number].donors
                    assert nodes is not None
                    state.donors[number] = rows.new_empty(len(nodes.nodes), *rows.shape[1:])
                move.copy(rows.detach(), state.donors[number])

    def _edit(self, moves: SiteMoves, site: Site, rows: Tensor) -> Tensor:
        """Change `rows` in place."""
        for number, edits in enumerate(moves.edits):
            if move := edits.at(site):
                move.write(self._changed(number, move, rows), rows)
        return rows

    def _changed(self, number: int, move: Move, rows: Tensor) -> Tensor:
        change, donors = self._changes(rows.device)[number], None
        if change.kind == "donor":
            donors = self.state.donors[number].index_select(0, move.sources)
        if change.overwrites:  # only the shape of the old rows is needed
            old = rows[:1].expand(len(move.host_targets), *rows.shape[1:])
        else:
            old = rows.index_select(0, move.targets)
        return change.apply(old, move.sources, donors)

    def _read(self, moves: SiteMoves, site: Site, rows: Tensor) -> None:
        if (move := moves.reads.at(site)) is None:
            return
        buffer = self.state.output.activations[site]
        rows = rows.detach() if rows.requires_grad else rows
        is_alike = buffer.device == rows.device and buffer.dtype == rows.dtype
        if self.state.plan.pools is not None:
            taken = rows.index_select(0, move.sources).to(buffer)
            self.pooled[site] = buffer.index_add(0, move.targets.to(buffer.device), taken)
        elif not moves.rows.padded and move.run and is_alike:
            torch.index_select(rows, 0, move.sources, out=buffer[move.run])
        else:
            move.copy(rows, buffer)

    def _bases(self, layer: int, hidden: Tensor) -> Tensor:
        state = self.state
        if layer not in state.bases:
            rows = int(np.count_nonzero(state.plan.changes.copies.layers == layer))
            state.bases[layer] = hidden.new_empty(rows, hidden.shape[1])
        return state.bases[layer]

    def _changes(self, device: torch.device) -> list[Change]:
        """Each round's change, with its tables on the device."""
        state = self.state
        if state.changes is None:
            state.changes = [
                one.change.mapped(lambda table: to_device(table.contiguous().numpy(), device))
                for one in state.plan.changes.rounds
            ]
        return state.changes
