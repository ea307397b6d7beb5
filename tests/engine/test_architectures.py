"""Architectures that differ, through every job, against hooks on eager transformers."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING

import tailrace
from tailrace import Edit, ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.twin import twin_config
from tailrace.kernels.options import project_options
from tests.capture.questions import questions
from tests.causal.reference import make_saes
from tests.models import (
    ARCHITECTURES,
    blocks_of,
    eager_pass,
    load_eager,
    relative_error,
    residual_of,
)

PROMPT, ANSWERS = list(range(10, 24)), [[40, 41], [42], [43, 44, 45]]
WIDTH = 64


class Pair(NamedTuple):
    kind: str
    model: tailrace.Model
    eager: torch.nn.Module


@pytest.fixture(scope="module", params=ARCHITECTURES)
def pair(request, checkpoint):
    folder = checkpoint(request.param)
    return Pair(request.param, tailrace.load(folder, device="cpu"), load_eager(folder))


def edited(eager, layer, change):
    """While inside, `change` is applied to the residuals [tokens, d_model] of `layer`."""

    def hook(_, __, output):
        x = change(residual_of(output).clone())[None]
        return (x, *output[1:]) if isinstance(output, tuple) else x

    return blocks_of(eager)[layer - 1].register_forward_hook(hook)


def put(position, vector):
    def change(x):
        x[position] = vector
        return x

    return change


def score(eager, prompt, answer):
    logits = eager(torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(answer)), answer].sum()


def lens(eager, x):
    """The model's own logits, had its last block given these residuals."""
    with edited(eager, len(blocks_of(eager)), lambda _: x):
        return eager(torch.zeros(1, len(x)).long(), use_cache=False).logits[0]


def test_the_executor(pair):
    assert pair.model.executor == ARCHITECTURES[pair.kind]


def test_capture_lens_and_probe(pair, tmp_path):
    store = tailrace.capture(pair.model, questions(12), tmp_path)
    prompts = store.tokens["prompt"].to_pylist()[:3]
    expected = torch.stack([eager_pass(pair.eager, ids)[0][:, -1] for ids in prompts], 1)
    for layer in store.layers:
        assert relative_error(store.read(layer)[:3], expected[layer]) < 1e-4

    firsts = [[ids[0] for ids in each] for each in store.tokens["answers"].to_pylist()]
    rows = [row for row in tailrace.lens(store).details.to_pylist() if row["item"] < 3]
    assert len(rows) == 3 * len(store.layers)
    logits = lens(pair.eager, expected.flatten(0, 1)).unflatten(0, expected.shape[:2])
    for row in rows:
        wanted = logits[row["layer"], row["item"], firsts[row["item"]]]
        np.testing.assert_allclose(row["scores"], wanted, atol=2e-4)

    probed = tailrace.probe(store, layers=[1], folds=2).summary
    assert probed["n"].to_pylist() == [12]


def test_an_edit_and_generation(pair):
    model, eager = pair.model, pair.eager
    vector = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
    edits, ids = [Edit(layer=1, positions="all", add=vector)], list(PROMPT)
    with edited(eager, 1, lambda x: x + vector):
        expected = torch.stack([score(eager, PROMPT, answer) for answer in ANSWERS])
        while len(ids) < len(PROMPT) + 4 and ids[-1] != model.tokenizer.eos_token_id:
            ids.append(int(eager_pass(eager, ids)[1][-1].argmax()))
    assert relative_error(model.score(PROMPT, ANSWERS, edits=edits), expected) < 1e-4
    (text,) = model.generate([PROMPT], max_new_tokens=4, edits=edits)
    assert model.tokenizer.decode(PROMPT) + text == model.tokenizer.decode(ids).removesuffix(
        model.tokenizer.eos_token
    )


def test_patching(pair):
    model, eager = pair.model, pair.eager
    row = {"clean": "What is A B C", "corrupted": "What is D B C", "answer": " A", "wrong": " D"}
    clean, corrupted = (model.encode(row[name])[0].tolist() for name in ("clean", "corrupted"))
    answer, foil = (model.tokenizer.encode(f" {x}", add_special_tokens=False) for x in "AD")

    def measure():
        return score(eager, corrupted, answer) - score(eager, corrupted, foil)

    donors, plain = eager_pass(eager, clean)[0], measure()
    details = tailrace.patch(model, pairs=[row], layers=[1, 2], positions=[-3, -1]).details
    assert len(details) == 4
    for cell in details.to_pylist():
        layer, position = cell["layer"], cell["position"]
        with edited(eager, layer, put(position, donors[layer, position])):
            assert cell["effect"] == pytest.approx(float(measure() - plain), abs=1e-4)


