"""Fewer passes over a CPU's memory for a block's norms and gate. A GPU gets that by compiling."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SiLUActivation

_SILU = nn.SiLU, SiLUActivation


def make_lean(block: nn.Module) -> None:
    """For float32 only, where these differ from transformers' own by rounding alone."""
    for module in block.modules():
        if hasattr(module, "variance_epsilon"):
            module.forward = partial(_unless_gradients, _rms_norm, module)
        elif hasattr(module, "gate_proj") and isinstance(module.act_fn, _SILU):
            module.forward = partial(_unless_gradients, _gated_mlp, module)


def _unless_gradients(lean: Callable[[Any, Tensor], Tensor], module: Any, x: Tensor) -> Any:
    return type(module).forward(module, x) if x.requires_grad else lean(module, x)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    scale = length.square_().div_(x.shape[-1]).add_(norm.variance_epsilon).rsqrt_()
    return (x * scale).mul_(norm.weight)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    y: Tensor = mlp.down_proj(F.silu(mlp.gate_proj(x), inplace=True).mul_(mlp.up_proj(x)))
    return y
