"""Representation engineering (RepE; Zou et al. 2023), reading: project a choice on a direction.

The direction is the first principal component of 200 contrast pairs, each a question with its
right answer and with a wrong one.
"""

from typing import NamedTuple

import numpy as np

from tailrace.jobs.core.draws import with_decoys
from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import AllowedLabels, Fitted, LabelledItems, Method, Task

PAIRS = 200


class ReadingVector(NamedTuple):
    """The direction that orders the most pairs rightly."""

    pairs: LabelledItems  # the items that made them
    layer: int
    direction: Array  # [d_model], of unit norm


def find_direction(task: Task, labels: AllowedLabels) -> ReadingVector:
    """Try each layer's first principal component, with either sign."""
    pairs = labels.training.draw(PAIRS, labels.seed)
    counts = task.n_choices[pairs.items]
    draws = np.random.default_rng(labels.seed).integers(1 << 30, size=len(pairs))
    first_rows = counts.cumsum() - counts
    right, wrong = (with_decoys(pairs.answers, counts, draws) + first_rows[:, None]).T
    candidates, accuracies = [], []
    for layer in task.layers:
        x = task.read(layer, pairs.items).astype(np.float64)
        # Not centred: the method takes each pair in a random order, which makes their mean zero.
        differences = x[right] - x[wrong]
        # From the Gram matrix, since there are fewer pairs than dimensions.
        direction = differences.T @ np.linalg.eigh(differences @ differences.T).eigenvectors[:, -1]
        direction /= np.linalg.norm(direction) or 1
        for signed in (direction, -direction):
            candidates.append(ReadingVector(pairs, layer, signed))
            accuracies.append((differences @ signed > 0).mean())
    return candidates[np.argmax(accuracies)]


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    pairs, layer, direction = find_direction(task, labels)
    return Fitted(
        score=lambda items: task.by_item(items, task.project(layer, items, direction)),
        labels=len(pairs),
        chose={"layer": layer},
    )


METHOD = Method(name="repe_reading", title="RepE, reading", fit=fit, order=40)
