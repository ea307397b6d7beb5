"""Reading parts of a file into the caller's memory, through the page cache or past it."""

import contextlib
import fcntl
import math
import os
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]

IOV_MAX = 1024  # the most buffers that one system call takes
_PAGE = 4096
_DIRECT: int = getattr(os, "O_DIRECT", 0)


class Reader(Protocol):
    """One open file. A file that is absent raises FileNotFoundError, by the first read."""

    size: int

    def read_into(self, offset: int, buffers: Sequence[memoryview], *, cache: bool = True) -> int:
        """Fill `buffers` in turn from `offset`, and return how many bytes there were."""

    def close(self) -> None: ...


class LocalReader:
    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDONLY)
        self.size = os.fstat(self._fd).st_size
        self._flags = 0

    def read_into(self, offset: int, buffers: Sequence[memoryview], *, cache: bool = True) -> int:
        if not cache:
            # The disk fills the buffers itself, which for scattered reads is three times as fast.
            # It needs offsets and addresses on its block boundaries, and a file system that can.
            with contextlib.suppress(OSError):
                if (total := self._read(offset, buffers, _DIRECT)) == sum(map(len, buffers)):
                    return total
        return self._read(offset, buffers, 0)

    def close(self) -> None:
        os.close(self._fd)

    def _read(self, offset: int, buffers: Sequence[memoryview], flags: int) -> int:
        if flags != self._flags:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, flags)
            self._flags = flags
        total = 0
        for start in range(0, len(buffers), IOV_MAX):
            total += os.preadv(self._fd, buffers[start : start + IOV_MAX], offset + total)
        return total


def aligned(*shape: int) -> Bytes:
    """Uninitialised bytes that begin on a page."""
    n_bytes = math.prod(shape)
    memory = np.empty(n_bytes + _PAGE, np.uint8)
    return memory[-memory.ctypes.data % _PAGE :][:n_bytes].reshape(shape)


class Recycler:
    """Memory that is used again once nothing refers to it. New pages take five times as long."""

    def __init__(self, keep: int) -> None:
        self._free: deque[Bytes] = deque(maxlen=keep)

    def empty(self, *shape: int) -> Bytes:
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
