"""Stages and replicas as Ray actors: handing out requests, and replacing what dies or freezes.

The driver sends plans and gets back what the sinks leave. Batches go from actor to actor.
"""

import logging
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tailrace.engine.decode.generation import Completion, Continuation, Decoding
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel import cluster
from tailrace.engine.parallel.chunks import SequenceChunk, cut_chunks, merge_completions
from tailrace.engine.parallel.cluster import ClusterError
from tailrace.engine.parallel.link import LinkLost, forget
from tailrace.engine.parallel.memory import Arrangement
from tailrace.engine.parallel.schedule import planned, planner_for
from tailrace.engine.parallel.streaming import SweepGrouper
from tailrace.engine.parallel.worker import Worker
from tailrace.engine.plain.lengths import LengthGroups
from tailrace.engine.plain.plan import plan_lines
from tailrace.engine.request import Output, Request
from tailrace.engine.selfcheck.verdict import Executor, habits_of

SILENCE_S = 60.0  # an actor that answers no ping for this long is replaced
_PING_S = 1.0
_log = logging.getLogger("tailrace")
_Actor: Any = ray.remote(Worker)


class _Lost(Exception):
    """A replica has lost one of its actors, through no fault of the work."""


@dataclass(eq=False)
class _Job:
    """Work that goes to one replica whole, and to another if that one is lost."""

    work: list[Request] | SequenceChunk
    results: list[Any] | None = None  # outputs or completions
    error: BaseException | None = None
    wanted: bool = True

    @property
    def is_done(self) -> bool:
        return self.results is not None or self.error is not None


class _Sent(NamedTuple):
    """A job that a replica has been given, and its task on each stage."""

    job: _Job
    tasks: list[Any]


class _Reservation(NamedTuple):
    """One replica's placement group, what each of its actors takes of it, and their threads."""

    group: Any
    resources: dict[str, Any]
    threads: int


