"""`residuals`, `score` and `generate`, with and without edits, in each precision."""

import subprocess
import sys
from functools import partial

import pytest
import torch

import tailrace
from tailrace import Edit, ModelError
from tests.engine.reference import hooked_pass, score
from tests.gpus import GPUS
from tests.models import CONTEXT, D_MODEL, DEPTH, FAMILIES, eager_pass, load_eager, relative_error

TEXTS = ["What is the capital of France?", "What is", "Answer: A", "What is the capital of Peru?"]
VECTOR = torch.randn(D_MODEL, generator=torch.Generator().manual_seed(0))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def model(checkpoint):
    return tailrace.load(checkpoint("gemma2"), dtype="float32")


@pytest.fixture(scope="module")
def eager(checkpoint):
    return load_eager(checkpoint("gemma2"))


def test_a_prompt_gives_one_vector_alone_in_any_batch_and_in_any_order(model):
    together = model.residuals(TEXTS, layers=[3, 1])
    assert together.shape == (2, len(TEXTS), D_MODEL)
    alone = torch.cat([model.residuals([text], layers=[3, 1]) for text in TEXTS], 1)
    assert relative_error(together, alone) < 1e-5
    assert relative_error(model.residuals(TEXTS[::-1], layers=[3, 1]).flip(1), alone) < 1e-5


def test_captured_values_do_not_change_afterwards(model):
    early = model.residuals(TEXTS, layers=[0, 1])
    saved = early.clone()
    deep = model.residuals(TEXTS, layers=[0, 1, DEPTH], edits=[Edit(layer=2, add=VECTOR)])
    assert torch.equal(early, saved)
    assert relative_error(deep[:2], saved) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_within_twice_the_error_of_transformers(checkpoint, family, device):
    folder, ids = checkpoint(family, dtype=torch.bfloat16), list(range(5, 45))
    exact = eager_pass(load_eager(folder), ids)[0][1:, 20:]
    stock = eager_pass(load_eager(folder, torch.bfloat16), ids)[0][1:, 20:]
    model = tailrace.load(folder, dtype="bfloat16", device=device)
    ours = model.residuals([ids[:stop] for stop in range(21, 41)])
    assert relative_error(ours, exact) < 2 * relative_error(stock, exact)


@torch.no_grad()
def test_scores_with_an_edit_equal_a_hook(model, eager):
    edit, answers = Edit(layer=2, add=VECTOR), [" A", " a longer one"]
    length, expected = len(model.encode(TEXTS[0])[0]), []
    for ids in model.encode([TEXTS[0] + answer for answer in answers]):
        expected.append(score(hooked_pass(eager, ids, [edit.on_prompt(length)])[1], ids, length))
    torch.testing.assert_close(model.score(TEXTS[0], answers, edits=[edit]), torch.stack(expected))


def test_a_self_patch_and_zero_strength_change_nothing(model):
    own = model.residuals(TEXTS[:1], layers=[2])[0, 0]
    plain = model.score(TEXTS[0], [" A", " B C"])
    for edit in (Edit(layer=2, replace=own), Edit(layer=2, add=0 * VECTOR, positions="all")):
        torch.testing.assert_close(model.score(TEXTS[0], [" A", " B C"], edits=[edit]), plain)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_small_edit_has_its_float32_effect_in_bfloat16(checkpoint, family, device):
    folder, edits = checkpoint(family, dtype=torch.bfloat16), [Edit(layer=1, add=1e-3 * VECTOR)]
    half = tailrace.load(folder, dtype="bfloat16", device=device)
    full = tailrace.load(folder, dtype="float32", device="cpu")
    for measure in (
        lambda model, **options: model.residuals(TEXTS, [DEPTH], **options),
        lambda model, **options: model.score(TEXTS[0], [" A", " B C"], **options),
    ):
        effect = measure(full, edits=edits) - measure(full)
        assert relative_error(measure(half, edits=edits) - measure(half), effect) < 0.01
        assert relative_error(measure(half, upcast=True), measure(full)) < 1e-5
    assert half.residuals(TEXTS, [DEPTH], edits=[Edit(layer=1, add=9 * VECTOR)]).itemsize == 2


def test_an_edit_that_is_small_on_a_later_prompt_counts_as_small(checkpoint):
    half = tailrace.load(checkpoint(dtype=torch.bfloat16), dtype="bfloat16")
    near = half.residuals(TEXTS[1], 1)[0, 0].float() + 1e-3 * VECTOR
    assert half.residuals(TEXTS, DEPTH, edits=[Edit(layer=1, replace=near)]).itemsize == 4


def test_steered_text_has_the_precision_of_its_baseline(checkpoint):
    half = tailrace.load(checkpoint(dtype=torch.bfloat16), dtype="bfloat16")
    faint = [Edit(layer=1, positions="all", add=1e-9 * VECTOR)]
    for upcast in (False, True):
        plain = half.generate(TEXTS, max_new_tokens=8, upcast=upcast)
        assert half.generate(TEXTS, max_new_tokens=8, upcast=upcast, edits=faint) == plain


