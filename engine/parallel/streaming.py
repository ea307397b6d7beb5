"""A model larger than memory: one device runs its stages in turn over a window of requests."""

import copy
import ctypes
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import cast

import torch
from torch import Tensor

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.weights import Weights, skeleton
from tailrace.engine.parallel.memory import Budget, Sizes
from tailrace.engine.parallel.schedule import deliver, planned, planner_for, writer_thread
from tailrace.engine.request import Output, Request
from tailrace.engine.tree.plan import Plan, Planner
from tailrace.engine.tree.stage import Pass, Stage

_ROWS_A_READ = 64  # the pages round each row are mapped too, until the file is closed


class Streaming:
    """The schedule. The next turn's weights are read while this turn computes."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, budget: Budget
    ) -> None:
        self.device, self.n_replicas = device, 1
        self.planner = planner_for(checkpoint, dtype, budget)
        self.windows = Windows(checkpoint, dtype, budget)
        self.prefetch = budget.prefetch
        coming = budget.prefetch * budget.turn_blocks * self.windows.sizes.block * dtype.itemsize
        self._growth = budget.peak_bytes - coming  # what the process may gain, between two turns
        self._reader = ThreadPoolExecutor(
            1, initializer=_one_thread if device.type == "cpu" else None
        )
        self.stage = Stage(checkpoint, range(0), device, dtype)
        self.weights = _Passing(checkpoint, device, dtype, whole_tables=budget.whole_tables)
        self.stage.weights = self.weights
        layers, step = range(checkpoint.depth + 1), budget.turn_blocks
        self.turns = [layers[: step + 1], *(layers[i : i + step] for i in layers[step + 1 :: step])]

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        for window in self.windows(requests):
            with planned(self.planner, window) as plans:
                outputs = self.run_window(plans, [r.progress for r in window if r.progress])
            while outputs:
                yield outputs.pop(0)

    def run_window(
        self, plans: Sequence[Plan], watchers: Sequence[Callable[[float], object]] = ()
    ) -> list[Output]:
        """Every plan through each turn, and then back through the turns if it wants gradients."""
        passages = [_Passage(plan) for plan in plans]
        forward = [turn for turn in self.turns if any(plan.reaches(turn) for plan in plans)]
        lowest = min((min(plan.taps) for plan in plans if plan.gradients), default=None)
        backward = [] if lowest is None else [turn for turn in forward[::-1] if turn[-1] >= lowest]
        writing: Future[None] | None = None
        with writer_thread() as writer:
            for number, stage in enumerate(self._staged(forward + backward)):
                for passage in passages:
                    step = passage.forward if number < len(forward) else passage.backward
                    if (part := step(stage)) is not None:
                        if writing:
                            writing.result()
                        writing = writer.submit(passage.deliver, part)
                    del part
                for watcher in watchers:
                    watcher((number + 1) / len(forward + backward))
            if writing:
                writing.result()
        return [Output.merge(passage.parts) for passage in passages]

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)  # a read may be a download
        del self.stage, self.weights

    def _staged(self, turns: list[range]) -> Iterator[Stage]:
        """The stage as each of `turns` in order, holding that turn's weights and the next's."""
        _return_freed_memory()
        import psutil  # here, so that `make gpu-check` runs without it

        process = psutil.Process()
        ceiling = process.memory_info().rss + self._growth
        for turn, following in zip(turns, [*turns[1:], self.turns[0]], strict=True):
            self._reader.submit(self.weights.hold_only, turn).result()  # after any read ahead
            if process.memory_info().rss > ceiling:  # not every turn: the pages must be got again
                _return_freed_memory()
            if self.prefetch:  # if it fails, the next turn's own read says why
                self._reader.submit(self.weights.read, following)
            self.stage.layers = turn
            yield self.stage


class Windows:
    """Groups requests into as many as may wait on the device between two turns."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, budget: Budget) -> None:
        self.sizes, self.limit = Sizes.of(checkpoint), budget.window_bytes
        # These plans are only weighed. A real one must run before the next is made, and which
        # replica will run it is not yet known.
        self.planner = Planner(checkpoint, dtype, batch_rows=budget.batch_rows, cache_rows=0)

    def __call__(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        window: list[Request] = []
        held = 0
        for request in requests:
            size = self._bytes_of(self.planner.plan(request))
            if window and held + size > self.limit:
                yield window
                window, held = [], 0
            window.append(request)
            held += size
        if window:
            yield window

    def _bytes_of(self, plan: Plan) -> int:
        sizes = self.sizes
        tape = plan.gradients * sizes.depth * (sizes.keys_and_values + sizes.d_model)
        waiting = sum(plan.batch_rows) * (sizes.d_model + tape)
        taps = 0 if plan.sink else sum(map(len, plan.taps.values())) * sizes.d_model
        logits = len(plan.logit_nodes) * self.planner.checkpoint.vocab_size
        return (waiting + taps) * plan.dtype.itemsize + 4 * logits


class _Passage:
    """One plan's way through the turns."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.parts: list[Output] = []
        self.hidden: list[Tensor] = []  # its batches, between two turns
        self.states: dict[range, Pass] = {}  # of the turns that it must go back through
        self.gradient: Tensor | None = None

    def forward(self, stage: Stage) -> Output | None:
        plan = self.plan
        if not plan.reaches(stage.layers):
            return None
        arrived, self.hidden = self.hidden, []
        inputs = (arrived.pop(0) for _ in plan.batch_rows) if stage.layers.start else None
        state = stage.run(plan, inputs, self.hidden.append)
        if plan.gradients and stage.layers[-1] >= min(plan.taps):
            self.states[stage.layers] = state
            return None
        return state.output

    def backward(self, stage: Stage) -> Output | None:
        if (state := self.states.pop(stage.layers, None)) is None:
            return None
        self.gradient = stage.backward(state, self.gradient)
        return state.output

    def deliver(self, part: Output) -> None:
        self.parts.append(deliver(part, self.plan.sink))


class _Passing(Weights):
    """Weights of which only a few blocks are in memory at a time."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, whole_tables: bool
    ) -> None:
        super().__init__(checkpoint, range(0), device, dtype)
        self._whole_tables = whole_tables
        self._empty = getattr(skeleton(checkpoint), self.family.blocks)
        # Copies on a stream of their own run beside the kernels.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def read(self, layers: range) -> None:
        """Safe beside a thread that computes with other layers."""
        for layer in layers:
            if layer and layer not in self.blocks:
                with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                    block = self._fill(copy.deepcopy(self._empty[layer - 1]), layer - 1)
                if self._stream:
                    self._stream.synchronize()
                self.blocks = self.blocks | {layer: block}

    def hold_only(self, layers: range) -> None:
        if self._stream:  # the next read will reuse the memory that queued kernels still need
            torch.cuda.synchronize(self.like.device)
        for layer in [layer for layer in self.blocks if layer not in layers]:
            self.blocks.pop(layer).to("meta")  # at once, though the module may be in a cycle
        self._tables.clear()
        vars(self).pop("head", None)
        self.read(layers)

    def embed(self, tokens: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
        if self._whole_tables:
            return super().embed(tokens, positions, dtype)
        name = f"{self.family.embedding}.weight"
        ids, places = tokens.unique(return_inverse=True)
        table = _TableOnDisk(self.checkpoint, name, self.like)
        self._tables[name] = torch.cat([table[part.tolist()] for part in ids.split(_ROWS_A_READ)])
        try:
            return super().embed(places, positions, dtype)
        finally:
            del self._tables[name]

    def _table(self, name: str, rows: int) -> Tensor:
        if self._whole_tables or name in self._tables or name != self.checkpoint.unembedding_name:
            return super()._table(name, rows)
        return cast(Tensor, _TableOnDisk(self.checkpoint, name, self.like))


class _TableOnDisk:
    """Stands in for a table of the vocabulary, which is only ever taken some rows at a time."""

    def __init__(self, checkpoint: Checkpoint, name: str, like: Tensor) -> None:
        self.checkpoint, self.name, self.like = checkpoint, name, like

    def __len__(self) -> int:
        return self.checkpoint.vocab_size

    def __getitem__(self, rows: slice | list[int]) -> Tensor:
        ids = list(range(len(self))[rows]) if isinstance(rows, slice) else rows
        return self.checkpoint.rows(self.name, ids).to(self.like)


def _one_thread() -> None:
    """A second team of OpenMP threads on the same cores would stall the one that computes."""
    from threadpoolctl import threadpool_limits

    torch.get_num_threads()  # torch sets a thread's count at first use, which would undo this
    threadpool_limits(1, "openmp")  # for this thread only, unlike torch.set_num_threads


def _return_freed_memory() -> None:
    """glibc seldom reuses the holes that freed tensors leave, so the process would keep growing."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
