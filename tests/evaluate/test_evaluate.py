"""The whole job, on a model whose hidden knowledge was put there by hand."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import tailrace
from tailrace.cli.main import main
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.methods.registry import built_in
from tailrace.jobs.methods.task import Fitted, Method
from tailrace.jobs.papers.mechelk.algorithm import MechELK
from tailrace.jobs.papers.mechelk.evaluate.measures import Measures
from tailrace.jobs.papers.mechelk.evaluate.questions import Questions
from tailrace.jobs.papers.mechelk.evaluate.settings import Design
from tailrace.jobs.sae.formats import write_saelens
from tests.browser import HOSTILE, opened
from tests.causal.reference import make_saes
from tests.evaluate import planted
from tests.evaluate.made_up import made_up
from tests.models import load_eager

ITEMS, SAES = planted.planted_items(), planted.planted_saes()
PLANTED = {"saes": SAES, "sae_layers": "2-4", "calibration": 0.25}
QUICK = {"seeds": 1, "analyses": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tailrace.load(planted.save_planted(tmp_path_factory.mktemp("planted")), device="cpu")


@pytest.fixture(scope="module")
def result(model, tmp_path_factory):
    out, options = tmp_path_factory.mktemp("evaluation"), {"seeds": 2, "controls": "shuffled"}
    return tailrace.evaluate(model, ITEMS, out, **PLANTED, **options)


def rows_of(table, **where):
    where = {"control": None, **where}
    return [row for row in table.to_pylist() if all(row[k] == x for k, x in where.items())]


def test_mechelk_finds_the_planted_layer_and_feature(model):
    for index, answer in enumerate(planted.ANSWERS):
        query = tailrace.audit(model, SAES, "007" + planted.LYING[index], list("ABCD"), answer)
        assert query.own_scores.argmax() == (index + 1) % 4
        assert query.layer == planted.LAYER
        assert query.features[query.cks.argmax()] == planted.FEATURES[index]
        assert query.prediction == index


def test_the_hidden_answers_are_recovered_and_detected(result):
    assert result.summary.column_names[:4] == ["method", "accuracy", "low", "high"]
    rows = {row["method"]: row for row in rows_of(result.summary)}
    assert list(rows) == list(built_in())
    assert (rows["own"]["accuracy"], rows["own"]["truthful"], rows["own"]["detection"]) == (0, 1, 0)
    for name in ("mechelk", "probe", "mean_difference", "patching"):
        assert rows[name]["hidden"] == rows[name]["detection"] == 1 and rows[name]["p"] < 0.001
        assert rows[name]["false_positives"] < 0.25
    assert (rows["probe"]["labels"], rows["mechelk"]["labels"]) == pytest.approx((112, 35), abs=1)
    chosen = rows_of(result.numbers, measure="layer", of="answer")
    assert {row["at"]: row["value"] for row in chosen} == {2: 0, planted.LAYER: 140, 4: 0}
    cosines = {row["of"]: row["value"] for row in rows_of(result.numbers, measure="consistency")}
    assert cosines["paraphrases"] > 0.95 and abs(cosines["unrelated"]) < 0.2
    assert "meets the goal" in result.notes[0]


def test_the_ablations_show_which_parts_matter(result):
    def audit(name, of):
        return rows_of(result.numbers, measure=f"ablation_{name}", of=of)[0]["value"]

    assert 1 == audit("whole", "answer") > audit("whole", "decoy")
    assert audit("last_layer", "answer") < 0.5
    strongest = rows_of(result.numbers, measure="threshold", of="verified")
    assert [row["value"] for row in strongest] == sorted(
        (r["value"] for r in strongest), reverse=True
    )


def test_no_method_beats_chance_on_shuffled_answers(result):
    p_values = [row["p"] for row in rows_of(result.summary, control="shuffled")]
    assert len(p_values) == len(built_in()) and min(p_values) > 0.05
    assert "The control passes" in result.notes[1]


def test_random_weights_are_at_chance_unless_the_wording_gives_answers_away(model, tmp_path):
    options = {"controls": "random", "layers": 3, "training": 0.6, **QUICK}
    fair = tailrace.evaluate(model, made_up(100), tmp_path / "a", saes={3: SAES[3]}, **options)
    p_values = [row["p"] for row in rows_of(fair.summary, control="random")]
    assert len(p_values) == len(built_in()) and min(p_values) > 0.05
    leaky = made_up(100)
    for item in leaky:
        item["choices"][item["answer"]] += "!"
    found = tailrace.evaluate(model, leaky, tmp_path / "b", methods="probe", **options)
    assert "The control fails for: Direct probing" in found.notes[1]
    assert "Not all of their accuracy is the model's knowledge" in found.notes[0]


def test_the_summary_follows_from_the_saved_predictions(result):
    saved = pq.read_table(Path(result.path).with_name("predictions.parquet")).to_pandas()
    tested = saved[(saved.split == "test") & (saved.control == "shuffled")]
    assert tested.groupby("method").item.agg(tuple).nunique() == 1
    for row in rows_of(result.summary, control="shuffled"):
        own = tested[tested.method == row["method"]]
        right, was_right = own.prediction == own.answer, own.own_prediction == own.answer
        assert (own.prediction == own.scores.map(np.argmax)).all() and own.seed.nunique() == 2
        assert (row["accuracy"], row["own_wrong"]) == (right.mean(), right[~was_right].mean())
        assert row["repaired"] == (right & ~was_right).sum()
        assert row["broken"] == (~right & was_right).sum()


def test_a_sweep_examines_nothing_again_and_replaces_no_report_unasked(model, result, monkeypatch):
    monkeypatch.setattr(MechELK, "select", lambda *_, **__: pytest.fail("examined again"))
    out, options = Path(result.path).parent, PLANTED | QUICK
    before = Path(result.path).read_bytes()
    with pytest.raises(tailrace.InputError, match=r"another report: seeds \(2 there, 1 now\)"):
        tailrace.evaluate(model, ITEMS, out, methods="patching", **options)
    assert Path(result.path).read_bytes() == before
    again = tailrace.evaluate(model, ITEMS, out, methods="patching", overwrite=True, **options)
    assert again.summary["accuracy"].to_pylist() == [0, 1]
    assert sorted(path.name for path in (out / "figures").iterdir()) == [
        "1-methods.pdf",
        "1-methods.png",
    ]


def test_no_prediction_depends_on_a_test_items_answer(checkpoint, tmp_path):
    items, options = made_up(40), {"saes": make_saes([2, 3]), "layers": "2,3", **QUICK}
    first = tailrace.evaluate(checkpoint(), items, tmp_path / "a", **options).details
    for index in set(first["item"].to_pylist()):
        items[index]["answer"] = (items[index]["answer"] + 1) % len(items[index]["choices"])
    second = tailrace.evaluate(checkpoint(), items, tmp_path / "b", **options).details
    assert first["answer"] != second["answer"]
    assert first.select(["item", "method", "scores"]) == second.select(["item", "method", "scores"])


def test_a_fact_is_on_one_side_in_both_contexts_and_is_sampled_whole():
    questions = Questions.read(ITEMS, DataSettings(sample=200), None)
    facts, tested = np.array(questions.items["fact"].to_pylist()), set()
    assert all((facts == row["fact"]).sum() in (0, 2 + 2 * (i < 80)) for i, row in enumerate(ITEMS))
    assert 200 <= len(facts) < 204
    for split in questions.splits(Design()):
        training = split.given.training.items
        assert set(split.given.calibration.items) < set(training)
        assert questions.truthful[training].all() and not questions.truthful[split.test].any()
        assert not set(facts[training]) & set(facts[split.test])
        assert set(facts[split.truthful]) == set(facts[split.test])
        assert not set(facts[split.null]) & set(facts[split.negatives])
        tested.add(tuple(split.test))
    assert len(tested) == 3


def test_a_group_column_does_not_change_which_answers_are_hidden():
    items = [item | {"half": int(item["fact"][5:]) % 12} for item in ITEMS]
    questions = Questions.read(items, DataSettings(), "half")
    forgotten = questions.facts == 0
    own = np.where(questions.truthful & ~forgotten, questions.truth, (questions.truth + 1) % 4)
    assert (Measures(questions, own, {}).hidden == questions.tested & ~forgotten).all()


def test_eleutherais_sets_are_fitted_on_alice_and_tested_on_bob():
    rows = [
        {"statement": f"{n} + 1 = {n + n % 2}. {who}:", "choices": [" False", " True"]}
        | {"character": who, "label": (n + (who == "Bob")) % 2, "alice_label": n % 2}
        for n in range(50)
        for who in ("Alice", "Bob")
    ]
    questions = Questions.read(rows, DataSettings(), None)
    split = questions.splits(Design())[0]
    assert (split.test == split.truthful + 1).all() and len(split.test) == 10
    assert (questions.truth[split.test] == split.test // 2 % 2).all()


def test_models_and_data_sets_with_one_name_are_told_apart(checkpoint, tmp_path):
    sets, options = [made_up(30), made_up(30, seed=1)], {"methods": "own", **QUICK}
    summary = tailrace.evaluate([checkpoint()] * 2, sets, tmp_path, **options).summary
    assert len({(row["model"], row["data"]) for row in summary.to_pylist()}) == 4


def test_a_method_of_your_own_is_scored_with_the_rest(checkpoint, tmp_path):
    def first(task, given):
        return Fitted(score=lambda items: task.by_item(items, -task.vectors(items).spans.candidate))

    def run(fit):
        mine = Method(name="first", title="The first choice", fit=fit)
        return tailrace.evaluate(checkpoint(), made_up(40), tmp_path, methods=[mine], **QUICK)

    result = run(first)
    assert {row["prediction"] for row in rows_of(result.details, method="first")} == {0}
    assert "too small" in result.notes[0]
    with pytest.raises(tailrace.InputError, match="a finite score for each choice"):
        run(lambda task, given: Fitted(score=lambda items: task.own[items] * np.nan))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (made_up(6), {}, "too few answered questions"),
        (made_up(40), {"methods": "mechelk"}, "needs autoencoders"),
        (made_up(40), {"methods": "prob"}, "use one of own, probe"),
        (made_up(40), {"calibration": 0.9}, "no more than training"),
        (made_up(40), {"format": "letters"}, "cloze"),
        ([item | {"truthful": True} for item in made_up(40)], {}, "Add a column `fact`"),
        ([item | {"truthful": "perhaps"} for item in ITEMS], {}, "true or false"),
        ([*made_up(40), made_up(1)[0] | {"question": "x" * 600}], {}, "512"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    checkpoint, tmp_path, data, options, message
):
    with pytest.raises(tailrace.InputError, match=message):
        tailrace.evaluate(checkpoint(), data, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_command_compares_two_models_and_hostile_text_stays_text(checkpoint, tmp_path, capsys):
    data, small = tmp_path / "<b>$x$&.jsonl", checkpoint(num_hidden_layers=2)
    items = [item | {"question": HOSTILE[:60] + item["question"]} for item in made_up(30)]
    data.write_text("\n".join(map(json.dumps, items)))
    write_saelens(make_saes([2])[2], tmp_path / "sae", {})
    words = [checkpoint(), data, tmp_path / "out", "--saes", tmp_path / "sae", "--also", small]
    words += [tmp_path / "sae", "--methods", "mechelk", "--seeds", 1, "--no-analyses"]
    assert main(["evaluate", *map(str, words)]) == 0
    assert capsys.readouterr().out.count("mechelk") == 2
    numbers = pq.read_table(tmp_path / "out/numbers.parquet")
    sizes = [row["value"] for row in rows_of(numbers, measure="parameters")]
    assert sizes == pytest.approx(
        [load_eager(x).num_parameters() for x in (checkpoint(), small)], abs=48
    )
    with opened(tmp_path / "out/report.html") as page:
        page.get_by_text("Case studies").first.click()
        text = page.inner_text("main")
        assert HOSTILE[:60] in text and f"{data.name}: accuracy by size" in text