def test_mechelk(pair):
    eager, saes, last = pair.eager, make_saes([1], d_model=WIDTH), len(PROMPT) - 1
    found = tailrace.audit(pair.model, saes, PROMPT, ANSWERS, 0)
    donors, plain = eager_pass(eager, PROMPT + ANSWERS[0])[0], score(eager, PROMPT, ANSWERS[0])
    for layer, effect in enumerate(found.effects, 1):
        with edited(eager, layer, put(last, donors[layer, -1])):
            assert effect == pytest.approx(
                float(score(eager, PROMPT, ANSWERS[0]) - plain), abs=1e-4
            )
    x = donors[1, last].clone().requires_grad_()
    with edited(eager, 1, put(last, x)):
        (gradient,) = torch.autograd.grad(score(eager, PROMPT, ANSWERS[0]), x)
    directions = torch.nn.functional.normalize(saes[1].W_dec[found.features], dim=1)
    assert relative_error(found.cks, directions @ gradient) < 1e-4


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_5_text", "phi"])
def test_streaming_reads_a_few_blocks_at_a_time(checkpoint, kind):
    model = tailrace.load(checkpoint(kind), device="cpu")
    block_bytes = 4 * max(block.weights for block in model.checkpoint.block_sizes)
    streamed = tailrace.load(checkpoint(kind), device="cpu", memory=2 * block_bytes)
    assert relative_error(streamed.score(PROMPT, ANSWERS), model.score(PROMPT, ANSWERS)) < 1e-5
    assert len(streamed.schedule.weights.blocks) == 1


@pytest.mark.parametrize("kind", ["mixtral", "bert"])
def test_a_worker_gets_the_same_model_from_a_pickle(checkpoint, kind):
    model = tailrace.load(checkpoint(kind), device="cpu")
    copied, head = pickle.loads(pickle.dumps((model.checkpoint, model.checkpoint.head())))
    last = tailrace.load(copied, device="cpu").residuals([PROMPT], copied.depth)[0]
    expected = load_eager(checkpoint(kind))(torch.tensor([PROMPT])).logits[0, -1:]
    assert relative_error(project_options(last, head), expected) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "bert"])
def test_on_a_gpu_however_often_it_is_asked(checkpoint, kind):
    """A pass that comes up again is replayed as a graph, where the model allows one."""
    model = tailrace.load(checkpoint(kind), device="cuda:0", dtype="float32")
    for start in range(5):
        prompt = [token + start for token in PROMPT]
        expected = torch.stack([score(load_eager(checkpoint(kind)), prompt, a) for a in ANSWERS])
        assert relative_error(model.score(prompt, ANSWERS), expected) < 1e-4


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v3", "granite", "mamba2"])
def test_half_precision_weights_also_run_in_float32(checkpoint, tmp_path, kind):
    load_eager(checkpoint(kind), torch.bfloat16).save_pretrained(tmp_path)
    model = tailrace.load(tmp_path, device="cpu", dtype="bfloat16")
    expected = eager_pass(load_eager(tmp_path), PROMPT)[0][1:, -1]
    assert relative_error(model.residuals([PROMPT], upcast=True)[:, 0], expected) < 1e-4
    assert relative_error(model.residuals([PROMPT], 1)[:, 0], expected[:1]) < 0.03


@pytest.mark.parametrize(
    ("kind", "settings", "norm"),
    [
        ("cohere", {"logit_scale": 0.3}, "layer"),  # its norm has an RMS norm's attributes
        ("minicpm3", {}, "rms"),  # it scales the unembedding's input
        ("olmo", {}, "layer"),  # its norm has no weight
        ("openai-gpt", {}, "none"),
        ("modernbert-decoder", {"pad_token_id": 2}, "own"),  # a norm, and then more
        ("opt", {"word_embed_proj_dim": 32, "do_layer_norm_before": False}, "own"),
        ("hy_v4", {}, "own"),  # its residual is several streams
    ],
)
def test_the_head_is_the_models_own(checkpoint, kind, settings, norm):
    folder = checkpoint(kind, **settings)
    model, eager = tailrace.load(folder, device="cpu"), load_eager(folder)
    head, expected = model.checkpoint.head(), eager(torch.tensor([PROMPT])).logits[0, -1:]
    last = model.residuals([PROMPT], model.checkpoint.depth)[0]
    assert head.norm == norm
    assert relative_error(project_options(last, head), expected) < 1e-4
    assert relative_error(model.score(PROMPT, [[9]]), expected.log_softmax(1)[:, 9]) < 1e-4


@pytest.mark.skipif("inkling2_text" not in CONFIG_MAPPING, reason="this transformers lacks it")
def test_logits_that_no_one_residual_decides_have_no_lens(checkpoint, tmp_path):
    folder = checkpoint("inkling2_text")
    store = tailrace.capture(folder, questions(2), tmp_path)
    prompt, answers = (store.tokens[name][0].as_py() for name in ("prompt", "answers"))
    expected = [float(score(load_eager(folder), prompt, answer)) for answer in answers]
    assert store.scores()["scores"][0].as_py() == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ModelError, match="more than its last block's output"):
        tailrace.lens(store)


@pytest.mark.parametrize("kind", ["xlm", "reformer"])
def test_a_model_with_no_layers_to_number_is_refused(tmp_path, kind):
    twin_config(kind).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="has no layers"):
        tailrace.load(tmp_path)


def test_the_context_of_a_model_that_states_none(checkpoint):
    assert Checkpoint(checkpoint("mamba")).context > 10**9
    assert Checkpoint(checkpoint("olmo3")).context == 512


def test_pythias_trained_weights():
    name, text = "EleutherAI/pythia-160m", "The Eiffel Tower is in the city of"
    model = tailrace.load(name, device="cpu")
    expected, logits = eager_pass(load_eager(name), model.tokenizer(text).input_ids)
    assert relative_error(model.residuals([text])[:, 0], expected[1:, -1]) < 1e-4
    assert relative_error(project_options(expected[-1], model.checkpoint.head()), logits) < 1e-4
    assert model.score(text, [" Paris", " Rome"]).argmax() == 0
