"""Every kind of request, against hooks on eager transformers."""

import functools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tailrace
from tailrace.engine.edits import Edit
from tailrace.engine.request import Output, Request
from tailrace.engine.tree.plan import Planner
from tailrace.engine.tree.stage import Stage
from tailrace.kernels import tree_attention
from tests.engine.reference import (
    EDITS,
    assert_answers,
    assert_gradients,
    blocks_in,
    branching,
    every_token,
    hooked_pass,
    requests,
    score,
    vector,
)
from tests.models import D_MODEL, DEPTH, FAMILIES, WINDOW, eager_pass, load_eager, relative_error

LAYERS = list(range(DEPTH + 1))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch_rows", [17, 1024])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_equals_transformers(pair, family, batch_rows, device):
    model, eager = pair(family, device=device)
    model.schedule.planner.batch_rows = batch_rows
    sequences = branching()
    everything = Request(sequences=sequences, sites=LAYERS, taps=every_token(sequences))
    last = Request(
        sequences=sequences,
        sites=[2, DEPTH],
        taps=[(index, -1) for index in range(len(sequences))],
        scored=[(0, 3 * WINDOW), (1, 60), (4, 1)],
        logits=True,
    )
    for request in (everything, last):
        assert_answers(eager, request, model.run_one(request))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_sweep_of_forks_equals_a_hook_a_layer(pair, family, device):
    model, eager = pair(family, device=device)
    model.schedule.planner.batch_rows = 30
    ids, last = branching()[0], 3 * WINDOW - 1
    edits = [[Edit(layer=layer, positions=last, donor=len(ids) - 1)] for layer in LAYERS]
    edits += [[Edit(layer=layer, positions=3, replace=vector(layer))] for layer in LAYERS]
    edits += [[Edit(layer=2, positions="all", add=vector(9))], []]
    request = Request(
        sequences=[ids] * len(edits),
        edits=dict(enumerate(edits)),
        scored=[(index, last + 1) for index in range(len(edits))],
    )
    assert_answers(eager, request, model.run_one(request))


@settings(max_examples=120)
@given(
    series=st.lists(requests(EDITS), min_size=1, max_size=4),
    batch_rows=st.sampled_from([1, 3, 8, 100]),
    cache_rows=st.sampled_from([0, 6, 14, 100]),
    split=st.integers(1, DEPTH),
)
def test_any_series_of_requests_through_two_stages(pair, series, batch_rows, cache_rows, split):
    model, eager = pair("gemma2")
    planner = Planner(model.checkpoint, model.dtype, batch_rows=batch_rows, cache_rows=cache_rows)
    first, second = stages_of(model, split)
    for request in series:
        plan = pickle.loads(pickle.dumps(planner.plan(request)))
        between = []
        parts = [first.run(plan, emit=between.append)]
        if plan.reaches(second.layers):
            assert [len(hidden) for hidden in between] == plan.batch_rows
            parts.append(second.run(plan, iter(between)))
        assert_answers(eager, request, Output.merge(part.output for part in parts))
        assert plan.save_slots.max(initial=-1) < cache_rows


@functools.cache
def stages_of(model, split):
    spans = range(split), range(split, DEPTH + 1)
    return [Stage(model.checkpoint, span, torch.device("cpu"), model.dtype) for span in spans]


def test_a_cached_prefix_is_not_computed_again_and_gives_every_later_token(pair):
    model, eager = pair("mistral")
    stem = branching(1)[-2]
    model.run_one(Request(sequences=[stem], sites=LAYERS, taps=[(0, -1)], keep=[len(stem)]))
    ids = [*stem, 11, 12, 13]
    request = Request(sequences=[ids], sites=LAYERS, taps=every_token([ids])[len(stem) :])
    plan = model.schedule.planner.plan(request)
    assert plan.batch_rows == [3]
    assert_answers(eager, request, model.schedule.stage.run(plan).output)


