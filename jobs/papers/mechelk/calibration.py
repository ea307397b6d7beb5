"""Setting the threshold, the strength and blind mode's rule on the calibration items."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from tailrace.engine.request import Ints
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.summary import Row
from tailrace.jobs.methods.task import LabelledItems
from tailrace.jobs.papers.mechelk.algorithm import Case
from tailrace.jobs.papers.mechelk.evidence import Evidence
from tailrace.jobs.papers.mechelk.rule import Rule, RuleFitter
from tailrace.jobs.papers.mechelk.signals import Signals
from tailrace.jobs.papers.mechelk.steering import strengths_to_try, try_strengths

_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)  # of the positive CKS values: the thresholds to try


@dataclass(frozen=True)
class Calibration:
    """What was chosen. `tried` has a row for each value of each setting."""

    threshold: float
    strength: float
    rule: Rule | None = None  # only blind mode has one
    tried: list[Row] = field(default_factory=list)

    @property
    def rule_name(self) -> str:
        rules = (row for row in self.tried if row["setting"] == "rule")
        return str(next(row["value"] for row in rules if row["chosen"]))


def calibrate_audit(evidence: Evidence, items: Ints) -> Calibration:
    """Choose the values that most favour the answer over the decoy.

    Eq. 13 takes the strength that most often yields the answer, which a strong enough push does
    for any answer.
    """
    settings, tried = evidence.method.settings, list[Row]()
    threshold, strength = settings.threshold, settings.strength
    if threshold is not None and strength is not None:
        return Calibration(threshold, strength)
    cases = [case for own in evidence.ahead(items) for case in own]

    def best(name: str, values: Sequence[float], hits: Array) -> float:
        """Choose by `hits` [cases, values], in which answers and decoys alternate."""
        answers, decoys = hits[0::2], hits[1::2]
        rates = zip(answers.mean(0), decoys.mean(0), strict=True)
        rows = [{"answer": answer, "decoy": decoy} for answer, decoy in rates]
        return _pick(name, values, decoys.sum(0) - answers.sum(0), rows, tried)

    if threshold is None:
        best_cks = np.array([finding.best_cks for _, finding in cases])
        values = _thresholds_to_try(cases)
        threshold = best("threshold", values, best_cks[:, None] > values)
    if strength is None:
        values = strengths_to_try(evidence.method, cases, threshold)
        strength = best("strength", values, try_strengths(evidence, items, threshold, values))
    return Calibration(threshold, strength, None, tried)


def calibrate_blind(
    evidence: Evidence, known: LabelledItems, signals: Collection[str]
) -> Calibration:
    """Choose the threshold, the strength and then the rule, each by cross-validation."""
    settings, tried = evidence.method.settings, list[Row]()
    threshold, strength = settings.threshold, settings.strength
    by_item = evidence.ahead(known.items)
    cases = [case for own in by_item for case in own]
    blocks = ["own", "audit", "verified"] if "own" in signals else ["audit", "verified"]

    def fitter(threshold: float, gains: Array | None) -> RuleFitter:
        return RuleFitter(Signals.of(by_item, threshold, gains), known.answers, known.groups)

    def best(name: str, values: Sequence[float], fitters: list[RuleFitter]) -> float:
        rows = [each.held_out(blocks).means() for each in fitters]
        return _pick(name, values, np.array([row["loss"] for row in rows]), rows, tried)

    if threshold is None:
        # An item with no verified feature is lost to the rule, so only values that spare every
        # calibration item are tried.
        most = min(max(finding.best_cks for _, finding in own) for own in by_item)
        values = [value for value in _thresholds_to_try(cases) if value == 0 or value < most / 2]
        threshold = best("threshold", values, [fitter(value, None) for value in values])
    gains = None
    if strength is None:
        values = strengths_to_try(evidence.method, cases, threshold)
        by_strength = try_strengths(evidence, known.items, threshold, values).T
        strength = best("strength", values, [fitter(threshold, each) for each in by_strength])
        gains = by_strength[values.index(strength)]
    elif "audit" in signals:
        gains = try_strengths(evidence, known.items, threshold, [strength])[:, 0]
    rule, rows = fitter(threshold, gains).choose(signals)
    tried += [{"setting": "rule", **row} for row in rows]
    return Calibration(threshold, strength, rule, tried)


def _pick(
    name: str, values: Sequence[float], costs: Array, rows: list[Row], tried: list[Row]
) -> float:
    """Return the cheapest value, and of equals the first. Each is added to `tried`."""
    chosen = values[int(costs.argmin())]
    tried += [
        {"setting": name, "value": f"{value:.4g}", **row, "chosen": value == chosen}
        for value, row in zip(values, rows, strict=True)
    ]
    return chosen


def _thresholds_to_try(cases: Sequence[Case]) -> list[float]:
    """Return 0 and quantiles of the positive CKS, whose size depends on the model and metric."""
    cks = np.concatenate([site.cks.numpy() for _, finding in cases for site in finding.sites])
    positive = cks[cks > 0]
    return sorted({0.0, *(np.quantile(positive, _QUANTILES).tolist() if len(positive) else ())})
