"""Tables of text cells: the delimiter, where the table starts and what its columns are called.

The csv module reads them, since it knows each row's line and refuses a stray quote. Arrow's
reader does neither: it turns the cell `"Emma" is by?` into `Emma is by?`.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, dropwhile, islice
from string import ascii_uppercase
from typing import Any, NamedTuple, TypeAlias

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.answers import readings
from tailrace.jobs.data.sheet import (
    MAX_CHARACTERS,
    MAX_COLUMNS,
    BareNA,
    Cells,
    Sheet,
    batched,
    check_width,
)
from tailrace.store.names import column_key

Row: TypeAlias = list[str]
NumberedRows: TypeAlias = Iterator[tuple[int, Row]]  # none of them empty
OpenLines: TypeAlias = Callable[[], Iterator[str]]  # starts at the top of the file each time
Split: TypeAlias = Callable[[Iterator[str], int], NumberedRows]  # lines, and the first's number

HEAD_ROWS = 30  # the header is looked for among these
DELIMITERS = ",\t;|"
HEADINGS = {"question", "prompt", "text", "statement", "messages", "input_ids", "id", "answer"}
_FENCE = "```"
_DECLARED = re.compile(r'"?sep=([^"\r\n])"?[ \t,;]*\r?\n', re.IGNORECASE)  # for Excel


class _Start(NamedTuple):
    """Where a table starts. Of several delimiters, the best gives the greatest first three."""

    recognised: bool = False
    split: bool = False  # into several columns
    regular: float = 0  # the share of rows that are as wide as the first
    row: int = 0  # the rows above it are a title
    headed: bool = True


def find_split(name: str, open_lines: OpenLines, delimiters: str, headings: set[str]) -> Split:
    """How to split lines: by the best fit of `delimiters`, the first if several fit as well."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = open_lines()
    first_line = next(lines, "")
    if declared := _DECLARED.fullmatch(first_line):
        first_line, delimiters = "\n", delimiters if len(delimiters) == 1 else declared[1]
    head = [first_line, *islice(lines, 10 * HEAD_ROWS)]
    tables, starts = {}, {}
    for delimiter in delimiters:
        rows: list[Row] = []
        with suppress(csv.Error):  # it is reported with its line when the file is read
            rows.extend(islice(filter(_n_filled, csv.reader(head, delimiter=delimiter)), HEAD_ROWS))
        starts[delimiter] = start = _find_start(rows, headings) if rows else _Start()
        tables[delimiter] = rows[start.row :] or [[]]
        if start.recognised and start.split and start.regular == 1:
            break
    delimiter = max(starts, key=lambda each: starts[each][:3])
    header, *body = tables[delimiter]
    header = _trimmed(header)
    spaced = len(header) > 1 and all(re.match(r" +\S", cell) for cell in header[1:])
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
    n_titles = starts[delimiter].row + (1 if declared else 0)
    if delimiter == "\t" and _quotes_are_text(name, open_lines, n_titles, header):
        return partial(_split, _rows, name, first_line, quoting=csv.QUOTE_NONE, **dialect)
    if not (header and first_line.startswith(delimiter.join(f'"{x}"' for x in header))):
        return partial(_split, _rows, name, first_line, **dialect)
    if all(len(row) == len(header) + 1 for row in body) and any(row[-1] for row in body):
        first_line = delimiter + first_line  # R's row names have no heading
    return partial(_split, _rows_from_r, name, first_line, **dialect)


def _split(
    rows: Callable[..., NumberedRows],
    name: str,
    first_line: str,
    lines: Iterator[str],
    first: int,
    **dialect: Any,
) -> NumberedRows:
    """`first_line` stands for the file's own."""
    if first == 1:
        lines = chain([first_line], islice(lines, 1, None))
    return rows(name, lines, first, **dialect)


