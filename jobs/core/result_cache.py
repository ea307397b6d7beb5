"""Per-item results, computed a round of items at a time and committed through the runner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from tailrace.engine.model import Model
from tailrace.engine.request import Ints
from tailrace.jobs.core.runner import run_units
from tailrace.jobs.core.scoring import on_gpu
from tailrace.store.results import Results

ITEMS_A_UNIT = 16
# The units that one device takes at a time: a stage's passes are batched across them.
_UNITS_A_ROUND = {False: 1, True: 16}

Compute: TypeAlias = Callable[[list[int]], pa.Table]


class ResultCache:
    """Tables with an `item` column, for the ascending `items`. Without `results`, in memory."""

    def __init__(self, results: Results | None, items: Ints) -> None:
        self.results, self.items = results, items
        self.path = None if results is None else results.path
        self.done = set() if results is None else results.committed()
        self._unsaved: dict[int, pa.Table] = {}

    @property
    def units(self) -> range:
        return range(-(-len(self.items) // ITEMS_A_UNIT))

    @property
    def complete(self) -> bool:
        return self.done.issuperset(self.units)

    def fill(self, compute: Compute, model: Model, label: str) -> pa.Table:
        """Every item's rows, computed where they are not saved."""
        self.compute(compute, model, label)
        return self._read(self.units)

    def compute(self, compute: Compute, model: Model, label: str) -> None:
        """Call `compute` for the items that have no commit, and commit them."""

        def work(units: Iterator[int]) -> Iterator[int]:
            devices = model.placement.replicas or max(1, torch.cuda.device_count())
            size = _UNITS_A_ROUND[on_gpu(model)] * (1 if devices == 1 else 4 * devices)
            while some := list(islice(units, size)):
                items = np.concatenate([self._members(unit) for unit in some]).tolist()
                self.commit(items, compute(items))
                yield from some

        sizes = [len(self._members(unit)) for unit in self.units]
        run_units(self.units, done=self.done, work=work, label=label, sizes=sizes, unit="items")

    def commit(self, items: Sequence[int], table: pa.Table) -> None:
        """Save the rows of `items`, which must make up whole units."""
        for unit in sorted(self._units(items) - self.done):
            part = _only(table, self._members(unit))
            if self.results is None:
                self._unsaved[unit] = part
            else:
                self.results.commit(unit, part)
            self.done.add(unit)

    def find(self, items: Sequence[int]) -> list[dict[str, Any]]:
        """The committed rows of any of `items`."""
        units = sorted(self._units(items) & self.done)
        return list(_only(self._read(units), np.array(items)).to_pylist()) if units else []

    def _members(self, unit: int) -> Ints:
        return self.items[unit * ITEMS_A_UNIT : (unit + 1) * ITEMS_A_UNIT]

    def _units(self, items: Sequence[int]) -> set[int]:
        places = np.searchsorted(self.items, items).clip(max=len(self.items) - 1)
        return set((places[self.items[places] == items] // ITEMS_A_UNIT).tolist())

    def _read(self, units: Sequence[int]) -> pa.Table:
        if self.results is None:
            return pa.concat_tables([self._unsaved[unit] for unit in units])
        return self.results.read(units)


def _only(table: pa.Table, items: Ints) -> pa.Table:
    return table.filter(pc.is_in(table["item"], pa.array(items, table["item"].type)))


def stack_columns(parts: Sequence[Mapping[str, Any]]) -> pa.Table:
    """One table from each item's arrays. A single value stands for a whole column."""
    rows = [np.broadcast_arrays(*map(np.asarray, part.values())) for part in parts]
    columns = [np.concatenate([x.ravel() for x in column]) for column in zip(*rows, strict=True)]
    return pa.table(columns, names=list(parts[0]))
