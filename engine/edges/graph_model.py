"""A model that is whole on one device, with its blocks taken apart so that edges can be patched."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from tailrace.engine.edges.contrast import Contrast
from tailrace.engine.edges.graph import EdgeGraph
from tailrace.engine.edges.parts import BlockParts
from tailrace.engine.edges.runs import ROWS_PER_PASS, ContrastLine, PlainRuns, Runs
from tailrace.engine.edges.survey import BlockSurvey
from tailrace.engine.edges.tree_runs import TreeRuns
from tailrace.engine.errors import ModelError
from tailrace.engine.model import Model
from tailrace.engine.parallel.devices import free_bytes
from tailrace.engine.parallel.schedule import OneDevice, PlainDevice, Schedule
from tailrace.kernels.checks import out_of_memory
from tailrace.kernels.head import Head
from tailrace.kernels.precision import full_float32

_MEMORY_SHARE = 0.3  # of what is free on the device, that a batch's activations may take
_VECTORS_PER_BLOCK = 48  # of d_model: about what autograd keeps of a row, with its gradients
_MOST_PADDING = 1.3  # a line shares a batch with lines of up to this many times its rows

# Measuring a model's parts takes as long as attributing a few pairs, so they stay with its weights.
_surveyed: WeakKeyDictionary[Schedule, list[BlockParts]] = WeakKeyDictionary()


class GraphModel:
    """Making it loads the model, and refuses one with no graph. Use it inside `computing()`."""

    def __init__(self, model: Model) -> None:
        self.checkpoint, self.graph = model.checkpoint, EdgeGraph.of(model.checkpoint)
        if not isinstance(schedule := model.schedule, OneDevice | PlainDevice):
            raise ModelError(
                f"Edges are patched with the whole model on one device, and {self.checkpoint.name} "
                f"does not fit on one in {model.dtype}.\nUse a larger device, or --no-upcast with "
                "a narrower --dtype. `patch` works on stages, and streams."
            )
        if isinstance(schedule, PlainDevice) and schedule.executor.batch_tokens == 1:
            raise ModelError(
                f"The prompts in a batch of {self.checkpoint.name} change each other's values, so "
                "its edges cannot be patched. `patch` works on it."
            )
        self._schedule, self.device = schedule, schedule.device
        # glibc keeps freed blocks up to the size of the largest yet, if that is under 32 MiB.
        torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
        # The owner of a model in memory may have changed its weights since the last time.
        if self.checkpoint.in_memory or schedule not in _surveyed:
            with self.computing():
                _surveyed[schedule] = self._survey()
        self._blocks = _surveyed[schedule]

    @cached_property
    def head(self) -> Head:
        """The final norm and the whole unembedding."""
        if isinstance(self._schedule, OneDevice):
            return self._schedule.stage.weights.head
        return self.checkpoint.head(range(self.checkpoint.vocab_size)).to(self.device)

    @cached_property
    def most_rows(self) -> int:
        """How many rows a pass may have, if all their activations are kept."""
        vectors = _VECTORS_PER_BLOCK * self.graph.depth + 2 * len(self.graph.sources)
        fit = _MEMORY_SHARE * free_bytes(self.device) / (vectors * self.checkpoint.d_model * 4)
        return int(np.clip(fit, 1, ROWS_PER_PASS[self.device.type]))

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The same arithmetic whatever modes the caller has set, and our error for no memory."""
        try:
            with (
                self._schedule.turn(),
                torch.inference_mode(False),
                torch.no_grad(),
                full_float32(),
            ):
                yield
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
            raise ModelError(
                f"{self.device} is out of memory for the edges of these prompts. Use prompts that "
                "differ only near their end, or a larger device."
            ) from None

    def contrasts(
        self, lines: Sequence[ContrastLine], copies: int = 1
    ) -> Iterator[tuple[list[int], Contrast]]:
        """Yield batches of the lines, each with their indices, so that `copies` fit in a pass."""
        order = sorted(range(len(lines)), key=lambda i: (lines[i].n_scored, lines[i].n_rows))
        while order:
            size = 1
            while size < len(order) and self._share([lines[i] for i in order[: size + 1]], copies):
                size += 1
            indices, order = order[:size], order[size:]
            runs = self._runs([lines[index] for index in indices])
            yield indices, Contrast(self.graph, self._blocks, runs)

    def _share(self, lines: Sequence[ContrastLine], copies: int) -> bool:
        """Whether these lines, of which the last has the most rows, may share a batch."""
        first, last = lines[0], lines[-1]
        alike = first.n_scored == last.n_scored and last.n_rows <= _MOST_PADDING * first.n_rows
        rows = max(len(lines) * last.n_rows * copies, sum(line.start for line in lines))
        return isinstance(self._schedule, OneDevice) and alike and rows <= self.most_rows

    def _runs(self, lines: Sequence[ContrastLine]) -> Runs:
        if isinstance(self._schedule, OneDevice):
            return TreeRuns(self._schedule.stage.weights, lines)
        [line] = lines
        return PlainRuns(self._schedule.executor.forward, line)

    def _survey(self) -> list[BlockParts]:
        ids = np.random.default_rng(0).integers(self.checkpoint.vocab_size, size=(2, 6))
        ids[1, 0] = ids[0, 0]  # a first token's norm can be large enough to hide the others' errors
        runs = self._runs([ContrastLine(ids[0], ids[1], 1, lambda x, _: x)])
        record = runs.record(runs.embed(corrupted=False))
        return [
            BlockSurvey(self.checkpoint, self._module, number, runs, record).parts(
                parallel=parallel
            )
            for number, parallel in enumerate(self.graph.parallel)
        ]

    def _module(self, path: str) -> nn.Module:
        """The module of a block that has this path in the causal language model."""
        if isinstance(self._schedule, PlainDevice):
            module: nn.Module = self._schedule.executor.forward.model.get_submodule(path)
            return module
        number, _, inner = path.removeprefix(f"{self.checkpoint.paths.blocks}.").partition(".")
        return self._schedule.stage.weights.blocks[int(number) + 1].get_submodule(inner)
