"""Keys and values: from the prefix cache and earlier batches, and on to later ones."""

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.tree.batch import Batch


class Tables:
    """A batch's table, one block at a time. `cache` and `ancestors` are by layer."""

    def __init__(
        self, cache: dict[int, Tensor], ancestors: dict[int, Tensor], batch: Batch
    ) -> None:
        plan = batch.plan
        self.cache, self.ancestors = cache, ancestors
        self.carried: dict[int, Tensor] = {}
        self._like = torch.empty(0, device=batch.device, dtype=plan.dtype)
        self._shape = len(batch.table), 2, *batch.weights.checkpoint.key_shape
        self._loads, self._saves = batch.slots(plan.load_slots), batch.slots(plan.save_slots)
        self._slots = int(max(plan.load_slots.max(), plan.save_slots.max())) + 1
        self._onward = batch.tensor(np.flatnonzero(plan.ends[batch.table] > batch.nodes.stop))

    @property
    def carries(self) -> bool:
        return len(self._onward) > 0

    def open(self, layer: int) -> Tensor:
        """The block's table, with the rows that come from earlier batches and plans filled."""
        table = self._like.new_empty(self._shape)
        if layer in self.ancestors:
            table[: len(self.ancestors[layer])] = self.ancestors[layer]
        if self._loads:
            rows, slots = self._loads
            table.index_copy_(0, rows, self._pool(layer).index_select(0, slots))
        return table

    def close(self, layer: int, table: Tensor) -> None:
        if len(self._onward):
            self.carried[layer] = table.index_select(0, self._onward)
        if self._saves:
            rows, slots = self._saves
            self._pool(layer).index_copy_(0, slots, table.index_select(0, rows))

    def _pool(self, layer: int) -> Tensor:
        pool = self.cache.get(layer, self._like)
        if len(pool) < self._slots:
            self.cache[layer] = self._like.new_empty(self._slots, *self._shape[1:])
            if len(pool):
                self.cache[layer][: len(pool)] = pool
        return self.cache[layer]
