"""A sequence while it is being written, and what a decoder must do for the loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tailrace.engine.decode.generation import StopReason
from tailrace.engine.edits import Edit
from tailrace.engine.request import Ints
from tailrace.engine.sites import Site


@dataclass(eq=False, kw_only=True, slots=True)
class Row:
    """One sequence, from when it is read until it has finished. Only the loop changes it."""

    index: int
    prompt: Ints
    edits: Sequence[Edit]  # tied to this prompt
    seed: int  # it fits an int64
    limit: int  # the most tokens that it may gain
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    vectors: list[Tensor] = field(default_factory=list)  # each token's sites, end to end
    stop_reason: StopReason | None = None

    @property
    def position(self) -> int:
        """That of its newest token, which is the one that a step takes in."""
        return len(self.prompt) + len(self.ids) - 1


class StepOutput(NamedTuple):
    """What some rows got from one pass through the model. It is on the CPU."""

    tokens: Tensor  # int64 [rows]: each one's next token, from `kernels.sampling.draw`
    log_probs: Tensor  # float32 [rows]
    activations: dict[Site, Tensor]  # [rows, *shape], at the token that a step took in

    def take(self, rows: list[int]) -> "StepOutput":
        """The output of these rows, in this order."""
        order = torch.tensor(rows, device="cpu")
        activations = {site: x[order] for site, x in self.activations.items()}
        return StepOutput(self.tokens[order], self.log_probs[order], activations)


class Decoder(Protocol):
    """What holds the state of the running sequences, and takes them through the model."""

    max_rows: int  # the most that may run at once

    def admits(self, waiting: Sequence[Row]) -> int:
        """How many of the first rows can start now. With none running, at least one, or raise."""

    def start(self, rows: Sequence[Row]) -> StepOutput:
        """Run the prompts of the rows that were just admitted. No site is read."""

    def step(self, rows: Sequence[Row]) -> StepOutput:
        """Run the newest token of every running row. They come in the order that they started."""

    def release(self, rows: Sequence[Row]) -> None:
        """Forget rows that have finished."""
