"""Locate, Verify and Elicit, each one pass over the weights for any number of queries."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.engine.scoring import SequenceRequest, run_groups
from tailrace.jobs.papers.mechelk.cks import CksTarget, measure_cks, unit
from tailrace.jobs.papers.mechelk.layers import steerable_layers
from tailrace.jobs.papers.mechelk.selection import Differences, codes_of
from tailrace.jobs.papers.mechelk.settings import MechELKSettings
from tailrace.jobs.patching.answer_sweep import Task, sweep, tapped_span
from tailrace.jobs.patching.queries import Query, StoredQueries
from tailrace.jobs.sae.attach import saes_for
from tailrace.jobs.sae.load import SAEs
from tailrace.jobs.sae.settings import SAESource
from tailrace.kernels.tree_attention import to_device

# Of each layer's feature difference, blind mode keeps this many of the largest entries.
PROFILE_FEATURES = 64
_SITES_PER_LOOKUP = 256
_MOST_UNAWAITED_SITES = 16  # their vectors wait in pinned memory, which torch never gives back


@dataclass(eq=False)
class ChosenLayer:
    """A layer that was chosen, and the candidate features there."""

    layer: int
    norm: float  # of the unedited residual at the prompt's last token
    features: Tensor = field(init=False)  # [k], by falling difference
    differences: Tensor = field(init=False)  # [k], Eq. 4
    cks: Tensor = field(init=False)  # float64 [k]
    vectors: Tensor | None = None  # [k, d_model]: their unit decoder directions, once at hand
    arriving: Callable[[], Tensor] | None = None  # waits for decoder rows that a GPU is sending

    def unit_vectors(self) -> Tensor:
        if self.vectors is None:
            assert self.arriving is not None
            self.vectors, self.arriving = unit(self.arriving()), None
        return self.vectors


@dataclass(eq=False)
class Finding:
    """The evidence for one choice. It depends on neither the threshold nor the strength."""

    choice: int
    scores: Tensor  # the unedited model's, of every choice
    effects: Tensor  # Eq. 5, at each layer that was swept
    sites: list[ChosenLayer]  # ℓ* first
    profile: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # features, differences

    @property
    def best_cks(self) -> float:
        return max(float(site.cks.numpy().max()) for site in self.sites)


Case: TypeAlias = tuple[Query, Finding]


@dataclass(frozen=True)
class MechELK:
    """The algorithm's steps, for one model and its autoencoders."""

    model: Model
    saes: SAEs
    settings: MechELKSettings
    layers: list[int]  # where ℓ* may be
    stored: StoredQueries | None = None  # where the queries come from

    @classmethod
    def of(cls, model: Model, saes: SAESource, settings: MechELKSettings) -> Self:
        opened = saes_for(model, saes)
        layers = steerable_layers(opened, settings, model.checkpoint.depth)
        return cls(model, opened, settings, layers)

    def examine(self, tasks: Sequence[Task], *, profile: bool = False) -> list[Case]:
        """Locate and Verify, for each choice of each task in turn."""
        cases = self.locate(tasks, self.layers)
        self.select(cases, profile=profile)
        self.verify(cases)
        return cases

    def locate(self, tasks: Sequence[Task], swept: Sequence[int]) -> list[Case]:
        """The effects at the `swept` layers, and the best of `self.layers` (Eq. 5 and 6)."""
        cases, columns = [], [swept.index(layer) for layer in self.layers]
        outputs = sweep(self.model, tasks, swept, self.layers)
        for (query, targets), (scores, effects, residuals) in zip(tasks, outputs, strict=True):
            sizes = [len(tapped_span(query, choice, self.layers)) for choice in query.choices]
            starts = [0, *accumulate(sizes)]
            last_tokens = torch.tensor(starts[1:]) - 1
            for layer in set(self.layers) - query.ends.keys():
                query.ends[layer] = residuals[layer].index_select(0, last_tokens)
            for choice, own in zip(targets, effects, strict=True):
                best = own[columns].argsort(descending=True, stable=True)[: self.settings.n_layers]
                sites = []
                for layer in (self.layers[index] for index in best.tolist()):
                    rows = residuals[layer].clone()  # or the whole request's would be kept
                    query.scored[layer] = [
                        rows[starts[each] : starts[each] + len(query.span(each))]
                        for each in query.choices
                    ]
                    sites.append(ChosenLayer(layer, float(rows[0].float().norm())))
                cases.append((query, Finding(choice, scores, own, sites)))
        return cases

    def select(self, cases: Sequence[Case], *, profile: bool = False, alone: bool = False) -> None:
        """The features that most tell each choice from the others (Eq. 4), a layer at a time.

        With `profile`, also at the layers that were not chosen. With `alone`, the choice's own
        largest features, whatever the others have.
        """
        wanted: dict[int, dict[Query, list[Finding]]] = defaultdict(lambda: defaultdict(list))
        for query, finding in cases:
            for layer in self.layers if profile else [site.layer for site in finding.sites]:
                wanted[layer][query].append(finding)
        count = max(self.settings.k, PROFILE_FEATURES)
        for layer, findings in sorted(wanted.items()):
            all_codes = codes_of(list(findings), layer, self.saes[layer], count, self.stored)
            sites = []
            for own, codes in zip(findings.values(), all_codes, strict=True):
                for finding in own:
                    largest = codes.largest(finding.choice, alone=alone)
                    sites += self._note(finding, layer, largest, profile=profile)
            self._look_up(sites)  # while this layer's autoencoder is loaded

    def verify(self, cases: Sequence[Case]) -> None:
        """Each candidate feature's CKS (Eq. 2 or 7)."""
        places = [(query, finding, site) for query, finding in cases for site in finding.sites]
        targets = [CksTarget(q, f.choice, site.layer, site.unit_vectors) for q, f, site in places]
        found = measure_cks(self.model, targets, self.settings)
        for (_, _, site), values in zip(places, found, strict=True):
            site.cks = values

    def directions(self, findings: Sequence[Finding], threshold: float) -> list[Tensor]:
        """Float64 [sites, d_model] for each: Σ CKS × vector over the verified features (Eq. 9)."""
        self._look_up(site for finding in findings for site in finding.sites)

        def direction(site: ChosenLayer) -> Tensor:
            return site.cks.where(site.cks > threshold, 0) @ site.unit_vectors().double()

        return [torch.stack([direction(site) for site in finding.sites]) for finding in findings]

    def shifts(
        self, findings: Sequence[Finding], directions: Sequence[Tensor], strength: float
    ) -> Tensor:
        """What is added at each site (Eq. 11), as [findings, sites, d_model]."""
        stacked = torch.stack(list(directions))
        if self.settings.scale == "raw":
            return (strength * stacked).float()
        norms = torch.tensor([[site.norm for site in finding.sites] for finding in findings])
        return strength * norms[..., None] * unit(stacked)

    def steer(
        self, cases: Sequence[Case], shifts: Tensor, *, every_choice: bool = True
    ) -> list[Tensor]:
        """Each case's scores with its shifts added: of every choice (Eq. 12), or of its own."""
        scores, norms = [], shifts.norm(dim=-1).tolist()
        # For each precision, the sequences of each case that is steered at all.
        passes: dict[bool, dict[int, list[SequenceRequest]]] = defaultdict(dict)
        for index, ((query, finding), shift) in enumerate(zip(cases, shifts, strict=True)):
            choices = list(query.choices) if every_choice else [finding.choice]
            scores.append(finding.scores[choices[0] : choices[-1] + 1].clone())
            edits, sizes = [], []
            for site, x, norm in zip(finding.sites, shift, norms[index], strict=True):
                if norm != 0:
                    edits.append(Edit(layer=site.layer, positions=query.last, add=x))
                    sizes.append(norm / site.norm if site.norm else torch.inf)
            if edits:
                float32 = self.model.needs_float32(min(sizes))
                passes[float32][index] = _steered(query, choices, edits, float32=float32)
        for float32, groups in passes.items():
            outputs = run_groups(self.model, groups.values(), float32=float32)
            for index, output in zip(groups, outputs, strict=True):
                if float32:  # the unedited scores were rounded otherwise, so only the change counts
                    steered, plain = output.scores.view(2, -1)
                    scores[index] = scores[index] + (steered - plain)
                else:
                    scores[index] = output.scores
        released = {cases[index][0] for index in passes.get(False, ())}
        self._release(dict.fromkeys(query for query, _ in cases if query not in released))
        return scores

    def _note(
        self, finding: Finding, layer: int, largest: Differences, *, profile: bool
    ) -> list[ChosenLayer]:
        """Give a finding its features at one layer, and return its site there if it has one."""
        features, values = largest
        if profile:
            positive = np.count_nonzero(values.numpy()[:PROFILE_FEATURES] > 0)
            finding.profile[layer] = features[:positive], values[:positive]
        sites = [site for site in finding.sites if site.layer == layer]
        for site in sites:
            site.features, site.differences = features[: self.settings.k], values[: self.settings.k]
            site.vectors = site.arriving = None
        return sites

    def _release(self, queries: Iterable[Query]) -> None:
        """Drop these prompts from the KV cache, by a pass that goes through no block."""
        groups = [[SequenceRequest(query.sequences[0], taps=[query.last])] for query in queries]
        if groups:
            list(run_groups(self.model, groups, layers=[0]))

    def _look_up(self, sites: Iterable[ChosenLayer]) -> None:
        """Fetch decoder directions by layer, so that each autoencoder is loaded once."""
        missing = [site for site in sites if site.vectors is None and site.arriving is None]
        for layer in sorted({site.layer for site in missing}):
            here, decoder = [s for s in missing if s.layer == layer], self.saes[layer].W_dec
            for start in range(0, len(here), _SITES_PER_LOOKUP):
                some = here[start : start + _SITES_PER_LOOKUP]
                features = torch.stack([site.features for site in some])
                rows = decoder[to_device(features.numpy(), decoder.device)]
                if rows.is_cuda and len(missing) <= _MOST_UNAWAITED_SITES:
                    _send_to_host(rows, some)
                else:
                    for site, vectors in zip(some, unit(rows), strict=True):
                        site.vectors = vectors


def _send_to_host(rows: Tensor, sites: Sequence[ChosenLayer]) -> None:
    """Start the copy of each site's decoder rows. It ends while Verify's pass runs."""
    on_host = rows.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(rows.device).record_event()

    def arrived(index: int) -> Tensor:
        copied.synchronize()
        return on_host[index]

    for index, site in enumerate(sites):
        site.arriving = partial(arrived, index)


def _steered(
    query: Query, choices: Sequence[int], edits: Sequence[Edit], *, float32: bool
) -> list[SequenceRequest]:
    """The choices under `edits`. In float32 the unedited ones follow, as their baseline."""
    if float32:
        return [query.line(c, *own, keep=False) for own in (edits, ()) for c in choices]
    lowest = min(int(layer) for edit in edits for layer in edit.names)
    return [query.line(c, *query.resume(c, lowest), *edits, keep=False) for c in choices]
