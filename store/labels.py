"""Labels added after the capture: one Parquet file for each addition, with a row for each item.

A file ends with the items that the store had then. A later one may give the same column for
segments that have no value in it yet, so a value never changes.
"""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.store.columns import NUMBER, alike, common_type, gather, with_columns
from tailrace.store.errors import StoreError
from tailrace.store.io.interface import Numbered
from tailrace.store.names import find_column
from tailrace.store.root import Root
from tailrace.store.rows import Selection, as_array, starts_of
from tailrace.store.segment import Segment
from tailrace.store.segment_list import SegmentList
from tailrace.store.tables import TableFile, column_digests

SOURCE_FILE = "source_file"  # the column that a capture of several files gives its items
_NAMES = Numbered("{:04}.parquet")


def label_files(root: Root) -> dict[int, TableFile]:
    """Each addition's file, by its number."""
    names = root.files.names("labels", _NAMES)
    matches = (re.fullmatch(r"(\d{4,})\.parquet", name) for name in names)
    return {n: _file(root, n) for n in sorted(int(match[1]) for match in matches if match)}


def item_columns(store: SegmentList) -> list[str]:
    """The names of the columns that the items were captured with, and then of those added."""
    files = (file for root in store.roots for file in label_files(root).values())
    added = [name for file in files for name in file.column_names()]
    names = dict.fromkeys([*store.captured_columns, *added])
    if len(store.roots) > 1:
        names["store" if find_column(names, "store") is None else "source_store"] = None
    return list(names)


def labelled_items(store: SegmentList, items: Selection, columns: Sequence[str] | None) -> pa.Table:
    """Some of the items that were captured, with the columns that were added since."""
    known = item_columns(store)
    if unknown := set(columns or ()) - set(known):
        raise StoreError(
            f"the items have no column {min(unknown)!r}; they have {', '.join(known)}."
        )
    members = store.members() if len(store.roots) > 1 else [store]

    def take(index: int, own: Selection) -> pa.Table:
        member = members[index]
        table = _with_labels(member, own, columns)
        if SOURCE_FILE in (columns or known) and SOURCE_FILE in store.captured_columns:
            table = _filled(table, SOURCE_FILE, _sources(member, own))
        if len(members) > 1 and known[-1] in (columns or known):
            table = _filled(table, known[-1], pa.chunked_array([pa.repeat(member.path, len(own))]))
        return table

    table = gather(items, starts_of(member.n_items for member in members), take)
    names = dict.fromkeys([*table.column_names, *known]) if columns is None else columns
    return with_columns(table, list(names), len(items))


def _with_labels(store: SegmentList, items: Selection, columns: Sequence[str] | None) -> pa.Table:
    """As `labelled_items`, within one store. Columns that it lacks are left out."""
    captured = columns and [name for name in columns if name in store.captured_columns]
    table = store.table("items").take(items, captured)
    for file in label_files(store.roots[0]).values():
        if names := [name for name in file.column_names() if columns is None or name in columns]:
            numbers = as_array(items) + store.segments[0].first_item
            covered = numbers < file.count_rows()
            labels = file.take(numbers[covered], names)
            if not covered.all():
                labels = labels.take(pa.array(np.cumsum(covered) - 1, mask=~covered))
            for name in names:
                table = _filled(table, name, labels[name])
    return table


def _sources(store: SegmentList, items: Selection) -> pa.ChunkedArray:
    """The input of each item whose segment came from one file, and so has no column for it."""

    def source(segment: Segment) -> str | None:
        if SOURCE_FILE in segment.columns:
            return None
        return (segment.note or segment.read_provenance()).get("data")

    owners = np.searchsorted(store.starts.items, as_array(items), side="right") - 1
    numbers, slots = np.unique(owners, return_inverse=True)
    names = pa.array([source(store.segments[number]) for number in numbers], pa.string())
    return pa.chunked_array([names.take(slots)])


def _filled(table: pa.Table, name: str, values: pa.ChunkedArray) -> pa.Table:
    """The table with `values` as a new column, or wherever the one that it has is null."""
    if name not in table.column_names:
        return table.append_column(name, values) if table.num_columns else pa.table({name: values})
    if values.null_count == len(values):
        return table
    merged = pc.coalesce(*alike([table[name], values]))
    return table.set_column(table.schema.get_field_index(name), name, merged)


def add_labels(store: SegmentList, labels: Any, on: str | None) -> list[str]:
    """Join a table to the items by the column `on`, and return the columns that gained values."""
    table, everything = _as_table(labels), range(store.n_items)
    if on is None:
        table, on = _choose_key(store, store.table("items").read(), table)
    elif not isinstance(on, str):
        raise StoreError(f"on is {on!r}; use the name of one column.")
    members, added = store.members(), []
    while True:  # until no other process has taken a file's number
        # The numbers come first, so that a rival's file is either read or collided with.
        numbers = [max(label_files(root), default=-1) + 1 for root in store.roots]
        new = _new_columns(store, labelled_items(store, everything, None), table, on)
        added += new.column_names
        if all(_publish(member, n, new) for member, n in zip(members, numbers, strict=True)):
            return list(dict.fromkeys(added))


