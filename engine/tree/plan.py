"""From a request to a plan: which nodes each block computes. No tensor work happens here."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from tailrace.engine.anatomy.model_sites import ModelSites
from tailrace.engine.edits import Edit, SiteEdit
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.request import Ints, Request, Sink
from tailrace.engine.resolved import Resolved, resolve
from tailrace.engine.sites import Site
from tailrace.engine.tree.forks import TOKEN_MASK, Changes, Forest
from tailrace.engine.tree.outer_sites import outer_sites
from tailrace.engine.tree.prefix_cache import PrefixCache
from tailrace.engine.tree.token_tree import distinct, runs


class Limits(NamedTuple):
    """How much a pass may hold on a device."""

    batch_rows: int  # the rows whose activations fit, inside one block
    cache_rows: int  # the prefix cache's slots
    output_bytes: float  # a larger output is gathered on the host
    backward_bytes: float  # what the backward pass keeps of the forward one


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One pass over one tree, the same for every stage. Block ℓ turns layer ℓ - 1 into layer ℓ.

    A node is a row of its batch where `computed`. It has keys and values in block ℓ when
    `fork_layer < ℓ <= last_kv_layer`, and comes out of that block when also
    `ℓ <= last_output_layer`.
    """

    depth: int  # the pass stops at this layer
    dtype: torch.dtype
    limits: Limits
    cuts: list[int]  # the nodes at which batches start, and then the number of nodes
    # One entry a node, depth first
    tokens: Ints
    positions: Ints
    ends: Ints
    computed: np.ndarray
    fork_layer: Ints
    last_kv_layer: Ints
    last_output_layer: Ints
    load_slots: Ints  # where its keys and values come from when it is not computed, or -1
    save_slots: Ints  # where they go for later plans, or -1
    may_cut: np.ndarray  # whether a batch may start at it
    # What is changed and read
    changes: Changes
    taps: dict[Site, Ints]  # the node of each tap; sites that agree share one array
    lowest_layer: int  # from which every tapped site can be computed
    # The sites that are edited or read and are no layers: by the layer that their block makes,
    sites_in_block: dict[int, list[Site]]
    outer_sites: dict[Site, int]  # and those before or after the blocks, each with its layer
    pools: Ints | None
    logit_nodes: Ints
    target_nodes: Ints  # for each scored token: the node that predicts it,
    target_tokens: Ints  # its id,
    target_scores: Ints  # and the score that it adds to
    gradients: bool
    sink: Sink | None

    @cached_property
    def batch_rows(self) -> list[int]:
        """How many rows each batch has, which is the length of what passes between stages."""
        return [self.count_rows(range(start, stop)) for start, stop in pairwise(self.cuts)]

    def count_rows(self, nodes: range) -> int:
        return int(np.count_nonzero(self.computed[nodes.start : nodes.stop]))

    def reaches(self, layers: range) -> bool:
        """Whether the stage that makes these layers has any work."""
        return layers.start <= self.depth


class _Work(NamedTuple):
    """The fields of a plan that say what each node costs."""

    computed: np.ndarray
    last_kv_layer: Ints
    last_output_layer: Ints
    load_slots: Ints
    save_slots: Ints
    changes: Changes


