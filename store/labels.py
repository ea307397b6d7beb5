"""Labels added after the capture: one Parquet file for each addition, with a row for each item."""

import re
import warnings
from collections import Counter
from typing import Any

import pyarrow as pa

from tailrace.store.errors import StoreError
from tailrace.store.names import find_column
from tailrace.store.segment import Segment
from tailrace.store.tables import TableFile, column_digests

NUMBER = "item"  # the column that gives an item's number in the store


def label_files(store: Segment) -> dict[int, TableFile]:
    """Each addition's file, by its number."""
    matches = (re.fullmatch(r"(\d{4,})\.parquet", name) for name in store.files.names("labels"))
    return {n: _file(store, n) for n in sorted(int(match[1]) for match in matches if match)}


def labelled_items(store: Segment) -> pa.Table:
    """The items that were captured, with every column that was added since."""
    items = store.table("items").read()
    for file in label_files(store).values():
        labels = file.read()
        for field, column in zip(labels.schema, labels.columns, strict=True):
            items = items.append_column(field, column)
    return items


def add_labels(store: Segment, labels: Any, on: str | None) -> list[str]:
    """Join a table to the items by the column `on`, and return the names of the new columns."""
    table = _as_table(labels)
    if on is None:
        table, on = _choose_key(store.table("items").read(), table)
    elif not isinstance(on, str):
        raise StoreError(f"on is {on!r}; use the name of one column.")
    while True:  # until no other process has taken the file's number
        number = max(label_files(store), default=-1) + 1  # first, so that a rival's is noticed
        new = _new_columns(labelled_items(store), table, on)
        if not new.num_columns or _file(store, number).publish(new):
            return list(new.column_names)


def _as_table(labels: Any) -> pa.Table:
    """`labels` is an Arrow table, a list of dicts, a dict of columns or a data frame."""
    try:
        is_rows, labels = isinstance(labels, list), _without_tensors(labels)
        table = pa.Table.from_struct_array(pa.array(labels)) if is_rows else pa.table(labels)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise StoreError(f"the labels are not a table: {error}") from error
    if repeated := [name for name, count in Counter(table.column_names).items() if count > 1]:
        raise StoreError(f"the labels have two columns called {repeated[0]!r}. Rename one.")
    index = [name for name in table.column_names if re.fullmatch(r"__index_level_\d+__", name)]
    return table.drop_columns(index)  # a filtered data frame's, which is no label


def _without_tensors(value: Any) -> Any:
    """Arrow takes NumPy's arrays and numbers, but not those of torch."""
    if isinstance(value, dict):
        return {name: _without_tensors(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_tensors, value))
    return value.tolist() if hasattr(value, "requires_grad") and hasattr(value, "tolist") else value


def _choose_key(items: pa.Table, table: pa.Table) -> tuple[pa.Table, str]:
    """The column to join on, where there is no doubt of it, and the labels with that column.

    Position is never trusted, since a sample's order is its own. Nor is any other column that both
    have: two files can each have an index that counts differently.
    """
    names = table.column_names
    if find_column(items.column_names, "id") and find_column(names, "id"):
        _refuse_ids_by_subject(items)
        return table, "id"
    if numbers := find_column(names, NUMBER):
        _refuse_two_meanings(items, table[numbers])
        return table, NUMBER
    if find_column(items.column_names, "prompt") and (prompts := find_column(names, "prompt")):
        if _tells_apart(items["prompt"]):  # an item's own text cannot be another's
            return table, "prompt"
        in_order = table[prompts].to_pylist() == items["prompt"].to_pylist()
        if in_order and not find_column(items.column_names, NUMBER):
            return table.append_column(NUMBER, pa.array(range(len(table)))), NUMBER
    keys = [n for n in items.column_names if find_column(names, n) and _tells_apart(items[n])]
    advice = (
        f"If {keys[0]!r} names the same item in both, pass on={keys[0]!r} (--on)" if keys else ""
    )
    raise StoreError(
        f"the labels have no column to join on for certain; they have {', '.join(names)}.\n"
        f"{advice or 'Name one with on= (--on)'}, or add {NUMBER!r}, each one's number in the "
        "store, such as range(store.n_items)."
    )


def _tells_apart(column: pa.ChunkedArray) -> bool:
    return not pa.types.is_nested(column.type) and len(column.unique()) == len(column)


