"""The attention probe with a maximum over windows, for a short signal in a long transcript.

Each token gets an attention logit and a value, both linear in its vector. A window's score is the
mean of its tokens' values, weighted by the softmax of their logits, and an item's score is that of
its best window (arXiv 2601.11516). An item that is shorter than a window is one window.

The fit is logistic regression on the items' scores, with an L2 penalty on the standardised weights.
A maximum sends its gradient to one window, which at first is a random one, so a fit that began with
it would learn noise by heart. This one begins with a soft maximum, which for small weights is the
mean, and hardens it in stages. It starts from zero and draws no random number.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from threading import Event
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.engine.parallel.devices import pick_device
from tailrace.engine.settings import Device
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.stats import Array
from tailrace.jobs.probe.lbfgs import Lbfgs, Point
from tailrace.jobs.probe.passes import (
    Blocks,
    ColumnStatistics,
    Passes,
    by_fold,
    column_statistics,
    training_mask,
)
from tailrace.jobs.probe.solver import NEGLIGIBLE, Target
from tailrace.kernels.precision import full_float32

WINDOW = 10  # tokens
_TEMPERATURES = (1.0, 0.2, 0.04)  # of the soft maximum in each stage, in logits
_ROUND, _MOST_ROUNDS = 5, 12  # passes between two looks at the loss, and looks in a stage
_LEAST_GAIN = 0.01  # a stage ends when a round lowers the training loss by less than this share
_LEAST_SHARE_OF_GAINS = 0.1  # and by less than this share of all that the stage has gained
# Times the values' penalty. Attention that is as free as they are picks out tokens of noise.
_ATTENTION_PENALTY = 30.0
_CURVATURE = 0.1  # about that of one item's loss


class WindowScores(NamedTuple):
    items: Array  # [spans]: the logit of each span that is there, in order
    # [rows]: the score of the window that ends at each token. Tokens before the end of an item's
    # first window have that window's, so an item's score is the highest of its tokens'.
    windows: Array
    weights: Array  # [rows]: each token's attention within its item's best window, or else 0


def window_scores(outputs: Array, span: Array, window: int = WINDOW) -> WindowScores:
    """Score items from each token's attention logit and value, `outputs` [rows, 2].

    `span` [rows] names each token's item. An item's tokens are together, and in order.
    """
    layout = _Layout.of(torch.from_numpy(np.array(span)), window)
    logits, values = torch.from_numpy(np.array(outputs, np.float64)).T
    totals, means = _slide(logits, values, layout.position, window)
    row = torch.arange(len(span), device="cpu")
    windows = means[row + (layout.first_end - layout.position).clamp(min=0)]
    items = layout.reduce(windows, "max")
    ends = torch.where(layout.whole & (means == items[layout.item]), row, len(span) - 1)
    end = layout.reduce(ends.double(), "min").long()[layout.item]
    weights = torch.where((row <= end) & (row > end - window), (logits - totals[end]).exp(), 0)
    return WindowScores(items.numpy(), windows.numpy(), weights.numpy())


@full_float32()
@torch.inference_mode(False)
@torch.no_grad()
def fit_attention(
    blocks: Blocks,
    target: Target,
    folds: Array,
    held_out: Sequence[int],
    *,
    window: int = WINDOW,
    C: float = 1.0,
    device: Device | None = None,
    stop: Event | None = None,
) -> dict[int, Array]:
    """For each fold in `held_out`, weights [width + 1, 2] fitted on the other folds' spans.

    `blocks` holds whole spans' tokens, in order. The weights give a token's attention logit and its
    value, with the biases in the last row. The folds share each pass over the vectors.
    """
    if target.n_classes != 2:
        raise InputError("the attention probe tells two classes apart. Use --method logistic.")
    passes = Passes(blocks, pick_device(device), stop)
    training = training_mask(folds, held_out, passes.device)
    columns = column_statistics(passes, training)
    signs = torch.from_numpy(2.0 * target.values - 1).to(passes.device)
    layouts = [_Layout.of(block.span, window) for block in passes]
    objective = _Objective(passes, layouts, columns, training, signs, window, C)
    weights = columns.mean.new_zeros(len(held_out), 2, columns.mean.shape[1] + 1)
    for temperature in _TEMPERATURES:
        weights = _descend(Lbfgs(partial(objective.at, temperature), weights), objective.stiffness)
    return by_fold(columns.lift(weights), held_out)


def _descend(search: Lbfgs, stiffness: Tensor) -> Tensor:
    """Search until each fold's training loss has levelled off, and return the weights."""
    first = search.point.loss
    moving = torch.ones_like(first, dtype=torch.bool)
    for _ in range(_MOST_ROUNDS):
        before = search.point.loss
        for _ in range(_ROUND):
            search.step(lambda gradient: gradient / stiffness, moving)
        loss = search.point.loss
        # On long transcripts the loss at first hardly moves, though each round gains more.
        least = torch.minimum(_LEAST_GAIN * loss, _LEAST_SHARE_OF_GAINS * (first - loss))
        moving = moving & (before - loss > least)
        if not moving.any():
            break
    return search.point.weights


