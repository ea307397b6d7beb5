"""Edited sequences as branches of the token tree.

An edit is part of a token's identity: a key is the token id plus a mark for the edits on it. So an
edited sequence branches from its unedited twin, and sorts after it. Up to its first edited layer it
equals the twin, so its nodes are only born there, as copies.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.request import Edit, Ints
from tailrace.engine.tree.token_tree import Tree

MARK_SHIFT = 32
TOKEN_MASK = (1 << MARK_SHIFT) - 1


@dataclass(frozen=True)
class Changes:
    """What happens to residuals at one layer, in this order. Each list of nodes is ascending."""

    copied: Ints
    sources: Ints  # for each of `copied`, the unedited node that it takes its value from
    replaced: Ints
    replacements: Tensor
    shifted: Ints
    shifts: Tensor


@dataclass
class _Effect:
    """The edits to one node at one layer, folded into a replacement and then an addition."""

    source: int | None = None
    replacement: Tensor | None = None
    shift: Tensor | None = None


@dataclass
class Forest:
    """The tree of some sequences, edited and not. `tree.paths` begins with their own paths."""

    tree: Tree
    marks: list[Hashable]  # what a key's mark stands for; the same in every request
    born: Ints  # [nodes], -1 where unedited
    twins: Ints  # [nodes], itself where unedited
    _effects: dict[int, dict[int, _Effect]] = field(default_factory=lambda: defaultdict(dict))

    @classmethod
    def of(
        cls, sequences: Sequence[Ints], lengths: Ints, edits: Mapping[int, Sequence[Edit]]
    ) -> "Forest":
        """Only the first `lengths` tokens of each sequence are wanted."""
        marks: dict[Hashable, int] = {(): 0}
        keys = [sequence[:length] for sequence, length in zip(sequences, lengths, strict=True)]
        forks = []
        for index, own in edits.items():
            sequence, length = sequences[index], int(lengths[index])
            places = _places(own, len(sequence), length)
            if not places:
                continue
            born = min(edit.layer for here in places.values() for edit, _ in here)
            keys[index] = keys[index].copy()
            for position, here in places.items():
                mark = (born, *(_identity(edit, row, sequence) for edit, row in here))
                keys[index][position] |= marks.setdefault(mark, len(marks)) << MARK_SHIFT
            forks.append((index, len(keys), born, places))
            keys.append(sequence[: max(length, *((edit.donor or 0) + 1 for edit in own))])
        tree = Tree.of(keys)
        forest = cls(tree, list(marks), np.full(len(tree.keys), -1), np.arange(len(tree.keys)))
        for index, twin_index, born, places in forks:
            path, twin = tree.paths[index], tree.paths[twin_index]
            first = min(places)
            forest.born[path[first:]] = born
            forest.twins[path[first:]] = twin[first : len(path)]
            for position, here in places.items():
                for layer, effect in _fold(here, twin).items():
                    forest._effects[layer][int(path[position])] = effect
        return forest

    def changes(self, computed: np.ndarray) -> dict[int, Changes]:
        """The births and edits of the `computed` nodes, by layer."""
        changes = {}
        for layer in sorted(self._effects):
            effects = sorted(item for item in self._effects[layer].items() if computed[item[0]])
            sources = np.where(computed & (self.born == layer), self.twins, -1)
            for node, effect in effects:
                if effect.source is not None:
                    sources[node] = effect.source
                elif effect.replacement is not None:  # so its twin need not be computed
                    sources[node] = -1
            copied = np.flatnonzero(sources >= 0)
            changes[layer] = Changes(
                copied,
                sources[copied],
                *_stack((node, effect.replacement) for node, effect in effects),
                *_stack((node, effect.shift) for node, effect in effects),
            )
        return changes


def _places(edits: Sequence[Edit], whole: int, wanted: int) -> dict[int, list[tuple[Edit, int]]]:
    """For each edited position before `wanted`: its edits, each with the row of its vector."""
    places = defaultdict(list)
    for edit in edits:
        for position, row in edit.rows_by_position(whole).items():
            if position < wanted:
                places[position].append((edit, row))
    return places


def _identity(edit: Edit, row: int, sequence: Ints) -> Hashable:
    if edit.donor is None:
        return edit.uid, row
    return edit.layer, sequence[: edit.donor + 1].tobytes()


def _fold(edits: list[tuple[Edit, int]], twin: Ints) -> dict[int, _Effect]:
    effects: dict[int, _Effect] = defaultdict(_Effect)
    for edit, row in edits:
        if edit.donor is not None:
            effects[edit.layer] = _Effect(source=int(twin[edit.donor]))
        elif edit.replace is not None:
            effects[edit.layer] = _Effect(replacement=torch.atleast_2d(edit.replace)[row])
        else:
            effect, shift = effects[edit.layer], torch.atleast_2d(edit.add)[row]
            effect.shift = shift if effect.shift is None else effect.shift + shift
    return effects


def _stack(vectors: Iterable[tuple[int, Tensor | None]]) -> tuple[Ints, Tensor]:
    present = {node: vector for node, vector in vectors if vector is not None}
    values = torch.stack(list(present.values())) if present else torch.empty(0)
    return np.fromiter(present, np.int64), values
