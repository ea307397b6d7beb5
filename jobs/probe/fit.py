"""A probe's pipeline on one layer: standardise, PCA, regress, with each step fitted inside a fold.

PCA is exact. With fewer vectors than dimensions it comes from their inner products. With more it
comes from their covariance, which is summed block by block, so the layer need not fit in memory.
An autoencoder's features get no PCA, so that they stay sparse and each keeps its own weight.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from scipy import sparse
from threadpoolctl import threadpool_limits

from tailrace.engine.sites import Site
from tailrace.jobs.core.runner import fan_out
from tailrace.jobs.core.stats import Array
from tailrace.jobs.probe.pca import Eigenpairs, exact_eigenpairs, quick_eigenpairs
from tailrace.jobs.probe.solver import TOLERANCE, Basis, Blocks, Target, solve
from tailrace.jobs.probe.vectors import Block, Vectors
from tailrace.kernels.allowance import free_memory

HELD_BYTES = 256 << 20  # a layer up to this size is read once; a larger one, at every pass
EVERYTHING = -1  # as the fold to hold out: none
PROJECTED_CELLS = 1 << 21  # up to this, a fold's components stay in the processor's cache
_PIECE_CELLS, _FEWEST_PIECE_ROWS = 1 << 17, 256

T = TypeVar("T")


class _Moments(NamedTuple):
    """Of each fold's own vectors."""

    counts: Array  # [folds]
    means: Array  # [folds, width]
    scatters: Array  # [folds, width, width]


