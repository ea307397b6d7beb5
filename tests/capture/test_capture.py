"""What a capture stores, against eager transformers on each sequence alone."""

import importlib.metadata

import numpy as np
import pytest
import torch

import tailrace
from tailrace import Edit, InputError, StoreError
from tailrace.jobs.core.layers import parse_layers
from tests.capture.questions import questions
from tests.engine.reference import hooked_pass, score
from tests.gpus import GPUS
from tests.models import D_MODEL, DEPTH, FAMILIES, load_eager, make_tokenizer, relative_error

TOKENIZER = make_tokenizer()


def sequence_of(item, candidate):
    answer = "" if candidate is None else " " + item["choices"][candidate]
    return TOKENIZER(item["prompt"] + answer).input_ids


def checked_items(store):
    """The first few, and those on each side of a shard's end."""
    owners, ends = store.rows["item"].to_numpy(), np.arange(0, store.n_rows, store.shard_rows)
    return sorted({*range(min(5, store.n_items)), *owners[ends], *owners[ends - 1]})


@torch.no_grad()
def assert_rows_are_right(store, eager, edits=()):
    items, passes, expected = store.items.to_pylist(), {}, []
    checked = np.flatnonzero(np.isin(store.rows["item"], checked_items(store)))
    for row in store.rows.take(checked).to_pylist():
        item, key = items[row["item"]], (row["item"], row["candidate"])
        ids, prompt = sequence_of(item, row["candidate"]), len(sequence_of(item, None))
        if key not in passes:
            tied = [edit.on_prompt(prompt) for edit in edits]
            passes[key] = torch.stack(hooked_pass(eager, ids, tied)[0])
        if row["position"] is None:
            expected.append(passes[key][:, 1 if row["candidate"] is None else prompt :].mean(1))
        else:
            assert row["token"] == ids[row["position"]]
            expected.append(passes[key][:, row["position"]])
    for layer in store.layers:
        assert relative_error(store.read(layer, checked), torch.stack(expected)[:, layer]) < 1e-4


