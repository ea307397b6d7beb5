"""From what a user passes as data to sheets of rows, with no meaning given to any column yet."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.builtin import NAMES, download
from tailrace.jobs.data.delimited import HEADINGS
from tailrace.jobs.data.facts import fact_questions
from tailrace.jobs.data.readers import COMPRESSIONS, KINDS, kind_of, read_file
from tailrace.jobs.data.settings import Data, FileSettings
from tailrace.jobs.data.sheet import MAX_DEPTH, Sheet, log
from tailrace.store.names import column_key

_NOTES = re.compile(r"[._~].*|(readme|licen[cs]e|dataset_infos?)(\..*)?", re.IGNORECASE)
_IN_PYTHON = "the data"
_SCALARS = {str, int, float, bool, type(None)}


def find_data(name: str | os.PathLike[str]) -> Path | None:
    """Give the file or folder, or None for a built-in name. A path that exists comes first."""
    if os.path.exists(path := os.path.expanduser(name)):  # noqa: PTH110, PTH111 (these never raise)
        return Path(path)
    if name not in NAMES:
        raise InputError(
            f"there is no file or folder {str(name)!r}. The built-in names are {', '.join(NAMES)}."
        )
    return None


def read_sheets(
    data: Data, settings: FileSettings, names: Iterable[str] = (), batch_rows: int | None = None
) -> Iterator[Sheet]:
    """Yield a sheet for each file, in name order, or for each batch of a file's rows.

    Nothing is read before it is asked for. `names` are columns by which a header is known.
    """
    headings = HEADINGS | set(map(column_key, names))
    if not isinstance(data, str | os.PathLike):
        yield _sheet_of_object(data)
    elif found := find_data(data):
        # A column is one column through a folder, spelled as the first file has it.
        spellings: dict[str, str] = {}
        for file in _files(found):
            for sheet in read_file(file, settings, headings, batch_rows):
                for name in list(sheet.columns):
                    if (first := spellings.setdefault(column_key(name), name)) not in sheet.columns:
                        sheet.columns[first] = sheet.columns.pop(name)
                yield sheet
    elif data == "facts":
        yield fact_questions(*read_sheets(Path(__file__).with_name("facts.tsv"), FileSettings()))
    else:
        for sheet in read_file(download(str(data)), settings, headings, batch_rows):
            yield replace(sheet, name=str(data))


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "activations.zarr").is_dir():
        raise InputError(f"{path} is a store, not data. Check the order of the arguments.")
    if (path / "facts").is_dir() and (path / "patterns").is_dir():  # ParaRel
        path /= "facts"
    entries = {entry.name: entry for entry in path.iterdir() if not _NOTES.fullmatch(entry.name)}
    names = sorted(name for name, entry in entries.items() if kind_of(entry) and not entry.is_dir())
    # A workbook or a compressed file beside a text file of its name is that file's source.
    exported = {name for x in names if kind_of(Path(x)) != ".xlsx" for name in _sources(x)}
    names = [name for name in names if name not in exported]
    others = ", ".join(map(repr, sorted(entries.keys() - set(names))[:8]))
    if not names:
        inside = f" Name one of its parts: {others}." if others else ""
        raise InputError(f"the folder {path} has no {', '.join(KINDS)} file.{inside}")
    if others:
        log.warning("%r: left out %s.", str(path), others)
    return [entries[name] for name in names]


def _sources(name: str) -> list[str]:
    return [f"{Path(name).stem}.xlsx", *(name + suffix for suffix in COMPRESSIONS)]


def _sheet_of_object(data: Any) -> Sheet:
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
        sheet = _sheet_of_frame(data)
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        records = list(_unformatted(data))
        if records and (all(map(_names_data, records)) or _is_data_file(records[0])):
            raise InputError(
                f"the data is a list of paths, such as {str(records[0])!r}. Pass one file, or a "
                'folder that holds them. If they are prompts, give each as {"text": ...}.'
            )
        sheet = Sheet.of_records(_IN_PYTHON, records, range(len(records)), "item")
        sheet.null_filled = hasattr(data, "features")  # a data set keeps its rows in Arrow
    else:
        raise InputError(
            f"data is a {type(data).__name__}; pass a path, a built-in name, a list of strings or "
            "dicts, or an Arrow table."
        )
    if not len(sheet):
        raise InputError(f"{_IN_PYTHON} has no rows.")
    sheet.columns = {k: _plain(x) if isinstance(x, list) else x for k, x in sheet.columns.items()}
    return sheet


def _unformatted(data: Any) -> Any:
    """A `datasets` format would round numbers to float32, or give each row as a table."""
    format = getattr(data, "format", None)
    if isinstance(format, dict) and format.get("type") not in (None, "custom"):
        return data.with_format(None, format["columns"], format["output_all_columns"])
    return data


def _is_data_file(item: Any) -> bool:
    is_path = isinstance(item, str | os.PathLike) and kind_of(Path(item)) is not None
    return is_path and os.path.isfile(item)  # noqa: PTH113 (it never raises)


def _names_data(item: Any) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if os.path.exists(os.path.expanduser(item)) and re.search(r"\w[./]", item):  # noqa: PTH110, PTH111
        return True  # a bare word may name a folder by chance
    return len(item.split()) == 1 and (kind_of(Path(item)) is not None or item in NAMES[1:])


def _sheet_of_frame(frame: Any) -> Sheet:
    objects = {}
    if hasattr(frame, "notna"):  # Arrow would give all the dicts in a pandas column one type
        columns = ((name, column) for name, column in frame.items() if column.dtype == object)
        objects = {name: x.where(x.notna(), None).tolist() for name, x in columns}
        frame = frame.copy(deep=False)
        frame[list(objects)] = None
    try:
        sheet = Sheet.of_table(_IN_PYTHON, pa.table(frame))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(f"the data is not a table of plain columns: {error}") from None
    sheet.columns |= {str(name): values for name, values in objects.items()}
    if objects:  # lists that came through Arrow, as from read_parquet, are arrays
        sheet.null_filled = any(np.ndarray in map(type, values) for values in objects.values())
    return sheet


def _plain(value: Any, depth: int = 0) -> Any:
    """Turn tensors and arrays into Python's numbers and lists, however deep they lie."""
    if depth > MAX_DEPTH:
        raise InputError(f"{_IN_PYTHON} nests more than {MAX_DEPTH} deep.")
    if isinstance(value, list | tuple) and not _SCALARS.issuperset(map(type, value)):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if hasattr(value, "tolist") and not isinstance(value, np.datetime64 | np.timedelta64):
        return _plain(value.tolist(), depth + 1)
    return value
