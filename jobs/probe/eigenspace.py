"""The span of a scatter matrix's top eigenvectors, as exactly as a probe needs it.

A full decomposition takes time in n³, and most of it goes on eigenvectors that are dropped. Block
Lanczos finds a subspace, of two to four times the number kept, that holds them all, and only that
subspace is decomposed.

Float32 halves the time, but is too coarse as it stands. On templated text the eigenvalues at the
cut can be a millionth of the first, float32 keeps other components than float64, and probabilities
move by several points. So each float32 step is arranged to round at the scale of the cut, and its
error is estimated. Where that is too large, as when the matrix has a low rank, float64 is used.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Of the kept span, in radians. It moves a probability by about a tenth as much.
_MOST_ROTATION = 2e-3
_ROUNDING = 64 * torch.finfo(torch.float64).eps  # an eigenvalue below this share of the first
_FLOAT32_EPSILON = torch.finfo(torch.float32).eps
_FEWEST_FOR_FLOAT32 = 200  # rows of a matrix. Below this, a decomposition takes no time
# Smaller blocks need a smaller subspace, but read the matrix more often, which suits a cached one.
_SMALL_BLOCK, _LARGE_BLOCK, _CACHED_ROWS = 16, 32, 1200
_PROMISING_REACH, _DISTANT_REACH = 5e-5, 0.03  # see `_Forecast`
_LEAST_FLOAT32_EIGENVALUE = 1e-4  # of standardised vectors, whose entries are rounded too
_LEAST_INDEPENDENCE = 0.01
_ONE_EIGENVALUE = 1e-3  # relative
_EVEN_SPECTRUM = 60  # float32 takes a matrix as it is, if its norm is at most this times the cut


class Eigenspace(NamedTuple):
    """A basis of the top eigenvectors' span. It is near them, the largest first."""

    vectors: Tensor  # float64 [k, n], orthonormal
    scatter: Tensor  # float64 [k, k]: the matrix in that basis, so nearly diagonal


class KrylovSpace(NamedTuple):
    basis: Tensor  # [size, n], orthonormal. It begins with the block that the search started from
    top: Eigenspace  # in that basis


def top_eigenspace(matrix: Tensor, count: int | None, *, quick: bool = True) -> Eigenspace:
    """Of a float64 matrix's largest `count` eigenvalues, or all, less any that are only rounding.

    With `quick`, the vectors may be only as exact as float32.
    """
    if count and suits_lanczos(len(matrix), count):
        # Two steps of the power method find the largest directions, which float32 must not see.
        start = orthonormal(orthonormal(noise(matrix) @ matrix).basis @ matrix).basis
        found = None
        if quick:
            apart = start @ matrix @ start.T
            rest = torch.addmm(matrix, start.T, apart @ start, alpha=-1).float()
            found = lanczos(lambda block: block @ rest, start.float(), count, apart)
        if found := found or lanczos(lambda block: block @ matrix, start, count):
            vectors = found.top.vectors.to(found.basis.dtype) @ found.basis
            return Eigenspace(vectors.double(), found.top.scatter)
    return _decompose(matrix, count).top


def suits_lanczos(n: int, count: int) -> bool:
    """Whether a search for `count` of `n` eigenvectors is quicker than finding all."""
    return n >= 2 * count + 200


def lanczos(
    multiply: Callable[[Tensor], Tensor], start: Tensor, count: int, apart: Tensor | None = None
) -> KrylovSpace | None:
    """The top `count` of a matrix, or None if they cannot be found exactly enough in this way.

    Args:
        multiply: Multiplies rows [block, n] by the matrix, in the type of `start`.
        start: The first block [block, n], orthonormal.
        apart: One more term of the matrix, in float64 and in the basis `start`. It acts only
            within that block's span, so the search need never multiply by it.
    """
    block, n = start.shape
    search = _Search(multiply, start, most=min(6 * count + 512, n - block))
    next_look = count + 6 * block
    while search.grow():
        if search.size < next_look:
            continue
        forecast, is_spent = search.forecast(count)
        if is_spent and start.dtype == torch.float32:
            return None
        if forecast > _PROMISING_REACH and not is_spent:
            next_look = search.size + (3 * block if forecast > _DISTANT_REACH else block)
            continue
        matrix = search.projected()
        rounding = _FLOAT32_EPSILON * matrix.norm() / n
        if apart is not None:
            matrix[:block, :block] += apart
        found = _decompose(matrix, count)
        if not search.can_find(found):
            return None
        if start.dtype == torch.float32 and not _survives_float32(found, count, rounding):
            return None
        if search.rotation(found) < _MOST_ROTATION:
            return KrylovSpace(search.basis[: search.size], found.top)
        next_look = search.size + 3 * block
    return None


