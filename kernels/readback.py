"""Reading a count from a GPU without draining its queue."""

from collections.abc import Callable

import torch
from torch import Tensor


def read_later(counts: Tensor) -> Callable[[], list[int]]:
    """Queue a copy of `counts` [n]. The function waits for that copy, and for no work after it."""
    if not counts.is_cuda:
        return counts.tolist
    on_host = counts.to("cpu", non_blocking=True)  # into pinned memory
    copied = torch.cuda.current_stream(counts.device).record_event()

    def read() -> list[int]:
        copied.synchronize()
        return on_host.tolist()

    return read
