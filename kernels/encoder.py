"""Sparse encoding: matrix multiply, bias, activation and selection, with no dense code in memory.

This file has the reference, the blocked PyTorch path and the choice between that and Triton.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.kernels.linear import linear

Array: TypeAlias = NDArray[Any]

# One block of pre-activations is 8 MiB: selection reads it from the cache that the multiply
# left it in, and the multiply is still large enough to run at full rate.
BLOCK_ROWS, BLOCK_ELEMENTS = 512, 1 << 21


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """A latent's value is (x · weight) × gain + bias. It is active if it passes the selection.

    The selection is `threshold` (0 for ReLU), or `k`: the k largest, or with `grouped` the largest
    of each of k runs of latents. A value of 0 or less is never active.
    """

    weight: Tensor  # [n_latents, d_model], contiguous
    bias: Tensor  # float32 [n_latents]
    gain: Tensor | None = None  # float32 [n_latents]; apart from `weight`, which it would round
    threshold: Tensor | None = None  # float32 [n_latents], none below 0
    k: int | None = None
    grouped: bool = False

    def __post_init__(self) -> None:
        if (self.k is None) == (self.threshold is None):
            raise ValueError("an encoder has either k or a threshold")
        if self.k is not None and not 1 <= self.k <= len(self.weight):
            raise ValueError(f"k must be from 1 to {len(self.weight)}, not {self.k}")

    def check(self, x: Tensor) -> None:
        if x.ndim != 2 or x.shape[1] != self.weight.shape[1] or x.device != self.weight.device:
            raise ValueError(
                f"expected [rows, {self.weight.shape[1]}] on {self.weight.device}, "
                f"not {list(x.shape)} on {x.device}"
            )


def reference(x: Tensor, encoder: Encoder) -> Tensor:
    """The dense code [rows, n_latents], in float32 or wider."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    values = x.to(dtype) @ encoder.weight.to(dtype).T
    values = (values if encoder.gain is None else values * encoder.gain) + encoder.bias
    if encoder.k is None:
        assert encoder.threshold is not None
        return values * (values > encoder.threshold)
    groups = values.unflatten(1, (encoder.k if encoder.grouped else 1, -1))
    best, where = groups.topk(1 if encoder.grouped else encoder.k)
    return torch.zeros_like(groups).scatter(2, where, best.relu()).flatten(1)


@torch.no_grad()
def encode(x: Tensor, encoder: Encoder) -> Tensor:
    """The code of `x` [rows, d_model]: a coalesced sparse float32 [rows, n_latents], no zeros."""
    encoder.check(x)
    n_latents = len(encoder.weight)
    if encoder.k is not None:
        values, latents = top_k(x, encoder)
        latents, order = latents.sort()
        values = values.gather(1, order)
        rows, slots = values.nonzero().unbind(1)
        latents, values = latents[rows, slots], values[rows, slots]
    else:
        keys, values = _above(x, encoder)
        rows, latents = keys // n_latents, keys % n_latents
    return torch.sparse_coo_tensor(
        torch.stack([rows, latents]),
        values,
        (len(x), n_latents),
        is_coalesced=True,
        check_invariants=False,
    )


