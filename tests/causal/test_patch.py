"""Patching sweeps, against hooks and against TransformerLens."""

import csv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import tailrace
from tailrace.jobs.capture.rows import Sequences
from tailrace.jobs.core.context import open_results
from tailrace.store.results import Results
from tests.capture.questions import questions
from tests.causal.reference import change, effects_of, scores_of
from tests.engine.reference import hooked_pass, score
from tests.models import D_MODEL, DEPTH, FAMILIES, load_eager, relative_error, save_model

PAIRS = [
    {"clean": "ab cd ef gh", "corrupted": "ab cx ef gh", "answer": "one", "wrong": "no"},
    {"clean": "zz top 1 2 3 4", "corrupted": "zy top 1 2 3 4", "answer": " A", "wrong": " B"},
]


def grid(result, item=None):
    details = result.details
    if item is not None:
        details = details.filter(details["item"].to_numpy() == item)
    rows = len(set(details["item" if item is None else "layer"].to_pylist()))
    return torch.tensor(details["effect"].to_pylist()).view(rows, -1)


def tokens_of(store):
    tokens = Sequences(store.tokens)
    for item, answer in enumerate(store.items["answer"].to_pylist()):
        yield tokens.prompts[item], tokens.answers[tokens.choices.span(item)[answer]]


@pytest.mark.parametrize(
    "options",
    [{}, {"layers": [2]}, {"tokens": "all"}, {"pool": "mean"}, {"format": "letters"}],
    ids=str,
)
def test_the_papers_sweep_equals_hooks_whatever_the_store_holds(pair, tmp_path, options):
    model, eager = pair("gemma2")
    store = tailrace.capture(model, questions(4), tmp_path / "s", **{"format": "cloze"} | options)
    result = tailrace.patch(store.path, model=model)
    expected = torch.stack([effects_of(eager, *tokens) for tokens in tokens_of(store)])
    assert result.details.column_names == ["item", "layer", "effect"]
    assert relative_error(grid(result), expected) < 1e-4
    assert (
        relative_error(torch.tensor(result.summary["effect"].to_pylist()), expected.mean(0)) < 1e-4
    )
    assert store.identity["format"] in result.title


@pytest.mark.parametrize("layers", ["all", [3]])
def test_attribution_patching_is_first_order(pair, tmp_path, layers):
    model, eager = pair()
    store = tailrace.capture(model, questions(3), tmp_path / "s", format="cloze", layers=layers)
    found = grid(tailrace.patch(store, model=model, method="gradient"))
    for row, (prompt, answer) in zip(found, tokens_of(store), strict=True):
        ids, last = [*prompt, *answer], len(prompt) - 1
        residuals, logits = hooked_pass(eager, ids)
        slopes = torch.autograd.grad(score(logits, ids, len(prompt)), residuals)
        expected = [(x[-1] - x[last]) @ g[last] for x, g in zip(residuals, slopes, strict=True)]
        assert relative_error(row, torch.stack(expected[1:]).detach()) < 1e-4


def test_a_stopped_sweep_computes_only_what_it_lacks(pair, tmp_path):
    model, _ = pair()
    store = tailrace.capture(model, questions(20), tmp_path / "s", format="cloze")
    whole = tailrace.patch(store, model=model)
    first, second = sorted(Path(whole.path).glob("*.parquet"))
    written = first.stat().st_mtime_ns
    second.unlink()
    assert tailrace.patch(store, model=model).details == whole.details
    assert first.stat().st_mtime_ns == written and second.exists()


def test_effects_that_an_earlier_algorithm_cached_are_kept_but_not_reused(pair, tmp_path):
    model, _ = pair()
    store = tailrace.capture(model, questions(3), tmp_path / "s", format="cloze")
    right = tailrace.patch(store, model=model, out=tmp_path / "right")
    unversioned = open_results(store, "patch", right.settings, None)
    wrong = right.details.set_column(2, "effect", pa.array([7.0] * len(right.details), "float32"))
    unversioned.commit(0, wrong)
    assert tailrace.patch(store, model=model).details == right.details
    assert Results(unversioned.path).read() == wrong


def test_stores_that_cannot_be_patched_are_refused(pair, checkpoint, tmp_path):
    model, _ = pair()
    edit = tailrace.Edit(layer=1, add=torch.ones(D_MODEL))
    unanswered = [{"question": "a", "choices": ["b", "c"]}]
    for name, data, options in [
        ("with edits", questions(2), {"edits": [edit]}),
        ("text format", ["a", "b"], {}),
        ("a right answer", unanswered, {}),
    ]:
        store = tailrace.capture(model, data, tmp_path / name[:3], **options)
        with pytest.raises(tailrace.InputError, match=name):
            tailrace.patch(store, model=model)
    with pytest.raises(tailrace.InputError, match="differs from that in its weights"):
        tailrace.patch(store, model=checkpoint(seed=1))


