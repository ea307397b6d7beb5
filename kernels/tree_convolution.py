"""A short causal convolution over a token tree, where a row's window holds its ancestors.

Each channel has its own `weight` [channels, width], whose last column is for the row itself. Before
the start of a sequence the input is zero.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels.tree_attention import all_to_device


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


def tree_lags(
    parents: np.ndarray, queries: np.ndarray, count: int, device: torch.device
) -> list[Lag]:
    """The queries' rows, their parents and so on: `count` lags in all."""
    arrays, rows = [], queries
    for _ in range(count):
        arrays += [np.where(rows < 0, queries, rows), np.flatnonzero(rows < 0)]
        rows = np.where(rows < 0, -1, parents[rows])
    tensors = all_to_device(arrays, np.int64, device)
    return [Lag(*pair) for pair in zip(tensors[::2], tensors[1::2], strict=True)]


def dense_lags(visible: Tensor, positions: Tensor, queries: Tensor, count: int) -> list[Lag]:
    """As `tree_lags`, made on the device from the mask [rows, rows]. They suit a CUDA graph."""
    distance = positions.index_select(0, queries)[:, None] - positions
    distance.masked_fill_(~visible.index_select(0, queries), -1)
    found = ((distance == lag).max(1) for lag in range(count))
    return [Lag(rows, ~present[:, None]) for present, rows in found]


def convolve(inputs: Iterable[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    """The output [rows, channels], from the input at each lag, the rows' own first."""
    own, *earlier = inputs
    taps = weight.T.float().contiguous()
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
    return convolve(reversed(window.unbind(1)), weight, bias)
