"""Labels added after the capture: one Parquet file for each addition, with a row for each item."""

import re
import warnings
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tailrace.store.errors import StoreError
from tailrace.store.tables import TableFile, column_digests

if TYPE_CHECKING:
    from tailrace.store.segment import Segment


def label_files(store: "Segment") -> dict[int, TableFile]:
    matches = (re.fullmatch(r"(\d{4,})\.parquet", name) for name in store.files.names("labels"))
    return {n: _file(store, n) for n in sorted(int(match[1]) for match in matches if match)}


def with_labels(store: "Segment", items: pa.Table) -> pa.Table:
    for file in label_files(store).values():
        labels = file.read()
        for field, column in zip(labels.schema, labels.columns, strict=True):
            items = items.append_column(field, column)
    return items


def add_labels(store: "Segment", table: Any, on: str | None) -> list[str]:
    """`table` is an Arrow table, a list of dicts, a dict of columns or a data frame."""
    try:
        table = (
            pa.Table.from_struct_array(pa.array(table))
            if isinstance(table, list)
            else pa.table(table)
        )
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise StoreError(f"the labels are not a table: {error}") from error
    if repeated := [name for name, count in Counter(table.column_names).items() if count > 1]:
        raise StoreError(f"the labels have two columns called {repeated[0]!r}. Rename one.")
    index = [name for name in table.column_names if re.fullmatch(r"__index_level_\d+__", name)]
    table = table.drop_columns(index)  # a filtered data frame's, which is no label
    if on is None:
        table, on = _choose_key(store, table)
    on = _spelling(on, store.layout.columns) or on
    if theirs := _spelling(on, table.column_names):
        table = table.rename_columns({theirs: on})
    while True:
        number = max(label_files(store), default=-1) + 1  # first, so that a rival's is noticed
        items = with_labels(store, store.table("items").read())
        new = _new_columns(items, table, on)
        if not new.num_columns or _file(store, number).publish(new):
            return list(new.column_names)


def _choose_key(store: "Segment", table: pa.Table) -> tuple[pa.Table, str]:
    """The column to join on. Position alone is never trusted: a sample's order is its own."""
    names = table.column_names
    if _spelling("id", store.layout.columns) and _spelling("id", names):
        return table, "id"
    if _spelling("item", names):
        return table, "item"
    items = store.table("items").read()
    shared = {name: theirs for name in items.column_names if (theirs := _spelling(name, names))}
    for name in shared:
        column = items[name]
        if not pa.types.is_nested(column.type) and len(column.unique()) == len(items):
            warnings.warn(f"the labels are joined on {name!r}", stacklevel=4)
            return table, name
    in_order = "prompt" in names and table["prompt"].to_pylist() == items["prompt"].to_pylist()
    if in_order and "item" not in items.column_names:  # the items themselves, with some repeated
        return table.append_column("item", pa.array(range(len(table)))), "item"
    raise StoreError(
        f"the labels have no column to join on; they have {', '.join(names)}. Name one with on= "
        "(--on),\nor add 'item', each one's number in the store, such as range(store.n_items)."
    )


def _spelling(name: str, names: Collection[str]) -> str | None:
    """`name` as `names` spell it: headers vary in case and stray spaces."""
    alike = (other for other in names if other.strip().casefold() == name.strip().casefold())
    return name if name in names else next(alike, None)


def _file(store: "Segment", number: int) -> TableFile:
    remedy = "Delete it, and add its labels again."
    return TableFile(store.files, f"labels/{number:04d}.parquet", store.layout.checksum, remedy)


def _new_columns(items: pa.Table, table: pa.Table, on: str) -> pa.Table:
    """The columns of `table` that the items lack, in the items' order."""
    if on not in table.column_names:
        raise StoreError(
            f"the labels have no column {on!r} to join on; they have "
            f"{', '.join(table.column_names)}. Name it with on= (--on)."
        )
    if table.num_columns == 1 or not len(table):
        raise StoreError(f"there are no labels beside the column {on!r}.")
    places = pa.array(_match(items, table[on], on), pa.int64())
    labels = table.drop_columns(on).take(places)
    known = [name for name in labels.column_names if name in items.column_names]
    for name in known:  # one that agrees wherever the labels reach is only a repeat
        stored, given = (t.select([name]).filter(places.is_valid()) for t in (items, labels))
        if column_digests(stored) != column_digests(given):
            raise StoreError(
                f"the items already have a column {name!r} with other values, and results may "
                "rest on it. Give the new one another name."
            )
    return labels.drop_columns(known).replace_schema_metadata()


def _match(items: pa.Table, keys: pa.ChunkedArray, on: str) -> list[int | None]:
    """Each item's place among `keys`. Ids match as text, so 7 in a CSV finds "7" in the items."""
    if on not in (*items.column_names, "item"):
        raise StoreError(
            f"the items have no column {on!r}; they have {', '.join(items.column_names)}. "
            "To join by an item's number, call the column item."
        )
    ids = _texts(items[on] if on in items.column_names else pa.array(range(len(items))), on)
    known, given = set(ids) - {None}, _texts(keys, on)
    places: dict[str | None, int] = {}
    for place, key in enumerate(given):
        if key in known and places.setdefault(key, place) != place:
            raise StoreError(f"the labels give {on} {key!r} twice. Keep one row for each.")
    if not places:
        raise StoreError(
            f"no label matches an item: a label's {on} is {given[0]!r}, an item's {ids[0]!r}."
        )
    if stray := [key for key in given if key not in known]:  # usual, if the capture was a sample
        message = f"{len(stray)} of {len(given)} labels match no item, such as {on} {stray[0]!r}"
        warnings.warn(message, stacklevel=5)
    return [places.get(key) for key in ids]


def _texts(column: pa.Array | pa.ChunkedArray, on: str) -> list[str | None]:
    try:
        return list(column.cast(pa.large_string()).to_pylist())
    except pa.ArrowException:
        raise StoreError(f"cannot join on {on!r}: it holds {column.type}, not ids.") from None