class Planner:
    """Makes plans, which must be run in the order made. If one is not, call `cache.clear()`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        *,
        batch_rows: int,
        cache_rows: int,
        output_bytes: float = math.inf,
        backward_bytes: float = math.inf,
    ) -> None:
        self.checkpoint, self.dtype, self.batch_rows = checkpoint, dtype, batch_rows
        self.output_bytes, self.backward_bytes = output_bytes, backward_bytes
        self.cache = PrefixCache(cache_rows)
        # A row whose output is not needed leaves its last block once it has given its keys. Where a
        # block mixes twice, the second call's depend on the first's output, so it runs to the end.
        self._leaves_early = np.ones(checkpoint.depth + 1, np.int64)
        self._leaves_early[1:] = [len(calls) <= 1 for calls in checkpoint.mixings.values()]

    def plan(self, request: Request) -> Plan:
        model, asked = self.checkpoint.sites, resolve(request, self.checkpoint)
        _, sizes, ids, taps, scored, sites, _ = asked
        deepest = model.layer(sites[-1]) if sites else 0
        tap_depth = self.checkpoint.depth if request.logits else deepest
        depth = self.checkpoint.depth if len(scored.sequences) else tap_depth
        lowest_layer = model.entry_layer(sites[0]) if sites else 0

        forest = self._forest(asked, depth, lowest_layer if request.gradients else None)
        tree = forest.tree
        tap_nodes = tree.token_nodes[tree.starts[taps.sequences] + taps.positions]
        tapped = _tapped(forest, tap_nodes, sites, model)
        counts = sizes[scored.sequences] - scored.positions
        before_targets = runs(tree.starts[scored.sequences] + scored.positions - 1, counts)
        target_nodes = tree.token_nodes[before_targets]

        read = _read_layers(tapped, len(tree.keys), model)
        if request.logits:
            read[tap_nodes] = tap_depth
        read[target_nodes] = depth
        dtype = torch.float32 if request.float32 else self.dtype
        work = self._assign(forest, read, request.keep, cached=dtype == self.dtype)
        sites_in_block, outer = _named_sites(sites, work.changes, self.checkpoint)
        # A gradient flows among the rows of a fork, so those stay in one batch.
        in_fork = (tree.parents >= 0) & (forest.fork_layer[tree.parents] >= 0)
        may_cut = ~in_fork if request.gradients else np.ones_like(in_fork)
        rows = self._backward_rows(dtype) if request.gradients else self.batch_rows
        return Plan(
            depth=depth,
            dtype=dtype,
            limits=self._limits(),
            cuts=split(work.computed, may_cut, range(len(read)), rows),
            tokens=tree.keys & TOKEN_MASK,
            positions=tree.positions,
            ends=tree.ends,
            fork_layer=forest.fork_layer,
            may_cut=may_cut,
            taps=tapped,
            lowest_layer=lowest_layer,
            sites_in_block=sites_in_block,
            outer_sites=outer,
            pools=request.pools,
            logit_nodes=tap_nodes if request.logits else tap_nodes[:0],
            target_nodes=target_nodes,
            target_tokens=ids[runs(sizes.cumsum()[scored.sequences] - counts, counts)],
            target_scores=np.arange(len(counts)).repeat(counts),
            gradients=request.gradients,
            sink=request.sink,
            **work._asdict(),
        )

    def _forest(self, asked: Resolved, depth: int, gradients_from: int | None) -> Forest:
        """The tree of the tokens that anything depends on, with the edits up to `depth`."""
        model, taps, scored = self.checkpoint.sites, asked.taps, asked.scored
        lengths = np.zeros_like(asked.sizes)
        np.maximum.at(lengths, taps.sequences, taps.positions + 1)
        np.maximum.at(lengths, scored.sequences, asked.sizes[scored.sequences] - 1)
        edits = asked.edits if gradients_from is None else self._fork_taps(asked, gradients_from)
        if depth < self.checkpoint.depth:
            edits = {
                index: [one for one in own if model.layer(one.site) <= depth]
                for index, own in edits.items()
            }
        return Forest.of(asked.sequences, lengths, edits, model)

    def _limits(self) -> Limits:
        return Limits(self.batch_rows, self.cache.capacity, self.output_bytes, self.backward_bytes)

    def _backward_rows(self, dtype: torch.dtype) -> int:
        """A batch's rows, when every block's input, keys and values are kept for its gradient."""
        checkpoint = self.checkpoint
        cached = sum(call.size for calls in checkpoint.mixings.values() for call in calls)
        row_bytes = (checkpoint.depth * checkpoint.d_model + cached) * dtype.itemsize
        return max(1, int(min(self.batch_rows, self.backward_bytes / row_bytes)))

    def _assign(
        self, forest: Forest, read: Ints, keep: Ints | Sequence[int] | None, *, cached: bool
    ) -> _Work:
        """Decide what is computed and how deep, and what is loaded from or saved to the cache."""
        tree = forest.tree
        slots = self.cache.find(forest) if cached else np.full(len(read), -1)
        cached_depth = self.cache.depths(slots)

        kept = np.zeros(len(read), bool)
        if cached and keep is not None:
            starts = tree.starts[: len(keep) + 1]
            counts = np.minimum(np.asarray(keep, np.int64), np.diff(starts))
            nodes = tree.token_nodes[runs(starts[:-1], counts)]
            kept[nodes] = kept[forest.base_node[nodes]] = True
            # Up to its fork layer a kept node's keys are its base's, even if it is overwritten.
            forks = nodes[forest.fork_layer[nodes] > cached_depth[forest.base_node[nodes]]]
            if len(forks):
                np.maximum.at(read, forest.base_node[forks], forest.fork_layer[forks])

        last_kv_layer = tree.subtree_max(read)
        computed = (read >= 0) | (last_kv_layer > cached_depth)
        # Forks are leaves of the unedited tree, so settling them first leaves them settled.
        changes = forest.changes.of_nodes(computed)
        if self._read_sources(changes, read, last_kv_layer):
            deeper = tree.subtree_max(np.where(read > last_kv_layer, read, -1))
            last_kv_layer = np.maximum(last_kv_layer, deeper)
            computed = (read >= 0) | (last_kv_layer > cached_depth)
        passed = last_kv_layer - self._leaves_early[last_kv_layer]
        return _Work(
            computed=computed,
            last_kv_layer=last_kv_layer,
            last_output_layer=np.maximum(read, passed),
            load_slots=np.where(computed, -1, slots),
            save_slots=self.cache.update(forest, slots, kept, np.where(computed, last_kv_layer, 0)),
            changes=changes,
        )

    def _read_sources(self, changes: Changes, read: Ints, last_kv_layer: Ints) -> bool:
        """Mark in `read` the bases and donors that forks take from. Returns whether any do."""
        takes = bool(len(changes.copies.nodes))
        if takes:
            np.maximum.at(read, changes.copies.sources, changes.copies.layers)
        for _, targets, donors in changes.rounds:
            if donors is not None:
                takes, layer = True, self.checkpoint.sites.layer(donors.sites[0])
                # A row that stopped at its keys would go through the block before its donor.
                takers = targets.nodes[last_kv_layer[targets.nodes] >= layer]
                np.maximum.at(read, np.concatenate([donors.nodes, takers]), layer)
        return takes

    def _fork_taps(self, asked: Resolved, layer: int) -> dict[int, list[SiteEdit]]:
        """Fork each sequence at its first tap, so that no row's gradient mixes two scores."""
        model, forked = self.checkpoint.sites, dict(asked.edits)
        pairs = zip(asked.taps.sequences.tolist(), asked.taps.positions.tolist(), strict=True)
        for index, first in dict(sorted(pairs, reverse=True)).items():
            own, length = asked.edits.get(index, []), len(asked.sequences[index])
            lowest = min((model.entry_layer(one.site) for one in own), default=layer)
            edited = (at for one in own if one.site == lowest for at in one.edit.resolve(length))
            if min(edited, default=length) > first:
                zero = torch.zeros(self.checkpoint.d_model)
                forked[index] = own + model.bind_one(Edit(layer=lowest, positions=first, add=zero))
        return forked


