"""What a Ray actor runs: one stage of one replica."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import ray
import torch

from tailrace.engine.decode.generation import Completion
from tailrace.engine.decode.on_tree import complete_on
from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.chunks import SequenceChunk
from tailrace.engine.parallel.cluster import ClusterError, unpack
from tailrace.engine.parallel.link import Link
from tailrace.engine.parallel.memory import Arrangement
from tailrace.engine.parallel.schedule import PlainDevice
from tailrace.engine.parallel.streaming import Streaming
from tailrace.engine.parallel.writers import Delivery, Writers
from tailrace.engine.request import Output
from tailrace.engine.selfcheck.verdict import Executor
from tailrace.engine.tree.plan import Plan
from tailrace.engine.tree.stage import Stage
from tailrace.engine.tree.state import PassState


class Worker:
    """Ray calls its methods on several threads and in any order, so that it can answer a ping,
    compute and write at once. One thread does all the computing, in the order of the tickets."""

    def __init__(self, threads: int) -> None:
        self._computer = ThreadPoolExecutor(
            1, initializer=torch.set_num_threads, initargs=(threads,)
        )
        self._turn = threading.Condition()
        self.next_ticket = 0
        self._in_step = threading.Lock()

    def ping(self) -> None:
        pass

    def load(self, rank: int, *others: Any) -> None:
        """`_load`, on the thread that computes."""
        try:
            self._computer.submit(self._load, rank, *others).result()
        except (ModelError, OSError) as error:
            node = ray.util.get_node_ip_address()
            raise ClusterError(f"stage {rank + 1}, on the Ray node at {node}: {error}") from None

    def run(self, ticket: int, packed: bytes) -> list[Output | Completion]:
        """This stage's part of each plan's output, once the sinks have returned; or, for a chunk
        of a generation, of each completion."""
        work = unpack(packed)
        with self._turn:
            self._turn.wait_for(lambda: self.next_ticket == ticket)
            computing = self._computer.submit(self._compute, work)
            self.next_ticket += 1
            self._turn.notify_all()
        return [out.result() if isinstance(out, Delivery) else out for out in computing.result()]

    def _load(
        self,
        rank: int,
        checkpoint: Checkpoint,
        arrangement: Arrangement,
        executor: Executor,
        link: str,
    ) -> None:
        stages, dtype, self._budget = arrangement.stages, arrangement.dtype, arrangement.budget
        # Ray shows each actor only its own GPU.
        device = torch.device("cuda:0" if arrangement.device_type == "cuda" else "cpu")
        self._is_linked = len(stages) > 1
        if self._is_linked:
            self._link = Link(link, rank, len(stages), device)
        self._writers = Writers(device)
        self.runner: Stage | Streaming | PlainDevice
        if executor == "plain":
            self.runner = PlainDevice(checkpoint, device, dtype, self._budget)
        elif arrangement.streams:
            self.runner = Streaming(checkpoint, device, dtype, self._budget)
        else:
            self.runner = Stage(checkpoint, stages[rank], device, dtype)

    def _compute(self, work: Any) -> Sequence[Output | Delivery | Completion]:
        """`work` is a chunk, or a list of the plans of this runner's executor."""
        # An error leaves this held, until the driver ends the actor. If the stage went on, its
        # neighbour would take the next plan's batches for the rest of this one's, and commit them.
        self._in_step.acquire()
        runner = self.runner
        results: Sequence[Output | Delivery | Completion]
        if isinstance(work, SequenceChunk):
            results = list(self._complete(work))
        elif isinstance(runner, PlainDevice):
            results = [self._writers.submit(runner.executor.run(x), x.sink) for x in work]
        elif isinstance(runner, Streaming):
            results = runner.sweep(work)  # it calls the sinks itself, turn by turn
        else:
            results = self._run_stage(runner, work)
        self._in_step.release()
        return results

    def _complete(self, chunk: SequenceChunk) -> Iterable[Completion]:
        """The stages of a pipeline all run the same loop, and so need no driver between steps."""
        if isinstance(self.runner, PlainDevice):
            return self.runner.complete_here(*chunk)
        if isinstance(self.runner, Streaming):
            return self.runner.complete(*chunk)
        return complete_on(
            self.runner,
            self._budget,
            chunk.continuations,
            chunk.decoding,
            link=self._link if self._is_linked else None,
            first_index=chunk.first_index,
        )

    def _run_stage(self, stage: Stage, plans: Sequence[Plan]) -> list[Output | Delivery]:
        """All forward and then all backward, so that stages overlap in both directions."""
        states = [self._forward(stage, plan) for plan in plans]
        for state in states:
            if state.plan.gradients:
                self._backward(stage, state)
        return [
            self._writers.submit(state.output, state.plan.sink)
            if state.plan.reaches(stage.layers)
            else state.output
            for state in states
        ]

    def _forward(self, stage: Stage, plan: Plan) -> PassState:
        if not plan.reaches(stage.layers):
            return PassState(plan)
        width, inputs, emit = stage.checkpoint.d_model, None, None
        if stage.layers.start:
            inputs = (self._link.receive(rows, width, plan.dtype, -1) for rows in plan.batch_rows)
        if stage.checkpoint.depth not in stage.layers:
            emit = partial(self._link.send, step=1)
        return stage.run(plan, inputs, emit, empty=self._writers.buffers_for(plan))

    def _backward(self, stage: Stage, state: PassState) -> None:
        plan, gradient = state.plan, None
        if stage.checkpoint.depth not in stage.layers:
            rows = sum(plan.batch_rows)
            gradient = self._link.receive(rows, stage.checkpoint.d_model, plan.dtype, 1)
        gradient = stage.backward(state, gradient)
        if stage.layers.start:
            self._link.send(gradient, -1)
