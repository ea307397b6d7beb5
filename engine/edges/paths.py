"""Path patching (Wang et al. 2022): from each head or MLP to some targets, past no other head.

A sender takes its corrupted value, while all other heads keep their clean ones and the MLPs follow.
What the receivers then read is put into the clean run.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.engine.edges.contrast import Contrast
from tailrace.engine.edges.graph import EdgeGraph
from tailrace.engine.edges.parts import BlockParts
from tailrace.kernels.tree_attention import to_device


class _Frozen(NamedTuple):
    """One block in the run whose heads are frozen."""

    block: BlockParts
    input: Tensor
    mlp_out: Tensor  # what its MLP makes of what it reads
    output: Tensor


def sending_blocks(graph: EdgeGraph, receivers: Sequence[int]) -> range:
    """The blocks whose heads and MLPs are the senders to these targets."""
    last = graph.fan_in[list(receivers)].max()
    return range(sum(graph.first_source(block) < last for block in range(graph.depth)))


def path_effects(contrast: Contrast, receivers: Sequence[int]) -> Tensor:
    """The effects [lines, senders] of each block's heads and then its MLP."""
    paths, blocks = _Paths(contrast, receivers), sending_blocks(contrast.graph, receivers)
    return torch.cat([paths.effects(contrast.blocks[number]) for number in blocks], 1)


class _Paths:
    def __init__(self, contrast: Contrast, receivers: Sequence[int]) -> None:
        self.contrast, self.runs, self.clean = contrast, contrast.runs, contrast.clean
        graph = contrast.graph
        is_receiver = np.isin(np.arange(len(graph.targets)), receivers)
        self.to_logits = bool(is_receiver[-1])
        by_block = np.split(is_receiver, [graph.mlp_target(b) + 1 for b in range(graph.depth)])
        # For each block with a receiver, a mask of its targets.
        self.receivers = {block: mask for block, mask in enumerate(by_block[:-1]) if mask.any()}
        self.last = max(self.receivers, default=graph.depth - 1)

    def effects(self, sender: BlockParts) -> Tensor:
        """Those of one block's heads and MLP. The first copy is the clean run, a baseline."""
        runs, corrupted = self.runs, self.contrast.corrupted
        z, other = (self._needed(sender.of(run, "attn.hook_z")) for run in (self.clean, corrupted))
        shifts = F.pad(sender.head_shifts(z, other), (0, 0, 0, 0, 1, 1))
        attention = sender.out_norm(sender.projected(z) + shifts)
        mlp_shifts = torch.zeros_like(attention)
        mlp, other = (sender.of(run, "hook_mlp_out") for run in (self.clean, corrupted))
        mlp_shifts[:, -1:] = self._needed(other - mlp)
        size = runs.copies_per_pass * (runs.n_rows // attention.shape[2])
        parts = zip(attention.split(size, 1), mlp_shifts.split(size, 1), strict=True)
        measured = torch.cat([self._measure(self._frozen(sender, *part)) for part in parts], 1)
        return measured[:, 1:] - measured[:, :1]

    def _needed(self, x: Tensor) -> Tensor:
        """With every head frozen, a row reaches the logits only if it is itself scored."""
        return self.runs.scored(x) if self.to_logits else x

    def _frozen(self, sender: BlockParts, attention: Tensor, shift: Tensor) -> Iterator[_Frozen]:
        x = self._needed(self.clean[sender.number].float()).expand_as(attention)
        for block in self.contrast.blocks[sender.number : self.last + 1]:
            if block is not sender:
                attention = self._needed(block.of(self.clean, "hook_attn_out"))
            middle = x + attention
            mlp_out = block.mlp(x if block.parallel else middle)
            output = middle + (mlp_out + shift if block is sender else mlp_out)
            yield _Frozen(block, x, mlp_out, output)
            x = output

    def _measure(self, frozen: Iterator[_Frozen]) -> Tensor:
        if self.to_logits:
            *_, last = frozen
            return self.contrast.measure(last.output)
        x: Tensor | None = None  # it is the clean run's until the first receiver
        for step in frozen:
            if x is not None or step.block.number in self.receivers:
                x = self._receive(step, self.clean[step.block.number].float() if x is None else x)
        assert x is not None
        return self.contrast.measure(self.runs.finish(self.last + 1, x))

    def _receive(self, frozen: _Frozen, x: Tensor) -> Tensor:
        """Run a block on `x`, while its receivers read what they read in the frozen run."""
        block = frozen.block
        receives = self.receivers.get(block.number, np.zeros(3 * block.n_heads + 1, bool))
        own, patched = (block.ungrouped(block.project(each)) for each in (x, frozen.input))
        inputs = torch.where(to_device(receives[:-1, None], x.device), patched, own)
        projected = block.projected(block.attend_apart(self.runs, x, inputs))
        if receives[-1]:
            return x + block.out_norm(projected) + frozen.mlp_out
        return block.output(x, projected)