@pytest.mark.parametrize("device", DEVICES)
def test_a_value_that_is_not_finite_is_an_error(checkpoint, device):
    model = tailrace.load(checkpoint(), dtype="float16", device=device)
    edits = [Edit(layer=1, add=torch.full([D_MODEL], 1e5))]
    for ask in (model.residuals, model.generate, partial(model.score, answers=[" A"])):
        with pytest.raises(ModelError, match=r"not finite.*float16 ends"):
            ask(TEXTS[0], edits=edits)
    assert model.residuals(TEXTS[0]).isfinite().all()


def test_a_mean_leaves_out_the_first_token(model, eager):
    means = [eager_pass(eager, ids)[0][1:, 1:].mean(1) for ids in model.encode(TEXTS)]
    assert relative_error(model.residuals(TEXTS, pool="mean"), torch.stack(means, 1)) < 1e-4


@pytest.mark.parametrize("device", GPUS)
def test_a_gpu_gives_the_answers_of_the_cpu(checkpoint, device):
    folder, options = checkpoint(), {"chat": True, "edits": [Edit(layer=2, add=VECTOR)]}
    cpu, gpu = (tailrace.load(folder, dtype="float32", device=d) for d in ("cpu", device))
    for pool in (None, "mean"):
        ours, theirs = (model.residuals(TEXTS, pool=pool, **options) for model in (gpu, cpu))
        assert relative_error(ours, theirs) < 1e-5
    ours, theirs = (model.score(TEXTS[0], ["A", "B C"], **options) for model in (gpu, cpu))
    assert relative_error(ours, theirs) < 1e-5
    ours, theirs = (model.generate(TEXTS, max_new_tokens=4, **options) for model in (gpu, cpu))
    assert ours == theirs


@torch.no_grad()
@pytest.mark.parametrize("positions", [None, -1, "all"])
def test_generation_equals_a_hooked_pass_a_token(model, eager, positions):
    edits = [Edit(layer=2, positions=positions, add=3 * VECTOR)] if positions else []
    expected = []
    for prompt in model.encode(TEXTS):
        ids, tied = prompt.tolist(), [edit.on_prompt(len(prompt)) for edit in edits]
        while len(ids) < len(prompt) + 6:
            token = int(hooked_pass(eager, ids, tied)[1][-1].argmax())
            if token == model.tokenizer.eos_token_id:
                break
            ids.append(token)
        expected.append(model.tokenizer.decode(ids[len(prompt) :]))
    assert model.generate(TEXTS, max_new_tokens=6, edits=edits) == expected
    assert model.generate(TEXTS[0], max_new_tokens=6, edits=edits) == expected[0]


def test_sampling_follows_the_seed(model):
    first, again, other = (model.generate("What", temperature=1.0, seed=s) for s in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.residuals(["ok", [5] * (CONTEXT + 1)]), "Prompt 1: it has 513 tokens"),
        (lambda model: model.residuals([[5, 9999]]), "token ids"),
        (lambda model: model.residuals([]), "list of prompts"),
        (lambda model: model.residuals(TEXTS, [DEPTH + 1]), "no layer 5"),
        (lambda model: model.residuals(TEXTS, edits=[Edit(layer=1, add=VECTOR[:3])]), "48"),
        (lambda model: model.residuals(TEXTS, edits=[Edit(layer=9, add=VECTOR)]), "no layer 9"),
        (lambda model: model.score("What i", ["s"]), "whole tokens"),
        (lambda model: model.generate("What", max_new_tokens=CONTEXT + 1), "tokens"),
        (lambda model: model.residuals([5, 6]), "list of prompts"),
        (lambda model: model.residuals([[5.5]]), "list of token ids"),
        (lambda model: model.residuals([None]), "not a text"),
        (lambda model: model.residuals("\ud83d"), "not a character"),
        (lambda model: model.residuals(TEXTS, "3"), "layers cannot be '3'"),
        (lambda model: model.residuals(TEXTS, [True]), "layers cannot be"),
        (lambda model: model.residuals(TEXTS, pool="max"), "pool cannot be"),
        (lambda model: model.residuals([[5]], pool="mean"), "leaves out the first"),
        (lambda model: model.residuals(TEXTS, edits=Edit(layer=1, add=VECTOR)), "list of Edits"),
        (lambda model: model.residuals(TEXTS, chat="no"), "True or False"),
        (lambda model: model.residuals([[5, 6]], chat=True), "chat would be ignored"),
        (lambda model: model.encode(TEXTS, chat_template_kwargs={"a": 1}), "would be ignored"),
        (lambda model: model.score("What", " A"), "a list of texts"),
        (lambda model: model.score("What", [1, 2]), "all as text"),
        (lambda model: model.score(TEXTS, [[" A"]]), "for each of the"),
        (lambda model: model.generate("What", max_new_tokens=2.5), "a whole number"),
        (lambda model: model.generate("What", temperature=float("nan")), "temperature"),
        (lambda model: model.generate("What", seed="1"), "seed"),
        (lambda _: Edit(layer=1), "exactly one"),
        (lambda _: Edit(layer=1, positions=[1, 2, 3], add=torch.ones(2, 4)), "each position"),
    ],
)
def test_mistakes_are_named(model, call, cause):
    with pytest.raises(ModelError, match=cause):
        call(model)


def test_transformers_is_imported_only_for_a_model():
    check = "assert not {'transformers', 'torch._dynamo'} & sys.modules.keys()"
    code = f"import sys, tailrace.jobs.capture.job; {check}"
    subprocess.run([sys.executable, "-c", code], check=True)
