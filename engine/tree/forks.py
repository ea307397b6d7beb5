"""Edited sequences as branches of the token tree.

An edit is part of a token's identity: a key is the token id plus a mark for the edits on it. So an
edited sequence branches from its unedited base, and sorts after it. Below its first edited layer,
the fork layer, it equals the base. Its rows therefore start there, as copies of the base's.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edits import Edit, SiteEdit
from tailrace.engine.request import Ints
from tailrace.engine.tree.token_tree import Tree, runs

MARK_SHIFT = 32
TOKEN_MASK = (1 << MARK_SHIFT) - 1
_NONE = np.empty(0, np.int64)

# For each edited position: its edits in order, each with the row of its vector.
_Places: TypeAlias = dict[int, list[tuple[Edit, int]]]


class Updates(NamedTuple):
    """At `layers[i]`, the residual of `nodes[i]` takes `sources[i]`. They are sorted by layer."""

    layers: Ints
    nodes: Ints
    sources: Ints

    @classmethod
    def of(cls, sources: Mapping[tuple[int, int], int]) -> Self:
        """From the source of each (layer, node)."""
        if not sources:
            return cls(_NONE, _NONE, _NONE)
        rows = sorted((layer, node, source) for (layer, node), source in sources.items())
        return cls(*np.array(rows, np.int64).reshape(-1, 3).T)

    def select(self, which: np.ndarray) -> "Updates":
        return Updates(self.layers[which], self.nodes[which], self.sources[which])


class Changes(NamedTuple):
    """What happens to residuals. Within a layer it happens in this order."""

    copies: Updates  # from unedited nodes: a fork's base, or a donor
    replacements: Updates  # from rows of `vectors`
    additions: Updates  # of rows of `vectors`
    vectors: Tensor  # float32 [rows, d_model], or empty

    def of_nodes(self, wanted: np.ndarray) -> "Changes":
        """The changes to the nodes where the mask `wanted` is true."""
        copies, replacements, additions = (
            updates.select(wanted[updates.nodes]) if len(updates.nodes) else updates
            for updates in (self.copies, self.replacements, self.additions)
        )
        return Changes(copies, replacements, additions, self.vectors)


class _Fork(NamedTuple):
    sequence: int
    base: int  # the number of its unedited sequence in the tree
    layer: int
    places: _Places


@dataclass(frozen=True)
class Forest:
    """The tree of some sequences, edited and not. The tree's first sequences are those given."""

    tree: Tree
    marks: list[Hashable]  # what a key's mark stands for; the same in every request
    fork_layer: Ints  # [nodes], -1 where unedited
    base_node: Ints  # [nodes]: the same token with no edits, so itself where unedited
    changes: Changes

    @classmethod
    def of(
        cls, sequences: Sequence[Ints], lengths: Ints, edits: Mapping[int, Sequence[Edit]]
    ) -> Self:
        """Only the first `lengths` tokens of each sequence are wanted."""
        keys = [ids[:length] for ids, length in zip(sequences, lengths.tolist(), strict=True)]
        marks: dict[Hashable, int] = {(): 0}
        bases: dict[int, int] = {}  # by a sequence's identity, since a sweep forks one many times
        forks = []
        for index, own in edits.items():
            sequence, length = sequences[index], len(keys[index])
            if not (places := _places(own, len(sequence), length)):
                continue
            layer = min(edit.layer for here in places.values() for edit, _ in here)
            keys[index] = marked = keys[index].copy()
            for position, here in places.items():
                mark = (layer, *[_identity(edit, row, sequence) for edit, row in here])
                number = marks.setdefault(mark, len(marks))
                marked[position] = marked.item(position) | number << MARK_SHIFT
            if (base := bases.setdefault(id(sequence), len(keys))) == len(keys):
                keys.append(sequence[:0])
            needed = max(length, len(keys[base]), *((edit.donor or 0) + 1 for edit in own))
            keys[base] = sequence[:needed]
            forks.append(_Fork(index, base, layer, places))
        tree = Tree.of(keys)
        fork_layer, base_node = _link_to_bases(tree, forks)
        return cls(
            tree, list(marks), fork_layer, base_node, _changes(tree, forks, fork_layer, base_node)
        )


