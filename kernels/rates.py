"""What a device can do at best: the limits that Tailrace's own speed is measured against."""

import math
import time
from collections.abc import Callable
from functools import partial

import torch

from tailrace.kernels.linear import linear
from tailrace.kernels.precision import full_float32

_LEAST_ROUND_S = 0.005  # a shorter call is repeated, or the waits round it would be what is timed
_MATRIX_SIZES = (256, 512, 1024, 2048, 4096, 8192)
_FULL_PRODUCT_S = 0.01  # a product that takes this long is at the device's full rate


def seconds(function: Callable[[], object], device: torch.device) -> float:
    """The wall time of one call, with the device's queue drained on both sides."""
    drain = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    drain(device)
    start = time.perf_counter()
    function()
    drain(device)
    return time.perf_counter() - start


def fastest(function: Callable[[], object], device: torch.device, rounds: int = 2) -> float:
    """The least seconds that a call takes, after one that compiles and warms up."""
    function()
    once_s = seconds(function, device)
    calls = math.ceil(_LEAST_ROUND_S / once_s)

    def repeat() -> None:
        for _ in range(calls):
            function()

    return min(once_s, *(seconds(repeat, device) / calls for _ in range(rounds)))


@full_float32()
def multiply_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s on a product of two square matrices, which grow until they fill the device."""
    # Random, since a GPU multiplies constants with less power, and so at a higher clock.
    generator = torch.Generator(device).manual_seed(0)
    for size in _MATRIX_SIZES:
        pair = torch.empty(2, size, size, device=device, dtype=dtype).normal_(generator=generator)
        product_s = fastest(partial(linear, *pair), device)
        if product_s > _FULL_PRODUCT_S:
            break
    return 2 * size**3 / product_s


def memory_bandwidth(device: torch.device, n_bytes: int = 1 << 29) -> float:
    """Bytes/s that the device reads from its own memory."""
    values = torch.ones(n_bytes // 4, device=device, dtype=torch.float32)
    return values.nbytes / fastest(values.sum, device)


def copy_rate(device: torch.device, n_bytes: int, *, to_host: bool, pinned: bool) -> float:
    """Bytes/s between a GPU and the host's pinned or pageable memory."""
    on_device = torch.zeros(n_bytes, device=device, dtype=torch.uint8)
    on_host = torch.zeros(n_bytes, dtype=torch.uint8, pin_memory=pinned)
    target, source = (on_host, on_device) if to_host else (on_device, on_host)
    return n_bytes / fastest(lambda: target.copy_(source), device, rounds=1)
