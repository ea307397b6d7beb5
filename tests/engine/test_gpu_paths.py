"""What only a GPU runs by default: the Triton kernel, CUDA graphs and compiled blocks.

Each is checked here as far as a CPU can, and for real where there is a GPU.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tailrace
from tailrace.engine.request import Edit, Request
from tailrace.engine.tree import graphs
from tailrace.engine.tree.token_tree import Tree
from tailrace.kernels.tree_attention import TreeLayout, by_triton, tree_attention
from tests.engine.reference import assert_answers, branching, vector
from tests.models import DEPTH, load_eager, relative_error

pytest.importorskip("triton")
from tests.kernels.compiling import ARCHS, compiling, interpreting

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def attention_case(heads, kv_heads, d_head, window, dtype, device="cpu"):
    """A tree with some rows as queries, its table, and each row's ancestors by walking up."""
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
    table = torch.randn(len(tree.keys), 2, kv_heads, d_head).to(device, dtype)
    paths = {node: path[: i + 1] for path in tree.paths for i, node in enumerate(path)}
    return query, table, layout, [paths[node][-(window or 0) :] for node in queries]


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
    query, table, layout, seen = attention_case(*shape, window, dtype, device)
    expected = []
    for q, rows in zip(query.cpu().double(), seen, strict=True):
        k, v = table.cpu().double()[rows].repeat_interleave(shape[0] // shape[1], 2).unbind(1)
        logits = torch.einsum("hd,khd->hk", q, k) * 0.3
        logits = torch.tanh(logits / softcap) * softcap if softcap else logits
        expected.append(torch.einsum("hk,khd->hd", logits.softmax(-1), v))
    if route == "interpreter":
        with interpreting():
            actual = by_triton(query, table, layout, 0.3, softcap)
    else:
        actual = tree_attention(query, table, layout, scale=0.3, softcap=softcap)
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
    query, table, layout, _ = attention_case(*shape, None, dtype)
    with compiling(arch) as kernels:
        by_triton(query, table, layout, 0.1, softcap)
    assert len(kernels) == 1


def frozen(compute):
    """Like a CUDA graph, a trace keeps the operations and the tensors' addresses, and no Python."""
    return make_fx(lambda: compute())()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_graphs_are_replayed_on_other_trees(checkpoint, monkeypatch, family, device):
    monkeypatch.setattr(graphs, "WARM_BATCHES", 0)
    model, plain = (tailrace.load(checkpoint(family), device=device) for _ in range(2))
    plain.schedule.stage.graphs = None
    stage, eager = model.schedule.stage, load_eager(checkpoint(family))
    stage.graphs = stage.graphs or graphs.Graphs(stage.weights, frozen)
    for seed in (0, 1, 2):
        ids = branching(seed)[0][seed // 2 :]
        edits = [[Edit(layer=layer, positions=20, donor=24)] for layer in range(DEPTH + 1)]
        edits[2] = [Edit(layer=2, positions=range(20, len(ids)), replace=vector(seed))]
        places = [(index, 20 + seed) for index in range(len(edits))]
        request = Request(
            sequences=[ids] * len(edits),
            layers=[1, DEPTH],
            taps=places,
            scored=[(index, 21 + seed) for index in range(len(edits))],
            edits=dict(enumerate(edits)),
            keep=[15],
        )
        assert_answers(eager, request, model.run_one(request))
        request = replace(request, layers=[2], edits={2: edits[2]}, gradients=True)
        ours, theirs = (side.run_one(request).gradients[2] for side in (model, plain))
        assert relative_error(ours, theirs) < 1e-4
    reused = {key[-1] for key, batches in stage.graphs._seen.items() if batches > 1}
    assert reused == {False, True}  # forward and backward
