"""What a CPU prepares for steps of a few rows: packed weights, and replays of its blocks."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from tailrace.engine.decode.block_replays import BlockReplays
from tailrace.engine.decode.capacity import DeviceBudget
from tailrace.engine.models.experts import is_experts
from tailrace.engine.models.projections import Projection
from tailrace.engine.models.weights import Weights
from tailrace.engine.tree.stage import Stage
from tailrace.kernels.packed_linear import LinearMap, PackedWeights


class CpuWeights(NamedTuple):
    """They are made by a stage's first generation, and last as long as its weights."""

    packed: PackedWeights
    replays: BlockReplays


_made: WeakKeyDictionary[Weights, CpuWeights] = WeakKeyDictionary()


def cpu_weights(stage: Stage, dtype: torch.dtype, budget: DeviceBudget) -> CpuWeights | None:
    """None unless a CPU computes in float32, with weights that stay in its memory."""
    weights = stage.weights
    if stage.device.type != "cpu" or dtype != torch.float32 or not stage.weights_stay:
        return None
    if weights not in _made:
        # A generation has no backward pass, and the budget leaves as much again unspent.
        packed = PackedWeights(_linear_maps(stage), 2 * budget.backward_bytes)
        _made[weights] = CpuWeights(packed, BlockReplays())
    return _made[weights]


def _linear_maps(stage: Stage) -> list[LinearMap]:
    if stage.checkpoint.in_memory:  # its owner may change the weights, and a copy would not follow
        return []
    modules = [module for block in stage.weights.blocks.values() for module in block.modules()]
    maps = [LinearMap(each.weight, each.bias) for each in modules if type(each) is Projection]
    if stage.checkpoint.depth in stage.layers:
        maps.append(LinearMap(stage.weights.head.unembed))
    # Last, since each serves the fewest tokens.
    for experts in filter(is_experts, modules):
        if not (experts.is_transposed or experts.has_bias):
            stacks = (stack for stack in experts.parameters(recurse=False) if stack.ndim == 3)
            maps += [LinearMap(weight) for stack in stacks for weight in stack]
    return maps
