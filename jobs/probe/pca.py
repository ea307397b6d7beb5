"""The top principal components, as exactly as a probe needs them.

A full decomposition of n × n takes time in n³, and most of it goes on components that are dropped.
Block Lanczos finds a subspace, about 2.5 times the number kept, that holds them all, and
only that subspace is decomposed. It grows until its residuals show that the kept span is right.

Float32 halves the time of the products. On templated text it is too coarse as it stands: the
eigenvalues at the cut are so small beside the first that it keeps other components, and
probabilities move by several points. So the few largest directions are first taken out of the
vectors, and carried apart in float64. If the rest is still too uneven, the caller is told.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Of the kept subspace, in radians. It moves a probability by about a tenth as much.
_MOST_ROTATION = 2e-3
_BLOCK = 32  # vectors that are multiplied at once, and directions that are carried apart
_FIRST_SIZE, _EXTRA, _GROWTH = 2.0, 4, 1.25
_MOST_GRAM_ROWS = 3200  # past this, two products by the vectors cost less than their Gram matrix
_WHOLE_GRAM_ROWS = 256  # up to this, halving a Gram matrix saves no time
_ROUNDING = 64 * torch.finfo(torch.float64).eps  # an eigenvalue below this share of the first


class Eigenpairs(NamedTuple):
    values: Tensor  # float64 [k], ascending
    vectors: Tensor  # [k, n]


class Components(NamedTuple):
    """Centred vectors in the basis of their principal axes."""

    scores: Tensor  # float64 [vectors, k]
    lift: Callable[[Tensor], Tensor]  # weights [outputs, k] on those, as [outputs, width]


def top_eigenpairs(matrix: Tensor, count: int | None) -> Eigenpairs:
    """The largest `count`, or all, of a float64 scatter matrix, less any that are only rounding."""
    if count and suits_lanczos(len(matrix), count):
        start = _orthonormal(_noise(len(matrix), matrix))[0]
        if found := _lanczos(lambda block: block @ matrix, start, count):
            return Eigenpairs(found.values, found.mixes @ found.basis)
    values, vectors = torch.linalg.eigh(matrix)
    kept = _n_kept(values, count)
    return Eigenpairs(values[len(values) - kept :], vectors.T[len(values) - kept :])


def exact_components(x: Tensor, count: int | None) -> Components:
    """Of float64 centred vectors [n, width], by way of their inner products."""
    values, vectors = top_eigenpairs(gram(x), count)
    spreads = values.sqrt()
    return Components(vectors.T * spreads, lambda weights: weights / spreads @ vectors @ x)


def quick_components(x: Tensor, count: int) -> Components | None:
    """The same of float32 vectors, which are overwritten, or None if that type is too coarse."""
    axes = _orthonormal(_noise(len(x), x) @ x)[0]
    scores = (x @ axes.T).T
    rest = x.addmm_(scores.T, axes, alpha=-1)
    # The Gram matrix is that of `scores` plus that of `rest`. The first acts only within the span
    # of `scores`, so a search that starts from that span need never multiply by it.
    start, triangle = _orthonormal(scores.double())
    if len(x) <= _MOST_GRAM_ROWS:
        products = gram(rest)
        multiply = lambda block: (products @ block.T).T  # noqa: E731
    else:
        multiply = lambda block: (rest @ (block @ rest).T).T  # noqa: E731
    found = _lanczos(multiply, start.float(), count, triangle @ triangle.T)
    if found is None:
        return None
    spreads, vectors = found.values.sqrt(), found.mixes.float() @ found.basis

    def lift(weights: Tensor) -> Tensor:
        mix = weights / spreads
        apart = mix @ found.mixes[:, :_BLOCK] @ triangle @ axes.double()
        return apart + ((mix @ vectors.double()).float() @ rest)

    return Components(vectors.T * spreads, lift)


def suits_lanczos(n: int, count: int) -> bool:
    """Whether a search for `count` of `n` eigenvectors is quicker than finding all."""
    return n >= max(1.3 * _first_size(count), 400)


def gram(x: Tensor) -> Tensor:
    """`x @ x.T`."""
    return mirror(add_gram(x.new_zeros(len(x), len(x)), x))


def add_gram(total: Tensor, x: Tensor) -> Tensor:
    """Add `x @ x.T` to the lower half of `total`. Torch has no such half product."""
    if len(x) <= _WHOLE_GRAM_ROWS or not x.is_cpu:
        return total.addmm_(x, x.T)
    half = len(x) // 32 * 16
    add_gram(total[:half, :half], x[:half])
    add_gram(total[half:, half:], x[half:])
    total[half:, :half].addmm_(x[half:], x[:half].T)
    return total


def mirror(total: Tensor) -> Tensor:
    """Fill in what `add_gram` left out."""
    if len(total) > _WHOLE_GRAM_ROWS and total.is_cpu:
        half = len(total) // 32 * 16
        mirror(total[:half, :half])
        mirror(total[half:, half:])
        total[:half, half:] = total[half:, :half].T
    return total


class _Ritz(NamedTuple):
    """Eigenpairs within a subspace. The vectors are `mixes @ basis`."""

    values: Tensor  # float64 [k], ascending
    mixes: Tensor  # float64 [k, size]
    basis: Tensor  # [size, n], orthonormal


def _lanczos(
    multiply: Callable[[Tensor], Tensor], start: Tensor, count: int, apart: Tensor | None = None
) -> _Ritz | None:
    """The top eigenpairs of a matrix that `multiply` applies to rows, or None if they stay unsure.

    `start` [block, n] is orthonormal. `apart` is a further term of the matrix, in that basis.
    """
    n, epsilon = start.shape[1], torch.finfo(start.dtype).eps
    most = min(3 * _first_size(count), int(0.8 * n)) // _BLOCK * _BLOCK
    basis = start.new_empty(most + _BLOCK, n)
    projected = start.new_zeros(most + _BLOCK, most + _BLOCK, dtype=torch.float64)  # lower half
    basis[:_BLOCK], noise = start, _noise(n, start)
    wanted, independence = min(_first_size(count), most), start.new_ones(())
    for size in range(_BLOCK, most + 1, _BLOCK):
        last, following = slice(size - _BLOCK, size), slice(size, size + _BLOCK)
        image, near = multiply(basis[last]), basis[max(size - 2 * _BLOCK, 0) : size]
        overlaps = image @ near.T
        # Once the matrix's range is used up, what is left is rounding, which may lie in that range.
        # As much noise again keeps the new vectors independent.
        jitter = noise.roll(size // _BLOCK, 1) * (epsilon * overlaps.norm() / n + 1e-18)
        block, first = _orthonormal(torch.addmm(image, overlaps, near, alpha=-1) + jitter)
        block = torch.addmm(block, block @ basis[:size].T, basis[:size], alpha=-1)
        basis[following], second = _orthonormal(block)
        independence = independence.minimum(second.diagonal().abs().min())
        projected[last, last], projected[following, last] = overlaps[:, -_BLOCK:], second @ first
        if size < wanted:
            continue
        wanted = min(int(size * _GROWTH) // _BLOCK * _BLOCK, most)
        matrix = projected[:size, :size].clone()
        rounding = epsilon * matrix.norm() / n
        if apart is not None:
            matrix[:_BLOCK, :_BLOCK] += apart
        values, mixes = torch.linalg.eigh(matrix)
        cut = size - (count if apart is not None else _n_kept(values, count))
        if cut == size:
            return None
        residuals = (projected[following, last] @ mixes[last]).norm(dim=0)
        rounding = rounding + epsilon * values[cut].abs().sqrt() if apart is not None else 0
        gaps = values[cut:, None] - values[:cut]
        beyond = values[cut:] - values[cut - _BLOCK]
        coupling = (residuals[cut:] / beyond)[:, None] * residuals[cut - _BLOCK : cut]
        unsure = (residuals[cut:] / beyond).norm()
        second_order = (coupling / gaps[:, -_BLOCK:]).norm()
        coarse = (rounding / gaps).norm()
        if not (independence > 0.01 and coarse < _MOST_ROTATION):
            return None
        if unsure + second_order < _MOST_ROTATION:
            return _Ritz(values[cut:], mixes.T[cut:], basis[:size])
    return None


def _first_size(count: int) -> int:
    return (int(_FIRST_SIZE * count) // _BLOCK + _EXTRA) * _BLOCK


def _n_kept(values: Tensor, count: int | None) -> int:
    real = int((values > _ROUNDING * values[-1].clamp(min=0)).sum())
    return min(real, count or real)


def _orthonormal(rows: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal basis of `rows`, and the triangle such that `rows` is `triangle.T @ basis`."""
    basis, triangle = torch.linalg.qr(rows.T)
    return basis.T, triangle


def _noise(n: int, like: Tensor) -> Tensor:
    """[block, n], the same on every device and in every run."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_BLOCK, n, generator=generator, dtype=torch.float32, device="cpu").to(like)
