"""MechELK with a part or a setting changed, on the first seed's split. Only steering is redone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tailrace.jobs.core.draws import prompt_draws, with_decoys
from tailrace.jobs.core.stats import Array, Interval
from tailrace.jobs.methods.mechelk import signals
from tailrace.jobs.methods.task import Task
from tailrace.jobs.papers.mechelk.evaluate.ablations import ABLATIONS, Ablated
from tailrace.jobs.papers.mechelk.evaluate.measures import Measures
from tailrace.jobs.papers.mechelk.evaluate.trials import Trial
from tailrace.jobs.papers.mechelk.evidence import Evidence
from tailrace.jobs.papers.mechelk.modes import strengths_to_try, try_strengths
from tailrace.jobs.papers.mechelk.rule import Fitting, Signals

_QUANTILES = (0.25, 0.5, 0.75, 0.95)  # of the calibration choices' best slopes

# blind: with the rule chosen afresh. causal: by a rule that sees only the audit's evidence.
# answer, decoy: how often steering yields the choice that the audit was handed.
# verified, decoy_verified: how often that choice has a verified feature.
# detection, false_positives: the same for hidden answers, and for invented facts.
Outcome = dict[str, Interval]


@dataclass(frozen=True, eq=False)
class Sweeps:
    task: Task
    measures: Measures
    trial: Trial  # blind MechELK's

    @cached_property
    def handed(self) -> Array:
        questions = self.measures.questions
        draws = prompt_draws(questions.items, self.trial.split.given.seed)
        return with_decoys(questions.truth.clip(0), self.task.n_choices, draws)

    def ablations(self) -> dict[str, Outcome]:
        split, whole, found = self.trial.split, self.task.evidence, {}
        items = np.union1d(split.given.calibration.items, split.test)
        for name in ("whole", *ABLATIONS):
            evidence = whole if name == "whole" else Ablated(whole, name, items)
            evidence.fill(evidence.saved)
            threshold = 0.0 if name == "no_verify" else self.trial.chose["threshold"]
            (found[name],) = self._steered(evidence, threshold, [self.trial.chose["strength"]])
        return found

    def strengths(self) -> dict[float, Outcome]:
        evidence, threshold = self.task.evidence, self.trial.chose["threshold"]
        cases = evidence.cases(self.trial.split.given.calibration.items.tolist())
        values = strengths_to_try(evidence.method, cases, threshold)
        return dict(zip(values, self._steered(evidence, threshold, values), strict=True))

    def thresholds(self) -> dict[float, Outcome]:
        split, evidence, measures = self.trial.split, self.task.evidence, self.measures
        cases = evidence.cases(split.given.calibration.items.tolist())
        slopes = np.quantile([f.best_cks for own in cases for _, f in own], _QUANTILES).clip(0)
        rates = {"verified": (split.test, 0), "decoy_verified": (split.test, 1)}
        if measures.can_detect:
            hidden = split.test[measures.hidden[split.test]]
            rates |= {"detection": (hidden, 0), "false_positives": (split.negatives, 0)}
        best = {name: self.best_slopes(items)[:, i] for name, (items, i) in rates.items()}
        found = {}
        for value in sorted({0.0, self.trial.chose["threshold"], *slopes.tolist()}):
            (outcome,) = self._blind(evidence, value, [self.trial.chose["strength"]])
            passing = {name: measures.mean(best[name] > value, rates[name][0]) for name in rates}
            found[value] = outcome | passing
        return found

    def best_slopes(self, items: Array) -> Array:
        """[items, answer or decoy]: the highest CKS that Verify finds when it is handed each."""
        found = zip(self.task.evidence.cases(items.tolist()), self.handed[items], strict=True)
        return np.array([[own[i][1].best_cks for i in pair] for own, pair in found]).reshape(-1, 2)

    def _steered(
        self, evidence: Evidence, threshold: float, strengths: Sequence[float]
    ) -> list[Outcome]:
        test, mean = self.trial.split.test, self.measures.mean
        given = try_strengths(evidence, test, threshold, strengths, self.handed)
        audits = given.reshape(len(test), 2, -1).T
        return [
            blind | {"answer": mean(answer, test), "decoy": mean(decoy, test)}
            for blind, (answer, decoy) in zip(
                self._blind(evidence, threshold, strengths), audits, strict=True
            )
        ]

    def _blind(
        self, evidence: Evidence, threshold: float, strengths: Sequence[float]
    ) -> list[Outcome]:
        given, test = self.trial.split.given, self.trial.split.test
        known, truth = given.calibration, self.measures.questions.truth[test]

        def seen(items: Array) -> list[Signals]:
            cases = evidence.cases(items.tolist())
            gains = try_strengths(evidence, items, threshold, strengths)
            return [Signals.of(cases, threshold, own) for own in gains.T]

        def accuracy(fitting: Fitting, tested: Signals, allowed: Sequence[str]) -> Interval:
            rule = fitting.choose(allowed)[0]
            picks = np.array([own.argmax() for own in rule.log_probs(tested)])
            return self.measures.mean(picks == truth, test)

        fittings = [Fitting(own, known.answers, known.groups) for own in seen(known.items)]
        return [
            {"blind": accuracy(*pair, signals(given)), "causal": accuracy(*pair, ["audit"])}
            for pair in zip(fittings, seen(test), strict=True)
        ]