def _rows_from_r(name: str, lines: Iterable[str], first: int, **dialect: Any) -> NumberedRows:
    """R quotes all text. A NUL, which no text holds, tells "NA" from its gap once the quotes go."""
    marked = _rows(name, (line.replace('"NA"', '"NA\0"') for line in lines), first, **dialect)
    return (
        (line, [BareNA(cell) if cell == "NA" else cell.replace("\0", "") for cell in row])
        for line, row in marked
    )


def _rows(name: str, lines: Iterable[str], first: int = 1, **dialect: Any) -> NumberedRows:
    reader, line = csv.reader(lines, strict=True, **dialect), first
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = first + reader.line_num
    except csv.Error as error:
        cause = 'a quoted cell does not end at a closing quote. Write a quote inside one as "".'
        if "limit" in str(error):
            cause = f"a cell has more than {MAX_CHARACTERS:,} characters, or an unclosed quote."
        raise InputError(f"{name}, line {line}: {cause}") from None


def _quotes_are_text(name: str, open_lines: OpenLines, n_titles: int, header: Row) -> bool:
    """Google Sheets writes a TSV file's cells as they are, a row to a line, and quotes none."""
    if not any('"' in line for line in open_lines()):
        return False
    try:
        rows = _rows(name, open_lines(), delimiter="\t")
        spanning = [(line, text) for line, row in rows if "\n" in (text := "\t".join(row))]
    except InputError:
        filled = islice(filter(str.strip, open_lines()), n_titles, None)
        return len(n_tabs := {line.count("\t") for line in filled}) == 1 and n_tabs != {0}
    for line, text in spanning:
        first, *_, last = text.split("\n")
        if min(first.count("\t"), last.count("\t")) >= len(header) - 1:
            raise InputError(
                f"{name}, line {line}: a quote joins this line to the next, though each could be "
                "a row. Save the table as CSV, in which a quote has one meaning."
            )
    return False


def sheets_of_rows(
    name: str,
    unit: str,
    from_top: NumberedRows,
    rows: NumberedRows,
    headings: set[str],
    batch_rows: int | None,
) -> Iterator[Sheet]:
    """Name the columns by the header or, if there is none, as question, choices and answer.

    The header is looked for in `from_top`. `rows` are of the same table, and may begin anywhere.
    """
    if not (head := list(islice(from_top, HEAD_ROWS))):
        return
    if re.fullmatch(rf"{_FENCE}\w*", "".join(head[0][1])):  # as a chatbot puts round a table
        from_top, rows = _unfenced(chain(head[1:], from_top)), _unfenced(rows)
        yield from sheets_of_rows(name, unit, from_top, rows, headings, batch_rows)
        return
    top, cells = Sheet(name, {}, [place for place, _ in head], unit), [row for _, row in head]
    start = _find_start(cells, headings)
    header = _trimmed(cells[start.row])
    check_width(name, width := len(header))
    _check_start(top, cells, start)
    if not start.headed:
        header = ["question", *ascii_uppercase[: width - 2], "answer"]
    names = [heading.strip() or f"column_{n}" for n, heading in enumerate(header, 1)]
    if len(set(names)) < width:
        raise top.error(start.row, f"two columns are named {max(names, key=names.count)!r}.")
    first_place = top.places[start.row] + start.headed
    body = dropwhile(lambda row: row[0] < first_place, rows)
    for batch in batched(body, batch_rows, lambda row: sum(map(len, row[1]))):
        sheet = Sheet(name, {}, [place for place, _ in batch], unit)
        for index, (_, row) in enumerate(batch):
            if len(row) != width and (len(row) < width or _n_filled(row[width:])):
                raise sheet.error(
                    index,
                    f"{unit} {top.places[start.row]} has {width} cells, and this row {len(row)}. "
                    "Give it a cell for each column, quote a cell that holds the delimiter, or "
                    "name the right --delimiter.",
                )
            if row[0] == header[0] and row[:width] == header and width > 1:
                raise sheet.error(index, "this row repeats the header. Delete it.")
        for index, heading in enumerate(header):
            column = Cells([row[index] or None for _, row in batch])
            if heading.strip() or any(column):
                sheet.columns[names[index]] = column
        yield sheet


