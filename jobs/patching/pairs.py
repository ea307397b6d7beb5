"""Patching one prompt with another's residuals, at each layer and position."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.model import Model
from tailrace.engine.request import Edit, Ints
from tailrace.jobs.core.scoring import Line, run_groups


@dataclass(frozen=True, kw_only=True, eq=False)
class Pair:
    """The measure is the first answer's score, less the second's if there is one."""

    prompt: Ints
    donor: Ints
    answers: Sequence[Ints]
    positions: Ints  # in the prompt, ascending
    sources: Ints  # for each, the donor's position
    known: dict[int, Tensor] = field(default_factory=dict)  # the donor's residuals there, by layer

    def lines(self, ids: Ints, *edits: Edit, taps: Sequence[int] = ()) -> list[Line]:
        return [Line(np.concatenate([ids, own]), len(ids), edits, taps) for own in self.answers]

    def measure(self, values: Tensor) -> Tensor:
        """From [answers, ...] to [...]."""
        return values[0] - values[1] if len(self.answers) == 2 else values[0]

    def changing(self, last_layer: bool) -> list[int]:
        """Which of `positions` can have an effect. The others have none, and are not run."""
        length = min(len(self.prompt), len(self.donor))
        same = np.cumprod(self.prompt[:length] == self.donor[:length]).sum()
        differs = (self.positions != self.sources) | (self.positions >= same)
        reaches = self.positions == len(self.prompt) - 1 if last_layer else True
        return list(np.flatnonzero(differs & reaches).tolist())


@dataclass(frozen=True)
class Patched:
    effects: Tensor  # [layers, positions]
    gap: float  # the measure on the donor, less that on the prompt


def sweep_pairs(
    model: Model, pairs: Sequence[Pair], layers: Sequence[int], *, gradient: bool, float32: bool
) -> list[Patched]:
    """Two passes: one reads the donors, and one carries every fork or takes the gradient."""

    def donor_lines(pair: Pair) -> list[Line]:
        return [Line(pair.donor, taps=pair.sources.tolist()), *pair.lines(pair.donor)]

    shares = list(run_groups(model, map(donor_lines, pairs), layers=layers, float32=float32))
    for pair, share in zip(pairs, shares, strict=True):
        pair.known.update(share.residuals)
    effects = (approximate if gradient else _exact)(model, pairs, layers, float32)
    return [
        Patched(own, float(pair.measure(share.scores) - plain))
        for pair, share, (own, plain) in zip(pairs, shares, effects, strict=True)
    ]


def _exact(
    model: Model, pairs: Sequence[Pair], layers: Sequence[int], float32: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    depth = model.checkpoint.depth

    def forks(pair: Pair, layer: int) -> list[Line]:
        edits = [
            Edit(layer=layer, positions=int(pair.positions[i]), replace=pair.known[layer][i])
            for i in pair.changing(layer == depth)
        ]
        return pair.lines(pair.prompt) + [
            x for edit in edits for x in pair.lines(pair.prompt, edit)
        ]

    # A group a layer, so that a long prompt's thousands of forks are not planned all at once.
    groups = (forks(pair, layer) for pair in pairs for layer in layers)
    shares = run_groups(model, groups, float32=float32)
    for pair in pairs:
        effects = torch.zeros(len(layers), len(pair.positions), dtype=torch.float64)
        for row, layer in enumerate(layers):
            values = pair.measure(next(shares).scores.view(-1, len(pair.answers)).T)
            effects[row, pair.changing(layer == depth)] = values[1:] - values[0]
        yield effects, values[0]


def approximate(
    model: Model, pairs: Sequence[Pair], layers: Sequence[int], float32: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each pair's effects to first order, (donor − own) · gradient, and its unedited measure."""
    # The backward pass starts at the first tap, so places that cannot change are not tapped.
    places = [pair.changing(False) for pair in pairs]
    groups = (
        pair.lines(pair.prompt, taps=pair.positions[own].tolist() or [len(pair.prompt) - 1])
        for pair, own in zip(pairs, places, strict=True)
    )
    shares = run_groups(model, groups, layers=layers, gradients=True, float32=float32)
    for pair, own, share in zip(pairs, places, shares, strict=True):
        effects = torch.zeros(len(layers), len(pair.positions), dtype=torch.float64)
        for row, layer in enumerate(layers if own else ()):
            slopes = pair.measure(share.gradient(layer).unflatten(0, (-1, len(own))))
            change = pair.known[layer][own].double() - share.residuals[layer][: len(own)]
            effects[row, own] = (change * slopes).sum(1)
        yield effects, pair.measure(share.scores)
