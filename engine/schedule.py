"""A schedule runs requests through stages. This is the plainest: one stage, in this process."""

from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch

from tailrace.engine.checkpoint import Checkpoint
from tailrace.engine.plan import Planner
from tailrace.engine.request import Output, Request, Sink
from tailrace.engine.sizes import Sizes, free_bytes
from tailrace.engine.stage import Stage


class Schedule(Protocol):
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


class OneDevice:
    """The whole model on one device. `spare_bytes` is what it may use beside the weights."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        spare_bytes: int | None = None,
    ) -> None:
        self.stage = Stage(checkpoint, range(checkpoint.depth + 1), device, dtype)
        sizes = Sizes.of(checkpoint)
        if spare_bytes is None:  # the embedding and the unembedding are read later
            spare_bytes = (
                free_bytes(device) - (sizes.embedding + sizes.unembedding) * dtype.itemsize
            )
        self.planner = Planner(
            checkpoint,
            dtype,
            batch_rows=sizes.batch_rows(spare_bytes, device.type, dtype),
            cache_rows=sizes.cache_rows(spare_bytes, checkpoint.depth, dtype),
        )

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        writing: Future[Output] | None = None
        with ThreadPoolExecutor(1) as writer:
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
        try:
            state = self.stage.run(self.planner.plan(request))
            if request.gradients:
                self.stage.backward(state)
        except BaseException:
            self.planner.cache.clear()  # it counts on keys and values that were never saved
            raise
        return state.output

    def close(self) -> None:
        del self.stage
