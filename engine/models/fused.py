"""Fused norms, rotary embeddings and gates inside transformers' own blocks.

Nothing is swapped for its name or its attributes, which can mislead: Cohere's norm has an RMS
norm's, but subtracts the mean. The original runs on random input and weights, and is swapped only
if it gives what our reference gives. The block's own code still calls each module, by its old path.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from tailrace.engine.recurrent import with_globals
from tailrace.kernels import checks, gate, rms_norm, rotary

_ROTARY_FUNCTION = "apply_rotary_pos_emb"  # a global of each of transformers' modelling files
_MLP_MAPS = ("gate_proj", "up_proj", "down_proj")


class FusedRMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float, plus_one: bool) -> None:
        super().__init__()
        self.weight, self.eps, self.plus_one = weight, eps, plus_one

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm.rms_norm(x, self.weight, eps=self.eps, plus_one=self.plus_one)


class FusedGatedNorm(nn.Module):
    """An RMS norm times SiLU(gate), which follows the recurrence of a gated delta net."""

    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, eps

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return rms_norm.rms_norm(x, self.weight, eps=self.eps) * F.silu(gate)


class FusedMLP(nn.Module):
    """A SwiGLU MLP. `load_projections` gives it `gate_up_proj`, of which two others are parts."""

    gate_proj: nn.Module
    up_proj: nn.Module
    gate_up_proj: nn.Module
    down_proj: nn.Module

    def __init__(self, original: nn.Module, activation: str) -> None:
        """It keeps each of the original's modules under its name, since any may be a site."""
        super().__init__()
        for name in (*_MLP_MAPS, activation):
            self.add_module(name, original.get_submodule(name))
        self._activation = activation

    def forward(self, x: Tensor) -> Tensor:
        activation = self._modules[self._activation]
        assert activation is not None
        skipped = self.gate_proj, self.up_proj, activation
        if any(module._forward_hooks or module._forward_pre_hooks for module in skipped):
            neurons = activation(self.gate_proj(x)) * self.up_proj(x)
        else:
            neurons = gate.swiglu(self.gate_up_proj(x))
        y: Tensor = self.down_proj(neurons)
        return y


def fuse(
    block: nn.Module, angles: tuple[Tensor, Tensor] | None, d_head: int, merges: bool = True
) -> None:
    """Swap what matches in a block that has no weights yet.

    `angles` are the model's own cosines and sines at a few positions, [1, rows, width] on the CPU.
    A fused MLP needs its two first maps merged, so there is none unless `merges`.
    """
    for path, module in list(block.named_modules()):
        if fused := _as_rms_norm(module) or _as_gelu(module) or (merges and _as_swiglu_mlp(module)):
            block.set_submodule(path, fused)
        elif angles and _rotates_as_we_do(inspect.unwrap(type(module).forward), angles, d_head):
            module.__class__ = _with_fused_rotary(module.__class__)


def _as_rms_norm(module: Any) -> FusedRMSNorm | FusedGatedNorm | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float):
        return None
    arguments = list(inspect.signature(module.forward).parameters)
    is_gated = arguments[1:] == ["gate"]
    if _state(module, 1 + is_gated) != {"weight"} or module.weight.ndim != 1:
        return None
    width = len(module.weight)
    # With a mean, which a layer norm would subtract, and with a row so small that eps counts.
    x = (_noise(3, width) + 1) * torch.tensor([[eps**0.5], [1.0], [1e3]])
    weight = _noise(width, seed=1)
    if is_gated:
        gates = _noise(3, width, seed=2)
        expected = rms_norm.reference(x, weight, eps=eps, plus_one=False) * F.silu(gates)
        matches = _matches(
            lambda: functional_call(module, {"weight": weight}, (x, gates)), expected
        )
        return FusedGatedNorm(module.weight, eps) if matches else None
    for plus_one in (False, True):
        expected = rms_norm.reference(x, weight, eps=eps, plus_one=plus_one)
        if _matches(lambda: functional_call(module, {"weight": weight}, x), expected):
            return FusedRMSNorm(module.weight, eps, plus_one)
    return None


