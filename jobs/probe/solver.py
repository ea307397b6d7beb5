"""L2-penalised logistic and ridge regression on a device, for several folds at once.

The objectives are those of scikit-learn's LogisticRegression and Ridge. Those cannot use what PCA
has found: its components are uncorrelated, so scaling each by its variance makes the problem nearly
round, and L-BFGS ends in tens of passes instead of hundreds. When the classes are nearly separable,
few vectors still bend the loss and that scaling fails, so the Hessian itself takes its place.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Event
from typing import NamedTuple, Self, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.stats import Array
from tailrace.jobs.probe.lbfgs import Lbfgs, Point
from tailrace.jobs.probe.passes import ColumnStatistics, Passes, check_stop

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


class RowLabels(NamedTuple):
    """Some vectors' labels, in the form that the loss needs, and with zeros where not training."""

    training: Tensor  # [folds, 1, rows]
    # [folds, outputs, rows]: the number; of two classes, -1 for the positive one and 1 for the
    # other; of more, 1 at the vector's own class.
    truth: Tensor
    others: Tensor  # `training` less `truth`, which of several classes marks the wrong ones


# From logits [folds, outputs, rows] and their labels, to the loss's gradient in those logits.
Errors: TypeAlias = Callable[[Tensor, RowLabels], Tensor]
# From spans [folds or 1, rows] and whether each trains a fold [folds, rows], to their labels.
Labeller: TypeAlias = Callable[[Tensor, Tensor], RowLabels]
Gradient: TypeAlias = Callable[[Tensor, Errors], Tensor]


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

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    @cached_property
    def variances(self) -> Tensor:
        return self.x.square().sum(1) / self.x[..., -1:].sum(1)

    def widened(self) -> Self:
        return replace(self, x=self.x.double())

    def gradient(self, labeller: Labeller) -> Gradient:
        rows, transposed = labeller(self.span, self.x[..., -1]), self.x.mT
        return lambda weights, errors: errors(weights.bmm(transposed), rows).bmm(self.x)


