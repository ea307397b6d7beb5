"""A linear map by the fastest route that torch has on this machine."""

import time
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. On a CPU in float32 that is MKL, which ignores AVX-512 on AMD's processors."""
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()
    plain = plain and not (x.requires_grad or weight.requires_grad) and weight.is_contiguous()
    if plain and x.numel() and _onednn_is_faster():
        return _onednn(x, weight, bias)
    return F.linear(x, weight, bias)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


@cache
def _onednn_is_faster() -> bool:
    if (
        not torch.backends.mkldnn.is_available()
        or torch.backends.cpu.get_cpu_capability() == "AVX2"
    ):
        return False
    x = torch.ones(512, 512)
    best: dict[object, float] = {}
    for route in (F.linear, _onednn) * 5:
        start = time.perf_counter()
        route(x, x)
        best[route] = min(time.perf_counter() - start, best.get(route, 1e9))
    return 1.2 * best[_onednn] < best[F.linear]
