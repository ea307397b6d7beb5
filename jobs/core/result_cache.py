"""The result cache: per-item tables, computed a round of items at a time and committed by unit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.engine.model import Model
from tailrace.engine.request import Ints
from tailrace.jobs.core.fingerprints import fingerprints_of
from tailrace.jobs.core.runner import run_units
from tailrace.kernels.allowance import free_memory
from tailrace.kernels.hashing import digest
from tailrace.store.io.location import Location
from tailrace.store.results import Results

ITEMS_PER_UNIT = 16
_UNITS_PER_GPU = 16  # a round's passes are batched, and a GPU needs this many to be full
# Replicas wait for each other at the end of every pass, so each gets a longer run of work.
_ROUNDS_PER_REPLICA = 4
_MEMORY_SHARE = 0.25  # of the host's free memory, that one round may hold

Compute: TypeAlias = Callable[[list[int]], pa.Table]


class ResultCache:
    """Tables with an `item` column, for the ascending `items`.

    Without `results` they are kept in memory. `item_bytes` is about how much host memory one item
    takes while its round is computed.
    """

    def __init__(self, results: Results | None, items: Ints, *, item_bytes: int = 1) -> None:
        self.results, self.items, self.item_bytes = results, items, item_bytes
        self.path = None if results is None else results.path
        self.done = set() if results is None else results.committed()
        self._unsaved: dict[int, pa.Table] = {}

    @property
    def units(self) -> range:
        return range(-(-len(self.items) // ITEMS_PER_UNIT))

    @property
    def complete(self) -> bool:
        return self.done.issuperset(self.units)

    def fill(self, compute: Compute, model: Model, label: str) -> pa.Table:
        """Return every item's rows, computing those that are not saved."""
        self.compute(compute, model, label)
        return self._read(self.units)

    def compute(self, compute: Compute, model: Model, label: str) -> None:
        """Call `compute` for the items that have no commit, and commit them."""

        def work(units: Iterator[int]) -> Iterator[int]:
            size = units_per_round(model, self.item_bytes)
            while some := list(islice(units, size)):
                items = np.concatenate([self._members(unit) for unit in some]).tolist()
                self.commit(items, compute(items))
                yield from some

        sizes = [len(self._members(unit)) for unit in self.units]
        run_units(self.units, done=self.done, work=work, label=label, sizes=sizes, unit="items")

    def commit(self, items: Sequence[int], table: pa.Table) -> None:
        """Save the rows of `items`, which must make up whole units."""
        for unit in sorted(self._units(items) - self.done):
            part = _rows_of(table, self._members(unit))
            if self.results is None:
                self._unsaved[unit] = part
            else:
                self.results.commit(unit, part)
            self.done.add(unit)

    def find(self, items: Sequence[int]) -> list[dict[str, Any]]:
        """Return the committed rows of any of `items`."""
        units = sorted(self._units(items) & self.done)
        return list(_rows_of(self._read(units), np.array(items)).to_pylist()) if units else []

    def _members(self, unit: int) -> Ints:
        return self.items[unit * ITEMS_PER_UNIT : (unit + 1) * ITEMS_PER_UNIT]

    def _units(self, items: Sequence[int]) -> set[int]:
        """Return the units that hold any of `items`, some of which may not be ours."""
        places = np.searchsorted(self.items, items).clip(max=len(self.items) - 1)
        return set((places[self.items[places] == items] // ITEMS_PER_UNIT).tolist())

    def _read(self, units: Sequence[int]) -> pa.Table:
        if self.results is None:
            return pa.concat_tables([self._unsaved[unit] for unit in units])
        return self.results.read(units)


def model_results(
    model: Model, out: Location | None, name: str, settings: Mapping[str, Any], *, version: int
) -> Results | None:
    """Open the results of a job that has no store, if there is a folder to save them in.

    As in `Context.results`, `settings` must hold everything that decides the values.
    """
    if out is None:
        return None
    key, origin = {**settings, "algorithm": version}, fingerprints_of(model.checkpoint)
    return Results.create(f"{out}/{name}-{digest([key, origin])[:12]}", key, origin)


def units_per_round(model: Model, item_bytes: int) -> int:
    """Return enough units to fill the devices that the model runs on, if memory allows."""
    wanted = _UNITS_PER_GPU if model.placement.device_type() == "cuda" else 1
    if (n_replicas := model.schedule.n_replicas) > 1:
        wanted *= _ROUNDS_PER_REPLICA * n_replicas
    affordable = int(_MEMORY_SHARE * free_memory()) // (item_bytes * ITEMS_PER_UNIT)
    return max(1, min(wanted, affordable))


def _rows_of(table: pa.Table, items: Ints) -> pa.Table:
    return table.filter(pc.is_in(table["item"], pa.array(items, table["item"].type)))


def stack_columns(parts: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Make one table from each item's arrays, which are broadcast against each other."""
    rows = [np.broadcast_arrays(*map(np.asarray, part.values())) for part in parts]
    columns = [np.concatenate([x.ravel() for x in column]) for column in zip(*rows, strict=True)]
    return pa.table(columns, names=list(parts[0]))
