"""What a segment says of itself in its Zarr group's attributes, and the arrays that follow."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypedDict

from tailrace.kernels.hashing import digest
from tailrace.store import manifest
from tailrace.store.errors import StoreError
from tailrace.store.identity import Identity, Provenance
from tailrace.store.io.interface import Files
from tailrace.store.zarr.array import GROUP, ITEM_BYTES, Array
from tailrace.store.zarr.shard import COMPRESSIONS

if TYPE_CHECKING:
    import torch

    from tailrace.kernels.head import Head

SiteKey: TypeAlias = int | str  # a layer's number, or another site's one spelling
Axes: TypeAlias = dict[str, int]  # the name and the size of each axis of a row

ROOT = f"{GROUP}/zarr.json"
SEGMENTS = "segments"  # the folder of every segment but the first
EMPTY_GROUP = {"zarr_format": 3, "node_type": "group"}
ROW_MULTIPLE = 64  # of a shard's rows, so that every chunk size divides it
CHUNK_BYTES = 128 << 10  # smaller chunks mix better and waste less; larger ones read faster
# For whoever opens the group with another tool, and finds neither the layers nor all of the rows.
_DESCRIPTION = (
    "One segment of a Tailrace store. Its layers are in the group 'resid'. "
    "tailrace.open(path).to_xarray() has every site of every segment."
)
_STORED_KEYS = {"shard_rows": "window_rows"}  # where the format spells a field otherwise


class InputRecord(TypedDict):
    """Where a segment's items came from. None of it decides a stored value."""

    note: dict[str, Any] | None  # the writer's own, such as how far its input has been read
    ended: bool  # whether the input has no more items
    unhashed: list[str]  # the items' columns that have no fingerprint, such as a file's name


