"""The write path: from a stage's output to its sink, while the next batch is computed.

The thread that computes never waits for its device. It marks the place in its stream at which an
output will be complete, and goes on. Each of several writer threads takes one part of that output,
copies it to pinned memory on a side stream, and hands it to the sink. A part may first be reduced
on that stream, so that only what is kept of it leaves the device.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from tailrace.engine.request import Output, Sink
from tailrace.engine.tree.plan import Plan
from tailrace.engine.tree.state import Empty
from tailrace.kernels.buffers import Recycler

# Writers that wait for one flush all wake together, and fewer would then leave the disk idle.
WRITERS = 16
_MAX_WAITING_OUTPUTS = 8  # more would be no faster, and a crash would lose them
_LAST_WRITE_S = 2.0  # after Ctrl-C: time for what is already computed to be committed


class Part(NamedTuple):
    """Some of an output, and the sink that takes it."""

    output: Output
    sink: Sink
    reduce: Callable[[Output], Output] | None = None  # applied on the device, before the copy

    def reduced(self) -> Output:
        """What the sink takes, which is still on the output's device."""
        return self.reduce(self.output) if self.reduce else self.output


@runtime_checkable
class DivisibleSink(Protocol):
    """A sink whose work can be done in parts, side by side and in any order."""

    def divide(self, output: Output) -> Iterable[Part]:
        """Cut `output` into views. It may still be on its device, so no value may be read."""


@dataclass(frozen=True)
class Delivery:
    """One output on its way to its sink."""

    writes: list[Future[None]]
    rest: Future[Output]
    n_bytes: int

    def done(self) -> bool:
        return self.rest.done() and all(write.done() for write in self.writes)

    def result(self) -> Output:
        """Wait for the sink, and return what is left for the caller: all but the residuals."""
        for write in self.writes:
            write.result()
        return self.rest.result()


class Writers:
    """The threads that call sinks. They and their memory last as long as a `with` block."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pool = ThreadPoolExecutor(WRITERS, "tailrace-writer")
        self._memory = Recycler()
        self._recent: deque[Delivery] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Ctrl-C leaves a slow sink behind, which is safe because commits are whole."""
        if kind is KeyboardInterrupt:
            wait([write for delivery in self._recent for write in delivery.writes], _LAST_WRITE_S)
            self._pool.shutdown(wait=False, cancel_futures=True)
        else:
            self._pool.shutdown()

    def buffers_for(self, plan: Plan) -> Empty | None:
        """On a CPU, rows for a sink go in memory that was used before, and that a disk can read."""
        return self._recycled if plan.sink is not None and self.device.type == "cpu" else None

    def submit(self, output: Output, sink: Sink | None) -> Delivery:
        """Start delivering `output`. Call this from the thread that queued its computation."""
        computed = None
        if self.device.type == "cuda":
            computed = torch.cuda.current_stream(self.device).record_event()
        parts: Iterable[Part] = []
        if sink is not None:
            parts = sink.divide(output) if isinstance(sink, DivisibleSink) else [Part(output, sink)]
        writes = [self._pool.submit(self._write, part, computed) for part in parts]
        if sink is None:  # the caller keeps it, and pinned memory is never given back
            rest = self._pool.submit(self._fetch, output, computed)
        else:
            rest = self._pool.submit(
                self._to_host, partial(replace, output, activations={}), computed
            )
        n_bytes = sum(x.nbytes for x in output.activations.values())
        delivery = Delivery(writes, rest, n_bytes)
        while self._recent and self._recent[0].done():
            self._recent.popleft()
        self._recent.append(delivery)
        return delivery

    def _recycled(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        if not rows:
            return torch.empty(0, width, dtype=dtype)
        return torch.from_numpy(self._memory.empty(rows, width * dtype.itemsize)).view(dtype)

    def _write(self, part: Part, computed: torch.cuda.Event | None) -> None:
        part.sink(self._to_host(part.reduced, computed))

    def _fetch(self, output: Output, computed: torch.cuda.Event | None) -> Output:
        if computed is None:
            return output
        stream = _side_stream(self.device)
        with torch.cuda.stream(stream):
            stream.wait_event(computed)
            return output.cpu()

    def _to_host(self, take: Callable[[], Output], computed: torch.cuda.Event | None) -> Output:
        """Copy `take()` from the GPU once it is `computed`. Its memory is held until then."""
        if computed is None:
            return take()
        stream = _side_stream(self.device)
        with torch.cuda.stream(stream):
            stream.wait_event(computed)
            output = take()
            on_host = Output(
                activations={layer: _pinned(x) for layer, x in output.activations.items()},
                gradients={layer: _pinned(x) for layer, x in output.gradients.items()},
                scores=None if output.scores is None else _pinned(output.scores),
                logits=None if output.logits is None else _pinned(output.logits),
            )
        # A blocking event lets the thread sleep. Any other wait would spin on a core.
        stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        return on_host


def make_room(waiting: deque[Delivery], max_bytes: int) -> list[Output]:
    """Take the results that are ready, in order, and wait for more until another output fits.

    That output is taken to be as large as the last. All of them together may hold `max_bytes`.
    """
    results = []
    while waiting:
        needed = sum(delivery.n_bytes for delivery in waiting) + waiting[-1].n_bytes
        fits = needed <= max_bytes and len(waiting) < _MAX_WAITING_OUTPUTS
        if fits and not waiting[0].done():
            break
        results.append(waiting.popleft().result())
    return results


def _pinned(x: Tensor) -> Tensor:
    """Start a copy of `x` to pinned memory.

    torch keeps a pinned buffer when it is freed and hands it out again. Each writer holds one part
    at a time, so after their first parts the writers go round one small ring of buffers.
    """
    if not x.is_cuda:
        return x
    return torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x, non_blocking=True)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # torch deals out streams from a small pool for each priority. Graphs are recorded on streams of
    # the default one, and a copy on such a stream would be recorded too.
    return torch.cuda.Stream(device, priority=-1)
