"""Which prefixes' keys and values the stages hold between requests, and in which slots.

Only the bookkeeping is here. Every stage runs the same plans in the same order, so one account
serves them all.
"""

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tailrace.engine.request import Ints
from tailrace.engine.tree.forks import MARK_SHIFT, TOKEN_MASK, Forest
from tailrace.engine.tree.token_tree import sort_by_prefix


class _Link(NamedTuple):
    """Where a run of cached tokens begins."""

    parent: int  # the serial number of the token before it, or -1
    token: int
    mark: Hashable  # the edits on each of its tokens


class _CachedRun(NamedTuple):
    """Tokens that were cached together, each the parent of the next. Some may have gone since."""

    mark: Hashable
    tokens: Ints
    slots: Ints
    serials: Ints  # consecutive


class PrefixCache:
    """A trie of at most `capacity` tokens. The least recently used go first, leaves first.

    It works on runs of tokens, since a long prompt is looked up again by each of its requests.
    A token's serial number is never reused, so dropping it makes its children unreachable rather
    than wrong.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._runs: dict[_Link, _CachedRun] = {}
        self._link_at: dict[int, _Link] = {}  # by the slot of a run's first token
        self._clock = 0  # gives serial numbers and times of use
        # For each slot: its token's serial number or -1, how many blocks' keys and values it has,
        # and when it was last used.
        self._serials, self._depths, self._used = np.zeros((3, 0), np.int64)

    @property
    def n_tokens(self) -> int:
        return int(np.count_nonzero(self._serials >= 0))

    def find(self, forest: Forest) -> Ints:
        """The slot of each node, or -1 where it is not cached."""
        tree, found = forest.tree, np.full(len(forest.base_node), -1)
        if not self._runs:
            return found
        tokens, stops = tree.keys & TOKEN_MASK, _run_stops(forest)
        starts: list[int] = []  # the nodes from which each of `runs` was followed
        runs: list[_CachedRun] = []
        node = 0
        while node < len(found):
            link, offset, count = self._link(forest, node, found), 0, 0
            if (run := self._runs.get(link)) is None and link.parent >= 0:
                run = runs[bisect_right(starts, tree.parents.item(node)) - 1]
                offset = link.parent + 1 - run.serials.item(0)
            if run is not None and run.mark == link.mark:
                count = self._count_held(
                    run, offset, tokens[node : stops[bisect_right(stops, node)]]
                )
            if run is not None and count:
                found[node : node + count] = run.slots[offset : offset + count]
                starts.append(node)
                runs.append(run)
            node = node + count if count else tree.ends.item(node)
        return found

    def depths(self, slots: Ints) -> Ints:
        """How many blocks' keys and values each slot has. Slot -1 has none."""
        depths, is_slot = np.zeros_like(slots), slots >= 0
        depths[is_slot] = self._depths[slots[is_slot]]
        return depths

    def update(self, forest: Forest, found: Ints, kept: np.ndarray, depths: Ints) -> Ints:
        """Record that a plan computes nodes to `depths`. Gives the slot to save each in, or -1."""
        is_found = found >= 0
        if not (kept.any() or is_found.any()):
            return np.full(len(kept), -1)
        slots, new = found.copy(), np.flatnonzero(kept & ~is_found)
        if len(new):
            taken = self._take(len(new), in_use=found[is_found])
            self._add(forest, slots, new[: len(taken)], taken)
        self._forget(found[is_found & ~kept])
        slots[~kept] = -1
        leaves_first = slots[slots >= 0][::-1]
        self._used[leaves_first] = self._tick(len(leaves_first))
        return self._deepen(slots, depths)

    def _link(self, forest: Forest, node: int, slots: Ints) -> _Link:
        key, parent = forest.tree.keys.item(node), forest.tree.parents.item(node)
        serial = -1 if parent < 0 else self._serials.item(slots.item(parent))
        return _Link(serial, key & TOKEN_MASK, forest.marks[key >> MARK_SHIFT])

    def _count_held(self, run: _CachedRun, offset: int, tokens: Ints) -> int:
        """How many of the first `tokens` the run still has, from `offset` on."""
        if offset == len(run.tokens) or run.tokens.item(offset) != tokens.item(0):
            return 0
        own = slice(offset, min(offset + len(tokens), len(run.tokens)))
        same = run.tokens[own] == tokens[: own.stop - offset]
        same &= self._serials[run.slots[own]] == run.serials[own]
        return len(same) if same.all() else int(same.argmin())

    def _take(self, count: int, in_use: Ints) -> Ints:
        """Up to `count` slots: free ones, and then the oldest that the plan does not read."""
        if (lacking := count - (self.capacity - self.n_tokens)) > 0:
            may_go = self._serials >= 0
            may_go[in_use] = False
            others = np.flatnonzero(may_go)
            self._forget(others[self._used[others].argsort()[:lacking]])
        self._grow(min(self.n_tokens + count, self.capacity))
        return np.flatnonzero(self._serials < 0)[:count]

    def _grow(self, n_slots: int) -> None:
        if (more := n_slots - len(self._serials)) > 0:
            columns = [self._serials, self._depths, self._used]
            self._serials, self._depths, self._used = np.hstack([columns, np.full((3, more), -1)])

    def _add(self, forest: Forest, slots: Ints, nodes: Ints, taken: Ints) -> None:
        """Put the ascending `nodes` in the slots `taken`, and note those in `slots` [nodes]."""
        if not len(nodes):
            return
        serials, tokens = self._tick(len(nodes)), forest.tree.keys[nodes] & TOKEN_MASK
        slots[nodes], self._serials[taken], self._depths[taken] = taken, serials, 0
        breaks = (np.diff(nodes) != 1) | _ends_run(forest)[nodes[:-1]]
        for start, stop in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(nodes)]):
            link, own = self._link(forest, nodes.item(start), slots), slice(start, stop)
            # Copies, or one run that stays would keep the arrays of its whole plan.
            self._runs[link] = _CachedRun(
                link.mark, *(x[own].copy() for x in (tokens, taken, serials))
            )
            self._link_at[taken.item(start)] = link

    def _forget(self, slots: Ints) -> None:
        self._serials[slots] = -1
        for slot in self._link_at.keys() & slots.tolist():
            del self._runs[self._link_at.pop(slot)]

    def _deepen(self, slots: Ints, depths: Ints) -> Ints:
        """The slot of each node that is computed deeper than its slot has it, or -1."""
        deeper = (slots >= 0) & (depths > self.depths(slots))
        self._depths[slots[deeper]] = depths[deeper]
        return np.where(deeper, slots, -1)

    def _tick(self, count: int) -> Ints:
        self._clock += count
        return np.arange(self._clock - count, self._clock)


