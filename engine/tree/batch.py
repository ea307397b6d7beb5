"""One batch of a plan: a run of the tree's nodes, and the rows that each block works on."""

from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.models.weights import Rotary, Weights
from tailrace.engine.request import Ints
from tailrace.engine.tree.plan import Plan
from tailrace.kernels.tree_attention import Layout, to_device, tree_attention


class Batch:
    """Indices for `nodes`. Its table of keys and values has their ancestors, then themselves."""

    def __init__(self, plan: Plan, nodes: range, weights: Weights, device: torch.device) -> None:
        self.plan, self.nodes, self.weights, self.device = plan, nodes, weights, device
        span = np.arange(nodes.start, nodes.stop)
        self.ancestors = np.flatnonzero(plan.ends[: nodes.start] > nodes.start)
        self.table = np.concatenate([self.ancestors, span])
        self.rows = span[plan.computed[span]]
        self._born, self._attended = plan.born[self.rows], plan.attended[self.rows]
        self.forks = self._born >= 0
        self._steps: dict[bytes, Step] = {}
        self._found: dict[int, tuple[Ints, tuple[Tensor, Tensor] | None]] = {}

    def tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.device)

    def find(self, nodes: Ints) -> tuple[Tensor, Tensor] | None:
        """Which of `nodes` are rows of this batch, and which rows they are. None if none is."""
        if id(nodes) not in self._found:  # layers mostly share one array of taps
            which = np.flatnonzero((nodes >= self.nodes.start) & (nodes < self.nodes.stop))
            rows = np.searchsorted(self.rows, nodes[which])
            found = (self.tensor(which), self.tensor(rows)) if len(which) else None
            self._found[id(nodes)] = nodes, found
        return self._found[id(nodes)][1]

    @cached_property
    def pools(self) -> tuple[Tensor, Tensor]:
        """Each tap's group, and its share of that group's mean."""
        groups = np.asarray(self.plan.pools)
        return self.tensor(groups), self.tensor((1 / np.bincount(groups))[groups].astype("f"))

    def entering(self, layer: int) -> np.ndarray:
        """Which rows go into block `layer`."""
        return np.asarray((self._born < layer) & (layer <= self._attended))

    def run(self, layer: int, hidden: Tensor, table: Tensor) -> Tensor:
        """Every row's residual after block `layer`. Rows that nothing reads later keep theirs."""
        entering, finishing = self.entering(layer), self.plan.finished[self.rows] >= layer
        if step := self.step(layer, entering & ~finishing):
            step.run(layer, step.take(hidden), table, keys_only=True)
        if step := self.step(layer, entering & finishing):
            hidden = step.put(hidden, step.run(layer, step.take(hidden), table))
        return hidden

    @cached_property
    def fork_rows(self) -> Tensor:
        return self.tensor(np.flatnonzero(self.forks))

    def step(self, layer: int, chosen: np.ndarray) -> "Step | None":
        """The step of block `layer` for the `chosen` rows. None if there are none."""
        if not chosen.any():
            return None
        plan = self.plan
        live = (plan.born[self.table] < layer) & (layer <= plan.attended[self.table])
        key = chosen.tobytes() + live.tobytes()
        if key not in self._steps:
            self._steps[key] = Step(self, np.flatnonzero(chosen), np.flatnonzero(live))
        return self._steps[key]

    def slots(self, slots: Ints) -> tuple[Tensor, Tensor] | None:
        """This batch's table rows that have a cache slot, and those slots."""
        which = np.flatnonzero(slots[self.nodes.start : self.nodes.stop] >= 0)
        if not len(which):
            return None
        rows = which + len(self.ancestors)
        return self.tensor(rows), self.tensor(slots[which + self.nodes.start])


class _KeysOnly(Exception):
    """Leaves a block once its keys and values are known."""


class Step:
    """Some of a batch's rows going through a block."""

    def __init__(self, batch: Batch, rows: Ints, live: Ints) -> None:
        self.weights, self.plan, self.device = batch.weights, batch.plan, batch.device
        self.whole = len(rows) == len(batch.rows)
        self.rows = batch.tensor(rows)
        self._nodes, self._table, self._live = batch.rows[rows], batch.table, live
        self._places = np.searchsorted(batch.table, self._nodes)
        self.places = batch.tensor(self._places)  # in the table
        self._layouts: dict[int | None, Layout] = {}

    def take(self, hidden: Tensor) -> Tensor:
        return hidden if self.whole else hidden.index_select(0, self.rows)

    def put(self, hidden: Tensor, values: Tensor) -> Tensor:
        return values if self.whole else hidden.index_copy_(0, self.rows, values)

    def run(self, layer: int, x: Tensor, table: Tensor, *, keys_only: bool = False) -> Tensor:
        """The block's output for `x`. Its keys and values are written into `table`."""

        def attend(
            q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None, window: int | None
        ) -> Tensor:
            table.index_copy_(0, self.places, torch.stack([k, v], 1))
            if keys_only:
                raise _KeysOnly
            return tree_attention(q, table, self._layout(window), scale=scale, softcap=softcap)

        with suppress(_KeysOnly):
            return self.weights.run_block(layer, x, self._rotary, attend)
        return x

    def backward(self, layer: int, x: Tensor, table: Tensor, gradient: Tensor) -> Tensor:
        """The gradient of the block's input from that of its output, by running it again."""
        with torch.enable_grad():
            return torch.autograd.grad(self.run(layer, x.requires_grad_(), table), x, gradient)[0]

    @cached_property
    def _rotary(self) -> Rotary:
        positions = to_device(self.plan.positions[self._nodes], self.device)
        return self.weights.rotary(positions, self.plan.dtype)

    def _layout(self, window: int | None) -> Layout:
        if window not in self._layouts:
            self._layouts[window] = Layout(
                ends=np.searchsorted(self._table, self.plan.ends[self._table]),
                positions=self.plan.positions[self._table],
                live=self._live,
                queries=self._places,
                window=window,
                heads=self.weights.checkpoint.config.num_attention_heads,
                kv_heads=self.weights.checkpoint.key_shape[0],
                device=self.device,
                dtype=self.plan.dtype,
            )
        return self._layouts[window]
