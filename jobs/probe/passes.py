"""Passes over blocks of vectors on a device, and the columns' statistics in each fold."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import cached_property
from threading import Event
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.parallel.devices import free_bytes
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.stats import Array

# Each call is one pass: each vector's span, and the vectors, as a NumPy or a SciPy sparse array.
Blocks: TypeAlias = Callable[[], Iterable[tuple[Array, Any]]]

EVERYTHING = -1  # as the fold to hold out: none
_HELD_SHARE = 4  # vectors may stay in this part of a device's free memory
_MOST_HELD_BYTES = {"cpu": 512 << 20, "cuda": 64 << 30}
_SPARSE_ENTRY_BYTES = 48  # a value and its indices, by row and by column
_FLOAT64_PIECE_CELLS, _FLOAT32_PIECE_CELLS, _FEWEST_PIECE_ROWS = 1 << 17, 1 << 21, 128
_CONSTANT = 1e-12  # a column whose spread is this share of its squares has only their rounding


class DeviceBlock(NamedTuple):
    """Vectors on a device. Sparse ones are kept by row and by column, for a product either way."""

    span: Tensor  # [rows]
    x: Tensor  # [rows, width]
    transposed: Tensor  # [width, rows]

    def times(self, weights: Tensor) -> Tensor:
        """Return the vectors' products [outputs, rows] with `weights` [outputs, width]."""
        return weights @ self.transposed if self.dense else (self.x @ weights.T).T

    def mix(self, shares: Tensor) -> Tensor:
        """Return the vectors' sums [outputs, width], weighted by `shares` [outputs, rows]."""
        return shares @ self.x if self.dense else (self.transposed @ shares.T).T

    @property
    def dense(self) -> bool:
        return self.x.layout == torch.strided

    def pieces(self, origin: Tensor | None = None) -> Iterator["DeviceBlock"]:
        """In float64, or else in float32 and less `origin` [width].

        On a CPU the pieces are small enough to stay cached from one product to the next.
        """
        if not self.dense:
            yield self
            return
        rows, width = self.x.shape
        cells = _FLOAT64_PIECE_CELLS if origin is None else _FLOAT32_PIECE_CELLS
        size = max(_FEWEST_PIECE_ROWS, cells // width) if self.x.is_cpu else rows
        for span, x in zip(self.span.split(size), self.x.split(size), strict=True):
            piece = x.double() if origin is None else (x - origin).float()
            yield DeviceBlock(span, piece, piece.T)


class Passes:
    """The blocks on a device. They stay there if it has room, and else are sent at every pass."""

    def __init__(self, blocks: Blocks, device: torch.device, stop: Event | None = None) -> None:
        self.blocks, self.device, self.stop = blocks, device, stop
        self._held: list[DeviceBlock] | None = None
        self._fits = True  # until a pass shows otherwise

    def __iter__(self) -> Iterator[DeviceBlock]:
        for block in self._sent() if self._held is None else self._held:
            check_stop(self.stop)
            yield block

    def _sent(self) -> Iterator[DeviceBlock]:
        held: list[DeviceBlock] = []
        size = 0
        for span, x in self.blocks():
            block = _to_device(span, x, self.device)
            size += block.x.nbytes if block.dense else _SPARSE_ENTRY_BYTES * x.nnz
            # Dense vectors on a CPU belong to the caller, who chose whether to hold them.
            copied = not (block.dense and block.x.is_cpu)
            self._fits = self._fits and copied and size <= self._room
            held = [*held, block] if self._fits else []
            yield block
        self._held = held if self._fits else None

    @cached_property
    def _room(self) -> int:
        return min(free_bytes(self.device) // _HELD_SHARE, _MOST_HELD_BYTES[self.device.type])


class ColumnStatistics(NamedTuple):
    """Each column's statistics over each fold's training vectors, in float64."""

    n: Tensor  # [folds]
    mean: Tensor  # [folds, width]
    scale: Tensor  # [folds, width]: one over the standard deviation, or 0 for a constant column

    @classmethod
    def from_sums(cls, n: Tensor, sums: Tensor, squares: Tensor, origin: Tensor | int) -> Self:
        """From the counts [folds, 1], and the sums and sums of squares of x − `origin`."""
        require_finite(squares)
        spread = squares - sums**2 / n
        scale = torch.where(spread > _CONSTANT * squares, (n / spread).sqrt(), 0)
        return cls(n[:, 0].clone(), sums / n + origin, scale)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def of(self, place: int) -> "ColumnStatistics":
        return ColumnStatistics(*(part[place : place + 1] for part in self))

    def rounded(self, dtype: torch.dtype) -> "ColumnStatistics":
        """With the mean that a subtraction in `dtype` really takes away."""
        return self._replace(mean=self.mean.to(dtype).double())

    def standardise(self, x: Tensor) -> Tensor:
        """In place, by the statistics of one fold."""
        return x.sub_(self.mean.to(x.dtype)).mul_(self.scale.to(x.dtype))

    def lift(self, weights: Tensor) -> Tensor:
        """Weights [folds, outputs, width + 1] on standardised vectors, as those on the vectors."""
        weight = weights[..., :-1] * self.scale[:, None]
        return torch.cat([weight, weights[..., -1:] - weight @ self.mean[..., None]], -1)

    def lower(self, gradient: Tensor) -> Tensor:
        """The chain rule through `lift`."""
        centred = gradient[..., :-1] - gradient[..., -1:] * self.mean[:, None]
        return torch.cat([centred * self.scale[:, None], gradient[..., -1:]], -1)


def training_mask(folds: Array, held_out: Sequence[int], device: torch.device) -> Tensor:
    """Whether each span trains the probe of each fold in `held_out`, [folds, spans]."""
    return torch.from_numpy(folds != np.array(held_out)[:, None]).to(device)


def column_statistics(passes: Iterable[DeviceBlock], training: Tensor) -> ColumnStatistics:
    """One pass. `training` is [folds, spans]."""
    n: Any = 0
    sums: Any = 0
    squares: Any = 0
    origin = None
    for piece in (piece for block in passes for piece in block.pieces()):
        mask = training[:, piece.span].double()
        if piece.dense:  # about one of the vectors, since a mean can dwarf its spread
            origin = piece.x[0] if origin is None else origin
            x = piece.x - origin
            sums, squares = sums + mask @ x, squares + mask @ x.square_()
        else:
            squared = piece._replace(transposed=piece.transposed * piece.transposed)
            sums, squares = sums + piece.mix(mask), squares + squared.mix(mask)
        n = n + mask.sum(1, keepdim=True)
    return ColumnStatistics.from_sums(n, sums, squares, 0 if origin is None else origin)


def require_finite(sums: Tensor) -> None:
    if not sums.isfinite().all():
        raise InputError("the probe's vectors are not all finite.")


def check_stop(stop: Event | None) -> None:
    """Ctrl-C reaches only the main thread, which sets `stop` to end the others."""
    if stop and stop.is_set():
        raise CancelledError


def by_fold(weights: Tensor, held_out: Sequence[int]) -> dict[int, Array]:
    """Weights [folds, outputs, width + 1] on a device, as each fold's [width + 1, outputs]."""
    return dict(zip(held_out, weights.mT.contiguous().cpu().numpy(), strict=True))


def _to_device(span: Array, x: Any, device: torch.device) -> DeviceBlock:
    spans = _tensor(span).to(device, torch.int64)
    if isinstance(x, np.ndarray):
        vectors = _tensor(x).to(device)
        return DeviceBlock(spans, vectors, vectors.T)
    return DeviceBlock(spans, _sparse_tensor(x, device), _sparse_tensor(x.T, device))


def _tensor(array: Array) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def _sparse_tensor(matrix: Any, device: torch.device) -> Tensor:
    """In float64, with its entries in the order of their rows."""
    rows = matrix.tocsr()
    parts = _tensor(rows.indptr), _tensor(rows.indices), _tensor(rows.data).double()
    with warnings.catch_warnings(action="ignore"):  # that the format is in beta
        host = torch.sparse_csr_tensor(*parts, rows.shape, device="cpu", check_invariants=False)
    # Only a CPU needs compressed rows to be quick. On a GPU, torch hands both forms to cuSPARSE.
    return host if device.type == "cpu" else host.to_sparse_coo().to(device)
