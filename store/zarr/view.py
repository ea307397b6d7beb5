"""A store as one read-only Zarr group, whose arrays run over all of its segments.

zarr-python holds the metadata, and asks for chunks that no file holds: the store's own reader
makes each on demand. So a missing or damaged shard is an error here too, and never NaN.
"""

import asyncio
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.abc.store import ByteRequest
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype
from zarr.storage import MemoryStore

CHUNK_BYTES = 4 << 20  # about; each chunk costs zarr-python a few tenths of a millisecond


@dataclass(frozen=True, kw_only=True)
class LazyArray:
    """Rows that are read when they are asked for."""

    shape: tuple[int, ...]
    dimensions: tuple[str, ...]
    dtype: str
    read: Callable[[range], NDArray[Any]]
    attributes: dict[str, Any]

    @property
    def chunk_rows(self) -> int:
        row_bytes = math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize
        return min(self.shape[0], 1 << max(0, (CHUNK_BYTES // row_bytes).bit_length() - 1))

    def chunk(self, index: int) -> bytes:
        size = self.chunk_rows
        values = self.read(range(self.shape[0])[index * size : (index + 1) * size])
        data = values.astype(np.dtype(self.dtype).newbyteorder("<"), copy=False).tobytes()
        return data + bytes(len(data) // len(values) * (size - len(values)))  # chunks are one size


class LazyChunks(MemoryStore):
    """Metadata in memory, and chunks from `LazyArray`s."""

    def __init__(self, metadata: dict[str, Buffer], arrays: Mapping[str, LazyArray]) -> None:
        super().__init__(metadata, read_only=True)
        self._arrays = arrays

    async def get(
        self,
        key: str,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        prototype = prototype or default_buffer_prototype()
        name, is_chunk, place = key.partition("/c/")
        if not is_chunk:
            return await super().get(key, prototype, byte_range)
        index = int(place.partition("/")[0])
        return prototype.buffer.from_bytes(await asyncio.to_thread(self._arrays[name].chunk, index))


def lazy_group(arrays: Mapping[str, LazyArray], attributes: dict[str, Any]) -> zarr.Group:
    metadata: dict[str, Buffer] = {}
    group = zarr.create_group(MemoryStore(metadata), attributes=attributes)
    for name, array in arrays.items():
        group.create_array(
            name,
            shape=array.shape,
            dtype=array.dtype,
            chunks=(array.chunk_rows, *array.shape[1:]),
            compressors=None,
            dimension_names=array.dimensions,
            attributes=array.attributes,
        )
    return zarr.open_group(LazyChunks(metadata, arrays), mode="r", use_consolidated=False)
