"""What every job returns: a summary to read, and the per-item details behind it."""

import html
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tailrace.jobs.core.printing import decimal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN_ROWS = 100


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """What a job returns: a summary to read, and the details behind it. Both are Arrow tables.

    `summary` starts with its key, such as `layer`, then its main metric, and that metric's 95%
    interval as `low` and `high`. `details` has the values for each item. Printing a result shows
    its summary, as a notebook does.
    """

    summary: pa.Table
    details: pa.Table
    settings: dict[str, Any]
    _: KW_ONLY
    title: str = "Result"
    notes: Sequence[str] = ()  # what a reader of the summary must know, such as items left out
    path: str | None = None  # where it is saved
    draw: "Callable[[], Figure] | None" = None  # in place of the default plot

    def plot(self) -> "Figure":
        """A matplotlib figure: a notebook shows it, and `.savefig(path)` saves it."""
        from tailrace.jobs.core.figures import plot_summary  # matplotlib is slow to import

        return self.draw() if self.draw else plot_summary(self.summary.to_pylist())

    def report(self) -> dict[str, Any]:
        """What a command prints."""
        return {"summary": self.summary.to_pylist(), "notes": list(self.notes), "path": self.path}

    def __repr__(self) -> str:
        rows = [self.summary.column_names, *self._cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        shown = (self.title, *lines, *self._footer())
        return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in shown)

    def _repr_html_(self) -> str:
        def tags(tag: str, texts: Sequence[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        head = tags("th", self.summary.column_names)
        body = "".join(f"<tr>{tags('td', row)}</tr>" for row in self._cells())
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        # The classes keep a notebook from typesetting what lies between two dollar signs.
        content = tags("strong", [self.title]) + table + tags("p", self._footer())
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'

    def _cells(self) -> list[list[str]]:
        def cell(value: object) -> str:
            if isinstance(value, list):
                return " ".join(map(cell, value))
            return decimal(value) if isinstance(value, float) else str(value)

        rows = self.summary.slice(0, _SHOWN_ROWS).to_pylist()
        return [["" if value is None else cell(value) for value in row.values()] for row in rows]

    def _footer(self) -> list[str]:
        hidden = len(self.summary) - _SHOWN_ROWS
        more = [f"… and {hidden:,} more rows in .summary"] if hidden > 0 else []
        details = f".details: {len(self.details):,} rows of {', '.join(self.details.column_names)}"
        return [*more, *self.notes, details]