class RaySchedule:
    """The schedule. All its work is done inside `run`, on the caller's thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        arrangement: Arrangement,
        executor: Executor,
        address: str | None,
    ) -> None:
        self.executor: Executor = executor
        self.checkpoint, self.arrangement, self.address = checkpoint, arrangement, address
        self.device, self.n_replicas = torch.device("cpu"), arrangement.replicas
        self.request_size = arrangement.budget.request_size
        self.replicas: list[RayReplica] = []
        self._queue: deque[_Job] = deque()
        self._losses = 0  # since a job last finished
        # One job in each stage, and one whose sinks are being called or whose plan is on its way.
        self._jobs_per_replica = len(arrangement.stages) + 1
        try:
            while not self.replicas or any(replica.loading for replica in self.replicas):
                self._advance()
        except BaseException:
            self.close()
            raise

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        return self._results(self._groups(requests))

    def complete(
        self, continuations: Iterable[Continuation], decoding: Decoding
    ) -> Generator[Completion, None, None]:
        return self._results(cut_chunks(continuations, decoding, self.n_replicas))

    def _results(
        self, groups: Iterator[list[Request] | SequenceChunk]
    ) -> Generator[Any, None, None]:
        jobs: deque[_Job] = deque()
        room = self._jobs_per_replica * self.arrangement.replicas
        try:
            while True:
                # Outputs are given in order, so replicas may get only so far ahead of a slow one.
                while len(jobs) < 4 * room and sum(not job.is_done for job in jobs) < room:
                    if (group := next(groups, None)) is None:
                        break
                    jobs.append(_Job(group))
                    self._queue.append(jobs[-1])
                    self._dispatch()
                if not jobs:
                    return
                if error := next((job.error for job in jobs if job.error), None):
                    raise error
                if jobs[0].is_done:
                    yield from jobs.popleft().results or ()
                else:
                    self._advance()
        finally:
            for job in jobs:  # those that were sent run to their end, since later plans rely on it
                job.wanted = False

    def close(self) -> None:
        while self.replicas:
            self._retire(self.replicas[-1])

    def _groups(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        arrangement, requests = self.arrangement, iter(requests)
        if arrangement.streams:
            yield from SweepGrouper(self.checkpoint, arrangement.dtype, arrangement.budget)(
                requests
            )
        for request in requests:
            # A stage waits for its gradient, so only requests that travel together can overlap.
            companions = len(arrangement.stages) - 1 if request.gradients else 0
            yield [request, *islice(requests, companions)]

    def _dispatch(self) -> None:
        while self._queue:
            ready = (replica for replica in self.replicas if replica.is_ready)
            replica = min(ready, key=lambda replica: len(replica.in_flight), default=None)
            if replica is None or len(replica.in_flight) >= self._jobs_per_replica:
                return
            job = self._queue[0]
            try:
                if job.wanted and not job.is_done:
                    replica.send(job)
            except Exception as error:
                job.error = error
            except BaseException:  # Ctrl-C, perhaps with only some of the stages told
                self._retire(replica)
                raise
            self._queue.popleft()

    def _advance(self) -> None:
        """Start what is missing, hand out work, and wait a moment for something to happen."""
        if any(replica.session != cluster.session() for replica in self.replicas):
            self.close()
        while len(self.replicas) < self.arrangement.replicas:
            cluster.connect(self.address)
            self.replicas.append(RayReplica(self.checkpoint, self.arrangement, self.executor))
        self._dispatch()
        if awaited := [task for replica in self.replicas for task in replica.unfinished]:
            ray.wait(awaited, timeout=_PING_S)
        for replica in list(self.replicas):
            try:
                if replica.collect():
                    self._losses = 0
            except _Lost as loss:
                self._replace(replica, loss)
            except BaseException as error:  # its stages are now out of step
                self._retire(replica)
                if not any(job.error is error for job, _ in replica.in_flight):
                    raise

    def _replace(self, replica: "RayReplica", loss: _Lost) -> None:
        self._retire(replica)
        self._losses += 1
        if self._losses > cluster.RETRIES * self.arrangement.replicas:
            self._losses = 0
            raise ClusterError(
                f"the stages were lost again and again; the last time, {loss}.\n"
                "If they ran out of memory, lower --memory. The same command resumes."
            )
        _log.warning("A stage was lost: %s. Its replica is being started again.", loss)

    def _retire(self, replica: "RayReplica") -> None:
        self.replicas.remove(replica)
        self._queue.extendleft(job for job, _ in reversed(replica.in_flight))
        replica.stop()


class RayReplica:
    """One actor for each stage, in one placement group. Making it does not block."""

    def __init__(
        self, checkpoint: Checkpoint, arrangement: Arrangement, executor: Executor
    ) -> None:
        self.session = cluster.session()
        self._planned = _planning(checkpoint, arrangement, executor)
        self.in_flight: deque[_Sent] = deque()
        self._tickets = 0
        link = f"tailrace/{uuid.uuid4().hex}"
        group, resources, threads = _reserve(arrangement)
        self.actors: list[Any] = []
        self.stop = weakref.finalize(self, _stop, self.session, self.actors, group, link)
        self.stop.atexit = False  # Ray ends a job's actors with it
        for rank in range(len(arrangement.stages)):
            options = _Actor.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
                max_concurrency=len(arrangement.stages) + 3,  # its jobs, and a ping
                **resources,
            )
            self.actors.append(options.remote(threads))
        self.loading = [
            actor.load.remote(rank, checkpoint, arrangement, executor, link)
            for rank, actor in enumerate(self.actors)
        ]
        self._pings = [actor.ping.remote() for actor in self.actors]
        self._pinged, self._has_answered = time.monotonic(), False
        self.unfinished: list[Any] = list(self.loading)

    @property
    def is_ready(self) -> bool:
        return not self.loading and self.session == cluster.session()

    def send(self, job: _Job) -> None:
        with (
            nullcontext(job.work)
            if isinstance(job.work, SequenceChunk)
            else self._planned(job.work) as work
        ):
            packed = ray.put(cluster.pack(work))
        tasks = [actor.run.remote(self._tickets, packed) for actor in self.actors]
        self._tickets += 1
        self.unfinished += tasks
        self.in_flight.append(_Sent(job, tasks))

    def collect(self) -> int:
        """Give finished jobs their outputs, and count them. It raises whatever went wrong."""
        finished, self.unfinished = _split(self.unfinished)
        for task in finished:
            if error := _failure_of(task):
                for job, tasks in self.in_flight:
                    if task in tasks and not isinstance(error, _Lost):
                        job.error = error
                raise error
        self.loading = [task for task in self.loading if task in self.unfinished]
        self._check_pulse()
        count = 0
        while self.in_flight and not any(
            task in self.unfinished for task in self.in_flight[0].tasks
        ):
            job, tasks = self.in_flight[0]
            merge = merge_completions if isinstance(job.work, SequenceChunk) else Output.merge
            job.results = [merge(parts) for parts in zip(*ray.get(tasks), strict=True)]
            self.in_flight.popleft()
            count += 1
        return count

    def _check_pulse(self) -> None:
        answered, self._pings = _split(self._pings)
        for error in filter(None, map(_failure_of, answered)):
            raise error
        waited = time.monotonic() - self._pinged
        if not self._pings:
            self._has_answered = True
            if waited > _PING_S:
                self._pings = [actor.ping.remote() for actor in self.actors]
                self._pinged = time.monotonic()
        elif self._has_answered and waited > SILENCE_S:
            raise _Lost(f"it gave no answer for {SILENCE_S:.0f} s")
        elif not self._has_answered and waited > cluster.PLACEMENT_S:
            raise ClusterError(
                f"Ray found no room for {len(self.actors)} stages in {cluster.PLACEMENT_S:.0f} s. "
                "Close other models, or use fewer stages or replicas; the same command resumes."
            )


def _planning(
    checkpoint: Checkpoint, arrangement: Arrangement, executor: Executor
) -> Callable[[list[Request]], AbstractContextManager[object]]:
    """What makes one replica's plans. That is done here, so that a bad request stops no actor."""
    if executor == "tree":
        return partial(planned, planner_for(checkpoint, arrangement.dtype, arrangement.budget))
    groups = LengthGroups.of(checkpoint.config, pads=habits_of(checkpoint).pads)
    plan = partial(plan_lines, checkpoint, arrangement.dtype, groups)
    return lambda requests: nullcontext([plan(request) for request in requests])


