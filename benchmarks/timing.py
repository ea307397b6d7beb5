"""Timing that every benchmark shares: contenders take turns, in one process."""

import statistics

import torch

from tailrace.engine.parallel.devices import pick_device
from tailrace.kernels import rates


def seconds(function):
    """The wall time of one call, with the current GPU's queue drained on both sides."""
    return rates.seconds(function, pick_device())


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
    """The best FLOP/s that torch reaches here on a large matrix multiply."""
    return max(rates.multiply_rate(pick_device(device), dtype) for _ in range(2))
