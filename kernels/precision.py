"""Float32 that is float32, whatever the user's process has set for its own work.

`torch.set_float32_matmul_precision("high")`, which many programs and containers set, rounds the
inputs of a float32 product to TF32's 10 bits. "medium" and autocast round them to bfloat16's 7.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_lock = threading.Lock()
_holders = 0  # the setting is the process's, so only the last thread to leave puts it back
_put_back: Callable[[], None] | None = None


@contextmanager
def full_float32() -> Iterator[None]:
    """Inside, float32 products are exact to float32. It is also a decorator, and it nests."""
    global _holders, _put_back
    with _lock:
        _put_back = _put_back or _turn_off_rounding()
        _holders += 1
    try:
        with ExitStack() as stack:
            for device_type in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device_type):
                    stack.enter_context(torch.autocast(device_type, enabled=False))
            yield
    finally:
        with _lock:
            _holders -= 1
            if _put_back and not _holders:
                _put_back()
                _put_back = None


def _turn_off_rounding() -> Callable[[], None] | None:
    """Returns what restores the user's settings, or None if they needed no change."""
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    backends = [library.matmul for library in libraries]
    precisions = [backend.fp32_precision for backend in backends]
    if set(precisions) <= {"none", "ieee"}:
        return None
    # torch has an older switch beside these, and refuses to read it while they contradict it.
    for backend in backends:
        backend.fp32_precision = "ieee"
    older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")

    def put_back() -> None:
        torch.set_float32_matmul_precision(older)
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = "none"  # which inherits `torch.backends.fp32_precision`
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision

    return put_back
