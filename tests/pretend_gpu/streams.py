"""Streams and events. Work is done at once, while vector clocks check the order of it."""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from tests.pretend_gpu.counts import COMPUTE_STREAM, Kind, note, source_line
from tests.pretend_gpu.shim import MOST_DEVICES, shim

DeviceLike: TypeAlias = torch.device | str | int | None
Step: TypeAlias = Callable[[], object]
CAPACITY = 80 << 30


class Tick(NamedTuple):
    """One piece of work: the stream that it was queued on, and its number there."""

    stream: "Stream"
    number: int


class Clock(dict["Stream", int]):
    """For each stream, how much of its work is known to be done."""

    def merge(self, other: "Clock") -> None:
        for stream, number in list(other.items()):
            self[stream] = max(self.get(stream, 0), number)

    def covers(self, tick: Tick) -> bool:
        return self.get(tick.stream, 0) >= tick.number


class Copy(NamedTuple):
    """A copy to or from pinned memory that the host has not yet waited for."""

    tick: Tick
    destination: torch.Tensor | None  # if that is on the host
    finish: Step


@dataclass
class Machine:
    """All that the devices share."""

    visible: int = 1
    capacity: int = CAPACITY  # bytes per device
    allocated: list[int] = field(default_factory=lambda: [0] * MOST_DEVICES)
    peak: list[int] = field(default_factory=lambda: [0] * MOST_DEVICES)
    streams: dict[tuple[int, int], "Stream"] = field(default_factory=dict)
    host: Clock = field(default_factory=Clock)  # what the host has waited for
    copies: list[Copy] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # found where nothing can be raised
    lock: threading.RLock = field(default_factory=threading.RLock)

    def wait_for(self, clock: Clock) -> None:
        with self.lock:
            self.host.merge(clock)
            self._finish(lambda copy: self.host.covers(copy.tick))

    def deliver_copies(self, clock: Clock, buffers: list[torch.Tensor]) -> None:
        """A stream sees its own earlier copies into `buffers`, though the host has not waited."""
        self._finish(
            lambda copy: (
                copy.destination is not None
                and any(_overlap(copy.destination, buffer) for buffer in buffers)
                and clock.covers(copy.tick)
            )
        )

    def _finish(self, is_done: Callable[[Copy], bool]) -> None:
        with self.lock:
            copies, self.copies = self.copies, []
            for copy in copies:
                if is_done(copy):
                    copy.finish()
                else:
                    self.copies.append(copy)


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    first, second = sorted([one, other], key=torch.Tensor.data_ptr)
    return second.data_ptr() < first.data_ptr() + first.nbytes


machine = Machine()
_stream_ids = itertools.count(COMPUTE_STREAM + 1)


class Recorder(Protocol):
    """A graph that is being captured."""

    private: set["Allocation"]

    def record(self, step: Step, reads: list[Any], writes: list[Any]) -> None: ...


class Stream:
    def __init__(self, device: DeviceLike = None, priority: int = 0, *, default: bool = False):
        self.device = torch.device("cuda", device_index(device))
        self.id = COMPUTE_STREAM if default else next(_stream_ids)
        self.clock = Clock()
        self.graph: Recorder | None = None
        machine.streams[self.device.index, self.id] = self

    def __repr__(self) -> str:
        return f"stream {self.id} of {self.device}"

    def wait_stream(self, other: "Stream") -> None:
        self.clock.merge(other.clock)

    def wait_event(self, event: "Event") -> None:
        self.clock.merge(event.clock)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self, why: str = "synchronize") -> None:
        if self.graph:
            raise RuntimeError(f"CUDA error: not permitted when a stream is capturing ({why})")
        self.note("wait", why)
        machine.wait_for(self.clock)

    def note(self, kind: Kind, what: str) -> None:
        note(kind, what, self.device.index, self.id)

    def queue(self, reads: Iterable["Allocation"], writes: Iterable["Allocation"]) -> Tick:
        """Add one piece of work. It must come after other streams' uses of the same memory."""
        with machine.lock:
            self.clock.merge(machine.host)
            self.clock[self] = self.clock.get(self, 0) + 1
            tick = Tick(self, self.clock[self])
            for allocation in reads:
                allocation.read(tick)
            for allocation in writes:
                allocation.write(tick)
            return tick


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self.clock, self.time = Clock(), 0.0
        self.stream: Stream | None = None

    def record(self, stream: Stream | None = None) -> None:
        self.stream = stream or current_stream()
        self.clock, self.time = Clock(self.stream.clock), time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        machine.wait_for(self.clock)
        return True

    def synchronize(self) -> None:
        done = all(machine.host.covers(Tick(*work)) for work in self.clock.items())
        if self.stream and not done:
            self.stream.note("wait", "event")
        machine.wait_for(self.clock)

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end.time - self.time)