def split(computed: np.ndarray, may_cut: np.ndarray, nodes: range, rows: int) -> list[int]:
    """Cut `nodes` into even batches of about `rows` computed rows at most."""
    members = np.flatnonzero(computed[nodes.start : nodes.stop]) + nodes.start
    if not len(members):
        return [nodes.stop]
    if len(members) <= rows:
        return [nodes.start, nodes.stop]
    count = -(-len(members) // rows)
    allowed = members[1:][may_cut[members[1:]]]
    if not len(allowed):
        return [nodes.start, nodes.stop]
    picks = np.searchsorted(allowed, members[np.arange(1, count) * len(members) // count])
    return [nodes.start, *np.unique(allowed.take(picks, mode="clip")).tolist(), nodes.stop]


def _tapped(forest: Forest, nodes: Ints, sites: list[Site], model: ModelSites) -> dict[Site, Ints]:
    """The nodes that are read at each site. Until it has forked, a node is read as its base."""
    fork_layer, base = forest.fork_layer[nodes], forest.base_node[nodes]
    forks = distinct(fork_layer)
    by_forks_begun: dict[int, Ints] = {}
    tapped = {}
    for site in sites:
        layer = model.entry_layer(site)
        if (begun := bisect_right(forks, layer)) not in by_forks_begun:
            by_forks_begun[begun] = np.where(fork_layer > layer, base, nodes)
        tapped[site] = by_forks_begun[begun]
    return tapped


def _read_layers(tapped: dict[Site, Ints], n_nodes: int, model: ModelSites) -> Ints:
    """For each node, the deepest layer at which its own value is used, or -1."""
    read = np.full(n_nodes, -1)
    for site, nodes in {
        id(x): (site, x) for site, x in tapped.items()
    }.values():  # the last of each
        read[nodes] = np.maximum(read[nodes], model.layer(site))
    return read


def _named_sites(
    read: list[Site], changes: Changes, checkpoint: Checkpoint
) -> tuple[dict[int, list[Site]], dict[Site, int]]:
    """A plan's `sites_in_block` and `outer_sites`."""
    edited = [site for one in changes.rounds for site in one.targets.sites]
    named = list(dict.fromkeys(site for site in (*read, *edited) if isinstance(site, str)))
    if not named:
        return {}, {}
    in_block: dict[int, list[Site]] = {}
    for site in filter(checkpoint.sites.is_in_block, named):
        in_block.setdefault(checkpoint.sites.layer(site), []).append(site)
    return in_block, outer_sites(checkpoint, named)