def _ends_run(forest: Forest) -> np.ndarray:
    """For each node but the last, whether the next is no child of it, or has other edits."""
    positions, marks = forest.tree.positions, forest.tree.keys >> MARK_SHIFT
    ends: np.ndarray = (positions[1:] != positions[:-1] + 1) | (marks[1:] != marks[:-1])
    return ends


def _run_stops(forest: Forest) -> list[int]:
    return [*(np.flatnonzero(_ends_run(forest)) + 1).tolist(), len(forest.base_node)]


def worth_keeping(sequences: Sequence[Ints], requests: Ints, *, users: int = 8) -> Ints:
    """`Request.keep` for sequences that will be run in the numbered `requests`.

    A prefix is kept while a later request needs it, if at least `users` sequences have it: an
    instruction or a few-shot block is, and a question that happens to be asked twice is not.
    """
    keep = np.zeros(len(sequences), np.int64)
    if len(sequences) < users:
        return keep
    order, shared = sort_by_prefix(sequences)
    # What each run of `users` neighbours shares, and then the best run that each sequence is in.
    common = sliding_window_view(np.array(shared[1:]), users - 1).min(axis=1)
    popular = sliding_window_view(np.pad(common, users - 1), users).max(axis=1)
    times = requests[order].tolist()
    before = _shared_with_later(shared, times)
    after = _shared_with_later([0, *shared[:0:-1]], times[::-1])[::-1]
    keep[order] = np.minimum(popular, np.maximum(before, after))
    return keep


def _shared_with_later(shared: list[int], times: list[int]) -> list[int]:
    """For each sorted sequence, what it shares with the nearest one before it that runs later."""
    result: list[int] = []
    later: list[int] = []
    for rank, (length, time) in enumerate(zip(shared, times, strict=True)):
        while later and times[later[-1]] <= time:
            length = min(length, result[later.pop()])
        result.append(length)
        later.append(rank)
    return result
