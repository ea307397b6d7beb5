"""Which rows of a batch are edited and read at each site.

At a layer, a hook sees all of the batch's rows. Inside a block it sees those of one step.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from tailrace.engine.request import Ints
from tailrace.engine.sites import Site
from tailrace.engine.tree.indices import NO_MOVES, MoveLists, Moves, columns_of
from tailrace.engine.tree.plan import Plan
from tailrace.engine.tree.rounds import BySite


class Rows(NamedTuple):
    """The rows that some sites' hooks are shown."""

    # Each site's line in `row_of`. A site that these hooks do not serve is absent.
    lines: dict[Site, int]
    row_of: Ints  # [lines, nodes]: the row of each node from `first_node` on, or -1
    first_node: int
    is_whole: bool  # whether the batch has every node of its plan
    spare: int  # the row that padding writes to
    padded: bool
    only_edited: Sequence[Site] = ()  # the sites that another stage reads
    shift: int = 0  # how many spare rows are put before the others while they are edited

    def of(self, lines: Ints | int, nodes: Ints) -> Ints:
        """Each node's row, or -1."""
        places, width = nodes - self.first_node, self.row_of.shape[1]
        if self.is_whole:
            return cast(Ints, self.row_of[lines, places])
        is_ours = (places >= 0) & (places < width)
        return np.where(is_ours, self.row_of[lines, places * is_ours], -1)


class SiteMoves:
    """The moves of the hooks that see `rows`. `add` takes (name, lists, spare), and pads them."""

    def __init__(
        self,
        plan: Plan,
        rows: Rows,
        spare_tap: int,
        add: Callable[[str, MoveLists | None, int], Moves],
    ) -> None:
        self.rows = rows
        # For each of the plan's rounds: from its entries to rows, and from donors' rows to entries.
        self.edits: list[Moves] = []
        self.donors: list[Moves] = []
        for number, (_, targets, donors) in enumerate(plan.changes.rounds):
            lists = self._lists(targets)
            if lists and rows.shift:
                lists = lists._replace(targets=lists.targets + rows.shift)
            self.edits.append(add(f"round {number}", lists, rows.spare))
            lists = self._lists(donors) if donors else None
            self.donors.append(add("donors", lists and lists.reversed(), 0))

        sharing = defaultdict(list)
        for site, nodes in plan.taps.items():
            if site in rows.lines and site not in rows.only_edited:
                sharing[id(nodes), rows.lines[site]].append(site)
        groups = [tuple(sites) for sites in sharing.values()]
        tapped = [plan.taps[sites[0]] for sites in groups]
        found = [rows.of(line, nodes) for (_, line), nodes in zip(sharing, tapped, strict=True)]
        reads = in_batch(groups, found)
        if reads and plan.pools is not None:
            reads = reads._replace(targets=plan.pools[reads.targets])
        self.reads, self.gradients = add("reads", reads, spare_tap), NO_MOVES
        if plan.gradients:  # a base's gradient would mix those of its forks
            pairs = zip(tapped, found, strict=True)
            forks = [np.where(plan.fork_layer[nodes] >= 0, own, -1) for nodes, own in pairs]
            self.gradients = add("gradients", in_batch(groups, forks), spare_tap)

    def uses(self, site: Site) -> bool:
        """Whether any of these rows is edited or read there."""
        return any(site in moves for moves in (self.reads, *self.edits, *self.donors))

    def _lists(self, by_site: BySite) -> MoveLists | None:
        """From each number to its node's row, for the nodes that have one."""
        sites, lists, nodes, numbers = by_site
        lines = np.array([self.rows.lines.get(site, -1) for site in sites])[lists]
        rows = self.rows.of(lines, nodes)
        if not (here := (rows >= 0) & (lines >= 0)).any():
            return None
        counts = np.bincount(lists[here])
        present = counts.nonzero()[0]
        names = [(sites[place],) for place in present.tolist()]
        return MoveLists(names, counts[present], numbers[here], rows[here])


def in_batch(sites: Sequence[Sequence[Site]], rows: list[Ints]) -> MoveLists | None:
    """From each list of `rows`, in which -1 is another batch's: ours, and their places in it."""
    if not rows:
        return None
    stacked = np.array(rows)
    ours = stacked >= 0
    counts, places = columns_of(ours)
    return MoveLists(sites, counts, stacked[ours], places)
