"""Safetensors files with a checksum, for probes, autoencoders and whatever else Tailrace saves.

The checksum is one more entry of the file's metadata, so any safetensors reader opens the file.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tailrace.kernels.hashing import digest, sha256
from tailrace.store.errors import StoreError
from tailrace.store.io.files import write_whole
from tailrace.store.io.location import Location

CHECKSUM_KEY = "tailrace_checksum"


class TensorFile(NamedTuple):
    """What a safetensors file holds."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]  # without the checksum

    @property
    def checksum(self) -> str:
        """A digest of the metadata and of each tensor's name, type, shape and bytes."""
        tensors = {
            name: [str(x.dtype), list(x.shape), sha256(x.reshape(-1).view(torch.uint8).numpy())]
            for name, x in self.tensors.items()
        }
        return digest([tensors, self.metadata])


def save_tensors(
    path: Location,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str] | None = None,
    *,
    overwrite: bool = True,
) -> None:
    """Write a local file whole. Without `overwrite`, a file that holds anything else is refused."""
    on_cpu = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
    content = TensorFile(on_cpu, dict(metadata or {}))
    checksum = content.checksum
    if not overwrite and Path(path).expanduser().exists() and _checksum_at(path) != checksum:
        raise StoreError(f"{path} exists already. Choose another name, or delete it.")
    stamped = content.metadata | {CHECKSUM_KEY: checksum}
    write_whole(path, lambda draft: save_file(on_cpu, draft, stamped))


def load_tensors(path: Location) -> TensorFile:
    """Read a file onto the CPU, and refuse it if it differs from its checksum.

    A file that has no checksum, such as one that another tool wrote, is read as it is.
    """
    if Path(path).expanduser().is_dir():
        raise StoreError(f"{path} is a folder. Name the safetensors file itself.")
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            metadata = dict(file.metadata() or {})
            # Copies, since mapped pages would follow a later change to the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except SafetensorError as error:
        raise StoreError(f"{path} is damaged, or is not a safetensors file: {error}") from error
    recorded = metadata.pop(CHECKSUM_KEY, None)
    content = TensorFile(tensors, metadata)
    if recorded is not None and recorded != content.checksum:
        raise StoreError(
            f"{path} is damaged: it differs from the checksum that it was saved with.\n"
            "Restore it from a copy, or make it again."
        )
    return content


def _checksum_at(path: Location) -> str | None:
    try:
        return load_tensors(path).checksum
    except StoreError:
        return None
