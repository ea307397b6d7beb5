"""A user's own function over a store's batches, resumed and spread by the runner."""

import html
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.function_hash import Reach, digest, reach
from tailrace.jobs.core.map_settings import MapSettings, Readout
from tailrace.jobs.core.runner import map_units
from tailrace.store import manifest
from tailrace.store.errors import StoreError
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location
from tailrace.store.labels import label_files
from tailrace.store.results import RECORD, Results
from tailrace.store.rows import Selection, select
from tailrace.store.segment import Segment
from tailrace.store.tables import column_digests

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BATCH_ROWS, BATCH_BYTES = 4096, 32 << 20  # the default batch is within both
UNIT_BYTES = 512 << 20  # read between two commits, at most
MIN_UNITS = 32  # so that a small store, too, is shared among workers and resumes


class Mapped:
    """What a function returned, batch after batch in row order. It is read when asked for."""

    def __init__(self, results: Results) -> None:
        self._results, self.path, self.settings = results, results.path, results.settings

    def __reduce__(self) -> tuple[type[Self], tuple[Results]]:
        return type(self), (self._results,)  # without what has been read

    @cached_property
    def details(self) -> pa.Table:
        """All of it as one table. An array that was returned bare is the column `value`."""
        return self._results.read()

    def parts(self) -> Iterator[pa.Table]:
        """`details` a piece at a time, for results larger than memory."""
        return (table for part in self._results.parts().values() if len(table := part.read()))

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


def map_store(store: Segment, settings: MapSettings) -> Mapped:
    """Commit the units that have no commit. `Store.map` has the meaning of the settings."""
    work = _MapWork.of(store, settings)
    function = reach(settings.fn) if settings.version is None else None
    key = {
        "function": function.digest if function else f"version {settings.version}",
        "layers": work.layers,
        "rows": digest(work.rows),
        "size": work.size,
        "unit_rows": work.unit_rows,
        "n_units": work.n_units,
        "stores": _growing_parts(function) if function else [],
    }
    path = store.results_path(settings.name, settings.out)
    stored = (manifest.read_json(open_files(path), RECORD) or {}).get("settings") or {}
    if "function" in stored:
        if "stores" not in stored:  # Tailrace 0.2 did not record these two
            del key["stores"], key["n_units"]
        if differ := manifest.differences(stored, manifest.as_stored(key)):
            raise StoreError(
                f"{path} holds results from other settings: {'; '.join(differ)}.\n"
                f"Choose another name, or delete that folder. "
                f"store.mapped({settings.name!r}) opens them as they are."
            )
    results = store.results(settings.name, key, out=settings.out)
    workers, address = settings.workers, settings.address
    map_units(results, work.n_units, work, label=settings.name, workers=workers, address=address)
    return Mapped(results)


def open_mapped(store: Segment, name: str, out: Location | None) -> Mapped:
    """The results that `map_store` saved for this store, unless some are missing."""
    settings = Results(store.results_path(name, out)).settings
    if "function" not in settings:
        raise InputError(f"{name!r} is the result of another job than map.")
    results = store.results(name, settings, out=out)  # which refuses another store's
    units = results.committed()
    if "n_units" in settings:
        n_units = settings["n_units"]
    elif settings["rows"] == digest(range(store.n_rows)):
        n_units = -(-store.n_rows // settings["unit_rows"])
    else:  # Tailrace 0.2 recorded only a hash of chosen rows, so only a gap would show
        n_units = max(units, default=0) + 1
    if len(units) < n_units:
        raise StoreError(f"{results.path} is not complete. Run the same map again to finish it.")
    return Mapped(results)


@dataclass(frozen=True, kw_only=True)
class _MapWork:
    """The rows, cut into units of whole batches. Calling it computes one unit's table."""

    store: Segment
    fn: Readout
    layers: int | list[int]
    rows: Selection
    size: int
    unit_rows: int

    @classmethod
    def of(cls, store: Segment, settings: MapSettings) -> Self:
        """Bad arguments are refused here, before they can claim the results' name."""
        asked = store.layers if settings.layers is None else settings.layers
        layers = np.asarray(list(asked) if isinstance(asked, Iterable) else asked).tolist()
        store.batches(layers, 1)
        rows = select(settings.rows, store.n_rows)
        row_bytes = sum(store.array(layer).row_bytes for layer in np.ravel(layers).tolist())
        size = settings.size or max(1, min(BATCH_ROWS, BATCH_BYTES // row_bytes, store.shard_rows))
        batches_per_unit = max(1, min(UNIT_BYTES // row_bytes, len(rows) // MIN_UNITS) // size)
        return cls(
            store=store,
            fn=settings.fn,
            layers=layers,
            rows=rows,
            size=size,
            unit_rows=size * batches_per_unit,
        )

    @property
    def n_units(self) -> int:
        return -(-len(self.rows) // self.unit_rows)

    def __call__(self, unit: int) -> pa.Table:
        rows = self.rows[unit * self.unit_rows : (unit + 1) * self.unit_rows]
        batches = self.store.batches(self.layers, self.size, rows=rows)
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


def _growing_parts(function: Reach) -> list[dict[str, Any]]:
    """The labels and layers that a function reads from each store that it holds.

    A store gains those without a change to its fingerprint.
    """
    parts = []
    for store in function.stores:
        labels: dict[str, str] = {}
        if "items" in function.names:
            for file in label_files(store).values():
                labels |= column_digests(file.read())
        # A function that picks columns by name is not changed by a label with another name.
        if function.texts & {*labels, *store.layout.columns}:
            labels = {name: labels[name] for name in labels.keys() & function.texts}
        layers = store.layers if "layers" in function.names else None
        parts.append({"labels": labels, "layers": layers})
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
