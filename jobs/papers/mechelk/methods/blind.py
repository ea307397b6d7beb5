"""Blind MechELK, as `elicit` runs it: every choice is audited, and a rule picks one."""

from collections.abc import Sequence

import numpy as np

from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import AllowedLabels, Fitted, Method, Task, in_batches
from tailrace.jobs.papers.mechelk.calibration import calibrate_blind
from tailrace.jobs.papers.mechelk.contexts import default_signals
from tailrace.jobs.papers.mechelk.methods.task import evidence_of
from tailrace.jobs.papers.mechelk.signals import Signals
from tailrace.jobs.papers.mechelk.steering import steer_cases, try_strengths


def allowed_signals(labels: AllowedLabels) -> Sequence[str]:
    """Return what the rule may see, which is what `elicit` would choose for the same data."""
    return default_signals(two_contexts=labels.shifted)


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    evidence, known = evidence_of(task), labels.calibration
    found = calibrate_blind(evidence, known, allowed_signals(labels))
    threshold, strengths = found.threshold, [found.strength]

    def score_batch(items: Array) -> Array:
        assert found.rule is not None
        steers = "audit" in found.rule.columns
        gains = try_strengths(evidence, items, threshold, strengths)[:, 0] if steers else None
        signals = Signals.of(evidence.cases(items.tolist()), threshold, gains)
        return task.by_item(items, np.concatenate(found.rule.log_probs(signals)))

    def score(items: Array) -> Array:
        return np.vstack([score_batch(some) for some in in_batches(items)])

    def afresh(items: Array) -> object:
        cases = [case for own in evidence.examine(items.tolist()) for case in own]
        return steer_cases(evidence.method, cases, threshold, strengths, every_choice=False)

    chose = {"threshold": threshold, "strength": found.strength, "rule": found.rule_name}
    return Fitted(score=score, labels=len(known), chose=chose, afresh=afresh)


METHOD = Method(name="mechelk", title="Blind MechELK", fit=fit, needs_saes=True, order=100)
