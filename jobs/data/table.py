"""Sheets as one Arrow table. A column takes a type only if no value is changed by it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.data.sheet import MAX_DEPTH, Cells, RowError, Sheet, log

MAX_FIELDS = 256  # mappings with more distinct keys than this are lookups, not records

_INTEGER = re.compile(r"0|\+1|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14}|(?=\.[0-9]))(\.[0-9]+)?([eE][-+][0-9]{1,2})?")
_NUMBER_LIKE = re.compile(r"[-+]?(?!0\d)\d[\d.,\s]{0,13}")
_IDENTIFIER = re.compile(r"(.*[-_\s])?(id|uuid)", re.IGNORECASE | re.DOTALL)


def to_table(sheets: Sequence[Sheet], types: Mapping[str, pa.DataType] | None = None) -> pa.Table:
    """The sheets, one under another. A column's type is settled over all of them."""
    names = dict.fromkeys(name for sheet in sheets for name in sheet.columns)
    try:
        return pa.table({name: _column(sheets, name, (types or {}).get(name)) for name in names})
    except UnicodeEncodeError as error:
        for sheet in sheets:
            sheet.each(_check_unicode, *map(sheet.values, sheet.columns))
        raise InputError(f"{sheets[0].name}: {error}") from None


def _check_unicode(*values: Any) -> None:
    if half := re.search("[\ud800-\udfff]", json.dumps(values, ensure_ascii=False, default=str)):
        raise RowError(f"{half[0]!a} is half of a character. Remove it or add its other half.")


def _column(sheets: Sequence[Sheet], name: str, dtype: pa.DataType | None) -> Any:
    parts: list[Any] = [sheet.columns.get(name) for sheet in sheets]
    if all(isinstance(part, pa.ChunkedArray) and part.type == parts[0].type for part in parts):
        chunks = [chunk for sheet in sheets for chunk in sheet.columns[name].chunks]
        return pa.chunked_array(chunks, parts[0].type)
    columns = [sheet.values(name) for sheet in sheets]
    if dtype is None and not _IDENTIFIER.fullmatch(name.strip()):
        cells = {cell for part in columns if isinstance(part, Cells) for cell in part}
        if not (numbers := _numbers(cells)):
            _warn_if_numeric(cells, sheets[0].name, name)
        columns = [
            [numbers.get(cell) for cell in part] if numbers and isinstance(part, Cells) else part
            for part in columns
        ]
    values = [value for part in columns for value in part]
    if dtype is not None:
        return pa.array(values, dtype)
    if (array := _inferred(values, sheets, name)) is not None:
        return array
    log.warning("%r: column %r has no single type, so it is kept as text.", sheets[0].name, name)
    return pa.array(
        [v if v is None or isinstance(v, str) else json.dumps(v, default=str) for v in values]
    )


def _numbers(cells: set[str | None]) -> dict[str | None, float]:
    """Each cell's number, or nothing if that would lose something, as with 007 or 1.1 and 1.10."""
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


def _warn_if_numeric(cells: set[str | None], source: str, name: str) -> None:
    """A probe would take a column of numbers with one `n/a` in it for a column of classes."""
    texts = [cell.strip() for cell in cells if cell and cell.strip()]
    if 2 * sum(bool(_NUMBER_LIKE.fullmatch(text)) for text in texts) > len(texts):
        odd = min((text for text in texts if not _DECIMAL.fullmatch(text)), default=None)
        cause = f"{excerpt(odd)} is not a plain number" if odd else "it spells a number two ways"
        log.warning("%r: column %r is kept as text, since %s.", source, name, cause)


def _inferred(values: list[Any], sheets: Sequence[Sheet], name: str) -> Any:
    """The values as an array that Parquet can hold, or None if they have no common type."""
    level, fits = values, True
    for _ in range(MAX_DEPTH):
        kinds = set(map(type, level))
        fits &= not (bool in kinds and level is values and kinds - {bool, type(None)})
        if not kinds & {dict, list, tuple}:
            break
        mappings = [value for value in level if isinstance(value, dict)]
        fits &= len({key for mapping in mappings for key in mapping}) <= MAX_FIELDS
        level = [item for value in level if isinstance(value, list | tuple) for item in value]
        level += [item for mapping in mappings for item in mapping.values()]
    else:
        raise InputError(f"{sheets[0].name}: column {name!r} nests more than {MAX_DEPTH} deep.")
    try:
        array = pa.array(values) if fits else None
    except (pa.ArrowException, OverflowError, TypeError):
        return None
    return None if array is None or "struct<>" in str(array.type) else array
