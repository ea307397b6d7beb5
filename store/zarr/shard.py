"""One shard's bytes, in Zarr's `sharding_indexed` layout with the index first.

    index | crc32c | zeros | chunk | crc32c | tag | zeros | chunk | crc32c | tag | zeros | ...

Zarr lets a shard have bytes that its index skips. A chunk's tag says where it belongs, so that a
valid chunk in the wrong place is noticed by any read that touches it. The zeros reach the next
disk sector, so that a disk can move a chunk straight to or from a tensor.

Chunks are read here, with one system call for a run of them, because Zarr libraries copy each
chunk on its way and neither see the tags nor publish a shard only if it is absent.
"""

import itertools
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tailrace.kernels.buffers import SECTOR, aligned
from tailrace.store.io.readers import Reader

# Each option as Zarr's metadata spells it.
COMPRESSIONS: dict[str, dict[str, Any]] = {
    "zstd": {"name": "zstd", "configuration": {"level": 1, "checksum": False}},
    "lz4": {
        "name": "blosc",
        "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "bitshuffle", "blocksize": 0},
    },
}
_ENTRY = struct.Struct("<QQ")  # a chunk's offset and length, its checksum included
_CRC = struct.Struct("<I")
_TAIL = struct.Struct("<IQ")  # a chunk's checksum and tag
_TAIL_ROOM = 2 * SECTOR  # the most that follows a chunk
_ABSENT = _ENTRY.pack(2**64 - 1, 2**64 - 1)
_thread = threading.local()


class ShardError(Exception):
    """What is wrong with a shard, in words that follow "it is"."""


