"""Edited sequences as branches of the token tree.

An edit is part of a token's identity: a key is the token id plus a mark for the edits on it. So an
edited sequence branches from its unedited base, and sorts after it. Up to the last layer before
its first edit, the fork layer, it equals the base. Its rows therefore start there, as copies.

An edit that comes after a block's attention reaches no other token in that block. So the tokens
that follow such edits skip the block, and fork one layer later.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from tailrace.engine.anatomy.model_sites import ModelSites
from tailrace.engine.edits import SiteEdit
from tailrace.engine.request import Ints
from tailrace.engine.sites import Site
from tailrace.engine.tree.rounds import NodeEdit, Round, rounds_of
from tailrace.engine.tree.token_tree import Tree, runs

MARK_SHIFT = 32
TOKEN_MASK = (1 << MARK_SHIFT) - 1
_NONE = np.empty(0, np.int64)
_NEVER = 1 << 40  # a position that no sequence reaches

# For each edited position: its edits in order, each with its entry in their tables.
_Places: TypeAlias = dict[int, list[tuple[SiteEdit, int]]]


class Copies(NamedTuple):
    """At `layers[i]`, the residual of `nodes[i]` is that of the unedited node `sources[i]`."""

    layers: Ints  # ascending
    nodes: Ints
    sources: Ints

    @classmethod
    def of(cls, sources: Mapping[tuple[int, int], int]) -> Self:
        """From the source of each (layer, node)."""
        if not sources:
            return cls(_NONE, _NONE, _NONE)
        rows = sorted((layer, node, source) for (layer, node), source in sources.items())
        return cls(*np.array(rows, np.int64).reshape(-1, 3).T)

    def select(self, which: np.ndarray) -> "Copies":
        return Copies(self.layers[which], self.nodes[which], self.sources[which])


class Changes(NamedTuple):
    """What happens to the forks' rows. At a layer, the copies come first."""

    copies: Copies  # from a fork's base, or from a donor that gives a layer's whole row
    rounds: list[Round]

    def of_nodes(self, wanted: np.ndarray) -> "Changes":
        """The changes to the nodes where the mask `wanted` is true."""
        if wanted.all():
            return self
        copies = self.copies.select(wanted[self.copies.nodes])
        rounds = [one.of_nodes(wanted) for one in self.rounds]
        return Changes(copies, [one for one in rounds if len(one.targets.nodes)])


class _Base:
    """An unedited sequence from which forks branch."""

    def __init__(self, number: int, ids: Ints) -> None:
        self.number, self.ids = number, ids
        self.length = 0  # how many of its tokens they need
        self._donors: dict[int, bytes] = {}

    def identity(self, one: SiteEdit, entry: int) -> Hashable:
        """What is equal for edits that give a token the same value. A donor is noted as needed."""
        site, edit, _ = one
        if (donor := edit.donor) is None:
            return site, edit.uid, entry
        if donor not in self._donors:
            self._donors[donor] = self.ids[: donor + 1].tobytes()
            self.length = max(self.length, donor + 1)
        return site, edit.heads, edit.neurons, self._donors[donor]


class _Fork(NamedTuple):
    sequence: int
    base: int  # the number of its unedited sequence in the tree
    layer: int
    late_from: int  # the position from which its rows fork one layer later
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
        cls,
        sequences: Sequence[Ints],
        lengths: Ints,
        edits: Mapping[int, Sequence[SiteEdit]],
        model: ModelSites,
    ) -> Self:
        """Only the first `lengths` tokens of each sequence are wanted."""
        keys = [ids[:length] for ids, length in zip(sequences, lengths.tolist(), strict=True)]
        marks: dict[Hashable, int] = {(): 0}
        bases: dict[int, _Base] = {}  # by a sequence's identity, since a sweep forks one many times
        forks = []
        for index, own in edits.items():
            sequence, length = sequences[index], len(keys[index])
            if not (places := _places(own, len(sequence), length)):
                continue
            if (base := bases.get(id(sequence))) is None:
                base = bases[id(sequence)] = _Base(len(sequences) + len(bases), sequence)
            layer, late_from = _start(own, places, model)
            keys[index] = marked = keys[index].copy()
            for position, here in places.items():
                mark = (layer, late_from, *[base.identity(one, entry) for one, entry in here])
                number = marks.setdefault(mark, len(marks))
                marked[position] = marked.item(position) | number << MARK_SHIFT
            base.length = max(base.length, length)
            forks.append(_Fork(index, base.number, layer, late_from, places))
        keys += [base.ids[: base.length] for base in bases.values()]
        tree = Tree.of(keys)
        fork_layer, base_node = _link_to_bases(tree, forks)
        changes = _changes(_node_edits(tree, forks), fork_layer, base_node, model)
        return cls(tree, list(marks), fork_layer, base_node, changes)


