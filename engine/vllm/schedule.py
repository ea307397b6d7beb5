"""The schedule that runs requests through vLLM. Each replica is a Ray actor, even a single one:
vLLM changes the environment, the logging and torch itself in any process that starts it."""

import contextlib
import logging
import os
import re
import tempfile
import traceback
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from typing import Any

import ray
import torch

from tailrace.engine.decode.generation import Completion, Continuation, Decoding
from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel import cluster
from tailrace.engine.parallel.chunks import SequenceChunk, cut_chunks
from tailrace.engine.parallel.cluster import ClusterError
from tailrace.engine.parallel.memory import RequestSize
from tailrace.engine.parallel.placement import Placement, parse_bytes
from tailrace.engine.request import Output, Request
from tailrace.engine.tree.plan import Plan
from tailrace.engine.vllm.replica import PLANS_AT_ONCE, Launch, VllmReplica
from tailrace.engine.vllm.worker import is_from_sink

_STOP_S = 5.0


class VllmSchedule:
    """Replicas take requests in turn, and each has a few under way so that its batches are full."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        tensor_parallel: int,
        options: Mapping[str, Any],
    ) -> None:
        self.address, self.device = placement.address, torch.device("cpu")
        self.request_size = RequestSize()  # vLLM fills its batches from several requests
        self.launch, self.n_replicas = _arrange(checkpoint, placement, tensor_parallel, options)
        self.actors: list[Any] = []
        self._start()

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        return self._results(map(self.launch.plan, requests))

    def complete(
        self, continuations: Iterable[Continuation], decoding: Decoding
    ) -> Generator[Completion, None, None]:
        chunks = cut_chunks(continuations, decoding, self.n_replicas)
        for completions in self._results(map(self.launch.checked, chunks)):
            yield from completions

    def close(self) -> None:
        actors, self.actors = self.actors, []
        if actors and self._session == cluster.session():
            stopping = [actor.stop.remote() for actor in actors]
            ray.wait(stopping, num_returns=len(stopping), timeout=_STOP_S)
            for actor in actors:
                ray.kill(actor)  # vLLM's workers end when their parent does

    def _results(self, works: Iterable[Plan | SequenceChunk]) -> Generator[Any, None, None]:
        if self._session != cluster.session():
            self._start()
        tasks: deque[Any] = deque()
        for index, work in enumerate(works):
            packed = cluster.pack(work)
            if len(tasks) == PLANS_AT_ONCE * self.n_replicas:
                yield self._result(tasks.popleft())
            self._require_session()
            tasks.append(self.actors[index % self.n_replicas].run.remote(packed))
        while tasks:
            yield self._result(tasks.popleft())

    def _start(self) -> None:
        logging.getLogger("tailrace").warning("Starting vLLM, which can take a minute or more.")
        cluster.connect(self.address)
        self._session, launch = cluster.session(), self.launch
        gpus = launch.n_workers if launch.device_type == "cuda" and launch.gpu is None else 0
        # No cores are reserved: a loaded model that is idle would keep readouts from running.
        kind = ray.remote(_Host).options(
            num_cpus=0,
            num_gpus=gpus,
            scheduling_strategy="SPREAD",
            max_restarts=cluster.RETRIES,
            max_task_retries=cluster.RETRIES,
        )
        self.actors = [kind.remote(launch) for _ in range(self.n_replicas)]
        try:
            placed = [actor.__ray_ready__.remote() for actor in self.actors]
            if ray.wait(placed, num_returns=len(placed), timeout=cluster.PLACEMENT_S)[1]:
                raise ClusterError(
                    f"Ray found no room for {self.n_replicas} vLLM replicas in "
                    f"{cluster.PLACEMENT_S:.0f} s. Close other models, or use fewer replicas."
                )
            nothing = cluster.pack(launch.plan(Request(sequences=[[0]])))
            for task in [actor.run.remote(nothing) for actor in self.actors]:
                self._result(task)
        except BaseException:
            self.close()
            raise

    def _require_session(self) -> None:
        if self._session != cluster.session():  # any call would start a Ray with its own defaults
            raise ClusterError("Ray was shut down while vLLM ran. The same call resumes.")

    def _result(self, task: Any) -> Any:
        self._require_session()
        try:
            result = ray.get(task)
        except ray.exceptions.RayError as error:
            raise ClusterError(
                f"a vLLM replica was lost {cluster.RETRIES + 1} times ({type(error).__name__}). "
                "If it ran out of memory, lower --memory; the same command resumes."
            ) from error
        if isinstance(result, Exception):
            raise result
        return result


class _Host:
    """The actor. If its process dies, Ray makes another and sends the unanswered plans again."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.replica: VllmReplica | None = None
        self.failure = ""
        # vLLM's workers tell what went wrong only in what they print.
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        for stream in (1, 2):
            os.dup2(self.log.fileno(), stream)

    async def run(self, packed: bytes) -> Output | list[Completion] | Exception:
        """The answer to a plan, or to a chunk of a generation. The first call starts vLLM."""
        try:
            work = cluster.unpack(packed)
            if self.replica is None:
                with self._explained("could not start"):
                    self.replica = VllmReplica(self.launch)
                    await self.replica.check_head()
            with self._explained("failed"):
                if isinstance(work, SequenceChunk):
                    return await self.replica.complete(work)
                return await self.replica.run(work)
        except Exception as error:  # Ray prints what is raised, if the caller has stopped asking
            return error

    async def stop(self) -> None:
        self.failure = "vLLM was stopped."
        if self.replica is not None:
            self.replica.close()

    @contextlib.contextmanager
    def _explained(self, what: str) -> Generator[None, None, None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, ModelError) or is_from_sink(error):
                raise
            # The other plans that are under way fail too, for the same reason.
            self.failure = self.failure or f"vLLM {what}: {self._diagnose(error)}"
            raise ModelError(self.failure) from None

    def _diagnose(self, error: Exception) -> str:
        """One line with the first cause, and one that names a file with all the rest."""
        self.log.seek(0)
        log = self.log.read().decode(errors="replace") + "".join(traceback.format_exception(error))
        causes = re.findall(r"ERROR .*?\] [\w.]*(?:Error|Exception): (.+)", log)
        cause = " ".join((causes[0] if causes else str(error)).split())[:300] or repr(error)
        with tempfile.NamedTemporaryFile(
            prefix="tailrace-vllm-", suffix=".log", delete=False
        ) as file:
            file.write(log.encode(errors="replace"))
        advice = "Try a larger --tensor-parallel. " if "memory" in cause.lower() else ""
        return f"{cause}\n{advice}Its log is {file.name} on {os.uname().nodename}."