class _Decomposition(NamedTuple):
    top: Eigenspace
    values: Tensor  # of the kept vectors, descending
    dropped: Tensor  # [n - k, n]: the other eigenvectors
    gaps: Tensor  # [k, n - k]: from each kept eigenvalue to each dropped one


def _survives_float32(found: _Decomposition, count: int, rounding: Tensor) -> bool:
    """To first order, a kept vector turns towards a dropped one by their coupling over their gap.

    The coupling is the `rounding` of the matrix's entries, plus that of the standardised vectors.
    """
    coupling = rounding + _FLOAT32_EPSILON * found.values[-1].sqrt()
    return len(found.values) == count and bool((coupling / found.gaps).norm() < _MOST_ROTATION)


class _Forecast(NamedTuple):
    """What a decomposition would find, at almost no cost."""

    reach: float  # about how far the last kept vector reaches into the last block
    is_spent: bool  # whether all that is left to find is rounding error


class _Search:
    """An orthonormal basis of a Krylov subspace, in which the matrix is block tridiagonal."""

    def __init__(self, multiply: Callable[[Tensor], Tensor], start: Tensor, most: int) -> None:
        self.multiply, self.block, self.most, self.size = multiply, len(start), most, 0
        self.basis = start.new_empty(most + self.block, start.shape[1])
        self.basis[: self.block] = start
        self._independence = start.new_ones(())  # the least share of a vector that was new
        self._diagonal: list[Tensor] = []
        self._couplings: list[Tensor] = []
        self._noise = noise(start.T) * (torch.finfo(start.dtype).eps / start.shape[1])

    def grow(self) -> bool:
        """Add a block, if there is room."""
        block, size = self.block, self.size + self.block
        if size > self.most:
            return False
        basis, self.size = self.basis[:size], size
        image, near = self.multiply(basis[-block:]), basis[-2 * block :]
        overlaps = image @ near.T
        image = torch.addmm(image, overlaps, near, alpha=-1)
        # Once the matrix's range is used up, what is left is rounding, which may lie in that range.
        # As much noise again keeps the new vectors independent.
        first = orthonormal(image.addcmul_(self._noise.roll(size // block, 1), overlaps.norm()))
        second = orthonormal(torch.addmm(first.basis, first.basis @ basis.T, basis, alpha=-1))
        self.basis[size : size + block] = second.basis
        self._independence = self._independence.minimum(second.triangle.diagonal().abs().min())
        self._diagonal.append(overlaps[:, -block:])
        self._couplings.append(second.triangle @ first.triangle)
        return True

    def projected(self) -> Tensor:
        """The matrix in the basis so far, in float64."""
        blocks = torch.stack(self._diagonal).double()
        matrix: Tensor = torch.block_diag(*(blocks + blocks.mT) / 2)
        couplings = torch.block_diag(*self._couplings[:-1])
        matrix[self.block :, : -self.block] += couplings
        matrix[: -self.block, self.block :] += couplings.T
        return matrix

    def forecast(self, count: int) -> _Forecast:
        """It takes each block for one number, so that an eigenvector stands for a block of them."""
        blocks = torch.stack([*self._diagonal, *self._couplings[:-1]])
        numbers = blocks.diagonal(dim1=1, dim2=2).abs().mean(1).cpu().double()
        diagonal, couplings = numbers.tensor_split([len(self._diagonal)])
        vectors = torch.linalg.eigh(diagonal.diag() + couplings.diag(-1)).eigenvectors
        floor = 64 * torch.finfo(blocks.dtype).eps * float(diagonal.max())
        if blocks.dtype == torch.float32:
            floor += _LEAST_FLOAT32_EIGENVALUE
        reach = abs(float(vectors[-1, -1 - count // self.block]))
        return _Forecast(reach, is_spent=float(diagonal[-1]) <= floor)

    def can_find(self, found: _Decomposition) -> bool:
        """Whether the basis is sound, and no eigenvalue has more vectors than a block can find."""
        values, block = found.values, self.block
        repeated = values[: 1 - block] < values[block - 1 :] * (1 + _ONE_EIGENVALUE)
        sound = self._independence > _LEAST_INDEPENDENCE
        return len(values) > 0 and bool(sound & ~repeated.any())

    def rotation(self, found: _Decomposition) -> float:
        """About how far the kept span is from the true one.

        A vector is as far out as it reaches into the last block. That also couples it to the
        dropped vectors that are next to it, through their residuals.
        """
        block = self.block
        reach = found.top.vectors[:, -block:].norm(dim=1)
        residuals = (found.dropped[:block, -block:] @ self._couplings[-1].double().T).norm(dim=1)
        return float(reach.norm() + (reach[:, None] * residuals / found.gaps[:, :block]).norm())


def _decompose(matrix: Tensor, count: int | None) -> _Decomposition:
    large = len(matrix) >= _FEWEST_FOR_FLOAT32
    if large and count and count < len(matrix) and (found := _decompose_quickly(matrix, count)):
        return found
    values, vectors = torch.linalg.eigh(matrix)
    values, vectors = values.flip(0), vectors.T.flip(0)
    real = int((values > _ROUNDING * values[0].clamp(min=0)).sum())
    k = min(real, count or real)
    top = Eigenspace(vectors[:k], values[:k].diag())
    return _Decomposition(top, values[:k], vectors[k:], values[:k, None] - values[k:])


def _decompose_quickly(matrix: Tensor, count: int) -> _Decomposition | None:
    """In float32, or None if that may have turned the kept span too far.

    A decomposition is rounded at the scale of the matrix's norm. The inverse of the matrix plus a
    shift has the same eigenvectors and, if the shift is near the cut, a norm that is near it too.
    """
    n, floor = len(matrix), _ROUNDING * matrix.trace()
    # A pivot is what the columns before it leave of one's variance: near the eigenvalue there.
    corner = matrix[:count, :count].clone()
    corner.diagonal().add_(floor)
    shift = torch.linalg.cholesky_ex(corner).L.diagonal()[-_SMALL_BLOCK:].median().square()
    if not shift > n * floor:
        return None
    if is_even := bool(matrix.norm() < _EVEN_SPECTRUM * shift):
        rising = -matrix
    else:
        shifted = matrix / shift
        shifted.diagonal().add_(1)
        rising = torch.cholesky_inverse(torch.linalg.cholesky_ex(shifted).L)
    found, vectors = torch.linalg.eigh(rising.float())
    coupling = 8 * _FLOAT32_EPSILON * found.abs().max() / n**0.5
    if not (coupling / (found[count:, None] - found[:count])).norm() < _MOST_ROTATION:
        return None
    kept, dropped = vectors.T.double().split([count, n - count])
    top = Eigenspace(kept, kept @ matrix @ kept.T)
    values = top.scatter.diagonal().sort(descending=True).values
    others = -found[count:] if is_even else shift / found[count:] - shift
    return _Decomposition(top, values, dropped, values[:, None] - others)


class Orthonormal(NamedTuple):
    """Some rows, as `triangle.T @ basis`."""

    basis: Tensor
    triangle: Tensor


def orthonormal(rows: Tensor) -> Orthonormal:
    basis, triangle = torch.linalg.qr(rows.T)
    return Orthonormal(basis.T, triangle)


def noise(like: Tensor) -> Tensor:
    """A block of rows to multiply `like` by, the same on every device and in every run."""
    block = _SMALL_BLOCK if len(like) <= _CACHED_ROWS else _LARGE_BLOCK
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(block, len(like), generator=generator, dtype=torch.float32, device="cpu")
    return rows.to(like)
