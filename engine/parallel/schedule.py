"""A schedule decides where requests run. The simplest have the whole model in this process."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from typing import Protocol

import torch

from tailrace.engine.decode.generation import Completion, Continuation, Decoding
from tailrace.engine.decode.loop import decode
from tailrace.engine.decode.on_tree import complete_on
from tailrace.engine.models.build import whole_model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.devices import current_device
from tailrace.engine.parallel.memory import Budget, RequestSize
from tailrace.engine.parallel.writers import Delivery, Writers, make_room
from tailrace.engine.plain.decoder import PlainDecoder
from tailrace.engine.plain.executor import PlainExecutor
from tailrace.engine.plain.forward import OwnForward
from tailrace.engine.request import Output, Request
from tailrace.engine.selfcheck.verdict import caching_of, habits_of, require_causal
from tailrace.engine.tree.plan import Plan, Planner
from tailrace.engine.tree.stage import Stage


class Schedule(Protocol):
    device: torch.device  # of this process, for work beside the model: the CPU if it is elsewhere
    n_replicas: int  # how many copies of the model share a long run of requests
    request_size: RequestSize  # what a job with plenty of work should aim for

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        """Each request's output, in order and on the CPU, once its sink has returned."""

    def complete(
        self, continuations: Iterable[Continuation], decoding: Decoding
    ) -> Generator[Completion, None, None]:
        """Each sequence's completion, in order. `run` may be called between two."""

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


def each_inside(
    context: Callable[[], AbstractContextManager[object]],
    completions: Generator[Completion, None, None],
) -> Generator[Completion, None, None]:
    """Make each completion inside `context`, and leave the caller's own code outside it."""
    with closing(completions):
        while True:
            with context():
                completion = next(completions, None)
            if completion is None:
                return
            yield completion


class InProcess(ABC):
    """The whole model on one device of this process, on either executor."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, budget: Budget
    ) -> None:
        self.checkpoint, self.device, self.dtype, self.budget = checkpoint, device, dtype, budget
        self.n_replicas, self.request_size = 1, budget.request_size
        self._computing = threading.RLock()
        with current_device(device):
            self._load()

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

    def complete(
        self, continuations: Iterable[Continuation], decoding: Decoding
    ) -> Generator[Completion, None, None]:
        return self.complete_here(continuations, decoding)

    def compute(self, request: Request, writers: Writers) -> Output:
        """Queue the request's work. Its output is on the device, where it may not be ready yet."""
        with self.turn():
            return self._compute(request, writers)

    def complete_here(
        self, continuations: Iterable[Continuation], decoding: Decoding, first_index: int = 0
    ) -> Generator[Completion, None, None]:
        """The completions, from this device alone. Between two, it is free for other work."""
        return each_inside(self.turn, self._complete(continuations, decoding, first_index))

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Inside, this thread has the model to itself, and its device is the current one."""
        with self._computing, current_device(self.device):
            yield

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _load(self) -> None: ...

    @abstractmethod
    def _compute(self, request: Request, writers: Writers) -> Output: ...

    @abstractmethod
    def _complete(
        self, continuations: Iterable[Continuation], decoding: Decoding, first_index: int
    ) -> Generator[Completion, None, None]: ...


class OneDevice(InProcess):
    """The tree, as one stage."""

    def close(self) -> None:
        del self.stage

    def _load(self) -> None:
        self.stage = Stage(
            self.checkpoint, range(self.checkpoint.depth + 1), self.device, self.dtype
        )
        self.planner = planner_for(self.checkpoint, self.dtype, self.budget)

    def _compute(self, request: Request, writers: Writers) -> Output:
        with planned(self.planner, [request]) as (plan,):
            state = self.stage.run(plan, progress=request.progress, empty=writers.buffers_for(plan))
            if plan.gradients:
                self.stage.backward(state)
        return state.output

    def _complete(
        self, continuations: Iterable[Continuation], decoding: Decoding, first_index: int
    ) -> Generator[Completion, None, None]:
        return complete_on(
            self.stage, self.budget, continuations, decoding, first_index=first_index
        )


class PlainDevice(InProcess):
    """The plain executor."""

    def close(self) -> None:
        del self.executor

    def _load(self) -> None:
        habits = habits_of(self.checkpoint)
        model = whole_model(self.checkpoint, self.device, self.dtype, habits.attention)
        self.executor = PlainExecutor(
            OwnForward(self.checkpoint, model, self.dtype),
            habits,
            batch_tokens=self.budget.batch_rows,
            output_bytes=self.budget.output_bytes,
        )
        if not habits.known_causal:
            require_causal(self.executor)

    def _compute(self, request: Request, writers: Writers) -> Output:
        return self.executor.run(self.executor.plan(request), request.progress)

    def _complete(
        self, continuations: Iterable[Continuation], decoding: Decoding, first_index: int
    ) -> Generator[Completion, None, None]:
        decoding = replace(decoding, sites=self.checkpoint.sites.expand(decoding.sites))
        caching = caching_of(self.checkpoint)
        # What such a model keeps of a token is not measured, so full keys and values are assumed.
        token_bytes = 2 * self.checkpoint.d_model * self.checkpoint.depth * self.dtype.itemsize
        cache_tokens = 4 * self.budget.backward_bytes // token_bytes  # half of what is free
        decoder = PlainDecoder(self.executor, decoding, caching, cache_tokens)
        return decode(
            decoder, self.checkpoint, self.dtype, continuations, decoding, first_index=first_index
        )
