"""The mixer of some rows of a token tree.

Each call first leaves what its rows give to later tokens in a table: keys and values, a
convolution's inputs, or a recurrence's updates. It then computes their outputs from that table.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.mixing import Mixer
from tailrace.engine.request import Ints
from tailrace.kernels.attention_call import AttentionCall, Reach
from tailrace.kernels.recurrence import RecurrenceRule, Update
from tailrace.kernels.recurrence_layout import RecurrenceLayout
from tailrace.kernels.tree_attention import TreeLayout, dense_attention, tree_attention, tree_bias
from tailrace.kernels.tree_convolution import (
    ConvolutionLayout,
    Lag,
    convolve,
    dense_lags,
    parents_of,
    taps_of,
    tree_convolution,
)
from tailrace.kernels.tree_recurrence import dense_recurrence, tree_recurrence

# With no more queries × keys than this, a CPU multiplies them all sooner than it gathers tiles.
_MOST_DENSE_PAIRS = 512


class MixerTable(NamedTuple):
    """What every row that the queries depend on has left for one call."""

    rows: Tensor
    # A recurrence's states after some rows, which stand in for those rows and their ancestors.
    given: tuple[int, ...] = ()
    states: Tensor | None = None


class Queries:
    """Some rows of a tree that is known on the host. What is worked out serves every block.

    `live` is a mask of the rows that have left their keys, and `rows` are ascending.
    """

    def __init__(
        self, ends: Ints, positions: Ints, live: np.ndarray, rows: Ints, device: torch.device
    ) -> None:
        self.ends, self.positions, self.live, self.rows = ends, positions, live, rows
        self.device = device
        self._masks: dict[Reach, TreeLayout | Tensor] = {}
        self._windows: dict[int, ConvolutionLayout] = {}
        self._layouts: dict[tuple[tuple[int, ...], bool], RecurrenceLayout] = {}

    def attention(self, query: Tensor, kv: Tensor, call: AttentionCall) -> Tensor:
        if call.reach not in self._masks:
            self._masks[call.reach] = self._mask(call.reach, kv.dtype)
        mask = self._masks[call.reach]
        if isinstance(mask, Tensor):
            return dense_attention(query, kv, mask, call)
        return tree_attention(query, kv, mask, call)

    def convolution(self, table: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return tree_convolution(table, self.windows(weight.shape[1]), weight, bias)

    def windows(self, width: int) -> ConvolutionLayout:
        if width not in self._windows:
            self._windows[width] = ConvolutionLayout(
                parents=self._parents, queries=self.rows, width=width, device=self.device
            )
        return self._windows[width]

    def recurrence(self, query: Tensor, table: MixerTable, rule: RecurrenceRule) -> Tensor:
        layout = self._layout(table.given, states=False)
        return tree_recurrence(query, table.rows, layout, rule, table.states).outputs

    def states(self, table: MixerTable, rule: RecurrenceRule) -> Tensor:
        """The recurrence's state after each of the rows, [rows, *rule.state_shape]."""
        layout = self._layout(table.given, states=True)
        no_query = table.rows.new_empty(0, rule.key_heads, rule.d_key)
        return tree_recurrence(no_query, table.rows, layout, rule, table.states).states

    def _mask(self, reach: Reach, dtype: torch.dtype) -> TreeLayout | Tensor:
        layout = TreeLayout(
            ends=self.ends,
            positions=self.positions,
            live=self.live.nonzero()[0],
            queries=self.rows,
            reach=reach,
            device=self.device,
        )
        few = len(self.rows) * len(self.ends) <= _MOST_DENSE_PAIRS
        return (
            layout.bias(dtype) if few and self.device.type == "cpu" and self.live.all() else layout
        )

    def _layout(self, given: tuple[int, ...], *, states: bool) -> RecurrenceLayout:
        if (given, states) not in self._layouts:
            self._layouts[given, states] = RecurrenceLayout(
                ends=self.ends,
                parents=self._parents,
                queries=self.rows[:0] if states else self.rows,
                wanted=self.rows if states else self.rows[:0],
                given=np.array(given, np.int64),
                device=self.device,
            )
        return self._layouts[given, states]

    @cached_property
    def _parents(self) -> Ints:
        return parents_of(self.positions)


class DenseTree:
    """A small tree that is known only on its device, as in a CUDA graph."""

    def __init__(self, ends: Tensor, positions: Tensor, dtype: torch.dtype) -> None:
        self.ends, self.positions, self.dtype = ends, positions, dtype
        self._biases: dict[Reach, Tensor] = {}

    def bias(self, reach: Reach) -> Tensor:
        if reach not in self._biases:
            self._biases[reach] = tree_bias(self.ends, self.positions, reach, self.dtype)
        return self._biases[reach]

    @cached_property
    def visible(self) -> Tensor:
        return self.bias(Reach()) == 0


class DenseQueries:
    """As `Queries`, for a `DenseTree`. Padding is at a spare row, and attends as `seen_as` does."""

    def __init__(self, tree: DenseTree, rows: Tensor, seen_as: Tensor) -> None:
        self.tree, self.rows, self.seen_as = tree, rows, seen_as
        self._biases: dict[Reach, Tensor] = {}
        self._lags: dict[int, list[Lag]] = {}

    def attention(self, query: Tensor, kv: Tensor, call: AttentionCall) -> Tensor:
        if call.reach not in self._biases:
            self._biases[call.reach] = self.tree.bias(call.reach).index_select(0, self.seen_as)
        return dense_attention(query, kv, self._biases[call.reach], call)

    def convolution(self, table: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if (width := weight.shape[1]) not in self._lags:
            self._lags[width] = dense_lags(self.tree.visible, self.tree.positions, self.rows, width)
        return convolve([lag.gather(table) for lag in self._lags[width]], taps_of(weight), bias)

    def recurrence(self, query: Tensor, table: MixerTable, rule: RecurrenceRule) -> Tensor:
        return dense_recurrence(query, table.rows, self.rows, self.tree.visible, rule)


class TreeMixer(Mixer):
    """`leave` takes what the queries' rows leave for a call, and gives that call's whole table."""

    def __init__(
        self, queries: Queries | DenseQueries, leave: Callable[[Tensor], MixerTable] = MixerTable
    ) -> None:
        self.queries, self.leave = queries, leave

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
        kv = self.leave(torch.cat([key.to(value.dtype), value], 2)).rows
        return self.queries.attention(query.to(kv.dtype), kv, call).to(value.dtype)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.queries.convolution(self.leave(x).rows, weight, bias).to(x.dtype)

    def recur(self, query: Tensor, update: Update, rule: RecurrenceRule) -> Tensor:
        table = self.leave(rule.pack(update))
        return self.queries.recurrence(query, table, rule).to(update.value.dtype)
