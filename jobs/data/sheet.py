"""Rows of data as columns of plain values, each row with its place in its file."""

import ast
import gc
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import pyarrow as pa

from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.store.names import column_key, find_column

MAX_CHARACTERS = 4_000_000  # of one cell or prompt: about a million tokens
MAX_COLUMNS = 10_000
MAX_DEPTH = 32
BATCH_BYTES = 1 << 20  # a batch of long rows ends once it has about this much

log = logging.getLogger("tailrace")
T = TypeVar("T")

# A string as Python prints it, and the space with which NumPy follows it in place of a comma.
_PRINTED = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)(\s+(?=['"]))?""")


class Cells(list[str | None]):
    """A column of a CSV file or a workbook: text that has no type yet."""


class BareNA(str):
    """An NA without quotes in a file that quotes all its text, which is how R marks a gap."""


class NotAsShown(str):
    """What a workbook stores for a date, an error or a formatted number. It shows other text."""


class SpelledFloat(float):
    """A JSON number that remembers its spelling, since the choice 1.50 is not the choice 1.5."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


# Arrow's JSON reader will not do: it respells numbers, and pads and reorders an object's keys.
decode_json = json.JSONDecoder(parse_float=SpelledFloat).decode


class RowError(Exception):
    """What is wrong with a row. `Sheet.each` adds where the row is."""


class Mark(NamedTuple):
    """How much of a file has been read."""

    rows: int = 0  # the lines of a text, or else items
    n_bytes: int = 0  # of those lines, as UTF-8
    crc: int = 0  # the CRC-32 of those bytes, or of the items' values


@dataclass
class Sheet:
    """A file's rows, or a batch of them. A column is a list, or an Arrow array if it has a type."""

    name: str
    columns: dict[str, Any]
    places: Sequence[int]
    unit: str = "line"  # what `places` counts: lines or a workbook's rows from 1, or items from 0
    path: Path | None = None
    format: str | None = None  # the format that this data is made for, if not the usual one
    null_filled: bool = False  # as in Arrow, a record has a null for each field of the others
    # For each row whose last choice may be an empty cell, the mark that stands there, such as NA.
    gap_marks: dict[int, str] = field(default_factory=dict)
    options_used: set[str] = field(default_factory=set)
    end: Mark = field(default_factory=Mark)  # where its last row ends, if that was asked for
    share: float = 1.0  # about how much of its file has been read by then

    @classmethod
    def of_records(cls, name: str, records: list[Any], places: Sequence[int], unit: str) -> "Sheet":
        """Make a sheet of dicts, or of strings, which go into the column `text`."""
        sheet = cls(name, {}, places, unit)
        records = sheet.each(_record, records)
        keys = dict.fromkeys(key for record in records for key in record)
        check_width(name, len(keys))
        spellings: dict[str, str] = {}
        for key in keys:
            values = [record.get(key) for record in records]
            # A field is one column, though some items spell it another way.
            known = sheet.columns.get(spellings.setdefault(column_key(str(key)), str(key)))
            if known and all(a is None or b is None for a, b in zip(known, values, strict=True)):
                known[:] = [b if a is None else a for a, b in zip(known, values, strict=True)]
            else:
                sheet.columns[str(key)] = values
        return sheet

    @classmethod
    def of_table(cls, name: str, table: pa.Table, first_item: int = 0) -> "Sheet":
        check_width(name, table.num_columns)
        if len(set(table.column_names)) < table.num_columns:
            raise InputError(f"{name} has two columns of one name. Rename one.")
        columns = dict(zip(table.column_names, table.columns, strict=True))
        places = range(first_item, first_item + table.num_rows)
        return cls(name, columns, places, "item", null_filled=True)

    def __len__(self) -> int:
        return len(self.places)

    def without_first(self, count: int) -> "Sheet":
        """The same sheet from row `count` on."""
        columns = {
            name: Cells(values[count:]) if isinstance(values, Cells) else values[count:]
            for name, values in self.columns.items()
        }
        return replace(self, columns=columns, places=self.places[count:])

    def error(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.name}, {self.unit} {self.places[row]}: {cause}")

    def find(self, *names: str) -> str | None:
        """Give the sheet's spelling of the first of these columns that it has."""
        return find_column(self.columns, *names)

    def has(self, *names: str) -> bool:
        return all(map(self.find, names))

    def require(self, *names: str, why: str = "") -> str:
        """Find a column that must be there."""
        if found := self.find(*names):
            return found
        wanted = " or ".join(map(repr, names))
        raise InputError(f"{self.name} has no column {wanted}{why}. {self.listing()}")

    def listing(self) -> str:
        return f"Its columns are {', '.join(excerpt(x, 30) for x in list(self.columns)[:12])}."

    def values(self, name: str | None) -> list[Any]:
        """Give a column as Python values, all of them None if there is no such column."""
        if name is None or name not in self.columns:
            return [None] * len(self)
        column = self.columns[name]
        return column if isinstance(column, list) else list(column.to_pylist())

    def first(self, name: str) -> Any:
        """Give the first row's value in a column, or None if there is no such column."""
        value = self.columns[found][0] if (found := self.find(name)) else None
        return value.as_py() if isinstance(value, pa.Scalar) else value

    def texts(self, name: str) -> list[str]:
        """Give a column that must be there and have no gaps, as the text that was typed."""
        return self.each(as_text, self.values(self.require(name)), [repr(name)] * len(self))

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
        """Call `function` on every row. A RowError becomes an InputError that names the row."""
        results: list[T] = []
        try:
            results.extend(map(function, *columns))  # it keeps what came before an error
        except RowError as error:
            raise self.error(len(results), str(error)) from None
        return results


def _record(record: Any) -> Mapping[str, Any]:
    if isinstance(record, str):
        return {"text": record}
    if isinstance(record, list | tuple) and holds_messages(record):
        return {"messages": record}
    if not isinstance(record, dict | Mapping):  # dict first, since it is much quicker to check
        raise RowError(f"an item must be text or have named fields, not {excerpt(record)}.")
    return record


def holds_messages(value: Any) -> bool:
    """Tell whether a value is a conversation, in OpenAI's layout or in ShareGPT's."""
    first = listed[0] if isinstance(listed := parsed(value), list | tuple) and listed else None
    return isinstance(first, Mapping) and ("role" in first or {"from", "value"} <= first.keys())


def is_missing(value: Any) -> bool:
    """Tell whether a value is None, NaN (as pandas marks a gap), R's NA or blank text."""
    if isinstance(value, str):
        return not value.strip() or type(value) is BareNA
    return value is None or value != value


def as_text(value: Any, what: str) -> str:
    """Give a text or a number as it was typed. `what` names the value in an error."""
    if type(value) is str:
        return value
    if isinstance(value, NotAsShown):
        raise RowError(
            f"{what} is a date, an error or a formatted number, stored as {excerpt(value)}. Type "
            "it into a cell that is formatted as text, or save the sheet as CSV UTF-8."
        )
    if is_missing(value):
        raise RowError(f"{what} is missing.")
    if not isinstance(value, str | Number):
        raise RowError(f"{what} must be text, not {excerpt(value)}.")
    return str(value)


def as_list(value: Any, what: str) -> list[Any]:
    if not isinstance(items := parsed(value), list | tuple):
        raise RowError(f'{what} must be a list, such as ["a", "b"], not {excerpt(value)}.')
    return list(items)


def parsed(value: Any) -> Any:
    """Give the list or dict that a cell holds as JSON or as Python prints it, or else the cell."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return decode_json(value)
        source = _PRINTED.sub(lambda match: f"{match[1]}," if match[2] else match[1], value.strip())
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(source)
    return value


def batched(values: Iterable[T], size: int | None, weigh: Callable[[T], int]) -> Iterator[list[T]]:
    """Yield one list of all the values, or lists of at most `size` that `weigh` about a batch.

    No value is taken before the list that it goes into is asked for.
    """
    batch: list[T] = list(values) if size is None else []
    n_bytes = 0
    for value in () if size is None else values:
        batch.append(value)
        n_bytes += weigh(value)
        if len(batch) == size or n_bytes >= BATCH_BYTES:
            yield batch
            batch, n_bytes = [], 0
    if batch:
        yield batch


def weight(value: Any, depth: int = 0) -> int:
    """About how many bytes a row or a cell holds."""
    if isinstance(value, str | bytes):
        return len(value)
    parts = list(value.values()) if isinstance(value, dict) else value
    if not isinstance(parts, list | tuple) or depth > MAX_DEPTH:
        return 8
    if parts and parts is value and type(parts[0]) is int:  # token ids, which are many
        return 4 * len(parts)
    return sum(weight(part, depth + 1) for part in parts)


def check_width(source: str, n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise InputError(f"{source} has {n_columns:,} columns; the limit is {MAX_COLUMNS:,}.")


@contextmanager
def notices_once() -> Iterator[None]:
    """Give each notice only once, in a job that reads the same data several times."""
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
