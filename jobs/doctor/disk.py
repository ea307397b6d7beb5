"""A disk's raw rates, measured without the store's own reader and writer."""

import fcntl
import mmap
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_FILES = 8  # side by side, since one stream does not fill an NVMe drive
_MOST_BYTES_PER_CALL = 8 << 20


class DiskRates(NamedTuple):
    """Bytes per second."""

    write: float  # until the bytes are on the disk
    read: float  # from the disk, and not from the page cache


def disk_rates(folder: Path, n_bytes: int) -> DiskRates:
    """Write about `n_bytes` in `folder`, read them back, and remove them."""
    pages = max(1, min(n_bytes // _FILES, _MOST_BYTES_PER_CALL) // mmap.PAGESIZE)
    # Mapped memory starts on a page, as direct I/O needs. Random bytes defeat compression.
    buffers = [mmap.mmap(-1, pages * mmap.PAGESIZE) for _ in range(_FILES)]
    for buffer in buffers:
        buffer.write(os.urandom(len(buffer)))
    calls = max(1, n_bytes // _FILES // len(buffers[0]))

    def write(fd: int, buffer: mmap.mmap) -> int:
        written = sum(os.write(fd, buffer) for _ in range(calls))
        os.fsync(fd)
        return written

    def read(fd: int, buffer: mmap.mmap) -> int:
        return sum(os.preadv(fd, [buffer], call * len(buffer)) for call in range(calls))

    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor(_FILES) as pool:
        fds = [os.open(Path(scratch, str(i)), os.O_RDWR | os.O_CREAT) for i in range(_FILES)]

        def rate(step: Callable[[int, mmap.mmap], int]) -> float:
            for fd in fds:
                _bypass_cache(fd)
            start = time.perf_counter()
            return sum(pool.map(step, fds, buffers)) / (time.perf_counter() - start)

        try:
            return DiskRates(rate(write), rate(read))
        finally:
            for fd in fds:
                os.close(fd)


def _bypass_cache(fd: int) -> None:
    """By direct I/O. On a file system that has none, the file's cached pages are dropped."""
    with suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
