"""The rows of one file, each with its place in it, and their conversion to an Arrow table."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from tailrace.jobs.errors import InputError

MAX_CHARACTERS = 4_000_000  # of one cell or prompt: about a million tokens
MAX_COLUMNS = 10_000
MAX_DEPTH = 32
MAX_FIELDS = 256  # mappings with more distinct keys than this are lookups, not records

log = logging.getLogger("tailrace")
T = TypeVar("T")

_INTEGER = re.compile(r"0|\+1|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14}|(?=\.[0-9]))(\.[0-9]+)?([eE][-+][0-9]{1,2})?")
_NUMBER_LIKE = re.compile(r"[-+]?(?!0\d)\d[\d.,\s]{0,13}")
_IDENTIFIER = re.compile(r"(.*_)?(id|uuid)")


class Cells(list[str | None]):
    """A column of a CSV file: text that has no type yet."""


class RowError(Exception):
    """What is wrong with a row. `Sheet.each` adds where the row is."""


@dataclass
class Sheet:
    """Columns (lists, or Arrow arrays where the source has types) and where each row came from."""

    name: str
    columns: dict[str, Any]
    places: Sequence[int]
    unit: str = "line"
    path: Path | None = None
    format: str | None = None  # the format that this data is made for, if not the usual one

    @classmethod
    def of_records(cls, name: str, records: list[Any], places: Sequence[int], unit: str) -> "Sheet":
        sheet = cls(name, {}, places, unit)
        records = sheet.each(_record, records)
        names = dict.fromkeys(key for record in records for key in record)
        if len(names) > MAX_COLUMNS:
            raise InputError(f"{name} has {len(names):,} columns; the limit is {MAX_COLUMNS:,}.")
        sheet.columns = {str(key): [record.get(key) for record in records] for key in names}
        return sheet

    def __len__(self) -> int:
        return len(self.places)

    def error(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.name}, {self.unit} {self.places[row]}: {cause}")

    def find(self, *names: str) -> str | None:
        return find_column(self.columns, *names)

    def values(self, name: str | None) -> list[Any]:
        """A column as Python values; all None if there is no such column."""
        column = self.columns.get(name or "", [None] * len(self))
        return column if isinstance(column, list) else list(column.to_pylist())

    def take(self, *names: str) -> list[Any]:
        """Remove the first of these columns that is there, and return its values."""
        values = self.values(found := self.find(*names))
        self.columns.pop(found or "", None)
        return values

    def put(self, name: str, values: Any) -> None:
        """Set a column. One that had the name is kept as `input_<name>`."""
        if found := self.find(name):
            self.put(f"input_{name}", self.columns.pop(found))
        self.columns[name] = values

    def each(self, function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
        """`function` of every row. A RowError becomes an InputError that names the row."""
        results: list[T] = []
        try:
            for values in zip(*columns, strict=True):
                results.append(function(*values))
        except RowError as error:
            raise self.error(len(results), str(error)) from None
        return results


def column_key(name: str) -> str:
    """A column's name without the case, spaces and dashes that people vary."""
    return "_".join(name.casefold().replace("-", " ").split())


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """The spelling in `columns` of the first of `names` that is there."""
    columns = list(columns)
    for name in names:
        if name in columns:
            return name
        for column in columns:
            if column_key(column) == column_key(name):
                return column
    return None


def excerpt(value: Any, length: int = 50) -> str:
    """A value, quoted and cut to fit in a message."""
    text = str(value)
    return repr(text if len(text) <= length else text[:length] + "…")


def is_missing(value: Any) -> bool:
    """None, NaN (as pandas writes a gap) or blank text."""
    return not value.strip() if isinstance(value, str) else value is None or value != value


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value):
        raise RowError(f"{what} is missing.")
    if not isinstance(value, Number):
        raise RowError(f"{what} must be text, not {excerpt(value)}.")
    return str(value)


def as_list(value: Any, what: str) -> list[Any]:
    """A list, which in a CSV cell is written as JSON."""
    try:
        items = json.loads(value, parse_float=str) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        items = None
    items = items.tolist() if hasattr(items, "tolist") else items
    if not isinstance(items, list | tuple):
        raise RowError(f"{what} must be a list (in a CSV cell, as JSON), not {excerpt(value)}.")
    return list(items)


def to_table(sheets: Sequence[Sheet], types: Mapping[str, pa.DataType] | None = None) -> pa.Table:
    """The sheets, one under another. A column's type is settled over all of them."""
    names = dict.fromkeys(name for sheet in sheets for name in sheet.columns)
    try:
        return pa.table({name: _column(sheets, name, (types or {}).get(name)) for name in names})
    except UnicodeEncodeError as error:
        for sheet in sheets:
            sheet.each(_check_unicode, *map(sheet.values, sheet.columns))
        raise InputError(f"{sheets[0].name}: {error}") from None


def _record(record: Any) -> Mapping[str, Any]:
    if isinstance(record, str):
        return {"text": record}
    if not isinstance(record, Mapping):
        raise RowError(f"an item must be text or have named fields, not {excerpt(record)}.")
    return record


def _check_unicode(*values: Any) -> None:
    if half := re.search("[\ud800-\udfff]", json.dumps(values, ensure_ascii=False, default=str)):
        raise RowError(f"{half[0]!a} is half of a character. Remove it or add its other half.")


def _column(sheets: Sequence[Sheet], name: str, dtype: pa.DataType | None) -> Any:
    parts: list[Any] = [sheet.columns.get(name) for sheet in sheets]
    if all(isinstance(part, pa.ChunkedArray) and part.type == parts[0].type for part in parts):
        chunks = [chunk for sheet in sheets for chunk in sheet.columns[name].chunks]
        return pa.chunked_array(chunks, parts[0].type)
    columns = [sheet.values(name) for sheet in sheets]
    if dtype is None and not _IDENTIFIER.fullmatch(column_key(name)):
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