@torch.no_grad()
def top_k(x: Tensor, encoder: Encoder) -> tuple[Tensor, Tensor]:
    """Float32 values and their latents, [rows, k] each, in no order. Never waits for a GPU.

    A row with fewer than k positive values is filled up with zeros.
    """
    encoder.check(x)
    assert encoder.k is not None
    values = x.new_empty(len(x), encoder.k, dtype=torch.float32)
    latents = torch.empty_like(values, dtype=torch.int64)
    if _fuses(x) and not encoder.grouped:
        from tailrace.kernels import encoder_triton

        encoder_triton.top_k(x, encoder, values, latents)
        return values, latents
    select = _group_maxima if encoder.grouped else _largest
    for start in range(0, len(x), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        values[rows], latents[rows] = select(x[rows], encoder, encoder.k)
    return values.relu_(), latents


def _fuses(x: Tensor) -> bool:
    return x.is_cuda


def _above(x: Tensor, encoder: Encoder) -> tuple[Tensor, Tensor]:
    """row × n_latents + latent, ascending, and the value, of everything above the threshold."""
    found = [(x.new_empty(0, dtype=torch.int64), x.new_empty(0, dtype=torch.float32))]
    if _fuses(x):
        from tailrace.kernels import encoder_triton

        found += encoder_triton.above(x, encoder)
    else:
        for start in range(0, len(x), BLOCK_ROWS):
            keys, values = _above_block(x[start : start + BLOCK_ROWS], encoder)
            found.append((keys + start * len(encoder.weight), values))
    return torch.cat([keys for keys, _ in found]), torch.cat([values for _, values in found])


def _blocks(x: Tensor, encoder: Encoder, multiple: int = 1) -> Iterator[tuple[int, Tensor]]:
    """The first latent and the values [rows, width] of each run of latents."""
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


def _passing(first: int, block: Tensor, bar: Array) -> tuple[Array, Array, Array]:
    """The rows, latents and values above `bar`. NumPy finds them several times as fast as torch."""
    values = block.numpy()
    found = np.flatnonzero(values > bar)
    rows, columns = np.divmod(found, values.shape[1])
    return rows, columns + first, values.ravel()[found]


def _by_row(found: list[tuple[Array, Array, Array]]) -> tuple[Array, Array, Array]:
    rows, latents, values = map(np.concatenate, zip(*found, strict=True))
    order = rows.astype(np.int16).argsort(kind="stable")  # for 16 bits, a radix sort
    return rows[order], latents[order], values[order]


def _above_block(x: Tensor, encoder: Encoder) -> tuple[Tensor, Tensor]:
    assert encoder.threshold is not None
    bar = encoder.threshold.numpy()
    rows, latents, values = _by_row(
        [_passing(i, block, bar[i : i + block.shape[1]]) for i, block in _blocks(x, encoder)]
    )
    return torch.from_numpy(rows * len(bar) + latents), torch.from_numpy(values)


def _largest(x: Tensor, encoder: Encoder, k: int) -> tuple[Tensor, Tensor]:
    """Keep what beats a rising lower bound on each row's kth value, and rank only that."""
    best, found = np.zeros((len(x), k), np.float32), []  # k values of each row, the least first
    for first, block in _blocks(x, encoder):
        # The maxima of groups are values too, so they give a bound, for a fraction of the work.
        size = math.gcd(block.shape[1], 8 if block.shape[1] >= 16 * k else 2)
        maxima = block.unflatten(1, (size, -1)).amax(1).numpy()
        before = best[:, :1]
        best = np.partition(np.hstack([best, maxima]), -k)[:, -k:]
        # A value equal to the new bound may be needed. One equal to the old bound is a spare tie.
        found.append(_passing(first, block, np.maximum(before, np.nextafter(best[:, :1], 0))))
    needed = [part[2] >= best[part[0], 0] for part in found]
    rows, latents, values = _by_row(
        [(r[keep], i[keep], v[keep]) for (r, i, v), keep in zip(found, needed, strict=True)]
    )
    counts = np.bincount(rows, minlength=len(x))
    filled = np.arange(max(k, counts.max())) < counts[:, None]
    listed, names = np.zeros(filled.shape, np.float32), np.zeros(filled.shape, np.int64)
    listed[filled], names[filled] = values, latents
    top, where = torch.from_numpy(listed).topk(k, sorted=False)
    return top, torch.from_numpy(names).gather(1, where)


def _group_maxima(x: Tensor, encoder: Encoder, k: int) -> tuple[Tensor, Tensor]:
    size = len(encoder.weight) // k
    best = [block.unflatten(1, (-1, size)).max(2) for _, block in _blocks(x, encoder, size)]
    firsts = torch.arange(k, device=x.device) * size
    return torch.cat([b.values for b in best], 1), torch.cat([b.indices for b in best], 1) + firsts
