"""The lens over the whole vocabulary, for a prompt and for a store, against transformers."""

import json

import numpy as np
import pytest
import torch

import tailrace
from tailrace import InputError, StoreError
from tailrace.cli.main import main
from tailrace.engine.tree.stage import Stage
from tailrace.jobs.core.top_tokens import likeliest
from tailrace.kernels.head import Head
from tailrace.store.results import Results
from tests import models
from tests.capture.questions import questions
from tests.gpus import GPUS

TEXTS = [item["question"] + " ".join(item["choices"]) for item in questions(30)]
PROMPT = "What is $x$ <b>?"


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("gemma2")  # which caps its logits


@pytest.fixture(scope="module")
def model(folder):
    return tailrace.load(folder, device="cpu")


@pytest.fixture(scope="module")
def store(model, tmp_path_factory):
    return tailrace.capture(model, TEXTS, tmp_path_factory.mktemp("text"), tokens="all")


@pytest.fixture(scope="module")
def tuned(store):
    return tailrace.train_lens(store, layers="1,3", steps=1, held_out_rows=8, device="cpu")


@pytest.fixture(scope="module")
def expected(folder):
    """`expected(ids, layer, tuned)`: the probabilities [tokens, vocabulary], from transformers."""
    eager = models.load_eager(folder)

    def probabilities(ids, layer, tuned=None):
        x = models.eager_pass(eager, ids)[0][layer]
        if tuned and layer != models.DEPTH:
            [saved] = Results(tuned.path).read([layer]).to_pylist()
            x = x @ torch.tensor(saved["weight"]).view(48, 48).T + torch.tensor(saved["bias"])
        return (3 * torch.tanh(eager.lm_head(eager.model.norm(x)) / 3)).softmax(-1)

    return probabilities


def assert_top(details, probabilities, top):
    """Ties may fall either way, so each token is held to its own probability."""
    ids, found = (
        torch.tensor(details[x].to_pylist()).view(-1, top) for x in ("token_id", "probability")
    )
    torch.testing.assert_close(found, probabilities.topk(top).values, rtol=2e-4, atol=1e-7)
    torch.testing.assert_close(found, probabilities.gather(1, ids), rtol=2e-4, atol=1e-7)
    assert details["rank"].to_pylist() == [*range(1, top + 1)] * len(ids)


def where(table, **values):
    return table.filter(np.all([np.asarray(table[k]) == v for k, v in values.items()], 0))


@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_prompt_and_a_store_agree_with_transformers(
    model, store, tuned, expected, is_tuned, monkeypatch
):
    tuned, [ids] = tuned if is_tuned else None, model.encode(TEXTS[2])
    of_prompt = model.logit_lens(TEXTS[2], top=4, tuned=tuned)
    assert of_prompt.summary["layer"].to_pylist() == ([1, 3, 4] if tuned else [1, 2, 3, 4])
    monkeypatch.setattr(Stage, "__init__", None)  # no block may be loaded
    of_store = tailrace.lens(store, top=4, layers="1,3,4", items="2,5-6", tuned=tuned)
    assert set(of_store.details["item"].to_pylist()) == {2, 5, 6}
    for layer in (1, 3, 4):
        own = where(of_store.details, layer=layer, item=2)
        for details in (where(of_prompt.details, layer=layer), own):
            assert_top(details, expected(ids, layer, tuned), 4)
            assert details["position"].to_pylist() == np.arange(len(ids)).repeat(4).tolist()
    assert own["token"].to_pylist() == [
        model.tokenizer.decode([x]) for x in own["token_id"].to_pylist()
    ]
    first, last = (where(of_store.details, layer=layer, rank=1) for layer in (1, 4))
    row = of_store.summary.to_pylist()[0]
    assert row["probability"] == pytest.approx(np.mean(first["probability"]))
    assert row["agreement"] == pytest.approx(np.equal(first["token_id"], last["token_id"]).mean())