@dataclass(frozen=True, kw_only=True)
class ShardCodec:
    """Makes and reads the shards of one array. Chunks are numbered through the whole array."""

    chunk_bytes: int
    shard_chunks: int  # how many a full shard has
    item_bytes: int
    compression: str | None
    first_tag: int

    def metadata(self, chunk_shape: Sequence[int]) -> dict[str, Any]:
        little, crc = {"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}
        codecs = [little, crc]
        if self.compression is not None:
            codec = COMPRESSIONS[self.compression]
            extra = {"typesize": self.item_bytes} if codec["name"] == "blosc" else {}
            codecs.insert(1, codec | {"configuration": codec["configuration"] | extra})
        configuration = {
            "chunk_shape": list(chunk_shape),
            "codecs": codecs,
            "index_codecs": [little, crc],
            "index_location": "start",
        }
        return {"name": "sharding_indexed", "configuration": configuration}

    def plain_size(self, n_chunks: int) -> int:
        """The bytes of a shard of `n_chunks` that is not compressed."""
        return self._index_bytes + n_chunks * self._plain_stride

    def encode(self, first: int, data: memoryview) -> list[bytes | memoryview]:
        """The pieces of the shard whose chunks, numbered from `first`, are the bytes `data`.

        Chunks that are not compressed are views of `data`. The other pieces begin on a sector, so
        that if `data` does too, a disk can take them all without a copy.
        """
        chunks = self._split(data)
        if self.compression is not None:
            chunks = [memoryview(self._compressor.encode(chunk)) for chunk in chunks]
        pieces: list[bytes | memoryview] = []
        entries, offset = [], self._index_bytes
        tails = _tails(chunks, aligned(len(chunks) * _TAIL_ROOM).data)
        for number, (chunk, tail) in enumerate(zip(chunks, tails, strict=True), first):
            tail[:] = self._tail(chunk, number)
            pieces += (chunk, tail)
            entries.append(_ENTRY.pack(offset, len(chunk) + _CRC.size))
            offset += len(chunk) + len(tail)
        index = b"".join(entries) + _ABSENT * (self.shard_chunks - len(entries))
        header = aligned(self._index_bytes).data
        header[:] = index + self._index_tail(index)
        return [header, *pieces]

    def read_index(self, file: Reader, n_chunks: int) -> memoryview:
        """The index of a shard that should have `n_chunks`, once it agrees with the file's size."""
        header = memoryview(bytearray(self._index_bytes))
        if file.read_into(0, [header]) < len(header):
            raise ShardError("truncated")
        index = header[: self.shard_chunks * _ENTRY.size]
        if header[len(index) :] != self._index_tail(index):
            raise ShardError("damaged")
        offset, length = _ENTRY.unpack_from(index, (n_chunks - 1) * _ENTRY.size)
        size = _padded(offset + length - _CRC.size + _TAIL.size)
        if file.size != size:
            raise ShardError("truncated" if file.size < size < 2**64 else "damaged")
        return index

    def read_run(
        self, file: Reader, index: memoryview | None, first: int, out: memoryview, cache: bool
    ) -> None:
        """Fill `out` with consecutive chunks, numbered from `first`, and check each.

        Only compressed chunks need the `index`. The places of others follow from their size.
        """
        targets, place = self._split(out), first % self.shard_chunks
        if index is None or self.compression is None:
            self._read_checked(file, self.plain_size(place), first, targets, cache)
            return
        entries = list(
            _ENTRY.iter_unpack(index[place * _ENTRY.size :][: len(targets) * _ENTRY.size])
        )
        if any(offset + length > file.size or length < _CRC.size for offset, length in entries):
            raise ShardError("damaged")
        chunks = [memoryview(bytearray(length - _CRC.size)) for _, length in entries]
        start, _ = entries[0]
        self._read_checked(file, start, first, chunks, cache)
        for chunk, target in zip(chunks, targets, strict=True):
            self._compressor.decode(chunk, out=target)

    def _read_checked(
        self, file: Reader, offset: int, first: int, chunks: list[memoryview], cache: bool
    ) -> None:
        tails = _tails(chunks, _scratch(len(chunks) * _TAIL_ROOM))
        buffers = chunks + tails
        buffers[::2], buffers[1::2] = chunks, tails
        if file.read_into(offset, buffers, cache=cache) < sum(map(len, buffers)):
            raise ShardError("truncated")
        for number, (chunk, tail) in enumerate(zip(chunks, tails, strict=True), first):
            found, expected = tail.tobytes(), self._tail(chunk, number)
            if found != expected:
                valid = found[: _CRC.size] == expected[: _CRC.size] and not any(found[_TAIL.size :])
                raise ShardError("from another place or store" if valid else "damaged")

    def _split(self, data: memoryview) -> list[memoryview]:
        step = self.chunk_bytes
        return [data[start : start + step] for start in range(0, len(data), step)]

    def _tail(self, chunk: memoryview, number: int) -> bytes:
        tail = _TAIL.pack(self._crc32c(chunk), self.first_tag + number)
        return tail + bytes(-(len(chunk) + len(tail)) % SECTOR)

    def _index_tail(self, index: bytes | memoryview) -> bytes:
        return _CRC.pack(self._crc32c(index)) + bytes(-(len(index) + _CRC.size) % SECTOR)

    @cached_property
    def _plain_stride(self) -> int:
        return _padded(self.chunk_bytes + _TAIL.size)

    @cached_property
    def _index_bytes(self) -> int:
        return _padded(self.shard_chunks * _ENTRY.size + _CRC.size)

    @cached_property
    def _crc32c(self) -> Callable[[bytes | memoryview], int]:
        import google_crc32c  # here, so that only reading or writing a shard needs it

        return google_crc32c.value  # type: ignore[no-any-return]

    @cached_property
    def _compressor(self) -> Any:
        from numcodecs import Blosc, Zstd  # here, so that only a compressed store needs it

        if self.compression == "zstd":
            return Zstd(level=1)
        return Blosc("lz4", clevel=5, shuffle=Blosc.BITSHUFFLE, typesize=self.item_bytes)


def _tails(chunks: Sequence[memoryview], room: memoryview) -> list[memoryview]:
    """A piece of `room` for what follows each of `chunks`, up to the next sector."""
    return [
        room[start : start + _TAIL.size + -(len(chunk) + _TAIL.size) % SECTOR]
        for start, chunk in zip(itertools.count(0, _TAIL_ROOM), chunks)
    ]


def _scratch(n_bytes: int) -> memoryview:
    """The calling thread's own bytes, which begin on a sector and last until its next call."""
    if len(getattr(_thread, "scratch", b"")) < n_bytes:
        _thread.scratch = aligned(n_bytes).data
    scratch: memoryview = _thread.scratch
    return scratch


def _padded(n_bytes: int) -> int:
    return n_bytes + -n_bytes % SECTOR
