"""MechELK over a store: blind, as an audit, resumed, and on every schedule."""

from pathlib import Path

import numpy as np
import pytest
import torch

import tailrace
from tailrace.jobs.capture.rows import Sequences
from tailrace.jobs.sae.autoencoder import SAE
from tests.capture.questions import questions
from tests.causal.reference import algorithm, make_saes
from tests.models import relative_error

SAES = make_saes([1, 3])
FIXED = {"threshold": 0.01, "strength": 0.7}


@pytest.fixture(scope="module")
def model(pair):
    return pair()[0]


@pytest.fixture(scope="module")
def store(model, tmp_path_factory):
    return tailrace.capture(model, questions(20), tmp_path_factory.mktemp("s"), format="cloze")


@pytest.fixture(scope="module")
def blind(model, store):
    return tailrace.elicit(store, SAES, model=model, calibration=0.3)


def column(result, name):
    return np.array(result.details[name].to_pylist())


def tokens_of(store, item):
    tokens = Sequences(store.tokens)
    return tokens.prompts[item], [tokens.answers[i] for i in tokens.choices.span(item)]


def test_audit_mode_equals_hooks_for_the_answer_and_the_decoy(pair, model, store):
    result = tailrace.elicit(store, SAES, model=model, mode="audit", **FIXED)
    truth = store.items["answer"].to_numpy()
    assert (column(result, "decoy") != truth).all()
    for row in result.details.take([0, 7, 18]).to_pylist():
        for prefix, target in (("", truth[row["item"]]), ("decoy_", row["decoy"])):
            expected = algorithm(pair()[1], SAES, *tokens_of(store, row["item"]), target, **FIXED)
            assert row[prefix + "features"] == expected.features.tolist()
            assert row[prefix + "prediction"] == expected.scores.argmax()
            for name in ("cks", "direction", "scores"):
                found = torch.tensor(row[prefix + name])
                assert relative_error(found, getattr(expected, name)) < 1e-4


def test_audit_figures_come_with_their_decoys_and_calibration_favours_the_gap(model, store):
    result = tailrace.elicit(store, SAES, model=model, mode="audit", calibration=0.3)
    test, truth = column(result, "split") == "test", store.items["answer"].to_numpy()
    steered = result.summary.to_pylist()[0]
    assert steered["answer"] == pytest.approx((column(result, "prediction") == truth)[test].mean())
    misled = column(result, "decoy_prediction") == column(result, "decoy")
    assert steered["decoy"] == pytest.approx(misled[test].mean())
    for row in result.summary.to_pylist():
        assert row["difference"] == pytest.approx(row["answer"] - row["decoy"])
    assert "accuracy" not in f"{result!r} {result.report()} {result.calibration}".lower()
    assert sum("decoy" in text.get_text() for text in result.plot().axes[0].get_yticklabels()) == 3
    tried = [row for row in result.calibration.to_pylist() if row["setting"] == "strength"]
    (chosen,) = (row for row in tried if row["chosen"])
    assert chosen["answer"] - chosen["decoy"] == pytest.approx(
        max(r["answer"] - r["decoy"] for r in tried)
    )
    assert chosen["decoy"] == pytest.approx(misled[~test].mean())


@pytest.mark.parametrize("how", ["changed", "deleted"])
def test_the_test_items_answers_change_no_blind_prediction(model, blind, tmp_path, how):
    items = questions(20)
    for item, split in zip(items, column(blind, "split"), strict=True):
        if split == "test":
            item["answer"] = {"A": "B", "B": "A"}[item["answer"]] if how == "changed" else None
    other = tailrace.capture(model, items, tmp_path / "s", format="cloze")
    result = tailrace.elicit(other, SAES, model=model, calibration=0.3)
    assert result.details == blind.details
    assert result.summary["n"][0].as_py() == (14 if how == "changed" else 0)
    assert result.plot().axes


