"""L2-penalised logistic and ridge regression over blocks of vectors, for several folds at once.

The objectives are those of scikit-learn's LogisticRegression and Ridge. Those need the vectors in
memory, and cannot use what PCA has found: its components are uncorrelated, so scaling each by its
eigenvalue makes the problem nearly round, and L-BFGS ends in tens of passes instead of hundreds.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.stats import Array
from tailrace.jobs.probe.vectors import Block

Blocks: TypeAlias = Callable[[], Iterable[Block]]  # each call is one pass over the vectors

TOLERANCE = 2e-5  # on the estimated error of a typical logit
MOST_PASSES = 10_000
_STALLED_TOLERANCE = 1e-3  # the same, where float64 can tell no better weights apart
_RESCALE = 3  # the search is scaled afresh once the curvature has changed by this factor
_MOST_CURVATURE = 0.25  # of one vector's logistic loss
_WORST_CASE_SLACK = 100  # the worst case overstates the error by more than this
_NOT_CONVERGED = "the probe did not converge. Use a smaller C, or fewer components (--pca)."


@dataclass(frozen=True)
class Target:
    """What to predict for each span: a class from 0 or, if `n_classes` is None, a number."""

    values: Array
    n_classes: int | None

    @property
    def width(self) -> int:
        """The number of outputs."""
        return 1 if self.n_classes is None or self.n_classes == 2 else self.n_classes


@dataclass(frozen=True)
class Basis:
    """The features whose weights are penalised: (x - mean) @ axes."""

    mean: Array  # [width]
    axes: Any  # [width, k], dense or sparse
    eigenvalues: Array  # [k]: each feature's sum of squares
    n: int  # how many vectors it was fitted on

    def lift(self, weights: Array) -> Array:
        """Weights [k + 1, outputs] on the features, as [width + 1, outputs] on the vectors."""
        weight = self.axes @ weights[:-1]
        return np.vstack([weight, weights[-1] - self.mean @ weight])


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
    shift, unit = 0.0, 1.0
    if target.n_classes is None:
        shift, unit = target.values.mean(), target.values.std() or 1.0
        target = Target((target.values - shift) / unit, None)
    problem = _Problem(blocks, bases, folds, target, C)
    point = problem.at(np.zeros((len(problem.eigenvalues), target.width)))
    while problem.error(point) > tolerance:
        start, point = point, _descend(problem, point, tolerance)
        if point.loss >= start.loss * (1 - 1e-13):
            if problem.error(point) > max(tolerance, _STALLED_TOLERANCE):
                raise InputError(_NOT_CONVERGED)
            break
    weights = problem.lift(point.weights) * unit
    weights[-1] += shift
    return dict(zip(bases, np.hsplit(weights, len(bases)), strict=True))


@dataclass(frozen=True)
class _Point:
    """The objective at some weights. A fold has a row for each feature, then one for its bias."""

    weights: Array  # [rows, outputs]
    loss: float
    gradient: Array  # [rows, outputs]
    curvature: Array  # [folds, outputs]: the loss's second derivative, summed over the vectors


class _Problem:
    """The sum of all the folds' objectives."""

    def __init__(
        self, blocks: Blocks, bases: Mapping[int, Basis], folds: Array, target: Target, C: float
    ) -> None:
        self.blocks, self.folds, self.target, self.passes = blocks, folds, target, 0
        self.held_out, self.bases = np.array(list(bases)), list(bases.values())
        self.sizes = np.array([len(basis.eigenvalues) + 1 for basis in self.bases])
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.eigenvalues = np.concatenate([np.append(b.eigenvalues, b.n) for b in self.bases])
        n_vectors = np.repeat([basis.n for basis in self.bases], self.sizes)
        self.variances = (self.eigenvalues / n_vectors)[:, None]
        biases = self.starts + self.sizes - 1
        self.penalty = np.full((len(n_vectors), 1), 1 / C)
        # A bias has no penalty, and that of a class that is absent from a fold has no optimum.
        self.least_curvature = self.penalty.copy()
        self.penalty[biases], self.least_curvature[biases] = 0, min(1 / C, 1)

    def lift(self, weights: Array) -> Array:
        """Weights on the features, as weights [width + 1, folds × outputs] on the vectors."""
        return np.hstack(list(map(Basis.lift, self.bases, np.split(weights, self.starts[1:]))))

    def _lower(self, gradient: Array) -> Array:
        """The chain rule through `lift`."""
        rows = []
        for basis, own in zip(self.bases, np.hsplit(gradient, len(self.bases)), strict=True):
            rows += [basis.axes.T @ (own[:-1] - np.outer(basis.mean, own[-1])), own[-1]]
        return np.vstack(rows)

    def at(self, weights: Array) -> _Point:
        """One pass over the vectors."""
        self.passes += 1
        if self.passes > MOST_PASSES:
            raise InputError(_NOT_CONVERGED)
        lifted, shape = self.lift(weights), (len(self.bases), self.target.width)
        loss = float((self.penalty * weights**2).sum()) / 2
        gradient, curvature = np.zeros_like(lifted), np.zeros(shape)
        for span, x in self.blocks():
            logits = np.ascontiguousarray((x @ lifted[:-1] + lifted[-1]).T).reshape(*shape, -1)
            losses, errors = _loss(logits, self.target.values[span], self.target.n_classes)
            training = self.folds[span] != self.held_out[:, None]
            errors *= training[:, None]
            loss += losses[training].sum()
            gradient[:-1] += (errors.reshape(-1, len(span)) @ x).T
            gradient[-1] += errors.sum(2).ravel()
            if self.target.n_classes is None:
                curvature += training.sum(1, keepdims=True)
            else:  # p(1 - p), since an error is p or p - 1
                curvature += np.abs(errors).sum(2) - np.einsum("fon,fon->fo", errors, errors)
        if not np.isfinite(loss):
            raise InputError("the probe's loss is not finite. Check its vectors, and its C.")
        return _Point(weights, loss, self._lower(gradient) + self.penalty * weights, curvature)

    def hessian(self, curvature: Array) -> Array:
        """About the Hessian's diagonal [rows, outputs], if all vectors had the mean curvature."""
        by_row = np.repeat(curvature, self.sizes, axis=0)
        return np.asarray(by_row * self.variances + self.least_curvature)

    def error(self, point: _Point) -> float:
        """About how far a typical logit is from the optimum's, in the worst fold.

        A small gradient does not show that. When the classes are nearly separable, fewer vectors
        than features have any curvature, and some directions are held by the penalty alone.
        """

        def newton_step(curvature: Array) -> float:
            squares = (point.gradient / self.hessian(curvature)) ** 2 * self.variances
            return float(np.sqrt(np.add.reduceat(squares, self.starts).max()))

        worst_case = np.maximum(point.curvature - _MOST_CURVATURE * self.sizes[:, None], 0)
        return max(newton_step(point.curvature), newton_step(worst_case) / _WORST_CASE_SLACK)


