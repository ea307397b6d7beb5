"""The token tree: each distinct prefix of some sequences is one node."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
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
    token_nodes: Ints  # the node of each token of each sequence, one sequence after another
    starts: Ints  # [sequences + 1]: where each sequence begins in `token_nodes`

    @classmethod
    def of(cls, sequences: Sequence[Ints]) -> "Tree":
        order, shared = sort_by_prefix(sequences)
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        starts = np.concatenate([[0], lengths.cumsum()])
        # In lexical order, each sequence adds a node for every token after those that it shares.
        firsts, common = starts[order], np.array(shared, np.int64)
        added = lengths[order] - common
        stops = added.cumsum()
        positions = runs(common, added)
        tokens = firsts.repeat(added) + positions

        token_nodes, ends = np.empty(starts[-1], np.int64), stops.repeat(added)
        token_nodes[tokens] = np.arange(len(tokens))
        pairs = zip(pairwise(firsts.tolist()), shared[1:], stops[1:].tolist(), strict=True)
        for (before, first), count, stop in pairs:
            if count:
                token_nodes[first : first + count] = prefix = token_nodes[before : before + count]
                ends[prefix] = stop
        keys = np.concatenate([np.empty(0, np.int64), *sequences])[tokens]
        parents = np.where(positions > 0, token_nodes[tokens - 1], -1)
        return cls(keys, positions, parents, ends, token_nodes, starts)

    @cached_property
    def paths(self) -> list[Ints]:
        """Each sequence's nodes."""
        return [self.token_nodes[start:stop] for start, stop in pairwise(self.starts.tolist())]

    def subtree_max(self, values: Ints) -> Ints:
        """For each node, the largest of `values` over itself and its descendants."""
        result = values.copy()
        count = np.zeros(len(values) + 1, np.int64)  # of the nodes before each that have a value
        for value in distinct(values)[1:]:
            (values == value).cumsum(out=count[1:])
            result[count[self.ends] > count[:-1]] = value
        return result


def distinct(layers: Ints) -> list[int]:
    """The values that occur, ascending. None is below -1, so counting is quicker than sorting."""
    return list((np.bincount(layers + 1).nonzero()[0] - 1).tolist())


def runs(starts: Ints, counts: Ints) -> Ints:
    """`range(start, start + count)` for each start and count, one after another."""
    offsets: Ints = (starts + counts - counts.cumsum()).repeat(counts)
    offsets += np.arange(len(offsets))
    return offsets


def sort_by_prefix(sequences: Sequence[Ints]) -> tuple[list[int], list[int]]:
    """The sequences' lexical order, and how many tokens each shares with the one before it."""
    kind = np.result_type(np.int32, *{sequence.dtype for sequence in sequences}).newbyteorder(">")
    # Big-endian, so that bytes sort as the numbers do.
    keys = [sequence.astype(kind).tobytes() for sequence in sequences]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    shared = [_shared_bytes(keys[a], keys[b]) // kind.itemsize for a, b in pairwise(order)]
    return order, [0, *shared][: len(order)]


def _shared_bytes(one: bytes, other: bytes) -> int:
    """On short sequences this is quicker than the calls that NumPy would need."""
    length = min(len(one), len(other))
    difference = int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])
    return length - (difference.bit_length() + 7) // 8
