"""Patching each cell of a grid: as a fork of the token tree, or to first order from a gradient."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.engine.request import Ints
from tailrace.engine.scoring import GroupOutput, SequenceRequest, choice_sequences, run_groups
from tailrace.engine.sites import Site
from tailrace.jobs.patching.grid import Grid
from tailrace.jobs.patching.metrics import LogitDifferences, PatchMetric, kl_divergence
from tailrace.jobs.patching.pairs import PromptPair

Activations: TypeAlias = Mapping[Site, Tensor]  # each [a pair's positions, *the site's shape]

# So that a long prompt's thousands of forks, or a block's neurons, are not planned at once.
_FORKS_PER_GROUP = 256


class Patches(NamedTuple):
    """A pair, with the values that go into its prompt."""

    pair: PromptPair
    values: Activations
    own: Activations | None = None  # the prompt's, if only a part of a site is replaced
    clean_logits: Tensor | None = None  # if the metric is KL


class _Cell(NamedTuple):
    part: int  # its index among the site's parts that are patched
    column: int  # its index among the pair's positions, or 0 if it has them all
    patched: list[int]  # the indices of the positions whose values are replaced


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """How pairs are patched. Each one's effects are float64 [every site's parts, positions]."""

    model: Model
    grid: Grid
    metric: PatchMetric
    float32: bool = False
    ablates: bool = False  # if not, the values are a donor prompt's

    @property
    def sites(self) -> list[Site]:
        return list(self.grid.sites.values())

    def read(self, pairs: Sequence[PromptPair], *, donors: bool) -> Iterator[GroupOutput]:
        """Run each pair's prompt, or its donor, as it is, for its activations and its scores."""

        def group(pair: PromptPair) -> list[SequenceRequest]:
            ids, taps = (pair.donor, pair.sources) if donors else (pair.prompt, pair.positions)
            # The tokens that the two share stay in the prefix cache, for the passes that follow.
            read = SequenceRequest(ids, taps=taps.tolist(), keep=_kept(pair))
            return [read, *choice_sequences(ids, pair.answers)]

        return self._run(map(group, pairs), self.sites)

    def next_logits(self, prompts: Sequence[Ints]) -> list[Tensor]:
        """Return the logits [1, vocabulary] after each prompt."""
        groups = ([SequenceRequest(ids, taps=[-1])] for ids in prompts)
        return [x.logits for x in self._run(groups, [], logits=True) if x.logits is not None]

    def exact(self, patches: Sequence[Patches]) -> Iterator[Tensor]:
        """Yield each pair's effects. Every patch is a fork, beside its unedited baseline."""
        pairs = [each.pair for each in patches]
        two_logits = all(self.metric.needs_two_logits(pair.answers) for pair in pairs)

        def sequences(pair: PromptPair, *edits: Edit) -> list[SequenceRequest]:
            if two_logits or self.metric.name == "kl":
                return [SequenceRequest(pair.prompt, None, edits, [-1], _kept(pair))]
            return choice_sequences(pair.prompt, pair.answers, edits)

        def group(own: Patches, site: Site, cells: list[_Cell]) -> list[SequenceRequest]:
            forks = (sequences(own.pair, self._edit(own, site, cell)) for cell in cells)
            return sequences(own.pair) + [sequence for fork in forks for sequence in fork]

        groups = (
            group(own, site, cells)
            for own in patches
            for site in self.sites
            for cells in self._cells(own.pair, site)
        )
        last_layer: list[Site] = [self.model.checkpoint.depth] if two_logits else []
        outputs = self._run(groups, last_layer, logits=self.metric.name == "kl")
        differences = LogitDifferences(self.model.checkpoint, pairs) if two_logits else None
        for own in patches:
            effects = [self._zeros(own.pair, site) for site in self.sites]
            for site, found in zip(self.sites, effects, strict=True):
                for cells in self._cells(own.pair, site):
                    metrics = self._metrics(own, next(outputs), differences)
                    parts, columns, _ = zip(*cells, strict=True)
                    found[parts, columns] = metrics[1:] - metrics[0]
            yield torch.cat(effects)

    def attribute(self, patches: Sequence[Patches]) -> Iterator[Tensor]:
        """Yield each pair's effects to first order: (donor − own) · gradient."""

        def group(pair: PromptPair) -> list[SequenceRequest]:
            # The backward pass stops at the first tap, so what cannot change is not tapped.
            taps = pair.positions[self._changing(pair)].tolist()
            return choice_sequences(pair.prompt, pair.answers, taps=taps or [len(pair.prompt) - 1])

        outputs = self._run((group(own.pair) for own in patches), self.sites, gradients=True)
        for own, output in zip(patches, outputs, strict=True):
            yield torch.cat([self._first_order(own, output, site) for site in self.sites])

    def _run(
        self, groups: Iterable[list[SequenceRequest]], sites: list[Site], **options: bool
    ) -> Iterator[GroupOutput]:
        return run_groups(self.model, groups, layers=sites, float32=self.float32, **options)

    def _changing(self, pair: PromptPair, site: Site | None = None) -> list[int]:
        """Return the indices of the pair's positions that can have an effect. No others are run."""
        changes = (pair.positions != pair.sources) | (pair.positions >= pair.n_shared)
        changes |= self.ablates
        if site == self.model.checkpoint.depth:  # only the last token's residual is read there
            changes &= pair.positions == len(pair.prompt) - 1
        return list(np.flatnonzero(changes).tolist())

    def _cells(self, pair: PromptPair, site: Site) -> Iterator[list[_Cell]]:
        """Yield the cells of a site that can have an effect, a group's worth at a time."""
        changing = self._changing(pair, site)
        spans = [(0, changing)] if changing else []
        if self.grid.by_position:
            spans = [(index, [index]) for index in changing]
        cells = (
            _Cell(part, *span) for part, span in product(range(self.grid.n_parts(site)), spans)
        )
        while some := list(islice(cells, _FORKS_PER_GROUP)):
            yield some

    def _edit(self, patches: Patches, site: Site, cell: _Cell) -> Edit:
        rows = values = patches.values[site][cell.patched]
        if self.grid.parts is not None:
            assert patches.own is not None
            rows, part = patches.own[site][cell.patched], self.grid.parts[site][cell.part]
            rows[:, part] = values[:, part]
        positions = patches.pair.positions[cell.patched].tolist()
        return Edit(site=site, positions=positions, replace=rows)

    def _zeros(self, pair: PromptPair, site: Site) -> Tensor:
        columns = len(pair.positions) if self.grid.by_position else 1
        return torch.zeros(self.grid.n_parts(site), columns, dtype=torch.float64)

    def _metrics(
        self, patches: Patches, output: GroupOutput, differences: LogitDifferences | None
    ) -> Tensor:
        """Return the metric of each run of a group, [runs]."""
        if differences is not None:
            return differences(patches.pair, output.activations[self.model.checkpoint.depth])
        if patches.clean_logits is not None and output.logits is not None:
            return kl_divergence(patches.clean_logits, output.logits)
        return self.metric.of_scores(output.scores.view(-1, len(patches.pair.answers)))

    def _first_order(self, patches: Patches, output: GroupOutput, site: Site) -> Tensor:
        effects, tapped = self._zeros(patches.pair, site), self._changing(patches.pair)
        if not tapped:
            return effects
        by_answer = output.gradient(site).double().unflatten(0, (-1, len(tapped)))
        gradient = torch.tensordot(self.metric.slopes(output.scores), by_answer, 1)
        change = patches.values[site][tapped].double() - output.activations[site][: len(tapped)]
        terms = (change * gradient)[:, None]
        if self.grid.parts is not None:
            terms = terms[:, 0, self.grid.parts[site]]
        terms = terms.reshape(len(tapped), len(effects), -1).sum(-1).T
        if not self.grid.by_position:
            return torch.sum(terms, 1, keepdim=True)
        effects[:, tapped] = terms
        return effects


def _kept(pair: PromptPair) -> int:
    return min(pair.n_shared, len(pair.prompt) - 1)