class _Layout(NamedTuple):
    """Where the items lie among a block's rows."""

    spans: Tensor  # [items]
    lengths: Tensor  # [items]
    item: Tensor  # [rows], from 0
    position: Tensor  # [rows], within the item
    first_end: Tensor  # [rows]: the position at which the item's first window ends

    @classmethod
    def of(cls, span: Tensor, window: int) -> "_Layout":
        spans, item, lengths = span.unique_consecutive(return_inverse=True, return_counts=True)
        position = torch.arange(len(span), device=span.device) - (lengths.cumsum(0) - lengths)[item]
        return cls(spans, lengths, item, position, lengths.clamp(max=window)[item] - 1)

    @property
    def whole(self) -> Tensor:
        """Whether a window ends at each row."""
        return self.position >= self.first_end

    def reduce(self, values: Tensor, how: str) -> Tensor:
        """From [rows, ...] to [items, ...]. A scatter's sums would vary between runs on a GPU."""
        return torch.segment_reduce(values, how, lengths=self.lengths, unsafe=True)


def _slide(logits: Tensor, values: Tensor, position: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """The log-sum-exp and the weighted mean of up to `window` tokens that end at each row.

    Differences of running sums would lose every later window to one large logit. So windows are
    joined in pairs instead, which takes about log2(window) steps and subtracts no sum.
    """

    def join(near: tuple[Tensor, Tensor], far: tuple[Tensor, Tensor], lag: int) -> Any:
        (near_total, near_mean), (far_total, far_mean) = near, far
        far_total = far_total.roll(lag, 0).masked_fill(position < lag, -torch.inf)
        mean = near_mean.lerp(far_mean.roll(lag, 0), (far_total - near_total).sigmoid())
        return torch.logaddexp(near_total, far_total), mean

    token = joined = logits, values
    length = 1
    for bit in f"{window:b}"[1:]:
        joined, length = join(joined, joined, length), 2 * length
        if bit == "1":
            joined, length = join(token, joined, 1), length + 1
    return joined


@dataclass(frozen=True)
class _Objective:
    passes: Passes
    layouts: list[_Layout]
    columns: ColumnStatistics
    training: Tensor  # [folds, spans]
    signs: Tensor  # [spans]: 1 for the positive class, and −1 for the other
    window: int
    C: float

    @cached_property
    def penalty(self) -> Tensor:
        """Of each weight [2, width + 1]. A bias has none."""
        penalty = self.columns.mean.new_full((2, self.columns.mean.shape[1]), 1 / self.C)
        penalty[0] *= _ATTENTION_PENALTY
        return F.pad(penalty, (0, 1))

    @property
    def stiffness(self) -> Tensor:
        """A guess at the Hessian's diagonal, [folds, 2, width + 1]."""
        return self.penalty + _CURVATURE * self.training.sum(1)[:, None, None]

    def at(self, temperature: float, weights: Tensor) -> Point:
        """One pass over the vectors, at standardised `weights` [folds, 2, width + 1]."""
        lifted = self.columns.lift(weights).flatten(0, 1)
        gradient, loss = torch.zeros_like(lifted), weights.new_zeros(len(weights))
        for block, layout in zip(self.passes, self.layouts, strict=True):
            outputs = block.times(lifted[:, :-1].to(block.x.dtype)) + lifted[:, -1:]
            outputs = outputs.float().view(len(weights), 2, -1).permute(1, 2, 0).contiguous()
            losses, slopes = self._losses(outputs, layout, temperature)
            slopes = F.hardshrink(slopes, NEGLIGIBLE).permute(2, 0, 1).flatten(0, 1)
            gradient[:, :-1] += block.mix(slopes.to(block.x.dtype))
            gradient[:, -1] += slopes.sum(1, dtype=torch.float64)
            loss += losses
        penalised = self.penalty * weights
        gradient = self.columns.lower(gradient.view_as(weights)) + penalised
        loss += (penalised * weights).sum((1, 2)) / 2
        return Point(weights, loss, gradient, extra=loss.new_empty(len(loss), 0))

    def _losses(
        self, outputs: Tensor, layout: _Layout, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """For a block's `outputs` [2, rows, folds]: the losses [folds], and their gradient."""
        with torch.enable_grad():
            logits, values = outputs.requires_grad_()
            _, means = _slide(logits, values, layout.position[:, None], self.window)
        windows = means.masked_fill(~layout.whole[:, None], -torch.inf)
        best = layout.reduce(windows, "max")
        odds = ((windows - best[layout.item]) / temperature).exp()
        total = layout.reduce(odds, "sum")
        # The mean of the odds, so that an item's length alone does not raise its score.
        n_windows = (layout.lengths - self.window + 1).clamp(min=1)[:, None]
        scores = best.double() + temperature * (total.double() / n_windows).log()
        signs, training = self.signs[layout.spans, None], self.training.T[layout.spans]
        losses = F.softplus(-signs * scores) * training
        errors = -signs * (-signs * scores).sigmoid() * training
        (slopes,) = torch.autograd.grad(
            means, outputs, odds * (errors / total).float()[layout.item]
        )
        return losses.sum(0), slopes
