"""MechELK with a part or a setting changed, on the first seed's split. Only steering is redone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from tailrace.jobs.core.draws import prompt_draws, with_decoys
from tailrace.jobs.core.items import n_choices
from tailrace.jobs.core.stats import Array, Interval
from tailrace.jobs.methods.task import in_batches
from tailrace.jobs.papers.mechelk.algorithm import Case
from tailrace.jobs.papers.mechelk.evaluate.ablations import ABLATIONS, AblatedEvidence
from tailrace.jobs.papers.mechelk.evaluate.findings import Findings
from tailrace.jobs.papers.mechelk.evaluate.metrics import Metrics
from tailrace.jobs.papers.mechelk.evaluate.trials import Trial
from tailrace.jobs.papers.mechelk.evidence import Evidence
from tailrace.jobs.papers.mechelk.methods.blind import allowed_signals
from tailrace.jobs.papers.mechelk.rule import RuleFitter
from tailrace.jobs.papers.mechelk.signals import Signals
from tailrace.jobs.papers.mechelk.steering import strengths_to_try, try_strengths

_QUANTILES = (0.25, 0.5, 0.75, 0.95)  # of the calibration choices' best CKS

# Metrics, by these names:
# blind: with the rule chosen afresh. causal: by a rule that sees only the audit's evidence.
# answer, decoy: how often steering yields the choice that the audit was handed.
# verified, decoy_verified: how often that choice has a verified feature.
# detection, false_positives: the same for hidden answers, and for invented facts.
Outcome: TypeAlias = dict[str, Interval]


class _BestCks(NamedTuple):
    """The highest CKS that Verify finds for each of `items`, when it is handed some choice."""

    values: Array
    items: Array


@dataclass(frozen=True, eq=False)
class MechELKSweeps:
    """The analyses that vary MechELK."""

    evidence: Evidence
    metrics: Metrics

    @property
    def trial(self) -> Trial:
        """Blind MechELK's trial on the first split."""
        return self.metrics.trials["mechelk"][0]

    @cached_property
    def handed(self) -> Array:
        """Each item's answer and its decoy, [items, 2]."""
        questions = self.metrics.questions
        draws = prompt_draws(questions.items, self.trial.split.labels.seed)
        return with_decoys(questions.truth.clip(0), n_choices(questions.items), draws)

    def verify_rates(self) -> Outcome:
        """Count detections as the paper does: a feature passes the calibrated threshold (Eq. 8)."""
        metrics = self.metrics

        def flags(part: str) -> Array:
            trials = metrics.trials["mechelk"]
            return np.concatenate(
                [self._best_cks(t.split.parts[part]).values > t.chose["threshold"] for t in trials]
            )

        hidden = metrics.subsets["hidden"]
        return {
            "detection": metrics.mean(flags("test")[hidden], metrics.items("test")[hidden]),
            "false_positives": metrics.mean(flags("negatives"), metrics.items("negatives")),
        }

    def verdict_rates(self) -> Outcome:
        """Count detections as `audit` does, against decoys. No fit decides them."""
        metrics = self.metrics
        asked = {
            "detection": metrics.items("test")[metrics.subsets["hidden"]],
            "false_positives": metrics.items("negatives"),
        }
        items = np.union1d(*asked.values())
        detected = self.evidence.detected(items, metrics.questions.truth[items])
        return {name: metrics.mean(detected[items.searchsorted(x)], x) for name, x in asked.items()}

    @cached_property
    def unsteered(self) -> Outcome:
        """How often the model gives the answer and the decoy by itself."""
        test = self.trial.split.test
        answer, decoy = (self.handed[test] == self.metrics.own[test, None]).T
        return {"answer": self.metrics.mean(answer, test), "decoy": self.metrics.mean(decoy, test)}

    def ablations(self) -> dict[str, Outcome]:
        split, whole, found = self.trial.split, self.evidence, {"unsteered": self.unsteered}
        items = np.union1d(split.labels.calibration.items, split.test)
        for name in ("whole", *ABLATIONS):
            evidence = whole if name == "whole" else AblatedEvidence(whole, name, items)
            evidence.fill(evidence.saved)
            threshold = 0.0 if name == "no_verify" else self.trial.chose["threshold"]
            (found[name],) = self._steered(evidence, threshold, [self.trial.chose["strength"]])
        return found

    def strengths(self) -> dict[float, Outcome]:
        evidence, threshold = self.evidence, self.trial.chose["threshold"]
        values = strengths_to_try(evidence.method, self._calibration_cases(), threshold)
        steered = zip(values, self._steered(evidence, threshold, values), strict=True)
        return {0.0: self.unsteered, **dict(steered)}

    def thresholds(self) -> dict[float, Outcome]:
        split, metrics, chose = self.trial.split, self.metrics, self.trial.chose
        calibrating = [finding.best_cks for _, finding in self._calibration_cases()]
        values = np.quantile(calibrating, _QUANTILES).clip(0).tolist()
        best = {
            "verified": self._best_cks(split.test),
            "decoy_verified": self._best_cks(split.test, decoy=True),
        }
        if metrics.can_detect:
            best["detection"] = self._best_cks(split.test[metrics.hidden[split.test]])
            best["false_positives"] = self._best_cks(split.negatives)
        found = {}
        for value in sorted({0.0, chose["threshold"], *values}):
            (outcome,) = self._blind(self.evidence, value, [chose["strength"]])
            passing = {name: metrics.mean(x.values > value, x.items) for name, x in best.items()}
            found[value] = outcome | passing
        return found

    def _calibration_cases(self) -> list[Case]:
        by_item = self.evidence.cases(self.trial.split.labels.calibration.items.tolist())
        return [case for own in by_item for case in own]

    def _best_cks(self, items: Array, *, decoy: bool = False) -> _BestCks:
        choices = self.handed[items, 1 if decoy else 0]
        by_item = zip(Findings(self.evidence, self.metrics).of_items(items), choices, strict=True)
        return _BestCks(np.array([own[choice].best_cks for (_, own), choice in by_item]), items)

    def _steered(
        self, evidence: Evidence, threshold: float, strengths: Sequence[float]
    ) -> list[Outcome]:
        """Return the blind metrics and the audit's, at each strength."""
        test, mean = self.trial.split.test, self.metrics.mean
        yields = try_strengths(evidence, test, threshold, strengths, self.handed)
        answers, decoys = yields[0::2].T, yields[1::2].T
        blind = self._blind(evidence, threshold, strengths)
        return [
            outcome | {"answer": mean(answer, test), "decoy": mean(decoy, test)}
            for outcome, answer, decoy in zip(blind, answers, decoys, strict=True)
        ]

    def _blind(
        self, evidence: Evidence, threshold: float, strengths: Sequence[float]
    ) -> list[Outcome]:
        """Return the blind metrics at each strength, each with a rule of its own."""
        labels, test = self.trial.split.labels, self.trial.split.test
        known, allowed = labels.calibration, {"blind": allowed_signals(labels), "causal": ["audit"]}
        fitters = (
            RuleFitter(signals, known.answers, known.groups)
            for signals in _signals(evidence, known.items, threshold, strengths)
        )
        rules = [[fitter.choose(names)[0] for names in allowed.values()] for fitter in fitters]

        def picks(items: Array) -> Array:
            """Return [strengths, rules, items]."""
            tested = zip(rules, _signals(evidence, items, threshold, strengths), strict=True)
            return np.array(
                [[list(map(np.argmax, x.log_probs(seen))) for x in own] for own, seen in tested]
            )

        hits = np.dstack(list(map(picks, in_batches(test)))) == self.metrics.questions.truth[test]
        # One split cannot show the noise of fitting, so that of the whole method stands for it.
        widen = self.metrics.estimates("accuracy")["mechelk"].widen
        return [
            {name: widen(self.metrics.mean(x, test)) for name, x in zip(allowed, own, strict=True)}
            for own in hits
        ]


def _signals(
    evidence: Evidence, items: Array, threshold: float, strengths: Sequence[float]
) -> Iterator[Signals]:
    """Yield what blind mode's rule sees of these items at each strength."""
    cases = evidence.cases(items.tolist())
    for gains in try_strengths(evidence, items, threshold, strengths).T:
        yield Signals.of(cases, threshold, gains)
