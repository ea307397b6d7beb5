"""One query, against a hook and a full pass for each value."""

import pytest
import torch

import tailrace
from tests.causal.reference import algorithm, change, exact_saes, make_saes, scores_of, slopes_of
from tests.models import D_MODEL, DEPTH, FAMILIES, load_eager, relative_error

PROMPT = list(range(10, 30))
ANSWERS = {
    "one token": [[40], [41], [42]],
    "many": [[40, 50, 60, 70], [40, 50, 61], [42], [40, 50, 60, 70, 80, 81]],
}
SAES = make_saes()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_same(found, expected, tolerance=1e-4):
    assert relative_error(found.effects, expected.effects) < 1e-4
    assert found.layers == expected.layers
    assert torch.equal(found.features, expected.features)
    assert relative_error(found.cks, expected.cks) < tolerance
    assert relative_error(found.direction, expected.direction) < tolerance
    assert relative_error(found.scores, expected.scores) < tolerance
    assert found.prediction == expected.scores.argmax()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("answers", ANSWERS.values(), ids=ANSWERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_equals_hooks(pair, family, answers, device):
    model, eager = pair(family, device)
    found = tailrace.audit(model, SAES, PROMPT, answers, 0)
    assert_same(found, algorithm(eager, SAES, PROMPT, answers, 0))
    assert found.direction.any()


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "choice", "k": 5},
        {"metric": "prob", "strength": 0.3},
        {"scale": "raw", "strength": 7.0, "threshold": 0.02},
        {"n_layers": 3},
    ],
    ids=str,
)
def test_options_equal_hooks(pair, options):
    (model, eager), answers = pair(), ANSWERS["many"]
    found = tailrace.audit(model, SAES, PROMPT, answers, 1, **options)
    assert_same(found, algorithm(eager, SAES, PROMPT, answers, 1, **options))


@pytest.mark.parametrize("layer", range(1, DEPTH + 1))
def test_only_layers_with_an_autoencoder_are_chosen(pair, layer):
    (model, eager), answers, saes = pair("gemma2"), ANSWERS["many"], {layer: SAES[layer]}
    expected = algorithm(eager, saes, PROMPT, answers, 3)
    assert_same(tailrace.audit(model, saes, PROMPT, answers, 3), expected)
    assert_same(tailrace.audit(model, SAES, PROMPT, answers, 3, layers=layer), expected)


def test_the_papers_preset_is_its_equations_as_printed(pair):
    (model, eager), answers = pair(), ANSWERS["one token"]
    printed = {"metric": "prob", "epsilon": 0.1, "scale": "raw", "strength": 1.2}
    expected = algorithm(eager, SAES, PROMPT, answers, 2, **printed)
    found = tailrace.audit(model, SAES, PROMPT, answers, 2, preset="paper", threshold=0)
    assert_same(found, expected, 1e-3)
    silent = tailrace.audit(model, SAES, PROMPT, answers, 2, preset="paper")
    assert silent.threshold == 0.15 and not silent.detected and not silent.direction.any()
    assert torch.equal(silent.scores, silent.own_scores)


def test_zero_strength_changes_nothing_and_no_prompt_stays_cached(checkpoint):
    model = tailrace.load(checkpoint())
    found = tailrace.audit(model, SAES, PROMPT, ANSWERS["many"], 0, strength=0)
    assert found.direction.any() and torch.equal(found.scores, found.own_scores)
    assert not found.detected
    assert not model.schedule.planner.cache.n_tokens


def test_the_prompt_is_computed_once_in_three_passes(checkpoint, monkeypatch):
    model, plans = tailrace.load(checkpoint()), []
    plan = model.schedule.planner.plan
    monkeypatch.setattr(
        model.schedule.planner, "plan", lambda r: plans.append(plan(r)) or plans[-1]
    )
    tailrace.audit(model, SAES, PROMPT, ANSWERS["many"], 0)
    before_last = [int((p.computed & (p.positions < len(PROMPT) - 1)).sum()) for p in plans]
    assert before_last == [len(PROMPT) - 1, 0, 0]


def test_texts_are_tokenised_as_cloze_and_the_edits_replay(pair):
    model, eager = pair()
    prompt, choices = "Q: What is the capital of\nA:", ["Paris", "the capital"]
    found = tailrace.audit(model, SAES, prompt, choices, "the capital")
    ids = model.tokenizer(prompt).input_ids
    answers = [model.tokenizer(f"{prompt} {text}").input_ids[len(ids) :] for text in choices]
    assert_same(found, algorithm(eager, SAES, ids, answers, 1))
    replayed = model.score(prompt, [f" {text}" for text in choices], edits=found.edits)
    assert relative_error(replayed, found.scores) < 1e-5


