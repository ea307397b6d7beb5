"""A small pass as one CUDA graph. With few rows, launching kernels takes longer than running them.

A graph is a recording of the stage's own loop, from the embedding to the scores and their gradient,
over a padded batch. Another batch with the same padded shapes only has its indices copied in.
"""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from functools import reduce
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from tailrace.engine.changes import Shape
from tailrace.engine.sites import Site
from tailrace.engine.tree.batch import Batch, OutputRows
from tailrace.engine.tree.padding import MOST_ROWS, padded_copies
from tailrace.engine.tree.plan import Plan
from tailrace.engine.tree.state import OutputBuffers, PassState
from tailrace.kernels import checks

Results: TypeAlias = dict[Hashable, Tensor]
# Runs a batch into a state, from the stage before's rows if there is one, and returns its rows.
RunBatch: TypeAlias = Callable[[PassState, Batch, Tensor | None], Tensor]

WARM_PASSES = 2  # recording costs a few passes, so a shape must come up this often first
_MOST_GRAPHS, _MOST_BYTES = 256, 1 << 30  # beyond either, the least recently used graph goes
_MOST_SHAPES_COUNTED = 4096
_MOST_PADDED_ENTRY = 1 << 15
_numbers = itertools.count(1)


class Recording(NamedTuple):
    expected: Results  # from a run that was not recorded
    replay: Callable[[], Results]


Recorder: TypeAlias = Callable[[Callable[[], Results]], Recording]


