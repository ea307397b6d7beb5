"""Models that mix tokens in other ways than Llama, on the tree, against eager transformers."""

import functools
import pickle

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import tailrace
from tailrace.engine.edits import Edit
from tailrace.engine.models.twin import twin_model
from tailrace.engine.parallel.memory import Budget, Sizes
from tailrace.engine.request import Output, Request
from tailrace.engine.tree.graphs import WARM_PASSES
from tailrace.engine.tree.plan import Planner
from tailrace.engine.tree.stage import Stage
from tests.engine.reference import (
    EDITS,
    assert_answers,
    assert_gradients,
    branching,
    every_token,
    requests,
    vector,
)
from tests.engine.test_graphs import backward, sweep, with_graphs
from tests.models import D_MODEL, DEPTH, WINDOW, make_tokenizer, relative_error

LAYERS = list(range(DEPTH + 1))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = {
    "hidden_size": D_MODEL,
    "num_hidden_layers": DEPTH,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 384,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
# The last block is recurrent, so that rows which are not read meet one there.
DELTA_NET = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 12, "mamba_d_state": 4, "mamba_chunk_size": 16}
MODELS = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": {**DELTA_NET, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv", "conv"]},
    "granitemoehybrid": {
        **MAMBA,
        "layer_types": ["mamba", "attention", "mamba", "mamba"],
        "mamba_n_groups": 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 16,
    },
    # One block has no mixer at all
    "nemotron_h": {
        "layers_block_type": ["mamba", "mlp", "attention", "mamba"],
        "head_dim": 12,
        "mamba_num_heads": 8,
        "mamba_head_dim": 12,
        "ssm_state_size": 4,
        "n_groups": 2,
        "chunk_size": 16,
    },
    # Sinks
    "gpt_oss": {"head_dim": 12, "num_local_experts": 4, **EXPERTS, "sliding_window": WINDOW},
    # A window that is only in the mask
    "phimoe": {"num_local_experts": 4, "sliding_window": WINDOW},
    # Chunks, and a temperature that grows with the position
    "llama4_text": {
        "head_dim": 12,
        "num_local_experts": 2,
        "intermediate_size_mlp": 40,
        "attention_chunk_size": WINDOW,
        "floor_scale": 5,
        "attn_scale": 0.5,
    },
    # Two calls in each block
    "diffllama": {},
    # Values that are narrower than the keys
    "deepseek_v3": {
        **EXPERTS,
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 6,
    },
    # Heads whose size differs by block, and an input that is made from the token
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "sliding_window": WINDOW,
        "vocab_size_per_layer_input": 384,
        "hidden_size_per_layer_input": 8,
    },
}
HYBRIDS = ["qwen3_5_text", "granitemoehybrid"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model's folder, and transformers' own eager model."""

    @functools.cache
    def save(kind):
        eager = twin_model(transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind]))
        for name, weight in eager.named_parameters():
            if name.endswith("A_log"):  # some heads remember a whole prompt, and some one token
                weight.copy_(torch.linspace(-5, 1, len(weight)))
        folder = tmp_path_factory.mktemp(kind)
        eager.save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        eager.base_model_prefix = "model"  # Llama 4 names that of its multimodal model
        return folder, eager

    return save


@pytest.fixture(scope="module")
def pair(saved):
    @functools.cache
    def load(kind, device="cpu"):
        folder, eager = saved(kind)
        return tailrace.load(folder, device=device), eager

    return load


def forks_with_gradients():
    sequences, start = branching()[:3] + branching()[:1], 3 * WINDOW
    return Request(
        sequences=sequences,
        sites=[1, 3],
        taps=[(index, start - back) for index in range(len(sequences)) for back in (1, 4)],
        scored=[(index, start) for index in range(len(sequences))],
        edits={3: [Edit(layer=2, positions=5, add=vector(1))]},
        gradients=True,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", MODELS)
def test_a_tree_cut_across_batches_equals_transformers(pair, kind, device):
    model, eager = pair(kind, device)
    assert model.executor == "tree"
    sequences = [*branching(), *[branching()[0]] * 3]
    edits = {
        len(sequences) - 1 - layer: [Edit(layer=layer, positions=9 + layer, replace=vector(layer))]
        for layer in range(3)
    }
    everything = Request(
        sequences=sequences, sites=LAYERS, taps=every_token(sequences), edits=edits
    )
    last = Request(sequences=sequences, scored=[(1, 60), (4, 3), (9, -2)], edits=edits)
    for request, batch_rows in ((everything, 17), (last, 17), (last, 1024)):
        model.schedule.planner.batch_rows = batch_rows
        assert_answers(eager, request, model.run_one(request))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch_rows", [20, 1024])
@pytest.mark.parametrize("kind", [*HYBRIDS, "gpt_oss", "diffllama"])
def test_gradients_equal_autograd(pair, kind, batch_rows, device):
    model, eager = pair(kind, device)
    model.schedule.planner.batch_rows, request = batch_rows, forks_with_gradients()
    assert_gradients(eager, request, model.run_one(request))


@pytest.mark.parametrize("batch_rows", [7, 1024])
@pytest.mark.parametrize("block", [1, DEPTH - 1])
def test_a_fork_may_start_at_any_module_of_a_recurrent_block(pair, block, batch_rows):
    """Some of these come before the convolution, and so reach later tokens in the same block."""
    model, eager = pair("qwen3_5_text")
    model.schedule.planner.batch_rows, ids = batch_rows, branching()[0]
    inside = "input_layernorm", "linear_attn", "mlp", "mlp.up_proj"
    inside += tuple(
        f"linear_attn.{x}" for x in ("in_proj_qkv", "in_proj_a", "in_proj_z", "out_proj")
    )
    paths = [f"model.layers.{block}.{name}" for name in inside]
    request = Request(
        sequences=[ids] * len(paths),
        edits={i: [Edit(site=x, positions=[11, -1], scale=-2.0)] for i, x in enumerate(paths)},
        taps=[(index, position) for index in range(len(paths)) for position in (12, -1)],
        logits=True,
    )
    factors = torch.ones(len(ids), 1).index_fill(0, torch.tensor([11, len(ids) - 1]), -2.0)
    for path, logits in zip(paths, model.run_one(request).logits.split(2), strict=True):
        with eager.get_submodule(path).register_forward_hook(lambda _, __, y: y * factors):
            expected = eager(torch.tensor([ids]), use_cache=False).logits[0, [12, -1]]
        assert relative_error(logits, expected) < 1e-4, path


@functools.cache
def stages_of(model, split):
    spans = range(split), range(split, DEPTH + 1)
    return [Stage(model.checkpoint, span, torch.device("cpu"), model.dtype) for span in spans]


@settings(max_examples=25)
@given(
    series=st.lists(requests(EDITS), min_size=1, max_size=3),
    batch_rows=st.sampled_from([1, 3, 8, 100]),
    cache_rows=st.sampled_from([0, 6, 14, 100]),
    split=st.sampled_from([1, 3]),
)
def test_any_series_of_requests_through_two_stages(pair, series, batch_rows, cache_rows, split):
    model, eager = pair("qwen3_5_text")
    planner = Planner(model.checkpoint, model.dtype, batch_rows=batch_rows, cache_rows=cache_rows)
    first, second = stages_of(model, split)
    for request in series:
        plan, between = pickle.loads(pickle.dumps(planner.plan(request))), []
        parts = [first.run(plan, emit=between.append)]
        if plan.reaches(second.layers):
            parts.append(second.run(plan, iter(between)))
        assert_answers(eager, request, Output.merge(part.output for part in parts))


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_prompt_goes_on_from_any_token_of_a_cached_prefix(pair, kind):
    model, eager = pair(kind)
    stem = branching(1)[1]
    model.run_one(Request(sequences=[stem], sites=LAYERS, taps=[(0, -1)], keep=[len(stem)]))
    sequences = [[*stem, 11, 12], [*stem[:70], 13], [*stem[:2], 14]]
    request = Request(sequences=sequences, sites=LAYERS, taps=[(0, -1), (1, -1), (2, -1)])
    model.schedule.planner.batch_rows = 2
    plan = model.schedule.planner.plan(request)
    assert sum(plan.batch_rows) == 4
    assert_answers(eager, request, model.schedule.stage.run(plan).output)


def test_a_streamed_hybrid_gives_the_same_values_and_gradients(saved):
    folder, eager = saved("qwen3_5_text")
    model, request = tailrace.load(folder, device="cpu", memory="200KiB"), forks_with_gradients()
    assert model.schedule.budget.streaming
    output = model.run_one(request)
    assert_answers(eager, request, output)
    assert_gradients(eager, request, output)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrids_graph_is_replayed_on_other_trees(saved, kind, device):
    folder, eager = saved(kind)
    model = tailrace.load(folder, device=device)
    graphs = with_graphs(model.schedule.stage).graphs
    for seed in range(WARM_PASSES + 3):
        outputs = [(x, model.run_one(x)) for x in (sweep(seed), backward(sweep(seed)))]
    assert len(graphs) == 2 and not graphs.failed
    assert_answers(eager, *outputs[0])
    assert_gradients(eager, *outputs[1])


def test_a_long_prompt_carries_one_state_from_batch_to_batch(pair, monkeypatch):
    model, _ = pair("qwen3_5_text")
    model.schedule.planner.batch_rows, stage, held = 50, model.schedule.stage, []
    run_batch = stage._run_batch

    def watched(state, *rest):
        tables = [carried.table for (layer, _), carried in state.ancestors.items() if layer == 1]
        held.append([(len(table.rows), len(table.given)) for table in tables])
        return run_batch(state, *rest)

    monkeypatch.setattr(stage, "_run_batch", watched)
    model.residuals([np.arange(300).tolist()], layers=[DEPTH])
    assert held[1:] == [[(3, 0), (0, 1)]] * 5  # the convolution's last inputs, and one state


@pytest.mark.parametrize("kind", HYBRIDS)
def test_half_precision_is_as_close_as_transformers_own(saved, kind):
    folder, eager = saved(kind)
    ids = torch.tensor([branching()[1]])
    model = tailrace.load(folder, device="cpu", dtype="bfloat16")
    model.schedule.planner.batch_rows = 40
    request = Request(sequences=ids.numpy(), taps=every_token(ids), logits=True)
    half = type(eager).from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")
    with torch.no_grad():
        exact, theirs = (each(ids, use_cache=False).logits.flatten() for each in (eager, half))
    ours = model.run_one(request).logits.flatten()
    assert relative_error(ours, exact) < 2 * relative_error(theirs, exact)


@pytest.mark.parametrize("kind", ["qwen3_next", "nemotron_h", "deepseek_v3", "gemma4_text"])
def test_the_budget_counts_each_blocks_own_weights_and_cache(pair, kind):
    model, eager = pair(kind)
    sizes, layers = Sizes.of(model.checkpoint), range(DEPTH + 1)
    weights = [sum(x.numel() for x in block.parameters()) for block in eager.base_model.layers]
    assert [block.weights for block in sizes.blocks] == weights
    budget = Budget.resident(sizes, [layers], 8 << 20, "cpu", torch.float32)
    pool = Stage(model.checkpoint, layers, torch.device("cpu"), torch.float32).pool
    pool.grow(budget.cache_rows, layers)
    held = sum(table[1:].nbytes for tables in pool.layers.values() for table in tables)
    assert 0.99 < held / (((8 << 20) - budget.weight_bytes) / 4) <= 1


def test_a_token_meets_only_its_own_experts(pair):
    model, eager = pair("qwen3_next")
    sizes, experts = Sizes.of(model.checkpoint), eager.model.layers[0].mlp.experts
    skipped = sum(x.numel() for x in experts.parameters()) // 2  # it has four, and takes two
    assert sizes.multiplied(range(2)) == sizes.blocks[0].weights - skipped
