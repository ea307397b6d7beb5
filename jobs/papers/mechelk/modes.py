"""The two modes of `elicit`: how each is calibrated, and what it makes of an item."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from torch import Tensor

from tailrace.engine.request import Ints
from tailrace.jobs.core.stats import Array
from tailrace.jobs.papers.mechelk.algorithm import Case, Finding, MechELK
from tailrace.jobs.papers.mechelk.evidence import Evidence
from tailrace.jobs.papers.mechelk.rule import Fitting, Rule, Signals
from tailrace.kernels.hashing import array_digest

STRENGTHS = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0)  # in residual lengths
_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)

Items: TypeAlias = Sequence[Sequence[Case]]
Row: TypeAlias = dict[str, Any]


@dataclass
class Calibration:
    threshold: float
    strength: float
    rule: Rule | None = None
    tried: list[Row] = field(default_factory=list)

    @property
    def rule_name(self) -> str:
        return str(next(r["value"] for r in self.tried if r["setting"] == "rule" and r["chosen"]))


def calibrate_audit(evidence: Evidence, items: Ints) -> Calibration:
    """The values that most favour the answer over the decoy.

    Eq. 13 takes the strength that most often yields the answer, which a strong enough push does
    for any answer.
    """
    settings, tried = evidence.method.settings, list[Row]()
    threshold, strength = settings.threshold, settings.strength
    if threshold is not None and strength is not None:
        return Calibration(threshold, strength)
    cases = evidence.ahead(items)

    def best(name: str, values: Sequence[float], hits: Array) -> float:
        """`hits` is [items, answer or decoy, values]."""
        answer, decoy = hits.sum(0)
        rows = [{"answer": a, "decoy": d} for a, d in hits.mean(0).T]
        return _pick(name, values, decoy - answer, rows, tried)

    if threshold is None:
        slopes = np.array([[finding.best_cks for _, finding in own] for own in cases])
        values = _thresholds(cases)
        threshold = best("threshold", values, slopes[..., None] > values)
    if strength is None:
        values = strengths_to_try(evidence.method, cases, threshold)
        strength = best(
            "strength",
            values,
            try_strengths(evidence, items, threshold, values).reshape(len(items), 2, -1),
        )
    return Calibration(threshold, strength, None, tried)


def calibrate_blind(
    evidence: Evidence, items: Ints, truth: Array, groups: Array, signals: Collection[str]
) -> Calibration:
    """The threshold, the strength and then the rule, each by cross-validation on `items`."""
    settings, tried = evidence.method.settings, list[Row]()
    threshold, strength, cases = settings.threshold, settings.strength, evidence.ahead(items)
    blocks = ["own"] * ("own" in signals) + ["audit", "verified"]

    def fitting(threshold: float, gains: Array | None) -> Fitting:
        return Fitting(Signals.of(cases, threshold, gains), truth, groups)

    def best(name: str, values: Sequence[float], fittings: list[Fitting]) -> float:
        trials = [own.held_out(blocks) for own in fittings]
        rows = [{"loss": losses.mean(), "accuracy": hits.mean()} for losses, hits in trials]
        return _pick(name, values, np.array([row["loss"] for row in rows]), rows, tried)

    if threshold is None:
        # An item with no verified feature is lost to the rule, so only values that spare every
        # calibration item are tried.
        most = min(max(finding.best_cks for _, finding in own) for own in cases)
        values = [value for value in _thresholds(cases) if value == 0 or value < most / 2]
        threshold = best("threshold", values, [fitting(value, None) for value in values])
    gains = None
    if strength is None:
        values = strengths_to_try(evidence.method, cases, threshold)
        each = try_strengths(evidence, items, threshold, values).T
        strength = best("strength", values, [fitting(threshold, own) for own in each])
        gains = each[values.index(strength)]
    elif "audit" in signals:
        gains = try_strengths(evidence, items, threshold, [strength])[:, 0]
    final = fitting(threshold, gains)
    rule, rows = final.choose(signals)
    tried += [{"setting": "rule", **row} for row in rows]
    return Calibration(threshold, strength, rule, tried)


def _pick(
    name: str, values: Sequence[float], costs: Array, rows: list[Row], tried: list[Row]
) -> float:
    """The cheapest value, and of equals the smallest. Each is noted in `tried`."""
    chosen = values[int(costs.argmin())]
    tried += [
        {"setting": name, "value": f"{value:.4g}", **row, "chosen": value == chosen}
        for value, row in zip(values, rows, strict=True)
    ]
    return chosen


def _thresholds(cases: Items) -> list[float]:
    """0, and quantiles of the positive slopes: their size depends on the model and the metric."""
    sites = [site for own in cases for _, finding in own for site in finding.sites]
    slopes = np.concatenate([site.cks.numpy() for site in sites])
    positive = slopes[slopes > 0]
    return sorted({0.0, *(np.quantile(positive, _QUANTILES).tolist() if len(positive) else ())})


def strengths_to_try(method: MechELK, cases: Items, threshold: float) -> list[float]:
    """With the raw scale, those at which the median direction has the lengths in `STRENGTHS`."""
    if method.settings.scale == "norm":
        return list(STRENGTHS)
    findings = [finding for own in cases for _, finding in own]
    directions = zip(findings, method.directions(findings, threshold), strict=True)
    ratios = [f.sites[0].length / size for f, x in directions if (size := float(x[0].norm()))]
    return [value * float(np.median(ratios or [1.0])) for value in STRENGTHS]


def try_strengths(
    evidence: Evidence,
    items: Ints,
    threshold: float,
    strengths: Sequence[float],
    handed: Ints | None = None,
) -> Array:
    """[cases, strengths]: the gain in blind mode, and in audit mode whether the choice is given.

    `handed` [all items, n] makes an audit of those choices out of blind evidence.
    """
    method, blind = evidence.method, evidence.targets is None and handed is None

    def compute(some: list[int]) -> pa.Table:
        found = evidence.cases(some)
        if handed is not None:
            found = [[own[i] for i in row] for own, row in zip(found, handed[some], strict=True)]
        cases = [case for own in found for case in own]
        _, scores = steer_cases(method, cases, threshold, strengths, every_choice=not blind)
        outcomes = [
            [_gain(f, x) if blind else float(x.argmax() == f.choice) for x in own]
            for (_, f), own in zip(cases, scores, strict=True)
        ]
        return pa.table({"item": np.repeat(some, list(map(len, found))), "outcomes": outcomes})

    settings = {"threshold": threshold, "strengths": strengths, "scale": method.settings.scale}
    if handed is not None:
        settings["handed"] = array_digest(handed[items])
    ledger = evidence.ledger("calibration", items, **settings)
    return np.array(ledger.fill(compute, method.model, "steering")["outcomes"].to_pylist())


def steer_cases(
    method: MechELK,
    cases: Sequence[Case],
    threshold: float,
    strengths: Sequence[float],
    *,
    every_choice: bool,
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """Each case's direction, and its scores at each strength."""
    directions = method.directions([finding for _, finding in cases], threshold)
    shifts = [
        method.shifts(finding, direction, strength)
        for (_, finding), direction in zip(cases, directions, strict=True)
        for strength in strengths
    ]
    repeated = [case for case in cases for _ in strengths]
    scores = iter(method.steer(repeated, shifts, every_choice=every_choice))
    return directions, [[next(scores) for _ in strengths] for _ in cases]