def hooked_grid(eager, tokenizer, row, positions=None, gradient=False):
    clean, corrupted = (tokenizer(row[name]).input_ids for name in ("clean", "corrupted"))
    texts = [row[name].strip() for name in ("answer", "wrong") if name in row]
    answers = [tokenizer(f" {text}", add_special_tokens=False).input_ids for text in texts]
    donors, own = (torch.stack(hooked_pass(eager, ids)[0]).detach() for ids in (clean, corrupted))

    def measure(ids, *edits):
        scores = scores_of(eager, ids, answers, *edits)
        return scores[0] - scores[1:].sum()

    def effect(layer, position):
        place = position % len(corrupted)
        if not gradient:
            return measure(corrupted, change(layer, place, replace=donors[layer, position])) - plain
        zero = torch.zeros(D_MODEL, requires_grad=True)
        (slope,) = torch.autograd.grad(measure(corrupted, change(layer, place, add=zero)), zero)
        return slope @ (donors[layer, position] - own[layer, position])

    plain, positions = measure(corrupted), positions or range(len(corrupted))
    effects = [[effect(layer, p).item() for p in positions] for layer in range(DEPTH + 1)]
    return torch.tensor(effects), (measure(clean) - plain).item()


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "gradient"), *((family, "exact") for family in FAMILIES)]
)
def test_pairs_equal_hooks(pair, family, method):
    model, eager = pair(family)
    positions = None if family == "llama" else [-7, -1]
    result = tailrace.patch(model, pairs=PAIRS, method=method, positions=positions)
    expected, gap = hooked_grid(eager, model.tokenizer, PAIRS[0], positions, method == "gradient")
    torch.testing.assert_close(grid(result, 0), expected, atol=3e-5, rtol=1e-4)
    assert result.details["gap"][0].as_py() == pytest.approx(gap, abs=3e-5)


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_a_self_patch_changes_nothing(pair, method):
    same = PAIRS[0] | {"clean": PAIRS[0]["corrupted"]}
    assert not grid(tailrace.patch(pair()[0], pairs=[same], method=method)).any()


def test_the_summary_aligns_prompts_at_their_end_and_draws_a_heat_map(pair, tmp_path):
    model, _ = pair()
    result = tailrace.patch(model, pairs=PAIRS, out=tmp_path)
    cell = {(row["layer"], row["position"]): row for row in result.summary.to_pylist()}
    first, second = grid(result, 0), grid(result, 1)
    assert cell[2, -3]["effect"] == pytest.approx((first[2, -3] + second[2, -3]).item() / 2)
    assert (cell[2, -3]["n"], cell[2, -second.shape[1]]["n"]) == (2, 1)
    image = result.plot().axes[0].images[0].get_array()
    assert image[2, -3] == cell[2, -3]["effect"]
    assert Results(result.path).read() == result.details
    # At layer 0, the one token that differs is the whole difference.
    alone = tailrace.patch(model, pairs=PAIRS[:1], layers=0).summary["recovered"].to_numpy()
    np.testing.assert_allclose(alone, np.arange(len(alone)) == 5, atol=1e-3)


def test_a_donor_column_patches_a_stores_prompts_at_unequal_lengths(pair, tmp_path):
    model, eager = pair()
    row = {"clean": "a longer prompt", "corrupted": "short", "answer": "yes"}
    item = {"prompt": "short", "other": row["clean"], "choices": ["no", "yes"], "answer": "B"}
    store = tailrace.capture(model, [item], tmp_path / "s", format="cloze")
    result = tailrace.patch(store, model=model, donor="Other", positions="-2,last")
    expected, _ = hooked_grid(eager, model.tokenizer, row, [-2, -1])
    torch.testing.assert_close(grid(result, 0), expected, atol=3e-5, rtol=1e-4)
    for options, message in [
        ({"donor": "other"}, "do not line up"),
        ({"donor": "nothing"}, "no column"),
        ({"donor": "other", "positions": [9]}, "do not all lie within"),
        ({"donor": "other", "positions": "first"}, "use all, last"),
        ({"positions": "last"}, "need a donor"),
    ]:
        with pytest.raises(tailrace.InputError, match=message):
            tailrace.patch(store, model=model, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "cloze"},
        {"format": "letters"},
        {"format": "cloze", "template": "{topic}: {question} =", "chat": True},
        {"format": "cloze", "shots": 1, "shots_from": questions(2)},
    ],
    ids=lambda options: "-".join(map(str, [options["format"], *options][::2])),
)
def test_a_donor_is_written_as_its_prompt_is(pair, tmp_path, options):
    """So the gap is the difference between two stores' scores, of the question and of the donor."""
    model, _ = pair()
    item = {"question": "ab", "other": "cd", "topic": "t", "choices": ["no", "yes"], "answer": "B"}
    own, swapped = (
        tailrace.capture(model, [item | {"question": text}], tmp_path / text, **options)
        for text in ("ab", "cd")
    )
    scores = [
        scores_of(pair()[1], prompt, [answer]).item()
        for store in (own, swapped)
        for prompt, answer in tokens_of(store)
    ]
    own.add_labels({"item": [0], "whole": swapped.items["prompt"].to_pylist()}, on="item")
    for column in ("other", "whole"):
        result = tailrace.patch(own, model=model, donor=column, layers=1)
        assert result.details["gap"][0].as_py() == pytest.approx(scores[1] - scores[0], abs=1e-4)


