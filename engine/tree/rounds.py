"""A request's edits, gathered so that a site takes one operation for all forks that are alike.

A token's first edit at a site is in a round of order 0, its second in one of order 1, and so on.
A sweep of thousands of replacements is thus one round, with one table of values.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from tailrace.engine.changes import Change, stack_changes
from tailrace.engine.request import Ints
from tailrace.engine.sites import Site

# One edit of one node: a change, and its entry in the tables or else the node of its donor.
NodeEdit: TypeAlias = tuple[Change, int]


class BySite(NamedTuple):
    """Nodes, each with a number, in a list for each of some sites, one list after another."""

    sites: list[Site]
    lists: Ints  # for each node, its site's place in `sites`; ascending
    nodes: Ints
    numbers: Ints

    @classmethod
    def of(cls, pairs: Mapping[Site, list[tuple[int, int]]]) -> Self:
        """From each site's (node, number) pairs."""
        rows = [(place, *pair) for place, own in enumerate(pairs.values()) for pair in own]
        return cls(list(pairs), *np.array(rows, np.int64).reshape(-1, 3).T)

    def select(self, which: np.ndarray) -> "BySite":
        return BySite(self.sites, self.lists[which], self.nodes[which], self.numbers[which])


class Round(NamedTuple):
    """One change, and the nodes that take it, each with its entry in the change's tables."""

    change: Change
    targets: BySite
    donors: BySite | None  # for a donor's edit: the node that fills each entry

    def of_nodes(self, wanted: np.ndarray) -> "Round":
        """The same for the nodes where the mask `wanted` is true."""
        return self._replace(targets=self.targets.select(wanted[self.targets.nodes]))


def rounds_of(edits: Mapping[tuple[Site, int], list[NodeEdit]]) -> list[Round]:
    """From the edits of each (site, node) in their order. Rounds are applied as they are listed."""
    gathering: dict[tuple[int, Hashable], _Gathering] = defaultdict(_Gathering)
    kinds: dict[Change, Hashable] = {}
    for (site, node), own in edits.items():
        for order, (change, entry) in enumerate(own):
            if (kind := kinds.get(change)) is None:
                kind = kinds[change] = _kind(change)
            key = (kind, site) if change.kind == "donor" else kind
            gathering[order, key].add(site, node, change, entry)
    return [gathering[key].round() for key in sorted(gathering, key=lambda key: key[0])]


def _kind(change: Change) -> Hashable:
    """What is equal for changes whose tables can be stacked."""
    if change.values is None or change.kind == "project_out":
        return change
    return change.kind, change.values.shape[1:], change.units is not None and change.units.shape[1]


class _Gathering:
    """A round as it is being made. Each change's tables are in it once."""

    def __init__(self) -> None:
        self.offsets: dict[Change, int] = {}
        self.entries = 0
        self.targets: dict[Site, list[tuple[int, int]]] = defaultdict(list)
        self.donors: dict[int, int] = {}  # each one's entry

    def add(self, site: Site, node: int, change: Change, entry: int) -> None:
        if change not in self.offsets:
            self.offsets[change] = self.entries
            self.entries += change.entries
        if change.kind == "donor":
            entry = self.donors.setdefault(entry, len(self.donors))
        self.targets[site].append((node, self.offsets[change] + entry))

    def round(self) -> Round:
        donors = None
        if self.donors:
            [site] = self.targets
            donors = BySite.of({site: list(self.donors.items())})
        return Round(stack_changes(list(self.offsets)), BySite.of(self.targets), donors)
