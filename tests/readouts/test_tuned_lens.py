import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tailrace
from tailrace.engine.tree.stage import Stage
from tailrace.jobs.core.translators import Translators
from tests import models
from tests.capture.questions import questions
from tests.readouts.planted import at

TEXTS = [item["question"] + " ".join(item["choices"]) for item in questions(70)]


@pytest.fixture(scope="module", params=["gemma2", "gpt2"])
def trained(request, checkpoint, tmp_path_factory):
    folder = checkpoint(request.param)
    store = tailrace.capture(folder, TEXTS, tmp_path_factory.mktemp("text"), tokens="all")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stage, "__init__", None)  # no block may be loaded
        return folder, store, tailrace.train_lens(store, steps=30, vocabulary=100)


def test_held_out_divergences_are_true_and_below_the_plain_lens(trained):
    folder, store, result = trained
    head = tailrace.load(folder).checkpoint.head()
    rows, ids = at(result, 2, "row"), store.tokens["prompt"].to_pylist()
    model = models.load_eager(folder)
    own = {item: models.eager_pass(model, ids[item])[1] for item in set(at(result, 2, "item"))}
    places = store.read_rows(rows).to_pylist()
    theirs = torch.stack([own[row["item"]][row["position"]] for row in places]).log_softmax(1)
    x = store.read(2, rows)
    for name, vectors in (
        ("plain", x),
        ("divergence", Translators.open(result, store, [2]).at(2, "cpu")(x)),
    ):
        ours = head.cap(head.normalize(vectors) @ head.unembed.T).log_softmax(1)
        expected = F.kl_div(ours, theirs, log_target=True, reduction="none").sum(1)
        np.testing.assert_allclose(at(result, 2, name), expected, atol=1e-4)
    assert len(own) == 7 and result.summary["layer"].to_pylist() == [1, 2, 3]
    assert all(row["high"] < row["plain_low"] for row in result.summary.to_pylist())
    assert len(result.plot().axes[0].lines) == 2


def test_the_lens_uses_it_and_leaves_the_last_layer_alone(trained, checkpoint, tmp_path):
    folder, text, result = trained
    store = tailrace.capture(folder, questions(40, seed=1)[::4], tmp_path / "own")
    tuned, plain = tailrace.lens(store, tuned=result.path), tailrace.lens(store)
    assert tailrace.lens(store, tuned=text.path).path == tuned.path
    with pytest.raises(tailrace.InputError, match="has 0 tuned lenses"):
        tailrace.lens(store, tuned=store.path)
    x = Translators.open(result, store, [1]).at(1, "cpu")(store.read(1))
    expected = store.head.cap(store.head.normalize(x) @ store.head.unembed.T)
    np.testing.assert_allclose(at(tuned, 1, "scores"), expected, atol=1e-5)
    np.testing.assert_array_equal(at(tuned, 4, "scores"), at(plain, 4, "scores"))
    other = tailrace.capture(checkpoint(), questions(4), tmp_path / "other")
    with pytest.raises(tailrace.StoreError, match="another model"):
        tailrace.lens(other, tuned=result)
    with pytest.raises(tailrace.InputError, match="not a tuned lens"):
        tailrace.lens(store, tuned=plain)


def test_its_training_items_count_in_no_accuracy(trained):
    _, text, result = trained
    text.add_labels({"item": range(70), "letter": ["A", "B"] * 35})
    read = tailrace.lens(text, tokens=[" A", " B"], label="letter", tuned=result, layers=2)
    assert set(np.flatnonzero(~at(read, 2, "seen"))) == set(at(result, 2, "item"))
    assert read.summary["n"].to_pylist() == [7]


def test_training_that_diverges_is_an_error(trained, tmp_path):
    with pytest.raises(tailrace.InputError, match="not finite"):
        tailrace.train_lens(trained[1], steps=3, learning_rate=5e38, layers=1, out=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--tokens all"),
        ({"tokens": "all", "layers": "1-2"}, "of the last"),
        ({"tokens": "all"}, "more text"),
    ],
)
def test_unfit_stores_are_refused(checkpoint, tmp_path, options, message):
    with pytest.raises(tailrace.InputError, match=message):
        tailrace.train_lens(tailrace.capture(checkpoint(), TEXTS[:3], tmp_path, **options))


def test_a_store_or_a_list_of_them_names_its_own_lens(checkpoint, tmp_path):
    paths = [tmp_path / "a", tmp_path / "b"]
    for path, texts in zip(paths, [TEXTS[:35], TEXTS[35:]], strict=True):
        tailrace.capture(checkpoint(), texts, path, tokens="all", layers=[2, 4])
    store = tailrace.open(paths[0])
    lenses = [(source, tailrace.train_lens(source, steps=1)) for source in (store, paths)]
    for source, result in lenses:
        assert Translators.open(source, store, [2]).results.path == result.path
