"""Results for a store's rows, kept by segment, so that an append leaves only its own to compute."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tailrace.store import manifest
from tailrace.store.columns import NUMBER, shifted
from tailrace.store.errors import StoreError
from tailrace.store.io.files import open_files
from tailrace.store.results import RECORD, Results
from tailrace.store.rows import starts_of
from tailrace.store.threads import ahead

UNIT_ROWS = "unit_rows"  # among a segment's settings, unless its units are its shards


class SegmentFolder(NamedTuple):
    """Where one segment's results go, and where that segment lies in the store."""

    path: str
    origin: dict[str, Any]  # what identifies the segment
    rows: range
    first_item: int
    shard_rows: int

    def read_settings(self) -> dict[str, Any] | None:
        """Those of the results that are there, if they are this segment's."""
        if manifest.read_json(open_files(self.path), RECORD) is None:
            return None
        results = Results(self.path)
        return None if manifest.differences(results.store, self.origin) else results.settings

    def begin(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Claim the folder. Units that were begun keep their size, since no value depends on it."""
        by_shard = UNIT_ROWS not in settings
        results = Results.create(
            self.path, settings, self.origin, free=[UNIT_ROWS], by_shard=by_shard
        )
        return results.settings


class RowResults:
    """Units of consecutive rows, none of which spans two segments.

    The columns `row` and `item` are saved as counted from the segment's start. So the same files
    serve a segment, its store, and any stores that are read as one with it.
    """

    def __init__(
        self,
        folders: Sequence[SegmentFolder],
        settings: Sequence[dict[str, Any] | None],
        store: dict[str, Any],
        *,
        ended: bool,
        renumber: bool = True,
    ) -> None:
        """`settings` are each segment's own, or None where it has no results yet.

        Without `renumber`, tables are saved as they are given.
        """
        self._folders, self._ended, self._renumber = folders, ended, renumber
        self._begun = [own is not None for own in settings]
        self._unit_rows = [
            (own or {}).get(UNIT_ROWS) or folder.shard_rows
            for folder, own in zip(folders, settings, strict=True)
        ]
        sizes = zip(folders, self._unit_rows, strict=True)
        self._first_units = starts_of(-(-len(folder.rows) // size) for folder, size in sizes)
        self._opened: dict[int, Results] = {}
        self.n_units = int(self._first_units[-1])
        self.path, self.store = open_files(folders[0].path).path, store
        self.settings: dict[str, Any] = next(own for own in settings if own is not None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}

    def rows(self, unit: int) -> range:
        """The store's rows in a unit."""
        index, own = self._place(unit)
        size = self._unit_rows[index]
        return self._folders[index].rows[own * size : (own + 1) * size]

    def locate(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each row's unit, and its place in that unit."""
        starts = np.array([folder.rows.start for folder in self._folders])
        index = np.searchsorted(starts, rows, side="right") - 1
        units, places = np.divmod(rows - starts[index], np.array(self._unit_rows)[index])
        return units + self._first_units[index], places

    @property
    def complete(self) -> bool:
        """Whether every unit has a file, valid or not, and the store's input has ended."""
        counts = np.diff(self._first_units).tolist()
        return (
            self._ended
            and all(self._begun)
            and all(len(self._results(i).parts()) >= count for i, count in enumerate(counts))
        )

    def committed(self) -> set[int]:
        """The units whose part is there and has a valid footer."""
        begun = (index for index, is_begun in enumerate(self._begun) if is_begun)
        return {
            int(self._first_units[index]) + unit
            for index in begun
            for unit in self._results(index).committed()
        }

    def commit(self, unit: int, table: pa.Table) -> None:
        """Save a unit's table, unless a valid one is there already."""
        index, own = self._place(unit)
        self._results(index).commit(own, self._renumbered(table, index, -1))

    def read_unit(self, unit: int) -> pa.Table:
        index, own = self._place(unit)
        return self._renumbered(self._results(index).part(own).read(), index, 1)

    def read(self, units: Iterable[int] | None = None) -> pa.Table:
        """The tables of `units`, or of all, as one in unit order."""
        chosen = range(self.n_units) if units is None else sorted(units)
        tables = list(ahead(self.read_unit, chosen, open_files(self.path).threads))
        return pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})

    def __repr__(self) -> str:
        return f"RowResults({self.path!r})"

    def _place(self, unit: int) -> tuple[int, int]:
        """A unit's segment, and its number there."""
        if not 0 <= unit < self.n_units:
            raise StoreError(f"there is no unit {unit}: they are 0 to {self.n_units - 1}.")
        index = int(np.searchsorted(self._first_units, unit, side="right")) - 1
        return index, unit - int(self._first_units[index])

    def _results(self, index: int) -> Results:
        if index not in self._opened:
            if not self._begun[index]:
                raise StoreError(f"{self.path} lacks some of the rows. Run its job again.")
            self._opened[index] = Results(self._folders[index].path)
        return self._opened[index]

    def _renumbered(self, table: pa.Table, index: int, sign: int) -> pa.Table:
        if not self._renumber:
            return table
        folder = self._folders[index]
        table = shifted(table, "row", sign * folder.rows.start)
        return shifted(table, NUMBER, sign * folder.first_item)
