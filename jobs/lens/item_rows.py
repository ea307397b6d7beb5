"""Items that a user names by number, and the rows that they have in a store."""

import operator
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.spans import row_runs
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store


class ItemRows(NamedTuple):
    """An item's rows are consecutive: those of its prompt, and then those of any candidates."""

    starts: Array  # each item's first row, and then the number of rows

    @classmethod
    def of(cls, store: Store) -> "ItemRows":
        counts = np.zeros(store.n_items, np.int64)
        for run in row_runs(store):
            items = store.read_rows(run, ["item"])["item"].to_numpy()
            counts[items[0] : items[-1] + 1] += np.bincount(items - items[0])
        return cls(np.append(0, counts.cumsum()))

    @property
    def counts(self) -> Array:
        """How many rows each item has."""
        return np.diff(self.starts)

    def rows(self, items: Array) -> Array:
        """All the rows of these items, in their order."""
        counts = self.starts[items + 1] - self.starts[items]
        shifts = self.starts[items] - (counts.cumsum() - counts)
        return np.asarray(shifts.repeat(counts) + np.arange(counts.sum()))

    def items(self, rows: Array) -> Array:
        """The item of each of these rows."""
        return np.asarray(self.starts.searchsorted(rows, "right") - 1)


def parse_items(given: str | int | Iterable[int], count: int, noun: str = "item") -> Array:
    """The ascending numbers, each under `count`, that 3,7,11, 4-8, a number or a list names."""
    advice = f"Use whole numbers from 0 to {count - 1}, as in 3,7,11 or 4-8."
    try:
        if isinstance(given, str):
            runs = list(map(_parse_run, given.replace(" ", "").split(",")))
        else:
            listed = given if isinstance(given, Iterable) else [given]
            runs = [range(number, number + 1) for number in map(_whole, listed)]
    except (TypeError, ValueError):
        runs = []
    if not (runs and all(runs)):
        raise InputError(f"{noun}s {str(given)[:60]!r} is not understood. {advice}")
    if absent := [end for run in runs for end in (run[0], run[-1]) if not 0 <= end < count]:
        raise InputError(f"there is no {noun} {absent[0]}. {advice}")
    return np.unique(np.concatenate([np.arange(run.start, run.stop) for run in runs]))


def _parse_run(text: str) -> range:
    if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", text)):
        raise ValueError(text)
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _whole(number: int) -> int:
    if isinstance(number, bool):  # a mask would be read as the items 0 and 1
        raise TypeError(number)
    return operator.index(number)
