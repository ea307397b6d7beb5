"""The plain executor, against hooks on eager transformers, one sequence at a time."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given

import tailrace
from tailrace import Edit, ModelError
from tailrace.engine.plain import forward
from tailrace.engine.request import Request
from tests.cluster.checks import CAPTURE, DATA, assert_same_outputs, assert_same_store
from tests.engine.reference import (
    EDITS,
    assert_answers,
    assert_gradients,
    branching,
    every_token,
    requests,
    vector,
)
from tests.models import DEPTH, load_eager, relative_error, save_adapter
from tests.plain.making import (
    DYNAMIC,
    LONGROPE,
    assert_as_alone,
    last_tokens,
    random_prompts,
    save_twin,
)


@pytest.fixture(scope="module")
def eager(checkpoint):
    return load_eager(checkpoint("gemma2"))


@pytest.fixture
def model(checkpoint):
    return tailrace.load(checkpoint("gemma2"), device="cpu", executor="plain")


@pytest.fixture(scope="module")
def shared_model(checkpoint):
    return tailrace.load(checkpoint("gemma2"), device="cpu", executor="plain")


def everything():
    sequences = branching()
    return Request(
        sequences=sequences,
        sites=range(DEPTH + 1),
        taps=every_token(sequences),
        scored=[(0, 20), (1, 30), (4, 1)],
        edits={0: EDITS, 1: EDITS[3:]},
        logits=True,
    )


def watch(module):
    """A list that gets the shape of each input of the module."""
    shapes = []
    module.register_forward_hook(lambda _, given, __: shapes.append(tuple(given[0].shape)))
    return shapes


def modules_of(model):
    return model.schedule.executor.forward.model


@given(request=requests(EDITS))
def test_any_request(shared_model, eager, request):
    assert_answers(eager, request, shared_model.run_one(request))


def test_it_answers_as_the_tree_does(shared_model, checkpoint):
    tree = tailrace.load(checkpoint("gemma2"), device="cpu")
    assert (shared_model.executor, tree.executor) == ("plain", "tree")
    assert_same_outputs(shared_model, tree)


def test_sites_inside_blocks_are_read_edited_and_differentiated(shared_model, checkpoint):
    sites = ["blocks.1.attn.hook_z", "blocks.2.hook_mlp_out", "blocks.2.mlp.hook_post", 3]
    request = Request(
        sequences=branching()[:3],
        sites=sites,
        taps=[(0, 20), (1, 21), (2, 22)],
        scored=[(0, 25), (1, 25), (2, 24)],
        edits={1: [Edit(site="blocks.0.attn.hook_z", heads=[1], positions="all", scale=0)]},
        gradients=True,
    )
    found = shared_model.run_one(request)
    expected = tailrace.load(checkpoint("gemma2"), device="cpu").run_one(request)
    for site in sites:
        assert relative_error(found.activations[site], expected.activations[site]) < 1e-4
        assert relative_error(found.gradients[site], expected.gradients[site]) < 1e-3


def test_gradients_are_each_sequences_own(shared_model, eager):
    sequences = branching()[:3] * 2
    request = Request(
        sequences=sequences,
        sites=range(DEPTH),
        taps=[(index, position) for index in range(6) for position in (3, 22)],
        scored=[(index, 23 + index % 2) for index in range(6)],
        edits={4: [Edit(layer=2, positions=3, add=vector(0))]},
        gradients=True,
    )
    assert_gradients(eager, request, shared_model.run_one(request))


def test_only_what_is_wanted_is_computed(model):
    own = modules_of(model)
    blocks, head = [watch(block) for block in own.model.layers], watch(own.lm_head)
    prompt = list(range(10, 30))
    answered = [prompt, *([*prompt, answer] for answer in (5, 6, 7))]
    model.run_one(Request(sequences=answered, sites=[2], taps=[(0, -1)]))
    assert [len(shapes) for shapes in (*blocks, head)] == [1, 1, 0, 0, 0]

    model.run_one(Request(sequences=answered, scored=[(1, 20), (2, 20), (3, 20)]))
    assert [shape[:2] for shape in (*blocks[-1], *head)] == [(1, 20), (1, 1)]


def test_many_logits_are_made_a_few_at_a_time(model, eager, monkeypatch):
    monkeypatch.setitem(forward._LOGITS_AT_ONCE, "cpu", 40 * model.checkpoint.vocab_size)
    head = watch(modules_of(model).lm_head)
    assert_answers(eager, everything(), model.run_one(everything()))
    assert max(shape[1] for shape in head) == 40


def test_a_batch_that_runs_out_of_memory_is_halved(model, eager):
    def cramped(_, given):
        if given[0].shape[:2].numel() > room:
            raise torch.OutOfMemoryError

    modules_of(model).model.layers[2].register_forward_pre_hook(cramped)
    room, request = 100, everything()
    assert_answers(eager, request, model.run_one(request))

    taps, model.schedule.executor.max_tokens = np.array(request.taps), {}
    pooled = model.run_one(replace(request, pools=taps[:, 0], logits=False)).activations[1]
    rows = model.run_one(request).activations[1]
    assert (
        relative_error(pooled, torch.stack([rows[taps[:, 0] == i].mean(0) for i in range(8)]))
        < 1e-5
    )
    room = 10
    with pytest.raises(ModelError, match="out of memory even for the smallest batch"):
        model.run_one(request)


@pytest.mark.parametrize("kind", ["mamba2", "bloom"])
def test_half_precision_weights_can_compute_in_float32(kind, tmp_path):
    folder = save_twin(tmp_path, kind, dtype=torch.bfloat16)
    half, wide = (
        tailrace.load(folder, device="cpu", dtype=dtype, executor="plain")
        for dtype in ("bfloat16", "float32")
    )
    request = replace(last_tokens(random_prompts(20, 9), 2), scored=[(0, 5), (1, 5)])
    request = replace(request, taps=[(0, 3), (1, 3)], gradients=True)
    found, expected = half.run_one(replace(request, float32=True)), wide.run_one(request)
    assert relative_error(found.logits, expected.logits) < 1e-4
    assert relative_error(found.gradients[2], expected.gradients[2]) < 1e-4
    assert half.run_one(request).activations[2].dtype == torch.bfloat16
    assert {x.dtype for x in modules_of(half).get_input_embeddings().parameters()} == {
        torch.bfloat16
    }


@pytest.mark.parametrize(
    ("kind", "context", "rotary"), [("phi3", 512, LONGROPE), ("llama", 16, DYNAMIC)]
)
def test_rotary_scaling_goes_by_each_prompts_own_length(tmp_path, kind, context, rotary):
    folder = save_twin(tmp_path, kind, context=context, rope_parameters=dict(rotary))
    model = tailrace.load(folder, device="cpu")
    assert model.executor == "plain" and "length of the prompt" in model.executor_reason
    (long,) = random_prompts(40)
    assert_as_alone(folder, model, [long[:10], long, long[:16], long[:17], long[:30]])
    assert_as_alone(folder, model, [long[:20], long[:16]])  # after a longer one


def test_a_model_in_memory_is_left_as_it_was(tmp_path):
    folder = save_twin(tmp_path, "phi3", rope_parameters=dict(LONGROPE))
    theirs = load_eager(folder).requires_grad_().train()
    before = copy.deepcopy(dict(theirs.named_buffers()) | theirs.state_dict())
    model = tailrace.load(theirs, tokenizer=tailrace.load(folder).tokenizer)
    assert_as_alone(folder, model, random_prompts(5, 30))
    after = dict(theirs.named_buffers()) | theirs.state_dict()
    assert all(torch.equal(after[name], value) for name, value in before.items())
    assert all(x.training and "forward" not in vars(x) for x in theirs.modules())
    assert modules_of(model).lm_head.weight.data_ptr() == theirs.lm_head.weight.data_ptr()


def test_an_adapter_is_applied(checkpoint, tmp_path):
    adapted = save_adapter(checkpoint(), tmp_path)
    model = tailrace.load(checkpoint(), device="cpu", executor="plain", adapter=tmp_path)
    assert_answers(adapted, everything(), model.run_one(everything()))


def test_a_capture_is_the_trees_and_resumes_on_either(
    shared_model, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr("tailrace.jobs.capture.shards.MAX_SHARD_ROWS", 256)
    tree = tailrace.load(checkpoint("gemma2"), device="cpu")
    expected = tailrace.capture(tree, DATA, tmp_path / "tree", **CAPTURE)
    assert_same_store(tailrace.capture(shared_model, DATA, tmp_path / "plain", **CAPTURE), expected)
    for shard in list((tmp_path / "tree").glob("activations.zarr/resid/*/c.1.*")):
        shard.unlink()
    resumed = tailrace.capture(shared_model, DATA, tmp_path / "tree", **CAPTURE)
    assert_same_store(resumed, tailrace.open(tmp_path / "plain"))


@pytest.mark.parametrize(
    ("options", "advice"), [({"stages": 2}, "--stages"), ({"memory": "300KiB"}, "Raise --memory")]
)
def test_stages_and_streaming_are_refused(twin, options, advice):
    with pytest.raises(ModelError, match=f"(?s)plain executor, because .* one device.*{advice}"):
        tailrace.load(twin("bloom"), device="cpu", **options).score("a", [" b"])


def test_blocks_that_run_in_a_loop_give_scores_and_no_layers(twin):
    model = tailrace.load(twin("hrm_text"), device="cpu")
    expected = load_eager(twin("hrm_text"))(torch.tensor([[5, 6, 7]]), use_cache=False).logits[
        :, -1
    ]
    assert relative_error(model.logits([[5, 6, 7]]), expected) < 1e-4
    with pytest.raises(ModelError, match="exactly once for each token"):
        model.residuals("What is", 1)


def test_plan_says_which_executor_and_why(twin):
    facts = tailrace.plan(twin("bloom"), ["a b", "a c"], device="cpu", tflops=1)
    model = tailrace.load(twin("bloom"), device="cpu")
    assert (facts["executor"], facts["executor_reason"]) == ("plain", model.executor_reason)
    assert facts["tokens_computed"] == sum(map(len, model.encode(["a b", "a c"])))


@pytest.mark.gpu
def test_on_a_gpu(checkpoint, shared_model):
    options = {"device": "cuda:0", "dtype": "float32", "executor": "plain"}
    with tailrace.load(checkpoint("gemma2"), **options) as model:
        assert_same_outputs(model, shared_model)
        prompts = ["What is", "the capital of Answer"]
        assert model.generate(prompts) == shared_model.generate(prompts)
