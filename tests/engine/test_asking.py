"""Sites and edits as users meet them, through a model's own methods."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import tailrace
from tailrace import Edit, ModelError
from tailrace.engine.models.twin import twin_config, twin_model
from tests.engine.plain_hooks import hooked_sites
from tests.gpus import GPUS
from tests.models import D_MODEL, DEPTH, relative_error

TEXTS = ["Question: What is the capital of France?", "Question: What is 2 + 2?", "A B"]
Z = "blocks.1.attn.hook_z"
VECTOR = torch.randn(D_MODEL, generator=torch.Generator().manual_seed(0))
EXECUTORS = [None, "plain"]


@pytest.fixture(params=EXECUTORS)
def model(request, pair):
    return pair("llama", request.param)[0]


@pytest.fixture
def eager(pair):
    return pair("llama")[1]


def logits_of(eager, ids, *edits):
    with torch.no_grad():
        return hooked_sites(eager, ids, edits)[1]


def test_activations_have_a_row_for_each_token_that_is_asked_for(model, eager):
    seen = [hooked_sites(eager, ids)[0] for ids in model.encode(TEXTS)]
    for tokens, rows in [
        ("last", [[-1]] * 3),
        ("all", [slice(None)] * 3),
        ([-1, 0], [[-1, 0]] * 3),
        ([[2], [], [0, 1]], [[2], [], [0, 1]]),
    ]:
        found = model.activations(TEXTS, [Z, "blocks.2.hook_resid_pre"], tokens=tokens)
        assert list(found) == [Z, "blocks.2.hook_resid_pre"]
        for site in (Z, 2):
            expected = torch.cat([own[site][at] for own, at in zip(seen, rows, strict=True)])
            assert relative_error(found[site], expected.detach()) < 1e-4


@pytest.mark.parametrize(
    "family", ["gemma2", "gpt_neox", "granite", "mixtral", "qwen3_5_text", "bloom", "opt"]
)
def test_the_parts_sum_to_the_residual_and_a_self_patch_changes_nothing(pair, family):
    model, _ = pair(family)
    depth, [ids] = model.checkpoint.depth, model.encode(TEXTS[0])
    parts = model.activations([ids], ["blocks.*.hook_attn_out", "blocks.*.hook_mlp_out"])
    first, last = model.residuals([ids], [0, depth])
    assert len(parts) == 2 * depth
    assert relative_error(first + sum(parts.values()), last) < 1e-5

    sites = [
        site for site, place in model.checkpoint.sites.block(1).places.items() if place.editable
    ]
    own = model.activations([ids], sites, tokens="all")
    edits = [Edit(site=site, positions=range(len(ids)), replace=own[site]) for site in sites]
    assert relative_error(model.logits([ids], edits=edits), model.logits([ids])) < 1e-5


@torch.no_grad()
@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("llama", "model.layers.1.mlp.act_fn"),
        ("llama4_text", "model.layers.1.feed_forward.shared_expert.activation_fn"),
        ("llama", "model.layers.1.self_attn"),
        ("gemma3_text", "model.layers.2.self_attn.q_norm"),
        ("gemma3_text", "model.embed_tokens"),
        ("gpt2", "transformer.wpe"),
        ("gpt2", "transformer.ln_f"),
        ("granite", "model.norm"),
    ],
)
def test_any_module_is_read_and_edited_by_its_path(pair, family, path, executor):
    model, eager = pair(family, executor)
    [ids], seen = model.encode(TEXTS[0]), []

    def double_second_token(_, __, output):
        x = (output[0] if isinstance(output, tuple) else output).clone()
        rows = x[0].transpose(0, 1) if path.endswith("q_norm") else x.flatten(0, -2)
        rows[1] *= 2
        seen.append(rows)
        return (x, *output[1:]) if isinstance(output, tuple) else x

    with eager.get_submodule(path).register_forward_hook(double_second_token):
        expected = eager(torch.tensor(ids)[None]).logits[0]
    asked = {"tokens": "all", "edits": [Edit(site=path, positions=1, scale=2)]}
    assert relative_error(model.activations([ids], path, **asked)[path], seen[0]) < 1e-4
    assert relative_error(model.logits([ids], **asked), expected) < 1e-4


@torch.no_grad()
def test_a_routers_logits_are_read_but_not_edited(pair):
    model, eager = pair("mixtral")
    [ids] = model.encode(TEXTS[0])
    expected = eager(torch.tensor(ids)[None], output_router_logits=True).router_logits
    found = model.activations([ids], "layers.*.mlp.gate", tokens="all")
    assert relative_error(torch.stack(list(found.values())), torch.stack(expected)) < 1e-4
    # The router has chosen its experts by the time that it returns them.
    with pytest.raises(ModelError, match="can be read and not edited"):
        model.logits([ids], edits=[Edit(site="model.layers.0.mlp.gate", scale=0)])


@pytest.mark.parametrize(
    ("family", "site"),
    [
        ("gpt_neox", "blocks.1.hook_resid_mid"),
        ("qwen2_moe", "blocks.*.mlp.hook_post"),
        ("olmo2", "blocks.0.ln2.hook_normalized"),
        ("qwen3_5_text", "blocks.0.attn.hook_z"),
        ("llama", "model.layers.1.mlp.router"),
    ],
)
def test_a_site_that_is_lacking_is_refused_with_those_there_are(pair, family, site):
    with pytest.raises(ModelError, match=r"(?s)has no site.*hook_attn_out.*modules.*mlp"):
        pair(family)[0].activations("A", site)


@torch.no_grad()
def test_attention_over_an_earlier_blocks_keys_is_not_taken_for_the_mlp():
    config = twin_config("gemma4_text")
    config.num_hidden_layers += 1
    config.layer_types.append("sliding_attention")
    config.num_kv_shared_layers = 1
    eager, seen, last = twin_model(config), [], config.num_hidden_layers - 1
    block = eager.model.layers[last]
    with (
        block.post_attention_layernorm.register_forward_hook(lambda *x: seen.append(x[2][0])),
        block.post_feedforward_layernorm.register_forward_hook(lambda *x: seen.append(x[2][0])),
    ):
        eager(torch.tensor([[5, 6, 7]]), use_cache=False)
    sites = [f"blocks.{last}.hook_attn_out", f"blocks.{last}.hook_mlp_out"]
    found = tailrace.load(eager).activations([[5, 6, 7]], sites, tokens="all")
    assert not hasattr(block.self_attn, "k_proj")
    assert relative_error(torch.stack(list(found.values())), torch.stack(seen)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "hook"),
    [
        ("longcat_flash", "hook_attn_out"),  # two attentions, and experts that span both
        ("hrm_text", "hook_mlp_out"),  # its blocks run with no gradients
        ("deepseek_v4", "attn.hook_z"),  # two output projections, one after the other
    ],
)
def test_another_tensor_is_not_taken_for_a_site(kind, hook):
    model = tailrace.load(twin_model(twin_config(kind)))
    with pytest.raises(ModelError, match="has no site"):
        model.activations([[5, 6, 7]], f"blocks.0.{hook}")


def test_what_only_feeds_a_mixer_is_not_taken_for_its_output():
    model = tailrace.load(twin_model(twin_config("zamba2")))
    depth = model.checkpoint.depth
    found = model.activations([[5, 6, 7]], [0, "blocks.*.hook_attn_out", depth])
    last = found.pop(depth)
    assert len(found) == 1 + depth and relative_error(sum(found.values()), last) < 1e-4


def test_a_star_is_the_blocks_that_have_the_site(pair):
    found = pair("qwen3_5_text")[0].activations("A B", "blocks.*.attn.hook_z")
    assert list(found) == ["blocks.3.attn.hook_z"]


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "executor"),
    [
        ("gpt2", None),
        ("gemma2", None),
        ("gemma2", "plain"),
        ("gpt_oss", None),
        ("qwen3_5_text", None),
    ],
)
def test_attention_equals_eager_transformers(pair, family, executor):
    """With a window, a soft cap, sinks and gates, on more tokens than a head is wide."""
    model, eager = pair(family, executor)
    ids, last = list(range(5, 45)), model.checkpoint.depth - 1
    expected = eager(torch.tensor([ids]), output_attentions=True).attentions
    for block in (last, last - 1) if len(expected) > 1 else (last,):
        pattern = model.attention(ids, block=block)
        torch.testing.assert_close(pattern, expected[block - last - 1][0], rtol=1e-4, atol=1e-5)


def test_attention_shows_the_edits_before_it(model):
    pattern = model.attention(
        TEXTS[0],
        1,
        edits=[
            Edit(site="blocks.*.attn.hook_q", positions="all", heads=2, scale=0),
            Edit(site="blocks.*.attn.hook_z", heads=2, scale=0),
        ],
    )
    uniform = torch.ones_like(pattern[2]).tril()
    torch.testing.assert_close(pattern[2], uniform / uniform.sum(-1, keepdim=True))


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "granite"])
def test_logits_the_unembedding_and_the_lens_agree_with_transformers(pair, family):
    model, eager = pair(family)
    depth, sequences = model.checkpoint.depth, model.encode(TEXTS)
    expected = torch.stack([logits_of(eager, ids)[-1] for ids in sequences])
    assert relative_error(model.logits(TEXTS), expected) < 1e-4
    assert relative_error(model.unembed(model.residuals(TEXTS, depth)), expected[None]) < 1e-4
    direction = torch.ones(model.checkpoint.d_model)
    assert relative_error(model.unembed(direction, norm=False), eager.lm_head(direction)) < 1e-5

    lens = model.logit_lens(TEXTS[0], top=3)
    rows = lens.details.to_pylist()
    assert len(rows) == depth * len(sequences[0]) * 3
    best = expected[0].softmax(-1).topk(3)
    assert [row["token_id"] for row in rows[-3:]] == best.indices.tolist()
    assert [row["probability"] for row in rows[-3:]] == pytest.approx(best.values, rel=1e-4)
    assert lens.summary["token"][-1].as_py() == model.tokenizer.decode(best.indices[:1])


def test_the_lens_draws_any_token_as_text(pair):
    figure = pair("llama")[0].logit_lens("$x_$ and", layers=[0, 2]).plot()
    figure.canvas.draw()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["0", "2"]


def test_many_prompts_are_scored_as_each_is_alone(model):
    answers = [[" A", " B C"], [" D"], [" A", " E"]]
    edit = Edit(site=Z, positions=[[1, 2], [], [-1]], heads=0, scale=3)
    scores = model.score(TEXTS, answers, edits=[edit])
    for text, own, positions, row in zip(TEXTS, answers, edit.positions, scores, strict=True):
        edits = [Edit(site=Z, positions=positions, heads=0, scale=3)] if positions else []
        torch.testing.assert_close(row[: len(own)], model.score(text, own, edits=edits))
    assert scores[1, 1] == -torch.inf
    shared = model.score(model.encode(TEXTS), [[7], [8, 9]])
    torch.testing.assert_close(shared[2], model.score(model.encode(TEXTS)[2], [[7], [8, 9]]))


def test_generated_positions_are_those_of_the_answer(model, eager):
    prompt, answer = [5, 6, 7], [8, 9, 10]
    steered = (2, [3, 4, 5], lambda rows, _: rows + VECTOR)
    expected = logits_of(eager, prompt + answer, steered)[2:5].log_softmax(-1)[range(3), answer]
    edits = [Edit(layer=2, positions="generated", add=VECTOR)]
    torch.testing.assert_close(model.score(prompt, [answer], edits=edits)[0], expected.sum())


def test_edits_apply_in_their_order(model):
    add, scale = Edit(layer=2, add=VECTOR), Edit(site="blocks.1.hook_resid_post", scale=3)
    own = model.residuals(TEXTS, 2)
    assert relative_error(model.residuals(TEXTS, 2, edits=[add, scale]), 3 * (own + VECTOR)) < 1e-5
    assert relative_error(model.residuals(TEXTS, 2, edits=[scale, add]), 3 * own + VECTOR) < 1e-5


def test_a_direction_is_ablated_at_every_layer(model):
    edits = [Edit(layer="all", positions="all", project_out=[VECTOR, 2 * VECTOR])]
    rows = model.activations(TEXTS, range(DEPTH + 1), tokens="all", edits=edits)
    cosines = [F.cosine_similarity(x, VECTOR[None]).abs().max() for x in rows.values()]
    assert cosines[0] > 0.01 and max(cosines[1:]) < 1e-5


@pytest.mark.parametrize(
    "edit",
    [
        Edit(site="blocks.1.mlp.hook_post", neurons=3, positions="all", scale=1.01),
        Edit(layer=[1, 2], positions="all", fn=lambda x: x + 1e-3 * VECTOR),
    ],
)
def test_a_small_edit_at_any_site_has_its_float32_effect_in_bfloat16(checkpoint, edit):
    folder = checkpoint(dtype=torch.bfloat16)
    half, full = (tailrace.load(folder, dtype=x, device="cpu") for x in ("bfloat16", "float32"))
    effect = full.logits(TEXTS, edits=[edit]) - full.logits(TEXTS)
    assert relative_error(half.logits(TEXTS, edits=[edit]) - half.logits(TEXTS), effect) < 0.02
    large = Edit(site="blocks.1.hook_mlp_out", add=9 * VECTOR)
    assert half.residuals(TEXTS, DEPTH, edits=[large]).dtype == torch.bfloat16


def test_layers_need_no_measuring_and_a_pass_leaves_no_hook(checkpoint, monkeypatch):
    model = tailrace.load(checkpoint(), device="cpu")
    with monkeypatch.context() as patch:
        patch.setattr("tailrace.engine.anatomy.model_sites.dry_run", None)
        model.activations(TEXTS, "blocks.*.hook_resid_pre", edits=[Edit(layer="all", scale=2)])
    with pytest.raises(ModelError, match="same shape"):
        model.activations(TEXTS, Z, edits=[Edit(site=Z, fn=torch.flatten)])
    modules = model.schedule.stage.weights.blocks[2].modules()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in modules)
    assert pickle.loads(pickle.dumps(model.checkpoint)).sites.shape(Z) == (4, 12)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scale": 0}, "either a layer or a site"),
        ({"layer": Z, "scale": 0}, "use site="),
        ({"site": Z, "scale": 0, "add": VECTOR}, "exactly one"),
        ({"site": Z, "scale": float("nan")}, "finite number"),
        ({"site": Z, "scale": 0, "heads": [1, 1]}, "different ones"),
        ({"site": Z, "scale": 0, "heads": 4}, "no head 4"),
        ({"site": Z, "scale": 0, "neurons": 4}, "has no neurons"),
        ({"layer": 1, "scale": 0, "heads": 0}, "has no heads"),
        ({"site": Z, "add": VECTOR[:5]}, r"needs shape \[4, 12\]"),
        ({"site": "blocks.9.attn.hook_z", "scale": 0}, "blocks are 0 to 3"),
        ({"layer": 1, "project_out": 0 * VECTOR}, "is zero"),
        ({"layer": 1, "scale": 0, "positions": [[0], [1]]}, "for 2 items, but there are 3"),
        ({"layer": 1, "scale": 0, "positions": "last:city"}, "names a column"),
        ({"layer": 1, "scale": 0, "positions": "generated"}, "changes no token"),
        ({"layer": 1, "scale": 0, "positions": "first"}, "positions are"),
        ({"site": Z, "fn": lambda x: x / 0}, "not finite"),
    ],
)
def test_a_mistake_in_an_edit_is_named(pair, options, cause):
    with pytest.raises(ModelError, match=cause):
        pair("llama")[0].activations(TEXTS, [Z, 3], edits=[Edit(**options)])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.activations(TEXTS, []), "sites cannot be"),
        (lambda model: model.activations(TEXTS, "blocks.1.attn.hook_pattern"), "model.attention"),
        (lambda model: model.activations(TEXTS, Z, tokens=9), "Prompt 2: it has"),
        (lambda model: model.activations(TEXTS, Z, tokens="first"), "tokens cannot be"),
        (lambda model: model.activations(TEXTS, Z, tokens="assistant"), "names no token"),
        (lambda model: model.activations(TEXTS, "lm_head"), "model.logits"),
        (lambda model: model.attention(TEXTS, 0), "one text or conversation"),
        (lambda model: model.attention("A", DEPTH), "from 0 to 3"),
        (lambda model: model.unembed(VECTOR[:5]), "48"),
        (lambda model: model.logit_lens("A", top=0), "top cannot be"),
    ],
)
def test_a_mistake_in_a_question_is_named(pair, call, cause):
    with pytest.raises(ModelError, match=cause):
        call(pair("llama")[0])


def test_every_method_takes_messages(pair):
    model, _ = pair("llama")
    messages = [{"role": "user", "content": TEXTS[0]}]
    for ask in (
        model.logits,
        lambda prompt, **chat: model.activations(prompt, Z, **chat)[Z],
        lambda prompt, **chat: model.attention(prompt, 0, **chat),
        lambda prompt, **chat: model.score([prompt] * 2, ["A"], **chat),
        lambda prompt, **chat: torch.tensor(
            model.logit_lens(prompt, **chat).details["token_id"].to_pylist()
        ),
    ):
        assert torch.equal(ask(messages, chat=True), ask(TEXTS[0], chat=True))


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("device", GPUS[:1])
def test_a_gpu_reads_and_edits_sites_as_the_cpu_does(checkpoint, device, executor):
    cpu, gpu = (
        tailrace.load(checkpoint(), dtype="float32", device=name, executor=executor)
        for name in ("cpu", device)
    )
    edits = [
        Edit(site=Z, positions=[[1], [2], [0]], heads=1, donor=1),
        Edit(site="blocks.*.ln2.hook_normalized", positions="all", project_out=VECTOR),
        Edit(site=["model.embed_tokens", "model.norm"], fn=torch.tanh),
    ]
    for ask in (
        lambda model: model.activations(TEXTS, "blocks.3.attn.hook_k", edits=edits).popitem()[1],
        lambda model: model.logits(TEXTS, edits=edits),
        lambda model: model.attention(TEXTS[0], 2, edits=edits[1:]),
    ):
        assert relative_error(ask(gpu), ask(cpu)) < 1e-4
