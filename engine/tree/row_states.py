"""The convolutions' and recurrences' states of sequences that gain one token at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.request import Ints
from tailrace.engine.tree.kv_cache import PrefixPool
from tailrace.engine.tree.token_tree import Tree
from tailrace.engine.tree_mixer import MixerTable, Queries
from tailrace.kernels import tree_convolution
from tailrace.kernels.precision import full_float32
from tailrace.kernels.recurrence import RecurrenceRule, Update
from tailrace.kernels.tree_attention import to_device
from tailrace.kernels.tree_recurrence import step_rows


class RowStates:
    """A state in each of `n_rows` rows, for each call in `layers` that is not attention.

    Calls are numbered from 0 within their block. The states never move, so a CUDA graph may hold
    their addresses.
    """

    def __init__(self, pool: PrefixPool, layers: range, n_rows: int) -> None:
        self.pool, self.device = pool, pool.like.device
        self.states = {
            (layer, call): pool.like.new_zeros(
                n_rows, *mixing.state, dtype=torch.float32 if mixing.rule else pool.like.dtype
            )
            for layer in layers
            if layer
            for call, mixing in enumerate(pool.mixings[layer])
            if mixing.kind != "attention"
        }

    @property
    def nbytes_per_row(self) -> int:
        return sum(state.stride(0) * state.itemsize for state in self.states.values())

    @full_float32()
    def start(self, rows: Ints | Sequence[int], slots: Sequence[Ints]) -> None:
        """Give each row the state that follows the tokens in its `slots` of the pool."""
        if not self.states:
            return
        tree = Tree.of(slots)  # prompts that share a prefix share its slots
        in_pool = to_device(tree.keys + 1, self.device)
        targets = to_device(np.asarray(rows, np.int64), self.device)
        live, last = np.ones(len(tree.keys), bool), tree.token_nodes[tree.starts[1:] - 1]
        queries = Queries(tree.ends, tree.positions, live, last, self.device)
        for (layer, call), states in self.states.items():
            table = self.pool.layers[layer][call].index_select(0, in_pool)
            if rule := self.pool.mixings[layer][call].rule:
                states.index_copy_(0, targets, queries.states(MixerTable(table), rule))
                continue
            for lag, earlier in enumerate(queries.windows(states.shape[1]).lags, 1):
                states[:, -lag].index_copy_(0, targets, earlier.gather(table))

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Copy the states of some rows to others."""
        for states in self.states.values():
            states.index_copy_(0, targets, states.index_select(0, sources))

    def convolve(
        self,
        layer: int,
        call: int,
        rows: slice | Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        """As `Mixer.convolve`, for the next token of each of `rows`."""
        history = self.states[layer, call][rows]
        out = tree_convolution.step(history, x, weight, bias)
        if isinstance(rows, Tensor):  # a slice was changed in place, but a selection is a copy
            self.states[layer, call].index_copy_(0, rows, history)
        return out

    def recur(
        self,
        layer: int,
        call: int,
        rows: slice | Tensor,
        query: Tensor,
        update: Update,
        rule: RecurrenceRule,
    ) -> Tensor:
        """As `Mixer.recur`, for the next token of each of `rows`."""
        return step_rows(self.states[layer, call], rows, query, update, rule)
