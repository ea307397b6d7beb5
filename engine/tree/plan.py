"""From a request to a plan: which nodes each block computes. No tensor work happens here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.request import Edit, Ints, Request, Sink
from tailrace.engine.tree.forks import TOKEN_MASK, Changes, Forest
from tailrace.engine.tree.prefix_cache import PrefixCache


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One pass over one tree, the same for every stage. Block ℓ turns layer ℓ - 1 into layer ℓ.

    A node is a row of its batch where `computed`. It goes into block ℓ when
    `born < ℓ <= attended`, and comes out of it when also `ℓ <= finished`.
    """

    depth: int  # the pass stops at this layer
    dtype: torch.dtype
    cuts: list[int]  # the nodes at which batches start, and then the number of nodes
    # One entry a node, depth first
    tokens: Ints
    positions: Ints
    ends: Ints
    computed: np.ndarray
    born: Ints
    finished: Ints
    attended: Ints
    load_slots: Ints  # where its keys and values come from when it is not computed, or -1
    save_slots: Ints  # where they go for later plans, or -1
    may_cut: np.ndarray  # whether a batch may start at it
    # What is changed and read
    changes: dict[int, Changes]
    taps: dict[int, Ints]  # layer -> the node of each tap
    pools: Ints | None
    logit_nodes: Ints
    target_nodes: Ints  # for each scored token: the node that predicts it,
    target_tokens: Ints  # its id,
    target_scores: Ints  # and the score that it adds to
    gradients: bool
    sink: Sink | None

    @property
    def batch_rows(self) -> list[int]:
        """How many rows each batch has, which is the length of what passes between stages."""
        return [int(self.computed[start:stop].sum()) for start, stop in pairwise(self.cuts)]

    def reaches(self, layers: range) -> bool:
        """Whether the stage that makes these layers has any work."""
        return layers.start <= self.depth


