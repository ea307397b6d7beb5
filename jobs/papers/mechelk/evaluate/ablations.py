"""MechELK with one part taken out, as in the paper's Table 3. Locate's saved effects are reused."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from tailrace.engine.request import Ints
from tailrace.jobs.papers.mechelk.algorithm import PROFILE_FEATURES, Case, contrast
from tailrace.jobs.papers.mechelk.cks import unit
from tailrace.jobs.papers.mechelk.evidence import Evidence

ABLATIONS = {
    "no_verify": "Without Verify",
    "no_sae": "Without the autoencoder",
    "last_layer": "Without layer selection",
    "no_difference": "Without the feature difference",
}


class Ablated(Evidence):
    """The blind evidence for `items` under one of `ABLATIONS`."""

    def __init__(self, whole: Evidence, name: str, items: Ints) -> None:
        self.whole, self.name, method = whole, name, whole.method
        if name == "last_layer":
            one = replace(method.settings, n_layers=1)
            method = replace(method, layers=method.layers[-1:], settings=one)
        super().__init__(method, whole.queries, items, None, whole.out, ablation=name)

    def examine(self, items: Sequence[int]) -> list[list[Case]]:
        if self.name == "last_layer":
            return super().examine(items)
        found = self._with_residuals(items, self.whole.cases(items))
        cases = [case for own in found for case in own]
        if self.name == "no_difference":
            for site in (site for _, finding in cases for site in finding.sites):
                site.vectors = None
            self.method.select(cases, profile=True, alone=True)
        for query, finding in cases:
            for site in finding.sites:
                if self.name == "no_verify":  # each candidate counts for its difference
                    site.cks = site.differences.double()
                elif self.name == "no_sae":  # the one candidate is the residuals' own difference
                    site.features, site.differences = torch.arange(1), torch.ones(1)
            if self.name == "no_sae":  # and the rule sees coordinates in place of features
                for layer in self.method.layers:
                    difference = contrast(query.ends[layer].float(), finding.choice)
                    values, places = difference.topk(min(PROFILE_FEATURES, len(difference)))
                    finding.profile[layer] = places[values > 0], values[values > 0]
        if self.name != "no_verify":
            self.method.verify(cases)
        return found

    def cases(self, items: Sequence[int], *, save: bool = False) -> list[list[Case]]:
        found = super().cases(items, save=save)
        return self._with_residuals(items, found) if self.name == "no_sae" else found

    def _with_residuals(self, items: Sequence[int], found: list[list[Case]]) -> list[list[Case]]:
        queries = self.queries.read(items)
        found = [
            [(q, finding) for _, finding in own] for q, own in zip(queries, found, strict=True)
        ]
        if self.name == "no_sae":
            for query, finding in (case for own in found for case in own):
                for site in finding.sites:
                    difference = contrast(query.ends[site.layer].float(), finding.choice)
                    site.vectors = unit(difference[None])
        return found
