"""A tree's recurrence on a GPU: one warp walks a chain, with a slice of one head's state.

The state stays in registers from the chain's first row to its last, and is written out only after
the rows from which other chains hang.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.recurrence import NORM_EPS, RecurrenceRule
from tailrace.kernels.recurrence_layout import Chains

_SLICE_NUMBERS = 1024  # of the state, which is 32 registers in each thread


# These differ from call to call, and the kernel that was checked must be the one that runs.
@triton.jit(
    do_not_specialize=["first_chain"],
    do_not_specialize_on_alignment=["befores_ptr", "afters_ptr"],
)
def walk_chain(
    query_ptr,
    table_ptr,
    states_ptr,
    out_ptr,
    offsets_ptr,
    befores_ptr,
    rows_ptr,
    queries_ptr,
    afters_ptr,
    first_chain,
    scale,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    D_KEY: tl.constexpr,
    D_VALUE: tl.constexpr,
    DELTA: tl.constexpr,
    NORMALISES: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
):
    chain, head = first_chain + tl.program_id(0), tl.program_id(1)
    key_dims = tl.arange(0, BLOCK_KEY)
    value_dims = tl.program_id(2) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    in_key, in_value = key_dims < D_KEY, value_dims < D_VALUE
    key_at, value_at = head // (HEADS // KEY_HEADS) * D_KEY + key_dims, head * D_VALUE + value_dims
    state_ptrs = states_ptr + (head * D_KEY + key_dims[:, None]) * D_VALUE + value_dims[None, :]
    in_state = in_key[:, None] & in_value[None, :]
    # A packed row holds the keys, the values, the rates, and the log decays in two parts.
    keys_width, values_width = KEY_HEADS * D_KEY, HEADS * D_VALUE
    rates_at = keys_width + values_width

    before = tl.load(befores_ptr + chain)
    state_size = values_width * D_KEY
    state = tl.load(state_ptrs + before * state_size, mask=in_state & (before >= 0), other=0.0)
    for entry in range(tl.load(offsets_ptr + chain), tl.load(offsets_ptr + chain + 1)):
        row_ptr = table_ptr + tl.load(rows_ptr + entry) * (rates_at + 3 * HEADS)
        number, after = tl.load(queries_ptr + entry), tl.load(afters_ptr + entry)
        query_ptrs = query_ptr + number * keys_width + key_at
        query = tl.load(query_ptrs, mask=in_key & (number >= 0), other=0.0).to(tl.float32)
        key = tl.load(row_ptr + key_at, mask=in_key, other=0.0).to(tl.float32)
        written = tl.load(row_ptr + keys_width + value_at, mask=in_value, other=0.0).to(tl.float32)
        rate = tl.load(row_ptr + rates_at + head).to(tl.float32)
        log_decay = tl.load(row_ptr + rates_at + HEADS + head).to(tl.float32)
        log_decay += tl.load(row_ptr + rates_at + 2 * HEADS + head).to(tl.float32)
        if NORMALISES:
            query /= tl.sqrt(tl.sum(query * query) + EPS)
            key /= tl.sqrt(tl.sum(key * key) + EPS)

        state *= tl.exp(log_decay)
        if DELTA:
            written -= tl.sum(key[:, None] * state, 0)
        state += key[:, None] * (rate * written)[None, :]

        out = (tl.sum(query[:, None] * state, 0) * scale).to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + number * values_width + value_at, out, mask=in_value & (number >= 0))
        if after >= 0:
            tl.store(state_ptrs + after * state_size, state, mask=in_state)


def launch(
    query: Tensor,
    table: Tensor,
    states: Tensor,
    chains: Chains,
    depths: Sequence[range],
    rule: RecurrenceRule,
) -> Tensor:
    """The output [queries, heads, d_value]. `states` is read and written as `chains` says.

    Every index is int64, since a few thousand states pass 2**31 numbers.
    """
    query, table = query.to(table.dtype).contiguous(), table.contiguous()
    out = table.new_empty(len(query), rule.heads, rule.d_value)
    block_key = triton.next_power_of_2(rule.d_key)
    block_value = min(triton.next_power_of_2(rule.d_value), max(1, _SLICE_NUMBERS // block_key))
    with torch.cuda.device_of(table):
        for depth in depths:
            walk_chain[len(depth), rule.heads, triton.cdiv(rule.d_value, block_value)](
                query,
                table,
                states,
                out,
                *chains,
                depth.start,
                rule.scale,
                HEADS=rule.heads,
                KEY_HEADS=rule.key_heads,
                D_KEY=rule.d_key,
                D_VALUE=rule.d_value,
                DELTA=rule.delta,
                NORMALISES=rule.normalises,
                EPS=NORM_EPS,
                BLOCK_KEY=block_key,
                BLOCK_VALUE=block_value,
                num_warps=1,
            )
    return out