def _arrange(
    checkpoint: Checkpoint, placement: Placement, tensor_parallel: int, options: Mapping[str, Any]
) -> tuple[Launch, int]:
    """How to start a replica, and how many: by default as many as the GPUs hold."""
    stages, split = placement.stages or 1, tensor_parallel
    kind, index = placement.device_type(), torch.device(placement.device or "cpu").index
    cluster.connect(placement.address)
    nodes, gpu = cluster.nodes(), None
    room = len(nodes)
    if kind == "cuda":
        counts = [node.gpus for node in nodes] if index is None else [1]
        room = sum(count // (stages * split) for count in counts)
        if room < (placement.replicas or 1):
            raise ModelError(
                f"Each vLLM replica needs {stages * split} GPUs on one machine, and there is room "
                f"for {room} such. Lower --tensor-parallel, --stages or --replicas."
            )
        if index is not None:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu = visible.split(",")[index] if visible else str(index)
    replicas = placement.replicas or room
    cores = [node.cpus for node in nodes if node.cpus] or [1]
    launch = Launch(
        checkpoint=checkpoint,
        dtype=placement.precision(checkpoint),
        device_type=kind,
        vllm_options=options,
        tensor_parallel=tensor_parallel,
        stages=stages,
        memory=None if placement.memory is None else parse_bytes(placement.memory),
        threads=max(1, min(sum(cores) // replicas, *cores) // (stages * split)),
        gpu=gpu,
    )
    return launch, replicas