@pytest.mark.parametrize("device", ["cpu", *GPUS[:1]])
@pytest.mark.parametrize(("vocabulary", "top"), [(8192 + 17, 5), (4096 + 2, 200), (7, 7)])
def test_blocks_of_rows_and_tokens_give_the_whole_softmax(device, vocabulary, top):
    noise = torch.randn(vocabulary + 600, 8, generator=torch.Generator().manual_seed(0))
    unembed, x = (3 * noise[:vocabulary]).bfloat16(), noise[vocabulary:]
    x[::50] = x[0]  # as a shared prefix has
    bias, tokens = noise[:vocabulary, 0].flip(0), torch.arange(vocabulary)
    form = {"norm": "none", "eps": 0, "norm_weight": torch.ones(8), "norm_bias": None}
    head = Head(**form, tokens=tokens, unembed=unembed, bias=bias, softcap=None)
    found = likeliest(x, head, top, torch.device(device))
    whole = (x.double() @ unembed.double().T + bias).softmax(-1)
    np.testing.assert_allclose(found.probabilities, whole.topk(top).values, rtol=1e-4)
    own = np.take_along_axis(whole.numpy(), found.ids, 1)
    np.testing.assert_allclose(found.probabilities, own, rtol=1e-4)


@pytest.mark.parametrize("options", [{"format": "cloze"}, {"tokens": "all", "pool": "mean"}])
def test_every_row_of_any_store_is_read(model, tmp_path, options):
    tailrace.capture(model, questions(3), tmp_path, layers=2, **options)
    store = tailrace.capture(model, questions(2, seed=1), tmp_path, append=True, **options)
    result = tailrace.lens(store, top=2)
    assert_top(result.details, model.unembed(store.read(2)).softmax(-1), 2)
    assert result.details["item"][::2] == store.rows["item"]
    assert "agreement" not in result.summary.column_names and result._repr_html_()


def test_the_commands_print_a_grid_and_the_same_numbers(
    model, folder, store, tuned, capsys, tmp_path
):
    command = ["logit-lens", str(folder), PROMPT, "--top", "2", "--tuned", tuned.path]
    assert main([*command, "--layers", "3-4", "--json"]) == 0
    result = model.logit_lens(PROMPT, top=2, layers=[3, 4], tuned=tuned)
    printed = json.loads(capsys.readouterr().out)["details"]
    assert [row["token_id"] for row in printed] == result.details["token_id"].to_pylist()
    assert main([*command, "--plot", f"{tmp_path}/a.svg"]) == 0
    assert "after ?" in capsys.readouterr().out
    command = ["lens", store.path, "--top", "2", "--items", "3", "--layers", "4"]
    assert main([*command, "--plot", f"{tmp_path}/b.svg"]) == 0
    assert "4 (output)" in capsys.readouterr().out
    assert all("likeliest token" in (tmp_path / name).read_text() for name in ("a.svg", "b.svg"))


def test_the_grid_marks_the_layers_that_have_the_next_token(model):
    ids = model.encode(PROMPT)[0].tolist()
    ids.append(int(model.logits([ids]).argmax()))
    result = model.logit_lens(ids, layers=[0, 4])
    ax, scale = result.plot().axes
    assert (len(ids) - 2, 1) in {tuple(np.round(patch.get_center())) for patch in ax.patches}
    assert "Probability" in scale.get_ylabel()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"items": 1}, "Give --top too"),
        ({"top": 2, "tokens": [" A"]}, "Leave out --tokens"),
        ({"top": 10**6}, "the model has"),
        ({"top": 2, "items": [30]}, "there is no item 30"),
        ({"top": 2, "items": "3-"}, "is not understood"),
        ({"top": 2, "items": [True, False]}, "is not understood"),
    ],
)
def test_what_cannot_be_read_is_refused(store, options, said):
    with pytest.raises(InputError, match=said):
        tailrace.lens(store, **options)


def test_a_tuned_lens_must_be_this_models_and_have_the_layer(model, checkpoint, tuned):
    with pytest.raises(InputError, match="has no layer 2"):
        model.logit_lens(PROMPT, layers=2, tuned=tuned)
    with pytest.raises(StoreError, match="another model"):
        tailrace.load(checkpoint()).logit_lens(PROMPT, tuned=tuned)
