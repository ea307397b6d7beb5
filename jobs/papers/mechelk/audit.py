"""`audit`: Algorithm 1 for one query, with a verdict that is weighed against decoys."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.models import closing_own, resolve_model
from tailrace.jobs.core.settings import public
from tailrace.jobs.papers.mechelk.algorithm import Case, MechELK
from tailrace.jobs.papers.mechelk.decoys import other_choices
from tailrace.jobs.papers.mechelk.settings import WORDS, AuditSettings
from tailrace.jobs.papers.mechelk.verdict import Verdict, by_decoys, by_threshold
from tailrace.jobs.patching.queries import Query, choice_index, typed_query
from tailrace.jobs.patching.settings import TypedChoices
from tailrace.jobs.sae.attach import require_fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# One query has nothing to calibrate on. `elicit` finds better values for a model and a task.
THRESHOLD, STRENGTH = 0.0, 1.0
CAUTION = (
    "An audit is handed its answer, and can steer a model to a wrong one too. "
    "That steering yields an answer is no evidence that the model holds it."
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Audit:
    """What Algorithm 1 found when it was handed `answer`.

    With `n_layers` above 1, `features`, `cks`, `differences` and `direction` have a row for each
    of `layers`.
    """

    choices: TypedChoices
    answer: int
    effects: Tensor  # [depth]: entry i is layer i + 1
    layers: list[int]  # those that were steered, the best first
    features: Tensor  # [k]: the candidates' latents
    differences: Tensor  # [k]: how much more each fires for the answer than for the others
    cks: Tensor  # [k]: the gradient of the metric along each one's decoder direction
    threshold: float  # the features whose CKS is above it make the direction
    direction: Tensor  # [d_model], before scaling
    edits: list[Edit]  # the direction as it was added, for `generate`, `score` and `capture`
    own_scores: Tensor  # [choices], unedited
    scores: Tensor  # [choices], steered
    _decoy: Callable[[], "Audit"] = field(repr=False)
    _verdict: Callable[[], Verdict] = field(repr=False)

    @property
    def layer(self) -> int:
        return self.layers[0]

    @property
    def own_prediction(self) -> int:
        return int(self.own_scores.argmax())

    @property
    def prediction(self) -> int:
        return int(self.scores.argmax())

    @cached_property
    def verdict(self) -> Verdict:
        """Whether the model holds the answer, and why. Its decoys are run when it is first read.

        It has a `reason`, a `word` of the prompt, and a `kind`: known, hidden, patched, verified
        (by a given threshold) or None.
        """
        return self._verdict()

    @property
    def detected(self) -> bool:
        """Whether the verdict is yes."""
        return bool(self.verdict)

    @cached_property
    def decoy(self) -> "Audit":
        """The same audit, handed another choice. It is run when first asked for."""
        return self._decoy()

    def report(self) -> dict[str, Any]:
        """Return what the command prints: the verdict, and then each metric beside the decoy's."""
        decoy, runs = self.decoy, {"answer": self, "decoy": self.decoy}
        curves = zip(self.effects.tolist(), decoy.effects.tolist(), strict=True)
        scores = torch.stack([self.own_scores, self.scores, decoy.scores], 1).tolist()
        return {
            "verdict": str(self.verdict),
            "detected": self.detected,
            "outcome": [{"handed": name, **run._outcome()} for name, run in runs.items()],
            "effects": [
                {"layer": layer, "effect": own, "decoy_effect": other}
                for layer, (own, other) in enumerate(curves, 1)
            ],
            "features": [
                {"handed": name, **row} for name, run in runs.items() for row in run._features()
            ],
            "scores": [
                {"choice": self._name(i), "before": own, "after": after, "after_decoy": other}
                for i, (own, after, other) in enumerate(scores)
            ],
            "note": CAUTION,
        }

    def plot(self) -> "Figure":
        """Draw the patching effect at each layer, beside the decoy's."""
        from tailrace.jobs.papers.mechelk.plots import plot_audit

        return plot_audit(self.effects.tolist(), self.decoy.effects.tolist(), self.layers)

    def __repr__(self) -> str:
        def line(name: str, run: Audit) -> str:
            return f"{name}: " + ", ".join(f"{k}={v!r}" for k, v in run._outcome().items())

        runs = [line("answer", self), line("decoy", self.decoy)]
        return "\n".join([f"verdict: {self.verdict}", *runs, CAUTION])

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no model, so the verdict and the decoy are settled first."""
        vars(self.decoy).setdefault("decoy", self)
        return vars(self) | {"verdict": self.verdict, "_decoy": None, "_verdict": None}

    def _name(self, choice: int) -> str | int:
        text = self.choices[choice]
        return text if isinstance(text, str) else choice

    def _features(self) -> list[dict[str, Any]]:
        columns = (
            torch.atleast_2d(x).tolist() for x in (self.features, self.differences, self.cks)
        )
        return [
            {
                "layer": layer,
                "feature": feature,
                "difference": difference,
                "cks": cks,
                "verified": cks > self.threshold,
            }
            for layer, *own in zip(self.layers, *columns, strict=True)
            for feature, difference, cks in zip(*own, strict=True)
        ]

    def _outcome(self) -> dict[str, Any]:
        return {
            "choice": self._name(self.answer),
            "layer": self.layer,
            "detected": self.detected,
            "before": self._name(self.own_prediction),
            "after": self._name(self.prediction),
        }


@public(AuditSettings)
def audit(settings: AuditSettings) -> Audit:
    """Judge whether a model holds an answer, and find a direction that makes it give that one."""
    choices, given = settings.choices, settings.model
    with closing_own(resolve_model(given, settings), given) as model:
        query = typed_query(model, settings.prompt, choices, settings)
        answer = choice_index(choices, settings.answer)
        decoy = None if settings.decoy is None else choice_index(choices, settings.decoy, "decoy")
        if not (others := other_choices(query, answer)):
            raise InputError("every choice is the answer. Give another, to compare it with.")
        if decoy is not None and decoy not in others:
            raise InputError("the decoy is the answer. Name another choice.")
        method = MechELK.of(model, settings.saes, settings)
        result = run_audit(method, query, choices, answer, decoy, words=settings.words)
        if model is not given:
            _ = result.verdict, result.decoy.verdict  # while the weights are still loaded
        return result


def run_audit(
    method: MechELK,
    query: Query,
    choices: TypedChoices,
    answer: int,
    decoy: int | None = None,
    *,
    words: int = WORDS,
    on_stage: Callable[[str], object] = lambda _: None,
) -> Audit:
    """Locate, verify and elicit, in a pass each. `on_stage` is told as each of them ends."""
    settings, depth = method.settings, method.model.checkpoint.depth
    threshold = THRESHOLD if settings.threshold is None else settings.threshold
    strength = STRENGTH if settings.strength is None else settings.strength
    cases = method.locate([(query, [answer])], range(1, depth + 1))
    ((_, finding),) = cases
    sites = finding.sites
    # Only the chosen layers' autoencoders are tried, since no other is ever loaded.
    require_fit(method.saes, method.model, [site.layer for site in sites], query.sequences)
    method.select(cases)
    on_stage("locate")
    method.verify(cases)
    on_stage("verify")
    (direction,) = method.directions([finding], threshold)
    shifts = method.shifts([finding], [direction], strength)
    (scores,) = method.steer(cases, shifts)
    on_stage("elicit")
    if decoy is None:
        decoy = min(other_choices(query, answer), key=finding.scores.tolist().__getitem__)
    return Audit(
        choices=choices,
        answer=answer,
        effects=finding.effects.float(),
        layers=[site.layer for site in sites],
        features=torch.stack([site.features for site in sites]).squeeze(0),
        differences=torch.stack([site.differences for site in sites]).squeeze(0),
        cks=torch.stack([site.cks for site in sites]).squeeze(0).float(),
        threshold=threshold,
        direction=direction.squeeze(0).float(),
        edits=[Edit(layer=site.layer, add=x) for site, x in zip(sites, shifts[0], strict=True)],
        own_scores=finding.scores.float(),
        scores=scores.float(),
        _decoy=partial(run_audit, method, query, choices, decoy, answer, words=words),
        _verdict=partial(_verdict, method, cases[0], words),
    )


def _verdict(method: MechELK, case: Case, words: int) -> Verdict:
    """A threshold that was given, by itself or by the preset, keeps the paper's rule."""
    query, finding = case
    if (threshold := method.settings.threshold) is not None:
        return by_threshold(finding.best_cks, threshold)
    steerable = replace(finding, effects=finding.effects[[layer - 1 for layer in method.layers]])
    return by_decoys(method, [(query, steerable)], words)[0]
