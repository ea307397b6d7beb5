"""A linear map by the fastest route that torch has on this machine."""

import time
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.kernels import checks
from tailrace.kernels.packed_linear import packed_product


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in the precision of `x`. A fixed `weight` and `bias` may be in a narrower one."""
    if (packed := packed_product(x, weight, bias)) is not None:
        return packed
    if weight.dtype != x.dtype and not weight.requires_grad:
        y: Tensor = _WideningLinear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
        return y
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    suits_onednn = x.is_cpu and x.dtype == torch.float32 and weight.is_contiguous() and x.numel()
    if suits_onednn and not needs_gradient and uses_onednn():
        return _onednn(x, weight, bias)
    return F.linear(x, weight, bias)


class _WideningLinear(torch.autograd.Function):
    """Widens the weight again on the way back. Autograd would keep a wide copy of every one."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = context.saved_tensors
        return gradient @ weight.to(gradient.dtype), None, None


@cache
def uses_onednn() -> bool:
    """Whether oneDNN beats `F.linear`'s MKL here, which ignores AVX-512 on AMD's processors."""
    capability = torch.backends.cpu.get_cpu_capability()
    if not torch.backends.mkldnn.is_available() or capability == "AVX2":
        return False
    x = torch.ones(512, 512, dtype=torch.float32, device="cpu")

    def trial() -> checks.Comparison:
        rows, weight = checks.noise(3, 17, like=x), checks.noise(33, 17, like=x, seed=1)
        return checks.against_float64(_onednn, F.linear, rows, weight, weight[:, 0].clone())

    if not checks.passes("oneDNN product", x.device, trial):
        return False
    best_s: dict[object, float] = {}
    for route in (F.linear, _onednn) * 5:
        start = time.perf_counter()
        route(x, x)
        best_s[route] = min(time.perf_counter() - start, best_s.get(route, torch.inf))
    return 1.2 * best_s[_onednn] < best_s[F.linear]


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result
