"""Checksums of every byte of a Parquet file, in a place that Parquet readers skip.

Parquet's own checksums leave out the footer and the pages' headers, where one flipped bit can
change a column's name, type or values. Readers find the footer from the file's end and the pages
by their offsets, so the seal goes between them:

    body | a CRC-32 of each block of the body | CRC-32 of those and the footer | MAGIC | footer
"""

import io
import zlib
from dataclasses import dataclass
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES = 64 << 10  # the least that is read to check a part of the body
MAGIC = b"TRSEAL01"
_CRC_BYTES = 4
_END_BYTES = 8  # a Parquet file ends with the length of its metadata, and then PAR1


class SealError(Exception):
    """A file's bytes are not those that were sealed."""


def add_seal(file: IO[bytes]) -> None:
    """Seal the whole Parquet file in `file`."""
    body_bytes = _footer_start(file)
    file.seek(0)
    sizes = (min(BLOCK_BYTES, body_bytes - start) for start in range(0, body_bytes, BLOCK_BYTES))
    crcs = np.array([zlib.crc32(file.read(size)) for size in sizes], "<u4").tobytes()
    footer = file.read()
    file.seek(body_bytes)
    file.write(crcs + _crc(crcs + footer) + MAGIC + footer)


@dataclass(frozen=True)
class Seal:
    """A sealed file's footer, which has been checked, and what checks its body."""

    footer: bytes  # the metadata, its length and PAR1
    body_bytes: int
    crcs: NDArray[np.uint32]

    @classmethod
    def read(cls, file: IO[bytes]) -> Self | None:
        """The file's seal, or None if it has none."""
        footer_start = _footer_start(file)
        crcs_stop = footer_start - len(MAGIC) - _CRC_BYTES
        if crcs_stop <= 0:
            return None
        n_blocks = -(-crcs_stop // (BLOCK_BYTES + _CRC_BYTES))
        body_bytes = max(crcs_stop - n_blocks * _CRC_BYTES, 0)
        file.seek(body_bytes)
        rest = io.BytesIO(file.read())
        crcs, crc, magic = map(rest.read, (crcs_stop - body_bytes, _CRC_BYTES, len(MAGIC)))
        if magic != MAGIC:
            return None
        footer = rest.read()
        if crc != _crc(crcs + footer):
            raise SealError
        return cls(footer, body_bytes, np.frombuffer(crcs, "<u4"))


class CheckedBody(io.RawIOBase):
    """A sealed file's body. Each read checks the blocks that it touches."""

    def __init__(self, file: IO[bytes], seal: Seal) -> None:
        self._file, self._seal = file, seal
        self._position = 0
        # The last blocks that were read, since small columns lie several to a block.
        self._held_start, self._held = 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._seal.body_bytes}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> memoryview:
        """A view, which Arrow takes with no copy."""
        start, end = self._position, self._seal.body_bytes
        stop = self._position = end if size < 0 else min(start + size, end)
        if start < self._held_start or stop > self._held_start + len(self._held):
            self._hold(range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)))
        return self._held[start - self._held_start : stop - self._held_start]

    def check_all(self) -> None:
        blocks, step = range(len(self._seal.crcs)), 64
        for first in blocks[::step]:
            self._hold(blocks[first : first + step])

    def _hold(self, blocks: range) -> None:
        start = blocks.start * BLOCK_BYTES
        self._file.seek(start)
        n_bytes = min(blocks.stop * BLOCK_BYTES, self._seal.body_bytes) - start
        data = memoryview(self._file.read(n_bytes))
        for place, block in enumerate(blocks):
            if zlib.crc32(data[place * BLOCK_BYTES :][:BLOCK_BYTES]) != self._seal.crcs[block]:
                raise SealError
        self._held_start, self._held = start, data


def _footer_start(file: IO[bytes]) -> int:
    """Where the footer says that it begins. In a damaged file this may be negative."""
    end = file.seek(0, io.SEEK_END)
    file.seek(max(end - _END_BYTES, 0))
    return end - _END_BYTES - int.from_bytes(file.read(4), "little")


def _crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CRC_BYTES, "little")
