"""A schedule runs requests through stages. This is the plainest: one stage, in this process."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Protocol

import torch

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.memory import Budget
from tailrace.engine.request import Output, Request, Sink
from tailrace.engine.tree.graphs import Graphs, cuda_recorder
from tailrace.engine.tree.plan import Plan, Planner
from tailrace.engine.tree.stage import Stage

_LAST_WRITE_S = 2.0  # after Ctrl-C: time for a finished window to be committed


class Schedule(Protocol):
    device: torch.device  # of this process, for work beside the model: the CPU if it is elsewhere
    n_replicas: int  # how many copies of the model share a long run of requests

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        """Each request's output, in order and on the CPU, once its sink has returned."""

    def close(self) -> None:
        """Let go of the weights, and of any processes that hold them."""


def deliver(output: Output, sink: Sink | None) -> Output:
    """Hand a stage's output to the sink, and return what is left for the caller."""
    output = output.cpu()
    if sink is None:
        return output
    sink(output)
    return Output(gradients=output.gradients, scores=output.scores, logits=output.logits)


@contextmanager
def writer_thread() -> Iterator[ThreadPoolExecutor]:
    """Where sinks run. Ctrl-C leaves a slow one behind, which is safe: commits are whole."""
    writer, interrupted = ThreadPoolExecutor(1), False
    try:
        yield writer
    except KeyboardInterrupt:
        interrupted = True
        wait([writer.submit(lambda: None)], _LAST_WRITE_S)
        raise
    finally:
        writer.shutdown(wait=not interrupted)


def planner_for(checkpoint: Checkpoint, dtype: torch.dtype, budget: Budget) -> Planner:
    return Planner(checkpoint, dtype, batch_rows=budget.batch_rows, cache_rows=budget.cache_rows)


@contextmanager
def planned(planner: Planner, requests: Iterable[Request]) -> Iterator[list[Plan]]:
    """Plans that the body must run, or send to be run, before any others are made."""
    try:
        yield [planner.plan(request) for request in requests]
    except BaseException:
        planner.cache.clear()  # it counts on keys and values that were never saved
        raise


class OneDevice:
    """The whole model on one device."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, budget: Budget
    ) -> None:
        self.device, self.n_replicas = device, 1
        self.stage = Stage(checkpoint, range(checkpoint.depth + 1), device, dtype)
        if device.type == "cuda":
            self.stage.graphs = Graphs(self.stage.weights, cuda_recorder(device))
        self.planner = planner_for(checkpoint, dtype, budget)

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        writing: Future[Output] | None = None
        with writer_thread() as writer:
            for request in requests:
                output = self._compute(request)
                if writing:
                    yield writing.result()
                    writing = None
                if request.sink:
                    writing = writer.submit(deliver, output, request.sink)
                else:
                    yield deliver(output, None)
                del output
            if writing:
                yield writing.result()

    def _compute(self, request: Request) -> Output:
        with planned(self.planner, [request]) as (plan,):
            state = self.stage.run(plan, progress=request.progress)
            if plan.gradients:
                self.stage.backward(state)
        return state.output

    def close(self) -> None:
        del self.stage
