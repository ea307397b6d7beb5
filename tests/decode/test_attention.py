"""Decode attention by each route, against a softmax over each row's own keys in float64."""

import pytest
import torch

from tailrace.kernels import checks
from tailrace.kernels.attention_call import AttentionCall
from tailrace.kernels.decode_attention import (
    DecodeLayout,
    SharedKeys,
    by_triton,
    decode_attention,
    in_place,
    reference,
)
from tests.models import relative_error

pytest.importorskip("triton")
from tests.kernels.compiling import ARCHS, compiling, interpreting

LASTS = [129, 0, 40, 17]


def make_inputs(heads, kv_heads, d_key, d_value, dtype=torch.float32, window=None, device="cpu"):
    """Rows 0, 2 and 3 share 9 slots, and rows 0 and 2 another 20. Unused slots hold NaNs."""
    generator = torch.Generator().manual_seed(0)
    tables = 9 + torch.randperm(4 * 130, generator=generator).view(4, 130)
    lasts = torch.tensor(LASTS)
    tables[[0, 2, 3], :9], tables[2, 9:29] = torch.arange(9), tables[0, 9:29]
    shared = [
        SharedKeys(torch.tensor([0, 2, 3]), slice(0, 9), 9, 0),
        SharedKeys(torch.tensor([0, 2]), tables[0, 9:29].clone(), 29, 1),
    ]
    pool = torch.full([9 + 4 * 130, kv_heads, d_key + d_value], torch.nan)
    for table, last in zip(tables, LASTS, strict=True):
        pool[table[: last + 1]] = torch.randn(last + 1, *pool.shape[1:], generator=generator)
    layout = DecodeLayout(
        tables=tables.int().to(device),
        firsts=(lasts + 1 - (window or 999)).clamp(min=0).to(device),
        lasts=lasts.to(device),
        shared=shared,
    )
    query = torch.randn(len(LASTS), heads, d_key, generator=generator).to(device, dtype)
    return query, *pool.to(device, dtype).split([d_key, d_value], -1), layout


def row_by_row(query, keys, values, layout, call):
    query, keys, values = (x.cpu().double() for x in (query, keys, values))
    outputs, group = [], query.shape[1] // keys.shape[1]
    for row, q in enumerate(query):
        table = layout.tables.cpu()[row]
        slots = table[int(layout.firsts[row]) : int(layout.lasts[row]) + 1]
        k, v = (x[slots].repeat_interleave(group, 1) for x in (keys, values))
        logits = torch.einsum("hd,khd->hk", q, k) * call.scale
        if call.softcap:
            logits = call.softcap * torch.tanh(logits / call.softcap)
        total = logits.exp().sum(1)
        if call.sinks is not None:
            total += call.sinks.cpu().double().exp()
        outputs.append(torch.einsum("hk,khd->hd", logits.exp() / total[:, None], v))
    return torch.stack(outputs)


def make_call(heads, extra, device="cpu"):
    sinks = torch.linspace(-2, 4, heads).to(device) if extra == "sinks" else None
    return AttentionCall(0.3, 1.5 if extra == "cap" else None, sinks)


@pytest.mark.parametrize("window", [None, 33])
@pytest.mark.parametrize("extra", [None, "cap", "sinks"])
@pytest.mark.parametrize("shape", [(6, 2, 12, 12), (3, 3, 16, 16), (5, 1, 8, 8)])
def test_the_routes_of_a_cpu(shape, extra, window):
    *inputs, layout = make_inputs(*shape, window=window)
    call = make_call(shape[0], extra)
    expected = row_by_row(*inputs, layout, call)
    for route in (decode_attention, reference, in_place, in_place):  # which reuses its pattern
        assert relative_error(route(*inputs, layout, call), expected) < 1e-5


KERNEL_CASES = [
    ((6, 2, 12, 12), torch.float32, "cap", None),
    ((18, 1, 24, 16), torch.float32, "sinks", 33),
    ((2, 2, 16, 16), torch.float16, None, None),
]


@pytest.mark.parametrize(("shape", "dtype", "extra", "window"), KERNEL_CASES)
def test_the_kernel_in_the_interpreter(shape, dtype, extra, window, monkeypatch):
    monkeypatch.setattr("tailrace.kernels.decode_attention_triton._PROGRAMS_WANTED", 24)
    inputs, call = make_inputs(*shape, dtype, window), make_call(shape[0], extra)
    with interpreting():
        actual = by_triton(*inputs, call)
    assert relative_error(actual, row_by_row(*inputs, call)) < checks.TOLERANCES[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype", "extra", "window"),
    [*KERNEL_CASES, ((32, 8, 128, 128), torch.bfloat16, None, None)],
)
def test_the_kernel_on_a_gpu(shape, dtype, extra, window):
    inputs = make_inputs(*shape, dtype, window, "cuda")
    call = make_call(shape[0], extra, "cuda")
    actual = by_triton(*inputs, call)
    assert relative_error(actual, row_by_row(*inputs, call)) < checks.TOLERANCES[dtype]


@pytest.mark.gpu
@pytest.mark.real_gpu("a pool of more than 2**31 elements")
def test_slots_past_32_bit_offsets():
    query, keys, values, layout = make_inputs(8, 8, 128, 128, torch.bfloat16, device="cuda")
    offset, call = 2**31 // (8 * 256), AttentionCall(0.1)
    pool = keys.new_empty(offset + len(keys), 8, 256)
    pool[offset:] = torch.cat([keys, values], -1)
    expected = row_by_row(query, keys, values, layout, call)
    layout.tables.add_(offset)
    actual = by_triton(query, *pool.chunk(2, -1), layout, call)
    assert relative_error(actual, expected) < checks.TOLERANCES[torch.bfloat16]


@pytest.mark.parametrize(
    ("arch", "shape", "dtype", "extra"),
    [
        (ARCHS[1], (32, 8, 128, 128), torch.bfloat16, None),
        (ARCHS[0], (8, 4, 256, 256), torch.bfloat16, "cap"),
        (ARCHS[1], (64, 8, 64, 64), torch.float32, "sinks"),
    ],
)
def test_the_kernel_compiles_without_spills(arch, shape, dtype, extra):
    with compiling(arch) as kernels:
        by_triton(*make_inputs(*shape, dtype), make_call(shape[0], extra))
    assert dtype == torch.float32 or "mma" in kernels[0].asm["ptx"]


def test_a_route_that_is_wrong_is_not_used(monkeypatch, caplog):
    def forgets_shared_keys(query, *others):
        return torch.zeros_like(query), torch.full(query.shape[:2], -torch.inf)

    monkeypatch.setattr(checks, "_verdicts", {})
    monkeypatch.setattr("tailrace.kernels.decode_attention._over_runs", forgets_shared_keys)
    inputs, call = make_inputs(6, 2, 12, 12), AttentionCall(0.3)
    assert relative_error(decode_attention(*inputs, call), row_by_row(*inputs, call)) < 1e-5
    assert "The decode attention is not used" in caplog.text
