"""L2-penalised logistic and ridge regression on a device, for several folds at once.

The objectives are those of scikit-learn's LogisticRegression and Ridge. Those cannot use what PCA
has found: its components are uncorrelated, so scaling each by its variance makes the problem nearly
round, and L-BFGS ends in tens of passes instead of hundreds. When the classes are nearly separable,
few vectors still bend the loss and that scaling fails, so the Hessian itself takes its place.
"""

from collections.abc import Callable
from dataclasses import dataclass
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
_STALLED_STEP = 1e-12
_ROUND = 4  # passes between two looks at the error, each of which a GPU must be waited for
_SLOW = 0.03  # a round that leaves more of the error than this calls for a new Hessian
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

    x: Tensor  # float64 [folds, rows, features], whose last feature is the bias's 1
    span: Tensor  # [folds, rows]

    @property
    def n(self) -> Tensor:
        return self.x[..., -1].sum(1)

    @property
    def variances(self) -> Tensor:
        return torch.linalg.vecdot(self.x, self.x, dim=1) / self.n[:, None]

    def gradient(self, weights: Tensor, errors: Errors) -> Tensor:
        return errors((self.x @ weights.mT).mT.contiguous(), self.span, self.x[..., -1]) @ self.x


@dataclass(frozen=True)
class StreamedFeatures:
    """Features that are never formed: the weights are carried to the vectors, and back."""

    passes: Passes
    training: Tensor  # [folds, spans]
    columns: Columns
    variances: Tensor  # [folds, features], the bias's 1 last
    axes: Tensor  # of the standardised columns: mixes [folds, k, width], or a choice of them [k]

    @property
    def n(self) -> Tensor:
        return self.columns.n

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
    search = Lbfgs(problem.at, problem.variances.new_zeros(problem.shape))
    if not search.point.loss.isfinite().all():
        raise InputError("the probe's loss is not finite. Check its vectors, and its C.")
    error = before = problem.error(search.point)
    for passes in range(MOST_PASSES):
        check_stop(stop)
        moving = (error > tolerance) & (search.step_size > _STALLED_STEP)
        looks = passes % _ROUND == 0
        if (looks or error.is_cpu) and not moving.any():
            break
        if looks and passes:
            if problem.has_hessian and (moving & (error > _SLOW * before)).any():
                problem.find_hessian(search.point)
                search.forget(False)
            before = error
        search.step(problem.preconditioner(search.point), moving)
        error = problem.error(search.point)
    if not (error <= max(tolerance, _STALLED_TOLERANCE)).all():
        raise InputError(_NOT_CONVERGED)
    weights = search.point.weights * unit
    weights[..., -1] += shift
    return weights


class _Problem:
    """The folds' objectives."""

    def __init__(self, features: HeldFeatures | StreamedFeatures, target: Target, C: float) -> None:
        self.features, self.n_classes = features, target.n_classes
        self.variances = features.variances[:, None]
        self.shape = len(self.variances), target.width, self.variances.shape[2]
        self.values = torch.tensor(target.values, dtype=torch.float64).to(self.variances.device)
        self.classes = torch.arange(target.width, device=self.values.device)[:, None]
        self.penalty = self.variances.new_full(self.shape[2:], 1 / C)
        # A bias has no penalty, and that of a class that is absent from a fold has no optimum.
        self.least_curvature = self.penalty.clone()
        self.penalty[-1], self.least_curvature[-1] = 0, min(1 / C, 1)
        self.n_features = (self.variances > 0).sum(2)
        self.has_hessian = isinstance(features, HeldFeatures) and target.n_classes is not None
        self.factor: Tensor | None = None

    def at(self, weights: Tensor) -> Point:
        """One pass over the vectors."""
        penalised = self.penalty * weights
        loss, curvature = (penalised * weights).sum((1, 2)) / 2, weights.new_zeros(self.shape[:2])

        def errors(logits: Tensor, span: Tensor, training: Tensor) -> Tensor:
            losses, slopes, bends = self._losses(logits, span)
            training = training[:, None]
            loss.add_((losses * training).sum((1, 2)))
            curvature.add_((bends * training).sum(2))
            return slopes * training

        gradient = self.features.gradient(weights, errors)
        return Point(weights, loss, gradient + penalised, curvature)

    def _losses(self, logits: Tensor, span: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each vector's loss, and its first and second derivatives in `logits`."""
        y = self.values[span][:, None]
        if self.n_classes is None:
            return (logits - y) ** 2 / 2, logits - y, torch.ones_like(logits)
        if self.n_classes == 2:
            sign = 1 - 2 * y
            wrong = (logits * sign).sigmoid()
            return F.softplus(logits * sign, threshold=40), wrong * sign, wrong * (1 - wrong)
        log_p, right = logits.log_softmax(1), (y == self.classes).double()
        p = log_p.exp()
        return -log_p * right, p - right, p * (1 - p)

    def diagonal(self, curvature: Tensor) -> Tensor:
        """About the Hessian's diagonal, if all vectors had the mean curvature."""
        return torch.addcmul(self.least_curvature, curvature[..., None], self.variances)

    def find_hessian(self, point: Point) -> None:
        assert isinstance(self.features, HeldFeatures)
        x, span = self.features.x, self.features.span
        _, _, bends = self._losses((x @ point.weights.mT).mT.contiguous(), span)
        bend = bends.sum(1) / max(self.shape[1] - 1, 1)
        bent = x.float() * bend.sqrt().clamp(min=1e-8).float()[..., None]
        hessian = (bent.mT @ bent).double()
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        diagonal.mul_(1 + 1e-5).add_(self.least_curvature)
        self.factor = torch.linalg.cholesky_ex(hessian).L

    def preconditioner(self, point: Point) -> Callable[[Tensor], Tensor]:
        if (factor := self.factor) is None:
            diagonal = self.diagonal(point.curvature)
            return lambda gradient: _centred(_centred(gradient) / diagonal)

        def precondition(gradient: Tensor) -> Tensor:
            half = torch.linalg.solve_triangular(factor, _centred(gradient).mT, upper=False)
            return torch.linalg.solve_triangular(factor.mT, half, upper=True).mT

        return precondition

    def error(self, point: Point) -> Tensor:
        """About how far a typical logit is from the optimum's, in each fold.

        A small gradient does not show that. When the classes are nearly separable, fewer vectors
        than features have any curvature, and some directions are held by the penalty alone.
        """

        def newton_step(curvature: Tensor) -> Tensor:
            squares = (point.gradient / self.diagonal(curvature)) ** 2 * self.variances
            return squares.sum(2).amax(1).sqrt()

        worst_case = (point.curvature - _MOST_CURVATURE * self.n_features).clamp(min=0)
        return newton_step(point.curvature).maximum(newton_step(worst_case) / _WORST_CASE_SLACK)


def _centred(weights: Tensor) -> Tensor:
    """Less their mean over several classes, which changes no probability and is 0 at the optimum.

    Only the penalty curves that direction, so a search that strayed into it would crawl back.
    """
    return weights if weights.shape[1] == 1 else weights - weights.mean(1, keepdim=True)
