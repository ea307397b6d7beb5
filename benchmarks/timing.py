"""Timing that every benchmark shares: contenders take turns, in one process."""

import statistics
import time

import torch


def seconds(function):
    """The wall time of one call, with a GPU's queue drained on both sides."""
    drain = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    drain()
    start = time.perf_counter()
    function()
    drain()
    return time.perf_counter() - start


def race(contenders, rounds=3):
    """Each contender's median time, interleaved so that drift in the machine hits all alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            times[name].append(seconds(function))
    return {name: statistics.median(values) for name, values in times.items()}


def print_race(title, times, ours="tailrace"):
    print(f"\n{title}")
    for name, value in times.items():
        print(f"  {name:<44}{value:>10.4f} s{value / times[ours]:>8.2f}×", flush=True)


def matmul_rate(device="cpu", dtype=torch.float32):
    """The best FLOP/s that torch reaches here on a large matrix multiply, by any of its routes."""
    size = 2048 if device == "cpu" else 8192
    x, weight = torch.randn(2, size, size, device=device, dtype=dtype)
    routes = [lambda: torch.nn.functional.linear(x, weight)]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        routes.append(lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""))
    return 2 * size**3 / min(seconds(route) for route in routes for _ in range(5))
