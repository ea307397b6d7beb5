"""Principal components of centred vectors that are fewer than their dimensions.

They come from the vectors' Gram matrix, which holds their inner products.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.jobs.probe.eigenspace import lanczos, noise, orthonormal, top_eigenspace

_WHOLE_GRAM_ROWS = 256  # up to this, halving a Gram matrix saves no time


class Components(NamedTuple):
    """Centred vectors in an orthonormal basis of their principal axes' span."""

    scores: Tensor  # [vectors, k]
    lift: Callable[[Tensor], Tensor]  # float64 weights [outputs, k] on those, as [outputs, width]


def no_components(n: int, like: Tensor) -> Components:
    """Of `n` equal vectors, as wide as the rows of `like`."""
    axes = like[:0]
    return Components(like.new_zeros(n, 0), lambda weights: weights @ axes)


def exact_components(x: Tensor, count: int | None) -> Components:
    """The top `count`, or all, of float64 vectors [n, width]."""
    vectors, scatter = top_eigenspace(gram(x), count, quick=False)
    factor = torch.linalg.cholesky_ex(scatter).L
    return Components(vectors.T @ factor, lambda weights: _over(weights, factor) @ vectors @ x)


def quick_components(x: Tensor, count: int) -> Components | None:
    """The same of float32 vectors, which are overwritten, or None if that type is too coarse.

    A few directions that hold the largest are taken out of the vectors and carried apart in
    float64, so that the products of the rest are rounded at their own, smaller scale.
    """
    axes = orthonormal(noise(x) @ x).basis
    scores = x @ axes.T
    rest = x.addmm_(scores, axes, alpha=-1)
    start, triangle = orthonormal(scores.T.double())
    # The search multiplies some 2 × count + 128 vectors. With the Gram matrix each costs little.
    products = gram(rest) if len(x) <= 5 * (2 * count + 128) else None

    def multiply(block: Tensor) -> Tensor:
        return (rest @ (block @ rest).T).T if products is None else block @ products

    if (found := lanczos(multiply, start.float(), count, triangle @ triangle.T)) is None:
        return None
    basis, (vectors, scatter) = found
    factor = torch.linalg.cholesky_ex(scatter).L

    def lift(weights: Tensor) -> Tensor:
        mix, wide_axes = _over(weights, factor) @ vectors, axes.double()
        of_rest = (mix.float() @ basis @ rest).double()
        # Rounding left a trace of `axes` in the rest, and the vectors are largest along those.
        return of_rest + (mix[:, : len(axes)] @ triangle - of_rest @ wide_axes.T) @ wide_axes

    return Components(basis.T @ (vectors.T @ factor).float(), lift)


def _over(weights: Tensor, factor: Tensor) -> Tensor:
    """`weights` times the inverse of the lower triangle `factor`."""
    solved: Tensor = torch.linalg.solve_triangular(factor, weights, upper=False, left=False)
    return solved


def gram(x: Tensor) -> Tensor:
    """`x @ x.T`."""
    return mirror(add_gram(x.new_zeros(len(x), len(x)), x))


def add_gram(total: Tensor, x: Tensor) -> Tensor:
    """Add `x @ x.T` to the lower half of `total`. Torch has no such half product."""
    if half := _half(total):
        add_gram(total[:half, :half], x[:half])
        add_gram(total[half:, half:], x[half:])
        total[half:, :half].addmm_(x[half:], x[:half].T)
        return total
    return total.addmm_(x, x.T)


def mirror(total: Tensor) -> Tensor:
    """Fill in what `add_gram` left out."""
    if half := _half(total):
        mirror(total[:half, :half])
        mirror(total[half:, half:])
        total[:half, half:] = total[half:, :half].T
    return total


def _half(total: Tensor) -> int:
    """Where to split a Gram matrix, or 0 to leave it whole. A GPU gains little by smaller work."""
    return len(total) // 32 * 16 if len(total) > _WHOLE_GRAM_ROWS and total.is_cpu else 0
