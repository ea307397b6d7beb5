"""A worksheet of an Excel workbook as rows of the text that its cells show."""

import re
import warnings
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.delimited import Row
from tailrace.jobs.data.inflation import inflation_limit
from tailrace.jobs.data.sheet import NotAsShown
from tailrace.store.names import column_key

MAX_CELLS = 50_000_000  # with the empty ones: a few far to the right take no room in the file
_PLAIN_FORMAT = re.compile(r"(0+)(\.0+)?(%?)")  # such as 000, 0.00 and 0%


def workbook_rows(path: Path, worksheet: str | None, headings: set[str]) -> list[tuple[int, Row]]:
    """Read the worksheet of this name, or else the only visible one that holds a table."""
    import openpyxl  # here, since it is slow to import

    limit = inflation_limit(path.stat().st_size)
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # about the styles and rules that it skips
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            titles = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
            wanted = titles if worksheet is None else {worksheet} & set(book.sheetnames)
            tables = [rows for title in wanted if (rows := _rows(book[title], limit))]
    except Exception as error:  # openpyxl lets the errors of zipfile and its XML parser through
        raise InputError(f"{path} cannot be read as a workbook: {error}") from None
    tables = [rows for rows in tables if not _is_notes(rows, headings)] or tables
    if len(tables) > 1 or not wanted:
        listed = ", ".join(map(repr, titles))
        raise InputError(f"{path} has the worksheets {listed}. Name one of them with --worksheet.")
    rows = tables[0] if tables else {}
    width = max(map(len, rows.values()), default=0)
    if width * len(rows) > MAX_CELLS:
        raise InputError(f"{path} spans over {MAX_CELLS:,} cells. Save its table as CSV.")
    return [(number, row + [""] * (width - len(row))) for number, row in rows.items()]


def _is_notes(rows: dict[int, Row], headings: set[str]) -> bool:
    """Tell whether a worksheet has a single column of text under no known heading."""
    filled = [list(filter(str.strip, row)) for row in rows.values()]
    return all(len(cells) == 1 and column_key(cells[0]) not in headings for cells in filled)


def _rows(sheet: Any, limit: int) -> dict[int, Row]:
    sheet.reset_dimensions()  # some programs record a wrong size, and the rest would be cut off
    rows, n_cells, n_characters = {}, 0, 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        row = list(map(_text, cells))
        # Cells that hold one text share it, so the file's size does not show how often it comes.
        n_cells, n_characters = n_cells + len(row) + 1, n_characters + sum(map(len, row))
        if n_cells > MAX_CELLS or n_characters > limit:
            raise ValueError(f"it would inflate to over {limit:,} bytes or {MAX_CELLS:,} cells.")
        if any(map(str.strip, row)):
            rows[number] = row
    return rows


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