@dataclass(frozen=True, kw_only=True)
class ProbeFitter:
    """Fits a probe for each fold in `held_out`, on the vectors of the other folds."""

    vectors: Vectors
    folds: Array  # each span's fold
    held_out: Sequence[int]
    components: int | None  # None: no PCA, which is the same as keeping every component
    C: float
    tolerance: float = TOLERANCE
    threads: int = 1  # for folds side by side
    stop: Event | None = None  # Ctrl-C reaches only the main thread; this ends the others

    @property
    def wide(self) -> bool:
        """Whether the vectors are dense, and a fold trains on fewer than their dimensions."""
        n, n_folds = len(self.vectors), len(self.held_out)
        n_training = n - n // n_folds if n_folds > 1 else n
        return not self.vectors.codes and n_training <= self.vectors.width

    def most_at_once(self) -> int:
        """How many layers or folds can be fitted side by side in the memory that is free."""
        n, width = len(self.vectors), self.vectors.width
        cells = 2 * n * width + 4 * n * n if self.wide else (len(self.held_out) + 5) * width**2
        if self.vectors.codes:
            cells = 200 * len(self.held_out) * width  # mostly the solver's history
        return max(1, free_memory() // 2 // (8 * cells + HELD_BYTES))

    def read(self, layer: Site) -> Blocks:
        """The layer's vectors: held in memory if they are small, or else read at every pass."""

        def stream() -> Iterator[Block]:
            return self._until_stopped(self.vectors.blocks(layer))

        held, size = [], 0
        for span, x in stream():  # how large sparse codes are is known only by reading them
            held.append((span, x))
            size += 3 * x.data.nbytes if sparse.issparse(x) else x.nbytes
            if size > HELD_BYTES and not self.wide:
                return stream
        if self.wide:  # every fold takes its vectors from one matrix
            spans, parts = zip(*held, strict=True)
            held = [(np.concatenate(spans), np.concatenate(parts))]
        return lambda: self._until_stopped(held)

    def fit(self, blocks: Blocks, targets: Sequence[Target]) -> list[dict[int, Array]]:
        """For each target and each fold held out, weights [width + 1, outputs], the bias last."""
        if self.wide:
            by_fold = self._each_fold(partial(self._fit_wide, blocks, targets))
        elif self.vectors.codes:
            sums = self._sparse_sums(blocks)
            bases = {fold: _live_latents(sums, fold) for fold in self.held_out}
            return [self._solve(blocks, bases, target) for target in targets]
        elif len(self.vectors) * (self.components or self.vectors.width) <= PROJECTED_CELLS:
            by_fold = self._each_fold(
                partial(self._fit_projected, blocks, targets, self._moments(blocks))
            )
        else:
            bases = self._each_fold(partial(self._principal_axes, self._moments(blocks)))
            return [self._solve(blocks, bases, target) for target in targets]
        return [{fold: by_fold[fold][i] for fold in by_fold} for i in range(len(targets))]

    def _until_stopped(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            if self.stop and self.stop.is_set():
                raise CancelledError
            yield block

    def _each_fold(self, work: Callable[[int, Any], T | None]) -> dict[int, T]:
        """`work(fold, dtype)`, which gives None if float32 is too coarse for that fold.

        The folds are much alike, so the others try float32 only if it serves the first.
        """
        first = self.held_out[0]
        quick = work(first, np.float32) if self.components else None

        def finish(fold: int) -> T:
            found = None if quick is None else work(fold, np.float32)
            found = work(fold, np.float64) if found is None else found
            assert found is not None
            return found

        done = {} if quick is None else {first: quick}
        rest = [fold for fold in self.held_out if fold not in done]
        return done | dict(zip(rest, fan_out(finish, rest, threads=self.threads), strict=True))

    def _eigenpairs(self, matrix: Array, dtype: Any) -> Eigenpairs | None:
        if self.components and dtype == np.float32:
            return quick_eigenpairs(matrix, self.components)
        return exact_eigenpairs(matrix, self.components)

    def _solve(self, blocks: Blocks, bases: dict[int, Basis], target: Target) -> dict[int, Array]:
        return solve(partial(_widened, blocks), bases, self.folds, target, self.C, self.tolerance)

    def _solve_components(
        self, span: Array, components: Array, eigenvalues: Array, target: Target, fold: int
    ) -> Array:
        """Weights [k + 1, outputs] on one fold's principal `components` [vectors, k]."""
        basis = Basis(np.zeros(len(eigenvalues)), np.eye(len(eigenvalues)), eigenvalues, len(span))
        blocks = partial(self._until_stopped, [(span, components)])
        return self._solve(blocks, {fold: basis}, target)[fold]

    def _fit_projected(
        self, blocks: Blocks, targets: Sequence[Target], moments: _Moments, fold: int, dtype: Any
    ) -> list[Array] | None:
        """Each target's weights for one fold, whose components are few enough to hold."""
        if (basis := self._principal_axes(moments, fold, dtype)) is None:
            return None
        spans, parts = [], []
        for span, x in blocks():
            training = self.folds[span] != fold
            spans.append(span[training])
            parts.append((x[training] - basis.mean) @ basis.axes)
        span, components = np.concatenate(spans), np.concatenate(parts)
        return [
            basis.lift(self._solve_components(span, components, basis.eigenvalues, target, fold))
            for target in targets
        ]

    def _fit_wide(
        self, blocks: Blocks, targets: Sequence[Target], fold: int, dtype: Any
    ) -> list[Array] | None:
        """Each target's weights for one fold, by way of its vectors' inner products."""
        ((span, x),) = blocks()
        training = self.folds[span] != fold
        span, x = span[training], x[training]
        mean = x.mean(0, dtype=np.float64)
        if x.dtype == dtype:  # in place, and so about the mean as that type rounds it
            mean = mean.astype(dtype)
            x -= mean
        else:
            x = (x - mean).astype(dtype, copy=False)
        scale = _scale(np.einsum("ij,ij->j", x, x), len(x))
        x *= scale.astype(dtype)
        if (pairs := self._eigenpairs(x @ x.T, dtype)) is None:
            return None
        features, fitted = np.ascontiguousarray(pairs.vectors) * np.sqrt(pairs.values), []
        for target in targets:
            w = self._solve_components(span, features, pairs.values, target, fold)
            mix = features @ (w[:-1] / pairs.values[:, None])  # the weights, as a mix of vectors
            weight = (mix.T.astype(dtype) @ x).T * scale[:, None]
            fitted.append(np.vstack([weight, w[-1] - mean @ weight]))
        return fitted

    def _moments(self, blocks: Blocks) -> _Moments:
        """This takes two passes, since a mean can dwarf its spread."""
        n_folds, width = int(self.folds.max()) + 1, self.vectors.width
        counts, sums = np.zeros(n_folds), np.zeros((n_folds, width))
        for fold, x in self._by_fold(blocks):
            counts[fold] += len(x)
            sums[fold] += x.sum(0, dtype=np.float64)
        means = sums / np.maximum(counts, 1)[:, None]
        scatters = np.zeros((n_folds, width, width))
        for fold, x in self._by_fold(blocks):
            centred = x - means[fold]
            scatters[fold] += centred.T @ centred
        return _Moments(counts, means, scatters)

    def _principal_axes(self, moments: _Moments, fold: int, dtype: Any) -> Basis | None:
        """PCA of the standardised vectors of every fold but `fold`."""
        counts, means, scatters = moments
        others = np.flatnonzero(np.arange(len(counts)) != fold)
        n = int(counts[others].sum())
        mean = counts[others] @ means[others] / n
        between = (means[others] - mean) * np.sqrt(counts[others, None])
        scatter = between.T @ between
        for other in others:
            scatter += scatters[other]
        scale = _scale(scatter.diagonal(), n)
        scatter *= scale
        scatter *= scale[:, None]
        pairs = self._eigenpairs(scatter, dtype)
        return pairs and Basis(mean, pairs.vectors * scale[:, None], pairs.values, n)

    def _sparse_sums(self, blocks: Blocks) -> dict[int, Array]:
        """For each fold, the sums of each latent's zeroth, first and second powers."""
        sums: dict[int, Array] = {}
        for fold, x in self._by_fold(partial(_widened, blocks)):
            powers = np.stack([np.full(x.shape[1], x.shape[0]), x.sum(0), x.power(2).sum(0)])
            sums[fold] = sums.get(fold, 0) + powers
        return sums

    def _by_fold(self, blocks: Blocks) -> Iterator[tuple[int, Any]]:
        for span, x in blocks():
            folds = self.folds[span]
            yield from ((fold, x[folds == fold]) for fold in np.unique(folds))


@contextmanager
def side_by_side() -> Iterator[Event]:
    """One BLAS thread for each of ours, and an event that stops any that outlives the block.

    At these sizes, a BLAS with several threads spends most of its time waiting on them.
    """
    threads, stop = torch.get_num_threads(), Event()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield stop
    finally:
        stop.set()
        torch.set_num_threads(threads)


def _live_latents(sums: dict[int, Array], fold: int) -> Basis:
    """The latents that vary outside `fold`, standardised."""
    counts, totals, squares = np.sum([each for other, each in sums.items() if other != fold], 0)
    n, spread = int(counts[0]), squares - totals**2 / counts
    live = np.flatnonzero(spread > 1e-12 * squares)
    axes = sparse.diags_array(_scale(spread, n), format="csc")[:, live]
    return Basis(totals / n, axes, np.full(len(live), n), n)


def _scale(squares: Array, n: int) -> Array:
    """One over each column's standard deviation. A constant column gets no weight."""
    return np.where(squares > 0, np.sqrt(n / np.maximum(squares.astype(np.float64), 1e-300)), 0)


def _widened(blocks: Blocks) -> Iterator[Block]:
    """In float64, as the solver needs, and in pieces that stay cached for both its products."""
    for span, x in blocks():
        if sparse.issparse(x):
            yield span, x.astype(np.float64)
            continue
        size = max(_FEWEST_PIECE_ROWS, _PIECE_CELLS // max(x.shape[1], 1))
        for start in range(0, len(span), size):
            piece = slice(start, start + size)
            yield span[piece], x[piece].astype(np.float64, copy=False)
