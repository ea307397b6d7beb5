"""The rows of one file, each with its place in it."""

import ast
import gc
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import Any, TypeVar

from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.store.names import column_key, find_column

MAX_CHARACTERS = 4_000_000  # of one cell or prompt: about a million tokens
MAX_COLUMNS = 10_000
MAX_DEPTH = 32

log = logging.getLogger("tailrace")
T = TypeVar("T")

# A string as Python prints it, and the space with which NumPy follows it in place of a comma.
_PRINTED = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)(\s+(?=['"]))?""")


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
    from_r: bool = False  # R wrote it, so that NA is an empty cell

    @classmethod
    def of_records(cls, name: str, records: list[Any], places: Sequence[int], unit: str) -> "Sheet":
        sheet = cls(name, {}, places, unit)
        records = sheet.each(_record, records)
        names = dict.fromkeys(key for record in records for key in record)
        if len(names) > MAX_COLUMNS:
            raise InputError(f"{name} has {len(names):,} columns; the limit is {MAX_COLUMNS:,}.")
        spellings: dict[str, str] = {}
        for name in names:
            values = [record.get(name) for record in records]
            first = spellings.setdefault(column_key(str(name)), str(name))
            # A field is one column, though some items spell it another way.
            known = sheet.columns.get(first)
            if known and all(a is None or b is None for a, b in zip(known, values, strict=True)):
                known[:] = [b if a is None else a for a, b in zip(known, values, strict=True)]
            else:
                sheet.columns[str(name)] = values
        return sheet

    def __len__(self) -> int:
        return len(self.places)

    def error(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.name}, {self.unit} {self.places[row]}: {cause}")

    def find(self, *names: str) -> str | None:
        return find_column(self.columns, *names)

    def values(self, name: str | None) -> list[Any]:
        """A column as Python values; all None if there is no such column."""
        if name is None or name not in self.columns:
            return [None] * len(self)
        column = self.columns[name]
        return column if isinstance(column, list) else list(column.to_pylist())

    def take(self, *names: str) -> list[Any]:
        """Remove the first of these columns that is there, and return its values."""
        values = self.values(found := self.find(*names))
        if found:
            del self.columns[found]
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
            results.extend(map(function, *columns))  # it keeps what came before an error
        except RowError as error:
            raise self.error(len(results), str(error)) from None
        return results


@contextmanager
def notices_once() -> Iterator[None]:
    """For a job that reads the same data several times."""
    seen: Counter[str] = Counter()

    def is_new(record: logging.LogRecord) -> bool:
        seen[record.getMessage()] += 1
        return seen[record.getMessage()] == 1

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Rows are many small lists with no cycles. Searching them for some nearly doubles the time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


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
    """A list, which in a CSV cell is written as JSON, or as pandas prints one."""
    items = _parsed(value) if isinstance(value, str) else value
    items = items.tolist() if hasattr(items, "tolist") else items
    if not isinstance(items, list | tuple):
        raise RowError(f'{what} must be a list, such as ["a", "b"], not {excerpt(value)}.')
    return list(items)


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=str)
    if text.lstrip().startswith("["):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(_PRINTED.sub(lambda m: m[1] + "," * bool(m[2]), text.strip()))
    return None


def _record(record: Any) -> Mapping[str, Any]:
    if isinstance(record, str):
        return {"text": record}
    if not isinstance(record, dict | Mapping):
        raise RowError(f"an item must be text or have named fields, not {excerpt(record)}.")
    return record
