"""A user's choice of rows, checked once."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tailrace.store.errors import StoreError

Rows: TypeAlias = slice | Iterable[int] | None  # also an array or a tensor, of numbers or booleans
Selection: TypeAlias = range | NDArray[np.int64]  # a range has step 1


def select(rows: Rows, n_rows: int) -> Selection:
    """`rows` is None for all, a slice, row numbers, or one boolean per row."""
    if rows is None or isinstance(rows, slice):
        rows = range(n_rows)[rows or slice(None)]
    if isinstance(rows, range) and rows.step == 1:
        _check_bounds([rows[0], rows[-1]] if rows else [], n_rows)
        return rows
    numbers = np.asarray(rows)
    if numbers.shape == (n_rows,) and numbers.dtype == np.bool_:
        return np.flatnonzero(numbers)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise StoreError(
            f"rows must be a slice, a list of row numbers, or {n_rows} booleans; "
            f"got {numbers.dtype} of shape {list(numbers.shape)}."
        )
    _check_bounds([numbers.min(), numbers.max()] if numbers.size else [], n_rows)
    return numbers.astype(np.int64, copy=False)


def as_array(rows: Selection) -> NDArray[np.int64]:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def _check_bounds(ends: list[int], n_rows: int) -> None:
    for row in ends:
        if not 0 <= row < n_rows:
            raise StoreError(f"there is no row {row}: the store has rows 0 to {n_rows - 1}.")
