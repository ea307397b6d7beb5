"""What a stage holds while it runs one plan: its output, and what batches leave for each other."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.changes import Change, Shape
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.request import Output
from tailrace.engine.sites import Site
from tailrace.engine.tree.backward import Tape
from tailrace.engine.tree.batch import OutputRows
from tailrace.engine.tree.carrying import Carried
from tailrace.engine.tree.plan import Plan
from tailrace.kernels.checks import out_of_memory
from tailrace.kernels.tree_attention import to_device

# Makes a buffer on the stage's device, from (rows, width, dtype).
Empty: TypeAlias = Callable[[int, int, torch.dtype], Tensor]
_HOST = torch.device("cpu")


@dataclass
class PassState:
    """One stage's state while it runs one plan, and then its result."""

    plan: Plan
    output: Output = field(default_factory=Output)  # on the device, unless it is too large
    log_probs: Tensor | None = None  # of each scored token
    changes: list[Change] | None = None  # of each round of edits, on the device
    donors: dict[int, Tensor] = field(default_factory=dict)  # the rows that a round takes
    ancestors: dict[tuple[int, int], Carried] = field(default_factory=dict)  # for the next batch
    bases: dict[int, Tensor] = field(default_factory=dict)  # rows that later batches fork from
    tapes: list[Tape] = field(default_factory=list)  # of batches whose backward pass is to come

    def sum_up(self) -> None:
        """After the last batch, turn log-probabilities into scores and pooled sums into means."""
        plan, activations = self.plan, self.output.activations
        self.ancestors, self.bases = {}, {}
        if not self.tapes:  # a block that runs again on the way back is edited again
            self.changes, self.donors = None, {}
        if plan.pools is not None and activations:
            device = next(iter(activations.values())).device
            sizes = to_device(np.bincount(plan.pools).clip(1).astype(np.float32)[:, None], device)
            for sums in activations.values():
                sums.view(len(sums), -1).div_(sizes)
        if self.log_probs is not None:
            # Not by index_add, whose order on a GPU differs from run to run.
            starts = plan.target_scores.searchsorted(np.arange(plan.target_scores.item(-1) + 2))
            offsets = to_device(starts, self.log_probs.device)
            scores = torch.segment_reduce(self.log_probs, "sum", offsets=offsets, unsafe=True)
            self.output.scores = scores


class OutputBuffers:
    """Makes the tensors that a stage's part of an output is written to."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: range,
        device: torch.device,
        empty: Empty | None = None,
    ) -> None:
        self.checkpoint, self.layers, self.device, self.empty = checkpoint, layers, device, empty

    def nbytes(self, plan: Plan, rows: OutputRows) -> int:
        """The size of this stage's part of an output with these `rows`."""
        float32 = torch.float32.itemsize
        per_number = plan.dtype.itemsize if plan.pools is None else float32
        if plan.gradients:
            per_number += float32
        taps = sum(map(math.prod, self.tapped(plan).values())) * rows.taps * per_number
        logits = rows.logits * self.checkpoint.vocab_size * float32 if self._has_head else 0
        return taps + logits

    def give(self, state: PassState) -> None:
        """Give `state` its buffers, once. They are on the host if the device has no room."""
        output, rows = state.output, OutputRows.of(state.plan)
        if output.activations or output.logits is not None or state.log_probs is not None:
            return
        if self.device == _HOST or self.nbytes(state.plan, rows) <= state.plan.limits.output_bytes:
            try:
                self.give_rows(state, rows, self.device)
                return
            except (RuntimeError, MemoryError) as error:
                if self.device == _HOST or not out_of_memory(error):
                    raise
        self.give_rows(state, rows, _HOST)

    def give_rows(self, state: PassState, rows: OutputRows, device: torch.device) -> None:
        """Give `state` buffers with these `rows`, on `device`."""
        plan, output, log_probs = state.plan, Output(), None
        for site, row in self.tapped(plan).items():
            shape = rows.taps, *row
            if plan.pools is not None:
                buffer = torch.zeros(shape, dtype=torch.float32, device=device)
            elif self.empty and device == self.device:
                buffer = self.empty(rows.taps, math.prod(row), plan.dtype).view(shape)
            else:
                buffer = torch.empty(shape, dtype=plan.dtype, device=device)
            output.activations[site] = buffer
            if plan.gradients:
                nan = torch.full(shape, torch.nan, dtype=torch.float32, device=device)
                output.gradients[site] = nan
        if self._has_head and rows.logits:
            shape = rows.logits, self.checkpoint.vocab_size
            output.logits = torch.empty(shape, dtype=torch.float32, device=device)
        if self._has_head and rows.targets:
            log_probs = torch.empty(rows.targets, dtype=torch.float32, device=self.device)
        state.output, state.log_probs = output, log_probs

    def tapped(self, plan: Plan) -> dict[Site, Shape]:
        """The sites that this stage reads, each with the shape of its rows."""
        model = self.checkpoint.sites
        if not (plan.sites_in_block or plan.outer_sites):
            return dict.fromkeys(filter(self.layers.__contains__, plan.taps), model.shape(0))
        return {site: model.shape(site) for site in plan.taps if model.layer(site) in self.layers}

    @property
    def _has_head(self) -> bool:
        return self.checkpoint.depth in self.layers
