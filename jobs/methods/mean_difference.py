"""Difference of means: the mean residual of right choices, less that of wrong ones."""

from collections.abc import Sequence

import numpy as np

from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import AllowedLabels, Fitted, Method, Task, fit_linear


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    known = labels.training
    # Each item's weights sum to zero, so what its choices share cancels.
    n_wrong = task.by_choice(known.items, task.n_choices[known.items] - 1)
    signs = np.where(task.is_right(known), 1, -1 / n_wrong) / len(known)

    def directions(layer: int, held_out: Sequence[int]) -> Array:
        weights = np.where(task.folds(known)[:, None] == held_out, 0, signs[:, None])
        blocks = task.vectors(known.items).blocks(layer)
        return np.asarray(sum(x.T @ weights[span] for span, x in blocks))

    return fit_linear(task, known, directions)


METHOD = Method(name="mean_difference", title="Difference of means", fit=fit, order=20)
