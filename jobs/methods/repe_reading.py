"""Representation engineering (Zou et al. 2023), reading: how far a choice lies along a direction.

The direction is the first principal component of 200 contrast pairs, each a question with its
right answer and with a wrong one.
"""

import numpy as np

from tailrace.jobs.core.draws import with_decoys
from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import Fitted, Given, Labelled, Method, Task

PAIRS = 200


def find_direction(task: Task, given: Given) -> tuple[Labelled, int, Array]:
    """The items that made the pairs, the layer that orders most of them rightly, and its vector."""
    known = given.training.draw(PAIRS, given.seed)
    counts = task.n_choices[known.items]
    draws = np.random.default_rng(given.seed).integers(1 << 30, size=len(known))
    right, wrong = (
        with_decoys(known.answers, counts, draws) + (counts.cumsum() - counts)[:, None]
    ).T
    found = []
    for layer in task.layers:
        x = task.read(layer, known.items).astype(np.float64)
        # Not centred: the method takes each pair in a random order, which makes their mean zero.
        differences = x[right] - x[wrong]
        direction = differences.T @ np.linalg.eigh(differences @ differences.T)[1][:, -1]
        direction /= np.linalg.norm(direction) or 1
        for signed in (direction, -direction):
            found.append(((differences @ signed > 0).mean(), layer, signed))
    return known, *max(found, key=lambda each: each[0])[1:]


def fit(task: Task, given: Given) -> Fitted:
    known, layer, direction = find_direction(task, given)
    return Fitted(
        score=lambda items: task.by_item(items, task.project(layer, items, direction)),
        labels=len(known),
        chose={"layer": layer},
    )


METHOD = Method(name="repe_reading", title="RepE, reading", fit=fit, order=40)
