"""The rows of `elicit`'s details: what each mode makes of an item, once it is calibrated."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.summary import Row
from tailrace.jobs.papers.mechelk.calibration import Calibration
from tailrace.jobs.papers.mechelk.evidence import Evidence
from tailrace.jobs.papers.mechelk.settings import WORDS
from tailrace.jobs.papers.mechelk.signals import Signals
from tailrace.jobs.papers.mechelk.steering import Steered, steer_cases
from tailrace.jobs.papers.mechelk.verdict import by_decoys


def conclude(evidence: Evidence, calibration: Calibration, items: list[int]) -> pa.Table:
    """Examine and steer these items in one go, while their prompts are in the KV cache."""
    by_item = evidence.cases(items, save=True)
    cases = [case for own in by_item for case in own]
    threshold, rule = calibration.threshold, calibration.rule
    steered = steer_cases(
        evidence.method, cases, threshold, [calibration.strength], every_choice=rule is None
    )
    in_turn = iter(steered)
    grouped = [list(islice(in_turn, len(own))) for own in by_item]
    if rule is None:
        rows = [_audit_row(answer, decoy, threshold) for answer, decoy in grouped]
        if evidence.method.settings.threshold is None:
            verdicts = by_decoys(evidence.method, cases, WORDS)
            for row, answer, decoy in zip(rows, verdicts[0::2], verdicts[1::2], strict=True):
                row |= {"detected": bool(answer), "decoy_detected": bool(decoy)}
    else:
        gains = np.array([case.gains[0] for case in steered])
        log_probs = rule.log_probs(Signals.of(by_item, threshold, gains))
        rows = [_blind_row(*item, threshold) for item in zip(grouped, log_probs, strict=True)]
    unedited = [own[0].finding.scores for own in grouped]
    return pa.Table.from_pylist(
        [
            {"item": item, **row, "own_prediction": int(own.argmax()), "own_scores": own.tolist()}
            for item, row, own in zip(items, rows, unedited, strict=True)
        ]
    )


def _audit_row(answer: Steered, decoy: Steered, threshold: float) -> Row:
    (scores,), (decoy_scores,) = answer.scores, decoy.scores
    return {
        "prediction": int(scores.argmax()),
        "decoy": decoy.finding.choice,
        "decoy_prediction": int(decoy_scores.argmax()),
        "scores": scores.tolist(),
        "decoy_scores": decoy_scores.tolist(),
        **_best_site(answer, threshold),
        **{f"decoy_{name}": value for name, value in _best_site(decoy, threshold).items()},
    }


def _blind_row(choices: Sequence[Steered], log_probs: Array, threshold: float) -> Row:
    pick = int(log_probs.argmax())
    return {
        "prediction": pick,
        "scores": log_probs.tolist(),
        "gains": [choice.gains[0] for choice in choices],
        **_best_site(choices[pick], threshold),
    }


def _best_site(case: Steered, threshold: float) -> Row:
    site = case.finding.sites[0]
    return {
        "detected": case.finding.best_cks > threshold,
        "layer": site.layer,
        "features": site.features.tolist(),
        "cks": site.cks.tolist(),
        "direction": case.direction[0].float().numpy(),
    }