@dataclass(frozen=True, kw_only=True)
class SegmentLayout:
    """What is fixed when a segment is made."""

    number: int = 0  # its place in the store
    n_rows: int
    n_items: int
    d_model: int
    dtype: str
    shard_rows: int
    chunk_rows: int
    compression: str | None
    identity: Identity
    columns: dict[str, str]  # a fingerprint of each column of the items
    head: dict[str, Any] | None  # norm, eps, softcap, and the shape and dtype of each array

    def __post_init__(self) -> None:
        if self.compression is not None and self.compression not in COMPRESSIONS:
            known = " or ".join(COMPRESSIONS)
            raise StoreError(f"compression must be {known}, not {self.compression!r}.")
        if self.n_rows < 1 or self.d_model < 1:
            raise StoreError("there is nothing to store: no rows were chosen.")
        if self.shard_rows < 1 or self.shard_rows % ROW_MULTIPLE:
            raise StoreError(f"shard_rows must be a multiple of {ROW_MULTIPLE}.")

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{name: stored[key] for name, key in _LAYOUT_KEYS.items() if key in stored})

    def stored(self) -> dict[str, Any]:
        """As JSON. The first segment gives no number, so its checksum is that of version 1."""
        values = {key: getattr(self, name) for name, key in _LAYOUT_KEYS.items()}
        return {key: value for key, value in values.items() if key != "number" or value}

    @cached_property
    def checksum(self) -> str:
        return digest(self.stored())

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.identity, self.columns])

    @property
    def name(self) -> str:
        """It has the checksum, so writers that race for one number never share a folder."""
        return f"{self.number:06}-{self.checksum[:12]}"

    @property
    def prefix(self) -> str:
        """What the keys of its files begin with."""
        return f"{SEGMENTS}/{self.name}/" if self.number else ""

    @property
    def key(self) -> str:
        """That of its group's zarr.json."""
        return self.prefix + ROOT

    @property
    def n_shards(self) -> int:
        return -(-self.n_rows // self.shard_rows)

    def differences(self, asked: Self) -> list[str]:
        """Why a capture that would make `asked` may not fill this segment."""
        if differ := manifest.differences(self.identity, asked.identity):
            return differ
        names = ["n_items", "n_rows", "d_model", "dtype"]
        names += ["compression"] if asked.compression else []
        ours, theirs = ({name: getattr(side, name) for name in names} for side in (self, asked))
        return manifest.differences(ours, theirs) or [
            f"the items' column {name!r}"
            for name in self.columns | asked.columns
            if self.columns.get(name) != asked.columns.get(name)
        ]

    def array(self, files: Files, site: SiteKey, axes: Axes) -> Array:
        """A site's activations, [n_rows, *axes]."""
        is_layer = not isinstance(site, str)
        width = math.prod(axes.values())
        return Array(
            files=files,
            prefix=self.prefix,
            name=f"resid/{site}" if is_layer else str(site),
            shape=(self.n_rows, *axes.values()),
            dimensions=("row", *axes),
            dtype=self.dtype,
            shard_rows=self.shard_rows,
            chunk_rows=self.chunk_rows if is_layer else chunk_rows(width, self.dtype),
            compression=self.compression,
            checksum=self.checksum,
        )

    def head_arrays(self, files: Files) -> dict[str, Array]:
        """The final norm's and the unembedding's arrays, by name. Each is at most one shard."""
        return {
            name: Array(
                files=files,
                prefix=self.prefix,
                name=f"head/{name}",
                shape=tuple(array["shape"]),
                dimensions=("token", "d_embed")[: len(array["shape"])]
                if is_by_token(name)
                else ("d_model",),
                dtype=array["dtype"],
                shard_rows=(array["shape"][0] // ROW_MULTIPLE + 1) * ROW_MULTIPLE,
                chunk_rows=ROW_MULTIPLE,
                compression=None,
                checksum=self.checksum,
            )
            for name, array in (self.head["arrays"] if self.head else {}).items()
        }

    def nodes(self, group: str, arrays: Iterable[Array]) -> dict[str, dict[str, Any]]:
        """The Zarr metadata of a group and of arrays, by key. It serves other readers alone."""
        return {f"{self.prefix}{GROUP}/{group}/zarr.json": EMPTY_GROUP} | {
            f"{array.folder}/zarr.json": array.metadata() for array in arrays
        }


_LAYOUT_KEYS = {f.name: _STORED_KEYS.get(f.name, f.name) for f in fields(SegmentLayout)}


@dataclass(frozen=True, kw_only=True)
class SegmentHeader:
    """The attributes of a segment's Zarr group."""

    layout: SegmentLayout
    provenance: Provenance
    input: InputRecord
    format_version: int = manifest.FORMAT_VERSION

    @classmethod
    def read(cls, files: Files, key: str = ROOT) -> Self:
        attributes = (manifest.read_json(files, key) or {}).get("attributes")
        if not isinstance(attributes, dict) or "format_version" not in attributes:
            if key != ROOT:
                raise StoreError(f"{files.path}/{key} is missing. Restore it from a copy.")
            raise StoreError(f"there is no store at {files.path}. {_look_inside(files)}")
        manifest.check_version(files, key, attributes)
        stored = {name: attributes[name] for name in _LAYOUT_KEYS.values() if name in attributes}
        record: Any = attributes.get("input")
        if record is None and attributes["format_version"] == 1:
            record = InputRecord(note=None, ended=True, unhashed=[])
        elif digest(record) != attributes.get("input_checksum"):
            raise manifest.damaged(files, key)
        if digest(stored) != attributes.get("checksum"):
            raise manifest.damaged(files, key)
        return cls(
            layout=SegmentLayout.from_stored(stored),
            provenance=attributes.get("provenance", {}),
            input=record,
            format_version=attributes["format_version"],
        )

    def metadata(self) -> dict[str, Any]:
        """The group's zarr.json, as a new segment has it."""
        attributes = {
            "format_version": manifest.FORMAT_VERSION,
            "description": _DESCRIPTION,
            "provenance": self.provenance,
            **self.layout.stored(),
            "checksum": self.layout.checksum,
            "input": self.input,
            "input_checksum": digest(self.input),
        }
        return EMPTY_GROUP | {"attributes": attributes}


def _look_inside(files: Files) -> str:
    """Advice for a folder that is not a store: a study's, for one, holds two."""
    folders = sorted(files.folders("", ()))[:20]
    if stores := [f"{files.path}/{name}" for name in folders if files.exists(f"{name}/{ROOT}")]:
        return f"Did you mean {' or '.join(stores[:3])}?"
    return "`tailrace capture` makes one."


def chunk_rows(width: int, dtype: str) -> int:
    """The most rows of `width` values, a power of two, that fit a chunk."""
    if dtype not in ITEM_BYTES or "float" not in dtype:
        raise StoreError(f"a store holds float32, bfloat16, float16 or float64, not {dtype}.")
    fitting = CHUNK_BYTES // max(1, width * ITEM_BYTES[dtype])
    return min(ROW_MULTIPLE, 1 << max(0, fitting.bit_length() - 1))


def dtype_name(dtype: "torch.dtype") -> str:
    return str(dtype).removeprefix("torch.")


def is_by_token(name: str) -> bool:
    """Whether this tensor of a head has a row for each of its tokens. The norm's do not."""
    return not name.startswith("norm_")


def describe_head(head: "Head") -> dict[str, Any]:
    """What the attributes say of a head, whose tensors are arrays beside the residuals."""
    import torch

    values, arrays = {}, {}
    for field in fields(head):
        value = getattr(head, field.name)
        if isinstance(value, torch.Tensor):
            arrays[field.name] = {"shape": list(value.shape), "dtype": dtype_name(value.dtype)}
            if value.dtype == torch.bfloat16:  # which zarr-python lacks, and float32 holds exactly
                arrays[field.name] |= {"dtype": "float32", "read_as": "bfloat16"}
        elif field.name not in ("norm_bias", "own") and value != field.default:
            values[field.name] = value
    return values | {"arrays": arrays}
