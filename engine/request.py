"""What a job asks of a model, and what it gets back. All of it is plain, picklable data."""

import copy
import operator
import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.engine.errors import ModelError

Ints: TypeAlias = NDArray[Any]  # of any integer type

# A copy that does not wait lands in pinned memory, which torch never gives back.
_MOST_PINNED_BYTES = 64 << 20
_uids = random.Random()  # not the shared generator, which users seed
os.register_at_fork(after_in_child=_uids.seed)


@dataclass(frozen=True, kw_only=True, eq=False)
class Edit:
    """A change to the residual stream at one layer: `add` a vector, or `replace` it with one.

    The vector is [d_model], or [len(positions), d_model]. Negative positions count from the end
    of the prompt. "all" is every token, answers and generated ones too. With `donor`, the
    replacement is the unedited residual at that position of the same sequence. A token that
    `positions` names twice is edited once.
    """

    layer: int
    positions: int | Sequence[int] | Literal["all"] = -1
    add: Tensor | None = None
    replace: Tensor | None = None
    donor: int | None = None
    # Sequences share their edited rows where they share this, so vectors are never compared.
    uid: str = field(default_factory=lambda: f"{_uids.getrandbits(128):x}", init=False, repr=False)

    def __post_init__(self) -> None:
        if [self.add is None, self.replace is None, self.donor is None].count(False) != 1:
            raise ModelError("An edit takes exactly one of add, replace and donor.")
        for name in ("layer", "donor"):
            if not isinstance(number := getattr(self, name), int | None):  # such as an argmax
                object.__setattr__(self, name, operator.index(number))
        if not (isinstance(self.positions, str) and self.positions == "all"):
            object.__setattr__(self, "positions", _as_positions(self.positions))
        if self.donor is None:
            vector = torch.as_tensor(self.vector).detach().to("cpu", torch.float32, copy=True)
            rows = [(), (len(self.positions),)] if isinstance(self.positions, tuple) else [()]
            finite = np.isfinite(vector.numpy()).all()
            if vector.ndim == 0 or vector.shape[:-1] not in rows or not finite:
                raise ModelError("An edit takes one finite vector, or one for each position.")
            object.__setattr__(self, "replace" if self.add is None else "add", vector)

    @property
    def vector(self) -> Tensor | None:
        """What is added or put in place. A donor's edit has none."""
        return self.replace if self.add is None else self.add

    def resolve(self, length: int) -> Sequence[int]:
        """Its positions, from 0, in a sequence of `length` tokens. One may come twice."""
        if not isinstance(self.positions, tuple):
            return range(length)
        resolved = [p % length for p in self.positions if -length <= p < length]
        if len(resolved) < len(self.positions):
            raise ModelError(f"Positions {self.positions} do not fit in {length} tokens.")
        return resolved

    def rows_by_position(self, length: int) -> dict[int, int]:
        """Each token that it edits, once, with the row of its vector that goes there."""
        positions, vector = self.resolve(length), self.vector
        if vector is None or vector.ndim == 1:
            return dict.fromkeys(positions, 0)
        rows: dict[int, int] = {}
        for row, position in enumerate(positions):
            first = rows.setdefault(position, row)
            if first != row and not torch.equal(vector[first], vector[row]):
                raise ModelError(
                    f"An edit names token {position} twice, with two different vectors. "
                    "Name it once, or give two edits."
                )
        return rows

    def on_prompt(self, length: int) -> Self:
        """The same edit, tied to a prompt of `length` tokens so that more tokens may follow."""
        tied = copy.copy(self)
        if isinstance(self.positions, tuple):
            object.__setattr__(tied, "positions", tuple(self.resolve(length)))
        return tied


def _as_positions(given: Any) -> tuple[int, ...]:
    if type(given) is int:  # a sweep makes thousands of these
        return (given,)
    if isinstance(given, range) and len(given):
        return tuple(given)
    positions = np.atleast_1d(given)
    if positions.ndim != 1 or positions.dtype.kind not in "iu":
        raise ModelError("An edit's positions are a number, a list of them, or 'all'.")
    return tuple(positions.tolist())


@dataclass(kw_only=True)
class Output:
    """The answer to a request, or one stage's part of it."""

    residuals: dict[int, Tensor] = field(default_factory=dict)  # layer -> [taps, d_model]
    gradients: dict[int, Tensor] = field(default_factory=dict)  # layer -> [taps, d_model]
    scores: Tensor | None = None  # [scored]
    logits: Tensor | None = None  # [taps, vocab_size]
    # If a stage gives it and it is finite, so is every residual, and the host need not look.
    residual_sum: Tensor | None = None

    def cpu(self) -> "Output":
        """The same on the host. A small output costs one wait for the device, and no more."""
        tensors = [*self.residuals.values(), *self.gradients.values(), self.scores, self.logits]
        on_gpu = [x for x in tensors if x is not None and x.is_cuda]
        if not on_gpu:
            return self
        small = sum(x.nbytes for x in on_gpu) <= _MOST_PINNED_BYTES

        # Each gets memory of its own, since pickle would write all that a view shares.
        def to_host(x: Tensor) -> Tensor:
            return x.to("cpu", non_blocking=small)

        output = Output(
            residuals={layer: to_host(x) for layer, x in self.residuals.items()},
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
            whole.residuals |= part.residuals
            whole.gradients |= part.gradients
            whole.scores = whole.scores if part.scores is None else part.scores
            whole.logits = whole.logits if part.logits is None else part.logits
        return whole


Sink: TypeAlias = Callable[[Output], None]


@dataclass(frozen=True, kw_only=True)
class Request:
    """One forward pass over the token tree of `sequences`.

    taps: (sequence, position) pairs, whose residuals are read at each of `layers`, after edits.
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
    layers: Sequence[int] = ()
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
