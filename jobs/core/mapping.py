"""A user's own function over a store's batches, resumed and spread by the runner."""

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.function_hash import FunctionReach, digest, reach
from tailrace.jobs.core.map_settings import MapSettings, Readout
from tailrace.jobs.core.runner import map_units
from tailrace.store import manifest
from tailrace.store.errors import StoreError
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location
from tailrace.store.labels import label_files
from tailrace.store.results import RECORD, Results
from tailrace.store.row_results import RowResults, SegmentFolder
from tailrace.store.rows import Selection, select
from tailrace.store.schema import SiteKey
from tailrace.store.tables import column_digests
from tailrace.store.writable import WritableStore

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BATCH_ROWS, BATCH_BYTES = 4096, 32 << 20  # the default batch is within both
UNIT_BYTES = 512 << 20  # read between two commits, at most
MIN_UNITS = 32  # so that a small store, too, is shared among workers and resumes
MIN_LATER_UNITS = 4  # in each further segment, of which there may be thousands
# What a function may ask of a store that it holds, and get the same answer after an append.
_UNCHANGED_BY_APPEND = {
    "read_rows",
    "read_items",
    "read_tokens",
    "layers",
    "sites",
    "shape",
    "array",
    "path",
    "provenance",
    "d_model",
    "dtype",
}


class Mapped:
    """What a function returned, batch after batch in row order. It is read when asked for."""

    def __init__(self, results: RowResults) -> None:
        self._results, self.path, self.settings = results, results.path, results.settings

    def __reduce__(self) -> tuple[type[Self], tuple[RowResults]]:
        return type(self), (self._results,)  # without what has been read

    @cached_property
    def details(self) -> pa.Table:
        """All of it as one table. An array that was returned bare is the column `value`."""
        return self._results.read()

    def parts(self) -> Iterator[pa.Table]:
        """`details` a piece at a time, for results larger than memory."""
        tables = map(self._results.read_unit, range(self._results.n_units))
        return (table for table in tables if len(table))

    def array(self, column: str = "value") -> NDArray[Any]:
        """One column, as [entries, ...] in the shape that it was returned in."""
        if column not in self.details.column_names:
            names = ", ".join(self.details.column_names) or "none"
            raise InputError(f"there is no column {column!r}; the columns are: {names}.")
        values = self.details[column]
        if isinstance(values.type, pa.FixedShapeTensorType):
            flat = values.combine_chunks().storage.flatten().to_numpy(zero_copy_only=False)
            return np.array(flat).reshape(len(values), *values.type.shape)
        return np.array(values.to_numpy())

    def plot(self, column: str = "value") -> "Figure":
        """A histogram of one column's finite values."""
        from tailrace.jobs.core.figures import literal, new_figure

        values = self.array(column).astype(np.float64).ravel()
        figure, (axes,) = new_figure()
        axes.hist(values[np.isfinite(values)], bins=50)
        axes.set(xlabel=literal(column), ylabel="count")
        return figure

    def __repr__(self) -> str:
        first = next(self.parts(), pa.table({}))
        return f"Results at {self.path!r}, which begin:\n{first.slice(0, 5)}"

    def _repr_html_(self) -> str:
        return f'<pre class="tex2jax_ignore mathjax_ignore">{html.escape(repr(self))}</pre>'


