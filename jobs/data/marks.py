"""A place in an input, with a checksum of all that is before it, from which reading can go on."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.sheet import Mark, Sheet
from tailrace.store.errors import StoreError


@dataclass(frozen=True, kw_only=True)
class Portion:
    """Which rows of a file to read, and how many at a time."""

    batch_rows: int | None = None  # None for one sheet of them all
    start: Mark = field(default_factory=Mark)
    unchanged: bool = False  # the file is as it was when `start` was made, so needs no check
    marked: bool = False  # each sheet must have its `end`


class ChangedError(InputError, StoreError):
    """What lies before a mark is not what was read when the mark was made."""

    @classmethod
    def of(cls, name: str, unit: str, start: Mark) -> "ChangedError":
        return cls(
            f"{name} has changed within its first {start.rows:,} {unit}s, which the store holds."
            "\nRestore those, or capture into a new path. To append it as other data, rename it."
        )


def mark_items(
    name: str, sheets: Iterable[Sheet], portion: Portion, *, skipped: bool = False
) -> Iterator[Sheet]:
    """Mark sheets by their items' values, and leave out what is before the portion's start.

    With `skipped`, the sheets begin there already.
    """
    if not portion.marked:
        yield from sheets
        return
    start = portion.start
    rows, crc = (start.rows, start.crc) if skipped else (0, 0)
    for sheet in sheets:
        known = min(len(sheet), max(0, start.rows - rows))
        for text in _spelled_rows(sheet):
            rows, crc = rows + 1, zlib.crc32(text, crc)
            if rows == start.rows and crc != start.crc:
                raise ChangedError.of(name, "item", start)
        if known < len(sheet):
            yield replace(sheet.without_first(known), end=Mark(rows=rows, crc=crc))
    if rows < start.rows:
        raise ChangedError.of(name, "item", start)


def _spelled_rows(sheet: Sheet) -> Iterator[bytes]:
    """Each row as bytes that do not depend on the other rows of its batch."""
    names = sorted(sheet.columns)
    rows = zip(*map(sheet.values, names), strict=True) if names else [()] * len(sheet)
    for row in rows:
        filled = [pair for pair in zip(names, row, strict=True) if pair[1] is not None]
        yield repr(filled).encode()