def _as_gelu(module: nn.Module) -> nn.GELU | None:
    """GPT-2 spells out the tanh form in eight passes over memory, and torch has it in one."""
    if "GELU" not in type(module).__name__ or list(module.parameters()):
        return None
    x = _noise(3, 16) * torch.tensor([[0.5], [2.0], [1e3]])
    return nn.GELU("tanh") if _matches(lambda: module(x), F.gelu(x, approximate="tanh")) else None


def _as_swiglu_mlp(module: nn.Module) -> FusedMLP | None:
    if not all(type(getattr(module, name, None)) is nn.Linear for name in _MLP_MAPS):
        return None
    others = [name for name, _ in module.named_children() if name not in _MLP_MAPS]
    if len(others) != 1:
        return None
    # Small square stand-ins for the weights, since the real ones would take as long as a pass.
    weights = {
        name: _noise(8, 8, seed=seed) if name.endswith("weight") else _noise(8, seed=seed)
        for seed, name in enumerate(sorted(_state(module)), 1)
    }
    if {name.partition(".")[0] for name in weights} != set(_MLP_MAPS):
        return None

    def project(name: str, x: Tensor) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    x = _noise(1, 3, 8) * torch.tensor([[0.1], [1.0], [1e3]])  # the last would meet any clamp
    gate_and_up = torch.cat([project("gate_proj", x), project("up_proj", x)], -1)
    expected = project("down_proj", gate.reference(gate_and_up))
    matches = _matches(lambda: functional_call(module, weights, x), expected)
    is_activation = _matches(lambda: module.get_submodule(others[0])(x), F.silu(x))
    return FusedMLP(module, others[0]) if matches and is_activation else None


def _rotates_as_we_do(forward: Any, angles: tuple[Tensor, Tensor], d_head: int) -> bool:
    if not isinstance(forward, FunctionType) or _ROTARY_FUNCTION not in forward.__code__.co_names:
        return False
    cos, sin = angles
    query, key = (_noise(1, heads, cos.shape[1], d_head, seed=heads) for heads in (3, 1))
    if cos.shape[-1] % 2 or cos.shape[-1] > d_head:
        return False
    ours = rotary.reference(query.transpose(1, 2), key.transpose(1, 2), cos[0], sin[0])
    return _matches(
        lambda: torch.cat(forward.__globals__[_ROTARY_FUNCTION](query, key, cos, sin), 1),
        torch.cat(ours, 2).transpose(1, 2),
    )


@cache
def _with_fused_rotary(attention: Any) -> Any:
    """A subclass whose `forward` is the same code, but calls our rotary function."""
    original = inspect.unwrap(attention.forward).__globals__[_ROTARY_FUNCTION]

    def rotate(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 4 or keywords:  # not the call that was compared
            return original(*arguments, **keywords)
        query, key, cos, sin = arguments
        query, key = rotary.rotate(query.transpose(1, 2), key.transpose(1, 2), cos[0], sin[0])
        return query.transpose(1, 2), key.transpose(1, 2)

    return with_globals(attention, {_ROTARY_FUNCTION: rotate})


def _state(module: nn.Module, n_arguments: int = 1) -> set[str]:
    """The names of a module's tensors. There are none unless it takes so many arguments."""
    if len(inspect.signature(module.forward).parameters) != n_arguments:
        return set()
    return {name for name, _ in (*module.named_parameters(), *module.named_buffers())}


def _matches(original: Callable[[], Any], expected: Tensor) -> bool:
    try:
        actual = original()
    except (IndexError, RuntimeError, TypeError, ValueError):  # it takes other shapes
        return False
    is_alike = isinstance(actual, Tensor) and actual.shape == expected.shape
    return is_alike and checks.relative_error(actual, expected) < 1e-5


def _noise(*shape: int, seed: int = 0) -> Tensor:
    return checks.noise(*shape, like=torch.empty(0, dtype=torch.float32, device="cpu"), seed=seed)