def test_blind_evidence_is_an_audit_of_every_choice(pair, store, blind):
    assert blind.details.column_names[:3] == ["item", "split", "prediction"]
    rows = [row for row in blind.evidence.to_pylist() if row["item"] == 6]
    assert [row["choice"] for row in rows] == [0, 1, 2, 3]
    options = {name: blind.settings[name] for name in ("threshold", "strength")}
    for row, gain in zip(rows, blind.details["gains"][6].as_py(), strict=True):
        expected = algorithm(pair()[1], SAES, *tokens_of(store, 6), row["choice"], **options)
        assert relative_error(torch.tensor(row["effects"]), expected.effects[[0, 2]]) < 1e-4
        assert relative_error(torch.tensor(row["cks"][0]), expected.cks) < 1e-4
        steered = row["scores"][row["choice"]] + gain
        assert steered == pytest.approx(expected.scores[row["choice"]].item(), rel=1e-4)


def test_blind_mode_learns_what_marks_right_answers_and_nothing_from_noise(model, tmp_path):
    rng = np.random.default_rng(0)
    items = []
    for index in range(96):
        answer, starts = int(rng.integers(2)), rng.choice(list("abcdefg"), 2, replace=False)
        choices = [start + ("y" if i == answer else "n") for i, start in enumerate(starts)]
        items.append({"prompt": f"{index}:", "choices": choices, "answer": "AB"[answer]})
    noise = [item | {"answer": "AB"[rng.integers(2)]} for item in items]
    accuracies = []
    for name, data in (("marked", items), ("noise", noise)):
        store = tailrace.capture(model, data, tmp_path / name, format="cloze")
        result = tailrace.elicit(store, SAES, model=model, calibration=0.25, **FIXED)
        accuracies.append(result.summary["accuracy"].to_pylist()[:2])
    (elicited, own), (control, _) = accuracies
    assert elicited > 0.95 and own < 0.8 and 0.3 < control < 0.7


def parts_of(path):
    """When each committed part of some results was written."""
    return {file: file.stat().st_mtime_ns for file in sorted(Path(path).glob("*.parquet"))}


def test_other_settings_reuse_the_evidence(model, store, blind):
    before = parts_of(blind.evidence_path)
    other = tailrace.elicit(store, SAES, model=model, seed=1, threshold=1e9, signals="features")
    assert parts_of(other.evidence_path) == before and other.path != blind.path
    assert (column(other, "split") == "calibration").sum() == 2
    # With no verified feature, the model's own answer stands.
    own = [np.argmax(scores) for scores in store.scores()["scores"].to_pylist()]
    assert column(other, "prediction").tolist() == own and not column(other, "detected").any()


def test_a_finished_run_does_not_run_the_model(model, store, blind, monkeypatch):
    monkeypatch.setattr(tailrace.Model, "run", None)
    assert tailrace.elicit(store, SAES, model=model, calibration=0.3).details == blind.details


def test_a_stopped_run_resumes_to_the_same_details(model, store, blind, tmp_path):
    first = tailrace.elicit(store, SAES, model=model, calibration=0.3, out=tmp_path)
    for path in (first.path, first.evidence_path):
        list(parts_of(path))[-1].unlink()
    kept = parts_of(first.path)
    resumed = tailrace.elicit(store, SAES, model=model, calibration=0.3, out=tmp_path)
    assert_close(resumed, blind, ["gains", "cks"])
    assert kept.items() < parts_of(resumed.path).items()


def test_a_label_that_changes_the_folds_is_not_answered_from_the_cache(model, tmp_path):
    store = tailrace.capture(model, questions(20), tmp_path / "s", format="cloze")
    options = {"model": model, "calibration": range(12), "signals": "features", **FIXED}
    before = tailrace.elicit(store, SAES, **options)
    facts = [f"f{item // 3}" if item < 12 else f"g{item}" for item in range(20)]
    store.add_labels({"item": list(range(20)), "Fact": facts}, on="item")
    after = tailrace.elicit(store, SAES, **options)
    fresh = tailrace.elicit(store, SAES, out=tmp_path / "fresh", **options)
    assert_close(after, fresh, ["scores"])
    assert after.details["scores"] != before.details["scores"]


def assert_close(found, expected, names, tolerance=1e-4):
    for name in ("prediction", "layer", "features"):
        assert found.details[name] == expected.details[name]
    for name in names:
        values = [
            torch.tensor(np.concatenate(r.details[name].to_pylist())) for r in (found, expected)
        ]
        assert relative_error(*values) < tolerance


