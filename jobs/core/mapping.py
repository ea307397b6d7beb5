"""A user's own function over a store's batches, resumed and spread by the runner."""

import html
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.function_hash import digest
from tailrace.jobs.core.runner import map_units
from tailrace.store.io.location import Location
from tailrace.store.results import Results
from tailrace.store.rows import Rows, Selection, select
from tailrace.store.segment import Segment

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Readout = Callable[[Tensor, Tensor], Any]

BATCH_ROWS, BATCH_BYTES = 4096, 32 << 20  # the default batch is within both
UNIT_BYTES = 512 << 20  # read between two commits, at most
MIN_UNITS = 32  # so that a small store, too, is shared among workers and resumes


class Mapped:
    """What a function returned, batch after batch in row order. It is read when asked for."""

    def __init__(self, results: Results) -> None:
        self._results, self.path, self.settings = results, results.path, results.settings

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


def map_store(
    store: Segment,
    fn: Readout,
    *,
    name: str,
    layers: int | Iterable[int] | None,
    rows: Rows,
    size: int | None,
    out: Location | None,
    version: str | None,
    workers: int | None,
    address: str | None,
) -> Mapped:
    if not callable(fn):
        raise InputError(f"map takes a function of (rows, x), not a {type(fn).__name__}.")
    if layers is None:
        layers = store.layers
    chosen = np.asarray(list(layers) if isinstance(layers, Iterable) else layers).tolist()
    selection = select(rows, store.n_rows)
    store.batches(chosen, 1 if size is None else size)  # bad arguments must not claim the name
    row_bytes = sum(store.array(layer).row_bytes for layer in np.ravel(chosen).tolist())
    size = int(size or max(1, min(BATCH_ROWS, BATCH_BYTES // row_bytes, store.window_rows)))
    unit_rows = size * max(1, min(UNIT_BYTES // row_bytes, len(selection) // MIN_UNITS) // size)
    settings = {
        "function": digest(fn) if version is None else f"version {version}",
        "layers": chosen,
        "rows": digest(selection),
        "size": size,
        "unit_rows": unit_rows,
    }
    results = store.results(name, settings, out=out)
    work = partial(_map_unit, store, fn, chosen, selection, size, unit_rows)
    n_units = -(-len(selection) // unit_rows)
    map_units(results, n_units, work, label=name, workers=workers, address=address)
    return Mapped(results)


def _map_unit(
    store: Segment,
    fn: Readout,
    layers: int | list[int],
    selection: Selection,
    size: int,
    unit_rows: int,
    unit: int,
) -> pa.Table:
    rows = selection[unit * unit_rows : (unit + 1) * unit_rows]
    returned = (fn(numbers, x) for numbers, x in store.batches(layers, size, rows=rows))
    tables = [_as_table(value) for value in returned if value is not None]
    try:
        return pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})
    except pa.ArrowException as error:
        raise InputError(
            f"the function's results differ in type or shape from batch to batch: {error}.\n"
            "Only the first axis of an array may vary."
        ) from None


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