class Allocation:
    """The memory of a tensor and its views: the stream that owns it, and its latest uses."""

    def __init__(self, home: Stream, nbytes: int) -> None:
        self.home, self.nbytes = home, nbytes
        self.last_write: Tick | None = None
        self.uses: dict[Stream, Tick] = {}  # since that write
        self.lent_to: set[Stream] = set()  # by `record_stream`
        index = home.device.index
        machine.allocated[index] += nbytes
        if machine.allocated[index] > machine.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes.")
        machine.peak[index] = max(machine.peak[index], machine.allocated[index])

    def read(self, tick: Tick) -> None:
        self._require([self.last_write] if self.last_write else [], tick.stream)
        self.uses[tick.stream] = tick

    def write(self, tick: Tick) -> None:
        self._require(self.uses.values(), tick.stream)
        self.last_write, self.uses = tick, {tick.stream: tick}

    def _require(self, earlier: Iterable[Tick], stream: Stream) -> None:
        for tick in earlier:
            if not stream.clock.covers(tick):
                raise RuntimeError(f"a race: {stream} did not wait for {tick.stream}")

    def __del__(self, machine: Machine = machine) -> None:  # which at exit outlives the module
        """torch hands freed memory straight to the next tensor of its own stream."""
        machine.allocated[self.home.device.index] -= self.nbytes
        for stream, tick in self.uses.items():
            done = machine.host.covers(tick) or self.home.clock.covers(tick)
            if not done and stream not in self.lent_to and not sys.is_finalizing():
                machine.faults.append(
                    f"memory of {self.home} was freed at {source_line()} while {stream} may use it"
                )


def launch(name: str, stream: Stream, step: Step, reads: list[Any], writes: list[Any]) -> None:
    """Account for one kernel on these device tensors. `step` would do its work again."""
    if stream.graph:
        stream.graph.record(step, reads, writes)
    else:
        stream.queue([t.allocation for t in reads], [t.allocation for t in writes])
        stream.note("launch", name)


def device_index(device: DeviceLike = None) -> int:
    index = device if isinstance(device, int | None) else torch.device(device).index
    index = shim.get_device() if index is None else index
    if index >= machine.visible:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return int(index)


def default_stream(device: DeviceLike = None) -> Stream:
    return machine.streams.get((device_index(device), COMPUTE_STREAM)) or Stream(
        device, default=True
    )


def current_stream(device: DeviceLike = None) -> Stream:
    index = device_index(device)
    return machine.streams.get((index, shim.get_stream(index))) or default_stream(index)


def synchronize(device: DeviceLike = None) -> None:
    """Wait for every stream of a device."""
    current_stream(device).synchronize()
    for stream in list(machine.streams.values()):
        if stream.device.index == device_index(device):
            machine.wait_for(stream.clock)


@contextmanager
def on_device(device: DeviceLike) -> Iterator[None]:
    before = shim.get_device()
    shim.set_device(before if device == -1 else device_index(device))
    try:
        yield
    finally:
        shim.set_device(before)


@contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    stream = stream or current_stream()
    before = shim.get_stream(stream.device.index)
    shim.set_stream(stream.device.index, stream.id)
    try:
        with on_device(stream.device):
            yield
    finally:
        shim.set_stream(stream.device.index, before)