def _refuse_ids_by_subject(items: pa.Table) -> None:
    """Paraphrases may share an id. But files that each count from 0 give one to unrelated items."""
    key, subject = (find_column(items.column_names, name) for name in ("id", "subject"))
    if key and subject and not pa.types.is_nested(items[subject].type):
        pairs = zip(_texts(items[key], key), items[subject].to_pylist(), strict=True)
        counts = Counter(each for each, _ in set(pairs) if each is not None)
        if shared := sorted(each for each, count in counts.items() if count > 1):
            raise StoreError(
                f"items of several subjects have the id {shared[0]!r}.\nJoin on {NUMBER!r} or "
                "'prompt' with on= (--on), or pass on='id' to give them all its label."
            )


def _refuse_two_meanings(items: pa.Table, keys: pa.ChunkedArray) -> None:
    """The data may have an `item` column of its own, whose numbers are not the store's."""
    own = find_column(items.column_names, NUMBER)
    numbers = list(map(str, range(len(items))))
    if own and _texts(items[own], own) != numbers and set(_texts(keys, NUMBER)) <= set(numbers):
        raise StoreError(
            f"the labels' {NUMBER!r} may be each item's number in the store, or the items' own "
            f"column {own!r}.\nPass on={own!r} (--on) for that column, or join on another."
        )


def _file(store: Segment, number: int) -> TableFile:
    remedy = "Delete it, and add its labels again."
    return TableFile(store.files, f"labels/{number:04d}.parquet", store.layout.checksum, remedy)


def _new_columns(items: pa.Table, table: pa.Table, on: str) -> pa.Table:
    """The columns of `table` that the items lack, in the items' order."""
    key = find_column(table.column_names, on)
    if key is None:
        raise StoreError(
            f"the labels have no column {on!r} to join on; they have "
            f"{', '.join(table.column_names)}. Name it with on= (--on)."
        )
    if table.num_columns == 1 or not len(table):
        raise StoreError(f"there are no labels beside the column {on!r}.")
    places = pa.array(_match(items, table[key], on), pa.int64())
    labels = table.drop_columns(key).take(places)
    for name in labels.column_names:
        if ours := find_column(items.column_names, name):
            # One that agrees wherever the labels reach is only a repeat.
            both = pa.table({"stored": items[ours], "given": labels[name]})
            digests = column_digests(both.filter(places.is_valid()))
            if digests["stored"] != digests["given"]:
                raise StoreError(
                    f"the items already have a column {ours!r} with other values, and results may "
                    "rest on it. Give the new one another name."
                )
            labels = labels.drop_columns(name)
    return labels.replace_schema_metadata()


def _match(items: pa.Table, keys: pa.ChunkedArray, on: str) -> list[int | None]:
    """Each item's place among `keys`. Ids match as text, so 7 in a CSV finds "7" in the items."""
    column = find_column(items.column_names, on)
    if column is None and not find_column([NUMBER], on):
        raise StoreError(
            f"the items have no column {on!r}; they have {', '.join(items.column_names)}. "
            f"To join by an item's number, call the column {NUMBER}."
        )
    ids = _texts(items[column] if column else pa.array(range(len(items))), on)
    known, given = set(ids) - {None}, _texts(keys, on)
    places: dict[str | None, int] = {}
    for place, key in enumerate(given):
        if key in known and places.setdefault(key, place) != place:
            raise StoreError(f"the labels give {on} {key!r} twice. Keep one row for each.")
    if not places:
        raise StoreError(
            f"no label matches an item: a label's {on} is {given[0]!r}, an item's {ids[0]!r}."
        )
    stray = [key for key in given if key not in known]
    if column is None and (beyond := [key for key in stray if key is not None]):
        raise StoreError(
            f"the labels have {on} {beyond[0]}, but the store's items are 0 to {len(items) - 1}.\n"
            "Numbers that count from 1, or count a file that was sampled, would label other items."
        )
    if stray:  # usual, if the capture was a sample, and the ids that do match are the items' own
        message = f"{len(stray)} of {len(given)} labels match no item, such as {on} {stray[0]!r}"
        warnings.warn(message, stacklevel=5)
    return [places.get(key) for key in ids]


def _texts(column: pa.Array | pa.ChunkedArray, on: str) -> list[str | None]:
    try:
        return list(column.cast(pa.large_string()).to_pylist())
    except pa.ArrowException:
        raise StoreError(f"cannot join on {on!r}: it holds {column.type}, not ids.") from None
