"""CSV and TSV as people save them: any usual delimiter, a title, empty rows, or no header."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from string import ascii_uppercase
from typing import Any, NamedTuple

from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.data.answers import readings
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.sheet import MAX_CHARACTERS, MAX_COLUMNS, Cells, Sheet, log
from tailrace.store.names import column_key

HEAD_ROWS = 30  # the header is looked for among these
_HEADINGS = {"question", "prompt", "text", "statement", "messages", "input_ids", "id", "answer"}
_ALSO_CHOICES = {"prompt", "text", "statement", "messages", "id"}  # words that a choice may be
_DELIMITERS = ",\t;|"
_DECLARED = re.compile(r'"?sep=([^"\r\n])"?[ \t,;]*(?=\r?\n)', re.IGNORECASE)  # for Excel


class _Layout(NamedTuple):
    """How a file reads with one delimiter. The greatest of these is the best reading."""

    recognised: bool
    split: bool
    regular: float  # the share of rows as wide as the first
    start: int  # the rows above this one are a title
    headed: bool
    spaced: bool  # a space follows each delimiter
    delimiter: str


def is_table(text: str, settings: DataSettings) -> bool:
    """Whether a .txt file opens with a header, as one that a spreadsheet saved does."""
    first, headings = text[:1000].partition("\n")[0].replace('"', ""), _headings(settings)
    return any(_is_header(first.split(delimiter), headings) for delimiter in _DELIMITERS)


def read_delimited(name: str, text: str, usual: str, settings: DataSettings) -> Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    delimiter, headings = settings.delimiter, _headings(settings)
    if declared := _DECLARED.match(text):
        delimiter, text = delimiter or declared[1], text[declared.end() :]
    head = text[:MAX_CHARACTERS]
    layout = _layout(head, delimiter or usual, headings)
    if not delimiter and layout[:3] != (True, True, 1):
        others = [_layout(head, each, headings) for each in _DELIMITERS if each != usual]
        layout = max(layout, *others, key=lambda layout: layout[:3])
    lines, rows = _rows(name, text, layout)
    del lines[: layout.start], rows[: layout.start]
    if not rows:
        return Sheet(name, {}, [])
    if layout.start:
        log.warning("%r: the text above line %d is taken as a title.", name, lines[0])
    header, body = _trimmed(rows[0]), rows[layout.headed :]
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{name} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}.")
    sheet = Sheet(name, {}, lines[layout.headed :])
    if layout.headed:
        # R quotes every name and every text, and so does not quote the NA that marks a gap.
        quoted = text.startswith(layout.delimiter.join(f'"{heading}"' for heading in header))
        sheet.from_r = quoted and '"NA"' not in text
        if quoted and all(len(row) == len(header) + 1 for row in body):
            header = [""] * any(row[-1] for row in body) + header  # write.table's row names
    else:
        _refuse_row_numbers(sheet, body)
        header = ["question", *ascii_uppercase[: len(header) - 2], "answer"]
    _check_rows(sheet, body, header, lines[0], layout.delimiter)
    for index, heading in enumerate(map(str.strip, header)):
        cells = Cells([row[index] or None for row in body])
        if heading in sheet.columns:
            raise InputError(
                f"{name}, line {lines[0]}: two columns are named {heading!r}. Rename one."
            )
        if heading or any(cells):
            sheet.columns[heading or f"column_{index + 1}"] = cells
    return sheet


def _headings(settings: DataSettings) -> set[str]:
    named = (settings.question_column, settings.prompt_column, settings.answer_column)
    return _HEADINGS | {column_key(column) for column in named if column}


def _check_rows(
    sheet: Sheet, rows: list[list[str]], header: list[str], line: int, delimiter: str
) -> None:
    width = len(header)
    for index, row in enumerate(rows):
        if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
            remedy = f"Put a cell that holds {delimiter!r} in double quotes"
            if len(row) < width:
                remedy = f"End it with a {delimiter!r} for each empty cell, delete it"
            raise sheet.error(
                index,
                f"line {line} has {width} cells, and this row {len(row)}. {remedy}, or name the "
                "right --delimiter.",
            )
        if row[0] == header[0] and row[:width] == header and width > 1:
            raise sheet.error(index, "this row repeats the header. Delete it.")


def _refuse_row_numbers(sheet: Sheet, rows: list[list[str]]) -> None:
    """With no header they would be taken for the questions, and the questions for choices."""
    if not all(len(row) > 1 and re.fullmatch(r"[^\s\d]*\d\S*", row[0]) for row in rows):
        return
    worded = sum("?" in row[1] or len(row[1].split()) > 3 for row in rows)
    counted = [row[0] for row in rows[1:3]] in (["1", "2"], ["2", "3"])
    if counted or 2 * worded > len(rows):
        raise sheet.error(
            0,
            f"there is no header, and the first column holds numbers such as {excerpt(rows[0][0])}"
            ", not questions. Delete that column, or add a header such as id,question,A,B,answer.",
        )


def _rows(name: str, text: str, layout: _Layout) -> tuple[list[int], list[list[str]]]:
    """The rows that are not empty, after the lines on which they start."""
    # Google Sheets writes a TSV file's cells as they are, a row a line, and quotes none.
    plain = layout.delimiter == "\t" and '"' in text and _tabs_are_even(text, layout.start)
    try:
        lines, rows = _parse(name, text, layout, csv.QUOTE_MINIMAL)
    except InputError:
        if not plain:
            raise
        return _parse(name, text, layout, csv.QUOTE_NONE)
    for line, row in zip(lines, rows, strict=True) if plain else ():
        if any("\n" in cell for cell in row):
            cause = "a quote joins this line to the next. If they are two rows, save it as CSV."
            log.warning("%r, line %d: %s", name, line, cause)
    return lines, rows


def _tabs_are_even(text: str, title_lines: int) -> bool:
    counts = [line.count("\t") for line in text.split("\n") if line.strip()]
    return len(set(counts[title_lines:])) == 1 and counts[-1] > 0


def _parse(
    name: str, text: str, layout: _Layout, quoting: Any
) -> tuple[list[int], list[list[str]]]:
    reader = csv.reader(
        _lines(text),
        delimiter=layout.delimiter,
        skipinitialspace=layout.spaced,
        quoting=quoting,
        strict=True,
    )
    lines, rows, line = [], [], 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                lines.append(line)
                rows.append(row)
            line = reader.line_num + 1
    except csv.Error as error:
        cause = (
            f"a cell has more than {MAX_CHARACTERS:,} characters, or its quote is never closed."
            if "limit" in str(error)
            else 'a quoted cell does not end at a closing quote. Write a quote inside one as "".'
        )
        raise InputError(f"{name}, line {line}: {cause}") from None
    return lines, rows


def _lines(text: str) -> Iterator[str]:
    """As a file gives them. StringIO would first copy the text, at four bytes a character."""
    return (line[0] for line in re.finditer(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+", text))


def _layout(text: str, delimiter: str, headings: set[str]) -> _Layout:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # reported with its line when the file is read
        reader = csv.reader(_lines(text), delimiter=delimiter)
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
    sure = [_is_header(row, headings) for row in rows]
    for index, row in enumerate(rows):
        above = max(filled[:index], default=0)
        keys = set(map(column_key, row))
        if not index and len(row) > 1 and row == list(map(str, range(len(row)))):
            return index, True, True  # pandas' names for columns that have none
        named = keys & (headings - _ALSO_CHOICES) or column_key(row[0]) in headings
        if above <= 1 and not named and _are_questions(rows[index:]):
            return index, True, False
        # A title is narrower than the header. In a single column only its place tells it apart.
        widest = above < filled[index] or (max(filled) == 1 and index <= 3)
        if sure[index] or (keys & headings and widest and not (filled[index] == 1 and any(sure))):
            return index, True, True
    wide = [index for index, count in enumerate(filled) if count > 1]
    regular = wide and all(len(row) > 1 for row in rows[wide[0] :])
    return wide[0] if regular else 0, False, True


def _is_header(row: list[str], headings: set[str]) -> bool:
    """Two known names make a header, whatever stands above them."""
    return len(set(map(column_key, row)) & {*headings, "item", "label", "choices"}) > 1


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
