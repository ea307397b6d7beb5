import json

import numpy as np
import pytest
import torch

import tailrace
from tailrace.cli.main import main
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.jobs.lens import logit_lens as lens_module
from tests import models
from tests.capture.questions import questions
from tests.readouts.planted import at

DATA = questions(24)


def reference(folder, store):
    """Each prompt's whole-vocabulary lens at its last token, from transformers' own modules."""
    model = models.load_eager(folder)
    base = model.base_model
    norm = next(getattr(base, n) for n in ("norm", "ln_f", "final_layer_norm") if hasattr(base, n))
    cap = getattr(model.config, "final_logit_softcapping", None)
    found = []
    for ids in store.tokens["prompt"].to_pylist():
        residuals, own = models.eager_pass(model, ids)
        logits = model.get_output_embeddings()(norm(residuals[:, -1]))
        logits = cap * torch.tanh(logits / cap) if cap else logits
        torch.testing.assert_close(logits[-1], own[-1])
        found.append(logits)
    return torch.stack(found, 1).numpy()


def check(result, store, logits, items):
    firsts = [[ids[0] for ids in each] for each in store.tokens["answers"].to_pylist()]
    assert result.details["item"].to_pylist() == items * len(store.layers)
    for row in result.details.to_pylist():
        expected = logits[row["layer"], row["item"], firsts[row["item"]]]
        np.testing.assert_allclose(row["scores"], expected, atol=1e-4)
        assert row["prediction"] == expected.argmax()
    answers = np.asarray(store.items["answer"])[items]
    for row in result.summary.to_pylist():
        assert row["accuracy"] == (at(result, row["layer"], "prediction") == answers).mean()
        assert row["n"] == len(items)


@pytest.mark.parametrize(
    ("family", "tokens"), [("llama", "all"), ("gemma2", "last"), ("gpt2", "last")]
)
def test_letters_equal_the_models_own_norm_and_head(checkpoint, tmp_path, family, tokens):
    store = tailrace.capture(checkpoint(family), DATA, tmp_path, layers="0-4", tokens=tokens)
    check(tailrace.lens(store), store, reference(checkpoint(family), store), list(range(24)))


@pytest.mark.parametrize("tokens", ["last", "all"])
def test_cloze_leaves_out_items_whose_options_begin_alike(
    checkpoint, tmp_path, tokens, monkeypatch
):
    monkeypatch.setattr(lens_module, "BLOCK_BYTES", 3000)
    kinds = (["Apple", "Berry", "Corn"], ["Pear", "Fig", "Plum"], ["Zest", "Kale"])
    data = [{**item, "choices": kinds[i % 3]} for i, item in enumerate(DATA)]
    store = tailrace.capture(checkpoint(), data, tmp_path, format="cloze", tokens=tokens)
    result = tailrace.lens(store)
    check(result, store, reference(checkpoint(), store), [i for i in range(24) if i % 3 != 1])
    assert result.notes[0] == "8 of 24 items are left out: their options share a first token."
    assert "rest on only 16 items" in result.notes[1]
    assert result.summary["chance"][0].as_py() == pytest.approx((1 / 3 + 1 / 2) / 2)


def test_a_pooled_store_gives_the_lens_of_the_mean(checkpoint, tmp_path):
    store = tailrace.capture(checkpoint(), DATA[::4], tmp_path, pool="mean", layers=2)
    result = tailrace.lens(store)
    expected = store.head.normalize(store.read(2)) @ store.head.unembed.T
    np.testing.assert_allclose(at(result, 2, "scores"), expected, atol=1e-5)
    assert "mean vectors" in result.notes[0]


@pytest.fixture(scope="module")
def text(checkpoint, tmp_path_factory):
    data = [
        {"prompt": item["question"], "word": "yN"[i % 2], "place": i % 2, "flag": i % 2 == 0}
        for i, item in enumerate(DATA)
    ]
    return tailrace.capture(checkpoint(), data, tmp_path_factory.mktemp("text"))