def _unfenced(rows: NumberedRows) -> NumberedRows:
    return (row for row in rows if _trimmed(row[1]) != [_FENCE])


def is_header(row: Row, headings: set[str]) -> bool:
    """Two known names make a header, whatever stands above them."""
    return len({*headings, "item", "label", "choices"}.intersection(map(column_key, row))) > 1


def _find_start(rows: list[Row], headings: set[str]) -> _Start:
    def at(index: int, *, recognised: bool = True, headed: bool = True) -> _Start:
        regular = sum(len(row) == len(rows[index]) for row in rows[index:]) / len(rows[index:])
        return _Start(recognised, len(_trimmed(rows[index])) > 1, regular, index, headed)

    numbered = len(rows[0]) > 1 and rows[0] == list(map(str, range(len(rows[0]))))  # by pandas
    if numbered or len(rows[0]) > MAX_COLUMNS:
        return at(0)
    filled = list(map(_n_filled, rows))
    for index, row in enumerate(rows):
        above, known = max(filled[:index], default=0), headings.intersection(map(column_key, row))
        named = known & {"question", "answer"} or column_key(row[0]) in headings
        if above <= 1 and not named and _are_questions(rows[index:]):
            return at(index, headed=False)
        # A title is narrower than the header. In a single column only its place tells it apart.
        if filled[index] > 1:
            headed = is_header(row, headings) or (bool(known) and filled[index] > above)
        else:
            in_place = index == 0 or (max(filled) == 1 and index <= 3)
            headed = bool(known) and in_place and not any(is_header(x, headings) for x in rows)
        if headed:
            return at(index)
    wide = next((index for index, count in enumerate(filled) if count > 1), 0)
    return at(wide if all(len(row) > 1 for row in rows[wide:]) else 0, recognised=False)


def _are_questions(rows: list[Row]) -> bool:
    """Tell whether rows are in MMLU's layout: a question, its choices and the answer."""
    first = _trimmed(rows[0])
    if not 2 <= len(first) - 2 <= len(ascii_uppercase):
        return False
    fits = [bool(readings(row[-1], row[1:-1])) for row in map(_trimmed, rows)]
    # A first row with a wrong letter is still a question, to be reported as a bad one.
    return (fits[0] or len(first[-1]) == 1) and 2 * sum(fits) >= len(fits)


def _check_start(top: Sheet, rows: list[Row], start: _Start) -> None:
    """Refuse items that would be lost as a title, and row numbers that would pass for questions."""
    titles, table = rows[: start.row], rows[start.row :]
    last_cells = {_trimmed(row)[-1] for row in table[1:]} if titles else set()
    for index, row in enumerate(titles):
        as_full = _n_filled(row) >= _n_filled(table[0]) > 2
        if as_full or (_n_filled(row) > 1 and _trimmed(row)[-1] in last_cells):
            cause = f"this may be an item, but the header is in {top.unit} {top.places[start.row]}."
            raise top.error(index, f"{cause} Move the header to the top, or delete this row.")
    if not start.headed and all(x[1:] and re.fullmatch(r"[^\s\d]*\d\S*", x[0]) for x in table):
        worded = sum("?" in row[1] or len(row[1].split()) > 3 for row in table)
        if [row[0] for row in table[1:3]] in (["1", "2"], ["2", "3"]) or 2 * worded > len(table):
            raise top.error(
                start.row,
                "there is no header, and the first column holds numbers, not questions. Delete "
                "that column, or add a header such as id,question,A,B,answer.",
            )


def _n_filled(row: Row) -> int:
    return len(row) - list(map(str.strip, row)).count("")


def _trimmed(row: Row) -> Row:
    """Drop the empty cells that a spreadsheet adds on the right."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return row[:width]
