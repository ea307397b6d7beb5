"""From what a user passes as data to sheets of rows, with no meaning given to any column yet."""

import json
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.builtin import NAMES, read_builtin
from tailrace.jobs.data.delimited import is_table, read_delimited
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.jobs.data.sheet import MAX_DEPTH, Sheet, log

MAX_FILE_BYTES = 2**31
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".txt")
_NOTES = re.compile(r"[._~].*|(readme|licen[cs]e|dataset_infos?)(\..*)?", re.IGNORECASE)
_WORKBOOKS = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")
_SEPARATOR = re.compile(r"\s*,?\s*")


class _Decimal(float):
    """A JSON number that remembers its spelling, since the choice 1.50 is not the choice 1.5."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def find_data(name: str | os.PathLike[str]) -> Path | None:
    """The file or folder, or None for a built-in name. A path that exists comes first."""
    if name != "" and (path := Path(os.path.expanduser(name))).exists():  # noqa: PTH111
        return path
    if name not in NAMES:
        raise InputError(
            f"there is no file or folder {str(name)!r}. The built-in names are {', '.join(NAMES)}."
        )
    return None


def read_sheets(data: Data, settings: DataSettings) -> list[Sheet]:
    """One sheet a file, in name order."""
    if not isinstance(data, str | os.PathLike):
        sheets = [_in_memory(data)]
    elif path := find_data(data):
        sheets = [read_file(file, settings) for file in _files(path)]
    else:
        sheets = [read_builtin(str(data), read_file)]
    spellings: list[str] = []
    for sheet in sheets:
        if not len(sheet):
            raise InputError(f"{sheet.name} has no rows.")
        # A column is one column through a folder, spelled as the first file has it.
        for name in spellings:
            if (found := sheet.find(name)) and found not in spellings:
                sheet.columns[name] = sheet.columns.pop(found)
        spellings += [name for name in sheet.columns if name not in spellings]
    return sheets


def read_file(path: Path, settings: DataSettings) -> Sheet:
    name, suffix = str(path), path.suffix.lower()
    if suffix in _WORKBOOKS:
        raise InputError(f"{name} is a spreadsheet's own file. Save the sheet as CSV UTF-8.")
    if suffix not in SUFFIXES:
        raise InputError(f"{name} is not a kind of file that is read: use {', '.join(SUFFIXES)}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{name} is over {MAX_FILE_BYTES >> 30} GiB. Split it into a folder.")
    if suffix == ".parquet":
        try:
            sheet = _of_table(name, pq.ParquetFile(path).read())
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{name} cannot be read as Parquet: {error}") from None
    elif suffix in (".csv", ".tsv"):
        usual = "," if suffix == ".csv" else "\t"
        sheet = read_delimited(name, _decode(path, settings.encoding), usual, settings)
    elif suffix == ".txt":
        sheet = _of_text(name, _decode(path, settings.encoding), settings)
    else:
        sheet = _of_json(name, _decode(path, settings.encoding))
    sheet.path = path
    return sheet


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "activations.zarr").is_dir():
        raise InputError(f"{path} is a store, not data. Check the order of the arguments.")
    if (path / "facts").is_dir() and (path / "patterns").is_dir():  # ParaRel
        path /= "facts"
    entries = sorted(path.iterdir(), key=lambda entry: entry.name)
    entries = [entry for entry in entries if not _NOTES.fullmatch(entry.name)]
    files = [entry for entry in entries if entry.suffix.lower() in SUFFIXES and not entry.is_dir()]
    others = [entry.name for entry in entries if entry not in files]
    if not files:
        inside = f" Name one of its parts: {', '.join(others[:8])}." if others else ""
        raise InputError(f"the folder {path} has no {', '.join(SUFFIXES)} file.{inside}")
    if others:
        log.warning("%r: left out %s.", str(path), ", ".join(map(repr, others[:8])))
    return files


def _decode(path: Path, encoding: str) -> str:
    try:
        text = path.read_bytes().decode(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        line = before.count(b"\n") + 1
    else:
        if "\0" not in text:
            # A file converted to CRLF has it inside its cells too. In any other, CR is content.
            converted = text.count("\n") == text.count("\r\n")
            return re.sub("\r\n?", "\n", text) if converted else text
        line = text.count("\n", 0, text.index("\0")) + 1
    if zipfile.is_zipfile(path):
        raise InputError(f"{path} is a spreadsheet or an archive, not text. Save it as CSV UTF-8.")
    raise InputError(
        f"{path}, line {line}: this is not {encoding.upper()} text. "
        "Name its encoding with --encoding, such as cp1252 or utf-16."
    )


def _of_text(name: str, text: str, settings: DataSettings) -> Sheet:
    if settings.delimiter or is_table(text, settings):
        return read_delimited(name, text, "\t", settings)
    lines = text.replace("\r\n", "\n").split("\n")
    places = [number for number, line in enumerate(lines, 1) if line and not line.isspace()]
    return Sheet(name, {"text": [lines[place - 1] for place in places]}, places)


def _of_json(name: str, text: str) -> Sheet:
    """An array of items, or items one after another as in JSON Lines."""
    text = text.rstrip()
    position = len(text) - len(text.lstrip())
    if text.startswith("[", position):
        if not text.endswith("]"):
            last = text.count("\n") + 1
            raise InputError(f"{name}, line {last}: the list of items does not end with ']'.")
        text = text[:-1].replace("[", " ", 1)
    decode = json.JSONDecoder(parse_float=_Decimal).raw_decode
    records, lines, line, counted = [], [], 1, 0
    position = len(text) - len(text.lstrip())
    while position < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            record, end = decode(text, position)
        except RecursionError:
            raise InputError(f"{name}, line {line}: nests more than {MAX_DEPTH} deep.") from None
        except ValueError as error:
            raise InputError(f"{name}, line {line}: this item is not JSON ({error}).") from None
        records.append(record)
        lines.append(line)
        position = gap.end() if (gap := _SEPARATOR.match(text, end)) else end
    if len(records) == 1 and isinstance(records[0], dict):
        for key in ("data", "items", "questions", "examples"):
            if isinstance(inner := records[0].get(key), list):
                return Sheet.of_records(name, inner, range(len(inner)), "item")
        if rows := _pandas_rows(records[0]):
            return Sheet.of_records(name, rows, range(len(rows)), "item")
    return Sheet.of_records(name, records, lines, "line")


def _pandas_rows(record: dict[str, Any]) -> list[dict[str, Any]]:
    """By default pandas writes {column: {row number: value}}."""
    columns = list(record.values())
    alike = all(isinstance(each, dict) and each.keys() == columns[0].keys() for each in columns)
    if not (columns and alike and all(map(str.isdecimal, columns[0]))):
        return []
    return [{name: record[name][row] for name in record} for row in columns[0]]


def _of_table(name: str, table: pa.Table) -> Sheet:
    if len(set(table.column_names)) < table.num_columns:
        raise InputError(f"{name} has two columns of one name. Rename one.")
    columns = dict(zip(table.column_names, table.columns, strict=True))
    return Sheet(name, columns, range(table.num_rows), "item")


def _in_memory(data: Any) -> Sheet:
    tabular = hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")
    if isinstance(data, Mapping | bytes) or not (tabular or isinstance(data, Iterable)):
        raise InputError(
            f"data is a {type(data).__name__}; pass a path, a built-in name, a list of strings or "
            "dicts, or an Arrow table."
        )
    if tabular:
        try:
            return _of_table("the data", pa.table(data))
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise InputError(f"the data is not a table of plain columns: {error}") from None
    records = list(data)
    return Sheet.of_records("the data", records, range(len(records)), "item")
