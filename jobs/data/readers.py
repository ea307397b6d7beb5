"""One file as sheets of rows, whole or in batches. Its suffix says how it is read."""

import codecs
import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.delimited import DELIMITERS, delimited_rows, is_header, sheets_of_rows
from tailrace.jobs.data.settings import FileSettings
from tailrace.jobs.data.sheet import MAX_DEPTH, Sheet, batched, check_width, decode_json
from tailrace.jobs.data.workbook import workbook_rows

MAX_FILE_BYTES = 2**31
_TEXT_KINDS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt")
KINDS = (*_TEXT_KINDS, ".parquet", ".xlsx")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}

# Text has no NUL. With one in place of each bad byte, the line that holds it can be named.
codecs.register_error("tailrace.nul", lambda error: ("\0", error.end))


def kind_of(path: Path) -> str | None:
    """Give the suffix that says how a file is read, looking past that of its compression."""
    compressed = path.suffix.lower() in COMPRESSIONS
    suffix = Path(path.stem if compressed else path).suffix.lower()
    return suffix if suffix in (_TEXT_KINDS if compressed else KINDS) else None


def read_file(
    path: Path, settings: FileSettings, headings: set[str], batch_rows: int | None = None
) -> Iterator[Sheet]:
    """Yield one sheet, or with `batch_rows` several. A header is known by its `headings`."""
    name, kind = str(path), kind_of(path)
    if kind is None:
        raise InputError(
            f"{name} is not a kind of file that is read. Save it as one of {', '.join(KINDS)}. "
            f"Text may be compressed as {', '.join(COMPRESSIONS)}."
        )
    try:
        if _unpacked_size(path) > MAX_FILE_BYTES:
            raise InputError(f"{name} holds over {MAX_FILE_BYTES >> 30} GiB. Split it up.")
        if kind == ".parquet":
            sheets, used = _read_parquet(path, batch_rows), set()
        elif kind == ".xlsx":
            rows = workbook_rows(path, settings.worksheet, headings)
            sheets, used = sheets_of_rows(name, "row", rows, headings, batch_rows), {"worksheet"}
        elif delimiters := _delimiters(path, settings, headings):
            lines = partial(_lines, path, settings.encoding, newline="")
            rows = delimited_rows(name, lines, delimiters, headings)
            sheets = sheets_of_rows(name, "line", rows, headings, batch_rows)
            used = {"encoding", "delimiter"}
        else:
            sheets, used = _read_records(path, settings.encoding, batch_rows), {"encoding"}
        if not (first := next(sheets, None)):
            raise InputError(f"{name} has no rows.")
        yield from (replace(x, path=path, options_used={*used}) for x in chain([first], sheets))
    except (OSError, pa.ArrowException, zipfile.BadZipFile) as error:
        raise InputError(f"{name} cannot be read as {path.suffix}: {error}") from None


def _open(path: Path) -> Any:
    return pa.input_stream(path, compression=COMPRESSIONS.get(path.suffix.lower()))


def _unpacked_size(path: Path) -> int:
    """Count a file's bytes without holding them, and stop once they pass the limit."""
    if kind_of(path) == ".xlsx":
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    if path.suffix.lower() not in COMPRESSIONS:
        return path.stat().st_size
    with _open(path) as stream:
        size, block = 0, bytearray(1 << 20)
        while size <= MAX_FILE_BYTES and (n_bytes := stream.readinto(block)):
            size += n_bytes
    return size


def _lines(path: Path, encoding: str, newline: str) -> Iterator[str]:
    """Yield the lines with their ends. `newline` means what it means to `open`."""
    number = 1
    try:
        # A file that was converted to CRLF has it inside its cells too. In others, CR is content.
        with io.TextIOWrapper(_open(path), encoding, "tailrace.nul", "") as file:
            converted = all(line[-1] != "\n" or line.endswith("\r\n") for line in file)
        ends = None if converted else newline
        with io.TextIOWrapper(_open(path), encoding, "tailrace.nul", ends) as file:
            for line in chain([file.readline().removeprefix("\ufeff")], file):
                if "\0" in line:
                    raise UnicodeError
                yield line
                number += 1
    except UnicodeError:
        raise InputError(
            f"{path}, line {number}: this is not {encoding.upper()} text, or has a NUL. Name its "
            "encoding with --encoding, such as cp1252 or utf-16, or correct the file's suffix."
        ) from None


def _delimiters(path: Path, settings: FileSettings, headings: set[str]) -> str:
    """Give those that a text file may have, the usual one first, or none if it is no table."""
    kind = kind_of(path)
    if kind == ".txt" and not settings.delimiter:
        first, *below = islice(_lines(path, settings.encoding, "\n"), 4)
        # Prose may have "question, answer" in it, so below a title only tabs make a header.
        splits = [*((first, each) for each in DELIMITERS), *((line, "\t") for line in below)]
        if not any(is_header(x[:1000].replace('"', "").split(by), headings) for x, by in splits):
            return ""
    if kind not in (".csv", ".tsv", ".txt"):
        return ""
    return settings.delimiter or (DELIMITERS if kind == ".csv" else "\t,;|")


def _read_parquet(path: Path, batch_rows: int | None) -> Iterator[Sheet]:
    with pq.ParquetFile(path) as file:
        check_width(str(path), len(file.schema_arrow))
        first_item = 0
        for batch in file.iter_batches(batch_rows) if batch_rows else [file.read()]:
            yield Sheet.of_table(str(path), pa.table(batch), first_item)
            first_item += len(batch)


def _read_records(path: Path, encoding: str, batch_rows: int | None) -> Iterator[Sheet]:
    """Read plain text or JSON, in which a row is a line that is not blank or an item of a list."""
    lines = enumerate(_lines(path, encoding, "\n"), 1)
    filled = ((number, line) for number, line in lines if line and not line.isspace())
    unit = "line"
    records: Iterator[tuple[int, Any]] = filled
    if kind_of(path) == ".txt":
        records = ((n, x[:-2] if x.endswith("\r\n") else x.removesuffix("\n")) for n, x in filled)
    elif head := list(islice(filled, 2)):
        if len(head) > 1 and re.fullmatch(r'\s*(\{.*\}|\[.*\]|".*")[,\s]*', head[0][1]):
            records = ((n, x) for n, line in chain(head, filled) for x in _json(path, line, n))
        else:
            unit, records = _json_document(path, "".join(_lines(path, encoding, "\n")))
    for batch in batched(records, batch_rows):
        yield Sheet.of_records(str(path), [x for _, x in batch], [n for n, _ in batch], unit)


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
