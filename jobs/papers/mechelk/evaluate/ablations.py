"""MechELK with one part taken out, as in the paper's Table 3. Locate's saved effects are reused."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from tailrace.engine.request import Ints
from tailrace.jobs.papers.mechelk.algorithm import PROFILE_FEATURES, Case
from tailrace.jobs.papers.mechelk.cks import unit
from tailrace.jobs.papers.mechelk.evidence import Evidence
from tailrace.jobs.papers.mechelk.selection import contrast

ABLATIONS = {
    "no_verify": "Without Verify",
    "no_sae": "Without the autoencoder",
    "last_layer": "Without layer selection",
    "no_difference": "Without the feature difference",
}


class AblatedEvidence(Evidence):
    """The blind evidence for `items` under one of `ABLATIONS`."""

    def __init__(self, whole: Evidence, name: str, items: Ints) -> None:
        self.whole, self.name, method = whole, name, whole.method
        if name == "last_layer":
            one = replace(method.settings, n_layers=1)
            method = replace(method, layers=method.layers[-1:], settings=one)
        super().__init__(whole.context, method, items, ablation=name)

    def examine(self, items: Sequence[int]) -> list[list[Case]]:
        if self.name == "last_layer":
            return super().examine(items)
        by_item = [
            [(query, finding) for _, finding in own]
            for query, own in zip(self.queries.read(items), self.whole.cases(items), strict=True)
        ]
        cases = [case for own in by_item for case in own]
        if self.name == "no_verify":  # each candidate counts for its difference
            for site in (site for _, finding in cases for site in finding.sites):
                site.cks = site.differences.double()
            return by_item
        if self.name == "no_difference":
            self.method.select(cases, profile=True, alone=True)
        else:
            self._use_coordinates(cases)
            self._set_residual_directions(items, by_item)
        self.method.verify(cases)
        return by_item

    def cases(self, items: Sequence[int], *, save: bool = False) -> list[list[Case]]:
        by_item = super().cases(items, save=save)
        if self.name == "no_sae":  # saved evidence names a direction by its latent, and has none
            self._set_residual_directions(items, by_item)
        return by_item

    def _use_coordinates(self, cases: Sequence[Case]) -> None:
        """Leave one candidate at each site, and show the rule coordinates in place of features."""
        for query, finding in cases:
            for site in finding.sites:
                site.features, site.differences = torch.arange(1), torch.ones(1)
            for layer in self.method.layers:
                difference = contrast(query.ends[layer].float(), finding.choice)
                values, places = difference.topk(min(PROFILE_FEATURES, len(difference)))
                finding.profile[layer] = places[values > 0], values[values > 0]

    def _set_residual_directions(self, items: Sequence[int], by_item: list[list[Case]]) -> None:
        """Make each site's one candidate the difference of the residuals themselves."""
        rows = [self.queries.rows.answer_rows(item) for item in items]
        for layer in self.method.layers:  # one at a time, since these may be all the test items
            ends = self.queries.store.read(layer, np.concatenate(rows)).split(list(map(len, rows)))
            for own, x in zip(by_item, ends, strict=True):
                for _, finding in own:
                    for site in (site for site in finding.sites if site.layer == layer):
                        site.vectors = unit(contrast(x.float(), finding.choice)[None])