def _places(edits: Sequence[SiteEdit], whole: int, wanted: int) -> _Places:
    """Where `edits` fall among the first `wanted` tokens of a sequence of `whole`."""
    places: _Places = {}
    for one in edits:
        for position, entry in one.rows_by_position(whole).items():
            if position < wanted:
                places.setdefault(position, []).append((one, entry))
    return places


def _start(edits: Sequence[SiteEdit], places: _Places, model: ModelSites) -> tuple[int, int]:
    """A fork's layer, and the position from which no edit reaches its rows until the next."""
    if len(edits) == 1 and isinstance(edits[0].site, int):
        return edits[0].site, _NEVER
    sites = {one.site for here in places.values() for one, _ in here}
    layer = min(map(model.entry_layer, sites))
    first = {site for site in sites if model.entry_layer(site) == layer}
    if not all(model.is_in_block(x) and not model.place(x).reaches_later_tokens for x in first):
        return layer, _NEVER
    early = [(at, one) for at, here in places.items() for one, _ in here if one.site in first]
    # Such a mark would change with each new token, and the prefix cache would never know it.
    if any(one.edit.reaches_new_tokens for _, one in early):
        return layer, _NEVER
    return layer, max(position for position, _ in early) + 1


def _link_to_bases(tree: Tree, forks: list[_Fork]) -> tuple[Ints, Ints]:
    """Each node's fork layer and base node. A fork begins at its first edited position."""
    fork_layer, base_node = np.full(len(tree.keys), -1), np.arange(len(tree.keys))
    if forks:
        rows = [(*fork[:4], min(fork.places)) for fork in forks]
        sequences, bases, layers, late_from, firsts = np.array(rows).T
        counts = tree.starts[sequences + 1] - tree.starts[sequences] - firsts
        nodes = tree.token_nodes[runs(tree.starts[sequences] + firsts, counts)]
        is_late = tree.positions[nodes] >= late_from.repeat(counts)
        fork_layer[nodes] = layers.repeat(counts) + is_late
        base_node[nodes] = tree.token_nodes[runs(tree.starts[bases] + firsts, counts)]
    return fork_layer, base_node


def _node_edits(tree: Tree, forks: list[_Fork]) -> dict[tuple[Site, int], list[NodeEdit]]:
    """The edits of each (site, node) in order, from the last that overwrites the row."""
    node_at, starts = tree.token_nodes.item, tree.starts.item
    edits: dict[tuple[Site, int], list[NodeEdit]] = {}
    seen = set()  # sequences with the same edits share nodes
    for fork in forks:
        for position, here in fork.places.items():
            if (node := node_at(starts(fork.sequence) + position)) in seen:
                continue
            seen.add(node)
            for (site, edit, change), entry in here:
                if edit.donor is not None:
                    entry = node_at(starts(fork.base) + edit.donor)
                earlier = edits.get((site, node))
                if earlier is None or change.overwrites:
                    edits[site, node] = [(change, entry)]
                else:
                    earlier.append((change, entry))
    return edits


def _changes(
    edits: dict[tuple[Site, int], list[NodeEdit]],
    fork_layer: Ints,
    base_node: Ints,
    model: ModelSites,
) -> Changes:
    donors: dict[tuple[int, int], int] = {}  # by (layer, node)
    # A row that is overwritten as it forks needs no copy, so its base need not be computed.
    covered = []
    for (site, node), own in edits.items():
        if isinstance(site, str):
            if not model.layer(site):  # the row has its own, edited embedding
                covered.append(node)
        elif (first := own[0][0]).overwrites:
            if site == fork_layer.item(node):
                covered.append(node)
            if first.kind == "donor":
                _, donors[site, node] = own.pop(0)
    copies, from_base = Copies.of(donors), fork_layer >= 0
    from_base[covered] = False
    if len(nodes := from_base.nonzero()[0]):
        both = zip((fork_layer[nodes], nodes, base_node[nodes]), copies, strict=True)
        copies = Copies(*map(np.concatenate, both))
        copies = copies.select(copies.layers.argsort(kind="stable"))
    return Changes(copies, rounds_of(edits))
