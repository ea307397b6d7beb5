"""The backward pass: the gradient of each sequence's scores at its taps, through its fork's rows.

A small batch keeps every block's activations, so nothing runs twice. Otherwise the tape holds each
block's input, keys and values, and no weights, and the block runs again on the way back.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.sites import Site
from tailrace.engine.tree.batch import Batch, Step
from tailrace.engine.tree.kv_cache import BlockKV
from tailrace.kernels.checks import out_of_memory

# A block's output from (step, input, keys and values).
RunStep: TypeAlias = Callable[[Step, Tensor, BlockKV], Tensor]


@dataclass
class _TapeEntry:
    """The forks' rows going through one block."""

    run: RunStep
    step: Step
    block_kv: BlockKV
    x: Tensor
    y: Tensor | None  # with its history, where activations are kept

    def move_to(self, device: torch.device) -> None:
        self.x = self.x.to(device)
        self.block_kv.move_to(device)


class Tape:
    """What the backward pass needs of one batch."""

    def __init__(self, batch: Batch, *, keeps_activations: bool) -> None:
        self.batch, self.keeps_activations = batch, keeps_activations
        self.seed: Tensor | None = None  # the scores' gradient at the last layer, [rows, d_model]
        self._entries: dict[int, _TapeEntry] = {}

    @property
    def nbytes(self) -> int:
        return sum(entry.x.nbytes + entry.block_kv.nbytes for entry in self._entries.values())

    def record(self, layer: int, run: RunStep, step: Step, x: Tensor, block_kv: BlockKV) -> Tensor:
        """Run a step of block `layer`, and keep what its gradient will need."""
        if layer <= self.batch.plan.lowest_layer:
            return run(step, x, block_kv)
        keep = self.keeps_activations
        with torch.set_grad_enabled(keep):
            y = run(step, x.requires_grad_(keep), block_kv)
        self._entries[layer] = _TapeEntry(run, step, block_kv, x, y if keep else None)
        return y.detach()

    def offload(self) -> None:
        """Wait on the host, for a backward pass that comes only after other batches."""
        for entry in self._entries.values():
            entry.y = None
            entry.move_to(torch.device("cpu"))

    def backward(self, gradient: Tensor, results: Mapping[Site, Tensor]) -> None:
        """Turn `gradient` [rows, d_model], at the batch's last layer, into that at its first.

        On the way, the taps' gradients are written to `results`. Hooks write those inside blocks.
        """
        for layer in reversed(self.batch.layers):
            if reads := self.batch.at_sites.gradients.at(layer):
                reads.copy(gradient, results[layer])
            if entry := self._entries.pop(layer, None):
                entry.move_to(gradient.device)
                # Padding reads the spare row here, whose gradient is zero and stays so.
                rows = entry.step.targets
                upstream = gradient.index_select(0, rows)
                self._through_block(entry, upstream)
                gradient.index_copy_(0, rows, upstream)

    def _through_block(self, entry: _TapeEntry, gradient: Tensor) -> None:
        """Turn the output's gradient into the input's, a few forks at a time if memory is short."""
        try:
            gradient.copy_(_input_gradient(entry, gradient))
            return
        except (RuntimeError, MemoryError) as error:
            # Hooks inside the block know its rows only by their places in the whole step.
            may_split = out_of_memory(error) and not self.batch.plan.sites_in_block
            middle = self._middle_fork(entry.step) if may_split else None
            if middle is None:
                raise
        for half in (slice(middle), slice(middle, None)):
            part = _TapeEntry(entry.run, entry.step.part(half), entry.block_kv, entry.x[half], None)
            self._through_block(part, gradient[half])

    def _middle_fork(self, step: Step) -> int | None:
        """The row nearest the step's middle at which a fork begins. None if it is one fork."""
        if self.batch.padded:
            return None
        cuts = np.flatnonzero(self.batch.plan.may_cut[self.batch.row_nodes[step.rows[1:]]]) + 1
        return int(cuts[np.abs(cuts - len(step.rows) / 2).argmin()]) if len(cuts) else None


def _input_gradient(entry: _TapeEntry, output_gradient: Tensor) -> Tensor:
    x, y, entry.y = entry.x, entry.y, None
    if y is None:
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            y = entry.run(entry.step, x, entry.block_kv)
    (gradient,) = torch.autograd.grad(y, x, output_gradient)
    return gradient
