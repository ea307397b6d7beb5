"""Reading parts of a file into the caller's memory, through the page cache or past it."""

import contextlib
import fcntl
import os
from collections.abc import Sequence
from typing import Protocol

IOV_MAX = 1024  # the most buffers that one system call takes
DIRECT: int = getattr(os, "O_DIRECT", 0)  # the flag that bypasses the page cache; macOS has none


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
                if (total := self._read(offset, buffers, DIRECT)) == sum(map(len, buffers)):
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