def test_a_donor_takes_the_place_of_a_conversations_last_question(pair, tmp_path):
    model, _ = pair()
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "ab"}]
    item = {"messages": messages, "same": "ab", "other": "ax", "choices": ["n", "y"], "answer": 1}
    store = tailrace.capture(model, [item], tmp_path / "s", format="cloze")
    assert not grid(tailrace.patch(store, model=model, donor="same", layers=0), 0).any()
    effects = grid(tailrace.patch(store, model=model, donor="other", layers=0), 0)
    assert (effects.abs() > 1e-4).sum() == 1


def test_numbers_in_pairs_are_scored_as_typed(pair, tmp_path):
    (model, eager), file = pair(), tmp_path / "pairs.csv"
    file.write_text("clean,corrupted,answer,wrong\n8/2 =,6/2 =,4,3\n3/2 =,9/4 =,1.50,2.25\n")
    rows = list(csv.DictReader(file.read_text().splitlines()))
    found = tailrace.patch(model, pairs=file, layers=1, positions="last").details["gap"]
    expected = [hooked_grid(eager, model.tokenizer, row, [-1])[1] for row in rows]
    assert found.to_pylist() == pytest.approx(expected, abs=1e-4)


def test_one_pair_has_no_interval_however_often_it_is_listed(pair):
    for copies in (1, 40):
        summary = tailrace.patch(
            pair()[0], pairs=PAIRS[:1] * copies, layers=1, positions=-1
        ).summary
        assert summary["effect"][0].as_py() and summary["low"].to_pylist() == [None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": [PAIRS[0] | {"corrupted": "ab cx ef g "}]}, "pair 0: .* ends in a space"),
        ({"pairs": PAIRS, "donor": "other"}, "Give one"),
        ({"chat": True}, "chat is for pairs"),
        ({"pairs": PAIRS, "method": "fast"}, "exact or gradient"),
    ],
)
def test_mistakes_are_named(pair, options, message):
    with pytest.raises(tailrace.InputError, match=message):
        tailrace.patch(pair()[0], **options)


def test_a_donor_has_the_date_that_its_store_was_captured_with(tmp_path):
    folder = save_model(tmp_path / "model")
    template = "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}{% endfor %}:"
    (folder / "chat_template.jinja").write_text(template)
    item = {"prompt": "same", "other": "same", "choices": ["no", "yes"], "answer": "B"}
    options = {"format": "cloze", "chat": True, "date": "1999-01-01"}
    store = tailrace.capture(folder, [item], tmp_path / "s", **options)
    assert not tailrace.patch(store, donor="other").details["effect"].to_numpy().any()


def test_small_patches_have_their_effect_in_bfloat16(checkpoint):
    folder = checkpoint(dtype=torch.bfloat16)
    model = tailrace.load(folder, dtype="bfloat16")
    expected, _ = hooked_grid(load_eager(folder), model.tokenizer, PAIRS[0], [-3, -2])
    found = grid(tailrace.patch(model, pairs=pa.Table.from_pylist(PAIRS), positions=[-3, -2]), 0)
    assert relative_error(found.flatten(), expected.flatten()) < 0.01


def test_a_donor_keeps_its_items_passage(checkpoint, tmp_path):
    model = tailrace.load(checkpoint())
    row = {"article": "Text.", "question": "A", "options": ["x", "y"], "answer": 0, "donor": "B"}
    store = tailrace.capture(model, [row], tmp_path / "store", format="cloze")
    result = tailrace.patch(store, model=model, donor="donor", layers=[1])
    own, donor = (model.score(f"Text.\nQ: {text}\nA:", [" x"]).item() for text in "AB")
    assert result.details["gap"][0].as_py() == pytest.approx(donor - own, abs=1e-4)
