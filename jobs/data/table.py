"""Sheets as one Arrow table. A column takes a type only if no value is changed by it."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.sheet import MAX_DEPTH, Cells, RowError, Sheet

MAX_FIELDS = 256  # mappings with more distinct keys than this are lookups, not records

_INTEGER = re.compile(r"0|\+1|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14}|(?=\.[0-9]))(\.[0-9]+)?([eE][-+][0-9]{1,2})?")
_IDENTIFIER = re.compile(r"(.*[-_\s])?(id|uuid)", re.IGNORECASE | re.DOTALL)


def to_table(sheets: Sequence[Sheet], types: Mapping[str, pa.DataType]) -> pa.Table:
    """Put the sheets one under another. A column not in `types` gets one that suits them all."""
    names = dict.fromkeys(name for sheet in sheets for name in sheet.columns)
    try:
        return pa.table({name: _column(sheets, name, types.get(name)) for name in names})
    except UnicodeEncodeError as error:
        for sheet in sheets:
            sheet.each(_check_unicode, *map(sheet.values, sheet.columns))
        raise InputError(f"{sheets[0].name}: {error}") from None


def _check_unicode(*values: Any) -> None:
    if half := re.search("[\ud800-\udfff]", json.dumps(values, ensure_ascii=False, default=str)):
        raise RowError(f"{half[0]!a} is half of a character. Remove it or add its other half.")


def _column(sheets: Sequence[Sheet], name: str, dtype: pa.DataType | None) -> Any:
    arrays: list[Any] = [sheet.columns.get(name) for sheet in sheets]
    if all(isinstance(array, pa.ChunkedArray) and array.type == arrays[0].type for array in arrays):
        return pa.chunked_array([chunk for x in arrays for chunk in x.chunks], arrays[0].type)
    parts = [sheet.values(name) for sheet in sheets]
    if dtype is None and not _IDENTIFIER.fullmatch(name.strip()):
        cells = {cell for part in parts if isinstance(part, Cells) for cell in part}
        if numbers := _numbers(cells):
            parts = [list(map(numbers.get, x)) if isinstance(x, Cells) else x for x in parts]
    values = [value for part in parts for value in part]
    if dtype is not None:
        return pa.array(values, dtype)
    if _suits_arrow(values, f"{sheets[0].name}: column {name!r}"):
        with suppress(pa.ArrowException, OverflowError, TypeError):
            array = pa.array(values)
            if "struct<>" not in str(array.type):  # which Parquet cannot hold
                return array
    return pa.array(
        [x if x is None or isinstance(x, str) else json.dumps(x, default=str) for x in values]
    )


def _numbers(cells: set[str | None]) -> dict[str | None, float]:
    """Give each cell's number, or none if that would lose something, as with 007."""
    texts = {cell: cell.strip() for cell in cells if cell and cell.strip()}
    if all(map(_INTEGER.fullmatch, texts.values())):
        return {cell: int(text) for cell, text in texts.items()}
    if not all(map(_DECIMAL.fullmatch, texts.values())):
        return {}
    # 1 and 1.0 are one number however they were meant; 1.1 and 1.10 may be two versions.
    fractions = {text for text in texts.values() if not float(text).is_integer()}
    if len(set(map(float, fractions))) < len(fractions):
        return {}
    return {cell: float(text) for cell, text in texts.items()}


def _suits_arrow(values: list[Any], column: str) -> bool:
    """Arrow would make 1.0 of a True among numbers, and a field of every key of a lookup."""
    kinds = set(map(type, values))
    suits = bool not in kinds or kinds <= {bool, type(None)}
    for _ in range(MAX_DEPTH):
        if {dict, list, tuple}.isdisjoint(map(type, values)):
            return suits
        mappings = [value for value in values if isinstance(value, dict)]
        suits &= len({key for mapping in mappings for key in mapping}) <= MAX_FIELDS
        values = [item for value in values if isinstance(value, list | tuple) for item in value]
        values += [item for mapping in mappings for item in mapping.values()]
    raise InputError(f"{column} nests more than {MAX_DEPTH} deep.")
