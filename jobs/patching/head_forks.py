"""The commonest sweep, each head at all positions, by the forks that edges are patched with.

They begin after their block's attention and need no plan, which on a CPU saves a third of the time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tailrace.engine.edges.contrast import Contrast
from tailrace.engine.edges.graph_model import GraphModel
from tailrace.engine.edges.heads import head_effects
from tailrace.engine.edges.runs import site_of
from tailrace.engine.errors import ModelError
from tailrace.engine.parallel.schedule import OneDevice
from tailrace.jobs.patching.lines import sum_over_lines
from tailrace.jobs.patching.pairs import PromptPair
from tailrace.jobs.patching.sweep import Sweep
from tailrace.kernels.allowance import free_memory


@dataclass(frozen=True)
class HeadForks:
    """It gives what `Sweep.exact` does, for the sweeps that `of` accepts."""

    sweep: Sweep
    model: GraphModel

    @classmethod
    def of(cls, sweep: Sweep, pairs: Sequence[PromptPair]) -> Self | None:
        """Return None for any other sweep, and for a model whose blocks cannot be taken apart."""
        grid, model = sweep.grid, sweep.model
        is_heads = sweep.sites == [site_of(block, "attn.hook_z") for block in grid.sites]
        # An answer's own tokens are never patched, and an edge's fork would patch them.
        one_token = {len(answer) for pair in pairs for answer in pair.answers} == {1}
        if not (is_heads and one_token) or grid.by_position or sweep.ablates:
            return None
        is_here = isinstance(model.schedule, OneDevice) and model.schedule.device.type == "cpu"
        # The parts hold a copy of each block's four attention maps.
        has_room = 64 * model.checkpoint.depth * model.checkpoint.d_model**2 < free_memory()
        if not (is_here and has_room) or model.dtype != torch.float32:
            return None
        try:
            return cls(sweep, GraphModel(model))
        except ModelError:
            return None

    def patch(self, pairs: Sequence[PromptPair]) -> tuple[Tensor, Tensor]:
        """Return the effects [pairs, heads, 1] and the gaps [pairs]."""
        blocks = list(self.sweep.grid.sites)

        def compute(contrast: Contrast) -> Tensor:
            return torch.cat([contrast.unpatched().diff(), head_effects(contrast, blocks)], 1)

        copies = max(self.model.graph.heads)
        found = sum_over_lines(self.model, pairs, self.sweep.metric, compute, copies=copies)
        return torch.from_numpy(found[:, 1:, None]), torch.from_numpy(found[:, 0])
