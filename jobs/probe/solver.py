"""L2-penalised logistic and ridge regression on a device, for several folds at once.

The objectives are those of scikit-learn's LogisticRegression and Ridge. Those cannot use what PCA
has found: its components are uncorrelated, so scaling each by its variance makes the problem nearly
round, and L-BFGS ends in tens of passes instead of hundreds. When the classes are nearly separable,
few vectors still bend the loss and that scaling fails, so the Hessian itself takes its place.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from threading import Event
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.stats import Array
from tailrace.jobs.probe.lbfgs import Lbfgs, Point
from tailrace.jobs.probe.passes import Columns, Passes, check_stop

TOLERANCE = 2e-5  # on the estimated error of a typical logit
MOST_PASSES = 10_000
_STALLED_TOLERANCE = 1e-3  # the same, where float64 can tell no better weights apart
_ROUND = 4  # passes between two looks at the error, for each of which a GPU is waited for
# A search has stalled after this many rounds that lower neither the loss nor the error. One in
# float32 then goes on in float64.
_FLOAT32_PATIENCE, _PATIENCE = 5, 50
_HESSIAN_ROUNDS = 2  # at least this many go between two Hessians
_SLOW = 0.1  # a round that leaves more of the error than this calls for a new Hessian
NEGLIGIBLE = 1e-20  # of a gradient. Denormal numbers make a processor's products crawl
_MOST_CURVATURE = 0.25  # of one vector's logistic loss
_WORST_CASE_SLACK = 100  # the worst case overstates the error by more than this
_NOT_CONVERGED = "the probe did not converge. Use a smaller C, or fewer components (--pca)."

# From logits [folds, outputs, rows], the rows' spans and their training mask [folds, rows], to the
# loss's gradient in those logits.
Errors: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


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
class HeldFeatures:
    """Each fold's features of its own training vectors, with zeros where a fold has fewer."""

    x: Tensor  # [folds, rows, features], whose last feature is the bias's 1
    span: Tensor  # [folds, rows]

    @cached_property
    def training(self) -> Tensor:
        return self.x[..., -1].clone()

    @cached_property
    def variances(self) -> Tensor:
        return (self.x.square().sum(1) / self.training.sum(1, keepdim=True)).double()

    def logits(self, weights: Tensor) -> Tensor:
        return weights.to(self.x.dtype) @ self.x.mT

    def gradient(self, weights: Tensor, errors: Errors) -> Tensor:
        return (errors(self.logits(weights), self.span, self.training) @ self.x).double()


@dataclass(frozen=True)
class StreamedFeatures:
    """Features that are never formed: the weights are carried to the vectors, and back."""

    passes: Passes
    training: Tensor  # [folds, spans]
    columns: Columns
    variances: Tensor  # [folds, features], the bias's 1 last
    axes: Tensor  # of the standardised columns: mixes [folds, k, width], or a choice of them [k]

    def lift(self, weights: Tensor) -> Tensor:
        """Weights [folds, outputs, features] as [folds, outputs, width + 1] on the vectors."""
        if self.axes.ndim == 1:
            weight = weights.new_zeros(*weights.shape[:2], self.columns.mean.shape[1])
            weight[..., self.axes] = weights[..., :-1]
        else:
            weight = weights[..., :-1] @ self.axes
        return self.columns.lift(torch.cat([weight, weights[..., -1:]], -1))

    def gradient(self, weights: Tensor, errors: Errors) -> Tensor:
        lifted = self.lift(weights).flatten(0, 1)
        weight, bias = lifted[:, :-1].contiguous(), lifted[:, -1:]
        total, total_bias = torch.zeros_like(weight), torch.zeros_like(bias)
        for block in self.passes:
            for piece in block.wide_pieces():
                logits = (piece.times(weight) + bias).unflatten(0, weights.shape[:2])
                slopes = errors(logits, piece.span[None], self.training[:, piece.span])
                total += piece.mix(slopes.flatten(0, 1))
                total_bias += slopes.flatten(0, 1).sum(1, keepdim=True)
        lowered = self.columns.lower(
            torch.cat([total, total_bias], 1).unflatten(0, weights.shape[:2])
        )
        weight = lowered[..., :-1]
        weight = weight[..., self.axes] if self.axes.ndim == 1 else weight @ self.axes.mT
        return torch.cat([weight, lowered[..., -1:]], -1)