class CudaRecorder:
    """Its graphs run one at a time and are read at once, so they share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, compute: Callable[[], Results]) -> Recording:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                expected = compute()  # libraries also set themselves up, which cannot be recorded
                self.stream.synchronize()
                # Other threads may be copying an earlier output.
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
                try:
                    results = compute()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(self.stream)
        for name, result in results.items():
            result.fill_(torch.nan)  # so that what a replay fails to write shows
            expected[name].record_stream(current)

        def replay() -> Results:
            graph.replay()
            return results

        return Recording(expected, replay)


class _Graph:
    """The graph buffers of one padded shape, which are its inputs, and the way to replay it."""

    replay: Callable[[], Results]

    def __init__(
        self, batch: Batch, hidden: Tensor | None, d_model: int, device: torch.device
    ) -> None:
        self.indices = torch.empty(len(batch.indices.joined()), dtype=torch.int64, device=device)

        def buffer(table: Tensor) -> Tensor:
            return torch.empty(_padded_shape(table), dtype=table.dtype, device=device)

        self.changes = [one.change.mapped(buffer) for one in batch.plan.changes.rounds]
        self._tables = [table for change in self.changes for table in change.tables]
        self.hidden = None if hidden is None else hidden.new_zeros(batch.n_rows, d_model)
        self.nbytes = sum(x.nbytes for x in (self.indices, *self._tables))

    def load(self, batch: Batch, hidden: Tensor | None) -> None:
        _send(torch.from_numpy(batch.indices.joined()), self.indices)
        tables = (table for one in batch.plan.changes.rounds for table in one.change.tables)
        for table, buffer in zip(tables, self._tables, strict=True):
            _send(table.contiguous(), buffer[: table.shape[0]])
        if self.hidden is not None and hidden is not None:
            self.hidden[: len(hidden)] = hidden


def _send(values: Tensor, buffer: Tensor) -> None:
    buffer.copy_(values.pin_memory() if buffer.is_cuda else values, non_blocking=True)


class Graphs:
    """One stage's graphs. They hold the addresses of its weights and of its prefix cache."""

    def __init__(self, buffers: OutputBuffers, new_recorder: Callable[[], Recorder]) -> None:
        self.buffers, self.new_recorder = buffers, new_recorder
        self.failed = self._has_recorded = False
        self.clear()

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> bool:
        """Drop every graph. Returns whether any held memory, or was being recorded."""
        had_recorded, self._has_recorded = self._has_recorded, False
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._seen: Counter[Hashable] = Counter()
        self._record = self.new_recorder()  # a pool cannot be used again once its graphs have gone
        return had_recorded

    def run(self, state: PassState, hidden: Tensor | None, run_batch: RunBatch) -> Tensor | None:
        """As `run_batch` on the whole plan. None if no graph serves it, and nothing was done."""
        plan, buffers = state.plan, self.buffers
        if self.failed or not self._suits(plan):
            return None
        nodes, depth = range(len(plan.ends)), buffers.checkpoint.depth
        batch = Batch(plan, nodes, buffers.layers, depth, padded=True)
        room = min(_MOST_BYTES, plan.limits.output_bytes)
        if buffers.nbytes(plan, batch.output_rows) > room / 4:
            return None
        changes = (one.change for one in plan.changes.rounds)
        edits = [(x.kind, *map(_padded_shape, x.tables)) for x in changes]
        key = *batch.indices.signature, plan.depth, *edits
        if graph := self._graphs.get(key):
            self._graphs.move_to_end(key)
            graph.load(batch, hidden)
        elif self._is_warm(key) and (graph := self._make(batch, hidden, run_batch)):
            self._keep(key, graph, room)
        else:
            return None
        return self._unpack(graph.replay(), state, len(batch.row_nodes))

    def _suits(self, plan: Plan) -> bool:
        """A capture's passes are left alone: they are large, and recording would stall them."""
        layers, depth = self.buffers.layers, self.buffers.checkpoint.depth
        if plan.sink is not None or plan.pools is not None:
            return False
        if max(len(plan.ends), len(plan.logit_nodes)) >= MOST_ROWS:
            return False
        # A user's function may do what cannot be recorded, and a donor's buffer has no spare row.
        if any(one.change.kind in ("fn", "donor") for one in plan.changes.rounds):
            return False
        has_work = plan.depth >= max(1, layers.start)
        return has_work and (not plan.gradients or len(layers) > depth)

    def _is_warm(self, key: Hashable) -> bool:
        if len(self._seen) > _MOST_SHAPES_COUNTED:
            self._seen.clear()
        self._seen[key] += 1
        return self._seen[key] > WARM_PASSES

    def _make(self, batch: Batch, hidden: Tensor | None, run_batch: RunBatch) -> _Graph | None:
        """A loaded graph whose replay equals the same operations unrecorded, or else None."""
        device, rows = self.buffers.device, OutputRows.of(batch.plan)
        self._has_recorded = True
        graph = _Graph(batch, hidden, self.buffers.checkpoint.d_model, device)
        graph.load(batch, hidden)
        batch.indices.tensor = graph.indices

        def compute() -> Results:
            state = PassState(batch.plan, changes=graph.changes)
            self.buffers.give_rows(state, batch.output_rows, device)
            return self._pack(state, run_batch(state, batch, graph.hidden))

        def trial() -> checks.Comparison:
            expected, graph.replay = self._record(compute)
            graph.nbytes += sum(x.nbytes for x in expected.values())
            # A gradient is NaN below its fork. Sums on a GPU may differ in order between two runs.
            sides = (_unpadded(x, rows, len(batch.row_nodes)) for x in (graph.replay(), expected))
            actual, reference = ([x.nan_to_num() for x in s.values() if x.numel()] for s in sides)
            return checks.Comparison(actual, reference, 4 * checks.TOLERANCES[batch.plan.dtype])

        variant = f"number {next(_numbers)}, of {batch.n_rows} rows"
        self.failed = not checks.passes("CUDA graph", device, trial, variant=variant)
        if self.failed:
            self.clear()
        return None if self.failed else graph

    def _keep(self, key: Hashable, graph: _Graph, room: float) -> None:
        graphs = self._graphs
        graphs[key] = graph
        while len(graphs) > 1:
            if len(graphs) <= _MOST_GRAPHS and sum(x.nbytes for x in graphs.values()) <= room:
                break
            del self._seen[graphs.popitem(last=False)[0]]

    def _pack(self, state: PassState, hidden: Tensor) -> Results:
        """A pass's results as a few tensors, each of which takes one copy out of the graph."""
        output = state.output
        results: dict[Hashable, Tensor | None] = {"logits": output.logits}
        results["log_probs"] = state.log_probs
        if state.plan.depth >= self.buffers.layers.stop:  # a later stage goes on from these rows
            results["hidden"] = hidden
        for shape, sites in self._by_shape(state.plan).items():
            results["activations", shape] = torch.stack([output.activations[x] for x in sites])
            if output.gradients:
                results["gradients", shape] = torch.stack([output.gradients[x] for x in sites])
        return {name: x for name, x in results.items() if x is not None}

    def _unpack(self, results: Results, state: PassState, n_rows: int) -> Tensor:
        """Copy the results into `state`, since the next replay of any graph overwrites them."""
        own = _unpadded(results, OutputRows.of(state.plan), n_rows)
        own = {name: x.clone(memory_format=torch.contiguous_format) for name, x in own.items()}
        output, sums = state.output, []
        for shape, sites in self._by_shape(state.plan).items():
            output.activations.update(zip(sites, own["activations", shape], strict=True))
            output.gradients.update(zip(sites, own.get(("gradients", shape), ()), strict=False))
            sums.append(own["activations", shape].sum())
        output.logits, state.log_probs = own.get("logits"), own.get("log_probs")
        output.residual_sum = reduce(torch.add, sums) if sums else None
        return own.get("hidden", torch.empty(0))

    def _by_shape(self, plan: Plan) -> dict[Shape, list[Site]]:
        groups: dict[Shape, list[Site]] = {}
        for site, shape in self.buffers.tapped(plan).items():
            groups.setdefault(shape, []).append(site)
        return groups


def _padded_shape(table: Tensor) -> Shape:
    """Of the buffer for a table of edits, which serves other numbers of entries too."""
    entries, *entry = table.shape
    # A large entry, such as a basis of many directions, is not worth 63 empty ones.
    alone = entries == 1 and table.numel() > _MOST_PADDED_ENTRY
    return 1 if alone else padded_copies(entries), *entry


def _unpadded(results: Results, rows: OutputRows, n_rows: int) -> Results:
    counts: dict[Hashable, int] = {
        "hidden": n_rows,
        "logits": rows.logits,
        "log_probs": rows.targets,
    }
    return {
        name: x[: counts[name]] if name in counts else x[:, : rows.taps]
        for name, x in results.items()
    }
