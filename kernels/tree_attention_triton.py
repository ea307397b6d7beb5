"""Tree attention on a GPU: one program a tile and head, with an online softmax over its keys."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


# These differ from call to call, and the kernel that was checked must be the one that runs.
@triton.jit(do_not_specialize=["n_queries", "window"])
def attend_tile(
    query_ptr,
    kv_ptr,
    out_ptr,
    query_rows_ptr,
    key_rows_ptr,
    offsets_ptr,
    ends_ptr,
    positions_ptr,
    n_queries,
    query_row_stride,
    query_head_stride,
    window,
    scale,
    softcap,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D_HEAD: tl.constexpr,
    CAPPED: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    head = tl.program_id(1)
    tile = tl.program_id(0) // (TILE // BLOCK_Q)
    index = tl.program_id(0).to(tl.int64) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    dims = tl.arange(0, BLOCK_D)
    wanted = (index < n_queries)[:, None] & (dims < D_HEAD)[None, :]
    rows = tl.load(query_rows_ptr + index, mask=index < n_queries, other=0)
    positions = tl.load(positions_ptr + rows)
    query_at = index[:, None] * query_row_stride + head.to(tl.int64) * query_head_stride
    query = tl.load(query_ptr + query_at + dims[None, :], mask=wanted, other=0.0)

    # Finite, so that a block in which a query sees no key gives exp(-inf) and not NaN.
    peak = tl.full([BLOCK_Q], -1e30, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    out = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    head_ptr = kv_ptr + head // (HEADS // KV_HEADS) * D_HEAD
    stop = tl.load(offsets_ptr + tile + 1)
    for start in range(tl.load(offsets_ptr + tile), stop, BLOCK_K):
        slots = start + tl.arange(0, BLOCK_K)
        key_rows = tl.load(key_rows_ptr + slots, mask=slots < stop, other=0)
        ends = tl.load(ends_ptr + key_rows, mask=slots < stop, other=0)
        key_positions = tl.load(positions_ptr + key_rows)
        key_ptrs = head_ptr + key_rows.to(tl.int64)[:, None] * (2 * KV_HEADS * D_HEAD) + dims
        present = (slots < stop)[:, None] & (dims < D_HEAD)[None, :]
        keys = tl.load(key_ptrs, mask=present, other=0.0)
        logits = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if CAPPED:
            logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)  # tanh
        visible = (key_rows[None, :] <= rows[:, None]) & (rows[:, None] < ends[None, :])
        visible &= positions[:, None] - key_positions[None, :] < window
        logits = tl.where(visible, logits, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights = tl.exp(logits - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        values = tl.load(key_ptrs + KV_HEADS * D_HEAD, mask=present, other=0.0)
        out = tl.dot(weights.to(values.dtype), values, out * decay[:, None], input_precision="ieee")
        peak = new_peak

    out /= tl.where(index < n_queries, total, 1.0)[:, None]
    out_at = (index[:, None] * HEADS + head) * D_HEAD + dims[None, :]
    tl.store(out_ptr + out_at, out.to(out_ptr.dtype.element_ty), mask=wanted)


def settings(
    heads: int, kv_heads: int, d_head: int, dtype: torch.dtype, tile: int
) -> dict[str, Any]:
    """Block sizes that fit in registers. Float32 products do not run on the matrix units."""
    wide, single = d_head > 128, dtype == torch.float32
    return {
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "D_HEAD": d_head,
        "TILE": tile,
        "BLOCK_Q": 16 if single else 32 if wide else tile,
        "BLOCK_K": 16 if single else 32,
        "BLOCK_D": max(16, triton.next_power_of_2(d_head)),
        "num_warps": 8 if wide or single else 4,
        "num_stages": 2,
    }


def launch(
    query: Tensor,
    kv: Tensor,
    packed: Sequence[Tensor],
    tile: int,
    window: int,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """Attention for `query` [queries, heads, d_head], from a layout packed in tiles of `tile`."""
    if query.stride(2) != 1:
        query = query.contiguous()
    count, heads, d_head = query.shape
    out = query.new_empty(query.shape)
    options = settings(heads, kv.shape[2], d_head, query.dtype, tile)
    with torch.cuda.device_of(query):
        attend_tile[triton.cdiv(count, options["BLOCK_Q"]), heads](
            query,
            kv.contiguous(),
            out,
            *packed,
            count,
            query.stride(0),
            query.stride(1),
            window,
            scale,
            softcap or 1.0,
            CAPPED=softcap is not None,
            **options,
        )
    return out
