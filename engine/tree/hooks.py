"""Edits and reads, as hooks on a batch's packed rows. Their site is a block's output."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.tree.batch import Batch
from tailrace.engine.tree.blocks import Block
from tailrace.engine.tree.state import PassState
from tailrace.kernels.tree_attention import to_device


class Hooks:
    """The hooks of one run of one batch. Running the batch again writes the same rows again."""

    def __init__(self, state: PassState) -> None:
        self.state = state
        # A sum cannot be written twice, so these wait until the batch has succeeded.
        self.pooled: dict[int, Tensor] = {}

    @contextmanager
    def at(self, block: Block, batch: Batch) -> Iterator[None]:
        """While inside, the block's output is edited, and then read."""
        block.output_hooks = [partial(self._edit, batch), partial(self._read, batch)]
        try:
            yield
        finally:
            block.output_hooks = []

    def _edit(self, batch: Batch, layer: int, hidden: Tensor) -> None:
        if move := batch.exports.at(layer):
            move.copy(hidden, self._bases(layer, hidden))
        if move := batch.imports.at(layer):
            move.copy(self._bases(layer, hidden), hidden)
        if move := batch.copies.at(layer):
            move.copy(hidden, hidden)
        if move := batch.replacements.at(layer):
            move.copy(self._vectors(hidden.device), hidden)
        if move := batch.additions.at(layer):
            # Added in float32, and rounded once.
            shifts = self._vectors(hidden.device).index_select(0, move.sources)
            move.write(shifts.add_(hidden.index_select(0, move.targets)), hidden)

    def _read(self, batch: Batch, layer: int, hidden: Tensor) -> None:
        if (move := batch.reads.at(layer)) is None:
            return
        buffer = self.state.output.activations[layer]
        if batch.plan.pools is not None:
            rows = hidden.index_select(0, move.sources).to(buffer)
            self.pooled[layer] = buffer.index_add(0, move.targets.to(buffer.device), rows)
        elif not batch.padded and move.run and buffer.device == hidden.device:
            torch.index_select(hidden, 0, move.sources, out=buffer[move.run])
        else:
            move.copy(hidden, buffer)

    def _bases(self, layer: int, hidden: Tensor) -> Tensor:
        state = self.state
        if layer not in state.bases:
            rows = int(np.count_nonzero(state.plan.changes.copies.layers == layer))
            state.bases[layer] = hidden.new_empty(rows, hidden.shape[1])
        return state.bases[layer]

    def _vectors(self, device: torch.device) -> Tensor:
        state = self.state
        if state.vectors is None:
            state.vectors = to_device(state.plan.changes.vectors.numpy(), device)
        return state.vectors
