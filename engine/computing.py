"""The modes in which every executor computes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tailrace.engine.errors import ModelError
from tailrace.kernels.checks import out_of_memory
from tailrace.kernels.precision import full_float32


@contextmanager
def computing_on(device: torch.device, advice: str) -> Iterator[None]:
    """The same arithmetic whatever modes the caller has set, and our error for no memory."""
    try:
        with torch.inference_mode(False), torch.no_grad(), full_float32():
            yield
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise no_room(device, advice) from None


def no_room(device: torch.device, advice: str) -> ModelError:
    """The error for a batch that does not fit, and cannot be made smaller."""
    return ModelError(f"{device} is out of memory even for the smallest batch. {advice}")
