"""An edit: a change to a model's activations, as plain data."""

import copy
import operator
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.errors import ModelError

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
