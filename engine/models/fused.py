"""Fewer passes over a CPU's memory for a block's norms and gate. A GPU gets that by compiling."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def make_lean(block: nn.Module) -> None:
    """For float32 only, where these differ from transformers' own by rounding alone."""
    from transformers.activations import SiLUActivation

    for module in block.modules():
        if hasattr(module, "variance_epsilon"):
            _replace_forward(module, _rms_norm)
        elif hasattr(module, "gate_proj") and isinstance(module.act_fn, nn.SiLU | SiLUActivation):
            _replace_forward(module, _gated_mlp)


def _replace_forward(module: nn.Module, lean: Callable[[Any, Tensor], Tensor]) -> None:
    # Weak, or a cycle would keep the weights in memory after the model is closed.
    plain, itself = type(module).forward, weakref.proxy(module)
    module.forward = lambda x: (plain if x.requires_grad else lean)(itself, x)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    scale = length.square_().div_(x.shape[-1]).add_(norm.variance_epsilon).rsqrt_()
    return (x * scale).mul_(norm.weight)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    y: Tensor = mlp.down_proj(F.silu(mlp.gate_proj(x), inplace=True).mul_(mlp.up_proj(x)))
    return y
