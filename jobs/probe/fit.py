"""A probe's pipeline on one layer: standardise, PCA, regress, with each step fitted inside a fold.

PCA is exact. With fewer vectors than dimensions it comes from their inner products. With more it
comes from their covariance, which is summed block by block, so the layer need not fit in memory.
An autoencoder's features get no PCA, so that they stay sparse and each keeps its own weight.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import Any

import numpy as np
import psutil
import torch
from scipy import sparse
from threadpoolctl import threadpool_limits

from tailrace.jobs.core.runner import fan_out
from tailrace.jobs.core.stats import Array
from tailrace.jobs.probe.solver import TOLERANCE, Basis, Blocks, Target, solve
from tailrace.jobs.probe.vectors import Block, Vectors

HELD_BYTES = 256 << 20  # a layer up to this size is read once; a larger one, at every pass
EVERYTHING = -1  # as the fold to hold out: none


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    vectors: Vectors
    folds: Array  # each span's fold
    held_out: Sequence[int]
    components: int | None  # None: no PCA, which is the same as keeping every component
    C: float
    tolerance: float = TOLERANCE
    threads: int = 1  # for folds side by side
    stop: Event | None = None  # Ctrl-C reaches only the main thread; this ends the others

    @property
    def dtype(self) -> Any:
        """The smallest components are below float32's rounding, and count only without PCA."""
        return np.float32 if self.components else np.float64

    @property
    def wide(self) -> bool:
        return not self.vectors.codes and len(self.vectors) <= self.vectors.width

    def most_at_once(self) -> int:
        """How many layers or folds can be fitted side by side in the memory that is free."""
        n, width = len(self.vectors), self.vectors.width
        cells = 2 * n * width + 3 * n * n if self.wide else (len(self.held_out) + 5) * width**2
        if self.vectors.codes:
            cells = 200 * len(self.held_out) * width  # mostly the solver's history
        needed = cells * np.dtype(self.dtype).itemsize + HELD_BYTES
        return max(1, int(psutil.virtual_memory().available // 2 // needed))

    def read(self, layer: int) -> Blocks:
        def stream() -> Iterator[Block]:
            return self._until_stopped(self.vectors.blocks(layer))

        held, size = [], 0
        for span, x in stream():  # how large sparse codes are is known only by reading them
            held.append((span, x))
            size += 3 * x.data.nbytes if sparse.issparse(x) else x.nbytes
            if size > HELD_BYTES and not self.wide:
                return stream
        return lambda: self._until_stopped(held)

    def _until_stopped(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            if self.stop and self.stop.is_set():
                raise CancelledError
            yield block

    def fit(self, blocks: Blocks, targets: Sequence[Target]) -> list[dict[int, Array]]:
        """For each target and each fold held out, weights [width + 1, outputs], the bias last."""
        if self.wide:
            fit = partial(self._fit_wide, blocks, targets)
            by_fold = zip(*fan_out(fit, self.held_out, threads=self.threads), strict=True)
            return [dict(zip(self.held_out, weights, strict=True)) for weights in by_fold]
        if self.vectors.codes:
            find = partial(_live_latents, self._sparse_sums(blocks))
        else:
            find = partial(self._principal_axes, *self._moments(blocks))
        found = fan_out(find, self.held_out, threads=self.threads)
        bases = dict(zip(self.held_out, found, strict=True))
        return [self._solve(partial(_widened, blocks), bases, target) for target in targets]

    def _solve(self, blocks: Blocks, bases: dict[int, Basis], target: Target) -> dict[int, Array]:
        return solve(blocks, bases, self.folds, target, self.C, self.tolerance)

    def _fit_wide(self, blocks: Blocks, targets: Sequence[Target], fold: int) -> list[Array]:
        kept = [(span, x, self.folds[span] != fold) for span, x in blocks()]
        span = np.concatenate([span[training] for span, _, training in kept])
        x = np.concatenate([x[training] for _, x, training in kept], dtype=self.dtype)
        mean = x.mean(0, dtype=np.float64)
        x -= mean.astype(self.dtype)
        scale = _scale(np.einsum("ij,ij->j", x, x), len(x))
        x *= scale.astype(self.dtype)
        energy, directions = _top_eigenpairs(x @ x.T, self.components or len(x))
        features = directions * np.sqrt(energy)
        basis = Basis(np.zeros(len(energy)), np.eye(len(energy)), energy, len(x))
        fitted, passes = [], partial(self._until_stopped, [(span, features)])
        for target in targets:
            w = self._solve(passes, {fold: basis}, target)[fold]
            mix = features @ (w[:-1] / energy[:, None])  # the weights, as a mix of the vectors
            weight = (mix.T.astype(self.dtype) @ x).T * scale[:, None]
            fitted.append(np.vstack([weight, w[-1] - mean @ weight]))
        return fitted

    def _moments(self, blocks: Blocks) -> tuple[Array, Array, Array]:
        """Each fold's count, mean and scatter. Two passes, as a mean can dwarf its spread."""
        n_folds, width = int(self.folds.max()) + 1, self.vectors.width
        counts, sums = np.zeros(n_folds), np.zeros((n_folds, width))
        for fold, x in self._by_fold(blocks):
            counts[fold] += len(x)
            sums[fold] += x.sum(0, dtype=np.float64)
        means = sums / np.maximum(counts, 1)[:, None]
        scatters = np.zeros((n_folds, width, width), self.dtype)
        for fold, x in self._by_fold(blocks):
            centred = (x - means[fold]).astype(self.dtype, copy=False)
            scatters[fold] += centred.T @ centred
        return counts, means, scatters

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

    def _principal_axes(self, counts: Array, means: Array, scatters: Array, fold: int) -> Basis:
        others = np.flatnonzero(np.arange(len(counts)) != fold)
        n = int(counts[others].sum())
        mean = counts[others] @ means[others] / n
        between = ((means[others] - mean) * np.sqrt(counts[others, None])).astype(self.dtype)
        scatter = between.T @ between
        for other in others:
            scatter += scatters[other]
        scale = _scale(scatter.diagonal(), n)
        scatter *= scale
        scatter *= scale[:, None]
        energy, axes = _top_eigenpairs(scatter, self.components or len(scatter))
        return Basis(mean, axes * scale[:, None], energy, n)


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
    counts, totals, squares = np.sum([each for other, each in sums.items() if other != fold], 0)
    n, spread = int(counts[0]), squares - totals**2 / counts
    live = np.flatnonzero(spread > 1e-12 * squares)
    axes = sparse.diags_array(_scale(spread, n), format="csc")[:, live]
    return Basis(totals / n, axes, np.full(len(live), n), n)


def _top_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """Up to `count` eigenvalues [k] and vectors [n, k], less any that are only rounding error."""
    # torch's, since scipy's holds the GIL, and numpy's works in float64 whatever it is given.
    values, vectors = (each.numpy() for each in torch.linalg.eigh(torch.from_numpy(matrix)))
    real = np.flatnonzero(values > 8 * np.finfo(matrix.dtype).eps * max(values[-1], 0))[-count:]
    return values[real].astype(np.float64), vectors[:, real]


def _scale(squares: Array, n: int) -> Array:
    """One over each column's standard deviation. A constant column gets no weight."""
    return np.where(squares > 0, np.sqrt(n / np.maximum(squares.astype(np.float64), 1e-300)), 0)


def _widened(blocks: Blocks) -> Iterator[Block]:
    """In float64, as the solver needs, and in pieces that stay cached for both its products."""
    for span, x in blocks():
        if sparse.issparse(x):
            yield span, x.astype(np.float64)
            continue
        size = max(256, (1 << 19) // x.shape[1])
        for start in range(0, len(span), size):
            yield span[start : start + size], x[start : start + size].astype(np.float64)