class Planner:
    """Makes plans, which must be run in the order made. If one is not, call `cache.clear()`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        *,
        batch_rows: int,
        cache_rows: int,
        output_bytes: int | None = None,
        backward_bytes: int | None = None,
    ) -> None:
        self.checkpoint, self.dtype, self.batch_rows = checkpoint, dtype, batch_rows
        self.cache = PrefixCache(cache_rows)

    def plan(self, request: Request) -> Plan:
        sequences = [np.asarray(sequence, np.int64) for sequence in request.sequences]
        sizes = np.array([len(sequence) for sequence in sequences], np.int64)
        taps, scored = _places(request.taps, sizes), _places(request.scored, sizes)
        layers = sorted(set(map(int, request.layers)))
        self._check(request, sequences, layers, scored)
        last = self.checkpoint.depth
        tap_depth = last if request.logits else max(layers, default=0)
        depth = last if len(scored) else tap_depth

        lengths = np.zeros_like(sizes)
        np.maximum.at(lengths, taps[:, 0], taps[:, 1] + 1)
        np.maximum.at(lengths, scored[:, 0], sizes[scored[:, 0]] - 1)
        edits = request.edits
        if request.gradients:
            edits = self._own_rows(edits, taps, layers[0])
        edits = {i: [edit for edit in own if edit.layer <= depth] for i, own in edits.items()}
        forest = Forest.of(sequences, lengths, edits)
        tree = forest.tree
        flat = np.concatenate([np.empty(0, np.int64), *tree.paths[: len(sequences)]])
        starts = np.cumsum(lengths) - lengths
        tap_nodes = flat[starts[taps[:, 0]] + taps[:, 1]]
        target_nodes, target_tokens, target_scores = _targets(sequences, tree.paths, scored)

        def tapped(layer: int) -> Ints:
            unborn = forest.born[tap_nodes] > layer
            return np.asarray(np.where(unborn, forest.twins[tap_nodes], tap_nodes))

        read = np.full(len(tree.keys), -1)  # the deepest layer at which a node's own value is used
        for layer in (*layers, tap_depth) if forest.marks[1:] else (tap_depth,):
            read[tapped(layer)] = layer
        read[target_nodes] = last
        dtype = torch.float32 if request.float32 else self.dtype
        keep = request.keep if dtype == self.dtype else None
        nodes = self._assign(forest, read, keep, cached=dtype == self.dtype)
        may_cut = ~(request.gradients & (tree.parents >= 0) & (forest.born[tree.parents] >= 0))
        return Plan(
            depth=depth,
            dtype=dtype,
            cuts=split(nodes.computed, may_cut, range(len(read)), self.batch_rows),
            tokens=tree.keys & TOKEN_MASK,
            positions=tree.positions,
            ends=tree.ends,
            born=forest.born,
            may_cut=may_cut,
            taps={layer: tapped(layer) if forest.marks[1:] else tap_nodes for layer in layers},
            pools=request.pools,
            logit_nodes=tap_nodes if request.logits else tap_nodes[:0],
            target_nodes=target_nodes,
            target_tokens=target_tokens,
            target_scores=target_scores,
            gradients=request.gradients,
            sink=request.sink,
            **vars(nodes),
        )

    def _assign(
        self, forest: Forest, read: Ints, keep: Ints | Sequence[int] | None, *, cached: bool
    ) -> "_Work":
        """Decide what is computed and how deep, and what is loaded from or saved to the cache."""
        tree = forest.tree
        found = self.cache.find(forest) if cached else {}
        slots, depths = np.full((2, len(read)), -1)
        for node, entry in found.items():
            slots[node], depths[node] = entry.slot, entry.depth

        def must_compute(attended: Ints) -> np.ndarray:
            return np.asarray((read >= 0) | (attended > np.maximum(depths, 0)))

        attended = tree.subtree_max(read)
        # Forks are leaves of the unedited tree, so settling them first leaves them settled.
        changes = forest.changes(must_compute(attended))
        for layer, change in changes.items():
            read[change.sources] = np.maximum(read[change.sources], layer)
        attended = tree.subtree_max(read) if changes else attended
        computed = must_compute(attended)
        kept = np.zeros(len(read), bool)
        for path, length in zip(tree.paths, () if keep is None else keep, strict=False):
            kept[path[:length]] = kept[forest.twins[path[:length]]] = True
        return _Work(
            computed=computed,
            finished=np.maximum(read, attended - 1),
            attended=attended,
            load_slots=np.where(computed, -1, slots),
            save_slots=self.cache.update(forest, found, kept, np.where(computed, attended, 0)),
            changes=changes,
        )

    def _own_rows(
        self, edits: Mapping[int, Sequence[Edit]], taps: Ints, layer: int
    ) -> Mapping[int, Sequence[Edit]]:
        """Fork each tapped sequence, so that no row's gradient mixes two sequences' scores."""
        zero, forked = torch.zeros(self.checkpoint.d_model), dict(edits)
        for index, position in dict(sorted(map(tuple, taps.tolist()), reverse=True)).items():
            own = edits.get(index, ())
            fork = Edit(layer=own[0].layer if own else layer, positions=position, add=zero)
            forked[index] = [*own, fork]
        return forked

    def _check(
        self, request: Request, sequences: list[Ints], layers: list[int], scored: Ints
    ) -> None:
        model = self.checkpoint
        model.check_lengths(sequences)
        ids = np.concatenate([[0], *sequences])
        if not 0 <= ids.min() <= ids.max() < model.vocab_size:
            raise ModelError(f"{model.name} has token ids from 0 to {model.vocab_size - 1} only.")
        edits = [(index, edit) for index, own in request.edits.items() for edit in own]
        for layer in layers:
            model.check_layer(layer)
        for index, edit in edits:
            model.check_edit(edit, len(sequences[index]))
        if (scored[:, 1] == 0).any():
            raise ModelError("A sequence's first token cannot be scored: nothing predicts it.")
        if request.gradients and (request.pools is not None or not layers or not len(scored)):
            raise ModelError("Gradients need layers and scored sequences, and take no pools.")
        if request.gradients and any(e.layer != request.edits[i][0].layer for i, e in edits):
            raise ModelError("With gradients, a sequence's edits must all be at one layer.")


@dataclass(frozen=True, kw_only=True)
class _Work:
    computed: np.ndarray
    finished: Ints
    attended: Ints
    load_slots: Ints
    save_slots: Ints
    changes: dict[int, Changes]


def split(computed: np.ndarray, may_cut: np.ndarray, nodes: range, rows: int) -> list[int]:
    """Cut `nodes` into even batches of about `rows` computed rows at most."""
    span = slice(nodes.start, nodes.stop)
    members = np.flatnonzero(computed[span]) + nodes.start
    if not len(members):
        return [nodes.stop]
    count = -(-len(members) // rows)
    allowed = members[may_cut[members]]
    picks = np.searchsorted(allowed, members[np.arange(1, count) * len(members) // count])
    return [nodes.start, *np.unique(allowed[picks[picks < len(allowed)]]).tolist(), nodes.stop]


def _places(pairs: Ints | Sequence[tuple[int, int]], sizes: Ints) -> Ints:
    """(sequence, position) pairs as an array, with negative positions counted from the end."""
    places = np.array(pairs, np.int64).reshape(-1, 2)
    limits = sizes[places[:, 0]]
    if ((places[:, 1] < -limits) | (places[:, 1] >= limits)).any():
        raise ModelError("A position lies outside its sequence. Is a prompt or an answer empty?")
    places[:, 1] %= limits
    return places


def _targets(sequences: list[Ints], paths: list[Ints], scored: Ints) -> Ints:
    """[3, scored tokens]: the node that predicts each, its id, and the score that it adds to."""
    parts = [np.empty((3, 0), np.int64)]
    for score, (index, start) in enumerate(scored.tolist()):
        tokens = sequences[index][start:]
        nodes = paths[index][start - 1 : start - 1 + len(tokens)]
        parts.append(np.stack([nodes, tokens, np.full(len(tokens), score)]))
    return np.concatenate(parts, axis=1)
