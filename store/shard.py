"""One shard's bytes, in Zarr's `sharding_indexed` layout with the index first.

    index | crc32c | chunk | crc32c | tag | chunk | crc32c | tag | ...

Zarr lets a shard have bytes that its index skips. Those hold each chunk's tag, which says where
the chunk belongs, so that a sound chunk in the wrong place is noticed by any read that touches it.

The layout is simple enough to read straight into the caller's memory, with one system call for a
run of chunks. Zarr libraries copy each chunk two or three times, which halves the rate.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import google_crc32c

from tailrace.store.files import Reader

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
_ABSENT = _ENTRY.pack(2**64 - 1, 2**64 - 1)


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
        return self._index_bytes + n_chunks * (self.chunk_bytes + _TAIL.size)

    def encode(self, first: int, data: memoryview) -> list[bytes | memoryview]:
        """The pieces of the shard whose chunks, numbered from `first`, are the bytes `data`."""
        pieces: list[bytes | memoryview] = []
        entries, offset = [], self._index_bytes
        for number, start in enumerate(range(0, len(data), self.chunk_bytes), first):
            chunk = data[start : start + self.chunk_bytes]
            if self.compression is not None:
                chunk = self._compressor.encode(chunk)
            pieces += (chunk, _TAIL.pack(google_crc32c.value(chunk), self.first_tag + number))
            entries.append(_ENTRY.pack(offset, len(chunk) + _CRC.size))
            offset += len(chunk) + _TAIL.size
        index = b"".join(entries) + _ABSENT * (self.shard_chunks - len(entries))
        return [index + _CRC.pack(google_crc32c.value(index)), *pieces]

    def read_index(self, file: Reader, n_chunks: int) -> memoryview:
        """The index of a shard that should have `n_chunks`, once it agrees with the file's size."""
        index = memoryview(bytearray(self._index_bytes))
        if file.read_into(0, [index]) < len(index):
            raise ShardError("truncated")
        if google_crc32c.value(index[: -_CRC.size]) != _CRC.unpack(index[-_CRC.size :])[0]:
            raise ShardError("damaged")
        offset, length = _ENTRY.unpack_from(index, (n_chunks - 1) * _ENTRY.size)
        size = offset + length - _CRC.size + _TAIL.size
        if file.size != size:
            raise ShardError("truncated" if file.size < size < 2**64 else "damaged")
        return index

    def read_run(self, file: Reader, index: memoryview, first: int, out: memoryview) -> None:
        """Fill `out` with consecutive chunks, numbered from `first`, and check each."""
        step, at = self.chunk_bytes, first % self.shard_chunks
        targets = [out[start : start + step] for start in range(0, len(out), step)]
        entries = list(_ENTRY.iter_unpack(index[at * _ENTRY.size :][: len(targets) * _ENTRY.size]))
        if any(offset + length > file.size or length < _CRC.size for offset, length in entries):
            raise ShardError("damaged")
        chunks = targets
        if self.compression is not None:
            chunks = [memoryview(bytearray(length - _CRC.size)) for _, length in entries]
        tails = memoryview(bytearray(len(chunks) * _TAIL.size))
        buffers: list[memoryview] = []
        for i, chunk in enumerate(chunks):
            buffers += (chunk, tails[i * _TAIL.size : (i + 1) * _TAIL.size])
        file.read_into(entries[0][0], buffers)  # a short read leaves a tag zero, which is refused
        for i, (crc, tag) in enumerate(_TAIL.iter_unpack(tails)):
            if google_crc32c.value(chunks[i]) != crc:
                raise ShardError("damaged")
            if tag != self.first_tag + first + i:
                raise ShardError("from another place or store")
        if self.compression is not None:
            for chunk, target in zip(chunks, targets, strict=True):
                self._compressor.decode(chunk, out=target)

    @property
    def _index_bytes(self) -> int:
        return self.shard_chunks * _ENTRY.size + _CRC.size

    @cached_property
    def _compressor(self) -> Any:
        from numcodecs import Blosc, Zstd

        if self.compression == "zstd":
            return Zstd(level=1)
        return Blosc("lz4", clevel=5, shuffle=Blosc.BITSHUFFLE, typesize=self.item_bytes)