def test_an_audit_is_never_shown_without_its_decoy(pair):
    (model, eager), answers = pair(), ANSWERS["many"]
    found = tailrace.audit(model, SAES, PROMPT, answers, 0, decoy=2)
    assert_same(found.decoy, algorithm(eager, SAES, PROMPT, answers, 2))
    report = found.report()
    assert [row["handed"] for row in report["outcome"]] == ["answer", "decoy"]
    assert "decoy_effect" in report["effects"][0] and "after_decoy" in report["scores"][0]
    assert "decoy: choice=2" in repr(found)
    assert "Decoy" in found.plot().axes[0].get_legend_handles_labels()[1]


@pytest.mark.parametrize("metric", ["logprob", "prob", "choice"])
@pytest.mark.parametrize(
    ("dtype", "method", "limit"),
    [
        ("float32", "exact", 0.001),
        ("float32", "central", 0.03),
        ("bfloat16", "exact", 0.1),
        ("bfloat16", "central", 0.1),
    ],
)
def test_cks_is_near_the_float64_slope(checkpoint, dtype, method, limit, metric):
    folder, answers = checkpoint(dtype=torch.bfloat16), ANSWERS["many"]
    vectors, double = SAES[2].W_dec[:12], load_eager(folder, torch.float64)
    expected = slopes_of(double, PROMPT, answers, 0, 2, vectors, metric)
    options = {"layer": 2, "directions": vectors, "method": method, "metric": metric}
    found = tailrace.cks(folder, PROMPT, answers, 0, dtype=dtype, **options)
    assert relative_error(found, expected) < limit


def test_a_small_edit_has_its_effect_in_bfloat16(checkpoint):
    folder, answers = checkpoint(dtype=torch.bfloat16), ANSWERS["many"]
    found = tailrace.audit(folder, SAES, PROMPT, answers, 0, strength=0.002, dtype="bfloat16")
    eager, edit = load_eager(folder), change(found.layer, len(PROMPT) - 1, add=found.edits[0].add)
    expected = scores_of(eager, PROMPT, answers, edit) - scores_of(eager, PROMPT, answers)
    assert relative_error(found.scores - found.own_scores, expected.detach()) < 0.02


def test_an_autoencoder_that_cannot_reconstruct_the_residuals_is_refused(pair):
    model, answers = pair()[0], ANSWERS["many"]
    with pytest.raises(tailrace.InputError, match="cannot reconstruct"):
        tailrace.audit(model, make_saes(check_fit=True), PROMPT, answers, 0)
    assert tailrace.audit(model, exact_saes(), PROMPT, answers, 0, threshold=0).detected


def test_a_conversation_is_audited_as_it_would_be_captured(pair, tmp_path):
    model, choices = pair()[0], ["Paris", "the capital"]
    messages = [{"role": "user", "content": "What is it?"}]
    item = {"messages": messages, "choices": choices, "answer": 0}
    (expected,) = tailrace.capture(model, [item], tmp_path, format="cloze").scores()["scores"]
    for prompt, options in ((messages, {}), ("What is it?", {"chat": True})):
        found = tailrace.audit(model, SAES, prompt, choices, 0, **options)
        assert found.own_scores.tolist() == pytest.approx(expected.as_py(), rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answer": 4}, "index from 0 to 3"),
        ({"answer": "x"}, "not among the choices"),
        ({"choices": [[40]]}, "two or more"),
        ({"choices": ["a", "b"]}, "all as text"),
        ({"choices": [[40], [40]]}, "every choice is the answer"),
        ({"decoy": 0}, "decoy is the answer"),
        ({"prompt": "It is ", "choices": ["a", "b"]}, "ends in a space"),
        ({"prompt": "It is", "choices": ["a", "a"], "answer": "a"}, "several choices"),
        ({"words": 5, "preset": "paper"}, "words is for the verdict"),
        ({"chat": True}, "chat would be ignored"),
        ({"epsilon": 0.01}, "exact gradient has none"),
        ({"cks": "fast"}, "exact or central"),
        ({"k": 0}, "1 or more"),
        ({"threshold": float("nan")}, "use a number"),
        ({"n_layers": DEPTH + 1}, "needs as many"),
        ({"saes": {1: SAES[1]}, "layers": 2}, r"autoencoders for \[1\]"),
        ({"saes": make_saes([1], D_MODEL + 1)}, "trained on this model"),
    ],
    ids=str,
)
def test_mistakes_are_named(pair, changes, message):
    given = {"saes": SAES, "prompt": PROMPT, "choices": ANSWERS["many"], "answer": 0} | changes
    with pytest.raises(tailrace.InputError, match=message):
        tailrace.audit(pair()[0], **given)
