"""Where a sweep's values come from: a donor prompt, the mean of the prompts, or zero."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.scoring import GroupOutput
from tailrace.engine.sites import Site
from tailrace.jobs.patching.head_forks import HeadForks
from tailrace.jobs.patching.metrics import kl_divergence
from tailrace.jobs.patching.pairs import PairSet, PromptPair
from tailrace.jobs.patching.sweep import Activations, Patches, Sweep


class PatchedPair(NamedTuple):
    """A pair's effects, and the whole difference that they can be compared with."""

    effects: Tensor  # float64 [every site's parts, positions]
    gap: float  # the metric on the donor prompt, less that on the prompt


@dataclass(frozen=True)
class PairPatcher:
    """Patches any of a set's pairs. `donor` is "clean", "corrupted", "mean" or "zero"."""

    sweep: Sweep
    everything: PairSet
    donor: str
    method: Literal["exact", "gradient"]

    def patch(self, pairs: Sequence[PromptPair]) -> list[PatchedPair]:
        """Return the effects and the gap of each of these pairs."""
        effects, gaps = (self._head_forks.patch if self._head_forks else self._by_requests)(pairs)
        # Between equal prompts, all that is found is rounding.
        same = [not self.sweep.ablates and np.array_equal(x.prompt, x.donor) for x in pairs]
        return [
            PatchedPair(torch.zeros_like(own), 0.0) if is_same else PatchedPair(own, float(gap))
            for own, gap, is_same in zip(effects, gaps, same, strict=True)
        ]

    @cached_property
    def _head_forks(self) -> HeadForks | None:
        return HeadForks.of(self.sweep, self.everything.pairs) if self.method == "exact" else None

    def _by_requests(self, pairs: Sequence[PromptPair]) -> tuple[Iterable[Tensor], list[Tensor]]:
        """Read the prompts and their donors, and then run every fork or take the gradient."""
        sweep, owns = self.sweep, list(self.sweep.read(pairs, donors=False))
        donors = owns if sweep.ablates else list(sweep.read(pairs, donors=True))
        patches = [
            Patches(pair, self._values(pair, donor), own.activations)
            for pair, own, donor in zip(pairs, owns, donors, strict=True)
        ]
        if sweep.metric.name == "kl":
            patches, gaps = self._with_clean_logits(patches)
        else:
            metric = sweep.metric.of_scores
            gaps = [metric(x.scores) - metric(y.scores) for x, y in zip(donors, owns, strict=True)]
        return (sweep.exact if self.method == "exact" else sweep.attribute)(patches), gaps

    def _with_clean_logits(self, patches: list[Patches]) -> tuple[list[Patches], list[Tensor]]:
        """Return the patches with what KL diverges from, and each pair's gap."""
        owns = self.sweep.next_logits([each.pair.prompt for each in patches])
        donors = self.sweep.next_logits([each.pair.donor for each in patches])
        cleans = donors if self.donor == "clean" else owns
        gaps = [
            kl_divergence(clean, donor) - kl_divergence(clean, own)
            for clean, donor, own in zip(cleans, donors, owns, strict=True)
        ]
        return [x._replace(clean_logits=y) for x, y in zip(patches, cleans, strict=True)], gaps

    def _values(self, pair: PromptPair, donor: GroupOutput) -> Activations:
        if not self.sweep.ablates:
            return donor.activations
        if self.donor == "zero":
            return {site: torch.zeros_like(x) for site, x in donor.activations.items()}
        return {
            site: mean[_places(pair)].to(donor.activations[site].dtype)
            for site, mean in self._means.items()
        }

    @cached_property
    def _means(self) -> dict[Site, Tensor]:
        """The mean over all the prompts, [places, *shape]. See `_places`."""
        pairs = [
            replace(pair, positions=np.arange(len(pair.prompt)), answers=[])
            for pair in self.everything.pairs
        ]
        counts = torch.zeros(max(len(pair.prompt) for pair in pairs), dtype=torch.float64)
        sums: dict[Site, Tensor] = {}
        for pair, run in zip(pairs, self.sweep.read(pairs, donors=False), strict=True):
            counts[_places(pair)] += 1
            for site, rows in run.activations.items():
                if site not in sums:
                    sums[site] = counts.new_zeros(len(counts), *rows.shape[1:])
                sums[site][_places(pair)] += rows
        return {site: (x.movedim(0, -1) / counts).movedim(-1, 0) for site, x in sums.items()}


def _places(pair: PromptPair) -> list[int]:
    """Return the positions as a mean lines them up: from the end, but for the first token.

    That one is an attention sink, whose activations would swamp those of other tokens.
    """
    return [position and len(pair.prompt) - position for position in pair.positions.tolist()]
