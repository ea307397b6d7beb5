"""What readouts need from a store's items: their choices, answers and other columns."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.stats import FEWEST_ITEMS, Array
from tailrace.jobs.core.store import Store
from tailrace.store.names import find_column

FACT = "fact"  # items with one value in this column are paraphrases of each other
GAPS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL")  # how R and spreadsheets write "no value"
NUMBER = r"^\s*[-+]?(\d+|\d*[.,]\d+)([eE][-+]?\d+)?\s*$"


def column_names(items: pa.Table | Store) -> list[str]:
    """Those of a table of items, or of a store's."""
    return list(items.columns if isinstance(items, Store) else items.column_names)


def column_name(items: pa.Table | Store, name: str, option: str) -> str:
    """`name` as the items spell it."""
    if not isinstance(name, str):
        raise InputError(f"{option} is a column's name. Add new values with store.add_labels.")
    names = column_names(items)
    if found := find_column(names, name):
        return found
    known = ", ".join(names)
    raise InputError(f"the items have no column {name!r} for {option}; they have {known}.")


def label_columns(store: Store, *names: str | None) -> pa.Table:
    """The items' choices, their answers, and those of `names` that they have.

    A corpus's text may not fit in memory, so readouts do not read `store.items` whole.
    """
    known = store.columns
    found = (find_column(known, name) for name in ("choices", "answer", *names) if name)
    return store.read_items(columns=list(dict.fromkeys(filter(None, found))))


def column(items: pa.Table, name: str, option: str) -> pa.Array:
    """A column of plain values, with null for NaN, empty text, and an NA among numbers."""
    values = items[column_name(items, name, option)].combine_chunks()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_nested(values.type):
        raise InputError(f"{name!r} holds {values.type}; {option} needs one value per item.")
    if pa.types.is_temporal(values.type) or pa.types.is_decimal(values.type):
        values = values.cast(pa.string())  # classes are saved as JSON
    if is_text(values):
        trimmed = pc.utf8_trim_whitespace(values)
        values = pc.if_else(pc.equal(trimmed, ""), None, values)
        rest = pc.if_else(pc.is_in(trimmed, pa.array(GAPS, values.type)), None, values)
        return rest if rest.null_count > values.null_count and _are_numbers(rest) else values
    if pa.types.is_floating(values.type):
        return pc.if_else(pc.is_nan(values), None, values)
    return values


def as_numbers(values: pa.Array) -> Array | None:
    """Floats, with NaN for null, if every value is a number or is text that spells one."""
    if is_text(values):
        values = pc.utf8_trim_whitespace(values)
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return np.asarray(values.cast(pa.float64(), safe=False))
    return None


def _are_numbers(texts: pa.Array) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, NUMBER)).as_py())


def answers(items: pa.Table) -> Array:
    """Each item's right choice, or -1."""
    return _integers(items["answer"], null=-1)


def n_choices(items: pa.Table) -> Array:
    """How many choices each item has."""
    return _integers(pc.list_value_length(items["choices"]), null=0)


def codes(values: pa.Array) -> Array:
    """Numbers that are equal where the values are. Each null stands alone."""
    numbers = _integers(pc.dictionary_encode(values).indices, null=-1)
    return np.where(numbers < 0, len(numbers) + np.arange(len(numbers)), numbers)


def interval_notes(groups: Array) -> list[str]:
    """A note if the intervals of items in these `groups` rest on too few draws to be relied on."""
    draws = len(np.unique(groups))
    what = "items" if draws == len(groups) else "groups of related items"
    few = f"The intervals rest on only {draws} {what}, so they are too narrow to rely on."
    return [few] if 0 < draws < FEWEST_ITEMS else []


def padded(lists: pa.ChunkedArray, fill: Any) -> Array:
    """A column of lists as [rows, longest]."""
    lengths = _integers(pc.list_value_length(lists), null=0)
    flat = np.asarray(pc.list_flatten(lists))
    table = np.full((len(lengths), lengths.max(initial=0)), fill, dtype=flat.dtype)
    table[np.arange(table.shape[1]) < lengths[:, None]] = flat
    return table


def _integers(values: pa.Array | pa.ChunkedArray, *, null: int) -> Array:
    return np.asarray(values.cast(pa.int64()).fill_null(null))


def is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string())