@dataclass(frozen=True)
class StreamedFeatures:
    """Features that are never formed: the weights are carried to the vectors, and back."""

    passes: Passes
    training: Tensor  # [folds, spans]
    columns: ColumnStatistics
    variances: Tensor  # [folds, features], the bias's 1 last
    axes: Tensor  # of the standardised columns: mixes [folds, k, width], or a choice of them [k]
    dtype: torch.dtype = torch.float64  # of a pass

    def widened(self) -> Self:
        return replace(self, dtype=torch.float64)

    def lift(self, weights: Tensor) -> Tensor:
        """Weights [folds, outputs, features] as [folds, outputs, width + 1] on the vectors."""
        return self.columns.lift(self._on_columns(weights))

    def gradient(self, labeller: Labeller) -> Gradient:
        # Float32 needs the vectors near zero, since a mean can dwarf its spread.
        origin = self.columns.mean[0].float() if self.dtype == torch.float32 else None
        columns = self.columns
        if origin is not None:
            columns = columns._replace(mean=columns.mean - origin)

        def one_pass(weights: Tensor, errors: Errors) -> Tensor:
            by_fold = weights.shape[:2]
            lifted = columns.lift(self._on_columns(weights.double())).flatten(0, 1)
            weight, bias = (part.to(self.dtype) for part in lifted.tensor_split([-1], dim=1))
            weight, total = weight.contiguous(), torch.zeros_like(lifted)
            for piece in (piece for block in self.passes for piece in block.pieces(origin)):
                logits = piece.times(weight).add_(bias).unflatten(0, by_fold)
                rows = labeller(piece.span[None], self.training[:, piece.span])
                slopes = errors(logits, rows).flatten(0, 1)
                total[:, :-1] += piece.mix(slopes)
                total[:, -1] += slopes.sum(1)
            return self._on_features(columns.lower(total.unflatten(0, by_fold))).to(weights.dtype)

        return one_pass

    def _on_columns(self, weights: Tensor) -> Tensor:
        """Weights on the features, as those on the standardised columns."""
        if self.axes.ndim == 1:
            weight = weights.new_zeros(*weights.shape[:2], self.columns.mean.shape[1])
            weight[..., self.axes] = weights[..., :-1]
        else:
            weight = weights[..., :-1] @ self.axes
        return torch.cat([weight, weights[..., -1:]], -1)

    def _on_features(self, gradient: Tensor) -> Tensor:
        """The chain rule through `_on_columns`."""
        weight = gradient[..., :-1]
        weight = weight[..., self.axes] if self.axes.ndim == 1 else weight @ self.axes.mT
        return torch.cat([weight, gradient[..., -1:]], -1)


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
    n_folds, n_features = features.variances.shape
    weights, error = features.variances.new_zeros(n_folds, target.width, n_features), math.inf
    if features.dtype == torch.float32:
        problem = _Problem(features, target, C)
        weights, error = _descend(problem, weights.float(), tolerance, _FLOAT32_PATIENCE, stop)
    if not error <= tolerance:
        problem = _Problem(features.widened(), target, C)
        weights, error = _descend(problem, weights.double(), tolerance, _PATIENCE, stop)
    if not error <= max(tolerance, _STALLED_TOLERANCE):
        raise InputError(_NOT_CONVERGED)
    weights = weights.double() * unit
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
        error, loss = torch.stack([errors.max().double(), search.point.loss.sum()]).tolist()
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
        self.variances = features.variances[:, None].to(features.dtype)
        self.values = self.variances.new_tensor(target.values)
        self.classes = torch.arange(target.width, device=self.values.device)[:, None]
        self.gradient = features.gradient(self._rows)
        self.penalty = torch.ones_like(self.variances[0, 0]) / C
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
        loss = (penalised * weights).sum((1, 2), dtype=torch.float64).mul_(0.5)
        curvature = weights.new_zeros(weights.shape[:2])

        def errors(logits: Tensor, rows: RowLabels) -> Tensor:
            losses, slopes, bends = self._losses(logits, rows)
            loss.add_(losses.sum((1, 2)))
            curvature.add_(bends.sum(2))
            return F.hardshrink(slopes, NEGLIGIBLE)

        return Point(weights, loss, self.gradient(weights, errors).add_(penalised), curvature)

    def _rows(self, span: Tensor, training: Tensor) -> RowLabels:
        y, training = self.values[span][:, None], training[:, None].to(self.values.dtype)
        if self.n_classes is not None:
            y = 1 - 2 * y if self.n_classes == 2 else y == self.classes
        truth = training * y
        return RowLabels(training.contiguous(), truth, training - truth)

    def _losses(self, logits: Tensor, rows: RowLabels) -> tuple[Tensor, Tensor, Tensor]:
        """Each vector's loss, and its first and second derivatives in `logits`."""
        training, truth, others = rows
        if self.n_classes is None:
            misses = logits * training - truth
            return misses.square() / 2, misses, training
        if self.n_classes == 2:
            against = logits * truth
            losses, slopes = F.softplus(against, threshold=40) * training, against.sigmoid() * truth
        else:
            log_p = logits.log_softmax(1)
            # The right class's slope is summed from the others', since p - 1 would round it away.
            wrong = log_p.exp().mul_(others)
            losses = log_p.mul_(truth).neg_()
            slopes = wrong.addcmul_(truth, wrong.sum(1, keepdim=True), value=-1)
        # A slope is p or p - 1, so either way this is p(1 - p).
        return losses, slopes, slopes.abs().addcmul_(slopes, slopes, value=-1)

    def diagonal(self, curvature: Tensor) -> Tensor:
        """About the Hessian's diagonal, if all vectors had the mean curvature."""
        return torch.addcmul(self.least_curvature, curvature[..., None], self.variances)

    def find_hessian(self, point: Point) -> None:
        """From now on, precondition by the Hessian at `point`.

        With more classes than two it would cost more passes than it saves.
        """
        assert isinstance(self.features, HeldFeatures)
        x, span = self.features.x, self.features.span
        _, _, bends = self._losses(point.weights @ x.mT, self._rows(span, x[..., -1]))
        bent = x * bends.mT.sqrt().clamp(min=NEGLIGIBLE**0.5)
        hessian = bent.mT @ bent
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        # The first term outweighs the rounding, which could leave the matrix without a factor.
        diagonal.mul_(1 + 100 * torch.finfo(x.dtype).eps).add_(self.least_curvature)
        self.factor = torch.linalg.cholesky_ex(hessian).L

    def preconditioner(self, point: Point) -> Callable[[Tensor], Tensor]:
        if (factor := self.factor) is None:
            diagonal = self.diagonal(point.extra)
            return lambda gradient: _centred(gradient / diagonal)

        def precondition(gradient: Tensor) -> Tensor:
            half = torch.linalg.solve_triangular(factor, gradient.mT, upper=False)
            whole: Tensor = torch.linalg.solve_triangular(factor.mT, half, upper=True)
            return whole.mT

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
