"""Which items are easy and which are hard, by the column `difficulty`."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import as_numbers, column
from tailrace.jobs.core.stats import Array
from tailrace.store.names import find_column

_COLUMN = "difficulty"


class Difficulty(NamedTuple):
    """Two masks over the items. No item is in both, and some may be in neither."""

    easy: Array
    hard: Array


def read_difficulty(items: pa.Table, real: Array, name: str) -> Difficulty | None:
    """Read the words easy and hard, or split numbers by their quartiles over the `real` items.

    Return None if the data has no such column, or if all its items are equally difficult.
    """
    if not find_column(items.column_names, _COLUMN):
        return None
    values = column(items, _COLUMN, _COLUMN)
    if len(values.filter(real).drop_null().unique()) < 2:
        return None
    if (numbers := as_numbers(values)) is not None:
        return _quartiles(numbers, numbers[real & ~np.isnan(numbers)])
    words = np.array([str(value).strip().lower() for value in values.to_pylist()])
    if not {"easy", "hard"} <= set(words[real]):
        raise InputError(
            f"the column `difficulty` of {name} must hold numbers, or the words easy and hard. "
            "To fit and test on items of any difficulty, pass --no-difficulty."
        )
    return Difficulty(words == "easy", words == "hard")


def _quartiles(numbers: Array, known: Array) -> Difficulty:
    """Take the easiest quarter and the hardest, as Mallen et al. do, each with its ties."""
    low, high = np.quantile(known, [0.25, 0.75], method="nearest")
    if low < high:
        return Difficulty(numbers <= low, numbers >= high)
    # Over half of the items have one value, and they go to the side that would otherwise be empty.
    if high < known.max():
        return Difficulty(numbers <= low, numbers > high)
    return Difficulty(numbers < low, numbers >= high)
