"""The logistic probe's pipeline on arrays: standardise, PCA, regress, each fitted inside a fold.

With fewer vectors than dimensions, PCA comes from their inner products. With more it comes from
their covariance, which is summed block by block and serves every fold, so the vectors need not fit
in memory. An autoencoder's features get no PCA, so that they stay sparse and each keeps its weight.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.engine.parallel.devices import free_bytes, pick_device
from tailrace.engine.settings import Device
from tailrace.jobs.core.runner import fan_out
from tailrace.jobs.core.stats import Array
from tailrace.jobs.probe import pca
from tailrace.jobs.probe.passes import (
    Blocks,
    Columns,
    Passes,
    by_fold,
    check_stop,
    column_statistics,
    require_finite,
    training_mask,
)
from tailrace.jobs.probe.solver import TOLERANCE, HeldFeatures, StreamedFeatures, Target, solve
from tailrace.kernels.precision import full_float32

PROJECTED_CELLS = 1 << 22  # up to this, a fold's components are formed and held
_MOST_FOLDS = 5  # that are held and solved together
_SPARE_BYTES = 256 << 20  # for the blocks that are read, and all that is small

T = TypeVar("T")


@full_float32()
@torch.no_grad()
def fit_logistic(
    blocks: Blocks,
    targets: Sequence[Target],
    folds: Array,
    held_out: Sequence[int],
    *,
    components: int | None,
    C: float,
    tolerance: float = TOLERANCE,
    device: Device | None = None,
    threads: int = 1,
    stop: Event | None = None,
) -> list[dict[int, Array]]:
    """For each target and each fold held out, weights [width + 1, outputs], the bias last.

    Args:
        blocks: The vectors.
        targets: Classes to be told apart, or numbers, which are ridge-regressed.
        folds: Each span's fold.
        held_out: A probe is fitted without each of these folds.
        components: How many principal components to keep. None keeps all, which is no PCA.
        C: The inverse of the L2 penalty.
        tolerance: The error of a typical logit at which to stop.
        device: By default a GPU, if there is one.
        threads: How many folds' PCA may run side by side.
        stop: Ends the fit, with `CancelledError`, once it is set.
    """
    passes = Passes(blocks, pick_device(device), stop)
    fitted: list[dict[int, Array]] = [{} for _ in targets]
    pipeline = _Pipeline(passes, folds, list(held_out), components, threads)
    for group in pipeline.groups():
        for weights, target in zip(fitted, targets, strict=True):
            found = solve(group.features, target, C, tolerance, stop)
            weights |= by_fold(group.lift(found), group.held_out)
    return fitted


def is_wide(n: int, width: int, n_folds: int) -> bool:
    """Whether a fold of `n` vectors trains on fewer than their dimensions."""
    return (n - n // n_folds if n_folds > 1 else n) <= width


def at_once(n: int, width: int, n_folds: int, sparse: bool, device: Device | None) -> int:
    """How many fits, or folds of one, can run side by side in the memory that is free."""
    if sparse:
        cells = 60 * n_folds * width  # mostly the solver's history
    elif is_wide(n, width, n_folds):
        cells = (min(n_folds, _MOST_FOLDS) + 1) * n * width + 4 * n * n
    else:
        cells = (n_folds + 5) * width**2 + 2 * _MOST_FOLDS * PROJECTED_CELLS
    return max(1, free_bytes(pick_device(device)) // 2 // (8 * cells + _SPARE_BYTES))


class _Group(NamedTuple):
    """Folds that are solved together."""

    held_out: Sequence[int]
    features: HeldFeatures | StreamedFeatures
    lift: Callable[[Tensor], Tensor]  # from weights on the features to those on the vectors


class _Fold(NamedTuple):
    """One fold's training vectors."""

    span: Tensor
    columns: Columns
    components: pca.Components


class _Axes(NamedTuple):
    """One fold's standardising and principal axes."""

    columns: Columns
    eigenpairs: pca.Eigenpairs


