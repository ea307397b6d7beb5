"""The edits that reach new tokens. Rows that have the same ones are in one condition."""

from collections.abc import Collection, Hashable, Mapping
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.engine.anatomy.model_sites import ModelSites
from tailrace.engine.changes import Change
from tailrace.engine.decode.rows import Row
from tailrace.engine.sites import Site

UNEDITED = 0
# Conditions that no row is in are kept up to this number, since forgetting one costs every graph.
_MOST_KEPT = 64


class _Operation(NamedTuple):
    change: Change
    donor: Tensor | None  # [1, *shape]


class Steering:
    """The conditions of one stage's rows, by number."""

    def __init__(self, sites: ModelSites, device: torch.device) -> None:
        self.sites, self.device = sites, device
        self.at: dict[Site, dict[int, list[_Operation]]] = {}  # by site, and then by condition
        self.version = 0  # it changes whenever `at` does
        self._numbers: dict[Hashable, int] = {}
        self._unused_numbers = count(UNEDITED + 1)

    @property
    def calls_functions(self) -> bool:
        """Whether an edit runs the user's own code, which no graph may record."""
        lists = (each for conditions in self.at.values() for each in conditions.values())
        return any(operation.change.fn is not None for each in lists for operation in each)

    def condition(self, row: Row, donors: Mapping[tuple[Site, int], Tensor]) -> int:
        """The row's condition. `donors` has its prompt's unedited rows, by site and position."""
        edits = [edit for edit in row.edits if edit.reaches_new_tokens]
        if not edits:
            return UNEDITED
        has_donor = any(edit.donor is not None for edit in edits)
        key = *(edit.uid for edit in edits), row.prompt.tobytes() if has_donor else None
        if key not in self._numbers:
            self._numbers[key] = number = next(self._unused_numbers)
            self.version += 1
            for site, edit, change in self.sites.bind(edits):
                # A donor is missing only at another stage's site, which is never visited here.
                donor = None if edit.donor is None else donors.get((site, edit.donor))
                operation = _Operation(change.to(self.device), donor)
                self.at.setdefault(site, {}).setdefault(number, []).append(operation)
        return self._numbers[key]

    def forget_all_but(self, in_use: Collection[int]) -> None:
        """Drop the other conditions, if they have become many."""
        if len(self._numbers) <= max(_MOST_KEPT, len(in_use)):
            return
        self.version += 1
        self._numbers = {key: number for key, number in self._numbers.items() if number in in_use}
        self.at = {
            site: kept
            for site, conditions in self.at.items()
            if (kept := {number: conditions[number] for number in conditions if number in in_use})
        }

    def apply_by_mask(self, site: Site, rows: Tensor, conditions: Tensor) -> Tensor:
        """Edit `rows` by their `conditions` [rows], with shapes that suit a graph."""
        for number, operations in self.at.get(site, {}).items():
            chosen = (conditions == number).view(-1, *[1] * (rows.ndim - 1))
            rows = torch.where(chosen, _changed(rows, operations), rows)
        return rows

    def apply_by_index(self, site: Site, rows: Tensor, members: Mapping[int, Tensor]) -> Tensor:
        """The same, given each condition's rows. An edit then sees no row but its own."""
        edited = rows
        for number, operations in self.at.get(site, {}).items():
            if (own := members.get(number)) is None:
                continue
            if len(own) == len(rows):  # a copy, since what replaces a row is the edit's own vector
                return _changed(rows, operations).clone(memory_format=torch.contiguous_format)
            edited = rows.clone() if edited is rows else edited
            edited.index_copy_(0, own, _changed(rows.index_select(0, own), operations))
        return edited


def _changed(rows: Tensor, operations: list[_Operation]) -> Tensor:
    for change, donor in operations:
        rows = change.apply(rows, None, donor)
    return rows
