"""A decoding step as one CUDA graph: the embedding, the blocks with their edits, and the draw.

Rows are padded to a few sizes. The lengths of the sequences are data, so one graph serves them all.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from tailrace.engine.request import Ints
from tailrace.engine.tree.graphs import WARM_PASSES, CudaRecorder, Results
from tailrace.kernels import checks

# Takes a step's integers [kinds, rows], and the stage before's rows if there is one.
Compute: TypeAlias = Callable[[Tensor, Tensor | None], Results]
DRAWS = "draws"  # the result that holds the tokens

_ROW_STEP = 32
# A graph for more rows serves fewer nearly as fast, so a new one must first come up this often.
_STEPS_BEFORE_SHRINKING = 32
_numbers = itertools.count(1)


def padded_size(rows: int) -> int:
    """A power of two up to 32, and then a multiple of that."""
    return 1 << (rows - 1).bit_length() if rows <= _ROW_STEP else rows + -rows % _ROW_STEP


class _StepGraph(NamedTuple):
    """A way to replay a step, and the graph buffers that it reads."""

    replay: Callable[[], Results]
    integers: Tensor
    hidden: Tensor | None


class StepGraphs:
    """One stage's graphs. They hold the addresses of its pool, its slot tables and its edits."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.failed = device, dtype, False
        self.clear()

    def clear(self) -> None:
        self._graphs: dict[int, _StepGraph] = {}
        self._seen: Counter[int] = Counter()
        self._record = CudaRecorder(self.device)  # its pool cannot outlive its graphs

    def run(
        self, compute: Compute, integers: Ints, hidden: Tensor | None, states: Sequence[Tensor]
    ) -> Results | None:
        """As `compute`. None if no graph serves these rows, and nothing was done.

        `states` are what a step changes in place, by row. The next replay overwrites the results.
        """
        rows = integers.shape[1]
        size = padded_size(rows)
        if size not in self._graphs and not self.failed:
            self._seen[size] += 1
            has_larger = any(other > size for other in self._graphs)
            if self._seen[size] > (_STEPS_BEFORE_SHRINKING if has_larger else WARM_PASSES):
                self._make(size, compute, integers, hidden, states)
        if not (sizes := [other for other in self._graphs if other >= size]):
            return None
        graph = self._graphs[min(sizes)]
        _load(graph, integers, hidden)
        return {name: x[:rows] for name, x in graph.replay().items()}

    def _make(
        self,
        size: int,
        compute: Compute,
        integers: Ints,
        hidden: Tensor | None,
        states: Sequence[Tensor],
    ) -> None:
        """Record a graph, and keep it if its replay equals the same step unrecorded."""
        graph = _StepGraph(
            dict,
            torch.empty(len(integers), size, dtype=torch.int64, device=self.device),
            None if hidden is None else hidden.new_zeros(size, hidden.shape[1]),
        )
        _load(graph, integers, hidden)
        # Keys and values may be written again and again, but a recurrence would move on each time.
        saved = [(state[:size], state[:size].clone()) for state in states]

        def restore() -> None:
            for state, before in saved:
                state.copy_(before)

        def trial() -> checks.Comparison:
            expected, replay = self._record(lambda: compute(graph.integers, graph.hidden))
            self._graphs[size] = graph._replace(replay=replay)
            restore()
            # Sums on a GPU may differ in order between two runs, and so may a token at a near-tie.
            actual, reference = (
                [x[: integers.shape[1]].nan_to_num() for name, x in side.items() if name != DRAWS]
                for side in (replay(), expected)
            )
            return checks.Comparison(actual, reference, 4 * checks.TOLERANCES[self.dtype])

        variant = f"decoding step {next(_numbers)}, of {size} rows"
        self.failed = not checks.passes("CUDA graph", self.device, trial, variant=variant)
        restore()
        if self.failed:
            self.clear()


def _load(graph: _StepGraph, integers: Ints, hidden: Tensor | None) -> None:
    """A padding row is token 0 at position 0, unedited, and its table names the spare slot."""
    padded = torch.zeros(graph.integers.shape, dtype=torch.int64, device="cpu")
    padded[:, : integers.shape[1]] = torch.from_numpy(integers)
    graph.integers.copy_(padded.pin_memory(), non_blocking=True)
    if graph.hidden is not None and hidden is not None:
        graph.hidden[: len(hidden)] = hidden
