"""The clean and the corrupted run of some lines, which every way of patching edges starts from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from tailrace.engine.edges.graph import EdgeGraph
from tailrace.engine.edges.parts import BlockParts
from tailrace.engine.edges.runs import Record, Runs


@dataclass
class Contrast:
    """Each run is made when it is first needed."""

    graph: EdgeGraph
    blocks: Sequence[BlockParts]
    runs: Runs

    @cached_property
    def clean(self) -> Record:
        return self.runs.record(self.runs.embed(corrupted=False))

    @cached_property
    def corrupted(self) -> Record:
        return self.runs.record(self.runs.embed(corrupted=True))

    def measure(self, scored: Tensor) -> Tensor:
        """The measure [lines, copies] of some runs, from the scored rows of their last layer."""

        def clean(line: int) -> Tensor:
            return self.runs.scored(self.clean[self.graph.depth])[line]

        lines = enumerate(zip(self.runs.lines, scored, strict=True))
        return torch.stack([line.measure(rows, partial(clean, i)) for i, (line, rows) in lines])

    def unpatched(self) -> Tensor:
        """The measure [lines, 2] of the clean and of the corrupted run."""
        last = torch.cat([run[self.graph.depth] for run in (self.clean, self.corrupted)], 1)
        return self.measure(self.runs.scored(last))

    def changes(self) -> Tensor:
        """Each source's corrupted output less its clean one, [lines, sources, rows, d_model]."""
        clean, corrupted = self.clean, self.corrupted
        found = [corrupted[0].float() - clean[0]]
        for block in self.blocks:
            z, other = (block.of(run, "attn.hook_z") for run in (clean, corrupted))
            found.append(block.head_changes(z, other)[:, 0].transpose(1, 2))
            found.append(block.of(corrupted, "hook_mlp_out") - block.of(clean, "hook_mlp_out"))
        return torch.cat(found, 1)
