"""Which slots of the KV pool the running sequences hold. No tensor work happens here."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tailrace.engine.request import Ints
from tailrace.engine.tree.forks import Forest
from tailrace.engine.tree.prefix_cache import PrefixCache
from tailrace.engine.tree.token_tree import sort_by_prefix

# What a shared run costs, as the number of keys that one row reads in that time: for its own
# calls, and for joining each of its rows to that row's other keys.
_KEYS_PER_RUN, _KEYS_PER_ROW = 256, 20


class Placed(NamedTuple):
    """Where the prompts of one plan have their keys and values."""

    forest: Forest
    slots: Ints  # [nodes]
    is_new: np.ndarray  # [nodes]: whether the plan is the first to have it


class HeldSlots(PrefixCache):
    """A prefix cache that evicts nothing: a slot is free once nobody holds it.

    A planner uses it as its cache, and so computes only the tokens that no held prompt has.
    """

    placed: Placed  # by the last plan

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._holders = np.zeros(0, np.int32)  # how many hold each slot that was ever taken
        self._of_last_plan = np.zeros(0, np.int64)

    @property
    def n_free(self) -> int:
        return self.capacity - int(np.count_nonzero(self._holders))

    def room(self, present: int) -> int:
        """How many slots a pool of `present` must have. It doubles, since a move is costly."""
        needed = len(self._holders)
        return present if needed <= present else max(needed, min(2 * present, self.capacity))

    def take(self, count: int) -> Ints:
        """Hold the lowest free slots, so that the pool stays small and runs stay consecutive."""
        if (lacking := count - int(np.count_nonzero(self._holders == 0))) > 0:
            self._holders = np.pad(self._holders, (0, lacking))
            self._grow(len(self._holders))
        slots = np.flatnonzero(self._holders == 0)[:count]
        self.hold(slots)
        return slots

    def hold(self, slots: Ints) -> None:
        """Add one holder to each of these distinct slots."""
        self._holders[slots] += 1

    def release(self, slots: Ints) -> None:
        """Take one holder from each of these distinct slots."""
        self._holders[slots] -= 1
        self._forget(slots[self._holders[slots] == 0])

    def release_last_plan(self) -> None:
        """Its nodes are held until the next is made, which so finds a system message still here."""
        self.release(self._of_last_plan)
        self._of_last_plan = self._of_last_plan[:0]

    def count_fitting(self, forest: Forest, new_tokens: Sequence[int]) -> int:
        """How many of the forest's first sequences fit, each with room for its new tokens."""
        counted = self.find(forest) >= 0
        free = self.n_free
        for number, (path, count) in enumerate(zip(forest.tree.paths, new_tokens, strict=False)):
            free -= count
            for nodes in (path, forest.base_node[path]):
                free -= int(np.count_nonzero(~counted[nodes]))
                counted[nodes] = True
            if free < 0:
                return number
        return len(new_tokens)

    def update(self, forest: Forest, found: Ints, kept: np.ndarray, depths: Ints) -> Ints:
        """Give every node a slot. Returns the slot to save each in, or -1."""
        slots, is_new = found.copy(), found < 0
        nodes = np.flatnonzero(is_new)
        self._add(forest, slots, nodes, self.take(len(nodes)))
        saves = self._deepen(slots, depths)
        self.hold(slots[~is_new])
        self.release_last_plan()
        self._of_last_plan, self.placed = slots, Placed(forest, slots, is_new)
        return saves


class SharedRun(NamedTuple):
    """Positions at which several prompts have the same slots."""

    rows: list[int]
    positions: slice
    level: int  # how many runs those rows have before it


def shared_runs(prompt_slots: Sequence[Ints]) -> Iterator[SharedRun]:
    """The runs that are worth reading once for all their rows. A row's runs come in order."""
    order, shared = sort_by_prefix(prompt_slots)
    # Each span of `order` is a subtree. What is too short for its parent begins its own run.
    spans = [(0, len(order), 0, 0)]
    while spans:
        first, end, start, level = spans.pop()
        if end - first < 2:
            continue
        stop = min(shared[first + 1 : end])
        if (end - first - 1) * (stop - start) >= _KEYS_PER_RUN + (end - first) * _KEYS_PER_ROW:
            yield SharedRun(order[first:end], slice(start, stop), level)
            start, level = stop, level + 1
        cuts = [place for place in range(first + 1, end) if shared[place] == stop]
        spans += [(*span, start, level) for span in pairwise([first, *cuts, end])]
