"""A short causal convolution over a token tree, where a row's window holds its ancestors.

Each channel has its own `weight` [channels, width], whose last column is for the row itself. Before
the start of a sequence the input is zero.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels import checks
from tailrace.kernels.tree_attention import all_to_device, to_device

_CPU_BLOCK_ROWS = 64  # whose windows stay in the cache from the first product to the last


class Lag(NamedTuple):
    """For each query, its ancestor at one distance."""

    rows: Tensor  # [queries]; its own row where it has no such ancestor
    absent: Tensor  # those queries: their numbers, or a mask [queries, 1]

    def gather(self, table: Tensor) -> Tensor:
        earlier = table.index_select(0, self.rows)
        if self.absent.dtype == torch.bool:
            return earlier.masked_fill_(self.absent, 0)
        return earlier.index_fill_(0, self.absent, 0) if len(self.absent) else earlier


def parents_of(positions: np.ndarray) -> np.ndarray:
    """In depth-first order, a row's parent is the last row before it at the position before."""
    count = len(positions)
    order = positions.argsort(kind="stable")
    keys = positions.astype(np.int64) * count + np.arange(count)
    return np.where(positions > 0, order[keys[order].searchsorted(keys - count) - 1], -1)


@dataclass(frozen=True, kw_only=True, eq=False)
class ConvolutionLayout:
    """Which rows of a table are in each query's window. Many blocks use one."""

    parents: np.ndarray  # [rows], -1 at position 0
    queries: np.ndarray
    width: int
    device: torch.device

    @cached_property
    def _ancestors(self) -> np.ndarray:
        """[width, queries]: the queries' rows, their parents and so on, or -1 for none."""
        rows = [self.queries]
        while len(rows) < self.width:
            rows.append(np.where(rows[-1] < 0, -1, self.parents[rows[-1]]))
        return np.stack(rows)

    @cached_property
    def packed(self) -> Tensor:
        """The Triton kernel's view: [queries, width], with -1 before a sequence's start."""
        return to_device(np.ascontiguousarray(self._ancestors.T, np.int64), self.device)

    @cached_property
    def lags(self) -> list[Lag]:
        """The queries' own rows, their parents, and so on."""
        return self._lags(slice(None))

    @cached_property
    def blocks(self) -> list[tuple[slice, list[Lag]]]:
        """The same, for a few queries at a time."""
        starts = range(0, len(self.queries), _CPU_BLOCK_ROWS)
        spans = [slice(start, start + _CPU_BLOCK_ROWS) for start in starts]
        return [(span, self._lags(span)) for span in spans]

    def _lags(self, span: slice) -> list[Lag]:
        arrays = []
        for rows in self._ancestors[:, span]:
            arrays += [np.where(rows < 0, self.queries[span], rows), np.flatnonzero(rows < 0)]
        tensors = all_to_device(arrays, np.int64, self.device)
        return [Lag(*pair) for pair in zip(tensors[::2], tensors[1::2], strict=True)]


def tree_convolution(
    table: Tensor, layout: ConvolutionLayout, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """The output [queries, channels], from every row's input in `table` [rows, channels]."""
    needs_gradient = torch.is_grad_enabled() and (table.requires_grad or weight.requires_grad)
    if table.is_cuda and not needs_gradient and _kernel_passes(table, weight, bias):
        return by_triton(table, layout, weight, bias)
    taps = taps_of(weight)
    if table.is_cuda or needs_gradient:
        return convolve([lag.gather(table) for lag in layout.lags], taps, bias)
    out = table.new_empty(len(layout.queries), len(weight))
    for span, lags in layout.blocks:
        out[span] = convolve([lag.gather(table) for lag in lags], taps, bias)
    return out


def by_triton(
    table: Tensor, layout: ConvolutionLayout, weight: Tensor, bias: Tensor | None
) -> Tensor:
    from tailrace.kernels.tree_convolution_triton import launch

    return launch(table, layout.packed, weight, bias)


def _kernel_passes(table: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the Triton kernel for these sizes and precisions equals PyTorch on the device."""

    def trial() -> checks.Comparison:
        # A stem of 5 rows with branches of 7 and 7, so that no block of rows is whole.
        parents = np.array([*range(-1, 11), 4, *range(12, 18)])
        layout = ConvolutionLayout(
            parents=parents, queries=np.arange(1, 19), width=weight.shape[1], device=table.device
        )
        x = checks.noise(19, len(weight), like=table)
        w = checks.noise(*weight.shape, like=weight, seed=1)
        b = None if bias is None else checks.noise(len(weight), like=bias, seed=2)
        expected = convolve([lag.gather(x.float()) for lag in layout.lags], taps_of(w), b)
        return checks.Comparison(by_triton(x, layout, w, b), expected)

    variant = table.dtype, weight.dtype, *weight.shape, bias is not None and bias.dtype
    return checks.passes("tree convolution", table.device, trial, variant=variant)


def dense_lags(visible: Tensor, positions: Tensor, queries: Tensor, count: int) -> list[Lag]:
    """Lags that are made on the device, from the mask [rows, rows]. They suit a CUDA graph."""
    distance = positions.index_select(0, queries)[:, None] - positions
    distance.masked_fill_(~visible.index_select(0, queries), -1)
    found = ((distance == lag).max(1) for lag in range(count))
    return [Lag(rows, ~present[:, None]) for present, rows in found]


def taps_of(weight: Tensor) -> Tensor:
    """The weight as `convolve` takes it: [width, channels] in float32."""
    return weight.T.float().contiguous()


def convolve(inputs: Iterable[Tensor], taps: Tensor, bias: Tensor | None) -> Tensor:
    """The output [rows, channels], from the input at each lag, the rows' own first."""
    own, *earlier = inputs
    out = own * taps[-1] if bias is None else torch.addcmul(bias.float(), own, taps[-1])
    for lag, x in enumerate(earlier, 2):
        out.addcmul_(x, taps[-lag])
    return out.to(own.dtype)


def step(history: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Take one token `x` [sequences, channels] of each sequence.

    `history` [sequences, width - 1, channels] holds the inputs before it, the oldest first, and is
    changed in place.
    """
    window = torch.cat([history, x[:, None]], 1)
    history.copy_(window[:, 1:])
    return convolve(reversed(window.unbind(1)), taps_of(weight), bias)
