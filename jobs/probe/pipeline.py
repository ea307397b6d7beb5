"""The logistic probe's pipeline on arrays: standardise, PCA, regress, each fitted inside a fold.

With fewer vectors than dimensions, PCA comes from their inner products. With more it comes from
their covariance, which is summed block by block and serves every fold, so the vectors need not fit
in memory. An autoencoder's features get no PCA, so that they stay sparse and each keeps its weight.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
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
from tailrace.jobs.probe.eigenspace import suits_lanczos, top_eigenspace
from tailrace.jobs.probe.passes import (
    Blocks,
    ColumnStatistics,
    DeviceBlock,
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
_LEAST_FLOAT32_VARIANCE = 1e-4  # of a component. A smaller one is the difference of large terms
_MOST_FOLDS = 5  # that are held and solved together
_SPARE_BYTES = 256 << 20  # for the blocks that are read, and all that is small

T = TypeVar("T")


@full_float32()
@torch.inference_mode()  # each of the solver's many small operations then costs less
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
        cells = (n_folds + 5) * width**2 + 2 * _MOST_FOLDS * min(n * width, PROJECTED_CELLS)
    return max(1, free_bytes(pick_device(device)) // 2 // (8 * cells + _SPARE_BYTES))


class _Group(NamedTuple):
    """Folds that are solved together."""

    held_out: Sequence[int]
    features: HeldFeatures | StreamedFeatures
    lift: Callable[[Tensor], Tensor]  # from weights on the features to those on the vectors


class _Fold(NamedTuple):
    """One fold's training vectors."""

    span: Tensor
    columns: ColumnStatistics
    components: pca.Components


class _Axes(NamedTuple):
    """One fold's standardising and principal axes."""

    columns: ColumnStatistics
    vectors: Tensor  # [k, width]
    variances: Tensor  # [k]

    @property
    def suits_float32(self) -> bool:
        """Whether that type can project the vectors on every axis."""
        return bool((self.variances > _LEAST_FLOAT32_VARIANCE).all())


class _Moments(NamedTuple):
    """Of each fold's own vectors, less `origin`, since a mean can dwarf its spread."""

    origin: Tensor  # [width]
    # [folds, width + 1, width + 1]: the lower half of the sum of their outer products. A 1 is added
    # to each vector, so the last row holds their sum and their number.
    products: Tensor