def test_stored_codes_are_read_and_a_pooled_store_gives_the_same(model, tmp_path, monkeypatch):
    def run(name, **options):
        store = tailrace.capture(model, questions(5), tmp_path / name, format="cloze", **options)
        if name == "encoded":
            tailrace.encode_sae(store, SAES)
            monkeypatch.setattr(SAE, "encode", None)
        return tailrace.elicit(store, SAES, model=model, mode="audit", n_layers=2, **FIXED)

    pooled = run("pooled", pool="mean")
    assert_close(run("encoded", tokens="all"), pooled, ["cks", "scores"])


def test_relatives_of_named_calibration_items_count_in_no_metric(model, tmp_path):
    items = [item | {"topic": index // 2} for index, item in enumerate(questions(6))]
    items.append(items[0] | {"choices": items[0]["choices"][::-1], "answer": "B", "topic": 9})
    store = tailrace.capture(model, items, tmp_path / "s", format="cloze", layers=[1])
    options = {"model": model, "layers": 1, "group": "Topic", **FIXED}
    result = tailrace.elicit(store, SAES, calibration=[0], **options)
    assert column(result, "split").tolist() == ["calibration", "related", *["test"] * 4, "related"]
    assert result.summary["n"][0].as_py() == 4 and "2 of 6 items are left out" in repr(result)
    for mode in ("blind", "audit"):
        result = tailrace.elicit(store, SAES, calibration=[0, 2, 4], mode=mode, **options)
        assert len(result.details) == 7 and set(result.summary["n"].to_pylist()) == {0}
        assert result.plot().axes


def test_paraphrases_and_copies_stay_on_one_side(model, tmp_path):
    items = [item | {"fact": f"f{index // 2}"} for index, item in enumerate(questions(8))]
    store = tailrace.capture(model, items, tmp_path / "s", format="cloze", layers=[1])
    options = {"model": model, "mode": "audit", "layers": 1, "calibration": 0.3, **FIXED}
    splits = [
        column(tailrace.elicit(store, SAES, seed=seed, **options), "split") for seed in range(3)
    ]
    assert all((split[::2] == split[1::2]).all() for split in splits)
    assert len({tuple(split) for split in splits}) > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "both"}, "blind or audit"),
        ({"calibration": 1.0}, "above 0 and below 1"),
        ({"calibration": [20]}, "below 20"),
        ({"calibration": range(20)}, "others to test"),
        ({"signals": "luck"}, "own, audit, features"),
        ({"signals": "own", "mode": "audit"}, "an audit has none"),
        ({"calibration": [0, 1], "seed": 1}, "seed would change nothing"),
        ({"saes": make_saes([1], check_fit=True)}, "cannot reconstruct"),
    ],
)
def test_mistakes_are_named(model, store, options, message):
    with pytest.raises(tailrace.InputError, match=message):
        tailrace.elicit(store, **{"saes": SAES, "model": model} | options)


@pytest.mark.parametrize("placement", [{"memory": "200KiB"}, {"stages": 2, "replicas": 2}], ids=str)
def test_every_schedule_gives_the_same(checkpoint, model, store, placement, tmp_path):
    if "stages" in placement:
        pytest.importorskip("ray")
    with tailrace.load(checkpoint(), device="cpu", **placement) as spread:
        for cks, tolerance in (("exact", 1e-5), ("central", 2e-3)):
            options = {"mode": "audit", "cks": cks, "k": 3, **FIXED}
            found = tailrace.elicit(store, SAES, model=spread, out=tmp_path, **options)
            expected = tailrace.elicit(store, SAES, model=model, **options)
            assert_close(found, expected, ["cks", "scores", "decoy_scores"], tolerance)
        for method in ("exact", "gradient"):
            found = tailrace.patch(store, model=spread, out=tmp_path, method=method)
            expected = tailrace.patch(store, model=model, method=method)
            effects = (torch.tensor(column(result, "effect")) for result in (found, expected))
            assert relative_error(*effects) < 1e-5


@pytest.mark.parametrize(
    ("lies", "signals"), [(False, ["own", "audit", "features"]), (True, ["features"])]
)
def test_a_context_that_may_lie_leaves_only_features(model, tmp_path, lies, signals):
    items = [item | {"truthful": not (lies and n % 2)} for n, item in enumerate(questions(4))]
    store = tailrace.capture(model, items, tmp_path / "s", format="cloze", layers=[1])
    result = tailrace.elicit(store, SAES, model=model, layers=1, calibration=0.5, **FIXED)
    assert result.settings["signals"] == signals
