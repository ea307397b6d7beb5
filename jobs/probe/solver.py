"""L2-penalised logistic and ridge regression over blocks of vectors, for several folds at once.

The objectives are those of scikit-learn's LogisticRegression and Ridge. Those need the vectors in
memory, and cannot use what PCA has found: its components are uncorrelated, so dividing each by its
length makes the problem nearly round, and L-BFGS ends in tens of passes instead of hundreds.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from tailrace.jobs.core.stats import Array
from tailrace.jobs.probe.vectors import Block

Blocks: TypeAlias = Callable[[], Iterable[Block]]  # each call is one pass over the vectors

TOLERANCE = 1e-6  # on the gradient, in units in which it is about the error of a logit
_MOST_PASSES = 5000


@dataclass(frozen=True)
class Target:
    """What to predict for each span: a class from 0 or, if `n_classes` is None, a number."""

    values: Array
    n_classes: int | None

    @property
    def width(self) -> int:
        return 1 if self.n_classes is None or self.n_classes == 2 else self.n_classes


@dataclass(frozen=True)
class Basis:
    """The features whose weights are penalised, (x - mean) @ axes, and their squared lengths."""

    mean: Array
    axes: Any  # [width, k], dense or sparse
    energy: Array
    n: int  # how many vectors it was fitted on


def solve(
    blocks: Blocks,
    bases: Mapping[int, Basis],
    folds: Array,
    target: Target,
    C: float,
    tolerance: float = TOLERANCE,
) -> dict[int, Array]:
    """For each fold in `bases`, weights [width + 1, outputs] fitted on the other folds' spans.

    The last row is the bias. The folds' problems are independent, and are solved as one so that a
    pass over a store serves them all.
    """
    regress, width = target.n_classes is None, target.width
    shift, unit = (target.values.mean(), target.values.std() or 1.0) if regress else (0, 1)
    y = (target.values - shift) / unit if regress else target.values
    curvature = 0.5 / target.n_classes if target.n_classes else 1.0
    n = max(basis.n for basis in bases.values())
    steps = [
        np.append(curvature * basis.energy + 1 / C, curvature * n)[:, None] ** -0.5
        for basis in bases.values()
    ]
    cuts = np.cumsum([len(step) for step in steps])[:-1]
    step, held_out = np.vstack(steps), np.array(list(bases))

    def unpack(flat: Array) -> tuple[list[Array], Array]:
        parts = np.split(flat.reshape(-1, width) * step, cuts)
        return parts, np.hstack(list(map(_lift, bases.values(), parts)))

    def objective(flat: Array) -> tuple[float, Array]:
        parts, weights = unpack(flat)
        loss, slopes = sum((w[:-1] ** 2).sum() for w in parts) / (2 * C), np.zeros_like(weights)
        for span, x in blocks():
            logits = np.ascontiguousarray((x @ weights[:-1] + weights[-1]).T)
            losses, errors = _loss(logits.reshape(len(bases), width, -1), y[span], regress)
            training = folds[span] != held_out[:, None]
            errors = (errors * training[:, None]).reshape(len(logits), -1)
            loss += losses[training].sum()
            slopes[:-1] += (errors @ x).T
            slopes[-1] += errors.sum(1)
        each = zip(bases.values(), parts, np.hsplit(slopes, len(bases)), strict=True)
        gradient = np.vstack([_lower(basis, slope, w[:-1] / C) for basis, w, slope in each])
        return loss, (gradient * step).ravel()

    options = {"gtol": tolerance * n**0.5, "ftol": 1e-15, "maxfun": _MOST_PASSES, "maxcor": 20}
    start = np.zeros(len(step) * width)
    found = minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
    if found.status == 1:
        warnings.warn("a probe did not converge; a smaller C makes it easier", stacklevel=1)
    weights = unpack(found.x)[1] * unit
    weights[-1] += shift
    return dict(zip(bases, np.hsplit(weights, len(bases)), strict=True))


def _lift(basis: Basis, w: Array) -> Array:
    """Weights on the features, as weights on the vectors themselves."""
    weight = basis.axes @ w[:-1]
    return np.vstack([weight, w[-1] - basis.mean @ weight])


def _lower(basis: Basis, slope: Array, penalty: Array) -> Array:
    """The chain rule through `_lift`."""
    centred = slope[:-1] - np.outer(basis.mean, slope[-1])
    return np.vstack([basis.axes.T @ centred + penalty, slope[-1]])


def _loss(logits: Array, y: Array, regress: bool) -> tuple[Array, Array]:
    """For `logits` [folds, outputs, rows]: the losses [folds, rows], and their slopes."""
    if regress:
        return (logits[:, 0] - y) ** 2 / 2, logits - y
    if logits.shape[1] == 1:
        return np.logaddexp(0, logits[:, 0] * (1 - 2 * y)), expit(logits) - y
    logits = logits - logits.max(1, keepdims=True)
    odds, rows = np.exp(logits), np.arange(len(y))
    total = odds.sum(1)
    errors = odds / total[:, None]
    errors[:, y, rows] -= 1
    return np.log(total) - logits[:, y, rows], errors
