"""Tree attention on a GPU: one program a tile and head, with an online softmax over its keys."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.attention_call import AttentionCall


# It differs from call to call, and the kernel that was checked must be the one that runs.
@triton.jit(do_not_specialize=["n_queries"])
def attend_tile(
    query_ptr,
    kv_ptr,
    out_ptr,
    sinks_ptr,
    query_rows_ptr,
    firsts_ptr,
    key_rows_ptr,
    spans_ptr,
    ends_ptr,
    positions_ptr,
    n_queries,
    query_row_stride,
    query_head_stride,
    scale,
    softcap,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D_KEY: tl.constexpr,
    D_VALUE: tl.constexpr,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
):
    head = tl.program_id(1)
    tile = tl.program_id(0) // (TILE // BLOCK_Q)
    index = tl.program_id(0).to(tl.int64) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    key_dims, value_dims = tl.arange(0, BLOCK_KEY), tl.arange(0, BLOCK_VALUE)
    in_key, in_value = (key_dims < D_KEY)[None, :], (value_dims < D_VALUE)[None, :]
    wanted = (index < n_queries)[:, None]
    rows = tl.load(query_rows_ptr + index, mask=index < n_queries, other=0)
    firsts = tl.load(firsts_ptr + index, mask=index < n_queries, other=0)
    query_at = index[:, None] * query_row_stride + head.to(tl.int64) * query_head_stride
    query = tl.load(query_ptr + query_at + key_dims[None, :], mask=wanted & in_key, other=0.0)

    # Finite, so that a block in which a query sees no key gives exp(-inf) and not NaN.
    peak = tl.full([BLOCK_Q], -1e30, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    if SINKS:  # as if each query had seen one key already, whose value is zero
        peak = tl.maximum(peak, tl.load(sinks_ptr + head).to(tl.float32))
        total += 1.0
    out = tl.zeros([BLOCK_Q, BLOCK_VALUE], tl.float32)
    head_ptr = kv_ptr + head // (HEADS // KV_HEADS) * (D_KEY + D_VALUE)
    stop = tl.load(spans_ptr + 2 * tile + 1)
    for start in range(tl.load(spans_ptr + 2 * tile), stop, BLOCK_K):
        slots = start + tl.arange(0, BLOCK_K)
        key_rows = tl.load(key_rows_ptr + slots, mask=slots < stop, other=0)
        ends = tl.load(ends_ptr + key_rows, mask=slots < stop, other=0)
        key_positions = tl.load(positions_ptr + key_rows)
        row_ptrs = head_ptr + key_rows.to(tl.int64)[:, None] * (KV_HEADS * (D_KEY + D_VALUE))
        present = (slots < stop)[:, None]
        keys = tl.load(row_ptrs + key_dims, mask=present & in_key, other=0.0)
        logits = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if CAPPED:
            logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)  # tanh
        visible = (key_rows[None, :] <= rows[:, None]) & (rows[:, None] < ends[None, :])
        visible &= key_positions[None, :] >= firsts[:, None]
        logits = tl.where(visible, logits, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights = tl.exp(logits - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        values = tl.load(row_ptrs + D_KEY + value_dims, mask=present & in_value, other=0.0)
        out = tl.dot(weights.to(values.dtype), values, out * decay[:, None], input_precision="ieee")
        peak = new_peak

    out /= tl.where(index < n_queries, total, 1.0)[:, None]
    out_at = (index[:, None] * HEADS + head) * D_VALUE + value_dims[None, :]
    tl.store(out_ptr + out_at, out.to(out_ptr.dtype.element_ty), mask=wanted & in_value)


def settings(query: Tensor, kv: Tensor, tile: int) -> dict[str, Any]:
    """Block sizes that fit in registers. Float32 products do not run on the matrix units."""
    _, heads, d_key = query.shape
    d_value = kv.shape[2] - d_key
    wide = max(d_key, d_value) > 128
    smallest = query.dtype == torch.float32 or max(d_key, d_value) > 256
    return {
        "HEADS": heads,
        "KV_HEADS": kv.shape[1],
        "D_KEY": d_key,
        "D_VALUE": d_value,
        "TILE": tile,
        "BLOCK_Q": 16 if smallest else 32 if wide else tile,
        "BLOCK_K": 16 if smallest else 32,
        "BLOCK_KEY": max(16, triton.next_power_of_2(d_key)),
        "BLOCK_VALUE": max(16, triton.next_power_of_2(d_value)),
        "num_warps": 8 if wide or smallest else 4,
        "num_stages": 2,
    }


def launch(
    query: Tensor, kv: Tensor, packed: Sequence[Tensor], tile: int, call: AttentionCall
) -> Tensor:
    """Attention for `query` [queries, heads, d_key], from a layout packed in tiles of `tile`."""
    if query.stride(2) != 1:
        query = query.contiguous()
    count, heads, _ = query.shape
    options = settings(query, kv, tile)
    out = query.new_empty(count, heads, options["D_VALUE"])
    with torch.cuda.device_of(query):
        attend_tile[triton.cdiv(count, options["BLOCK_Q"]), heads](
            query,
            kv.contiguous(),
            out,
            out if call.sinks is None else call.sinks.float(),  # without sinks it is never read
            *packed,
            count,
            query.stride(0),
            query.stride(1),
            call.scale,
            call.softcap or 1.0,
            CAPPED=call.softcap is not None,
            SINKS=call.sinks is not None,
            **options,
        )
    return out
