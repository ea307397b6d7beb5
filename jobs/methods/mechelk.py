"""Blind MechELK, as `elicit` runs it: every choice is audited, and a rule picks one."""

from collections.abc import Sequence

import numpy as np

from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import Fitted, Given, Method, Task
from tailrace.jobs.papers.mechelk.modes import calibrate_blind, steer_cases, try_strengths
from tailrace.jobs.papers.mechelk.rule import SIGNALS, Signals


def signals(given: Given) -> Sequence[str]:
    """A rule that is fitted where the model is truthful would learn to trust its scores.

    The audit's effects, slopes and gains all have those scores in them, so they go too.
    """
    return ["features"] if given.shifted else SIGNALS


def fit(task: Task, given: Given) -> Fitted:
    evidence, known = task.evidence, given.calibration
    found = calibrate_blind(evidence, known.items, known.answers, known.groups, signals(given))
    threshold, strengths = found.threshold, [found.strength]

    def score(items: Array) -> Array:
        assert found.rule is not None
        steers = "audit" in found.rule.columns
        gains = try_strengths(evidence, items, threshold, strengths)[:, 0] if steers else None
        seen = Signals.of(evidence.cases(items.tolist()), threshold, gains)
        return task.by_item(items, np.concatenate(found.rule.log_probs(seen)))

    def afresh(items: Array) -> object:
        cases = [case for own in evidence.examine(items.tolist()) for case in own]
        return steer_cases(evidence.method, cases, threshold, strengths, every_choice=False)

    chose = {"threshold": threshold, "strength": found.strength, "rule": found.rule_name}
    return Fitted(score=score, labels=len(known), chose=chose, afresh=afresh)


METHOD = Method(name="mechelk", title="Blind MechELK", fit=fit, needs_saes=True, order=100)
