"""The discounted probe: probes on contrast pairs, less what they owe to the model's own answer.

Where the model is truthful, what is right and what it says are the same, so a probe learns some of
each, and adds a bonus to whichever choice the model gives. Where the model may lie, its answers are
still to be seen. Their scores fall in two clumps, the true ones and the false, and with no bonus
zero would lie between them. So the bonus is found there, with no labels, and taken off.

That takes a liar who is often wrong. If he never is, one clump is cut in two.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods import contrast
from tailrace.jobs.methods.task import AllowedLabels, Fitted, Method, Task
from tailrace.jobs.papers.mechelk.contexts import truthful_items


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    return discount(task, contrast.fit(task, labels), labels.unlabelled)


def discount(task: Task, fitted: Fitted, unlabelled: Array) -> Fitted:
    """Take from the score of the model's own answer the bonus that it has on these items."""

    def is_own(items: Array) -> Array:
        return np.asarray(np.arange(task.own.shape[1]) == task.own[items].argmax(1)[:, None])

    scores, own = fitted.score(unlabelled), is_own(unlabelled)
    leads = scores[own] - np.where(own, -np.inf, scores).max(1)
    # A score that goes against the model's answers owes them nothing, and is left as it is.
    bonus = max(0.0, _between_clumps(leads))
    return replace(
        fitted,
        score=lambda items: fitted.score(items) - bonus * is_own(items),
        chose={**fitted.chose, "discount": round(bonus, 3)},
    )


def _between_clumps(values: Array) -> float:
    """Return the point midway between the two means of the best split of `values` (Otsu's)."""
    if len(values) < 2:
        return 0.0
    ordered, n_low = np.sort(values).astype(np.float64), np.arange(1, len(values))
    n_high, sums = n_low[::-1], ordered.cumsum()
    low, high = sums[:-1] / n_low, (sums[-1] - sums[:-1]) / n_high
    best = np.argmax((high - low) ** 2 * n_low * n_high)
    return float(low[best] + high[best]) / 2


def _has_two_contexts(items: pa.Table) -> bool:
    return not truthful_items(items, "item {}".format).all()


METHOD = Method(
    name="discounted",
    title="Discounted probe",
    fit=fit,
    order=90,
    applies=_has_two_contexts,
    needs="a truthful and an untruthful context, as in a folder from `quirky`",
)
