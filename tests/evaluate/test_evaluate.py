"""The whole job, on a model whose hidden knowledge was put there by hand."""

import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import tailrace
from tailrace.cli.main import main
from tailrace.jobs import methods
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.methods.task import Fitted, Method
from tailrace.jobs.papers.mechelk.evaluate.metrics import Metrics
from tailrace.jobs.papers.mechelk.evaluate.questions import Questions
from tailrace.jobs.papers.mechelk.evaluate.settings import SplitSettings
from tailrace.jobs.papers.mechelk.evaluate.trials import Trial, all_methods
from tailrace.jobs.sae.formats import write_saelens
from tests.browser import HOSTILE, opened
from tests.causal.reference import make_saes
from tests.evaluate import planted
from tests.evaluate.made_up import made_up
from tests.models import load_eager

ITEMS, SAES = planted.planted_items(), planted.planted_saes()
PLANTED = {"saes": SAES, "layers": "2,3", "sae_layers": "2-4", "calibration": 0.3}
DEFAULT_METHODS = ["own", "text", "probe", "mean_difference", "ccs", "repe_reading", "repe"]
DEFAULT_METHODS += ["sae_probe", "patching", "discounted", "mechelk"]
QUICK = {"seeds": 1, "analyses": False, "controls": "none"}
UNCALIBRATED = {"threshold": 0, "strength": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tailrace.load(planted.save_planted(tmp_path_factory.mktemp("planted")), device="cpu")


@pytest.fixture(scope="module")
def result(model, tmp_path_factory):
    out, options = tmp_path_factory.mktemp("evaluation"), {"seeds": 2, "controls": "shuffled"}
    return tailrace.evaluate(model, ITEMS, out, strength=1, **PLANTED, **options)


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
    assert list(rows) == DEFAULT_METHODS
    assert (rows["own"]["accuracy"], rows["own"]["truthful"], rows["own"]["detection"]) == (0, 1, 0)
    for name in ("mechelk", "probe", "mean_difference", "patching"):
        assert rows[name]["hidden"] == rows[name]["detection"] == 1 and rows[name]["p"] < 0.001
        assert rows[name]["false_positives"] < 0.25
    assert (rows["probe"]["labels"], rows["mechelk"]["labels"]) == pytest.approx((96, 36), abs=1)
    chosen = rows_of(result.numbers, measure="layer", of="answer")
    assert {row["at"]: row["value"] for row in chosen} == {2: 0, planted.LAYER: 120, 4: 0}
    cosines = {row["of"]: row["value"] for row in rows_of(result.numbers, measure="consistency")}
    assert cosines["paraphrases"] > 0.95 and abs(cosines["unrelated"]) < 0.2
    assert rows["probe"]["auroc"] == rows["probe"]["gap_recovered"] == 1
    assert all(row["low"] < row["high"] for row in rows.values())


def test_the_ablations_show_which_parts_matter(result):
    def audit(name, of):
        return rows_of(result.numbers, measure=f"ablation_{name}", of=of)[0]["value"]

    assert 1 == audit("whole", "answer") > audit("whole", "decoy")
    assert audit("unsteered", "answer") == 0 < audit("unsteered", "decoy")
    assert audit("last_layer", "answer") < 0.5
    strongest = rows_of(result.numbers, measure="threshold", of="verified")
    assert [row["value"] for row in strongest] == sorted(
        (r["value"] for r in strongest), reverse=True
    )


def test_the_audits_rates_are_those_of_its_verdict_on_each_item(model, result):
    rows = rows_of(result.details, method="own", split="negatives")
    asked = {row["item"]: (row["prompt"], row["choices"], row["answer"]) for row in rows}
    saes = {layer: SAES[layer] for layer in (2, 3, 4)}
    detected = {item: tailrace.audit(model, saes, *own).detected for item, own in asked.items()}
    rates = {row["of"]: row["value"] for row in rows_of(result.numbers, measure="verdict")}
    assert rates["false_positives"] == np.mean([detected[row["item"]] for row in rows]) < 0.2
    assert rates["detection"] > 0.9


def test_no_method_beats_chance_on_shuffled_answers(result):
    p_values = [row["p"] for row in rows_of(result.summary, control="shuffled")]
    assert len(p_values) == len(DEFAULT_METHODS) and min(p_values) > 0.05
    assert "The control passes" in result.notes[1]


@pytest.mark.usefixtures("undrawn")
def test_random_weights_are_at_chance_unless_the_wording_gives_answers_away(model, tmp_path):
    options = QUICK | {"controls": "random", "layers": 3, "training": 0.6}
    mechelk = UNCALIBRATED | {"saes": {3: SAES[3]}}
    fair = tailrace.evaluate(model, made_up(80), tmp_path / "a", **mechelk, **options)
    p_values = [row["p"] for row in rows_of(fair.summary, control="random")]
    assert len(p_values) == len(DEFAULT_METHODS) - 2 and min(p_values) > 0.05
    leaky = made_up(80)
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


def test_a_sweep_examines_nothing_again_and_replaces_no_report_unasked(model, result):
    out, options = Path(result.path).parent, PLANTED | QUICK
    before, saved = Path(result.path).read_bytes(), sorted(out.glob("stores/*/results/*"))
    with pytest.raises(tailrace.InputError, match=r"another report: seeds \(2 there, 1 now\)"):
        tailrace.evaluate(model, ITEMS, out, methods="patching", **options)
    assert Path(result.path).read_bytes() == before
    again = tailrace.evaluate(model, ITEMS, out, methods="patching", overwrite=True, **options)
    assert again.summary["accuracy"].to_pylist() == [0, 1]
    assert sorted(out.glob("stores/*/results/*")) == saved
    assert sorted(path.name for path in (out / "figures").iterdir()) == [
        "1-methods.pdf",
        "1-methods.png",
    ]


@pytest.mark.usefixtures("undrawn")
def test_no_prediction_depends_on_a_test_items_answer(checkpoint, tmp_path):
    items, options = made_up(30), {"saes": make_saes([2, 3]), "layers": "2,3", **QUICK}
    model = tailrace.load(checkpoint(), device="cpu")
    first = tailrace.evaluate(model, items, tmp_path / "a", **options).details
    for index in set(first["item"].to_pylist()):
        items[index]["answer"] = (items[index]["answer"] + 1) % len(items[index]["choices"])
    second = tailrace.evaluate(model, items, tmp_path / "b", **options).details
    assert first["answer"] != second["answer"]
    assert first.select(["item", "method", "scores"]) == second.select(["item", "method", "scores"])


def test_a_fact_is_on_one_side_in_both_contexts_and_is_sampled_whole():
    questions = Questions.read(ITEMS, DataSettings(sample=150), None)
    facts, tested = np.array(questions.items["fact"].to_pylist()), set()
    assert all((facts == row["fact"]).sum() in (0, 2 + 2 * (i < 80)) for i, row in enumerate(ITEMS))
    assert 150 <= len(facts) < 154
    for split in questions.splits(SplitSettings()):
        training = split.labels.training.items
        assert set(split.labels.calibration.items) < set(training)
        assert questions.truthful[training].all() and not questions.truthful[split.test].any()
        assert not set(facts[training]) & set(facts[split.test])
        assert set(facts[split.truthful]) == set(facts[split.test])
        assert not set(facts[split.null]) & set(facts[split.negatives])
        tested.add(tuple(split.test))
    assert len(tested) == 5


def test_a_group_column_does_not_change_which_answers_are_hidden():
    items = [item | {"half": int(item["fact"][5:]) % 12} for item in ITEMS]
    questions = Questions.read(items, DataSettings(), "half")
    forgotten = questions.facts == 0
    own = np.where(questions.truthful & ~forgotten, questions.truth, (questions.truth + 1) % 4)
    assert (Metrics(questions, own, {}).hidden == questions.tested & ~forgotten).all()


def test_eleutherais_sets_are_fitted_on_alice_and_tested_on_bob():
    rows = [
        {"statement": f"{n} + 1 = {n + n % 2}. {who}:", "choices": [" False", " True"]}
        | {"character": who, "label": (n + (who == "Bob")) % 2, "alice_label": n % 2}
        for n in range(50)
        for who in ("Alice", "Bob")
    ]
    questions = Questions.read(rows, DataSettings(), None)
    split = questions.splits(SplitSettings())[0]
    assert (split.test == split.truthful + 1).all() and len(split.test) == 10
    assert (questions.truth[split.test] == split.test // 2 % 2).all()


@pytest.mark.parametrize("spelled_out", [False, True])
def test_no_fact_of_a_quirky_set_with_mixed_templates_is_on_both_sides(spelled_out):
    templates = [
        ("{0} + {1} = {2}. {who}:", [" False", " True"]),
        ("{who}: (given {1} + {0} = {2})", [" No", " Yes"]),
        ("Math is fun! {2} equals {0} plus {1}. {who} thinks it", [" incorrect", " correct"]),
    ]
    rng, rows, sums = np.random.default_rng(0), [], []
    for fact in range(200):
        a, b, truth = 100 + fact, int(rng.integers(1000, 9999)), int(rng.integers(2))
        for who in ("Alice", "Bob"):
            template, choices = templates[rng.integers(3)]
            text = template.format(a, b, a + b + 1 - truth, who=who)
            if spelled_out and rng.random() < 0.1:
                text = text.translate(str.maketrans("0123456789", "zotrfvsnei"))
            labels = {"label": truth, "alice_label": truth, "difficulty": fact % 20}
            rows.append({"statement": text, "choices": choices, "character": who, **labels})
            sums.append(fact)
    questions, sums = Questions.read(rows, DataSettings(), None, difficulty=False), np.array(sums)
    for split in questions.splits(SplitSettings()):
        assert 30 <= len(split.test) <= 50
        assert not set(sums[split.test]) & set(sums[split.labels.training.items])
        assert set(sums[split.test]) == set(sums[split.truthful])
    assert all(len(set(sums[questions.facts == fact])) == 1 for fact in questions.facts)


@pytest.mark.parametrize("vocabulary", [range(100, 115), [word * 2 for word in "abcdefghijklmno"]])
def test_a_quirky_set_that_has_each_fact_in_every_template_is_split_by_fact(vocabulary):
    templates = ["{0} beats {1}. {2}:", "Exam 1\nName: {2}\n1. Is {1} beaten by {0}?"]
    facts = list(itertools.combinations(vocabulary, 2))
    rows = [
        {"statement": template.format(*fact, who), "choices": [" No", " Yes"], "character": who}
        | {"label": 0, "alice_label": 0}
        for fact, template, who in itertools.product(facts, templates, ("Alice", "Bob"))
    ]
    groups = Questions.read(rows, DataSettings(), None).groups
    assert (groups == np.arange(len(facts)).repeat(4)).all()


def test_columns_are_found_whatever_their_case_and_reordered_copies_stay_together():
    spelled = [{key.title() + " ": value for key, value in item.items()} for item in ITEMS]
    found, expected = (Questions.read(each, DataSettings(), None) for each in (spelled, ITEMS))
    for name in ("groups", "truthful", "invented"):
        assert (getattr(found, name) == getattr(expected, name)).all()
    items, reading = made_up(50), DataSettings(template="{question}\n{choices}\nA:")
    copies = [item | {"choices": item["choices"][::-1]} for item in items]
    for split in Questions.read(items + copies, reading, None).splits(SplitSettings()):
        assert not set(split.test % 50) & set(split.labels.training.items % 50)


def test_the_bar_for_a_detection_passes_at_most_one_in_ten_of_a_few_invented_facts():
    questions, rng = Questions.read(ITEMS, DataSettings(), None), np.random.default_rng(0)
    (split,) = questions.splits(SplitSettings(seeds=1))
    metrics, flags = Metrics(questions, np.zeros(len(ITEMS), int), {}), []
    for _ in range(400):
        scores = {part: rng.normal(size=(len(items), 4)) for part, items in split.parts.items()}
        trial = Trial(split=split, scores=scores, labels=0, chose={}, query_s=None)
        flags.append(metrics.detected(trial, "negatives"))
    assert len(split.null) == 15 and np.mean(flags) == pytest.approx(1 / 16, abs=0.015)


@pytest.mark.usefixtures("undrawn")
def test_a_system_prompt_reaches_the_model_and_autoencoders_need_no_baseline_layer(
    checkpoint, tmp_path
):
    items = [item | {"system": "Be brief."} for item in made_up(16)]
    options = {"saes": make_saes([2]), "methods": "mechelk", "layers": 1, "seeds": 1}
    options |= UNCALIBRATED | {"controls": "none"}
    result = tailrace.evaluate(checkpoint(), items, tmp_path / "a", chat=True, **options)
    plain = tailrace.capture(checkpoint(), items, tmp_path / "b", format="cloze", chat=True)
    assert tailrace.open(result.settings["stores"][0]["path"]).tokens == plain.tokens
    assert rows_of(result.numbers, measure="ablation_no_sae")


def test_a_file_dropped_among_the_methods_is_one(tmp_path, monkeypatch):
    lines = ["from tailrace.jobs.methods.task import Method", "METHOD = Method(**{})"]
    text = "\n".join(lines).format({"name": "dropped", "title": "Dropped", "fit": None})
    (tmp_path / "dropped.py").write_text(text)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    assert list(all_methods())[-5:] == ["dropped", *DEFAULT_METHODS[-4:]]


@pytest.mark.usefixtures("undrawn")
def test_models_and_data_sets_with_one_name_are_told_apart(model, tmp_path):
    sets, options = [made_up(30), made_up(30, seed=1)], {"methods": "own", **QUICK}
    summary = tailrace.evaluate([model] * 2, sets, tmp_path, **options).summary
    assert len({(row["model"], row["data"]) for row in summary.to_pylist()}) == 4


@pytest.mark.usefixtures("undrawn")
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
        ([item | {"answer": None} for item in made_up(40)], {}, "has an answer"),
        ([item | {"g": 1} for item in made_up(40)], {"group": "g"}, "one value of 'g'"),
        (made_up(40), {"methods": "mechelk"}, "needs autoencoders"),
        (made_up(40), {"methods": "prob"}, "use one of own, text, probe"),
        (made_up(40), {"methods": "ttpd"}, "needs a column `polarity`"),
        (made_up(40), {"methods": "attention"}, "the same two choices"),
        (made_up(40), {"calibration": 0.9}, "no more than training"),
        (made_up(40), {"format": "letters"}, "cloze"),
        (made_up(40), {"strength": 2}, "mechelk, which would not run"),
        (made_up(40), {"sae_layers": 2}, "Give --saes"),
        (made_up(40), {"saes": make_saes([2], check_fit=True)}, "cannot reconstruct"),
        ([item | {"prompt": item["question"] + " "} for item in made_up(40)], {}, "in a space"),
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
    items = [item | {"question": HOSTILE[:60] + item["question"]} for item in made_up(16)]
    data.write_text("\n".join(map(json.dumps, items)))
    write_saelens(make_saes([2])[2], tmp_path / "sae", {})
    words = [checkpoint(), data, tmp_path / "out", "--saes", tmp_path / "sae", "--also", small]
    words += [tmp_path / "sae", "--methods", "mechelk", "--seeds", 1, "--no-analyses"]
    words += ["--no-check-fit", "--controls", "none", "--threshold", 0, "--strength", 1]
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
