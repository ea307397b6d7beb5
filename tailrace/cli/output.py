"""Printing a command's report, for people or as JSON."""

import json
import math
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tailrace.cli.command import Report
from tailrace.jobs.core.printing import decimal

_GAP = 2  # spaces between columns
_WRAPPED = 16  # text may be wrapped down to this width; a number never is
_UNLIMITED = 1 << 24  # a pipe gets each row and each note on one line


class _Column(NamedTuple):
    name: str
    cells: list[str]
    numeric: bool

    @property
    def least_width(self) -> int:
        widest = max(map(len, self.cells))
        return max(len(self.name), widest if self.numeric else min(widest, _WRAPPED))


def show(report: Report, *, as_json: bool) -> None:
    """Print a report: a list of mappings as a table, anything else as a line."""
    if as_json:
        print(json.dumps(_finite(report), default=str))
        return
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNLIMITED
    wrap = textwrap.TextWrapper(
        width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    ).fill
    parts = []  # each ends its line, and a table has a blank one on either side
    for name, value in report.items():
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            parts += [f"\n{_table(columns, width)}\n" for columns in _split(_columns(value), width)]
        elif name == "notes":
            parts += [f"{wrap(_cell(note))}\n" for note in value or ()]
        elif value is not None and value != []:
            parts.append(wrap(f"{name.replace('_', ' ')}: {_cell(value)}") + "\n")
    print("".join(parts).replace("\n\n\n", "\n\n").strip("\n"))


def printable(text: str) -> str:
    """`text` with what could drive a terminal, or reorder a line on it, spelled out."""
    controls = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda match: repr(match[0])[1:-1], text)


def _columns(rows: Sequence[Mapping[str, Any]]) -> list[_Column]:
    """`low` and `high`, or `x_low` and `x_high`, join the metric that comes before them."""
    names = dict.fromkeys(name for row in rows for name in row)
    values = {name: [row.get(name) for row in rows] for name in names}
    columns: list[_Column] = []
    while values:
        own = values.pop(name := next(iter(values)))
        high = name.removesuffix("low") + "high"
        if name.rpartition("_")[2] == "low" and high in values and columns:
            columns.append(_with_intervals(columns.pop(), own, values.pop(high)))
        else:
            numeric = all(isinstance(value, int | float | None) for value in own)
            columns.append(_Column(printable(name), list(map(_cell, own)), numeric))
    return columns


def _with_intervals(metric: _Column, lows: list[Any], highs: list[Any]) -> _Column:
    between = " to " if any(low is not None and low < 0 for low in lows) else "–"
    intervals = [
        "" if low is None else f" ({_cell(low)}{between}{_cell(high)})"
        for low, high in zip(lows, highs, strict=True)
    ]
    if not (width := max(map(len, intervals))):
        return metric
    cells = [f"{cell}{text:<{width}}" for cell, text in zip(metric.cells, intervals, strict=True)]
    # Cells of one length keep their numbers in line when they are set to the left.
    longest = max(map(len, cells))
    return _Column(f"{metric.name} (95%)", [cell.rjust(longest) for cell in cells], numeric=True)


def _split(columns: list[_Column], width: int) -> Iterator[list[_Column]]:
    """As many tables as the width needs. Each starts with the first column, to name its rows."""
    table = columns[:1]
    for column in columns[1:]:
        if len(table) > 1 and sum(c.least_width + _GAP for c in [*table, column]) - _GAP > width:
            yield table
            table = columns[:1]
        table.append(column)
    yield table


def _table(columns: list[_Column], width: int) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, _GAP - 1, 0, 0), pad_edge=False)
    for column in columns:
        table.add_column(
            Text(column.name),
            justify="right" if column.numeric and not column.name.endswith("%)") else "left",
            no_wrap=column.numeric,
            overflow="fold",
            min_width=column.least_width,
        )
    for row in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*map(Text, row))
    least = sum(column.least_width + _GAP for column in columns) - _GAP
    console = Console(width=max(width, least), force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    return "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return decimal(value)
    if isinstance(value, list | tuple):
        return ", ".join(map(_cell, value))
    if isinstance(value, Mapping):
        return ", ".join(f"{_cell(key)}={_cell(item)}" for key, item in value.items())
    return "" if value is None else printable(str(value))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
