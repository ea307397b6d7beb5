"""The packed copy of a stage's weights, with which a CPU generates."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from weakref import WeakKeyDictionary

import torch

from tailrace.engine.decode.capacity import DeviceBudget
from tailrace.engine.models.projections import Projection
from tailrace.engine.models.weights import Weights
from tailrace.engine.tree.stage import Stage
from tailrace.kernels.packed_linear import LinearMap, PackedWeights

_copies: WeakKeyDictionary[Weights, PackedWeights] = WeakKeyDictionary()


def packed_weights(
    stage: Stage, dtype: torch.dtype, budget: DeviceBudget
) -> Callable[[], AbstractContextManager[None]]:
    """What puts the copy to use. It is made once, and lasts as long as the weights.

    A model that was given in memory has none, since its owner may change its weights.
    """
    weights = stage.weights
    in_float32 = stage.device.type == "cpu" and dtype == torch.float32
    if not (in_float32 and stage.weights_stay) or stage.checkpoint.in_memory:
        return nullcontext
    if weights not in _copies:
        modules = (module for block in weights.blocks.values() for module in block.modules())
        maps = [LinearMap(each.weight, each.bias) for each in modules if type(each) is Projection]
        if stage.checkpoint.depth in stage.layers:
            maps.append(LinearMap(weights.head.unembed))
        # A generation has no backward pass, and the budget leaves as much again unspent.
        _copies[weights] = PackedWeights(maps, 2 * budget.backward_bytes)
    return _copies[weights].in_use
