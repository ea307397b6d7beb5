"""What readouts need from a store's items: choices, columns, and which items belong together."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.jobs.errors import InputError
from tailrace.jobs.stats import Array

FACT = "fact"  # items with one value in this column are paraphrases of each other


def column(items: pa.Table, name: str, option: str) -> pa.Array:
    """A column of plain values, with null for NaN and for empty text."""
    if name not in items.column_names:
        raise InputError(
            f"the items have no column {name!r} for {option}; "
            f"they have {', '.join(items.column_names)}."
        )
    values = items[name].combine_chunks()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_nested(values.type):
        raise InputError(f"{name!r} holds {values.type}; {option} needs one value an item.")
    if pa.types.is_temporal(values.type) or pa.types.is_decimal(values.type):
        values = values.cast(pa.string())  # classes are saved as JSON
    if _is_text(values):
        return pc.if_else(pc.equal(pc.utf8_trim_whitespace(values), ""), None, values)
    if pa.types.is_floating(values.type):
        return pc.if_else(pc.is_nan(values), None, values)
    return values


def as_numbers(values: pa.Array) -> Array | None:
    """Floats, with NaN for null, if every value is a number or is text that spells one."""
    if _is_text(values):
        values = pc.utf8_trim_whitespace(values)
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return np.asarray(values.cast(pa.float64(), safe=False))
    return None


def answers(items: pa.Table) -> Array:
    """Each item's right choice, or -1."""
    return _integers(items["answer"], null=-1)


def n_choices(items: pa.Table) -> Array:
    return _integers(pc.list_value_length(items["choices"]), null=0)


def codes(values: pa.Array) -> Array:
    """Numbers that are equal where the values are. Each null stands alone."""
    numbers = _integers(pc.dictionary_encode(values).indices, null=-1)
    return np.where(numbers < 0, len(numbers) + np.arange(len(numbers)), numbers)


def facts(items: pa.Table) -> Array | None:
    """Paraphrases are not independent evidence, so intervals resample them together."""
    return codes(column(items, FACT, "paraphrases")) if FACT in items.column_names else None


def subset(values: Array | None, which: Array) -> Array | None:
    return None if values is None else values[which]


def padded(lists: pa.ChunkedArray, fill: Any) -> Array:
    """A column of lists as [rows, longest]."""
    lengths = _integers(pc.list_value_length(lists), null=0)
    flat = np.asarray(pc.list_flatten(lists))
    table = np.full((len(lengths), lengths.max(initial=0)), fill, dtype=flat.dtype)
    table[np.arange(table.shape[1]) < lengths[:, None]] = flat
    return table


def _integers(values: pa.Array | pa.ChunkedArray, *, null: int) -> Array:
    return np.asarray(values.cast(pa.int64()).fill_null(null))


def _is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string())
