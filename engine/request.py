"""What a job asks of a model, and what it gets back. All of it is plain, picklable data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.sites import Site

Ints: TypeAlias = NDArray[Any]  # of any integer type

# A copy that does not wait lands in pinned memory, which torch never gives back.
_MOST_PINNED_BYTES = 64 << 20


@dataclass(kw_only=True)
class Output:
    """The answer to a request, or one stage's part of it."""

    activations: dict[Site, Tensor] = field(default_factory=dict)  # each [taps, *its shape]
    gradients: dict[Site, Tensor] = field(default_factory=dict)  # likewise
    scores: Tensor | None = None  # [scored]
    logits: Tensor | None = None  # [taps, vocab_size]
    # If a stage gives it and it is finite, so is every residual, and the host need not look.
    residual_sum: Tensor | None = None

    def cpu(self) -> "Output":
        """The same on the host. A small output costs one wait for the device, and no more."""
        tensors = [*self.activations.values(), *self.gradients.values(), self.scores, self.logits]
        on_gpu = [x for x in tensors if x is not None and x.is_cuda]
        if not on_gpu:
            return self
        small = sum(x.nbytes for x in on_gpu) <= _MOST_PINNED_BYTES

        # Each gets memory of its own, since pickle would write all that a view shares.
        def to_host(x: Tensor) -> Tensor:
            return x.to("cpu", non_blocking=small)

        output = Output(
            activations={layer: to_host(x) for layer, x in self.activations.items()},
            gradients={layer: to_host(x) for layer, x in self.gradients.items()},
            scores=None if self.scores is None else to_host(self.scores),
            logits=None if self.logits is None else to_host(self.logits),
            residual_sum=None if self.residual_sum is None else to_host(self.residual_sum),
        )
        if small:
            torch.cuda.current_stream(on_gpu[0].device).synchronize()
        return output

    @staticmethod
    def merge(parts: Iterable["Output"]) -> "Output":
        """One output from each stage's part of it."""
        whole = Output()
        for part in parts:
            whole.activations |= part.activations
            whole.gradients |= part.gradients
            whole.scores = whole.scores if part.scores is None else part.scores
            whole.logits = whole.logits if part.logits is None else part.logits
        return whole


Sink: TypeAlias = Callable[[Output], None]


@dataclass(frozen=True, kw_only=True)
class Request:
    """One forward pass over the token tree of `sequences`.

    taps: (sequence, position) pairs, whose activations are read at each of `sites`, after edits.
    pools: for each tap, a group, numbered from 0. Residuals are then each group's float32 mean.
    scored: (sequence, position) pairs. Each sums the log-probabilities from that token on.
    edits: for some sequences, the edits to apply, in order. An edited sequence is a fork.
    logits: also give the whole vocabulary's logits at the taps.
    gradients: also give, at each tap, the gradient of its own sequence's scores. An edited
        sequence has them from its edits' layer on, after the edits, and NaN below it.
    float32: compute in float32 whatever the weights' precision, one upcast block at a time.
    keep: for each sequence, how many of its first tokens later requests will share. A cached
        prefix that this request uses and does not keep is dropped.
    sink: takes each stage's part of the output, in that stage's process, while the next request
        is computed. The caller then gets no residuals.
    progress: is told what share of the pass is done, by schedules that run in this process.
    """

    sequences: Sequence[Ints | Sequence[int]]
    sites: Sequence[Site] = ()
    taps: Ints | Sequence[tuple[int, int]] = ()
    pools: Ints | None = None
    scored: Ints | Sequence[tuple[int, int]] = ()
    edits: Mapping[int, Sequence[Edit]] = field(default_factory=dict)
    logits: bool = False
    gradients: bool = False
    float32: bool = False
    keep: Ints | Sequence[int] | None = None
    sink: Sink | None = None
    progress: Callable[[float], object] | None = None