@dataclass(frozen=True)
class _Pipeline:
    passes: Passes
    folds: Array
    held_out: list[int]
    components: int | None
    threads: int

    def groups(self) -> Iterator[_Group]:
        training = training_mask(self.folds, self.held_out, self.passes.device)
        few, n = [], 0
        for block in self.passes:  # as far as is needed to tell that there are many
            n, width = n + len(block.span), block.x.shape[1]
            if not block.dense:
                yield self._live_latents(training)
                return
            if not is_wide(n, width, len(self.held_out)):
                break
            few.append(block)
        else:
            span, x = torch.cat([b.span for b in few]), torch.cat([b.x for b in few])
            columns = column_statistics(few, training)
            del few, block
            yield from self._held(partial(self._wide_fold, span, x, training, columns))
            return
        del few
        moments = self._moments(width)
        if int(moments[:, -1, -1].sum()) * min(self.components or width, width) <= PROJECTED_CELLS:
            yield from self._held(partial(self._projected_fold, moments, training))
        else:
            yield self._streamed(moments, training)

    def _each(self, work: Callable[[int], T], places: range) -> list[T]:
        def checked(place: int) -> T:
            check_stop(self.passes.stop)
            return work(place)

        threads = self.threads if self.passes.device.type == "cpu" else 1
        return list(fan_out(checked, places, threads=threads))

    def _held(self, fold_at: Callable[[int], _Fold]) -> Iterator[_Group]:
        for first in range(0, len(self.held_out), _MOST_FOLDS):
            held_out = self.held_out[first : first + _MOST_FOLDS]
            yield _stacked(held_out, self._each(fold_at, range(first, first + len(held_out))))

    def _wide_fold(
        self, span: Tensor, x: Tensor, training: Tensor, columns: Columns, place: int
    ) -> _Fold:
        rows, own = training[place, span].nonzero()[:, 0], columns.of(place)
        found = None
        if self.components and pca.suits_lanczos(len(rows), self.components):
            quick = own.standardise(x.index_select(0, rows)).float()
            found = pca.quick_components(quick, self.components)
        if found is None:
            exact = own.standardise(x.index_select(0, rows).double())
            found = pca.exact_components(exact, self.components)
        return _Fold(span[rows], own, found)

    def _moments(self, width: int) -> Tensor:
        """For each fold's own vectors, with a 1 added to each, the sum of their outer products."""
        folds = torch.tensor(self.folds).to(self.passes.device)
        moments = folds.new_zeros(
            int(self.folds.max()) + 1, width + 1, width + 1, dtype=torch.float64
        )
        origin = next(iter(self.passes)).x[0].double()
        object.__setattr__(self, "origin", origin)
        for block in self.passes:
            of_row = folds[block.span]
            for fold in of_row.unique().tolist():
                x = F.pad(block.x[of_row == fold] - origin, (0, 1), value=1)
                pca.add_gram(moments[fold], x.T)
        require_finite(moments.diagonal(dim1=1, dim2=2))
        return moments

    def _axes(self, moments: Tensor, place: int) -> _Axes:
        first, *others = (m for fold, m in enumerate(moments) if fold != self.held_out[place])
        total = first.clone()
        for other in others:
            total += other
        pca.mirror(total)
        n, sums = total[-1:, -1:], total[-1:, :-1]
        columns = Columns.from_sums(n, sums, total.diagonal()[None, :-1], self.origin)
        scatter = total[:-1, :-1].addmm_(sums.T, sums / n, alpha=-1)
        scatter.mul_(columns.scale).mul_(columns.scale.T)
        return _Axes(columns, pca.top_eigenpairs(scatter, self.components))

    def _projected_fold(self, moments: Tensor, training: Tensor, place: int) -> _Fold:
        columns, (_, axes) = self._axes(moments, place)
        spans, scores = [], []
        for block in self.passes:
            rows = training[place, block.span].nonzero()[:, 0]
            spans.append(block.span[rows])
            scores.append(columns.standardise(block.x.index_select(0, rows).double()) @ axes.T)
        found = pca.Components(torch.cat(scores), lambda weights: weights @ axes)
        return _Fold(torch.cat(spans), columns, found)

    def _streamed(self, moments: Tensor, training: Tensor) -> _Group:
        each = self._each(partial(self._axes, moments), range(len(self.held_out)))
        columns = Columns.joined([axes.columns for axes in each])
        values = _padded([axes.eigenpairs.values for axes in each])
        variances = F.pad(values / columns.n[:, None], (0, 1), value=1)
        axes = _padded([axes.eigenpairs.vectors for axes in each])
        features = StreamedFeatures(self.passes, training, columns, variances, axes)
        return _Group(self.held_out, features, features.lift)

    def _live_latents(self, training: Tensor) -> _Group:
        """The latents that vary in some fold, standardised."""
        columns = column_statistics(self.passes, training)
        live = (columns.scale > 0).any(0).nonzero()[:, 0]
        variances = F.pad((columns.scale[:, live] > 0).double(), (0, 1), value=1)
        features = StreamedFeatures(self.passes, training, columns, variances, live)
        return _Group(self.held_out, features, features.lift)


def _stacked(held_out: Sequence[int], folds: list[_Fold]) -> _Group:
    n, k = (max(fold.components.scores.shape[axis] for fold in folds) for axis in (0, 1))
    x = folds[0].columns.mean.new_zeros(len(folds), n, k + 1)
    for own, fold in zip(x, folds, strict=True):
        rows, count = fold.components.scores.shape
        own[:rows, :count], own[:rows, -1] = fold.components.scores, 1
    columns = Columns.joined([fold.columns for fold in folds])
    lifts = [(fold.components.lift, fold.components.scores.shape[1]) for fold in folds]

    def lift(weights: Tensor) -> Tensor:
        weight = [own(w[:, :count]) for (own, count), w in zip(lifts, weights, strict=True)]
        return columns.lift(torch.cat([torch.stack(weight), weights[..., -1:]], -1))

    return _Group(held_out, HeldFeatures(x, _padded([fold.span for fold in folds])), lift)


def _padded(tensors: list[Tensor]) -> Tensor:
    """Stacked, with zeros at the end of those that are shorter."""
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
