"""A model that fits one GPU, on a machine that has several. It needs no Ray.

Queries are quickest on one GPU, beside its graphs, its prefix cache and the autoencoders. So the
model starts as it would with one. The other GPUs get copies, each on a thread of this process, only
once there is enough bulk work to repay their loading.
"""

import logging
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, islice, takewhile
from queue import SimpleQueue
from typing import NamedTuple

import torch

from tailrace.engine.decode.generation import Completion, Continuation, Decoding
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.chunks import CHUNK_SEQUENCES, SequenceChunk, cut_chunks
from tailrace.engine.parallel.memory import OUTPUTS_IN_FLIGHT, Budget
from tailrace.engine.parallel.schedule import InProcess, OneDevice, PlainDevice
from tailrace.engine.parallel.writers import Delivery, Writers
from tailrace.engine.request import Output, Request

# Loading a weight takes about as long as multiplying it with this many rows, whatever the size of
# the model. With less work in sight, the first GPU would finish before the others were ready.
_TOKENS_WORTH_LOADING = 200_000
# A job that comes as many short runs never has that much in sight, so it is judged by its past.
_PAST_TOKENS_WORTH_LOADING = 1_000_000
# A smaller request spends its time launching kernels, which threads cannot do side by side.
_MIN_BULK_TOKENS = 1024
_log = logging.getLogger("tailrace")


class _Replicated(InProcess):
    """The schedule. It is itself the replica on the first of `devices`."""

    _replica: type[InProcess]  # what the others are

    def __init__(
        self,
        checkpoint: Checkpoint,
        devices: Sequence[torch.device],
        dtype: torch.dtype,
        budget: Budget,
    ) -> None:
        super().__init__(checkpoint, devices[0], dtype, budget)
        self.n_replicas = len(devices)
        self.loading: list[Future[InProcess | None]] = []  # the other replicas, once begun
        self._other_devices = devices[1:]
        self._loader = ThreadPoolExecutor(len(self._other_devices), "tailrace-loader")
        self._past_tokens = 0

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        requests = iter(requests)
        first_two = list(islice(requests, 2))
        is_bulk = len(first_two) == 2 and _count_tokens(first_two[0]) >= _MIN_BULK_TOKENS
        yield from (self._spread if is_bulk else super().run)(chain(first_two, requests))

    def complete(
        self, continuations: Iterable[Continuation], decoding: Decoding
    ) -> Generator[Completion, None, None]:
        unread = iter(continuations)
        in_sight = list(islice(unread, CHUNK_SEQUENCES + 1))
        if len(in_sight) <= CHUNK_SEQUENCES:  # a step takes hardly longer for more rows
            yield from self.complete_here(in_sight, decoding)
        else:
            yield from self._share(cut_chunks(chain(in_sight, unread), decoding, self.n_replicas))

    def close(self) -> None:
        self._loader.shutdown(wait=False)
        self.loading = []
        super().close()  # type: ignore[safe-super]

    def _share(self, chunks: Iterable[SequenceChunk]) -> Generator[Completion, None, None]:
        """Give each chunk to a replica that is loaded and free."""
        self._start_loading()
        stopped, free = threading.Event(), SimpleQueue[InProcess]()
        free.put(self)

        def join(loaded: Future[InProcess | None]) -> None:
            if replica := loaded.result():
                free.put(replica)

        for loading in self.loading:
            loading.add_done_callback(join)

        def write(chunk: SequenceChunk) -> list[Completion]:
            replica = free.get()
            try:
                completions = replica.complete_here(*chunk)
                return list(takewhile(lambda _: not stopped.is_set(), completions))
            finally:
                free.put(replica)

        in_flight: deque[Future[list[Completion]]] = deque()
        threads = ThreadPoolExecutor(self.n_replicas, "tailrace-replica")
        try:
            for chunk in chunks:
                in_flight.append(threads.submit(write, chunk))
                if len(in_flight) > self.n_replicas:
                    yield from in_flight.popleft().result()
            while in_flight:
                yield from in_flight.popleft().result()
        finally:
            stopped.set()
            threads.shutdown(cancel_futures=True)

    def _spread(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        """Give each request to the replica that has the fewest in flight."""
        lanes: dict[InProcess, _Lane] = {}
        in_flight: deque[_InFlight] = deque()
        with ExitStack() as stack:
            for request in self._looking_ahead(requests):
                for replica in self._loaded():
                    if replica not in lanes:
                        lanes[replica] = _Lane(replica, stack)
                while len(in_flight) >= OUTPUTS_IN_FLIGHT * len(lanes):
                    yield in_flight.popleft().result()
                busy = [job.lane for job in in_flight]
                in_flight.append(min(lanes.values(), key=busy.count).submit(request))
            while in_flight:
                yield in_flight.popleft().result()

    def _looking_ahead(self, requests: Iterable[Request]) -> Iterator[Request]:
        """The same requests. The other replicas start loading if there are enough of them."""
        requests, in_sight, tokens = iter(requests), [], 0
        while not self.loading and (request := next(requests, None)) is not None:
            in_sight.append(request)
            tokens += _count_tokens(request)
            self._past_tokens += _count_tokens(request)
            if tokens > _TOKENS_WORTH_LOADING or self._past_tokens > _PAST_TOKENS_WORTH_LOADING:
                self._start_loading()
        return chain(in_sight, requests)

    def _start_loading(self) -> None:
        if not self.loading:
            self.loading = [self._loader.submit(self._load_replica, x) for x in self._other_devices]

    def _load_replica(self, device: torch.device) -> InProcess | None:
        try:
            return self._replica(self.checkpoint, device, self.dtype, self.budget)
        except torch.OutOfMemoryError:
            _log.warning("%s has no room for the model, so the other GPUs do its share.", device)
            return None

    def _loaded(self) -> list[InProcess]:
        others = (loading.result() for loading in self.loading if loading.done())
        return [self, *filter(None, others)]


class LocalReplicas(_Replicated, OneDevice):
    """Replicas of the tree."""

    _replica = OneDevice


class PlainReplicas(_Replicated, PlainDevice):
    """Replicas of the plain executor."""

    _replica = PlainDevice


class _Lane:
    """One replica's threads for one run: one that computes, and its writers. `stack` ends them."""

    def __init__(self, replica: InProcess, stack: ExitStack) -> None:
        self.replica = replica
        self.writers = stack.enter_context(Writers(replica.device))
        self.computer = ThreadPoolExecutor(1, "tailrace-replica")
        stack.callback(self.computer.shutdown, cancel_futures=True)

    def submit(self, request: Request) -> "_InFlight":
        return _InFlight(self, self.computer.submit(self._start, request))

    def _start(self, request: Request) -> Delivery:
        return self.writers.submit(self.replica.compute(request, self.writers), request.sink)


class _InFlight(NamedTuple):
    lane: _Lane
    delivery: Future[Delivery]

    def result(self) -> Output:
        return self.delivery.result().result()


def _count_tokens(request: Request) -> int:
    return sum(map(len, request.sequences))