@torch.no_grad()
def assert_scores_are_right(store, eager, edits=()):
    scores = store.scores()
    assert scores["item"].to_pylist() == list(range(store.n_items))
    items, all_scores = store.items.to_pylist(), scores["scores"].to_pylist()
    for item, stored in ((items[index], all_scores[index]) for index in checked_items(store)):
        prompt, expected = len(sequence_of(item, None)), []
        letters = store.identity["format"] == "letters"
        for answer in "ABCDE"[: len(item["choices"])] if letters else item["choices"]:
            ids = TOKENIZER(f"{item['prompt']} {answer}").input_ids
            logits = hooked_pass(eager, ids, [edit.on_prompt(prompt) for edit in edits])[1]
            expected.append(score(logits, ids, prompt))
        stored, expected = torch.tensor(stored), torch.stack(expected)
        if letters:  # logits differ from log-probabilities by one constant an item
            stored, expected = stored.log_softmax(0), expected.log_softmax(0)
        torch.testing.assert_close(stored, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_stores_its_residuals_and_its_own_answers(checkpoint, tmp_path, family):
    store = tailrace.capture(checkpoint(family), questions(5), tmp_path / "store", layers="0-4")
    assert store.rows["item"].to_pylist() == list(range(5))
    assert_rows_are_right(store, load_eager(checkpoint(family)))
    assert_scores_are_right(store, load_eager(checkpoint(family)))


@pytest.mark.parametrize("format", ["letters", "cloze"])
@pytest.mark.parametrize("keep", [{}, {"tokens": "all"}, {"pool": "mean"}], ids=str)
def test_every_kind_of_row(checkpoint, tmp_path, format, keep):
    folder, count = checkpoint("gemma2"), 140
    store = tailrace.capture(folder, questions(count), tmp_path / "store", format=format, **keep)
    assert store.n_shards > 1
    items, expected = store.items.to_pylist(), []
    for index, item in enumerate(items):
        prompt = len(sequence_of(item, None))
        for candidate in [None, *range(len(item["choices"]) if format == "cloze" else 0)]:
            own = range(0 if candidate is None else prompt, len(sequence_of(item, candidate)))
            positions = [None] if "pool" in keep else own if keep else own[-1:]
            expected += [(index, candidate, position) for position in positions]
    assert [(r["item"], r["candidate"], r["position"]) for r in store.rows.to_pylist()] == expected
    assert_rows_are_right(store, load_eager(folder))
    assert_scores_are_right(store, load_eager(folder))


def watch_plans(model, monkeypatch):
    plans, make = [], model.schedule.planner.plan
    monkeypatch.setattr(
        model.schedule.planner, "plan", lambda request: plans.append(make(request)) or plans[-1]
    )
    return plans


def test_a_cached_prefix_a_sliding_window_and_every_token(checkpoint, tmp_path, monkeypatch):
    model = tailrace.load(checkpoint("mistral"))
    plans = watch_plans(model, monkeypatch)
    # The text in which the first shard ends goes on from its cached keys and values.
    texts = [f"{letter}: " + "Once upon a time " * 25 for letter in "abcdefghijkl"]
    store = tailrace.capture(model, texts, tmp_path / "store", tokens="all")
    assert store.n_shards > 1 and any((plan.load_slots >= 0).any() for plan in plans)
    assert sum(sum(plan.batch_rows) for plan in plans) <= store.n_rows
    assert_rows_are_right(store, load_eager(checkpoint("mistral")))


def test_few_shot_examples_are_computed_once_and_then_let_go(checkpoint, tmp_path, monkeypatch):
    model = tailrace.load(checkpoint())
    plans = watch_plans(model, monkeypatch)
    shots = {"shots": 3, "shots_from": questions(3, seed=1)}
    store = tailrace.capture(model, questions(300), tmp_path / "store", layers=2, **shots)
    computed = [bool(plan.computed[:100].all()) for plan in plans]
    assert computed[0] and len(computed) > 1 and not any(computed[1:])
    assert not model.schedule.planner.cache.n_tokens
    alone = model.residuals(store.items["prompt"].to_pylist()[::-1], [2])[0].flip(0)
    assert relative_error(store.read(2), alone) < 1e-5


def test_edits_reach_rows_and_scores(checkpoint, tmp_path):
    vectors = torch.randn(2, D_MODEL, generator=torch.Generator().manual_seed(0))
    edits = [Edit(layer=2, add=vectors[0]), Edit(layer=3, positions="all", add=vectors[1])]
    arguments = checkpoint(), questions(4), tmp_path / "store"
    store = tailrace.capture(*arguments, format="cloze", tokens="all", edits=edits)
    assert_rows_are_right(store, load_eager(checkpoint()), edits)
    assert_scores_are_right(store, load_eager(checkpoint()), edits)
    with pytest.raises(StoreError, match="edits"):
        tailrace.capture(*arguments, format="cloze", tokens="all")


def test_assistant_turns_with_their_roles_and_their_mean(checkpoint, tmp_path):
    talk = [("user", "Hi"), ("assistant", "Hello"), ("user", "And?"), ("assistant", "Bye now")]
    messages = [{"role": role, "content": content} for role, content in talk]
    data = [{"messages": messages}, {"messages": messages[:2]}]
    store = tailrace.capture(checkpoint(), data, tmp_path / "rows", tokens="assistant")
    rows = store.rows.to_pydict()
    assert TOKENIZER.decode(rows["token"]) == "HelloBye nowHello"
    assert set(rows["role"]) == {"assistant"} and set(rows["turn"]) == {1, 3}
    ids = TOKENIZER.apply_chat_template(messages)["input_ids"]
    expected = hooked_pass(load_eager(checkpoint()), ids)[0][3].detach()[rows["position"]]
    assert relative_error(store.read(3), expected) < 1e-4
    pooled = tailrace.capture(
        checkpoint(), data, tmp_path / "mean", tokens="assistant", pool="mean"
    )
    means = torch.stack([expected[np.array(rows["item"]) == item].mean(0) for item in (0, 1)])
    assert relative_error(pooled.read(3), means) < 1e-4


def test_bfloat16_is_stored_as_computed(checkpoint, tmp_path):
    model = tailrace.load(checkpoint(), dtype="bfloat16")
    store = tailrace.capture(model, ["one text", "another"], tmp_path / "store")
    assert store.dtype == "bfloat16"
    assert torch.equal(store.read(DEPTH), model.residuals(["one text", "another"], [DEPTH])[0])


def test_a_small_edit_is_captured_in_the_precision_of_its_baseline(checkpoint, tmp_path):
    folder, texts = checkpoint(dtype=torch.bfloat16), ["one text", "another"]
    half, full = (tailrace.load(folder, dtype=dtype) for dtype in ("bfloat16", "float32"))
    edits = [Edit(layer=1, add=torch.linspace(-1e-3, 1e-3, D_MODEL))]
    with pytest.raises(InputError, match="upcast=True to this capture, and to the unedited"):
        tailrace.capture(half, texts, tmp_path / "edited", edits=edits)
    edited = tailrace.capture(half, texts, tmp_path / "edited", edits=edits, upcast=True)
    plain = tailrace.capture(half, texts, tmp_path / "plain", upcast=True)
    effect = full.residuals(texts, DEPTH, edits=edits) - full.residuals(texts, DEPTH)
    assert relative_error(edited.read(DEPTH) - plain.read(DEPTH), effect[0]) < 0.01


def test_a_mean_takes_a_mask_as_typed_and_needs_a_second_token(checkpoint, tmp_path):
    item = {"input_ids": [5, 6, 7], "mask": [1, 1, 0]}
    store = tailrace.capture(checkpoint(), [item], tmp_path / "s", tokens="assistant", pool="mean")
    expected = hooked_pass(load_eager(checkpoint()), [5, 6, 7])[0][2][:2].mean(0, keepdim=True)
    assert relative_error(store.read(2), expected.detach()) < 1e-4
    with pytest.raises(InputError, match=r"item 1 .*leaves out the first"):
        data = [{"input_ids": [5, 6]}, {"input_ids": [5]}]
        tailrace.capture(checkpoint(), data, tmp_path / "short", pool="mean")


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("keep", [{"format": "cloze"}, {"pool": "mean", "chat": True}], ids=str)
def test_a_gpu_stores_what_the_cpu_does(checkpoint, tmp_path, device, keep):
    cpu, gpu = (
        tailrace.capture(
            checkpoint(), questions(6), tmp_path / str(n), device=d, dtype="float32", **keep
        )
        for n, d in enumerate(("cpu", device))
    )
    assert relative_error(gpu.read(DEPTH), cpu.read(DEPTH)) < 1e-5
    scores = (np.concatenate(store.scores()["scores"].to_pylist()) for store in (gpu, cpu))
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_a_capture_needs_no_installed_package(checkpoint, tmp_path, monkeypatch):
    model = tailrace.load(checkpoint())
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **_: iter(()))
    store = tailrace.capture(model, ["text"], tmp_path)
    assert store.provenance["versions"]["tailrace"] == tailrace.__version__