def test_a_failed_request_leaves_no_prefix_that_was_never_saved(pair):
    model, eager = pair("llama")
    request = Request(sequences=branching(2)[:1], sites=[DEPTH], taps=[(0, -1)], keep=[99])

    def interrupt(*_):
        raise KeyboardInterrupt

    with blocks_in(model)[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model.run_one(request)
    assert_answers(eager, request, model.run_one(request))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch_rows", [20, 1024])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_equal_autograd_for_each_sequence(pair, family, batch_rows, device):
    model, eager = pair(family, device=device)
    model.schedule.planner.batch_rows = batch_rows
    sequences, start = branching()[:4] + branching()[:1], 3 * WINDOW
    request = Request(
        sequences=sequences,
        sites=[1, 3],
        taps=[(index, start - back) for index in range(len(sequences)) for back in (1, 4)],
        scored=[(index, start) for index in range(len(sequences))],
        gradients=True,
    )
    output = model.run_one(request)
    assert_answers(eager, request, output)
    assert_gradients(eager, request, output)


@pytest.mark.parametrize("batch_rows", [16, 1024])
def test_gradients_cross_stages(pair, batch_rows):
    model, _ = pair("qwen3")
    request = Request(
        sequences=branching()[:2], sites=[0, 3], taps=[(0, 9), (1, 9)], scored=[(0, 20), (1, 20)],
        gradients=True,
    )  # fmt: skip
    plan = Planner(model.checkpoint, model.dtype, batch_rows=batch_rows, cache_rows=0).plan(request)
    (first, second), between = stages_of(model, 2), []
    early = first.run(plan, emit=between.append)
    late = second.run(plan, iter(between))
    first.backward(early, second.backward(late))
    gradients = Output.merge([early.output, late.output]).gradients
    for layer, expected in model.run_one(request).gradients.items():
        assert relative_error(gradients[layer], expected) < 1e-5


def test_the_last_block_finishes_only_the_rows_that_are_read(checkpoint):
    model = tailrace.load(checkpoint())
    seen = {}
    for layer, block in blocks_in(model).items():
        block.mlp.register_forward_pre_hook(
            lambda _, args, layer=layer: seen.__setitem__(layer, args[0].shape[1])
        )
    model.residuals([[5, 6, 7, 8], [5, 6, 9]], layers=[3])
    assert seen == {1: 5, 2: 5, 3: 2}


def test_a_small_backward_pass_runs_no_block_twice(checkpoint):
    model, calls = tailrace.load(checkpoint(), device="cpu"), []
    for layer, block in blocks_in(model).items():
        block.register_forward_pre_hook(lambda *_, layer=layer: calls.append(layer))
    edit = Edit(layer=1, positions="all", replace=vector(0))  # so that no base is computed
    request = Request(
        sequences=[[5, 6, 7, 8]], sites=[1], taps=[(0, 0)], scored=[(0, 1)], edits={0: [edit]},
        gradients=True,
    )  # fmt: skip
    assert model.run_one(request).gradients[1].isfinite().all()
    assert calls == [2, 3, 4]


@pytest.mark.parametrize("positions", [[3, 3], [-1, 3], [3, -1, 3]])
@pytest.mark.parametrize("one_each", [False, True])
def test_an_edit_that_names_a_token_twice_adds_once(pair, positions, one_each):
    (model, eager), ids = pair("llama"), [5, 6, 7, 8]
    shift = vector(0).repeat(len(positions), 1) if one_each else vector(0)
    found = model.residuals([ids], 3, edits=[Edit(layer=2, positions=positions, add=shift)])
    expected, _ = hooked_pass(eager, ids, [Edit(layer=2, positions=3, add=vector(0))])
    assert relative_error(found[0, 0], expected[3][3].detach()) < 1e-4


@pytest.mark.parametrize("change", ["add", "replace"])
def test_two_vectors_for_one_token_are_refused(pair, change):
    edit = Edit(layer=2, positions=[3, -1], **{change: vector(0, 2)})
    with pytest.raises(tailrace.ModelError, match="names token 3 twice"):
        pair("llama")[0].residuals([[5, 6, 7, 8]], 3, edits=[edit])


def test_a_request_may_ask_for_nothing(pair):
    output = pair("llama")[0].run_one(Request(sequences=[[5, 6]], sites=[1]))
    assert output.activations[1].shape == (0, D_MODEL)


def test_gradients_do_not_depend_on_the_callers_modes(checkpoint):
    model, eager = tailrace.load(checkpoint(), device="cpu"), load_eager(checkpoint())
    request = Request(
        sequences=branching()[:2], sites=[1], taps=[(0, 9), (1, 9)], scored=[(0, 20), (1, 20)],
        keep=[5, 5], gradients=True,
    )  # fmt: skip
    with torch.inference_mode(), torch.autocast("cpu"):
        first = model.run_one(request)
    for output in (first, model.run_one(request)):
        assert_gradients(eager, request, output)


def test_gradients_after_an_edit_and_no_base_for_a_replaced_row(pair):
    model, eager = pair("llama")
    ids = branching()[0]
    edit = Edit(layer=2, positions=range(20, len(ids)), replace=vector(1, len(ids) - 20))
    request = Request(
        sequences=[ids], sites=[2], taps=[(0, 20)], scored=[(0, 21)], edits={0: [edit]},
        gradients=True,
    )  # fmt: skip
    plan = model.schedule.planner.plan(request)
    assert plan.batch_rows == [len(ids) - 1]
    residuals, logits = hooked_pass(eager, ids, [edit])
    (expected,) = torch.autograd.grad(score(logits, ids, 21), residuals[2])
    assert relative_error(model.run_one(request).gradients[2], expected[20:21]) < 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt_neox"])
@pytest.mark.parametrize("batch_rows", [29, 1024])
def test_long_runs_without_a_branch(pair, monkeypatch, family, batch_rows):
    monkeypatch.setattr(tree_attention, "CHAIN_QUERIES", 5)
    monkeypatch.setattr(tree_attention, "CHAIN_DEPTH", 4)
    above, along = [], tree_attention._along_chain
    monkeypatch.setattr(
        tree_attention, "_along_chain", lambda *args: above.append(len(args[2])) or along(*args)
    )
    model, eager = pair(family)
    model.schedule.planner.batch_rows = batch_rows
    sequences = branching()
    request = Request(
        sequences=sequences,
        sites=LAYERS,
        taps=every_token(sequences),
        edits={1: [Edit(layer=2, positions=30, add=vector(0))]},
    )
    assert_answers(eager, request, model.run_one(request))
    assert min(above) == 0 < max(above)


def test_a_prompt_of_real_length_in_bfloat16(checkpoint):
    folder = checkpoint(max_position_embeddings=2048, num_hidden_layers=2, num_attention_heads=2)
    ids = torch.randint(5, 250, [1100], generator=torch.Generator().manual_seed(0))
    exact, rounded = (
        eager_pass(load_eager(folder, dtype), ids)[0][2, -1]
        for dtype in (torch.float32, torch.bfloat16)
    )
    for dtype, limit in [("float32", 1e-4), ("bfloat16", 2 * relative_error(rounded, exact))]:
        ours = tailrace.load(folder, dtype=dtype, device="cpu").residuals([ids], 2)
        assert relative_error(ours[0, 0], exact) < limit