def _descend(problem: _Problem, start: _Point, tolerance: float) -> _Point:
    """L-BFGS from `start`, until it has converged or the curvature that scales it is outdated."""
    hessian = problem.hessian(start.curvature)
    scale, best = hessian**-0.5, start

    def objective(flat: Array) -> tuple[float, Array]:
        nonlocal best
        move = _centred(flat.reshape(scale.shape) * scale)
        point = problem.at(start.weights + move) if flat.any() else start
        best = point if point.loss <= best.loss else best
        return point.loss, (_centred(point.gradient) * scale).ravel()

    def stop_early(intermediate_result: object) -> None:
        change = np.log(problem.hessian(best.curvature) / hessian)
        if problem.error(best) <= tolerance or np.abs(change).max() > np.log(_RESCALE):
            raise StopIteration

    limits = {"maxfun": MOST_PASSES, "maxiter": MOST_PASSES, "maxcor": 20, "gtol": 0, "ftol": 0}
    flat = np.zeros(scale.size)
    minimize(objective, flat, jac=True, method="L-BFGS-B", callback=stop_early, options=limits)
    return best


def _centred(weights: Array) -> Array:
    """Less their mean over several classes, which changes no probability and is 0 at the optimum.

    Only the penalty curves that direction, so a search that strayed into it would crawl back.
    """
    return weights if weights.shape[1] == 1 else weights - weights.mean(1, keepdims=True)


def _loss(logits: Array, y: Array, n_classes: int | None) -> tuple[Array, Array]:
    """For `logits` [folds, outputs, rows]: the losses [folds, rows], and their gradients."""
    if n_classes is None:
        return (logits[:, 0] - y) ** 2 / 2, logits - y
    if logits.shape[1] == 1:
        return np.logaddexp(0, logits[:, 0] * (1 - 2 * y)), expit(logits) - y
    logits = logits - logits.max(1, keepdims=True)
    odds, rows = np.exp(logits), np.arange(len(y))
    total = odds.sum(1)
    errors = odds / total[:, None]
    errors[:, y, rows] -= 1
    return np.log(total) - logits[:, y, rows], errors