def test_a_value_that_float16_cannot_hold_is_an_error(checkpoint, tmp_path):
    edits = [Edit(layer=1, add=torch.full([D_MODEL], 1e5))]
    with pytest.raises(StoreError, match="not finite"):
        tailrace.capture(checkpoint(), ["text"], tmp_path / "store", dtype="float16", edits=edits)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("even:10", [3, 6, 8, 11, 14, 17, 20, 22, 25, 28]),
        ("3, 7,4-5,3", [3, 4, 5, 7]),
        ("0,all", list(range(29))),
        ("even:100", list(range(1, 29))),
        (np.array([9, 2]), [2, 9]),
    ],
)
def test_layers(layers, expected):
    assert parse_layers(layers, 28) == expected


@pytest.mark.parametrize("layers", ["29", "8-4", "even:0", "", "last", [], [-1], [1.5]])
def test_bad_layers(layers):
    with pytest.raises(InputError, match="layer"):
        parse_layers(layers, 28)


def test_mistakes_are_reported_before_anything_is_written(checkpoint, tmp_path):
    path = tmp_path / "store"
    with pytest.raises(TypeError, match="layer"):
        tailrace.capture(checkpoint(), ["text"], path, layer=3)
    with pytest.raises(InputError, match=r"item 1 .* context"):
        tailrace.capture(checkpoint(), ["short", "long" * 300], path)
    with pytest.raises(InputError, match="already loaded"):
        tailrace.capture(tailrace.load(checkpoint()), ["text"], path, dtype="bfloat16")
    for ignored in ({"date": "2025-01-31"}, {"chat_template_kwargs": {"effort": "low"}}):
        with pytest.raises(InputError, match="chat"):
            tailrace.capture(checkpoint(), ["text"], path, **ignored)
    assert not path.exists()


def test_plain_texts_among_conversations_shift_no_role(checkpoint, tmp_path):
    talk = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    data = [{"text": "What is"}, {"messages": talk}]
    rows = tailrace.capture(checkpoint(), data, tmp_path / "store", tokens="all").rows.to_pylist()
    assert {row["role"] for row in rows if row["item"] == 0} == {None}
    assert TOKENIZER.decode([row["token"] for row in rows if row["role"] == "assistant"]) == "Yes"


def test_labels_may_be_tensors(checkpoint, tmp_path):
    store = tailrace.capture(checkpoint(), ["a", "b"], tmp_path / "store", layers=[1])
    store.add_labels({"item": torch.arange(2), "x": torch.tensor([1, 0])})
    store.add_labels([{"item": 1, "y": torch.tensor(0.5)}])
    assert store.items.select(["x", "y"]).to_pydict() == {"x": [1, 0], "y": [None, 0.5]}


def test_an_id_that_several_subjects_have_is_not_joined_on_unasked(checkpoint, tmp_path):
    data = [{"text": name, "subject": name, "id": 0} for name in ("art", "law")]
    store = tailrace.capture(checkpoint(), data, tmp_path / "store", layers=[1])
    with pytest.raises(StoreError, match="several subjects"):
        store.add_labels({"id": [0], "x": [1]})
    store.add_labels({"id": [0], "x": [1]}, on="id")
    assert store.items["x"].to_pylist() == [1, 1]


def test_the_model_reads_a_conversation_in_the_forms_that_capture_does(checkpoint):
    model, talk = tailrace.load(checkpoint()), [{"role": "user", "content": "Hi"}]
    [expected] = model.encode([{"role": "system", "content": "Be"}, *talk])
    assert model.encode({"System": "Be", "Messages": talk})[0].tolist() == expected.tolist()
    assert model.encode(np.array(talk))[0].tolist() == model.encode(talk)[0].tolist()
