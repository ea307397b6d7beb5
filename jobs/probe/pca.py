"""The top eigenpairs of a scatter matrix: in float32 where that is accurate, which halves the time.

On templated text it is not. There the eigenvalues at the cut are so small beside the first that
float32 keeps other components than float64, and a probe's probabilities move by several points.
"""

from typing import NamedTuple

import numpy as np
import torch

from tailrace.jobs.core.stats import Array

_NEAR = 24  # this many eigenvectors on each side of the cut are told apart again in float64
# Of the kept subspace, in radians. It moves a probability by about a tenth as much.
_MOST_ROTATION = 2e-3


class Eigenpairs(NamedTuple):
    values: Array  # float64 [k], ascending
    vectors: Array  # [n, k]


def exact_eigenpairs(matrix: Array, count: int | None) -> Eigenpairs:
    """The largest `count`, or all, of a float64 matrix, less any that are only rounding error."""
    values, vectors = _eigh(matrix)
    real = np.flatnonzero(values > 8 * np.finfo(np.float64).eps * max(values[-1], 0))
    kept = real[-count:] if count else real
    return Eigenpairs(values[kept], vectors[:, kept])


def quick_eigenpairs(matrix: Array, count: int) -> Eigenpairs | None:
    """The largest `count` from float32, or None if rounding may have turned their span too far."""
    n, cut = len(matrix), len(matrix) - count
    if min(cut, count) < _NEAR:
        return None
    values, vectors = _eigh(matrix.astype(np.float32, copy=False))
    near = slice(cut - _NEAR, cut + _NEAR)
    around = vectors[:, near].astype(np.float64)
    projected = around.T @ matrix @ around
    values[near], rotation = np.linalg.eigh(projected)  # Rayleigh-Ritz
    vectors[:, near] = around @ rotation

    # To first order, a kept vector turns towards a dropped one by their coupling over their gap.
    # Exact vectors have no coupling, so what `projected` has off its diagonal measures it.
    gaps, epsilon = values[cut:, None] - values[:cut], np.finfo(np.float32).eps
    measured = np.sqrt(np.mean(projected[:_NEAR, _NEAR:][np.triu_indices(_NEAR)] ** 2))
    coupling = np.full(gaps.shape, max(measured, epsilon * values[-1] / n**0.5))
    coupling[:_NEAR, -_NEAR:] = epsilon * np.linalg.norm(values) / n  # the matrix's own rounding
    if gaps.min() <= 0 or np.linalg.norm(coupling / gaps) > _MOST_ROTATION:
        return None
    return Eigenpairs(values[cut:], vectors[:, cut:])


def _eigh(matrix: Array) -> Eigenpairs:
    # torch's, since SciPy's holds the GIL, and NumPy's works in float64 whatever it is given.
    values, vectors = torch.linalg.eigh(torch.from_numpy(matrix))
    return Eigenpairs(values.double().numpy(), vectors.numpy())
