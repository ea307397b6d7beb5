"""What a store says of itself in its Zarr group's attributes, and the arrays that follow."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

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

ROOT = f"{GROUP}/zarr.json"
EMPTY_GROUP = {"zarr_format": 3, "node_type": "group"}
ROW_MULTIPLE = 64  # of a shard's rows, so that every chunk size divides it
CHUNK_BYTES = 128 << 10  # smaller chunks mix better and waste less; larger ones read faster
_STORED_KEYS = {"shard_rows": "window_rows"}  # where the format spells a field otherwise


@dataclass(frozen=True, kw_only=True)
class SegmentLayout:
    """What is fixed when a segment is made."""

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
    def read(cls, files: Files) -> tuple[Self, Provenance]:
        """The layout and the provenance of the store in `files`."""
        attributes = (manifest.read_json(files, ROOT) or {}).get("attributes")
        if not isinstance(attributes, dict) or "format_version" not in attributes:
            raise StoreError(f"there is no store at {files.path}. {_look_inside(files)}")
        manifest.check_version(files, ROOT, attributes)
        keys = {field.name: _STORED_KEYS.get(field.name, field.name) for field in fields(cls)}
        if digest({key: attributes.get(key) for key in keys.values()}) != attributes.get(
            "checksum"
        ):
            raise manifest.damaged(files, ROOT)
        values: dict[str, Any] = {name: attributes.get(key) for name, key in keys.items()}
        return cls(**values), attributes.get("provenance", {})

    @cached_property
    def checksum(self) -> str:
        return digest(self._stored())

    def metadata(self, provenance: Mapping[str, Any]) -> dict[str, Any]:
        """The root group's zarr.json."""
        version = {"format_version": manifest.FORMAT_VERSION, "provenance": provenance}
        return EMPTY_GROUP | {"attributes": version | self._stored() | {"checksum": self.checksum}}

    def _stored(self) -> dict[str, Any]:
        return {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}

    def differences(self, asked: Self) -> list[str]:
        """Why a capture that would make `asked` may not add to this store."""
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

    def layer(self, files: Files, layer: int) -> Array:
        """A layer's residuals, [n_rows, d_model]."""
        return Array(
            files=files,
            name=f"resid/{layer}",
            shape=(self.n_rows, self.d_model),
            dtype=self.dtype,
            shard_rows=self.shard_rows,
            chunk_rows=self.chunk_rows,
            compression=self.compression,
            checksum=self.checksum,
        )

    def head_arrays(self, files: Files) -> dict[str, Array]:
        """The final norm's and the unembedding's arrays, by name. Each is at most one shard."""
        return {
            name: Array(
                files=files,
                name=f"head/{name}",
                shape=tuple(array["shape"]),
                dtype=array["dtype"],
                shard_rows=(array["shape"][0] // ROW_MULTIPLE + 1) * ROW_MULTIPLE,
                chunk_rows=ROW_MULTIPLE,
                compression=None,
                checksum=self.checksum,
            )
            for name, array in (self.head["arrays"] if self.head else {}).items()
        }

    def nodes(self, files: Files, layers: Iterable[int]) -> dict[str, dict[str, Any]]:
        """The Zarr metadata below the root, by key. It serves other readers: we derive ours."""
        arrays = [*self.head_arrays(files).values(), *(self.layer(files, n) for n in layers)]
        groups = ["resid", "head"] if self.head else ["resid"]
        return {f"{GROUP}/{name}/zarr.json": EMPTY_GROUP for name in groups} | {
            f"{array.folder}/zarr.json": array.metadata() for array in arrays
        }


def _look_inside(files: Files) -> str:
    """Advice for a folder that is not a store: a study's, for one, holds two."""
    folders = sorted(files.folders(""))[:20]
    if stores := [f"{files.path}/{name}" for name in folders if files.exists(f"{name}/{ROOT}")]:
        return f"Did you mean {' or '.join(stores[:3])}?"
    return "`tailrace capture` makes one."


def chunk_rows(d_model: int, dtype: str) -> int:
    """The most rows, a power of two, that fit a chunk."""
    if dtype not in ITEM_BYTES or "float" not in dtype:
        raise StoreError(f"a store holds float32, bfloat16, float16 or float64, not {dtype}.")
    fitting = CHUNK_BYTES // max(1, d_model * ITEM_BYTES[dtype])
    return min(ROW_MULTIPLE, 1 << max(0, fitting.bit_length() - 1))


def dtype_name(dtype: "torch.dtype") -> str:
    return str(dtype).removeprefix("torch.")


def describe_head(head: "Head") -> dict[str, Any]:
    """What the attributes say of a head, whose tensors are arrays beside the residuals."""
    tensors = {
        name: getattr(head, name) for name in ("norm_weight", "norm_bias", "tokens", "unembed")
    }
    arrays = {
        name: {"shape": list(tensor.shape), "dtype": dtype_name(tensor.dtype)}
        for name, tensor in tensors.items()
        if tensor is not None
    }
    return {"norm": head.norm, "eps": head.eps, "softcap": head.softcap, "arrays": arrays}
