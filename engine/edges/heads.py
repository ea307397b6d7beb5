"""Patching each head's output at all positions, by forks that begin after their attention."""

from collections.abc import Collection

import torch
from torch import Tensor

from tailrace.engine.edges.contrast import Contrast
from tailrace.engine.edges.parts import BlockParts
from tailrace.engine.edges.tree_runs import TreeRuns


def head_effects(contrast: Contrast, blocks: Collection[int]) -> Tensor:
    """The effects [lines, each block's heads] of giving one head its z from the corrupted run."""
    runs, last = contrast.runs, contrast.graph.depth - 1
    assert isinstance(runs, TreeRuns)
    measured, waiting = [], list[Tensor]()  # the forks that have yet to be finished, as one tensor
    for block in contrast.blocks[min(blocks) :]:
        # Forks wait for those of later blocks, until there are enough to multiply at full speed.
        if waiting and (block.number == last or 2 * waiting[0].shape[1] > runs.copies_per_pass):
            measured.append(contrast.measure(runs.finish(block.number, waiting.pop())))
        waiting = [runs.through(range(block.number, block.number + 1), x) for x in waiting]
        if block.number in blocks:
            waiting = [torch.cat([*waiting, _forks(contrast, block)], 1)]
    measured += map(contrast.measure, waiting)
    return torch.cat(measured, 1) - contrast.unpatched()[:, :1]


def _forks(contrast: Contrast, block: BlockParts) -> Tensor:
    """The block's output with each head patched. Of the last block, only the scored rows."""
    z, other = (block.of(run, "attn.hook_z") for run in (contrast.clean, contrast.corrupted))
    x = contrast.clean[block.number]
    if block.number == contrast.graph.depth - 1:
        x, z, other = map(contrast.runs.scored, (x, z, other))
    return block.output(x, block.projected(z) + block.head_shifts(z, other))
