"""Which rows of a store belong to each prompt or candidate, and reading them in blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from tailrace.engine.sites import Site
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store

BLOCK_BYTES = 16 << 20
_TABLE_ROWS = 1 << 20


@dataclass(frozen=True)
class Spans:
    """Runs of consecutive rows, in the store's order: each one prompt, or one candidate."""

    item: Array
    candidate: Array  # -1 on a prompt
    start: Array
    stop: Array

    @classmethod
    def of(cls, store: Store, *, candidates: bool = False) -> Self:
        """The prompts' spans, or the candidates'. The row table is never held whole."""
        found, last = [], np.full((2, 1), -1)
        for run in row_runs(store):
            rows = store.read_rows(run, ["item", "candidate"])
            keys = np.stack([column.cast("int64").fill_null(-1).to_numpy() for column in rows])
            firsts = np.flatnonzero(np.diff(keys, prepend=last).any(0))
            found.append(np.vstack([keys[:, firsts], firsts + run.start]))
            last = keys[:, -1:]
        item, candidate, starts = np.hstack(found)
        spans = cls(item, candidate, starts, np.append(starts[1:], store.n_rows))
        return spans[(candidate >= 0) == candidates]

    def __len__(self) -> int:
        return len(self.item)

    def __getitem__(self, which: Array | slice) -> Self:
        return replace(self, **{name: column[which] for name, column in vars(self).items()})

    @property
    def n_rows(self) -> int:
        return int((self.stop - self.start).sum())

    def last_rows(self) -> Self:
        """Each span cut down to its last row."""
        return replace(self, start=self.stop - 1)

    def blocks(self, size: int) -> Iterator[tuple[Array, Array]]:
        """Whole spans, about `size` rows at a time: for each row, its span and its own number."""
        lengths = self.stop - self.start
        offsets = np.cumsum(lengths) - lengths
        for chosen in np.split(np.arange(len(self)), np.flatnonzero(np.diff(offsets // size)) + 1):
            span = np.repeat(chosen, lengths[chosen])
            yield span, self.start[span] + offsets[chosen[0]] + np.arange(len(span)) - offsets[span]


def read(store: Store, site: Site, rows: Array) -> Tensor:
    """Ascending rows. Those without gaps are read as a range, which needs no gathering."""
    first, stop = int(rows[0]), int(rows[-1]) + 1
    return store.read(site, range(first, stop) if stop - first == len(rows) else rows)


def first_in_context(store: Store, rows: range) -> Array:
    """Whether each of `rows` is the first token that the model saw. A mean of tokens is not.

    Such a token is an attention sink, with about a hundred times the others' norm.
    """
    name = "context_position" if store.identity.get("pack") else "position"
    return np.asarray(np.asarray(store.read_rows(rows, [name])[name].fill_null(1)) == 0)


def context_starts(store: Store) -> Array:
    """The numbers of all such rows, ascending."""
    return np.concatenate(
        [rows.start + np.flatnonzero(first_in_context(store, rows)) for rows in row_runs(store)]
    )


def row_runs(store: Store) -> Iterator[range]:
    """All rows, in runs whose part of the row table is small enough to hold."""
    for start in range(0, store.n_rows, _TABLE_ROWS):
        yield range(start, min(start + _TABLE_ROWS, store.n_rows))
