"""Patching one prompt with another's residuals, at each layer and position."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.engine.request import Ints
from tailrace.engine.scoring import SequenceRequest, choice_sequences, run_groups

DonorResiduals: TypeAlias = Mapping[int, Tensor]  # layer -> [a pair's positions, d_model]


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptPair:
    """A prompt and its donor. The metric is the first answer's score, less any second one's."""

    prompt: Ints
    donor: Ints
    answers: Sequence[Ints]
    positions: Ints  # in the prompt, ascending
    sources: Ints  # for each, the donor's position

    def metric(self, values: Tensor) -> Tensor:
        """Combine the answers' scores or gradients, from [answers, ...] to [...]."""
        return values[0] - values[1] if len(self.answers) == 2 else values[0]

    def changing(self, *, last_layer: bool) -> list[int]:
        """Return the indices of the `positions` that can have an effect. No others are run."""
        length = min(len(self.prompt), len(self.donor))
        n_shared = np.cumprod(self.prompt[:length] == self.donor[:length]).sum()
        changes = (self.positions != self.sources) | (self.positions >= n_shared)
        if last_layer:  # no attention follows it, so only the last token's residual is read
            changes &= self.positions == len(self.prompt) - 1
        return list(np.flatnonzero(changes).tolist())


class PairEffects(NamedTuple):
    """How far each patch moves a pair's metric, and where the metric starts from."""

    effects: Tensor  # float64 [layers, positions]
    unedited: float


class PatchedPair(NamedTuple):
    """A pair's effects, and the whole difference that they can be compared with."""

    effects: Tensor  # float64 [layers, positions]
    gap: float  # the metric on the donor, less that on the prompt


def sweep_pairs(
    model: Model, pairs: Sequence[PromptPair], layers: Sequence[int], method: str, *, float32: bool
) -> list[PatchedPair]:
    """Run two passes: one reads the donors, and one carries every fork or takes the gradient."""

    def donor_run(pair: PromptPair) -> list[SequenceRequest]:
        read = SequenceRequest(pair.donor, taps=pair.sources.tolist())
        return [read, *choice_sequences(pair.donor, pair.answers)]

    donors = list(run_groups(model, map(donor_run, pairs), layers=layers, float32=float32))
    patch = {"exact": activation_patching, "gradient": attribution_patching}[method]
    patched = patch(model, pairs, [donor.activations for donor in donors], layers, float32=float32)
    return [
        PatchedPair(found.effects, float(pair.metric(donor.scores)) - found.unedited)
        for pair, donor, found in zip(pairs, donors, patched, strict=True)
    ]


def activation_patching(
    model: Model,
    pairs: Sequence[PromptPair],
    donors: Sequence[DonorResiduals],
    layers: Sequence[int],
    *,
    float32: bool = False,
) -> Iterator[PairEffects]:
    """Yield each pair's exact effects. Every patch is a fork, beside its unedited baseline."""
    depth = model.checkpoint.depth

    def forks(pair: PromptPair, donor: DonorResiduals, layer: int) -> list[SequenceRequest]:
        group = choice_sequences(pair.prompt, pair.answers)
        for index in pair.changing(last_layer=layer == depth):
            position = int(pair.positions[index])
            edit = Edit(layer=layer, positions=position, replace=donor[layer][index])
            group += choice_sequences(pair.prompt, pair.answers, [edit])
        return group

    # A group for each layer, so that a long prompt's thousands of forks are not planned at once.
    groups = (forks(*each, layer) for each in zip(pairs, donors, strict=True) for layer in layers)
    outputs = run_groups(model, groups, float32=float32)
    for pair in pairs:
        effects = torch.zeros(len(layers), len(pair.positions), dtype=torch.float64)
        for row, layer in enumerate(layers):
            metrics = pair.metric(next(outputs).scores.view(-1, len(pair.answers)).T)
            unedited, patched = metrics[0], metrics[1:]
            effects[row, pair.changing(last_layer=layer == depth)] = patched - unedited
        yield PairEffects(effects, float(unedited))


def attribution_patching(
    model: Model,
    pairs: Sequence[PromptPair],
    donors: Sequence[DonorResiduals],
    layers: Sequence[int],
    *,
    float32: bool = False,
) -> Iterator[PairEffects]:
    """Yield each pair's effects to first order: (donor − own) · gradient."""

    def group(pair: PromptPair) -> list[SequenceRequest]:
        # The backward pass stops at the first tap, so positions that cannot change are not tapped.
        taps = pair.positions[pair.changing(last_layer=False)].tolist()
        return choice_sequences(pair.prompt, pair.answers, taps=taps or [len(pair.prompt) - 1])

    outputs = run_groups(model, map(group, pairs), layers=layers, gradients=True, float32=float32)
    for pair, donor, output in zip(pairs, donors, outputs, strict=True):
        effects = torch.zeros(len(layers), len(pair.positions), dtype=torch.float64)
        tapped = pair.changing(last_layer=False)
        for row, layer in enumerate(layers if tapped else ()):
            gradients = pair.metric(output.gradient(layer).unflatten(0, (-1, len(tapped))))
            change = donor[layer][tapped].double() - output.activations[layer][: len(tapped)]
            effects[row, tapped] = (change * gradients).sum(1)
        yield PairEffects(effects, float(pair.metric(output.scores)))
