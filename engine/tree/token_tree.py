"""The token tree: each distinct prefix of some sequences is one node."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tailrace.engine.request import Ints


@dataclass(frozen=True)
class Tree:
    """Nodes are numbered depth first, so node i's subtree is the range from i to `ends[i]`.

    Siblings are in the order of their keys.
    """

    keys: Ints  # [nodes]
    positions: Ints  # [nodes]
    parents: Ints  # [nodes], -1 at position 0
    ends: Ints  # [nodes]
    paths: list[Ints]  # each sequence's nodes

    @classmethod
    def of(cls, sequences: Sequence[Ints]) -> "Tree":
        order, shared = sort_by_prefix(sequences)
        size = sum(map(len, sequences)) - sum(shared)
        keys, positions, parents, ends = np.empty((4, size), np.int64)
        path = np.empty(0, np.int64)
        paths = [path] * len(sequences)
        start = 0
        for index, common in zip(order, shared, strict=True):
            sequence = sequences[index]
            stop = start + len(sequence) - common
            paths[index] = path = np.concatenate([path[:common], np.arange(start, stop)])
            if stop > start:
                keys[start:stop] = sequence[common:]
                positions[start:stop] = np.arange(common, len(sequence))
                parents[start] = path[common - 1] if common else -1
                parents[start + 1 : stop] = path[common:-1]
                ends[path] = start = stop
        return cls(keys, positions, parents, ends, paths)

    def subtree_max(self, values: Ints) -> Ints:
        """For each node, the largest of `values` over itself and its descendants."""
        result = values.copy()
        nodes = np.arange(len(values))
        for value in np.unique(values)[1:]:
            count = np.concatenate([[0], np.cumsum(values == value)])
            result[count[self.ends] > count[nodes]] = value
        return result


def sort_by_prefix(sequences: Sequence[Ints]) -> tuple[list[int], list[int]]:
    """The sequences' lexical order, and how many tokens each shares with the one before it."""
    kind = np.result_type(np.int32, *{sequence.dtype for sequence in sequences}).newbyteorder(">")
    keys = [sequence.astype(kind).tobytes() for sequence in sequences]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    shared = [_shared_bytes(keys[a], keys[b]) // kind.itemsize for a, b in pairwise(order)]
    return order, [0, *shared][: len(order)]


def _shared_bytes(one: bytes, other: bytes) -> int:
    """On short sequences this is quicker than the calls that NumPy would need."""
    length = min(len(one), len(other))
    difference = int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])
    return length - (difference.bit_length() + 7) // 8
