"""Decode attention on a GPU: one program for each row, key head and part of the row's keys.

The query heads that share a key head are the rows of one product, so each key is read once. With
few rows, their keys are split among more programs, and a second kernel merges the parts.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

MOST_PARTS = 16
_PROGRAMS_WANTED = 512  # about four for each of an H100's multiprocessors


# These differ from call to call, and the kernel that was checked must be the one that runs.
@triton.jit(
    do_not_specialize=["table_width", "n_parts"],
    do_not_specialize_on_alignment=["firsts_ptr", "lasts_ptr"],
)
def attend_part(
    query_ptr,
    keys_ptr,
    values_ptr,
    parts_ptr,
    log_sums_ptr,
    tables_ptr,
    firsts_ptr,
    lasts_ptr,
    table_width,
    n_parts,
    query_row_stride,
    query_head_stride,
    key_slot_stride,
    key_head_stride,
    value_slot_stride,
    value_head_stride,
    scale,
    softcap,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D_KEY: tl.constexpr,
    D_VALUE: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_D_KEY: tl.constexpr,
    BLOCK_D_VALUE: tl.constexpr,
):
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(2)
    kv_head = tl.program_id(1) // tl.cdiv(GROUP, BLOCK_GROUP)
    members = tl.program_id(1) % tl.cdiv(GROUP, BLOCK_GROUP) * BLOCK_GROUP
    members += tl.arange(0, BLOCK_GROUP)
    heads, is_head = kv_head * GROUP + members, members < GROUP
    key_dims, value_dims = tl.arange(0, BLOCK_D_KEY), tl.arange(0, BLOCK_D_VALUE)
    in_key, in_value = (key_dims < D_KEY)[None, :], (value_dims < D_VALUE)[None, :]
    query_at = row * query_row_stride + heads[:, None] * query_head_stride + key_dims[None, :]
    query = tl.load(query_ptr + query_at, mask=is_head[:, None] & in_key, other=0.0)

    first = tl.load(firsts_ptr + row).to(tl.int32)
    end = tl.load(lasts_ptr + row).to(tl.int32) + 1
    length = tl.cdiv(tl.cdiv(end - first, n_parts), BLOCK_KEYS) * BLOCK_KEYS
    first += part * length
    end = tl.minimum(end, first + length)
    table_ptr = tables_ptr + row * table_width
    keys_ptr += kv_head * key_head_stride
    values_ptr += kv_head * value_head_stride

    # Finite, so that a part with no keys weighs nothing, and gives no NaN.
    peak = tl.full([BLOCK_GROUP], -1e30, tl.float32)
    total = tl.zeros([BLOCK_GROUP], tl.float32)
    out = tl.zeros([BLOCK_GROUP, BLOCK_D_VALUE], tl.float32)
    for start in range(first, end, BLOCK_KEYS):
        positions = start + tl.arange(0, BLOCK_KEYS)
        seen = positions < end
        # int64: a slot times its stride passes 2**31 in a pool of a few gigabytes.
        slots = tl.load(table_ptr + positions, mask=seen, other=0).to(tl.int64)[:, None]
        key_ptrs = keys_ptr + slots * key_slot_stride + key_dims[None, :]
        keys = tl.load(key_ptrs, mask=seen[:, None] & in_key, other=0.0)
        logits = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if CAPPED:
            logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)  # tanh
        logits = tl.where(seen[None, :], logits, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights = tl.exp(logits - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        value_ptrs = values_ptr + slots * value_slot_stride + value_dims[None, :]
        values = tl.load(value_ptrs, mask=seen[:, None] & in_value, other=0.0)
        out = tl.dot(weights.to(values.dtype), values, out * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(first < end, total, 1.0)
    places = (row * HEADS + heads) * n_parts + part
    tl.store(log_sums_ptr + places, peak + tl.log(total), mask=is_head)
    part_ptrs = parts_ptr + places[:, None] * D_VALUE + value_dims[None, :]
    tl.store(part_ptrs, out / total[:, None], mask=is_head[:, None] & in_value)


@triton.jit(do_not_specialize=["n_parts"], do_not_specialize_on_alignment=["sinks_ptr"])
def merge_parts(
    parts_ptr,
    log_sums_ptr,
    sinks_ptr,
    out_ptr,
    n_parts,
    HEADS: tl.constexpr,
    D_VALUE: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_D_VALUE: tl.constexpr,
):
    query = tl.program_id(0).to(tl.int64)  # one head of one row
    numbers, dims = tl.arange(0, BLOCK_PARTS), tl.arange(0, BLOCK_D_VALUE)
    places, is_part = query * n_parts + numbers, numbers < n_parts
    log_sums = tl.load(log_sums_ptr + places, mask=is_part, other=-float("inf"))
    peak = tl.max(log_sums, 0)
    weights = tl.exp(log_sums - peak)
    total = tl.sum(weights, 0)
    if HAS_SINKS:  # if this overflows, the sink rightly takes everything
        total += tl.exp(tl.load(sinks_ptr + query % HEADS).to(tl.float32) - peak)
    present = is_part[:, None] & (dims < D_VALUE)[None, :]
    parts = tl.load(parts_ptr + places[:, None] * D_VALUE + dims[None, :], mask=present, other=0.0)
    out = tl.sum(parts * weights[:, None], 0) / total
    out_ptrs = out_ptr + query * D_VALUE + dims
    tl.store(out_ptrs, out.to(out_ptr.dtype.element_ty), mask=dims < D_VALUE)


def settings(query: Tensor, values: Tensor) -> dict[str, Any]:
    """Block sizes that fit in registers. Float32 products do not run on the matrix units."""
    (heads, d_key), (kv_heads, d_value) = query.shape[1:], values.shape[1:]
    wide, single = max(d_key, d_value) > 128, query.dtype == torch.float32
    return {
        "HEADS": heads,
        "GROUP": heads // kv_heads,
        "D_KEY": d_key,
        "D_VALUE": d_value,
        "BLOCK_GROUP": 16,
        "BLOCK_KEYS": 16 if single else 32 if wide else 64,
        "BLOCK_D_KEY": max(16, triton.next_power_of_2(d_key)),
        "BLOCK_D_VALUE": max(16, triton.next_power_of_2(d_value)),
        "num_warps": 8 if wide or single else 4,
        "num_stages": 2,
    }


def launch(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    indices: Sequence[Tensor],
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention for `query` [rows, heads, d_key]. `indices` are those of a `DecodeLayout`."""
    if query.stride(2) != 1:
        query = query.contiguous()
    (rows, heads, _), (_, kv_heads, d_value) = query.shape, values.shape
    options = settings(query, values)
    head_blocks = kv_heads * triton.cdiv(options["GROUP"], options["BLOCK_GROUP"])
    n_parts = min(MOST_PARTS, triton.cdiv(_PROGRAMS_WANTED, rows * head_blocks))
    parts = query.new_empty(rows, heads, n_parts, d_value, dtype=torch.float32)
    log_sums = query.new_empty(rows, heads, n_parts, dtype=torch.float32)
    out = query.new_empty(rows, heads, d_value)
    with torch.cuda.device_of(query):
        attend_part[rows, head_blocks, n_parts](
            query,
            keys,
            values,
            parts,
            log_sums,
            *(each.contiguous() for each in indices),
            indices[0].shape[1],
            n_parts,
            *query.stride()[:2],
            *keys.stride()[:2],
            *values.stride()[:2],
            scale,
            softcap or 1.0,
            CAPPED=softcap is not None,
            **options,
        )
        merge_parts[rows * heads,](
            parts,
            log_sums,
            log_sums if sinks is None else sinks.contiguous(),
            out,
            n_parts,
            HEADS=heads,
            D_VALUE=d_value,
            HAS_SINKS=sinks is not None,
            BLOCK_PARTS=MOST_PARTS,
            BLOCK_D_VALUE=options["BLOCK_D_VALUE"],
            num_warps=2,
        )
    return out
