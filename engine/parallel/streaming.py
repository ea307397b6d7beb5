"""A model larger than memory: one device runs its blocks a few at a time.

A turn is the few blocks that are in memory together. A sweep takes a group of requests through
every turn, so each weight is read once per sweep.
"""

import ctypes
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from tailrace.engine.decode.generation import Completion, Continuation, Decoding
from tailrace.engine.decode.on_tree import complete_on
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.streamed_weights import StreamedWeights
from tailrace.engine.parallel.devices import current_device
from tailrace.engine.parallel.memory import Budget, Sizes
from tailrace.engine.parallel.schedule import each_inside, planned, planner_for
from tailrace.engine.parallel.writers import Delivery, Writers, make_room
from tailrace.engine.request import Output, Request
from tailrace.engine.tree.plan import Plan, Planner
from tailrace.engine.tree.stage import Stage
from tailrace.engine.tree.state import PassState
from tailrace.kernels import allowance


class Streaming:
    """The schedule. The next turn's weights are read while this turn computes."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, budget: Budget
    ) -> None:
        assert budget.streaming is not None
        self.device, self.budget, self.prefetch = device, budget, budget.streaming.prefetch
        self.n_replicas, self.request_size = 1, budget.request_size
        self.planner = planner_for(checkpoint, dtype, budget)
        self.sweeps = SweepGrouper(checkpoint, dtype, budget)
        self.weights = StreamedWeights(checkpoint, device, dtype, budget.streaming.whole_tables)
        self.stage = Stage(checkpoint, range(0), device, dtype, streamed=self.weights)
        layers, step = range(checkpoint.depth + 1), budget.streaming.turn_blocks
        self.turns = [layers[: step + 1], *(layers[i : i + step] for i in layers[step + 1 :: step])]
        self._growth = budget.peak_bytes  # what the process may gain, between two turns
        if self.prefetch:  # the next turn's weights are not yet read at that moment
            self._growth -= step * self.sweeps.sizes.block * dtype.itemsize
        self._reader = ThreadPoolExecutor(
            1, initializer=_one_thread if device.type == "cpu" else None
        )

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        for group in self.sweeps(requests):
            with planned(self.planner, group) as plans:
                outputs = self.sweep(plans, [r.progress for r in group if r.progress])
            while outputs:
                yield outputs.pop(0)

    def complete(
        self, continuations: Iterable[Continuation], decoding: Decoding, first_index: int = 0
    ) -> Generator[Completion, None, None]:
        """Each step reads every weight once, for all the rows that are running."""
        turns = partial(self._staged, self.turns)
        completions = complete_on(
            self.stage, self.budget, continuations, decoding, turns=turns, first_index=first_index
        )
        return each_inside(partial(current_device, self.device), completions)

    def sweep(
        self, plans: Sequence[Plan], watchers: Sequence[Callable[[float], object]] = ()
    ) -> list[Output]:
        """Every plan through each turn, and then back through the turns if it wants gradients."""
        passages = [_Passage(plan) for plan in plans]
        forward = [turn for turn in self.turns if any(plan.reaches(turn) for plan in plans)]
        lowest = min((plan.lowest_layer for plan in plans if plan.gradients), default=None)
        backward = [] if lowest is None else [turn for turn in forward[::-1] if turn[-1] >= lowest]
        waiting: deque[Delivery] = deque()
        with Writers(self.device) as writers, current_device(self.device):
            for number, stage in enumerate(self._staged(forward + backward)):
                for passage in passages:
                    step = passage.forward if number < len(forward) else passage.backward
                    if (part := step(stage)) is not None:
                        waiting.append(passage.deliver(part, writers))
                        del part  # so that it is freed as soon as it is written
                        make_room(waiting, self.budget.output_bytes)
                for watcher in watchers:
                    watcher((number + 1) / len(forward + backward))
            return [passage.result() for passage in passages]

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)  # a read may be a download
        del self.stage, self.weights

    def _staged(self, turns: list[range]) -> Iterator[Stage]:
        """The stage as each of `turns` in order, holding that turn's weights and the next's."""
        _return_freed_memory()
        ceiling = allowance.resident_memory() + self._growth
        for turn, following in zip(turns, [*turns[1:], self.turns[0]], strict=True):
            self._reader.submit(self.weights.hold_only, turn).result()  # after any read ahead
            if allowance.resident_memory() > ceiling:  # not every turn: new pages are slow to get
                _return_freed_memory()
            if self.prefetch:  # if it fails, the next turn's own read says why
                self._reader.submit(self.weights.read, following)
            self.stage.layers = turn
            yield self.stage


class SweepGrouper:
    """Groups requests into as many as may wait on the device between two turns."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, budget: Budget) -> None:
        assert budget.streaming is not None
        self.sizes, self.limit = Sizes.of(checkpoint), budget.streaming.sweep_bytes
        # These plans are only weighed. A real one must run before the next is made, and which
        # replica will run it is not yet known.
        self.planner = Planner(checkpoint, dtype, batch_rows=budget.batch_rows, cache_rows=0)

    def __call__(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        group: list[Request] = []
        held = 0
        for request in requests:
            size = self._bytes_of(self.planner.plan(request))
            if group and held + size > self.limit:
                yield group
                group, held = [], 0
            group.append(request)
            held += size
        if group:
            yield group

    def _bytes_of(self, plan: Plan) -> int:
        sizes = self.sizes
        per_row = sizes.d_model
        if plan.gradients:  # each block's input, keys and values are kept for the way back
            per_row += sizes.cached(range(sizes.depth + 1)) + sizes.depth * sizes.d_model
        shape = self.planner.checkpoint.sites.shape
        read = () if plan.sink else plan.taps.items()
        taps = sum(len(nodes) * math.prod(shape(site)) for site, nodes in read)
        logits = len(plan.logit_nodes) * self.planner.checkpoint.vocab_size
        return (sum(plan.batch_rows) * per_row + taps) * plan.dtype.itemsize + 4 * logits


class _Passage:
    """One plan's way through the turns."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.deliveries: list[Delivery] = []  # of each turn's part of its output
        self.hidden: list[Tensor] = []  # its batches, between two turns
        self.states: dict[range, PassState] = {}  # of the turns that it must go back through
        self.gradient: Tensor | None = None

    def forward(self, stage: Stage) -> Output | None:
        """Run one turn. Its part of the output is returned, unless gradients are still to come."""
        plan = self.plan
        if not plan.reaches(stage.layers):
            return None
        arrived, self.hidden = self.hidden, []
        inputs = (arrived.pop(0) for _ in plan.batch_rows) if stage.layers.start else None
        state = stage.run(plan, inputs, self.hidden.append)
        if plan.gradients and stage.layers[-1] >= plan.lowest_layer:
            self.states[stage.layers] = state
            return None
        return state.output

    def backward(self, stage: Stage) -> Output | None:
        if (state := self.states.pop(stage.layers, None)) is None:
            return None
        self.gradient = stage.backward(state, self.gradient)
        return state.output

    def deliver(self, part: Output, writers: Writers) -> Delivery:
        self.deliveries.append(writers.submit(part, self.plan.sink))
        return self.deliveries[-1]

    def result(self) -> Output:
        return Output.merge(delivery.result() for delivery in self.deliveries)


def _one_thread() -> None:
    """A second team of OpenMP threads on the same cores would stall the one that computes."""
    from threadpoolctl import threadpool_limits

    torch.get_num_threads()  # torch sets a thread's count at first use, which would undo this
    threadpool_limits(1, "openmp")  # for this thread only, unlike torch.set_num_threads


def _return_freed_memory() -> None:
    """glibc seldom reuses the holes that freed tensors leave, so the process would keep growing."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
