"""A user's choice of rows, checked once."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tailrace.store.errors import StoreError

Rows: TypeAlias = slice | Iterable[int] | None  # also an array or a tensor, of numbers or booleans
Selection: TypeAlias = range | NDArray[np.int64]  # a range has step 1


class Share(NamedTuple):
    """The chosen rows that lie in one of several consecutive pieces."""

    piece: int
    rows: Selection  # counted from the piece's start
    places: Selection  # where they stand among those chosen


def select(rows: Rows, n_rows: int, noun: str = "row") -> Selection:
    """`rows` is None for all, a slice, row numbers, or one boolean per row."""
    if rows is None or isinstance(rows, slice):
        rows = range(n_rows)[rows or slice(None)]
    if isinstance(rows, range) and rows.step == 1:
        _check_bounds([rows[0], rows[-1]] if rows else [], n_rows, noun)
        return rows
    numbers = np.asarray(rows)
    if numbers.shape == (n_rows,) and numbers.dtype == np.bool_:
        return np.flatnonzero(numbers)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise StoreError(
            f"{noun}s must be a slice, a list of {noun} numbers, or {n_rows} booleans; "
            f"got {numbers.dtype} of shape {list(numbers.shape)}."
        )
    _check_bounds([numbers.min(), numbers.max()] if numbers.size else [], n_rows, noun)
    return numbers.astype(np.int64, copy=False)


def as_array(rows: Selection) -> NDArray[np.int64]:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def starts_of(sizes: Iterable[int]) -> NDArray[np.int64]:
    """Where each of consecutive pieces begins, and then where the last one ends."""
    return np.cumsum([0, *sizes], dtype=np.int64)


def split(rows: Selection, starts: NDArray[np.int64]) -> list[Share]:
    """The share of each piece that has any of `rows`. `starts` is as `starts_of` gives it."""
    if not len(rows):
        return []
    if len(starts) == 2:
        return [Share(0, rows, range(len(rows)))]
    if isinstance(rows, range):
        first, last = (np.searchsorted(starts, [rows[0], rows[-1]], side="right") - 1).tolist()
        shares = []
        for piece, (start, stop) in enumerate(pairwise(starts[first : last + 2].tolist()), first):
            low, high = max(start, rows.start), min(stop, rows.stop)
            places = range(low - rows.start, high - rows.start)
            shares.append(Share(piece, range(low - start, high - start), places))
        return shares
    owners = np.searchsorted(starts, rows, side="right") - 1
    order = np.argsort(owners, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
    return [Share(int(owners[g[0]]), rows[g] - starts[owners[g[0]]], g) for g in groups]


def _check_bounds(ends: list[int], n_rows: int, noun: str) -> None:
    for row in ends:
        if not 0 <= row < n_rows:
            raise StoreError(f"there is no {noun} {row}: the store has {noun}s 0 to {n_rows - 1}.")
