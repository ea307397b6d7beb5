"""Tree attention on each of its routes, and what a model may ask of it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

import tailrace
from tailrace.engine.attention import attend_over, attention_name
from tailrace.engine.mixing import mixing
from tailrace.engine.tree.token_tree import Tree
from tailrace.kernels import checks
from tailrace.kernels import tree_attention as routes
from tailrace.kernels.attention_call import AttentionCall, Reach
from tailrace.kernels.tree_attention import (
    TreeLayout,
    by_triton,
    dense_attention,
    tree_attention,
    tree_bias,
)
from tests.engine.reference import branching
from tests.models import relative_error

pytest.importorskip("triton")
from tests.kernels.compiling import ARCHS, compiling, interpreting

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
EVERYTHING = Reach()


def attention_case(shape, reach=EVERYTHING, dtype=torch.float32, device="cpu", share=0.7):
    """A tree with a `share` of its rows as queries, its kv, and what each sees, by walking up."""
    heads, kv_heads, d_key, d_value = shape
    tree, rng = Tree.of([np.array(ids) for ids in branching()]), np.random.default_rng(0)
    queries = np.flatnonzero(rng.random(len(tree.keys)) < share)
    layout = TreeLayout(
        ends=tree.ends,
        positions=tree.positions,
        live=np.arange(len(tree.keys)),
        queries=queries,
        reach=reach,
        device=torch.device(device),
    )
    torch.manual_seed(0)
    query = torch.randn(heads, len(queries), d_key).transpose(0, 1).to(device, dtype)
    kv = torch.randn(len(tree.keys), kv_heads, d_key + d_value).to(device, dtype)
    paths = {
        node: path[i - i % reach.chunk if reach.chunk else 0 : i + 1][-(reach.window or 0) :]
        for path in tree.paths
        for i, node in enumerate(path)
    }
    return query, kv, layout, [paths[node] for node in queries]


def one_row_at_a_time(query, kv, seen, call):
    outputs = []
    for q, rows in zip(query, seen, strict=True):
        heads, d_key = q.shape
        by_head = kv[rows].repeat_interleave(heads // kv.shape[1], 1)
        logits = torch.einsum("hd,khd->hk", q, by_head[..., :d_key]) * call.scale
        if call.softcap:
            logits = torch.tanh(logits / call.softcap) * call.softcap
        if call.sinks is not None:
            logits = torch.cat([logits, call.sinks.to(logits)[:, None]], 1)
        weights = logits.softmax(-1)[:, : len(rows)]
        outputs.append(torch.einsum("hk,khd->hd", weights, by_head[..., d_key:]))
    return torch.stack(outputs)


SINKS = torch.tensor([3.0, -1.0, 0.5, 1.5])
CALLS = {
    "plain": ((2, 1, 24, 24), AttentionCall(0.3)),
    "window and cap": ((2, 2, 16, 16), AttentionCall(0.3, 2.0, reach=Reach(window=8))),
    "chunks": ((2, 1, 16, 16), AttentionCall(0.3, reach=Reach(chunk=7))),
    "sinks": ((4, 2, 16, 16), AttentionCall(0.3, sinks=SINKS)),
    "narrow values": ((4, 2, 24, 16), AttentionCall(0.3, sinks=SINKS, reach=Reach(window=40))),
    "wide values": ((2, 1, 16, 40), AttentionCall(0.3)),
}


def by_route(route, query, kv, layout, call):
    if route == "interpreter":
        with interpreting():
            return by_triton(query, kv, layout, call)
    if route == "dense":
        ends, positions = torch.from_numpy(layout.ends), torch.from_numpy(layout.positions)
        bias = tree_bias(ends, positions, call.reach, kv.dtype)[layout.queries]
        return dense_attention(query, kv, bias, call)
    return tree_attention(query, kv, layout, call)


@pytest.mark.parametrize(
    "route",
    ["tiles", "chains", "dense", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, torch.float32) for case in CALLS), ("narrow values", torch.bfloat16)],
)
def test_tree_attention_equals_float64(monkeypatch, route, case, dtype):
    (shape, call), device = CALLS[case], "cuda" if route == "cuda" else "cpu"
    if route == "chains":
        monkeypatch.setattr(routes, "CHAIN_QUERIES", 3)
        monkeypatch.setattr(routes, "CHAIN_DEPTH", 3)
    share = 0.2 if route == "interpreter" else 0.7  # which is slow
    query, kv, layout, seen = attention_case(shape, call.reach, dtype, device, share)
    expected = one_row_at_a_time(query.cpu().double(), kv.cpu().double(), seen, call)
    if call.sinks is not None:
        call = call._replace(sinks=call.sinks.to(device))
    actual = by_route(route, query, kv, layout, call)
    assert relative_error(actual, expected) < max(2e-6, torch.finfo(dtype).eps * 2)


@pytest.mark.parametrize("route", ["tiles", "dense"])
@pytest.mark.parametrize("case", CALLS)
def test_gradients_equal_float64(route, case):
    shape, call = CALLS[case]
    query, kv, layout, seen = attention_case(shape, call.reach, share=0.2)
    inputs = [x.requires_grad_() for x in (query, kv)]
    out = by_route(route, query, kv, layout, call)
    upstream = torch.randn(out.shape)
    exact = one_row_at_a_time(query.double(), kv.double(), seen, call)
    found, expected = (torch.autograd.grad((y * upstream).sum(), inputs) for y in (out, exact))
    for actual, right in zip(found, expected, strict=True):
        assert relative_error(actual.flatten(), right.flatten()) < 2e-6


def test_attention_work_grows_with_the_batch_and_not_its_square():
    def pairs(prompts):
        tree = Tree.of(list(np.random.default_rng(0).integers(0, 9999, (prompts, 50))))
        rows = np.arange(len(tree.keys))
        layout = attention_case((1, 1, 16, 16))[2]
        layout = replace(layout, ends=tree.ends, positions=tree.positions, live=rows, queries=rows)
        return sum(bias.numel() for bias in layout.tiling(1, 1, torch.float32).biases), len(
            layout.packed[2]
        )

    assert np.divide(pairs(400), pairs(40)).max() < 10.5


@pytest.mark.parametrize("reach", [EVERYTHING, Reach(window=20), Reach(chunk=32)])
@pytest.mark.parametrize("share", [1, 0.3])
def test_each_tile_lists_the_keys_that_it_sees_and_long_prompts_share_their_list(reach, share):
    rng = np.random.default_rng(0)
    stem = rng.integers(0, 9999, 300)
    tails = [rng.integers(0, 9999, length) for length in (400, 3, 40, 200)]
    tree = Tree.of([np.r_[stem[:n], tail] for n in (0, 100, 300) for tail in tails])
    rows = np.arange(len(tree.keys))
    queries = rows[rng.random(len(rows)) < share]
    layout = attention_case((1, 1, 16, 16), reach)[2]
    layout = replace(layout, ends=tree.ends, positions=tree.positions, live=rows, queries=queries)
    (listed, spans), unseen = layout.tile_keys(8), []
    for tile, (start, stop) in enumerate(spans):
        seen = layout.visible(queries[8 * tile :][:8], rows).any(0)
        assert set(rows[seen]) <= set(listed[start:stop])
        assert stop - start == len(set(listed[start:stop]))
        unseen.append(stop - start - seen.sum())
    assert np.median(unseen) < 8  # only a tile that lies across two branches lists more
    assert len(listed) < 4 * len(rows)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("shape", "extras", "dtype"),
    [
        ((32, 8, 128, 128), {}, torch.bfloat16),  # Llama 3
        ((8, 4, 256, 256), {"softcap": 50.0}, torch.bfloat16),  # Gemma 2
        ((32, 32, 80, 80), {}, torch.float16),  # Pythia
        ((64, 8, 64, 64), {"sinks": torch.zeros(64)}, torch.bfloat16),  # gpt-oss
        ((16, 16, 192, 128), {}, torch.bfloat16),  # DeepSeek
        ((8, 2, 512, 512), {}, torch.bfloat16),  # Gemma 4
        ((32, 8, 128, 128), {}, torch.float32),
    ],
)
def test_the_kernel_compiles_without_spills(arch, shape, extras, dtype):
    query, kv, layout, _ = attention_case(shape, dtype=dtype)
    with compiling(arch) as kernels:
        by_triton(query, kv, layout, AttentionCall(0.1, **extras))
    assert len(kernels) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ["tiles", "dense"])
@pytest.mark.parametrize("keys", [64, 192])
def test_bfloat16_gradients_where_every_logit_is_very_low(route, keys, device):
    """With a mask, cuDNN gives NaN at this head size and these lengths, as exp(89) overflows."""
    torch.manual_seed(0)
    query, kv, upstream = torch.randn(9, 4, 64), torch.randn(keys, 2, 128), torch.randn(9, 4, 64)
    query[..., 0], kv[..., 0] = 32.0, -26.0
    query, kv, upstream = (x.bfloat16() for x in (query, kv, upstream))
    ends, rows, queries = np.full(keys, keys), np.arange(keys), np.arange(keys - 9, keys)

    def gradients(attention, *inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        out = attention(*inputs)
        return [x.flatten() for x in torch.autograd.grad(out, inputs, upstream.to(out))]

    def exact(q, kv):
        k, v = kv.repeat_interleave(2, 1).chunk(2, -1)
        logits = torch.einsum("qhd,khd->hqk", q, k) / 8
        logits = logits.masked_fill(torch.from_numpy(rows > queries[:, None]), -torch.inf)
        assert logits.logsumexp(-1).max() < -89
        return torch.einsum("hqk,khd->qhd", logits.softmax(-1), v)

    def ours(q, kv):
        call = AttentionCall(1 / 8)
        if route == "dense":
            on_device = (torch.from_numpy(x).to(device) for x in (ends, rows))
            return dense_attention(q, kv, tree_bias(*on_device, Reach(), q.dtype)[-9:], call)
        layout = TreeLayout(
            ends=ends, positions=rows, live=rows, queries=queries, reach=Reach(), device=q.device
        )
        return tree_attention(q, kv, layout, call)

    class NoCudnn(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
            return function(*args, **kwargs or {})

    allowed = []
    with NoCudnn():
        found = gradients(ours, query.to(device), kv.to(device))
    assert allowed == [device == "cpu"] and torch.backends.cuda.cudnn_sdp_enabled()
    for actual, expected in zip(found, gradients(exact, query.double(), kv.double()), strict=True):
        assert relative_error(actual, expected) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["raises", "differs"])
def test_a_faulty_kernel_is_replaced_and_said_once(monkeypatch, caplog, fault):
    def launch(query, *_):
        if fault == "raises":
            raise RuntimeError("ptxas was not found")
        return torch.zeros_like(query)

    query, kv, layout, _ = attention_case((4, 2, 16, 16), device="cuda")
    expected = tree_attention(*attention_case((4, 2, 16, 16))[:3], AttentionCall(0.3))
    monkeypatch.setattr("tailrace.kernels.tree_attention_triton.launch", launch)
    checks.forget()
    found = [tree_attention(query, kv, layout, AttentionCall(0.3)) for _ in range(2)]
    checks.forget()
    assert all(relative_error(each, expected) < 1e-5 for each in found)
    assert caplog.text.count("tree attention is not used") == 1


@pytest.mark.parametrize(
    "extra",
    [
        {"position_bias": torch.zeros(2)},
        {"dropout": 0.1},
        {"is_causal": False},
        {"attention_mask": torch.zeros(3, 3)},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_what_attention_would_drop_is_refused(extra):
    attention, x = transformers.AttentionInterface()[attention_name()], torch.ones(1, 2, 3, 8)
    usual = {"attention_mask": None, "dropout": 0.0, "position_bias": None, "use_cache": False}
    with mixing(attend_over(np.full(3, 3), np.arange(3), x.device)):
        out, _ = attention(torch.nn.Identity(), x, x, x, **usual, is_causal=True)
        torch.testing.assert_close(out, x.transpose(1, 2))
        with pytest.raises(tailrace.ModelError, match=next(iter(extra))):
            attention(torch.nn.Identity(), x, x, x, **usual | extra)