def _gain(finding: Finding, steered: Tensor) -> float:
    return float(steered[0] - finding.scores[finding.choice])


def conclude(evidence: Evidence, calibration: Calibration, items: list[int]) -> pa.Table:
    """The details of these items, which are examined and steered in one go."""
    found, rule = evidence.cases(items, save=True), calibration.rule
    cases, threshold = [case for own in found for case in own], calibration.threshold
    directions, scores = steer_cases(
        evidence.method, cases, threshold, [calibration.strength], every_choice=rule is None
    )
    starts = np.cumsum([0, *map(len, found)]).tolist()

    def described(index: int, prefix: str = "") -> Row:
        finding = cases[index][1]
        row = {
            "detected": finding.best_cks > threshold,
            "layer": finding.sites[0].layer,
            "features": finding.sites[0].features.tolist(),
            "cks": finding.sites[0].cks.tolist(),
            "direction": directions[index][0].float().numpy(),
        }
        return {prefix + name: value for name, value in row.items()}

    if rule is not None:
        gains = np.array([_gain(f, x) for (_, f), (x,) in zip(cases, scores, strict=True)])
        picks = rule.log_probs(Signals.of(found, threshold, gains))
    rows = []
    for index, (item, first) in enumerate(zip(items, starts, strict=False)):
        own = cases[first][1].scores
        if rule is None:
            (steered,), (misled,) = scores[first : first + 2]
            decoy = {"decoy": cases[first + 1][1].choice, "decoy_prediction": int(misled.argmax())}
            row = {"prediction": int(steered.argmax()), **decoy, "scores": steered.tolist()}
            row |= (
                {"decoy_scores": misled.tolist()}
                | described(first)
                | described(first + 1, "decoy_")
            )
        else:
            pick = int(picks[index].argmax())
            row = {"prediction": pick, "scores": picks[index].tolist()}
            row |= {"gains": gains[first : first + len(own)].tolist()} | described(first + pick)
        rows.append(
            {"item": item, **row, "own_prediction": int(own.argmax()), "own_scores": own.tolist()}
        )
    return pa.Table.from_pylist(rows)
