"""Probes on contrast pairs, which see only how an item's choices differ, at all layers together.

Easy items are told apart without a mistake at many layers, so accuracy could not rank them. A layer
counts by how widely it separates right from wrong on folds of the training items.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.probe import COMPONENTS, C
from tailrace.jobs.methods.task import (
    FOLDS,
    AllowedLabels,
    Fitted,
    LabelledItems,
    Task,
    shared_choices,
)
from tailrace.jobs.probe.passes import EVERYTHING
from tailrace.jobs.probe.pipeline import fit_logistic
from tailrace.jobs.probe.solver import Target

MOST_ITEMS = 4000  # they are held in memory
_SHARPNESS = 3  # with 1, many poor layers outvoted a few good ones on adapters that are in no test
_LEAST_SPREAD = 1e-3  # as a share of the mean, for a layer that gives every answer the same logit


class ContrastProbe(NamedTuple):
    """One layer's probe."""

    layer: int
    weights: Array  # [d_model], scaled so that right choices' logits have a spread of 1
    separation: float  # the mean of those logits, or 0 if it is negative

    @classmethod
    def of(cls, layer: int, weights: Array, logits: Array) -> Self:
        """Scale `weights` by their out-of-fold `logits` of the right choices."""
        mean = float(logits.mean())
        spread = max(float(logits.std()), _LEAST_SPREAD * abs(mean)) or 1.0
        return cls(layer, weights / spread, max(mean, 0) / spread)


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    known = labels.training.draw(MOST_ITEMS, labels.seed)
    probes = [fit_layer(task, known, layer) for layer in task.layers]
    votes = np.array([probe.separation for probe in probes]) ** _SHARPNESS
    shares = votes / (votes.sum() or 1)

    def together(items: Array) -> Array:
        return np.asarray(shares @ [task.project(x.layer, items, x.weights) for x in probes])

    logits = centred(task, together, labels.unlabelled)
    return Fitted(
        score=lambda items: task.by_item(items, logits(items)),
        labels=len(known),
        chose={"heaviest layer": task.layers[int(shares.argmax())]},
    )


def fit_layer(task: Task, known: LabelledItems, layer: int) -> ContrastProbe:
    """Fit `probe`'s logistic regression on one layer's contrasts."""
    x = centred(task, lambda items: task.read(layer, items), known.items)(known.items)
    right, folds = task.is_right(known), task.folds(known)
    (weights,) = fit_logistic(
        [(np.arange(len(x)), x)].copy,
        [Target(right.astype(int), n_classes=2)],
        folds,
        [*range(FOLDS), EVERYTHING],
        components=COMPONENTS,
        C=C,
        device=task.device,
    )
    by_fold = np.stack([weights[fold][:-1, 0] for fold in range(FOLDS)])
    out_of_fold = (x[right] * by_fold[folds[right]]).sum(1)
    return ContrastProbe.of(layer, weights[EVERYTHING][:-1, 0], out_of_fold)


def centred(
    task: Task, read: Callable[[Array], Array], reference: Array
) -> Callable[[Array], Array]:
    """Take from `read(items)` [choice rows, ...] the mean of each item's choices.

    Where all items offer the same choices, also take off each choice's mean over the `reference`
    items, as CCS does. That assumes that each is right about equally often.
    """

    def contrasts(items: Array) -> Array:
        x, counts = read(items), task.n_choices[items]
        sums = np.add.reduceat(x, counts.cumsum() - counts)
        return np.asarray(x - task.by_choice(items, (sums.T / counts.astype(x.dtype)).T))

    if not task.once("shared choices", lambda: shared_choices(task.store.items)):
        return contrasts
    usual = np.stack(np.split(contrasts(reference), len(reference))).mean(0)
    return lambda items: contrasts(items) - np.concatenate([usual] * len(items))
