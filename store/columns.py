"""One table from those of several segments, whose columns and types may differ."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.store.rows import Selection, as_array, split

NUMBER = "item"  # the column that gives an item's number in the store
WIDE_BYTES = 1 << 30  # half of what 32-bit offsets reach, so that rows may be taken twice


def gather(
    rows: Selection, starts: NDArray[np.int64], take: Callable[[int, Selection], pa.Table]
) -> pa.Table:
    """`rows` of tables that begin at `starts`. `take(index, rows)` reads some of one table's."""
    shares = split(rows, starts)
    if len(shares) < 2:
        return widen(take(shares[0].piece, shares[0].rows) if shares else take(0, range(0)))
    table = concat([take(share.piece, share.rows) for share in shares])
    if isinstance(rows, range) or not table.num_columns:
        return table
    return table.take(np.argsort(np.concatenate([as_array(share.places) for share in shares])))


def concat(tables: Sequence[pa.Table]) -> pa.Table:
    """One table under another, with every column that any has, in a type that suits them all."""
    if all(table.schema == tables[0].schema for table in tables):
        return widen(pa.concat_tables(tables))
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table.column_names):
        parts = alike([with_columns(table, [name], len(table))[name] for table in tables])
        chunks = [chunk for part in parts for chunk in part.chunks]
        columns[name] = pa.chunked_array(chunks, parts[0].type)
    return widen(pa.table(columns))


def alike(columns: Sequence[pa.ChunkedArray]) -> list[pa.ChunkedArray]:
    """The columns in one type: the widest, or text where that would change a value."""
    if (dtype := common_type(columns)) is not None:
        with suppress(pa.ArrowException):
            return [column.cast(dtype) for column in columns]
    return [pa.chunked_array([_as_text(column)]) for column in columns]


def common_type(columns: Sequence[pa.ChunkedArray]) -> pa.DataType | None:
    """A type to which Arrow can promote them all, such as a float for integers and floats."""
    types = {column.type for column in columns}
    if len(types) > 1:
        types = {t.value_type if pa.types.is_dictionary(t) else t for t in types}
    with suppress(pa.ArrowException):
        schemas = [pa.schema([("column", dtype)]) for dtype in types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return None


def with_columns(table: pa.Table, names: Sequence[str], n_rows: int) -> pa.Table:
    """Just these columns. Those that the table lacks are null."""
    for name in set(names) - set(table.column_names):
        nulls = pa.nulls(n_rows)
        table = table.append_column(name, nulls) if table.num_columns else pa.table({name: nulls})
    return table.select(list(names))


def shifted(table: pa.Table, name: str, offset: int) -> pa.Table:
    """The table with `offset` added to a column of numbers, if it has that column."""
    if not offset or name not in table.column_names:
        return table
    place = table.schema.get_field_index(name)
    return table.set_column(place, name, pc.add(table[name], int(offset)))


def widen(table: pa.Table) -> pa.Table:
    """Give large columns 64-bit offsets. Arrow joins a column's chunks to take rows from it."""
    for place, (field, column) in enumerate(zip(table.schema, table.columns, strict=True)):
        if (wide := _wide_type(field.type)) != field.type and column.nbytes > WIDE_BYTES:
            table = table.set_column(place, field.with_type(wide), column.cast(wide))
    return table


def _wide_type(dtype: pa.DataType) -> pa.DataType:
    if isinstance(dtype, pa.ListType | pa.LargeListType):
        return pa.large_list(dtype.value_field.with_type(_wide_type(dtype.value_type)))
    if isinstance(dtype, pa.StructType):
        return pa.struct([field.with_type(_wide_type(field.type)) for field in dtype])
    return {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(dtype, dtype)


def _as_text(column: pa.ChunkedArray) -> pa.Array:
    values = column.to_pylist()
    texts = [x if x is None or isinstance(x, str) else json.dumps(x, default=str) for x in values]
    return pa.array(texts, pa.large_string())
