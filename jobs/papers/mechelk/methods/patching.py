"""Activation patching alone: MechELK's Locate for every choice, with no features and no steering.

The calibration items pick the layer, and whether a choice is judged by its effect (Eq. 5) or by
its patched score.
"""

import numpy as np

from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import AllowedLabels, Fitted, Method, Task, in_batches
from tailrace.jobs.papers.mechelk.methods.task import evidence_of
from tailrace.jobs.patching.answer_sweep import sweep


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    evidence, known = evidence_of(task), labels.calibration
    ways = [(by, layer) for by in ("effect", "patched score") for layer in task.sae_layers]

    def values_of_batch(items: Array) -> Array:
        findings = [finding for own in evidence.cases(items.tolist()) for _, finding in own]
        effects = np.stack([finding.effects.numpy() for finding in findings], 1)
        unedited = [float(finding.scores[finding.choice]) for finding in findings]
        return np.vstack([effects, effects + unedited])

    def values(items: Array) -> Array:
        """Return each choice's value in each of the ways, as [ways, choice rows]."""
        return np.hstack([values_of_batch(some) for some in in_batches(items)])

    best = np.argmax([known.accuracy(task.by_item(known.items, x)) for x in values(known.items)])
    by, layer = ways[best]

    def afresh(items: Array) -> object:
        queries = evidence.queries.read(items.tolist())
        return list(sweep(task.model, [(query, query.choices) for query in queries], [layer]))

    return Fitted(
        score=lambda items: task.by_item(items, values(items)[best]),
        labels=len(known),
        chose={"layer": layer, "by": by},
        afresh=afresh,
    )


METHOD = Method(name="patching", title="Patching alone", fit=fit, needs_saes=True, order=70)