def test_other_tokens_read_only_their_rows(checkpoint, text, monkeypatch):
    asked, head = [], Checkpoint.head
    monkeypatch.setattr(Checkpoint, "head", lambda self, ids: asked.append(ids) or head(self, ids))
    ids = models.make_tokenizer().encode(" Y N", add_special_tokens=False)
    result = tailrace.lens(text, tokens=[" Y", ids[1]], label="word")
    expected = reference(checkpoint(), text)[3][:, ids]
    np.testing.assert_allclose(at(result, 3, "scores"), expected, atol=1e-4)
    assert asked == [ids]
    assert result.summary["accuracy"][2].as_py() == (expected.argmax(1) == np.arange(24) % 2).mean()
    for label, values in (("place", [0, 1]), ("flag", ["true", False])):
        told = tailrace.lens(text, tokens=ids, label=label, label_values=values)
        assert told.summary == result.summary
    swapped = tailrace.lens(text, tokens=ids[::-1])
    np.testing.assert_allclose(at(swapped, 3, "scores"), expected[:, ::-1], atol=1e-4)
    assert swapped.summary["shares"][2].as_py()[0] == expected.argmax(1).mean()
    assert len(swapped.plot().axes[0].lines) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no choices"),
        ({"tokens": [" A", "two words"]}, "tokens, not one"),
        ({"tokens": [" A", " A"]}, "must differ"),
        ({"tokens": " A"}, "use a list"),
        ({"tokens": [" Y", " N"], "label": "place"}, "may mean ' Y'"),
        ({"tokens": [" Y", " N"], "label": "place", "label_values": [1, 2]}, "just one of"),
        ({"tokens": [" Y", " N"], "label_values": [1, 0]}, "needs --label"),
        ({"tokens": [" Y", " N"], "device": "tpu"}, "cpu, cuda or"),
        ({"tokens": [" Y", " N"], "label": "flag"}, "must spell"),
        ({"label": "word"}, "name its tokens"),
    ],
)
def test_mistakes_are_explained(text, options, message):
    with pytest.raises((tailrace.InputError, tailrace.ModelError), match=message):
        tailrace.lens(text, **options)


@pytest.mark.parametrize("tokens", [[" N", " Y"], [" B", " C"]])
def test_a_number_is_a_place_where_that_is_its_only_reading(text, tokens):
    result = tailrace.lens(text, tokens=tokens, label="place", layers=2)
    assert result.summary["accuracy"][0].as_py() == np.mean(
        at(result, 2, "prediction") == np.arange(24) % 2
    )


def test_the_answer_follows_its_letter_among_named_tokens(checkpoint, tmp_path):
    data = [{**item, "choices": ["x", "y"], "answer": i % 3 // 2} for i, item in enumerate(DATA)]
    store = tailrace.capture(checkpoint(), data, tmp_path, layers=2)
    turned = tailrace.lens(store, tokens=[" B", " A"], label="answer")
    assert turned.summary == tailrace.lens(store).summary


def test_reorderings_of_one_question_are_resampled_together(checkpoint, tmp_path):
    data = [{**item, "choices": item["choices"][::way]} for item in DATA for way in (1, -1)]
    result = tailrace.lens(tailrace.capture(checkpoint(), data, tmp_path, layers=1))
    assert "only 24 groups of related items" in result.notes[0]


def test_another_models_head_is_refused(checkpoint, text):
    with pytest.raises(tailrace.InputError, match="differs from that in its weights"):
        tailrace.lens(text, tokens=[5, 6], model=checkpoint(seed=1))


def test_the_command_reuses_saved_results(checkpoint, tmp_path, capsys, monkeypatch):
    store = tailrace.capture(checkpoint(), DATA, tmp_path, layers="1-3")
    expected = tailrace.lens(store).summary.to_pylist()
    monkeypatch.setattr(lens_module, "project_options", None)
    assert main(["lens", store.path, "--layers", "2-3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["summary"] == expected[1:]
