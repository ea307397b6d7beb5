"""Which prefixes' keys and values the stages hold between requests, and in which slots.

Only the bookkeeping is here. Every stage runs the same plans in the same order, so one account
serves them all.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tailrace.engine.request import Ints
from tailrace.engine.tree.forks import MARK_SHIFT, TOKEN_MASK, Forest
from tailrace.engine.tree.token_tree import sort_by_prefix


@dataclass(eq=False, slots=True)
class CacheEntry:
    """One token whose keys and values are in the pool."""

    key: Hashable
    slot: int
    depth: int = 0  # it has the keys and values of this many blocks


class PrefixCache:
    """A trie of at most `capacity` tokens. The least recently used go first, leaves first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        # By (parent entry, token, mark), oldest first. Dropping a parent makes its children
        # unreachable rather than wrong, since an entry is never reused.
        self._entries: dict[Hashable, CacheEntry] = {}
        self._free: list[int] = []

    def find(self, forest: Forest) -> dict[int, CacheEntry]:
        """The entry of each node that is cached, in the order of the nodes."""
        found: dict[int, CacheEntry] = {}
        node, ends = 0, forest.tree.ends
        while self._entries and node < len(ends):
            if entry := self._entries.get(node_key(forest, node, found)):
                found[node] = entry
            node = node + 1 if entry else ends.item(node)
        return found

    def update(
        self, forest: Forest, found: dict[int, CacheEntry], kept: np.ndarray, depths: Ints
    ) -> Ints:
        """Record that a plan computes nodes to `depths`. Gives the slot to save each in, or -1."""
        saves = np.full(len(kept), -1)
        used = {node: self._entries.pop(entry.key) for node, entry in found.items()}
        # A slot that this plan reads is in neither `_free` nor `_entries`, so it is not given out.
        for node in np.flatnonzero(kept).tolist():
            parent = forest.tree.parents.item(node)
            if node not in used and (parent < 0 or parent in used):
                slot = self._take_slot(len(used))
                if slot is None:
                    continue
                used[node] = CacheEntry(node_key(forest, node, used), slot)
            if node in used and depths.item(node) > used[node].depth:
                saves[node], used[node].depth = used[node].slot, depths.item(node)
        for node in sorted(used, reverse=True):
            if kept[node]:
                self._entries[used[node].key] = used[node]
            else:
                self._free.append(used[node].slot)
        return saves

    def _take_slot(self, in_use: int) -> int | None:
        if self._free:
            return self._free.pop()
        if (slot := len(self._entries) + in_use) < self.capacity:
            return slot
        return self._entries.pop(next(iter(self._entries))).slot if self._entries else None


def node_key(forest: Forest, node: int, entries: dict[int, CacheEntry]) -> Hashable:
    """What names a node's entry: its parent's entry, its token and its edits."""
    key = forest.tree.keys.item(node)
    parent = entries.get(forest.tree.parents.item(node))
    return parent, key & TOKEN_MASK, forest.marks[key >> MARK_SHIFT]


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
