"""CUDA graphs. A graph keeps operations and their tensors, and none of the Python around them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tests.pretend_gpu.counts import COMPUTE_STREAM
from tests.pretend_gpu.streams import (
    Allocation,
    Step,
    Stream,
    current_stream,
    on_stream,
    synchronize,
)


class CUDAGraph:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.private: set[Allocation] = set()  # made during the capture
        self._reads: set[Allocation] = set()
        self._writes: set[Allocation] = set()
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        self._stream = current_stream()
        if self._stream.id == COMPUTE_STREAM:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self._stream.graph = self

    def record(self, step: Step, reads: list[Any], writes: list[Any]) -> None:
        """Add an operation. It then runs, for its results' shapes, and is undone at the end."""
        outside = [tensor for tensor in writes if tensor.allocation not in self.private]
        self._overwritten += [(tensor.host, tensor.host.clone()) for tensor in outside]
        self._reads |= {tensor.allocation for tensor in reads}
        self._writes |= {tensor.allocation for tensor in writes}
        self.steps.append(step)

    def capture_end(self) -> None:
        self._stream.graph = None
        with torch.inference_mode():
            while self._overwritten:
                tensor, before = self._overwritten.pop()
                tensor.copy_(before)
        self._stream.note("recording", "graph")

    def replay(self) -> None:
        stream = current_stream(self._stream.device)
        stream.queue(self._reads - self.private, self._writes - self.private)
        stream.note("replay", "graph")
        with torch.inference_mode():  # in which any tensor can be written
            for step in self.steps:
                step()

    def pool(self) -> object:
        return self


@contextmanager
def graph(
    cuda_graph: CUDAGraph, pool: object = None, stream: Stream | None = None, **_: object
) -> Iterator[None]:
    synchronize()
    with on_stream(stream or Stream()):
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()
