"""Host memory that a disk can read or fill directly, and that is used again once it is free."""

import math
import weakref
from collections import deque
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]

SECTOR = 512  # the bytes on whose multiples direct reads and writes must begin and end
_PAGE_BYTES = 4096


def aligned(*shape: int) -> Bytes:
    """Uninitialised bytes that begin on a page."""
    n_bytes = math.prod(shape)
    memory = np.empty(n_bytes + _PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _PAGE_BYTES :][:n_bytes].reshape(shape)


def address_of(buffer: bytes | memoryview) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data


class Recycler:
    """Memory that is used again once nothing refers to it. New pages take five times as long."""

    def __init__(self, keep: int | None = None) -> None:
        """At most `keep` free buffers are kept: by default, as many as were ever in use at once."""
        self._free: deque[Bytes] = deque(maxlen=keep)

    def empty(self, *shape: int) -> Bytes:
        """Uninitialised bytes that begin on a page."""
        n_bytes = math.prod(shape)
        try:
            memory = self._free.pop()
        except IndexError:
            memory = aligned(n_bytes)
        if len(memory) < n_bytes:
            memory = aligned(n_bytes)
        # Made from a memoryview, `lease` is the base of every array and tensor that views it.
        lease = np.frombuffer(memory.data, np.uint8, n_bytes)
        weakref.finalize(lease, self._free.append, memory)
        return lease.reshape(shape)