def _publish(member: SegmentList, number: int, new: pa.Table) -> bool:
    """Save one store's share of new columns. False if another process took the file's number."""
    own = new.slice(member.first_item, member.n_items)
    useful = [name for name in new.column_names if own[name].null_count < len(own)]
    if not (useful := useful if len(own) < len(new) else new.column_names):
        return True
    places = np.arange(-member.segments[0].first_item, len(own))  # a part's begin further on
    padded = own.select(useful).take(pa.array(places, mask=places < 0))
    return _file(member.roots[0], number).publish(padded)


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


def _choose_key(store: SegmentList, items: pa.Table, table: pa.Table) -> tuple[pa.Table, str]:
    """The column to join on, where there is no doubt of it, and the labels with that column.

    Position is never trusted, since a sample's order is its own. Nor is any other column that both
    have: two files can each have an index that counts differently.
    """
    names = table.column_names
    if find_column(items.column_names, "id") and find_column(names, "id"):
        _refuse_repeated_ids(store, items)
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


def _refuse_repeated_ids(store: SegmentList, items: pa.Table) -> None:
    """Paraphrases may share an id. But files that each count from 0 give one to unrelated items."""
    key, subject = (find_column(items.column_names, name) for name in ("id", "subject"))
    groups = {}
    if subject and not pa.types.is_nested(items[subject].type):
        groups["subjects"] = items[subject].to_pylist()
    if len(store.segments) > 1:
        groups["captures"] = _segment_numbers(store).tolist()
    for what, owners in groups.items():
        pairs = zip(_texts(items[key], "id"), owners, strict=True)
        counts = Counter(each for each, _ in set(pairs) if each is not None)
        if shared := sorted(each for each, count in counts.items() if count > 1):
            raise StoreError(
                f"items of several {what} have the id {shared[0]!r}.\nJoin on {NUMBER!r} or "
                "'prompt' with on= (--on), or pass on='id' to give them all its label."
            )


def _segment_numbers(store: SegmentList) -> NDArray[np.int64]:
    """Each item's segment."""
    return np.repeat(np.arange(len(store.segments)), np.diff(store.starts.items))


def _refuse_two_meanings(items: pa.Table, keys: pa.ChunkedArray) -> None:
    """The data may have an `item` column of its own, whose numbers are not the store's."""
    own = find_column(items.column_names, NUMBER)
    numbers = list(map(str, range(len(items))))
    if own and _texts(items[own], own) != numbers and set(_texts(keys, NUMBER)) <= set(numbers):
        raise StoreError(
            f"the labels' {NUMBER!r} may be each item's number in the store, or the items' own "
            f"column {own!r}.\nPass on={own!r} (--on) for that column, or join on another."
        )


def _file(root: Root, number: int) -> TableFile:
    key, remedy = f"labels/{_NAMES.pattern.format(number)}", "Delete it, and add its labels again."
    return TableFile(root.files, key, root.header.layout.checksum, remedy)


def _new_columns(store: SegmentList, items: pa.Table, table: pa.Table, on: str) -> pa.Table:
    """The values of `table` that the items lack, in the items' order."""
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
    new = {}
    for name, given in zip(labels.column_names, labels.columns, strict=True):
        if (ours := find_column(items.column_names, name)) is None:
            new[name] = given
            continue
        is_open = _lacks_values(store, items, ours)
        # One that agrees wherever the labels reach is only a repeat.
        both = pa.table({"stored": items[ours], "given": given})
        digests = column_digests(both.filter(np.asarray(places.is_valid()) & ~is_open))
        if digests["stored"] != digests["given"]:
            raise StoreError(
                f"the items already have a column {ours!r} with other values, and results may "
                "rest on it. Give the new one another name."
            )
        extension = given.take(pa.array(np.arange(len(items)), mask=~is_open))
        if extension.null_count < len(extension):
            if common_type(both.columns) is None:
                raise StoreError(
                    f"the items' column {ours!r} holds {items[ours].type}, and the labels' "
                    f"{given.type}. Use values like those that it has, or another name."
                )
            new[ours] = extension
    return pa.table(new)


def _lacks_values(store: SegmentList, items: pa.Table, name: str) -> NDArray[np.bool_]:
    """For each item, whether its segment was neither captured nor labelled with this column."""
    owners = _segment_numbers(store)
    has_it = np.array([name in segment.columns for segment in store.segments])
    has_it[owners[np.asarray(items[name].is_valid())]] = True
    return np.asarray(~has_it[owners])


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
