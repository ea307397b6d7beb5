"""A plan's token tree as vLLM runs it: one prompt for each leaf."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tailrace.engine.request import Ints
from tailrace.engine.tree.plan import Plan


class Chunk(NamedTuple):
    """Consecutive tokens of one leaf's prompt, as they lie in one of vLLM's batches."""

    leaf: int
    position: int  # of the first, in the prompt
    row: int  # of the first, in the batch
    length: int


class Branches:
    """Nodes are numbered depth first, so each leaf ends a run of nodes that no earlier leaf has.

    That run is the leaf's branch, and its rows are read from that leaf's prompt alone. What lies
    before a branch's first wanted row may come from vLLM's prefix cache, which gives no rows.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.stops = np.flatnonzero(plan.ends == np.arange(1, len(plan.ends) + 1)) + 1
        self.starts = np.concatenate([[0], self.stops])[:-1]
        self.taps: Ints = next(iter(plan.taps.values()), plan.logit_nodes)  # alike at every layer
        self.wanted = np.zeros(len(plan.ends), bool)
        self.wanted[self.taps] = self.wanted[plan.target_nodes] = True

    def prompts(self) -> Iterator[tuple[list[int], int]]:
        """Each leaf's tokens, and how many of them the prefix cache may supply."""
        tokens: list[int] = []
        for start, stop in zip(self.starts, self.stops, strict=True):
            shared = int(self.plan.positions[start])
            tokens = tokens[:shared] + self.plan.tokens[start:stop].tolist()
            yield tokens, shared + int(self.wanted[start:stop].argmax())

    def rows(self, chunks: list[Chunk]) -> Ints:
        """Each node's row in a batch, or -1."""
        rows = np.full(len(self.wanted), -1)
        for leaf, position, row, length in chunks:
            start = self.starts[leaf]
            node = start + position - self.plan.positions[start]  # of the chunk's first row
            nodes = np.arange(max(node, start), min(node + length, self.stops[leaf]))
            rows[nodes] = row + nodes - node
        return rows