def solve(
    features: HeldFeatures | StreamedFeatures,
    target: Target,
    C: float,
    tolerance: float = TOLERANCE,
    stop: Event | None = None,
) -> Tensor:
    """Each fold's weights on the features, [folds, outputs, features], the bias last."""
    shift, unit = 0.0, 1.0
    if target.n_classes is None:
        shift, unit = target.values.mean(), target.values.std() or 1.0
        target = Target((target.values - shift) / unit, None)
    problem = _Problem(features, target, C)
    weights, error = problem.variances.new_zeros(problem.shape), math.inf
    if isinstance(features, HeldFeatures):
        weights, error = _descend(problem, weights, tolerance, _FLOAT32_PATIENCE, stop)
        if not error <= tolerance:
            problem = _Problem(HeldFeatures(features.x.double(), features.span), target, C)
    if not error <= tolerance:
        weights, error = _descend(problem, weights, tolerance, _PATIENCE, stop)
    if not error <= max(tolerance, _STALLED_TOLERANCE):
        raise InputError(_NOT_CONVERGED)
    weights = weights * unit
    weights[..., -1] += shift
    return weights


def _descend(
    problem: "_Problem", start: Tensor, tolerance: float, patience: int, stop: Event | None
) -> tuple[Tensor, float]:
    """Search until every fold has converged, or has stalled. Return the weights and their error."""
    search = Lbfgs(problem.at, start)
    least_error = least_loss = last_error = math.inf
    idle = since_hessian = 0
    for _ in range(MOST_PASSES // _ROUND):
        check_stop(stop)
        errors = problem.error(search.point)
        error, loss = torch.stack([errors.max(), search.point.loss.sum()]).tolist()
        if not math.isfinite(loss):
            raise InputError("the probe's loss is not finite. Check its vectors, and its C.")
        idle = 0 if error < 0.9 * least_error or loss < least_loss * (1 - 1e-6) else idle + 1
        if error <= tolerance or idle >= patience:
            return search.point.weights, error
        if problem.has_hessian and since_hessian >= _HESSIAN_ROUNDS and error > _SLOW * last_error:
            problem.find_hessian(search.point)
            search.forget()
            since_hessian = 0
        if not idle:
            least_error, least_loss = min(error, least_error), min(loss, least_loss)
        last_error, since_hessian = error, since_hessian + 1
        for _ in range(_ROUND):
            search.step(problem.preconditioner(search.point), moving=errors > tolerance)
    raise InputError(_NOT_CONVERGED)


class _Problem:
    """The folds' objectives."""

    def __init__(self, features: HeldFeatures | StreamedFeatures, target: Target, C: float) -> None:
        self.features, self.n_classes = features, target.n_classes
        self.variances = features.variances[:, None]
        self.shape = len(self.variances), target.width, self.variances.shape[2]
        self.values = self.variances.new_tensor(target.values)
        self.classes = torch.arange(target.width, device=self.values.device)[:, None]
        self.penalty = self.variances.new_full(self.shape[2:], 1 / C)
        # A bias has no penalty, and that of a class that is absent from a fold has no optimum.
        self.least_curvature = self.penalty.clone()
        self.penalty[-1], self.least_curvature[-1] = 0, min(1 / C, 1)
        self.n_features = (self.variances > 0).sum(2)
        is_held = isinstance(features, HeldFeatures)
        self.has_hessian = is_held and target.n_classes == 2
        self.factor: Tensor | None = None

    def at(self, weights: Tensor) -> Point:
        """One pass. The point's `extra` is the curvature [folds, outputs], summed over vectors."""
        penalised = self.penalty * weights
        loss, curvature = (penalised * weights).sum((1, 2)) / 2, weights.new_zeros(self.shape[:2])

        def errors(logits: Tensor, span: Tensor, training: Tensor) -> Tensor:
            losses, slopes, bends = self._losses(logits, span)
            training = training[:, None]
            loss.add_((losses * training).sum((1, 2), dtype=torch.float64))
            curvature.add_((bends * training).sum(2))
            return F.hardshrink(slopes * training, NEGLIGIBLE)

        gradient = self.features.gradient(weights, errors)
        return Point(weights, loss, gradient + penalised, curvature)

    def _losses(self, logits: Tensor, span: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each vector's loss, and its first and second derivatives in `logits`."""
        y = self.values[span][:, None].to(logits.dtype)
        if self.n_classes is None:
            return (logits - y) ** 2 / 2, logits - y, torch.ones_like(logits)
        if self.n_classes == 2:
            sign = 1 - 2 * y
            wrong = (logits * sign).sigmoid()
            return F.softplus(logits * sign, threshold=40), wrong * sign, wrong * (1 - wrong)
        log_p, right = logits.log_softmax(1), (y == self.classes).to(logits.dtype)
        p = log_p.exp()
        # The right class's slope is summed from the others', since p - 1 would round it away.
        wrong = p * (1 - right)
        return -log_p * right, wrong - right * wrong.sum(1, keepdim=True), p * (1 - p)

    def diagonal(self, curvature: Tensor) -> Tensor:
        """About the Hessian's diagonal, if all vectors had the mean curvature."""
        return torch.addcmul(self.least_curvature, curvature[..., None], self.variances)

    def find_hessian(self, point: Point) -> None:
        """From now on, precondition by the Hessian at `point`.

        With more classes than two it would cost more passes than it saves.
        """
        assert isinstance(self.features, HeldFeatures)
        x, span = self.features.x, self.features.span
        _, _, bends = self._losses(self.features.logits(point.weights), span)
        bent = x * bends.mT.sqrt().clamp(min=NEGLIGIBLE**0.5)
        hessian = bent.mT @ bent
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        # The first term outweighs the rounding, which could leave the matrix without a factor.
        diagonal.mul_(1 + 100 * torch.finfo(x.dtype).eps).add_(self.least_curvature)
        self.factor = torch.linalg.cholesky_ex(hessian).L

    def preconditioner(self, point: Point) -> Callable[[Tensor], Tensor]:
        if (factor := self.factor) is None:
            diagonal = self.diagonal(point.extra)
            return lambda gradient: _centred(_centred(gradient) / diagonal)

        def precondition(gradient: Tensor) -> Tensor:
            half = torch.linalg.solve_triangular(factor, gradient.mT.to(factor.dtype), upper=False)
            return torch.linalg.solve_triangular(factor.mT, half, upper=True).mT.double()

        return precondition

    def error(self, point: Point) -> Tensor:
        """About how far a typical logit is from the optimum's, in each fold.

        A small gradient does not show that. When the classes are nearly separable, fewer vectors
        than features have any curvature, and some directions are held by the penalty alone.
        """

        def newton_step(curvature: Tensor) -> Tensor:
            squares = (point.gradient / self.diagonal(curvature)) ** 2 * self.variances
            return squares.sum(2).amax(1).sqrt()

        curvature = point.extra
        worst_case = (curvature - _MOST_CURVATURE * self.n_features).clamp(min=0)
        return newton_step(curvature).maximum(newton_step(worst_case) / _WORST_CASE_SLACK)


def _centred(weights: Tensor) -> Tensor:
    """Less their mean over several classes, which changes no probability and is 0 at the optimum.

    Only the penalty curves that direction, so a search that strayed into it would crawl back.
    """
    return weights if weights.shape[1] == 1 else weights - weights.mean(1, keepdim=True)
