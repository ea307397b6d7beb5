"""A worksheet of an Excel workbook as rows of the text that its cells show."""

import re
import warnings
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.delimited import NumberedRows, Row
from tailrace.jobs.data.sheet import NotAsShown
from tailrace.store.names import column_key

_PLAIN_FORMAT = re.compile(r"(0+)(\.0+)?(%?)")  # such as 000, 0.00 and 0%


def workbook_rows(path: Path, worksheet: str | None, headings: set[str]) -> NumberedRows:
    """Read the worksheet of this name, or else the only visible one that holds a table."""
    import openpyxl  # here, since it is slow to import

    try:
        with (
            warnings.catch_warnings(action="ignore"),  # about the styles and rules that it skips
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            titles = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
            wanted = titles if worksheet is None else {worksheet} & set(book.sheetnames)
            tables = [rows for title in wanted if (rows := _rows(book[title]))]
    except Exception as error:  # openpyxl lets the errors of zipfile and its XML parser through
        raise InputError(f"{path} cannot be read as a workbook: {error}") from None
    tables = [rows for rows in tables if not _is_notes(rows, headings)] or tables
    if len(tables) > 1 or not wanted:
        listed = ", ".join(map(repr, titles))
        raise InputError(f"{path} has the worksheets {listed}. Name one of them with --worksheet.")
    rows = tables[0] if tables else {}
    width = max(map(len, rows.values()), default=0)
    return ((number, row + [""] * (width - len(row))) for number, row in rows.items())


def _is_notes(rows: dict[int, Row], headings: set[str]) -> bool:
    """Tell whether a worksheet has a single column of text under no known heading."""
    filled = [list(filter(str.strip, row)) for row in rows.values()]
    return all(len(cells) == 1 and column_key(cells[0]) not in headings for cells in filled)


def _rows(sheet: Any) -> dict[int, Row]:
    sheet.reset_dimensions()  # some programs record a wrong size, and the rest would be cut off
    rows = (list(map(_text, cells)) for cells in sheet.iter_rows())
    return {number: row for number, row in enumerate(rows, 1) if any(map(str.strip, row))}


def _text(cell: Any) -> str:
    value = "" if cell.value is None else cell.value
    if isinstance(value, str) and cell.data_type != "e":
        return value.replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return NotAsShown(str(value).removesuffix(" 00:00:00"))
    text = f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel keeps 15 digits
    if cell.number_format.lower() in ("general", "@"):
        return text
    if plain := _PLAIN_FORMAT.fullmatch(cell.number_format):
        digits, decimals, percent = plain.groups("")
        number = Decimal(text) * (100 if percent else 1)
        shown = f"{number:0{len(digits + decimals)}.{len(decimals[1:])}f}"
        if Decimal(shown) == number:
            return shown + percent
    return NotAsShown(text)
