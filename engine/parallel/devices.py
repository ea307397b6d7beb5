"""Choosing one device of this process, and finding what this process may use of it."""

import re
from contextlib import AbstractContextManager, nullcontext

import torch

from tailrace.engine.errors import ModelError
from tailrace.engine.settings import Device
from tailrace.kernels import allowance


def check_device_name(device: Device | None) -> None:
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise ModelError(f"The device is cpu, cuda or cuda:N, not {device}.")


def count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def pick_device(device: Device | None = None) -> torch.device:
    """The device that was named, or else the current GPU, or else the CPU. A GPU has its index."""
    check_device_name(device)
    cpu_threads()
    chosen = torch.device(device or ("cuda" if count_gpus() else "cpu"))
    if chosen.type == "cpu":
        return chosen
    if (chosen.index or 0) >= count_gpus():
        raise ModelError(f"There is no device {device} on this machine. Use --device cpu.")
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen


def current_device(device: torch.device) -> AbstractContextManager[object]:
    """Make a GPU this thread's current one. Triton and CuPy launch there, whatever their input."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def cpu_threads() -> int:
    """Hold torch to the cores that this process may use, and return its number of threads.

    Left alone, torch starts a thread for each of the host's cores, also under a container's quota.
    """
    if torch.get_num_threads() > (cores := allowance.cores()):
        torch.set_num_threads(cores)
    return torch.get_num_threads()


def free_bytes(device: torch.device) -> int:
    """The memory that this process can still take on `device`."""
    if device.type == "cpu":
        return allowance.free_memory()
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free, _ = torch.cuda.mem_get_info(device)
    return free + idle