def _reserve(arrangement: Arrangement) -> _Reservation:
    """No cores are reserved: a loaded model that is idle would keep readouts from ever running."""
    n_stages, nodes = len(arrangement.stages), cluster.nodes()
    if arrangement.device_type == "cuda":
        threads = min((node.cpus // node.gpus for node in nodes if node.gpus), default=1)
        group = ray.util.placement_group([{"GPU": 1}] * n_stages, "PACK")
        return _Reservation(group, {"num_cpus": 0, "num_gpus": 1}, max(1, threads))
    cores = [node.cpus for node in nodes]
    threads = min(sum(cores) // arrangement.n_devices, *cores)
    # Ray counts only part of a machine's memory as a resource.
    memory = min(
        arrangement.budget.weight_bytes, sum(n.memory for n in nodes) // (2 * arrangement.n_devices)
    )
    selector = {"ray.io/node-id": f"in({','.join(node.id for node in nodes)})"}
    group = ray.util.placement_group(
        [{"memory": memory}] * n_stages, "SPREAD", bundle_label_selector=[selector] * n_stages
    )
    return _Reservation(group, {"num_cpus": 0, "memory": memory}, max(1, threads))


def _split(tasks: list[Any]) -> tuple[list[Any], list[Any]]:
    """The tasks that have ended, and the others."""
    return ray.wait(tasks, num_returns=len(tasks), timeout=0) if tasks else ([], [])


def _failure_of(task: Any) -> BaseException | None:
    try:
        ray.get(task)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, LinkLost):
            return _Lost(f"its link broke ({error.cause})")
        return cluster.cause_of(error)
    except ray.exceptions.RayError as error:
        return _Lost(f"its process or node ended ({type(error).__name__})")
    return None


def _stop(session: str | None, actors: list[Any], group: Any, link: str) -> None:
    if session != cluster.session():  # that Ray has gone, and any call would start another
        return
    with suppress(ray.exceptions.RayError):
        for actor in actors:
            ray.kill(actor)
        ray.util.remove_placement_group(group)
        forget(link)