def _places(edits: Sequence[Edit], whole: int, wanted: int) -> _Places:
    """Where `edits` fall among the first `wanted` tokens of a sequence of `whole`."""
    places = defaultdict(list)
    for edit in edits:
        shape = () if edit.vector is None else tuple(edit.vector.shape[-1:])
        bound = SiteEdit(edit.layer, edit, edit.change(edit.layer, shape))
        for position, row in bound.rows_by_position(whole).items():
            if position < wanted:
                places[position].append((edit, row))
    return places


def _identity(edit: Edit, row: int, sequence: Ints) -> Hashable:
    if edit.donor is None:
        return edit.uid, row
    return edit.layer, sequence[: edit.donor + 1].tobytes()


def _link_to_bases(tree: Tree, forks: list[_Fork]) -> tuple[Ints, Ints]:
    """Each node's fork layer and base node. A fork begins at its first edited position."""
    fork_layer, base_node = np.full(len(tree.keys), -1), np.arange(len(tree.keys))
    if forks:
        rows = [(fork.sequence, fork.base, fork.layer, min(fork.places)) for fork in forks]
        sequences, bases, layers, firsts = np.array(rows).T
        counts = tree.starts[sequences + 1] - tree.starts[sequences] - firsts
        nodes = tree.token_nodes[runs(tree.starts[sequences] + firsts, counts)]
        fork_layer[nodes] = layers.repeat(counts)
        base_node[nodes] = tree.token_nodes[runs(tree.starts[bases] + firsts, counts)]
    return fork_layer, base_node


def _changes(tree: Tree, forks: list[_Fork], fork_layer: Ints, base_node: Ints) -> Changes:
    """Each node's edits at a layer, folded into a copy or a replacement and then one addition."""
    vectors, node_at, starts = _Vectors(), tree.token_nodes.item, tree.starts.item
    donors: dict[tuple[int, int], int] = {}  # each by (layer, node)
    replaced: dict[tuple[int, int], int] = {}
    added: dict[tuple[int, int], int] = {}
    seen = set()  # sequences with the same edits share nodes
    for fork in forks:
        for position, here in fork.places.items():
            if (node := node_at(starts(fork.sequence) + position)) in seen:
                continue
            seen.add(node)
            for edit, row in here:
                place = edit.layer, node
                if edit.add is not None:
                    added[place] = vectors.sum(added.get(place), vectors.number(edit, row))
                    continue
                for overwritten in (donors, replaced, added):
                    overwritten.pop(place, None)
                if edit.donor is None:
                    replaced[place] = vectors.number(edit, row)
                else:
                    donors[place] = node_at(starts(fork.base) + edit.donor)

    # A row that is overwritten as it forks needs no copy, so its base need not be computed.
    copies, from_base = Updates.of(donors), fork_layer >= 0
    covered = [node for layer, node in (*donors, *replaced) if layer == fork_layer.item(node)]
    from_base[covered] = False
    if len(nodes := from_base.nonzero()[0]):
        both = zip((fork_layer[nodes], nodes, base_node[nodes]), copies, strict=True)
        copies = Updates(*map(np.concatenate, both))
        copies = copies.select(copies.layers.argsort(kind="stable"))
    return Changes(copies, Updates.of(replaced), Updates.of(added), vectors.stacked())


class _Vectors:
    """The rows of the edits' vectors, each once however many tokens it is applied to."""

    def __init__(self) -> None:
        self._rows: list[np.ndarray] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, edit: Edit, row: int) -> int:
        """The number of one row of an edit's vector."""
        if edit.uid not in self._numbers:
            assert edit.vector is not None
            self._numbers[edit.uid] = len(self._rows)
            self._rows.extend(np.atleast_2d(edit.vector.numpy()))
        return self._numbers[edit.uid] + row

    def sum(self, first: int | None, second: int) -> int:
        """The number of the sum of two rows, or of the second alone."""
        if first is None:
            return second
        if (first, second) not in self._numbers:
            self._numbers[first, second] = len(self._rows)
            self._rows.append(self._rows[first] + self._rows[second])
        return self._numbers[first, second]

    def stacked(self) -> Tensor:
        return torch.from_numpy(np.array(self._rows, np.float32))