def map_store(store: WritableStore, settings: MapSettings) -> Mapped:
    """Commit the units that have no commit. `Store.map` has the meaning of the settings."""
    store.require_ended()
    # Bad arguments are refused here, before they can claim the results' name.
    asked = settings.layers if settings.sites is None else settings.sites
    sites = store.spell((store.layers or store.sites) if asked is None else asked)
    store.batches(sites, 1)
    rows = select(settings.rows, store.n_rows)
    listed = sites if isinstance(sites, list) else [sites]
    row_bytes = sum(store.array(site).row_bytes for site in listed)
    size = settings.size or max(1, min(BATCH_ROWS, BATCH_BYTES // row_bytes, store.shard_rows))

    function = reach(settings.fn) if settings.version is None else None
    common = {
        "function": function.digest if function else f"version {settings.version}",
        "layers": sites,
        "size": size,
        "stores": _growing_parts(function) if function else [],
    }
    folders: list[SegmentFolder] = []
    begun = []
    for piece in _pieces(store, _folder_of(store, settings.name, settings.out), rows):
        fewest = MIN_LATER_UNITS if folders else MIN_UNITS
        unit_rows = size * max(1, min(UNIT_BYTES // row_bytes, len(piece.rows) // fewest) // size)
        units = {"unit_rows": unit_rows, "n_units": -(-len(piece.rows) // unit_rows)}
        key = common | {"rows": digest(piece.rows)} | units | piece.extra
        begun.append(_begin(piece.folder, key, settings.name))
        folders.append(piece.folder)
    results = RowResults(folders, begun, store.origin, ended=True, renumber=False)
    work = _MapWork(store=store, fn=settings.fn, sites=sites, rows=rows, size=size, units=results)
    workers, address = settings.workers, settings.address
    map_units(results, results.n_units, work, label=settings.name, workers=workers, address=address)
    return Mapped(results)


def open_mapped(store: WritableStore, name: str, out: Location | None) -> Mapped:
    """The results that `map_store` saved for this store, unless some are missing."""
    path = _folder_of(store, name, out)
    first = Results(path)
    settings = first.settings
    if "function" not in settings:
        raise InputError(f"{name!r} is the result of another job than map.")
    if _extends(store) and settings["rows"] == digest(range(store.layout.n_rows)):
        folders = store.segment_folders(name, path)
    else:
        # Tailrace 0.2 recorded only a hash of chosen rows, so only a gap would show.
        n_units = settings.get("n_units", max(first.committed(), default=0) + 1)
        read = store.part(slice(settings.get("segments", 1))) if _extends(store) else store
        folders = [_whole_folder(read, path, n_units * settings["unit_rows"])]
    folders[0].begin(settings)  # which refuses another store's
    found = [folder.read_settings() for folder in folders]
    begun = [own if own and _same_map(own, settings) else None for own in found]
    results = RowResults(folders, begun, store.origin, ended=store.ended, renumber=False)
    if not store.ended or len(results.committed()) < results.n_units:
        raise StoreError(f"{results.path} is not complete. Run the same map again to finish it.")
    return Mapped(results)


class _Piece(NamedTuple):
    """Rows whose results are saved in one folder."""

    folder: SegmentFolder  # its rows are places among all the chosen rows
    rows: Selection  # as its settings record them
    extra: dict[str, int]  # further settings


def _pieces(store: WritableStore, path: str, rows: Selection) -> list[_Piece]:
    """One for each segment, so that an append adds pieces. Chosen rows are a single piece."""
    if not _extends(store):
        return [_Piece(_whole_folder(store, path, len(rows)), rows, {})]
    if isinstance(rows, range) and len(rows) == store.n_rows:
        folders = store.segment_folders("map", path)
        return [_Piece(folder, range(len(folder.rows)), {}) for folder in folders]
    # They are tied only to the segments that they reach, and so outlast an append.
    last = (rows[-1] if isinstance(rows, range) else rows.max()) if len(rows) else 0
    count = int(np.searchsorted(store.starts.rows, last, side="right"))
    folder = _whole_folder(store.part(slice(count)), path, len(rows))
    return [_Piece(folder, rows, {"segments": count} if count > 1 else {})]


def _extends(store: WritableStore) -> bool:
    """Whether its rows keep their numbers as it grows. Those of several stores as one do not."""
    return len(store.histories) == 1


def _folder_of(store: WritableStore, name: str, out: Location | None) -> str:
    path = str(store.results_path(name, out))
    return f"{path}+{store.fingerprint[:12]}" if out is None and len(store.roots) > 1 else path


def _whole_folder(store: WritableStore, path: str, n_chosen: int) -> SegmentFolder:
    return SegmentFolder(path, store.origin, range(n_chosen), 0, store.shard_rows)


def _begin(folder: SegmentFolder, key: dict[str, Any], name: str) -> dict[str, Any]:
    stored = (manifest.read_json(open_files(folder.path), RECORD) or {}).get("settings") or {}
    if "function" in stored:
        if "stores" not in stored:  # Tailrace 0.2 did not record these two
            del key["stores"], key["n_units"]
        if differ := manifest.differences(stored, manifest.as_stored(key)):
            raise StoreError(
                f"{folder.path} holds results from other settings: {'; '.join(differ)}.\n"
                f"Choose another name, or delete that folder. "
                f"store.mapped({name!r}) opens them as they are."
            )
    return folder.begin(key)


def _same_map(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return all(one.get(name) == other.get(name) for name in ("function", "layers", "size"))


@dataclass(frozen=True, kw_only=True)
class _MapWork:
    """The chosen rows, in units of whole batches. Calling it computes one unit's table."""

    store: WritableStore
    fn: Readout
    sites: SiteKey | list[SiteKey]
    rows: Selection
    size: int
    units: RowResults

    def __call__(self, unit: int) -> pa.Table:
        places = self.units.rows(unit)
        rows = self.rows[places.start : places.stop]
        batches = self.store.batches(self.sites, self.size, rows=rows)
        returned = (self.fn(numbers, x) for numbers, x in batches)
        tables = [_as_table(value) for value in returned if value is not None]
        try:
            return (
                pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})
            )
        except pa.ArrowException as error:
            raise InputError(
                f"the function's results differ in type or shape from batch to batch: {error}.\n"
                "Only the first axis of an array may vary."
            ) from None


def _growing_parts(function: FunctionReach) -> list[dict[str, Any]]:
    """The labels, sites and segments that a function reads from each store that it holds.

    A store gains those without a change to the function's digest.
    """
    parts = []
    for store in function.stores:
        labels: dict[str, str] = {}
        if function.names & {"items", "read_items"}:
            for file in (file for root in store.roots for file in label_files(root).values()):
                for name, hashed in column_digests(file.read()).items():
                    labels[name] = labels.get(name, "") + hashed
        # A function that picks columns by name is not changed by a label with another name.
        if function.texts & {*labels, *store.captured_columns}:
            labels = {name: labels[name] for name in labels.keys() & function.texts}
        part: dict[str, Any] = {
            "labels": labels,
            "layers": store.layers if "layers" in function.names else None,
        }
        if "sites" in function.names:
            part["sites"] = store.sites
        if len(store.segments) > 1 and function.names & set(dir(store)) - _UNCHANGED_BY_APPEND:
            part["fingerprint"] = store.fingerprint
        parts.append(part)
    return parts


def _as_table(value: Any) -> pa.Table:
    try:
        if hasattr(value, "columns"):  # an Arrow table or a data frame
            return pa.table(value)
        columns = value if isinstance(value, Mapping) else {"value": value}
        return pa.table({name: _as_column(values) for name, values in columns.items()})
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(
            f"the function's result cannot be saved: {error}.\n"
            "Return an array, a dict of arrays of one length, a table or None."
        ) from None


def _as_column(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, list):
        return pa.array(values)
    if isinstance(values, Tensor):
        # Parquet has no bfloat16, and float32 holds every one of its values.
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    array = np.array(values, order="C", ndmin=1)  # a copy: the function may reuse its buffer
    flat = pa.array(array.ravel())
    if array.ndim == 1:
        return flat
    entries = pa.FixedSizeListArray.from_arrays(flat, int(np.prod(array.shape[1:])))
    return pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(flat.type, array.shape[1:]), entries
    )
