"""One file as sheets of rows, whole or in batches. Its suffix says how it is read."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.delimited import DELIMITERS, find_split, is_header, sheets_of_rows
from tailrace.jobs.data.inflation import MAX_FILE_BYTES, require_bounded
from tailrace.jobs.data.marks import Portion, mark_items
from tailrace.jobs.data.parquet import parquet_size, read_parquet
from tailrace.jobs.data.settings import FileSettings
from tailrace.jobs.data.sheet import MAX_DEPTH, Sheet, batched, decode_json, weight
from tailrace.jobs.data.text import (
    COMPRESSIONS,
    Lines,
    LongLineError,
    TextFile,
    compression_of,
    inflated_size,
)
from tailrace.jobs.data.workbook import workbook_rows

_TEXT_KINDS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt")
KINDS = (*_TEXT_KINDS, ".parquet", ".xlsx")


def kind_of(path: Path) -> str | None:
    """Give the suffix that says how a file is read, looking past that of its compression."""
    compressed = compression_of(path)
    suffix = Path(path.stem if compressed else path).suffix.lower()
    return suffix if suffix in (_TEXT_KINDS if compressed else KINDS) else None


def read_file(
    path: Path, settings: FileSettings, headings: set[str], portion: Portion
) -> Iterator[Sheet]:
    """Yield one sheet, or several if the portion is in batches. A header has some `headings`."""
    name, kind = str(path), kind_of(path)
    with _readable(path):
        if kind == ".parquet":
            sheets = read_parquet(name, partial(pa.OSFile, name), portion)
        elif kind == ".xlsx":
            sheets = _read_workbook(path, settings.worksheet, headings, portion)
        else:
            sheets = _read_text(path, settings, headings, portion)
        has_rows = bool(portion.start.rows)
        for sheet in sheets:
            has_rows = True
            yield replace(sheet, path=path)
    if not has_rows:
        raise InputError(f"{name} has no rows.")


def unpacked_size(path: Path, limit: int) -> int:
    """About how many bytes a file holds, without holding them. Counting stops past `limit`."""
    with _readable(path):
        if kind_of(path) == ".parquet":
            return parquet_size(partial(pa.OSFile, str(path)), limit)
        if kind_of(path) == ".xlsx":
            with zipfile.ZipFile(path) as archive:
                return sum(member.file_size for member in archive.infolist())
        return inflated_size(path, limit)


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    if kind_of(path) is None:
        raise InputError(
            f"{path} is not a kind of file that is read. Save it as one of {', '.join(KINDS)}. "
            f"Text may be compressed as {', '.join(COMPRESSIONS)}."
        )
    try:
        yield
    except (OSError, pa.ArrowException, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read as {path.suffix}: {error}") from None


def _require_bounded(path: Path, *, whole: bool) -> None:
    check = partial(require_bounded, str(path), path.stat().st_size, partial(unpacked_size, path))
    if whole:
        check(whole=True)
    else:  # lines are held a batch at a time, so only its being endless is to be feared
        check(whole=False, allowed=MAX_FILE_BYTES)


def _read_workbook(
    path: Path, worksheet: str | None, headings: set[str], portion: Portion
) -> Iterator[Sheet]:
    _require_bounded(path, whole=True)
    name, rows = str(path), workbook_rows(path, worksheet, headings)
    sheets = sheets_of_rows(name, "row", iter(rows), iter(rows), headings, portion.batch_rows)
    return mark_items(name, (replace(x, options_used={"worksheet"}) for x in sheets), portion)


def _read_text(
    path: Path, settings: FileSettings, headings: set[str], portion: Portion
) -> Iterator[Sheet]:
    name, whole = str(path), portion.batch_rows is None
    _require_bounded(path, whole=whole)
    file, used = TextFile(path, settings.encoding, limited=not whole), {"encoding"}
    if delimiters := _delimiters(file, settings, headings):
        split = find_split(name, partial(file.top, ""), delimiters, headings)
        lines, used = Lines(file, "", portion), {"encoding", "delimiter"}
        from_top, rows = split(file.top(""), 1), split(iter(lines), portion.start.rows + 1)
        sheets = sheets_of_rows(name, "line", from_top, rows, headings, portion.batch_rows)
    elif kind_of(path) == ".txt" or _has_json_lines(file):
        lines = Lines(file, "\n", portion)
        sheets = _sheets_of_lines(path, lines, portion.batch_rows)
    else:
        sheets = mark_items(name, _sheets_of_document(path, settings.encoding, portion), portion)
        return (replace(sheet, options_used={*used}) for sheet in sheets)
    return (replace(x, options_used={*used}, end=lines.mark, share=lines.share) for x in sheets)


def _delimiters(file: TextFile, settings: FileSettings, headings: set[str]) -> str:
    """Give those that a text file may have, the usual one first, or none if it is no table."""
    kind = kind_of(file.path)
    if kind == ".txt" and not settings.delimiter:
        first, *below = list(islice(file.top("\n"), 4)) or [""]
        # Prose may have "question, answer" in it, so below a title only tabs make a header.
        splits = [*((first, each) for each in DELIMITERS), *((line, "\t") for line in below)]
        if not any(is_header(x[:1000].replace('"', "").split(by), headings) for x, by in splits):
            return ""
    if kind not in (".csv", ".tsv", ".txt"):
        return ""
    return settings.delimiter or (DELIMITERS if kind == ".csv" else "\t,;|")


def _has_json_lines(file: TextFile) -> bool:
    """Tell whether each line is JSON by itself, as against a part of one document."""
    with suppress(LongLineError):
        filled = filter(str.strip, file.top("\n"))
        if re.fullmatch(r'\s*(\{.*\}|\[.*\]|".*")[,\s]*', next(filled, "")):
            return next(filled, None) is not None
    return False


def _sheets_of_lines(path: Path, lines: Lines, batch_rows: int | None) -> Iterator[Sheet]:
    """Read plain text or JSON, in which a row is a line that is not blank."""
    numbered = enumerate(lines, lines.mark.rows + 1)
    filled = ((number, line) for number, line in numbered if line and not line.isspace())
    for batch in batched(filled, batch_rows, lambda row: len(row[1])):
        if kind_of(path) == ".txt":
            rows = [(n, x[:-2] if x.endswith("\r\n") else x.removesuffix("\n")) for n, x in batch]
        else:
            rows = [(n, record) for n, line in batch for record in _json(path, line, n)]
        yield _sheet_of_rows(path, rows, "line")


def _sheets_of_document(path: Path, encoding: str, portion: Portion) -> Iterator[Sheet]:
    """A JSON document is held whole, also if its items are then given in batches."""
    if portion.batch_rows is not None:
        _require_bounded(path, whole=True)
    unit, rows = _json_document(path, "".join(TextFile(path, encoding, limited=False).top("\n")))
    for batch in batched(rows, portion.batch_rows, lambda row: weight(row[1])):
        yield _sheet_of_rows(path, batch, unit)


def _sheet_of_rows(path: Path, rows: list[tuple[int, Any]], unit: str) -> Sheet:
    return Sheet.of_records(str(path), [x for _, x in rows], [n for n, _ in rows], unit)


def _json_document(path: Path, text: str) -> tuple[str, Iterator[tuple[int, Any]]]:
    """Give the items of a JSON file by their lines, if its indentation shows those, or in order."""
    # Pretty-printed items that follow one another become a list, and a list may end in a comma.
    text = re.sub(r"\n\}(?=\s*\n\{)", "\n},", text)
    text = re.sub(r",(?=\s*\]\s*\Z)", "", text)
    items = _items_within(_json(path, text, 1))
    openings, line, position = defaultdict(list), 0, 0
    for match in re.finditer(r"\n([ \t\[]*)\{", text := "\n" + text):
        line, position = line + text.count("\n", position, match.end()), match.end()
        openings[len(match[1])].append(line)
    for _, lines in sorted(openings.items()):
        if len(lines) == len(items):
            return "line", zip(lines, items, strict=True)
    return "item", enumerate(items)


def _json(path: Path, text: str, first_line: int) -> list[Any]:
    """Decode one value, or several with commas between them."""
    try:
        values: list[Any] = decode_json(f"[{text.rstrip().removesuffix(',')}]")
    except RecursionError:
        raise InputError(f"{path}, line {first_line}: nests more than {MAX_DEPTH} deep.") from None
    except ValueError as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(
            f"{path}, line {line}: this is not JSON ({getattr(error, 'msg', error)}). Look for a "
            "missing quote or bracket, a comma too many or a comment."
        ) from None
    return values


def _items_within(values: list[Any]) -> list[Any]:
    """A file's only value may hold the items: as a list, under a usual key, or by column."""
    whole = values[0] if len(values) == 1 else values
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else values
    for key in ("data", "items", "questions", "examples"):
        if isinstance(whole.get(key), list) and not whole.keys() & {"question", "messages"}:
            return list(whole[key])
    rows = [list(column) if isinstance(column, dict) else [] for column in whole.values()] or [[]]
    if rows[0] and all(map(str.isdecimal, rows[0])) and rows.count(rows[0]) == len(rows):
        return [{name: whole[name][row] for name in whole} for row in rows[0]]  # as pandas has it
    return values
