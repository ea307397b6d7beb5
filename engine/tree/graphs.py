"""Small batches as CUDA graphs. With few rows, launching a block's kernels outlasts running them.

A graph has fixed shapes and addresses, so rows are copied into a padded frame, attention is dense
under a mask, and every row goes through every block. Rows that the plan leaves out of a block give
values that nothing reads: their keys are zeroed, and no row that counts attends to them.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.models.weights import Rotary, Weights
from tailrace.engine.tree.batch import Batch
from tailrace.kernels.tree_attention import dense_attention, to_device

Record = Callable[[Callable[[], None]], Callable[[], object]]

_PADDED_SIZES = (16, 64, 128, 256, 384, 512, 768)
WARM_BATCHES = 2  # recording costs a few passes, so a shape must come up this often first


class Graphs:
    """Valid as long as `weights` stay where they are."""

    def __init__(self, weights: Weights, record: Record) -> None:
        self.weights, self.record = weights, record
        self._seen: Counter[tuple[int, int, bool]] = Counter()
        self._frames: dict[tuple[int, int, bool], Frame] = {}

    def frame(self, batch: Batch, rows: np.ndarray, *, backward: bool = False) -> "Frame | None":
        """A frame that holds the chosen `rows` of a batch, or None if it should run plainly."""
        fits = rows.any() and len(batch.table) < _PADDED_SIZES[-1]
        if not fits or batch.plan.dtype != self.weights.dtype:
            return None
        # The table's last row takes the keys of the padding.
        sizes = np.searchsorted(_PADDED_SIZES, [rows.sum(), len(batch.table) + 1])
        key = _PADDED_SIZES[sizes[0]], _PADDED_SIZES[sizes[1]], backward
        self._seen[key] += 1
        if self._seen[key] <= WARM_BATCHES:
            return None
        if key not in self._frames:
            self._frames[key] = Frame(self.weights, self.record, *key)
        self._frames[key].load(batch, batch.rows[rows])
        return self._frames[key]


class Frame:
    """The fixed buffers of one padded shape, and a graph for each block that has used them."""

    def __init__(
        self, weights: Weights, record: Record, rows: int, table_rows: int, backward: bool
    ) -> None:
        self.weights, self.record, self.backward = weights, record, backward
        checkpoint, like = weights.checkpoint, weights.like
        self.x, self.out, self.gradient = (like.new_zeros(rows, checkpoint.d_model) for _ in "xyz")
        self.table = like.new_zeros(table_rows, 2, *checkpoint.key_shape)
        self.places = like.new_zeros(rows, dtype=torch.int64)
        self.nodes = like.new_zeros(4, table_rows, dtype=torch.int64)
        self.rotary: Rotary = weights.rotary(self.places, weights.dtype)
        self.graphs: dict[int, Callable[[], object]] = {}

    def load(self, batch: Batch, rows: np.ndarray) -> None:
        plan, table, spare = batch.plan, batch.table, len(self.table) - 1
        nodes = np.zeros(self.nodes.shape, np.int64)
        ends = np.searchsorted(table, plan.ends[table])
        nodes[:, : len(table)] = ends, plan.positions[table], plan.born[table], plan.attended[table]
        nodes[0, spare] = spare + 1  # padding attends to itself
        self.nodes.copy_(to_device(nodes, batch.device))
        self.places.fill_(spare)[: len(rows)] = batch.tensor(np.searchsorted(table, rows))
        self.x.zero_()
        self.gradient.zero_()
        for kind, angles in self.weights.rotary(self.nodes[1, self.places], plan.dtype).items():
            for buffer, values in zip(self.rotary[kind], angles, strict=True):
                buffer.copy_(values)

    def run(self, layer: int, x: Tensor, table: Tensor, gradient: Tensor | None = None) -> Tensor:
        """As `Batch.run`, or as `Step.backward` when given the output's `gradient`."""
        self.x[: len(x)] = x
        self.table[: len(table)] = table
        if gradient is not None:
            self.gradient[: len(x)] = gradient
        if layer not in self.graphs:
            self.graphs[layer] = self.record(lambda: self._compute(layer))
        self.graphs[layer]()
        table.copy_(self.table[: len(table)])
        return self.out[: len(x)].clone()

    def _compute(self, layer: int) -> None:
        """Running it twice gives the same result, and it never waits for the host."""
        ends, positions, born, attended = self.nodes
        live = ((born < layer) & (layer <= attended))[:, None, None, None]
        query, key = self.places[:, None], torch.arange(len(ends), device=ends.device)

        def attend(
            q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None, window: int | None
        ) -> Tensor:
            table = self.table.index_copy(0, self.places, torch.stack([k, v], 1))
            self.table.copy_(table.detach())
            visible = (key <= query) & (query < ends)
            if window:
                visible &= positions[query] - positions < window
            bias = torch.where(visible, 0, -torch.inf).to(q.dtype)
            kv = torch.where(live, table, 0)
            return dense_attention(q, kv, bias, scale=scale, softcap=softcap)

        with torch.set_grad_enabled(self.backward):
            x = self.x.detach().requires_grad_(self.backward)
            y = self.weights.run_block(layer, x, self.rotary, attend)
            if self.backward:
                (y,) = torch.autograd.grad(y, x, self.gradient)
        # A row that the block leaves out keeps what it had, and so cannot grow past the type.
        self.out.copy_(
            torch.where(live[self.places, 0, 0], y, self.gradient if self.backward else x)
        )


def cuda_recorder(device: torch.device) -> Record:
    """Graphs write only to their frames and run one at a time, so they share one pool."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def record(compute: Callable[[], None]) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.device(device), torch.cuda.stream(stream):
            compute()  # libraries set themselves up on first use, which cannot be recorded
            stream.synchronize()
            graph.capture_begin(pool, capture_error_mode="thread_local")  # a sink may be copying
            try:
                compute()
            finally:
                graph.capture_end()
        torch.cuda.current_stream(device).wait_stream(stream)
        return graph.replay

    return record
