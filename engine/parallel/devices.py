"""Choosing one device of this process."""

import re

import torch

from tailrace.engine.errors import ModelError
from tailrace.engine.settings import Device


def check_device_name(device: Device | None) -> None:
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise ModelError(f"The device is cpu, cuda or cuda:N, not {device}.")


def count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def pick_device(device: Device | None = None) -> torch.device:
    """The device that was named, or else the current GPU, or else the CPU. A GPU has its index."""
    check_device_name(device)
    chosen = torch.device(device or ("cuda" if count_gpus() else "cpu"))
    if chosen.type == "cpu":
        return chosen
    if (chosen.index or 0) >= count_gpus():
        raise ModelError(f"There is no device {device} on this machine. Use --device cpu.")
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen
