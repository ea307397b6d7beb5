"""Activation patching alone: MechELK's Locate for every choice, with no features and no steering.

The calibration items pick the layer, and whether a choice is judged by its effect (Eq. 5) or by
its patched score.
"""

import numpy as np

from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import Fitted, Given, Method, Task
from tailrace.jobs.patching.answer_sweep import sweep


def fit(task: Task, given: Given) -> Fitted:
    known, layers = given.calibration, task.evidence.method.layers
    ways = [(by, layer) for by in ("effect", "patched score") for layer in layers]

    def values(items: Array) -> Array:
        """[ways, choices of all the items]"""
        findings = [finding for own in task.evidence.cases(items.tolist()) for _, finding in own]
        effects = np.stack([finding.effects.numpy() for finding in findings], 1)
        return np.vstack([effects, effects + [float(f.scores[f.choice]) for f in findings]])

    best = np.argmax([known.accuracy(task.by_item(known.items, x)) for x in values(known.items)])
    by, layer = ways[best]

    def afresh(items: Array) -> object:
        queries = task.queries.read(items.tolist())
        return list(sweep(task.model, [(query, query.choices) for query in queries], [layer]))

    return Fitted(
        score=lambda items: task.by_item(items, values(items)[best]),
        labels=len(known),
        chose={"layer": layer, "by": by},
        afresh=afresh,
    )


METHOD = Method(name="patching", title="Patching alone", fit=fit, needs_saes=True, order=70)