@dataclass(frozen=True)
class _Pipeline:
    """A fold's `place` is its index in `held_out`."""

    passes: Passes
    folds: Array
    held_out: list[int]
    components: int | None
    threads: int

    @cached_property
    def training(self) -> Tensor:
        return training_mask(self.folds, self.held_out, self.passes.device)

    def groups(self) -> Iterator[_Group]:
        first = next(iter(self.passes))
        if not first.dense:
            yield self._live_latents()
        elif few := self._few_vectors():
            columns = column_statistics([few], self.training)
            yield from self._held(partial(self._wide_fold, few, columns))
        else:
            moments, width = self._moments(first.x[0].double()), first.x.shape[1]
            n = int(moments.products[:, -1, -1].sum())
            if n * min(self.components or width, width) <= PROJECTED_CELLS:
                yield from self._held(partial(self._projected_fold, moments))
            else:
                yield self._streamed(moments)

    def _few_vectors(self) -> DeviceBlock | None:
        """All the vectors, or None as soon as they outnumber their dimensions."""
        spans, parts, n = [], [], 0
        for span, x, _ in self.passes:
            n += len(x)
            if not is_wide(n, x.shape[1], len(self.held_out)):
                return None
            spans.append(span)
            parts.append(x)
        x = torch.cat(parts)
        return DeviceBlock(torch.cat(spans), x, x.T)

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

    def _wide_fold(self, vectors: DeviceBlock, columns: ColumnStatistics, place: int) -> _Fold:
        rows, own = self.training[place, vectors.span].nonzero()[:, 0], columns.of(place)
        if not own.scale.any():  # as at layer 0, when every prompt ends alike
            return _Fold(vectors.span[rows], own, pca.no_components(len(rows), own.scale))
        if self.components and suits_lanczos(len(rows), self.components):
            rounded = own.rounded(vectors.x.dtype)
            x = rounded.standardise(vectors.x.index_select(0, rows)).float()
            if found := pca.quick_components(x, self.components):
                return _Fold(vectors.span[rows], rounded, found)
        x = own.standardise(vectors.x.index_select(0, rows).double())
        return _Fold(vectors.span[rows], own, pca.exact_components(x, self.components))

    def _moments(self, origin: Tensor) -> _Moments:
        folds, size = torch.tensor(self.folds, device=origin.device), len(origin) + 1
        products = origin.new_zeros(int(self.folds.max()) + 1, size, size)
        for block in self.passes:
            present, of_row = folds[block.span].unique(return_inverse=True)
            for index, fold in enumerate(present.tolist()):
                own = block.x.index_select(0, (of_row == index).nonzero()[:, 0])
                x = origin.new_empty(len(own), size)
                x[:, :-1], x[:, -1] = own, 1
                x[:, :-1] -= origin
                pca.add_gram(products[fold], x.T)
        require_finite(products.diagonal(dim1=1, dim2=2))
        return _Moments(origin, products)

    def _axes(self, moments: _Moments, place: int) -> _Axes:
        origin, products = moments
        others = torch.arange(len(products), device=origin.device) != self.held_out[place]
        total = pca.mirror(torch.tensordot(others.double(), products, 1))
        n, sums = total[-1:, -1:], total[-1:, :-1]
        columns = ColumnStatistics.from_sums(n, sums, total.diagonal()[None, :-1], origin)
        scatter = total[:-1, :-1].addmm_(sums.T.clone(), sums / n, alpha=-1)
        top = top_eigenspace(scatter.mul_(columns.scale).mul_(columns.scale.T), self.components)
        return _Axes(columns, top.vectors, top.scatter.diagonal() / columns.n)

    def _projected_fold(self, moments: _Moments, place: int) -> _Fold:
        principal = self._axes(moments, place)
        columns, axes, quick = principal.columns, principal.vectors, principal.suits_float32
        spans, scores = [], []
        for block in self.passes:
            rows = self.training[place, block.span].nonzero()[:, 0]
            x = block.x.index_select(0, rows).to(block.x.dtype if quick else torch.float64)
            columns = columns.rounded(x.dtype)
            spans.append(block.span[rows])
            scores.append(x.sub_(columns.mean.to(x.dtype)) @ (axes * columns.scale).to(x.dtype).T)
        found = pca.Components(torch.cat(scores), lambda weights: weights @ axes)
        return _Fold(torch.cat(spans), columns, found)

    def _streamed(self, moments: _Moments) -> _Group:
        each = self._each(partial(self._axes, moments), range(len(self.held_out)))
        columns = ColumnStatistics.joined([axes.columns for axes in each])
        variances = F.pad(_padded([axes.variances for axes in each]), (0, 1), value=1)
        axes = _padded([axes.vectors for axes in each])
        quick = all(fold.suits_float32 for fold in each)
        dtype = torch.float32 if quick else torch.float64
        features = StreamedFeatures(self.passes, self.training, columns, variances, axes, dtype)
        return _Group(self.held_out, features, features.lift)

    def _live_latents(self) -> _Group:
        """The latents that vary in some fold, standardised."""
        columns = column_statistics(self.passes, self.training)
        live = (columns.scale > 0).any(0).nonzero()[:, 0]
        variances = F.pad((columns.scale[:, live] > 0).double(), (0, 1), value=1)
        features = StreamedFeatures(self.passes, self.training, columns, variances, live)
        return _Group(self.held_out, features, features.lift)


def _stacked(held_out: Sequence[int], folds: list[_Fold]) -> _Group:
    n, k = (max(fold.components.scores.shape[axis] for fold in folds) for axis in (0, 1))
    x = folds[0].span.new_zeros(len(folds), n, k + 1, dtype=torch.float32)
    for own, fold in zip(x, folds, strict=True):
        rows, count = fold.components.scores.shape
        own[:rows, :count], own[:rows, -1] = fold.components.scores, 1
    columns = ColumnStatistics.joined([fold.columns for fold in folds])
    lifts = [(fold.components.lift, fold.components.scores.shape[1]) for fold in folds]

    def lift(weights: Tensor) -> Tensor:
        weight = [own(w[:, :count]) for (own, count), w in zip(lifts, weights, strict=True)]
        return columns.lift(torch.cat([torch.stack(weight), weights[..., -1:]], -1))

    return _Group(held_out, HeldFeatures(x, _padded([fold.span for fold in folds])), lift)


def _padded(tensors: list[Tensor]) -> Tensor:
    """Stacked, with zeros at the end of those that are shorter."""
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
