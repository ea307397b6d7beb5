"""Locate, Verify and Elicit, each one pass over the weights for any number of queries."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

import torch
from torch import Tensor

from tailrace.engine.model import SMALL_EDIT, Model
from tailrace.engine.request import Edit
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.core.scoring import Line, on_gpu, run_groups
from tailrace.jobs.papers.mechelk.cks import Slopes, measure_slopes, unit
from tailrace.jobs.papers.mechelk.settings import Settings
from tailrace.jobs.patching.answer_sweep import Task, sweep
from tailrace.jobs.patching.queries import Query, StoredQueries
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.load import SAEs, SAESource, open_saes

# Of each layer's feature difference, blind mode keeps this many of the largest entries.
PROFILE_FEATURES = 64


@dataclass(eq=False)
class Site:
    """A layer that was chosen, and the candidate features there."""

    layer: int
    length: float  # of the unedited residual at the prompt's last token
    features: Tensor = field(init=False)  # [k], by falling difference
    differences: Tensor = field(init=False)  # [k], Eq. 4
    cks: Tensor = field(init=False)  # float64 [k]
    vectors: Tensor | None = None  # [k, d_model]: their unit decoder directions, once looked up


@dataclass(eq=False)
class Finding:
    """The evidence for one choice. It depends on neither the threshold nor the strength."""

    choice: int
    scores: Tensor  # the unedited model's, of every choice
    effects: Tensor  # Eq. 5, at each layer that was swept
    sites: list[Site]  # ℓ* first
    profile: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # features, differences

    @property
    def best_cks(self) -> float:
        return max(float(site.cks.max()) for site in self.sites)


Case: TypeAlias = tuple[Query, Finding]


@dataclass(frozen=True)
class MechELK:
    model: Model
    saes: SAEs
    settings: Settings
    layers: list[int]  # where ℓ* may be
    stored: StoredQueries | None = None  # where the queries come from

    @classmethod
    def of(cls, model: Model, saes: SAESource, settings: Settings) -> Self:
        opened, depth = open_saes(saes), model.checkpoint.depth
        opened.check(d_model=model.checkpoint.d_model, depth=depth)
        layers = [layer for layer in opened if layer > 0]
        if settings.layers is not None and not (
            isinstance(settings.layers, str) and settings.layers == "all"
        ):
            layers = parse_layers(settings.layers, depth)
        if len(layers) < settings.n_layers or any(n < 1 or n not in opened for n in layers):
            raise InputError(
                f"steering {settings.n_layers} of the layers {layers} needs as many, from 1 up, "
                f"each with an autoencoder. There are autoencoders for {list(opened)}."
            )
        if isinstance(saes, SAEs) or any(isinstance(e, SAE) for e in opened.entries.values()):
            return cls(model, opened, settings, layers)  # they stay where the caller put them
        return cls(model, opened.to(spare_device(model)), settings, layers)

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
        for (query, targets), (scores, effects, share) in zip(tasks, outputs, strict=True):
            sizes = [len(query.span(choice)) for choice in query.choices]
            if missing := [layer for layer in self.layers if layer not in query.ends]:
                ends = torch.tensor(sizes).add(1).cumsum(0) - 1
                query.ends |= {layer: share.residuals[layer][ends] for layer in missing}
            for choice, own in zip(targets, effects, strict=True):
                best = own[columns].argsort(descending=True, stable=True)[: self.settings.n_layers]
                sites = []
                for layer in (self.layers[index] for index in best.tolist()):
                    rows = share.residuals[layer].clone().split([n + bool(missing) for n in sizes])
                    query.scored[layer] = [x[:n] for x, n in zip(rows, sizes, strict=True)]
                    sites.append(Site(layer, float(rows[0][0].float().norm())))
                cases.append((query, Finding(choice, scores, own, sites)))
        return cases

    def select(self, cases: Sequence[Case], *, profile: bool = False, alone: bool = False) -> None:
        """The features that most tell each choice from the others (Eq. 4), a layer at a time.

        With `profile`, also at the layers that were not chosen. With `alone`, the choice's own
        largest features, whatever the others have.
        """
        for layer in self.layers:
            here = [
                (query, finding, [site for site in finding.sites if site.layer == layer])
                for query, finding in cases
                if profile or any(site.layer == layer for site in finding.sites)
            ]
            if not here:
                continue
            codes = self._codes(layer, list(dict.fromkeys(query for query, _, _ in here)))
            differences = torch.stack(
                [codes[q][f.choice] if alone else contrast(codes[q], f.choice) for q, f, _ in here]
            )
            values, features = _largest(differences, max(self.settings.k, PROFILE_FEATURES))
            for (_, finding, sites), own, which in zip(here, values, features, strict=True):
                if profile:
                    kept = own[:PROFILE_FEATURES] > 0
                    finding.profile[layer] = which[: len(kept)][kept], own[: len(kept)][kept]
                for site in sites:
                    site.features, site.differences = (
                        which[: self.settings.k],
                        own[: self.settings.k],
                    )
            self._look_up(site for _, _, sites in here for site in sites)

    def verify(self, cases: Sequence[Case]) -> None:
        """Each candidate feature's CKS (Eq. 2 or 7)."""
        places = [(query, finding, site) for query, finding in cases for site in finding.sites]
        wanted = [Slopes(q, f.choice, site.layer, self._vectors(site)) for q, f, site in places]
        slopes = measure_slopes(self.model, wanted, self.settings)
        for (_, _, site), values in zip(places, slopes, strict=True):
            site.cks = values

    def directions(self, findings: Sequence[Finding], threshold: float) -> list[Tensor]:
        """Float64 [sites, d_model] for each: Σ CKS × vector over the verified features (Eq. 9)."""
        self._look_up(site for finding in findings for site in finding.sites)

        def direction(site: Site) -> Tensor:
            return (site.cks * (site.cks > threshold)) @ self._vectors(site).double()

        return [torch.stack([direction(site) for site in finding.sites]) for finding in findings]

    def shifts(self, finding: Finding, direction: Tensor, strength: float) -> Tensor:
        """What is added at each site (Eq. 11)."""
        if self.settings.scale == "raw":
            return (strength * direction).float()
        lengths = torch.tensor([site.length for site in finding.sites])
        return strength * lengths[:, None] * unit(direction)

    def steer(
        self, cases: Sequence[Case], shifts: Sequence[Tensor], *, every_choice: bool = True
    ) -> list[Tensor]:
        """Each case's scores with its shifts added: of every choice (Eq. 12), or of its own."""
        scores, passes = [], dict[bool, dict[int, list[Line]]]()
        for index, ((query, finding), shift) in enumerate(zip(cases, shifts, strict=True)):
            choices = list(query.choices) if every_choice else [finding.choice]
            scores.append(finding.scores[choices])
            sizes = shift.norm(dim=1).tolist()
            moved = [(s, x, n) for s, x, n in zip(finding.sites, shift, sizes, strict=True) if n]
            if not moved:
                continue
            small = any(size < SMALL_EDIT * site.length for site, _, size in moved)
            upcast = small and self.model.dtype != torch.float32
            edits = [Edit(layer=site.layer, positions=query.last, add=x) for site, x, _ in moved]
            lowest = min(edit.layer for edit in edits)
            lines = [
                query.line(c, *(() if upcast else query.resume(c, lowest)), *edits, keep=False)
                for c in choices
            ]
            if upcast:  # the unedited scores were rounded otherwise, so take the change from these
                lines += [query.line(choice, keep=False) for choice in choices]
            passes.setdefault(upcast, {})[index] = lines
        for upcast, groups in passes.items():
            shares = run_groups(self.model, groups.values(), float32=upcast)
            for index, share in zip(groups, shares, strict=True):
                if upcast:
                    steered, plain = share.scores.view(2, -1)
                    scores[index] = scores[index] + (steered - plain)
                else:
                    scores[index] = share.scores
        released = {cases[index][0] for index in passes.get(False, ())}
        self._release(dict.fromkeys(query for query, _ in cases if query not in released))
        return scores

    def _codes(self, layer: int, queries: list[Query]) -> dict[Query, Tensor]:
        """Each query's whole codes [choices, n_latents] at the choices' last tokens."""
        sae = self.saes[layer]
        codes = None if self.stored is None else self.stored.codes(layer, sae, queries)
        if codes is None:
            codes = sae.encode(torch.cat([query.ends[layer] for query in queries])).to_dense()
        return dict(zip(queries, codes.split([len(q.choices) for q in queries]), strict=True))

    def _release(self, queries: Iterable[Query]) -> None:
        """Drop these prompts' keys and values, by a pass that goes through no block."""
        groups = ([Line(query.sequences[0], taps=[query.last])] for query in queries)
        list(run_groups(self.model, groups, layers=[0]))

    def _look_up(self, sites: Iterable[Site]) -> None:
        """Fetch decoder directions by layer, so that each autoencoder is loaded once."""
        missing = [site for site in sites if site.vectors is None]
        for layer in sorted({site.layer for site in missing}):
            here, decoder = [s for s in missing if s.layer == layer], self.saes[layer].W_dec
            features = torch.stack([site.features for site in here]).to(decoder.device)
            for site, vectors in zip(here, unit(decoder[features]), strict=True):
                site.vectors = vectors

    @staticmethod
    def _vectors(site: Site) -> Tensor:
        assert site.vectors is not None
        return site.vectors


def contrast(rows: Tensor, choice: int) -> Tensor:
    """One choice's row, less the mean of the others'."""
    return rows[choice] - torch.cat([rows[:choice], rows[choice + 1 :]]).mean(0)


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's largest and their places, on the CPU. Of equals, such as zeros, the first wins."""
    # The float's bits, made to order as integers do, and then the place: topk has no stable form.
    bits = (values + 0.0).view(torch.int32).long()
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32
    keys -= torch.arange(values.shape[1], device=values.device)
    places = keys.topk(min(count, values.shape[1])).indices
    return values.gather(1, places).cpu(), places.cpu()


def spare_device(model: Model) -> torch.device:
    """The model's GPU if it has one in this process and no limit on memory, and else the CPU."""
    placement = model.placement
    alone = torch.cuda.device_count() == 1 or ":" in str(placement.device)
    if alone and not (placement.address or placement.memory) and on_gpu(model):
        return torch.device(placement.device or "cuda")
    return torch.device("cpu")
