"""A tree's short convolution on a GPU: each program gathers the windows of a few rows, once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_ROWS, _BLOCK_CHANNELS = 16, 256


# It differs from call to call, and the kernel that was checked must be the one that runs.
@triton.jit(do_not_specialize=["n_queries"])
def convolve_rows(
    table_ptr,
    ancestors_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    n_queries,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    wanted, inside = index < n_queries, channels < CHANNELS
    out = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    if HAS_BIAS:
        out += tl.load(bias_ptr + channels, mask=inside, other=0.0).to(tl.float32)[None, :]
    for lag in tl.static_range(WIDTH):
        rows = tl.load(ancestors_ptr + index * WIDTH + lag, mask=wanted, other=-1)
        present = (rows >= 0)[:, None] & inside[None, :]
        x = tl.load(table_ptr + rows[:, None] * CHANNELS + channels, mask=present, other=0.0)
        tap = tl.load(weight_ptr + channels * WIDTH + (WIDTH - 1 - lag), mask=inside, other=0.0)
        out += x.to(tl.float32) * tap.to(tl.float32)[None, :]
    out_ptrs = out_ptr + index[:, None] * CHANNELS + channels
    tl.store(out_ptrs, out.to(out_ptr.dtype.element_ty), mask=wanted[:, None] & inside[None, :])


def launch(table: Tensor, ancestors: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The output [queries, channels], for int64 `ancestors` [queries, width] in `table`."""
    count, (channels, width) = len(ancestors), weight.shape
    out = table.new_empty(count, channels)
    with torch.cuda.device_of(table):
        convolve_rows[triton.cdiv(count, _BLOCK_ROWS), triton.cdiv(channels, _BLOCK_CHANNELS)](
            table.contiguous(),
            ancestors,
            weight.contiguous(),
            weight if bias is None else bias,  # without a bias it is never read
            out,
            count,
            CHANNELS=channels,
            WIDTH=width,
            HAS_BIAS=bias is not None,
            BLOCK_ROWS=_BLOCK_ROWS,
            BLOCK_CHANNELS=_BLOCK_CHANNELS,
        )
    return out
