"""The files of one segment: activations in Zarr, with the tables that say what each row is.

pyarrow and torch are imported where they are needed, so that `tailrace info` answers at once.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NotRequired, Self, TypedDict

from tailrace.store import manifest
from tailrace.store.errors import StoreError
from tailrace.store.identity import Identity, Provenance
from tailrace.store.root import Root
from tailrace.store.schema import (
    InputRecord,
    SegmentHeader,
    SegmentLayout,
    SiteKey,
    chunk_rows,
    describe_head,
    dtype_name,
)
from tailrace.store.threads import ahead
from tailrace.store.zarr.array import Array
from tailrace.store.zarr.finite import all_finite

if TYPE_CHECKING:
    import pyarrow as pa
    from torch import Tensor

    from tailrace.kernels.head import Head
    from tailrace.store.tables import TableFile

TABLES = ("items", "tokens", "rows")
_SHARED_PROVENANCE = ("model", "revision", "adapter", "edits")


class SegmentTables(TypedDict, total=False):
    """What a segment holds beside its activations. Its items are numbered from 0."""

    items: pa.Table
    tokens: pa.Table
    rows: pa.Table | Iterable[pa.RecordBatch]
    head: Head | None


class SegmentContents(SegmentTables):
    """All that is known of a segment before its activations are computed."""

    n_rows: int
    d_model: int
    dtype: str
    shard_rows: int
    provenance: Provenance
    identity: Identity
    compression: NotRequired[str | None]
    # As in `InputRecord`.
    note: NotRequired[dict[str, Any] | None]
    ended: NotRequired[bool]
    unhashed: NotRequired[Sequence[str]]


def describe_segment(contents: SegmentContents, number: int) -> SegmentHeader:
    """The header of a new segment. Contents that no store can hold are refused."""
    from tailrace.store.tables import check_schema, column_digests

    items, head, d_model = contents["items"], contents["head"], int(contents["d_model"])
    check_schema(items.schema)
    unhashed = [name for name in contents.get("unhashed", ()) if name in items.column_names]
    layout = SegmentLayout(
        number=number,
        n_rows=int(contents["n_rows"]),
        n_items=len(items),
        d_model=d_model,
        dtype=contents["dtype"],
        shard_rows=int(contents["shard_rows"]),
        chunk_rows=chunk_rows(d_model, contents["dtype"]),
        compression=contents.get("compression"),
        identity=manifest.as_stored(contents["identity"]),
        columns=column_digests(items.drop_columns(unhashed)),
        head=describe_head(head) if head else None,
    )
    ended = bool(contents.get("ended", True))
    record = manifest.as_stored(
        InputRecord(note=contents.get("note"), ended=ended, unhashed=unhashed)
    )
    return SegmentHeader(layout=layout, provenance=contents["provenance"], input=record)


@dataclass(frozen=True, kw_only=True)
class Segment:
    """Rows that joined a store together. Their bytes never change, though sites may be added.

    They are cut into shards of `layout.shard_rows`, and each site has a file for each shard. Rows,
    items and shards are numbered from the segment's start.
    """

    root: Root
    layout: SegmentLayout
    input: InputRecord
    first_item: int  # in its own store, whose labels are in that order

    @classmethod
    def first_of(cls, root: Root) -> Self:
        return cls(root=root, layout=root.header.layout, input=root.header.input, first_item=0)

    @property
    def number(self) -> int:
        return self.layout.number

    @property
    def note(self) -> dict[str, Any] | None:
        return self.input["note"]

    @property
    def ended(self) -> bool:
        return self.input["ended"]

    @property
    def columns(self) -> list[str]:
        """Those that its items were captured with."""
        return [*self.layout.columns, *self.input["unhashed"]]

    @property
    def results_folder(self) -> str:
        return f"{self.root.path}/{self.layout.prefix}results"

    def read_provenance(self) -> Provenance:
        """Its own, but for the model: where that has moved to is said once, at the store's root."""
        first: Any = self.root.header.provenance
        if not self.number:
            return self.root.header.provenance
        header = SegmentHeader.read(self.root.files, self.layout.key)
        if header.layout.checksum != self.layout.checksum:
            raise manifest.damaged(self.root.files, self.layout.key)
        shared: Any = {name: first[name] for name in _SHARED_PROVENANCE if name in first}
        return header.provenance | shared  # type: ignore[no-any-return]

    def table(self, name: str) -> TableFile:
        """The file of the table items, tokens or rows."""
        from tailrace.store.tables import TableFile

        layout = self.layout
        remedy = "Run the capture that made this store again: it keeps every valid shard."
        if self.number:
            remedy = (
                f"Restore {layout.prefix} from a copy. Or delete this file, if it is there, and "
                "run the capture that added it again."
            )
        n_rows = layout.n_rows if name == "rows" else layout.n_items
        key = f"{layout.prefix}{name}.parquet"
        return TableFile(self.root.files, key, layout.checksum, remedy, n_rows)

    def read_head(self) -> Head | None:
        """The final norm, and the unembedding's rows for the first tokens of its items' choices."""
        import torch

        from tailrace.kernels.head import Head

        if (described := self.layout.head) is None:
            return None
        values: dict[str, Any] = {k: v for k, v in described.items() if k != "arrays"}
        values["norm_bias"] = None
        for name, array in self.layout.head_arrays(self.root.files).items():
            dtype = getattr(torch, described["arrays"][name].get("read_as", array.dtype))
            values[name] = array.read(range(array.shape[0])).to(dtype)
        return Head(**values)

    def array(self, site: SiteKey) -> Array:
        """The Zarr array of a layer, or of a site whose shape the store has recorded."""
        if (axes := self.root.axes(site)) is None:
            raise StoreError(f"{self.root.path} has no site {site}. Add it before writing to it.")
        return self.layout.array(self.root.files, site, axes)

    def unfinished(self, site: SiteKey) -> list[int]:
        """The shards whose file is absent or is not of its full length."""
        if self.root.axes(site) is None:
            return list(range(self.layout.n_shards))
        return self.array(site).unfinished()

    def site_nodes(self, sites: Iterable[SiteKey]) -> dict[str, dict[str, Any]]:
        return self.layout.nodes("resid", map(self.array, sites))

    def head_nodes(self) -> dict[str, dict[str, Any]]:
        arrays = self.layout.head_arrays(self.root.files).values()
        return self.layout.nodes("head", arrays) if arrays else {}

    def publish_nodes(self, nodes: Mapping[str, Mapping[str, Any]]) -> None:
        """Write the Zarr metadata that is absent."""
        files, keys = self.root.files, list(nodes)
        present = ahead(files.exists, keys, files.threads)
        if absent := [key for key, there in zip(keys, present, strict=True) if not there]:
            files.publish({key: manifest.encode_json(nodes[key]) for key in absent})

    def restore_header(self, provenance: Provenance) -> None:
        """Write a later segment's attributes again, if they are lost or are another's."""
        try:
            self.read_provenance()
        except StoreError:
            header = SegmentHeader(layout=self.layout, provenance=provenance, input=self.input)
            self.root.files.remove(self.layout.key)
            self.publish_nodes({self.layout.key: header.metadata()})

    def restore(self, given: SegmentTables) -> None:
        """Write the head and the tables that are given, where they are missing or corrupt."""
        import torch

        files, head = self.root.files, given.get("head")
        self.publish_nodes(self.head_nodes())
        arrays = self.layout.head_arrays(files).items() if head else ()
        lacking = [
            (array, getattr(head, name).to(getattr(torch, array.dtype)))
            for name, array in arrays
            if array.n_shards and array.problem(0)
        ]
        if lacking:
            self._commit(0, lacking)
        for name in TABLES:
            table, data = self.table(name), given.get(name)
            if data is not None and (problem := table.problem(deep=True)):
                if problem != "missing":
                    files.remove(table.key)
                table.publish(data)

    def write(self, shard: int, activations: Mapping[SiteKey, Tensor], first_row: int) -> None:
        """Commit a shard's rows at some sites. Errors count the segment's rows from `first_row`."""
        parts = [(self.array(site), x) for site, x in activations.items()]
        for site, (array, x) in zip(activations, parts, strict=True):
            _check_values(site, array, shard, x, first_row)
        if shard == 0 and self.number:  # so adding a site need not visit every segment
            self.publish_nodes(self.site_nodes(activations))
        self._commit(shard, parts)

    def _commit(self, shard: int, parts: Sequence[tuple[Array, Tensor]]) -> None:
        files = self.root.files
        arrays = {array.key(shard): array for array, _ in parts}
        contents = {a.key(shard): a.encode(shard, x.detach().cpu()) for a, x in parts}
        taken = files.publish(contents)
        # No writer publishes part of a shard, so a corrupt one was damaged after its commit.
        if corrupt := [key for key in taken if arrays[key].problem(shard)]:
            for key in corrupt:
                files.remove(key)
            files.publish({key: contents[key] for key in corrupt})


def site_words(site: SiteKey) -> str:
    """A site as a message names it."""
    return site if isinstance(site, str) else f"layer {site}"


def _check_values(site: SiteKey, array: Array, shard: int, x: Tensor, first_row: int) -> None:
    rows = array.shard_range(shard)
    shape = [len(rows), *array.shape[1:]]
    if list(x.shape) != shape or dtype_name(x.dtype) != array.dtype:
        raise StoreError(
            f"shard {shard} takes {array.dtype} {shape}, "
            f"but {site_words(site)} is {dtype_name(x.dtype)} {list(x.shape)}."
        )
    if not all_finite(x):
        row = first_row + rows[int(x.isfinite().reshape(len(x), -1).all(1).int().argmin())]
        advice = "Check the model's weights."
        if array.dtype == "float16":
            advice = "float16 ends at 65,504: use a new path and --dtype bfloat16."
        raise StoreError(f"{site_words(site)} is not finite at row {row}. {advice}")
