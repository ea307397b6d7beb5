"""Reading a safetensors file one tensor at a time.

The library maps a whole file when it opens it, with either of its back ends. That fails under a
`ulimit` that is smaller than the file, which is just when a model has to be streamed.
"""

import functools
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from tailrace.engine.errors import ModelError
from tailrace.engine.models.hub import FileStamp, ModelFiles

_LENGTH_BYTES = 8  # a file begins with its header's length
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class _TensorEntry(NamedTuple):
    """A tensor's type and shape, and its place in the file in bytes."""

    dtype: str
    shape: list[int]
    start: int
    stop: int


class MappedTensors:
    """One file. Making this raises a ValueError if the file is damaged or cut short."""

    def __init__(self, path: Path) -> None:
        self.path, size = path, path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if length > min(size, _MAX_HEADER_BYTES):
                raise ValueError("its header is too large")
            header = json.loads(file.read(length))
        base = _LENGTH_BYTES + length
        try:
            self.entries = {
                key: _TensorEntry(
                    info["dtype"], info["shape"], *(base + i for i in info["data_offsets"])
                )
                for key, info in header.items()
                if key != "__metadata__"
            }
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError("its header does not list tensors") from error
        end = base
        for entry in sorted(self.entries.values(), key=lambda entry: (entry.start, entry.stop)):
            dtype = _DTYPES.get(entry.dtype)
            n_bytes = math.prod(entry.shape) * dtype.itemsize if dtype else entry.stop - entry.start
            if (entry.start, entry.stop) != (end, end + n_bytes):
                raise ValueError("its header's offsets do not fit its tensors")
            end = entry.stop
        if end != size:
            raise ValueError(f"it has {size:,} bytes, and its header gives {end:,}")

    def view(self, key: str) -> Tensor:
        """A read-only view of the file. A type that torch lacks comes as its bytes."""
        if key not in self.entries:
            raise ValueError(f"it has no tensor {key}")
        dtype, shape, start, stop = self.entries[key]
        data = from_dlpack(np.memmap(self.path, np.uint8, "r", start, stop - start))
        return data.view(_DTYPES[dtype]).view(shape) if dtype in _DTYPES else data


@contextmanager
def open_tensors(files: ModelFiles, filename: str) -> Iterator[MappedTensors]:
    """A file that is refused if it changes. Copy what is kept, before the block ends."""
    with files.unchanged(filename) as path:
        try:
            yield _parsed(path, FileStamp.of(path))
        except ModelError:
            raise
        except (RecursionError, TypeError, ValueError) as error:
            raise ModelError(f"{filename} of {files.name} is damaged: {error}") from error


@functools.lru_cache(maxsize=64)
def _parsed(path: Path, stamp: FileStamp) -> MappedTensors:
    """A streamed model opens a file for each weight at every turn, so its header is kept."""
    return MappedTensors(path)
