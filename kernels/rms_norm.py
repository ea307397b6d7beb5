"""RMS norm in few passes over memory: on a GPU, torch's own fused kernel."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.kernels import checks


def reference(x: Tensor, weight: Tensor, *, eps: float, plus_one: bool) -> Tensor:
    """`rms_norm` as it is defined, in float32 or wider and then rounded once."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    gain = weight.to(wide.dtype) + 1 if plus_one else weight
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gain).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, *, eps: float, plus_one: bool = False) -> Tensor:
    """`x` [..., width] over its root mean square, times `weight`, or 1 + `weight` as in Gemma."""
    backward = x.requires_grad and torch.is_grad_enabled()
    in_place = x.is_cpu and x.dtype == torch.float32 and not backward
    kernel = _in_place if in_place else _with_torch

    def trial() -> checks.Comparison:
        rows = checks.noise(5, len(weight), like=x)
        rows[0] *= eps**0.5  # where eps counts
        rows[1, 0] = 19_000  # as first tokens have; its square overflows float16
        gain = checks.noise(len(weight), like=x, seed=1) / 4 + (0 if plus_one else 1)
        ours, plain = (partial(each, eps=eps, plus_one=plus_one) for each in (kernel, reference))
        rows = rows[2:] if backward else rows  # the first two's gradients leave float16's range
        return checks.against_float64(ours, plain, rows, gain, backward=backward)

    variant = x.dtype, len(weight), plus_one, backward
    chosen = kernel if checks.passes("RMS norm", x.device, trial, variant=variant) else reference
    return chosen(x, weight, eps=eps, plus_one=plus_one)


def _with_torch(x: Tensor, weight: Tensor, *, eps: float, plus_one: bool) -> Tensor:
    if not plus_one:
        return F.rms_norm(x, weight.shape, weight, eps)
    # The kernel takes a weight in the precision of x, and 1 + weight would lose its low bits there.
    normed = F.rms_norm(x, weight.shape, None, eps)
    return torch.addcmul(normed, normed, weight)


def _in_place(x: Tensor, weight: Tensor, *, eps: float, plus_one: bool) -> Tensor:
    """On a CPU torch has no fused kernel, and makes three tensors of the size of `x`. This, one."""
    norms: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    scales = norms.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * scales).mul_(weight + 1 if plus_one else weight)
