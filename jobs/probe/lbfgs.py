"""L-BFGS for several independent problems at once, such as a probe's folds.

`torch.optim.LBFGS` takes one problem, and reads a number back from the device many times in a step.
Here each step is one evaluation of every problem, and each decision is a mask, so the host never
waits. A step that is refused still teaches the search its curvature, and the next is shorter.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_HISTORY = 20  # steps that are remembered
_SUFFICIENT_DECREASE = 1e-4  # as a share of what the slope promises
_STEP_FACTOR = 3
_LOSS_ROUNDING = 1e-5  # of float32. Within this share, a step is judged by the slopes at its ends


class Point(NamedTuple):
    """The objectives at some weights."""

    weights: Tensor  # [problems, outputs, features]
    loss: Tensor  # [problems]
    gradient: Tensor  # as the weights
    extra: Tensor  # [problems, ...]: anything else that the objective found there


class Lbfgs:
    """A search that begins at `start`. `point` is the best that each problem has reached."""

    def __init__(self, objective: Callable[[Tensor], Point], start: Tensor) -> None:
        self.objective, self.point = objective, objective(start)
        n_problems, size = len(start), start[0].numel()
        self.step_size = start.new_ones(n_problems)
        self._steps = 0
        self._scale = start.new_ones(n_problems)
        # Rings of the last moves and of the gradient's changes, scaled so that each pair's product
        # is 1. An empty place holds zeros.
        self._moves = start.new_zeros(n_problems, _HISTORY, size)
        self._changes = torch.zeros_like(self._moves)
        # The inverse of the matrix of each move times each change that is no older than it.
        self._inverse = start.new_zeros(n_problems, _HISTORY, _HISTORY)

    def step(self, precondition: Callable[[Tensor], Tensor], moving: Tensor) -> None:
        """Try one move in each problem that is `moving`, a mask [problems].

        `precondition` multiplies by a guess at the inverse Hessian, which may differ at each step.
        """
        old = self.point
        move = self._direction(precondition) * (self.step_size * moving)[:, None, None]
        new = self.objective(old.weights + move)
        slope, end_slope = _dot(old.gradient, move), _dot(new.gradient, move)
        fell = new.loss <= old.loss + _SUFFICIENT_DECREASE * slope
        level = (new.loss <= old.loss * (1 + _LOSS_ROUNDING)) & (end_slope <= -0.9 * slope)
        taken = fell | level
        self.point = Point(
            *(
                torch.where(taken.view(-1, *[1] * (after.ndim - 1)), after, before)
                for after, before in zip(new, old, strict=True)
            )
        )
        # Where the slope steepens, no curvature says how far to go.
        longer = torch.where(end_slope < slope, self.step_size * _STEP_FACTOR, 1)
        self.step_size = torch.where(taken, longer, self.step_size / _STEP_FACTOR)
        self._remember(move, new.gradient - old.gradient, end_slope - slope, precondition)

    def forget(self) -> None:
        """Start afresh from the same point, as suits a new preconditioner."""
        self._moves.zero_()
        self._changes.zero_()
        self._scale.fill_(1)

    def _direction(self, precondition: Callable[[Tensor], Tensor]) -> Tensor:
        """The two-loop recursion, with each loop as one product by `_inverse`."""
        shape, gradient = self.point.gradient.shape, self.point.gradient.flatten(1)[:, None]
        alpha = gradient.bmm(self._moves.mT).bmm(self._inverse.mT)
        rest = torch.baddbmm(gradient, alpha, self._changes, alpha=-1)
        guess = precondition(rest.view(shape)).reshape(rest.shape) * self._scale[:, None, None]
        beta = torch.baddbmm(alpha, guess, self._changes.mT, alpha=-1).bmm(self._inverse)
        return torch.baddbmm(guess, beta, self._moves, beta=-1, alpha=-1).view(shape)

    def _remember(
        self, move: Tensor, change: Tensor, bend: Tensor, precondition: Callable[[Tensor], Tensor]
    ) -> None:
        """`bend` is the move times the change. Only one that is positive tells of a minimum."""
        convex, place = bend > 0, self._steps % _HISTORY
        self._steps += 1
        self._scale = torch.where(convex, bend / _dot(change, precondition(change)), self._scale)
        unit = torch.where(convex, bend.rsqrt(), 0)[:, None]
        # A move may have led where the objective is not finite.
        change = change.flatten(1).mul_(unit).nan_to_num_(0, 0, 0)
        self._moves[:, place], self._changes[:, place] = move.flatten(1) * unit, change
        row, column = self._inverse[:, place], self._inverse[:, :, place]
        row.zero_()
        column.zero_()
        column.sub_(change[:, None].bmm(self._moves.mT).bmm(self._inverse.mT)[:, 0])
        row[:, place] = 1


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2))
