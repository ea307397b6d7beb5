"""Tree attention on each of its routes, and what a model may ask of it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

import tailrace
from tailrace.engine.attention import attend_over, attention_name
from tailrace.engine.tree.token_tree import Tree
from tailrace.kernels import checks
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


def attention_case(heads, kv_heads, d_head, window, dtype, device="cpu"):
    """A tree with some rows as queries, its kv, and each row's ancestors by walking up."""
    tree, rng = Tree.of([np.array(ids) for ids in branching()]), np.random.default_rng(0)
    queries = np.flatnonzero(rng.random(len(tree.keys)) < 0.7)
    layout = TreeLayout(
        ends=tree.ends,
        positions=tree.positions,
        live=np.arange(len(tree.keys)),
        queries=queries,
        window=window,
        device=torch.device(device),
    )
    torch.manual_seed(0)
    query = torch.randn(heads, len(queries), d_head).transpose(0, 1).to(device, dtype)
    kv = torch.randn(len(tree.keys), 2, kv_heads, d_head).to(device, dtype)
    paths = {node: path[: i + 1] for path in tree.paths for i, node in enumerate(path)}
    return query, kv, layout, [paths[node][-(window or 0) :] for node in queries]


@pytest.mark.parametrize(
    "route", ["torch", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("shape", "window", "softcap", "dtype"),
    [
        ((2, 1, 24), None, None, torch.float32),
        ((2, 2, 16), 8, 2.0, torch.float32),
        ((4, 2, 32), 40, None, torch.bfloat16),
    ],
)
def test_tree_attention_equals_float64(route, shape, window, softcap, dtype):
    device = "cuda" if route == "cuda" else "cpu"
    query, kv, layout, seen = attention_case(*shape, window, dtype, device)
    expected = []
    for q, rows in zip(query.cpu().double(), seen, strict=True):
        k, v = kv.cpu().double()[rows].repeat_interleave(shape[0] // shape[1], 2).unbind(1)
        logits = torch.einsum("hd,khd->hk", q, k) * 0.3
        logits = torch.tanh(logits / softcap) * softcap if softcap else logits
        expected.append(torch.einsum("hk,khd->hd", logits.softmax(-1), v))
    if route == "interpreter":
        with interpreting():
            actual = by_triton(query, kv, layout, 0.3, softcap)
    else:
        actual = tree_attention(query, kv, layout, scale=0.3, softcap=softcap)
    assert relative_error(actual, torch.stack(expected)) < max(2e-6, torch.finfo(dtype).eps * 2)


def test_attention_work_grows_with_the_batch_and_not_its_square():
    def pairs(prompts):
        tree = Tree.of(list(np.random.default_rng(0).integers(0, 9999, (prompts, 50))))
        rows = np.arange(len(tree.keys))
        layout = attention_case(1, 1, 16, None, torch.float32)[2]
        layout = replace(layout, ends=tree.ends, positions=tree.positions, live=rows, queries=rows)
        return sum(bias.numel() for bias in layout.tiling(1, 1, torch.float32).biases), len(
            layout.packed[1]
        )

    assert np.divide(pairs(400), pairs(40)).max() < 10.5


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("shape", "softcap", "dtype"),
    [
        ((32, 8, 128), None, torch.bfloat16),  # Llama 3
        ((8, 4, 256), 50.0, torch.bfloat16),  # Gemma 2
        ((32, 32, 80), None, torch.float16),  # Pythia
        ((32, 8, 128), None, torch.float32),
    ],
)
def test_the_kernel_compiles_without_spills(arch, shape, softcap, dtype):
    query, kv, layout, _ = attention_case(*shape, None, dtype)
    with compiling(arch) as kernels:
        by_triton(query, kv, layout, 0.1, softcap)
    assert len(kernels) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ["tiles", "dense"])
@pytest.mark.parametrize("keys", [64, 192])
def test_bfloat16_gradients_where_every_logit_is_very_low(route, keys, device):
    """With a mask, cuDNN gives NaN at this head size and these lengths, as exp(89) overflows."""
    torch.manual_seed(0)
    query, kv, upstream = torch.randn(9, 4, 64), torch.randn(keys, 2, 2, 64), torch.randn(9, 4, 64)
    query[..., 0], kv[:, 0, :, 0] = 32.0, -26.0
    query, kv, upstream = (x.bfloat16() for x in (query, kv, upstream))
    ends, rows, queries = np.full(keys, keys), np.arange(keys), np.arange(keys - 9, keys)

    def gradients(attention, *inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        out = attention(*inputs)
        return [x.flatten() for x in torch.autograd.grad(out, inputs, upstream.to(out))]

    def exact(q, kv):
        k, v = kv.repeat_interleave(2, 2).unbind(1)
        logits = torch.einsum("qhd,khd->hqk", q, k) / 8
        logits = logits.masked_fill(torch.from_numpy(rows > queries[:, None]), -torch.inf)
        assert logits.logsumexp(-1).max() < -89
        return torch.einsum("hqk,khd->qhd", logits.softmax(-1), v)

    def ours(q, kv):
        if route == "dense":
            on_device = (torch.from_numpy(x).to(device) for x in (ends, rows))
            return dense_attention(q, kv, tree_bias(*on_device, None, q.dtype)[-9:], scale=1 / 8)
        layout = TreeLayout(
            ends=ends, positions=rows, live=rows, queries=queries, window=None, device=q.device
        )
        return tree_attention(q, kv, layout, scale=1 / 8)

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

    query, kv, layout, _ = attention_case(4, 2, 16, None, torch.float32, "cuda")
    expected = tree_attention(*attention_case(4, 2, 16, None, torch.float32)[:3], scale=0.3)
    monkeypatch.setattr("tailrace.kernels.tree_attention_triton.launch", launch)
    checks.forget()
    found = [tree_attention(query, kv, layout, scale=0.3) for _ in range(2)]
    checks.forget()
    assert all(relative_error(each, expected) < 1e-5 for each in found)
    assert caplog.text.count("tree attention is not used") == 1


@pytest.mark.parametrize(
    "extra", [{"s_aux": torch.zeros(2)}, {"dropout": 0.1}, {"is_causal": False}], ids=str
)
def test_what_attention_would_drop_is_refused(extra):
    attention, x = transformers.AttentionInterface()[attention_name()], torch.ones(1, 2, 3, 8)
    attend = attend_over(np.full(3, 3), np.arange(3), x.device)
    usual = {"attend": attend, "scaling": 1.0, "dropout": 0.0, "s_aux": None}
    out, _ = attention(torch.nn.Identity(), x, x, x, None, **usual)
    torch.testing.assert_close(out, x.transpose(1, 2))
    with pytest.raises(tailrace.ModelError, match=next(iter(extra))):
        attention(torch.nn.Identity(), x, x, x, None, **usual | extra)
