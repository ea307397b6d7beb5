"""CSV and TSV as people save them: any usual delimiter, a title, empty rows, or no header."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from string import ascii_uppercase
from typing import NamedTuple

from tailrace.jobs.data.answers import readings
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.sheet import MAX_CHARACTERS, MAX_COLUMNS, Cells, Sheet, column_key, log
from tailrace.jobs.errors import InputError

HEAD_ROWS = 30  # the header is looked for among these
_HEADINGS = {"question", "prompt", "text", "statement", "messages", "input_ids", "id", "answer"}
_ALSO_CHOICES = {"prompt", "text", "statement", "messages", "id"}  # words that a choice may be


class _Layout(NamedTuple):
    """How a file reads with one delimiter. The greatest of these is the best reading."""

    recognised: bool
    split: bool
    regular: float  # the share of rows as wide as the first
    start: int  # the rows above this one are a title
    headed: bool
    spaced: bool  # a space follows each delimiter
    delimiter: str


def read_delimited(name: str, text: str, usual: str, settings: DataSettings) -> Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    named = (settings.question_column, settings.prompt_column, settings.answer_column)
    headings = _HEADINGS | {column_key(column) for column in named if column}
    head = text[:MAX_CHARACTERS]
    layout = _layout(head, settings.delimiter or usual, headings)
    if not settings.delimiter and layout[:3] != (True, True, 1):
        others = [_layout(head, each, headings) for each in ",\t;|" if each != usual]
        layout = max(layout, *others, key=lambda layout: layout[:3])
    numbered = list(_rows(name, text, layout))[layout.start :]
    if not numbered:
        return Sheet(name, {}, [])
    line, first = numbered[0]
    if layout.start:
        log.warning("%r: the text above line %d is taken as a title.", name, line)
    first = _trimmed(first)
    if len(first) > MAX_COLUMNS:
        raise InputError(f"{name} has {len(first):,} columns; the limit is {MAX_COLUMNS:,}.")
    header = first if layout.headed else ["question", *ascii_uppercase[: len(first) - 2], "answer"]
    body = numbered[layout.headed :]
    sheet = Sheet(name, {}, [place for place, _ in body])
    for index, (_, row) in enumerate(body):
        if len(row) < len(header) or "".join(row[len(header) :]).strip():
            raise sheet.error(
                index,
                f"line {line} has {len(header)} cells, and this row {len(row)}. Put a cell that "
                f"holds {layout.delimiter!r} in double quotes, or name the right --delimiter.",
            )
        if row[: len(header)] == header and len(header) > 1:
            raise sheet.error(index, "this row repeats the header. Delete it.")
    for index, heading in enumerate(header):
        cells = Cells(row[index] or None for _, row in body)
        if heading.strip() in sheet.columns:
            raise InputError(f"{name}, line {line}: two columns are named {heading!r}. Rename one.")
        if heading.strip() or any(cells):
            sheet.columns[heading.strip() or f"column_{index + 1}"] = cells
    return sheet


def _rows(name: str, text: str, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line on which it starts."""
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=layout.delimiter,
        skipinitialspace=layout.spaced,
        strict=True,
    )
    line = 1
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        cause = (
            f"a cell has more than {MAX_CHARACTERS:,} characters, or its quote is never closed."
            if "limit" in str(error)
            else 'a quoted cell does not end at a closing quote. Write a quote inside one as "".'
        )
        raise InputError(f"{name}, line {line}: {cause}") from None


def _layout(text: str, delimiter: str, headings: set[str]) -> _Layout:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # reported with its line when the file is read
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        rows.extend(itertools.islice((row for row in reader if "".join(row).strip()), HEAD_ROWS))
    if not rows:
        return _Layout(False, False, 0, 0, True, False, delimiter)
    start, recognised, headed = _first_row(rows, headings)
    first = _trimmed(rows[start])
    regular = sum(len(row) == len(rows[start]) for row in rows[start:]) / len(rows[start:])
    spaced = len(first) > 1 and all(re.match(r" +\S", cell) for cell in first[1:])
    return _Layout(recognised, len(first) > 1, regular, start, headed, spaced, delimiter)


def _first_row(rows: list[list[str]], headings: set[str]) -> tuple[int, bool, bool]:
    """The row at which the table starts, whether its layout is known, and if it is a header."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    for index, row in enumerate(rows):
        above = max(filled[:index], default=0)
        keys = set(map(column_key, row))
        named = keys & (headings - _ALSO_CHOICES) or column_key(row[0]) in headings
        if above <= 1 and not named and _are_questions(rows[index:]):
            return index, True, False
        # A title is narrower than the header. In a single column only its place tells it apart.
        if keys & headings and (above < filled[index] or (max(filled) == 1 and index <= 3)):
            return index, True, True
    wide = [index for index, count in enumerate(filled) if count > 1]
    regular = wide and all(len(row) > 1 for row in rows[wide[0] :])
    return wide[0] if regular else 0, False, True


def _are_questions(rows: list[list[str]]) -> bool:
    """Whether rows are in MMLU's layout, with no header: a question, its choices, the answer."""
    if not 2 <= len(_trimmed(rows[0])) - 2 <= len(ascii_uppercase):
        return False
    rows = [_trimmed(row) for row in rows]
    fits = [bool(readings(row[-1], row[1:-1])) for row in rows]
    # A first row with a wrong letter is still a question, to be reported as a bad one.
    return (fits[0] or len(rows[0][-1]) == 1) and 2 * sum(fits) >= len(fits)


def _trimmed(row: list[str]) -> list[str]:
    """Without the empty cells that a spreadsheet adds on the right."""
    return row[: max(index for index, cell in enumerate(row) if cell.strip()) + 1]
