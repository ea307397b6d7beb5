"""A page of every kind of store, of a part of a large one, and what is refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers

import tailrace
from tailrace import InputError, StoreError
from tailrace.cli.main import main
from tailrace.engine.tree.stage import Stage
from tailrace.jobs.core.token_texts import Speller
from tests.browser import opened
from tests.capture.questions import questions
from tests.gpus import GPUS
from tests.s3 import s3, s3_server  # noqa: F401
from tests.store.making import shard, snapshot
from tests.view.reading import AWKWARD, ITEMS, Z, column_of, data_of, dense_code, texts_of

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TALK = [
    {"role": "user", "content": "Sum?"},
    {"role": "assistant", "content": "Wait.", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "It is 2."},
]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
)
KINDS = {
    "last": (ITEMS[:6], {}),
    "positions": (ITEMS[:6], {"tokens": [1, -1]}),
    "means": (ITEMS[:6], {"tokens": "all", "pool": "mean"}),
    "letters": (questions(5), {"layers": "2,4"}),
    "cloze": (questions(5), {"format": "cloze", "layers": "2,4"}),
    "cloze tokens": (questions(3), {"format": "cloze", "tokens": "all"}),
    "cloze means": (questions(3), {"format": "cloze", "tokens": "all", "pool": "mean"}),
    "packed": (ITEMS[2:9], {"pack": 16}),
}


@pytest.fixture
def check(model, probe, sae, browser, tmp_path):
    """`check(store)` holds its page's rows to the store's, opens it, and gives its data."""

    def check(store, **options):
        page = tailrace.view(store, tmp_path / "page.html", probe=probe, saes=sae, **options)
        data, store = data_of(page), tailrace.open(store)
        rows, x = store.read_rows(data["rows"]), store.read(2, data["rows"])
        own = np.flatnonzero(data["tokens"]["rows"] >= 0)
        assert data["tokens"]["rows"][own].tolist() == list(range(len(rows)))
        assert (
            data["tokens"]["positions"][own].tolist() == rows["position"].fill_null(-1).to_pylist()
        )
        owners = data["items"]["starts"].searchsorted(own, "right") - 1
        assert data["items"]["numbers"][owners].tolist() == rows["item"].to_pylist()
        for piece, token in zip(
            data["tokens"]["pieces"][own], rows["token"].to_pylist(), strict=True
        ):
            text = "⟨mean⟩" if token is None else model.tokenizer.decode([token])
            assert data["pieces"][piece] == text or "\ufffd" in text
        [norms] = [site["norms"] for site in data["sites"] if site["name"] == "layer 2"]
        np.testing.assert_allclose(norms, x.norm(dim=1), rtol=1e-5)
        np.testing.assert_allclose(data["signals"][0]["rows"], probe(x), atol=1e-4)
        np.testing.assert_allclose(dense_code(data), sae.encode_dense(x), atol=1e-4)
        with opened(page.path, browser, scripts=2) as shown:
            shown.keyboard.press("ArrowDown")
            shown.keyboard.press("ArrowLeft")
            data["headings"] = shown.locator("#text h3").all_text_contents()
        return data

    return check


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_stands_at_its_own_token(model, check, tmp_path, kind):
    items, options = KINDS[kind]
    store = tailrace.capture(model, items, tmp_path / "store", **{"layers": 2} | options)
    data = check(store)
    assert len(data["rows"]) == store.n_rows
    for texts, prompt in zip(texts_of(data), store.items["prompt"].to_pylist(), strict=True):
        assert "".join(texts).replace("<s>", "").startswith(prompt) or kind == "packed"
    if kind in ("letters", "cloze"):
        best = [int(np.argmax(scores)) for scores in store.scores()["scores"].to_pylist()]
        assert column_of(data, "the model's answer") == best
    assert ("choice 1" in data["headings"]) == kind.startswith("cloze")


def test_a_transcript_has_its_turns_and_tool_calls(checkpoint, check, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    options = {"layers": 2, "tokens": "assistant"}
    data = check(tailrace.capture(folder, [{"messages": TALK}], tmp_path / "store", **options))
    assert data["headings"] == ["user", "assistant", "tool", "assistant"]
    assert '{"name": "add", "arguments": {"a": 1}}' in "".join(texts_of(data)[0])


def test_a_generation_has_its_conditions_and_log_probabilities(model, check, tmp_path):
    conditions = {"plain": [], "up": [tailrace.Edit(layer=1, positions="all", add=torch.ones(48))]}
    options = {"max_new_tokens": 3, "layers": 2, "conditions": conditions}
    store = tailrace.generate(model, ["What is", "of"], tmp_path / "store", **options)
    data = check(store)
    assert column_of(data, "condition") == ["plain", "up"] * 2
    assert data["signals"][1]["rows"].tolist() == store.rows["log_prob"].to_pylist()
    assert data["headings"] == ["prompt", "completion"]
    only_text = tailrace.generate(model, ["of"], tmp_path / "text", max_new_tokens=2)
    assert data_of(tailrace.view(only_text))["sites"] == []


def test_appended_and_joined_stores_in_a_bucket(model, check, tmp_path, s3):  # noqa: F811
    tailrace.capture(model, ITEMS[4:7], tmp_path / "a", layers=2, tokens="all")
    first = tailrace.capture(model, [{"text": "of", "topic": "x"}], tmp_path / "a", append=True)
    first.add_labels({"item": [1], "checked": [True]})
    tailrace.capture(model, ITEMS[7:9], f"{s3}/b", layers=2, tokens="all")
    data = check([first, f"{s3}/b"])
    assert column_of(data, "store") == [first.path] * 4 + [f"{s3}/b"] * 2
    assert column_of(data, "checked") == [None, "true", None, None, None, None]


def test_an_unfinished_store_shows_its_complete_items(model, check, tmp_path):
    for start in (4, 7, 10):
        options = {"layers": 2, "tokens": "all", "append": True}
        store = tailrace.capture(model, ITEMS[start : start + 3], tmp_path / "store", **options)
    shard(store, 2, 1).unlink()
    lost = store.read_rows(store.shard_range(1))["item"].to_pylist()
    data = check(store)
    assert data["items"]["numbers"].tolist() == sorted(set(range(9)) - set(lost))
    assert "unfinished" in data["notes"][0]
    with pytest.raises(InputError, match="is not complete"):
        tailrace.view(store, items=lost[0])


def test_a_store_of_codes_and_scores_alone(model, store, probe, sae, browser, tmp_path):
    reduced = tailrace.capture(model, ITEMS, tmp_path / "s", tokens="all", saes=sae, probes=probe)
    full = data_of(tailrace.view(store, probe=probe, saes=sae, lens="none"))
    for options in ({}, {"probe": probe, "saes": sae}):
        data = data_of(tailrace.view(reduced, tmp_path / "page.html", **options))
        np.testing.assert_allclose(dense_code(data), dense_code(full), atol=1e-4)
        for key in ("rows", "items"):
            np.testing.assert_allclose(data["signals"][0][key], full["signals"][0][key], atol=1e-4)
    with opened(tmp_path / "page.html", browser, scripts=2) as page:
        assert page.locator("#strongest button").count() == 5


def test_a_released_store_whose_model_has_moved(browser, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "capture" / "released.zip", tmp_path)
    store = tailrace.open(tmp_path / "plain")
    prompt = store.items["prompt"][0].as_py()
    page = tailrace.view(store, tmp_path / "page.html")
    assert "--model" in page.notes[-1]
    with opened(page.path, browser, scripts=2) as shown:
        assert prompt in shown.text_content("#fields") and "⟨" in shown.text_content("#text")
    data = data_of(tailrace.view(tmp_path / "transcript", model=tmp_path / "model"))
    assert "<|im_start|>" in texts_of(data)[0] and data["lens"]


@pytest.mark.parametrize("method", ["mean_difference", "attention"])
def test_any_probes_scores_are_those_of_apply(store, probe, method):
    other = tailrace.probe(store, layers=4, method=method, folds=2, center=True).probe()
    _, signal, *weights = data_of(tailrace.view(store, probe=[probe, other], lens="none"))[
        "signals"
    ]
    by_item = np.diff(other.apply(store).details["scores"].to_pylist())[:, 0]
    by_token = other.apply(store, per_token=True).details
    np.testing.assert_allclose(signal["items"], by_item, atol=1e-4)
    np.testing.assert_allclose(signal["rows"], by_token["score"], atol=1e-4)
    for weight in weights:
        np.testing.assert_allclose(weight["rows"], by_token["weight"], atol=1e-5)
    assert len(weights) == (method == "attention")


def test_a_probe_of_last_tokens_says_so(store):
    fitted = tailrace.probe(store, layers=2, method="mean_difference", pool="last", folds=2).probe()
    data = data_of(tailrace.view(store, probe=fitted, lens="none"))
    [signal] = data["signals"]
    assert "last token" in signal["item_unit"] and "fitted on last tokens" in signal["unit"]
    np.testing.assert_allclose(signal["items"], signal["rows"][data["items"]["starts"][1:] - 1])


@pytest.mark.parametrize("device", ["cpu", *GPUS[:1]])
@pytest.mark.parametrize("encoded", [False, True])
def test_a_sample_has_the_top_items_and_every_latents_top_rows(
    store, probe, sae, tmp_path, device, encoded
):
    if encoded:
        tailrace.encode_sae(store, sae, out=tmp_path, device="cpu")
    codes = {"results": tmp_path} if encoded else {"saes": sae}
    page = tailrace.view(store, probe=probe, max_items=24, items=41, device=device, **codes)
    data, scores = data_of(page), np.diff(probe.apply(store).details["scores"].to_pylist())[:, 0]
    assert len(page.items) == 24 and {41, *scores.argsort()[[0, -1, -2, -3]]} <= {*page.items}
    drawn = page.items[np.array(column_of(data, "in the random sample")) == "true"]
    assert {*drawn} == {*np.random.default_rng(42).permutation(60)[: len(drawn)]}
    assert f"{len(drawn)} drawn at random" in page.notes[0] and len(drawn) >= 10
    code, examples = sae.encode_dense(store.read(2)), data["saes"][0]["examples"]
    assert examples["counts"].tolist() == [n for n in code.count_nonzero(0).tolist() if n]
    best = code.topk(10, dim=0).values.T
    np.testing.assert_allclose(examples["values"], best[best > 0], atol=1e-4)
    latents = examples["latents"].repeat(np.diff(examples["starts"])).astype(int)
    rows = examples["contexts"]["row"][examples["context"]].astype(int)
    np.testing.assert_allclose(examples["values"], code[rows, latents], atol=1e-4)


def test_a_label_that_is_a_list_is_shown_and_not_sampled_by(model, tmp_path):
    items = [{"text": f"of {n}", "label": [n, 1]} for n in range(3)]
    page = tailrace.view(tailrace.capture(model, items, tmp_path, layers=2), max_items=2)
    assert column_of(data_of(page), "label") == [f"[{n}, 1]" for n in page.items]


def test_long_items_are_cut_around_their_highest_score(model, probe, sae, check, tmp_path):
    rng = np.random.default_rng(0)
    items = [{"input_ids": rng.integers(40, 90, 5000).tolist()} for _ in range(3)]
    store = tailrace.capture(model, items, tmp_path / "store", layers=2, pack=64)
    data = check(store, megabytes=1, lens="none")
    assert (tmp_path / "page.html").stat().st_size < 1e6 and "3 long items" in data["notes"][0]
    scores = probe(store.read(2)).numpy()
    scores[np.asarray(store.rows["context_position"]) == 0] = -np.inf
    assert {*(scores.reshape(3, -1).argmax(1) + 5000 * np.arange(3))} <= {*data["rows"]}


def test_the_command_loads_no_model_and_replaces_only_its_own_page(
    store, probe, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(Stage, "__init__", None)
    monkeypatch.chdir(tmp_path)
    probe.save("p.safetensors")
    before, command = snapshot(store.path), ["view", store.path, "--sites", Z, "--out"]
    for more in ([], ["--probe", "p.safetensors"]):
        assert main([*command, "new/page.html", *more, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["items"] == 60
    assert "probe score" in Path("new/page.html").read_text()
    Path("report.html").write_text("<p>Mine</p>")
    Path("link.html").symlink_to("report.html")
    for out in ("report.html", "link.html", "p.safetensors", "new", f"{store.path}/rows.parquet"):
        assert main([*command, out]) == 1
    assert Path("report.html").read_text() == "<p>Mine</p>" and snapshot(store.path) == before


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"layers": 3}, "nothing to show at layer 3"),
        ({"label": "lable"}, "no column 'lable'"),
        ({"latents": 3}, "is for one autoencoder"),
        ({"items": 60}, "there is no item 60"),
        ({"out": "s3://bucket/page.html"}, "a local file"),
        ({"probe": "missing.safetensors"}, "missing.safetensors"),
        ({"sites": Z, "lens": "all"}, "the lens reads layers"),
    ],
)
def test_what_cannot_be_shown_is_refused(store, options, said):
    with pytest.raises((InputError, OSError), match=said):
        tailrace.view(store, **options)


def test_another_models_probe_is_refused(checkpoint, probe, tmp_path):
    other = tailrace.capture(checkpoint(seed=1), ["What is"], tmp_path, layers=2, tokens="all")
    with pytest.raises(StoreError, match="another model"):
        tailrace.view(other, probe=probe)


def test_tokens_of_bytes_and_of_spaces_spell_their_text():
    """As Llama 2's tokenizer has them. It drops the space that begins a text."""
    vocabulary = {
        text: n for n, text in enumerate(["▁", "a", *(f"<0x{n:02X}>" for n in range(256))])
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    for text in [*AWKWARD, " a 语言" * 9, "\ufffd" * 9 + "语"]:
        ids = np.array(tokenizer.encode(text).ids)
        assert "".join(Speller(tokenizer.decode, 1).text(ids)) == text
