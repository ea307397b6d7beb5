"""A schedule runs requests through stages. This is the plainest: one stage, in this process."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.devices import current_device
from tailrace.engine.parallel.memory import Budget, RequestSize
from tailrace.engine.parallel.writers import Delivery, Writers, make_room
from tailrace.engine.request import Output, Request
from tailrace.engine.tree.plan import Plan, Planner
from tailrace.engine.tree.stage import Stage


class Schedule(Protocol):
    device: torch.device  # of this process, for work beside the model: the CPU if it is elsewhere
    n_replicas: int  # how many copies of the model share a long run of requests
    request_size: RequestSize  # what a job with plenty of work should aim for

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        """Each request's output, in order and on the CPU, once its sink has returned."""

    def close(self) -> None:
        """Let go of the weights, and of any processes that hold them."""


def planner_for(checkpoint: Checkpoint, dtype: torch.dtype, budget: Budget) -> Planner:
    return Planner(
        checkpoint,
        dtype,
        batch_rows=budget.batch_rows,
        cache_rows=budget.cache_rows,
        output_bytes=budget.output_bytes,
        backward_bytes=budget.backward_bytes,
    )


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
        self.device, self.budget = device, budget
        self.n_replicas, self.request_size = 1, budget.request_size
        with current_device(device):
            self.stage = Stage(checkpoint, range(checkpoint.depth + 1), device, dtype)
        self.planner = planner_for(checkpoint, dtype, budget)
        self._computing = threading.RLock()

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        deliveries: deque[Delivery] = deque()
        with Writers(self.device) as writers:
            for request in requests:
                if request.sink is None:
                    while deliveries:
                        yield deliveries.popleft().result()
                    yield self.compute(request, writers).cpu()
                else:
                    deliveries.append(writers.submit(self.compute(request, writers), request.sink))
                    yield from make_room(deliveries, self.budget.output_bytes)
            while deliveries:
                yield deliveries.popleft().result()

    def compute(self, request: Request, writers: Writers) -> Output:
        """Queue the request's work. Its output is on the device, where it may not be ready yet."""
        with (
            self._computing,
            current_device(self.device),
            planned(self.planner, [request]) as plans,
        ):
            (plan,) = plans
            state = self.stage.run(plan, progress=request.progress, empty=writers.buffers_for(plan))
            if plan.gradients:
                self.stage.backward(state)
        return state.output

    def close(self) -> None:
        del self.stage
