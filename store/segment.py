"""A segment of a store: residuals in Zarr, with the tables that say what each row is.

pyarrow and torch are imported where they are needed, so that `tailrace info` answers at once.
"""

from __future__ import annotations

import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tailrace.kernels.hashing import digest, short_digest
from tailrace.store import manifest
from tailrace.store.errors import StoreError
from tailrace.store.identity import Identity, Provenance, StoredEdit
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location
from tailrace.store.rows import Rows, select
from tailrace.store.schema import ROOT, SegmentLayout, chunk_rows, describe_head, dtype_name
from tailrace.store.zarr.array import GROUP, Array
from tailrace.store.zarr.finite import all_finite

if TYPE_CHECKING:
    import pyarrow as pa
    from torch import Tensor

    from tailrace.kernels.head import Head
    from tailrace.store.results import Results
    from tailrace.store.tables import TableFile
    from tailrace.store.zarr.batches import Batches


class Segment:
    """The files that one capture commits. Their bytes never change, though layers may be added.

    Rows are cut into `n_shards` ranges of `shard_rows`, and each layer has a file for each range.
    """

    def __init__(self, path: Location) -> None:
        """Open the store in a folder or at s3://bucket/prefix. Opening never writes."""
        self.files = open_files(path)
        self.path = self.files.path
        self.layout, self.provenance = SegmentLayout.read(self.files)
        layout = self.layout
        self.n_rows, self.n_items, self.d_model = layout.n_rows, layout.n_items, layout.d_model
        self.dtype, self.compression = layout.dtype, layout.compression
        self.shard_rows, self.identity = layout.shard_rows, layout.identity
        self.n_shards = -(-self.n_rows // self.shard_rows)
        self.fingerprint = digest([layout.identity, layout.columns])
        self._arrays: dict[int, Array] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.path,)

    @classmethod
    def exists(cls, path: Location) -> bool:
        """Whether a store has been begun at `path`."""
        return manifest.read_json(open_files(path), ROOT) is not None

    @classmethod
    def create(
        cls,
        path: Location,
        *,
        items: pa.Table,
        tokens: pa.Table,
        rows: pa.Table | Iterable[pa.RecordBatch],
        n_rows: int,
        d_model: int,
        dtype: str,
        shard_rows: int,
        head: Head | None,
        provenance: Provenance,
        identity: Identity,
        compression: str | None = None,
    ) -> Self:
        """Make a store, or reopen the one at `path` if it has this identity and these items.

        The first file decides whose store it is. Any later call adds the files that are missing,
        so a process may be killed here, or race another.
        """
        from tailrace.store.tables import check_schema, column_digests

        check_schema(items.schema)
        layout = SegmentLayout(
            n_rows=int(n_rows),
            n_items=len(items),
            d_model=int(d_model),
            dtype=dtype,
            shard_rows=int(shard_rows),
            chunk_rows=chunk_rows(int(d_model), dtype),
            compression=compression,
            identity=manifest.as_stored(identity),
            columns=column_digests(items),
            head=describe_head(head) if head else None,
        )
        manifest.claim(open_files(path), ROOT, layout.metadata(provenance), "a store")
        store = cls(path)
        if differ := store.layout.differences(layout):
            raise StoreError(
                f"{store.path} holds another capture. These differ: {'; '.join(differ)}.\n"
                "Use the settings that it was made with, or a new path."
            )
        store.restore(items=items, tokens=tokens, rows=rows, head=head)
        return store

    def restore(
        self,
        *,
        head: Head | None = None,
        items: pa.Table | None = None,
        tokens: pa.Table | None = None,
        rows: pa.Table | Iterable[pa.RecordBatch] | None = None,
    ) -> None:
        """Write the metadata, and the head and tables that are given, where missing or corrupt."""
        self.files.sweep()
        self._publish_nodes(self.layers)
        for name, array in self.layout.head_arrays(self.files).items():
            if head and array.n_shards and array.problem(0):
                self._commit(0, [(array, getattr(head, name))])
        for name, data in {"items": items, "tokens": tokens, "rows": rows}.items():
            table = self.table(name)
            if data is not None and (problem := table.problem(deep=True)):
                if problem != "missing":
                    self.files.remove(table.key)
                table.publish(data)

    # How it was made

    @property
    def edits(self) -> list[StoredEdit]:
        """The edits under which it was captured. The identity holds their checksum."""
        if self.edits_problem():
            raise StoreError(
                f"the edits in {self.path}/{ROOT} are not those that it was captured with.\n"
                "Restore that file from a copy, or capture again at a new path."
            )
        return self.provenance.get("edits", [])

    def edits_problem(self) -> str | None:
        """As a file's problem: "damaged" if the edits differ from their checksum."""
        edits = self.provenance.get("edits")
        checksum = short_digest(edits) if edits else None
        return None if checksum == self.identity.get("edits") else "damaged"

    # Tables

    def table(self, name: str) -> TableFile:
        """The file of the table items, tokens or rows."""
        from tailrace.store.tables import TableFile

        remedy = "Run the capture that made this store again: it keeps every valid shard."
        n_rows = self.n_rows if name == "rows" else self.n_items
        return TableFile(self.files, f"{name}.parquet", self.layout.checksum, remedy, n_rows)

    @cached_property
    def tokens(self) -> pa.Table:
        """The table of each item's token ids."""
        return self.table("tokens").read()

    @cached_property
    def rows(self) -> pa.Table:
        """The table with a row for each stored vector. `read_rows` reads a part of a large one."""
        return self.table("rows").read()

    def read_rows(self, rows: Rows = None, columns: Sequence[str] | None = None) -> pa.Table:
        """Some of `self.rows`, without loading the rest."""
        return self._rows_file.take(select(rows, self.n_rows), columns)

    @cached_property
    def _rows_file(self) -> TableFile:
        return self.table("rows")  # it keeps the file's footer, which grows with the store

    @cached_property
    def head(self) -> Head | None:
        """The final norm, and the unembedding's rows for the choices' first tokens."""
        from tailrace.kernels.head import Head

        if self.layout.head is None:
            return None
        values: dict[str, Any] = {k: v for k, v in self.layout.head.items() if k != "arrays"}
        values["norm_bias"] = None
        for name, array in self.layout.head_arrays(self.files).items():
            values[name] = array.read(range(array.shape[0]))
        return Head(**values)

    # Residuals

    @property
    def layers(self) -> list[int]:
        """The layers that have an array, complete or not."""
        return sorted(int(name) for name in self.files.names(f"{GROUP}/resid") if name.isdecimal())

    def add_layers(self, layers: Iterable[int]) -> None:
        """Make an empty array for each layer that has none."""
        numbers = [operator.index(layer) for layer in layers]
        if min(numbers, default=0) < 0:
            raise StoreError(f"layers are numbered from 0, so {min(numbers)} cannot be stored.")
        self._publish_nodes(numbers)

    def array(self, layer: int) -> Array:
        """The Zarr array of a layer that the store has."""
        if layer not in self._arrays:  # list them again: another process may have added it
            self._arrays = {n: self.layout.layer(self.files, n) for n in self.layers}
        if layer not in self._arrays:
            known = ", ".join(map(str, self._arrays)) or "none"
            advice = "The same capture with other --layers adds them."
            if not (isinstance(layer, Integral) and layer >= 0):
                advice = "Give one of those numbers: the last is store.layers[-1]."
            raise StoreError(f"{self.path} has no layer {layer!r}; it has {known}.\n{advice}")
        return self._arrays[layer]

    def shard_range(self, index: int) -> range:
        """The rows that a shard holds, in every layer."""
        if not 0 <= index < self.n_shards:
            raise StoreError(f"there is no shard {index}: they are 0 to {self.n_shards - 1}.")
        return range(self.n_rows)[index * self.shard_rows : (index + 1) * self.shard_rows]

    def pending(self, layers: Iterable[int] | None = None) -> dict[int, list[int]]:
        """For each shard's number, the layers whose file is absent or is not of its full length."""
        pending = defaultdict(list)
        for layer in self.layers if layers is None else sorted(set(layers)):
            for shard in self.layout.layer(self.files, layer).unfinished():
                pending[shard].append(layer)
        return dict(sorted(pending.items()))

    def write(self, shard: int, residuals: Mapping[int, Tensor]) -> None:
        """Commit a shard's rows [rows, d_model] at some layers. A valid shard there is kept."""
        rows = self.shard_range(shard)
        for layer, x in residuals.items():
            if x.shape != (len(rows), self.d_model) or dtype_name(x.dtype) != self.dtype:
                raise StoreError(
                    f"shard {shard} takes {self.dtype} [{len(rows)}, {self.d_model}], "
                    f"but layer {layer} is {dtype_name(x.dtype)} {list(x.shape)}."
                )
            if not all_finite(x):
                row = rows[int(x.isfinite().all(1).int().argmin())]
                advice = "Check the model's weights."
                if self.dtype == "float16":
                    advice = "float16 ends at 65,504: use a new path and --dtype bfloat16."
                raise StoreError(f"layer {layer} is not finite at row {row}. {advice}")
        self._commit(shard, [(self.array(layer), x) for layer, x in residuals.items()])

    def read(self, layer: int, rows: Rows = None) -> Tensor:
        """Vectors [rows, d_model], as stored. `rows` is a slice, numbers or a boolean per row."""
        return self.array(layer).read(select(rows, self.n_rows))

    def batches(
        self,
        layers: int | Iterable[int],
        size: int,
        *,
        seed: int | None = None,
        rows: Rows = None,
        buffer_bytes: int = 256 << 20,
        cache: bool | None = None,
    ) -> Batches:
        """Row numbers and vectors, each row once: [size, d_model], or [layers, size, d_model].

        The result can be iterated again, or given to a DataLoader with `batch_size=None`.

        Args:
            layers: A layer's number, or a list of them.
            size: The rows in a batch. Only the last batch is shorter.
            seed: Shuffle the rows. The same seed gives the same order.
            rows: A slice, row numbers, or one boolean per row. By default all.
            buffer_bytes: The size of each of the two buffers through which rows are shuffled.
            cache: Whether to read through the page cache. By default only a pass that takes under
                a quarter of memory does.
        """
        from tailrace.store.zarr.batches import Batches

        numbers = np.asarray(list(layers) if isinstance(layers, Iterable) else layers)
        if not numbers.size:
            raise StoreError("batches needs at least one layer.")
        if not (isinstance(buffer_bytes, Real) and 0 <= buffer_bytes < math.inf):
            raise StoreError(f"buffer_bytes is {buffer_bytes!r}; use a number of bytes.")
        return Batches(
            [self.array(layer) for layer in numbers.ravel().tolist()],
            size,
            stacked=numbers.ndim > 0,
            seed=seed,
            rows=select(rows, self.n_rows),
            buffer_bytes=int(buffer_bytes),
            cache=cache,
        )

    # Results

    def results(
        self, name: str, settings: Mapping[str, Any], *, out: Location | None = None
    ) -> Results:
        """The folder results/`name`, or the folder `out`, for a job with these settings."""
        from tailrace.store.results import Results

        return Results.create(self.results_path(name, out), settings, self._origin)

    def results_path(self, name: str, out: Location | None = None) -> Location:
        """Where results with this name go. A name that could leave results/ is refused."""
        if not re.fullmatch(r"\w[\w.=,+-]{0,199}", name):
            raise StoreError(f"{name!r} cannot name results: use letters, digits, - and _.")
        return f"{self.path}/results/{name}" if out is None else out

    def __repr__(self) -> str:
        shape = f"{self.n_rows:,} rows × {self.d_model}, {self.dtype}"
        return f"<{type(self).__name__} {self.path!r}: {shape}, layers {self.layers}>"

    @property
    def _origin(self) -> dict[str, Any]:
        """What results are tied to. Their units may be shards, so a shard's size counts."""
        return {**self.identity, "fingerprint": self.fingerprint, "window_rows": self.shard_rows}

    def _publish_nodes(self, layers: Iterable[int]) -> None:
        nodes = self.layout.nodes(self.files, layers)
        absent = [key for key in nodes if not self.files.exists(key)]
        if absent:
            self.files.publish({key: manifest.encode_json(nodes[key]) for key in absent})

    def _commit(self, shard: int, parts: Sequence[tuple[Array, Tensor]]) -> None:
        arrays = {array.key(shard): array for array, _ in parts}
        contents = {a.key(shard): a.encode(shard, x.detach().cpu()) for a, x in parts}
        taken = self.files.publish(contents)
        # No writer publishes part of a shard, so a corrupt one was damaged after its commit.
        if corrupt := [key for key in taken if arrays[key].problem(shard)]:
            for key in corrupt:
                self.files.remove(key)
            self.files.publish({key: contents[key] for key in corrupt})
