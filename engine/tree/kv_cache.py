"""The KV cache: keys and values from earlier plans and batches, and on to later ones.

Each tensor of them is [rows, 2, kv_heads, d_head].
"""

from collections.abc import Mapping
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from tailrace.engine.attention import Attend, Mask, make_attend
from tailrace.engine.tree.batch import Batch, Step
from tailrace.engine.tree.plan import Plan
from tailrace.kernels.tree_attention import TreeLayout, tree_bias

_FIRST_SLOTS = 1024
# With no more queries × keys than this, a CPU multiplies them all sooner than it gathers tiles.
_MOST_DENSE_PAIRS = 512


class AtLayer(Protocol):
    """A block, of which the KV cache needs only its place."""

    @property
    def layer(self) -> int: ...


class KVWritten(Exception):
    """Leaves a block early, for rows of which only the keys and values are needed."""


class PrefixPool:
    """The tensors behind the planner's prefix cache, one for each block of a stage."""

    def __init__(self, key_shape: tuple[int, int], like: Tensor) -> None:
        self.key_shape, self.like = key_shape, like
        self.layers: dict[int, Tensor] = {}
        self._slots = 0

    def reserve(self, plan: Plan, layers: range) -> bool:
        """Make room for the plan's slots. Returns whether any keys moved to another address."""
        needed = 1 + max(plan.load_slots.max().item(), plan.save_slots.max().item())
        if not needed:
            return False
        if needed > self._slots:  # by doubling, since each move costs a copy and every graph
            self._slots = min(max(needed, 2 * self._slots, _FIRST_SLOTS), plan.limits.cache_rows)
        moved = False
        for layer in range(max(1, layers.start), min(layers.stop, plan.depth + 1)):
            old = self.layers.get(layer)
            if old is None or old.shape[0] <= self._slots:
                self.layers[layer] = self.like.new_empty(1 + self._slots, 2, *self.key_shape)
                if old is not None:
                    self.layers[layer][: len(old)], moved = old, True
        return moved


class KVCache:
    """The keys and values of one run of one batch, a block at a time.

    `ancestors` holds, by layer, what the batch before this one left in its `carried`.
    """

    def __init__(self, pool: PrefixPool, ancestors: Mapping[int, Tensor]) -> None:
        self.pool, self.ancestors = pool, ancestors
        self.carried: dict[int, Tensor] = {}
        self._on_cpu = pool.like.is_cpu
        self._places: dict[Step, Tensor] = {}
        self._masks: dict[tuple[Step, int | None], Mask] = {}
        self._biases: dict[int | None, Tensor] = {}

    def attend(self, block: AtLayer, batch: Batch) -> "BlockKV":
        """What gives each step of the block its `attend`."""
        block_kv = BlockKV(self, block.layer, batch)
        if block.layer and batch.onward and not batch.steps(block.layer):
            self.hand_on(block.layer, batch, self.fetch(block.layer, batch))
        return block_kv

    def fetch(self, layer: int, batch: Batch) -> Tensor:
        """A block's keys and values, with the rows from earlier batches and plans filled in."""
        # Under a dense mask every row is multiplied, so none may hold a stale NaN.
        make = torch.zeros if batch.padded else torch.empty
        shape = batch.n_kv_rows, 2, *self.pool.key_shape
        kv = make(shape, dtype=batch.plan.dtype, device=self.pool.like.device)
        if layer in self.ancestors:
            kv[: batch.n_ancestors] = self.ancestors[layer]
        if loads := batch.loads.at(layer):
            loads.copy(self.pool.layers[layer], kv)
        return kv

    def hand_on(self, layer: int, batch: Batch, kv: Tensor) -> None:
        """Keep the rows that the next batch and later plans need."""
        if batch.onward:
            self.carried[layer] = kv.index_select(0, batch.indices[batch.onward])
        if saves := batch.saves.at(layer):
            saves.copy(kv, self.pool.layers[layer])

    def places(self, batch: Batch, step: Step) -> Tensor:
        """Where the step's keys and values go."""
        if step not in self._places:
            self._places[step] = batch.indices[batch.places].index_select(0, step.targets)
        return self._places[step]

    def mask(self, batch: Batch, step: Step, window: int | None) -> Mask:
        if (step, window) not in self._masks:
            make = self._dense_mask if batch.padded else self._layout
            self._masks[step, window] = make(batch, step, window)
        return self._masks[step, window]

    def _layout(self, batch: Batch, step: Step, window: int | None) -> Mask:
        layout = TreeLayout(
            ends=batch.kv_ends,
            positions=batch.plan.positions[batch.kv_nodes],
            live=step.live.nonzero()[0],
            queries=batch.row_places[step.rows],
            window=window,
            device=self.pool.like.device,
        )
        few = len(step.rows) * batch.n_kv_rows <= _MOST_DENSE_PAIRS
        return layout.bias(batch.plan.dtype) if few and self._on_cpu and step.live.all() else layout

    def _dense_mask(self, batch: Batch, step: Step, window: int | None) -> Mask:
        if window not in self._biases:
            ends, positions = batch.indices[batch.mask_ends], batch.indices[batch.mask_positions]
            bias = tree_bias(ends, positions, window, batch.plan.dtype)
            self._biases[window] = bias.index_select(0, batch.indices[batch.places])
        return self._biases[window].index_select(0, step.sources)


class BlockKV:
    """One block's keys and values. Calling it gives a step's `attend`, which adds the step's."""

    def __init__(self, cache: KVCache, layer: int, batch: Batch) -> None:
        self.cache, self.layer, self.batch = cache, layer, batch
        self.kv: Tensor | None = None
        self._handed_on = False

    def __call__(self, step: Step) -> Attend:
        return make_attend(partial(self.cache.mask, self.batch, step), partial(self._add, step))

    def _add(self, step: Step, new: Tensor) -> Tensor:
        cache, layer, batch = self.cache, self.layer, self.batch
        if step.whole and batch.n_rows == batch.n_kv_rows:
            self.kv = kv = new
        else:
            if self.kv is None:
                self.kv = cache.fetch(layer, batch)
            # Detached, so that `self.kv` gains the values and never a gradient's history.
            kv = self.kv.detach().index_copy_(0, cache.places(batch, step), new)
        if not self._handed_on and step is batch.steps(layer)[-1]:
            cache.hand_on(layer, batch, self.kv)
            self._handed_on = True
        if step.kind == "kv_only":
            raise KVWritten
        return kv
