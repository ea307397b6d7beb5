"""Sparse encoding on a CPU: each block of pre-activations is selected from while it is in cache."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.kernels.encoder_reference import Active, Encoder, TopK
from tailrace.kernels.linear import linear

# One block of pre-activations is 8 MiB: selection reads it from the cache that the multiply
# left it in, and the multiply is still large enough to run at full rate.
BLOCK_ROWS, BLOCK_ELEMENTS = 512, 1 << 21


class _Candidates(NamedTuple):
    """Entries of a block of rows. NumPy finds and orders them several times as fast as torch."""

    rows: NDArray[np.int64]
    latents: NDArray[np.int64]
    values: NDArray[np.float32]

    @classmethod
    def above(cls, bound: NDArray[np.float32], block: Tensor, first_latent: int) -> "_Candidates":
        values = block.numpy()
        found = np.flatnonzero(values > bound)
        rows, columns = np.divmod(found, values.shape[1])
        return cls(rows, columns + first_latent, values.ravel()[found])

    @classmethod
    def by_row(cls, parts: list["_Candidates"]) -> "_Candidates":
        joined = cls(*map(np.concatenate, zip(*parts, strict=True)))
        return joined.take(joined.rows.astype(np.int16).argsort(kind="stable"))  # a radix sort

    def take(self, which: NDArray[np.int64] | NDArray[np.bool_]) -> "_Candidates":
        return _Candidates(self.rows[which], self.latents[which], self.values[which])


def top_k(x: Tensor, encoder: Encoder, values: Tensor, latents: Tensor) -> None:
    """Fill `values` and `latents` [rows, k]. A grouped encoder may be on any device."""
    select = _group_maxima if encoder.grouped else _largest
    for start in range(0, len(x), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        values[rows], latents[rows] = select(x[rows], encoder, values.shape[1])
    values.relu_()


def above_threshold(x: Tensor, encoder: Encoder) -> Callable[[], Active]:
    """The active latents of every row."""
    assert encoder.threshold is not None
    threshold, parts = encoder.threshold.numpy(), []
    for start in range(0, len(x), BLOCK_ROWS):
        found = _Candidates.by_row(
            [
                _Candidates.above(threshold[first : first + block.shape[1]], block, first)
                for first, block in _blocks(x[start : start + BLOCK_ROWS], encoder)
            ]
        )
        places = (start + found.rows) * len(threshold) + found.latents
        parts.append(Active(torch.from_numpy(places), torch.from_numpy(found.values)))
    return lambda: Active.join(parts, like=x)


def _blocks(x: Tensor, encoder: Encoder, multiple: int = 1) -> Iterator[tuple[int, Tensor]]:
    """The first latent and the pre-activations [rows, width] of each run of latents."""
    x = x.detach().float()
    # Weights that have to be widened are a block too.
    length = len(x) if encoder.weight.dtype == x.dtype else max(x.shape)
    width = max(256, BLOCK_ELEMENTS // length // 256 * 256)
    width = max(1, width // multiple) * multiple
    for first in range(0, len(encoder.weight), width):
        run = slice(first, first + width)
        weight = encoder.weight[run].float()
        # With a few rows on the left, MKL spends two thirds of its time repacking the weights.
        values = linear(x, weight) if len(x) > 32 else linear(weight, x).T.contiguous()
        if encoder.gain is not None:
            values *= encoder.gain[run]
        yield first, values.add_(encoder.bias[run])


def _largest(x: Tensor, encoder: Encoder, k: int) -> TopK:
    """Keep what beats a rising lower bound on each row's kth value, and rank only that."""
    best = np.zeros((len(x), k), np.float32)  # k values of each row; the first is the least
    parts = []
    for first, block in _blocks(x, encoder):
        # The maxima of groups are values too, so they give a bound, for a fraction of the work.
        group_size = math.gcd(block.shape[1], 8 if block.shape[1] >= 16 * k else 2)
        maxima = block.unflatten(1, (group_size, -1)).amax(1).numpy()
        old_bound = best[:, :1]
        best = np.partition(np.hstack([best, maxima]), -k)[:, -k:]
        # A value equal to the new bound may be needed. One equal to the old bound is a spare tie.
        bound = np.maximum(old_bound, np.nextafter(best[:, :1], 0))
        parts.append(_Candidates.above(bound, block, first))
    found = _Candidates.by_row([part.take(part.values >= best[part.rows, 0]) for part in parts])
    counts = np.bincount(found.rows, minlength=len(x))
    filled = np.arange(max(k, counts.max())) < counts[:, None]
    values, latents = np.zeros(filled.shape, np.float32), np.zeros(filled.shape, np.int64)
    values[filled], latents[filled] = found.values, found.latents
    top, where = torch.from_numpy(values).topk(k, sorted=False)
    return TopK(top, torch.from_numpy(latents).gather(1, where))


def _group_maxima(x: Tensor, encoder: Encoder, k: int) -> TopK:
    size = len(encoder.weight) // k
    best = [block.unflatten(1, (-1, size)).max(2) for _, block in _blocks(x, encoder, size)]
    values, members = (torch.cat(part, 1) for part in zip(*best, strict=True))
    return TopK(values, members + torch.arange(k, device=x.device) * size)
