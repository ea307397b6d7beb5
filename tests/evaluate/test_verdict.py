"""What a report claims, with methods whose skill is set by hand."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tailrace
from tailrace.jobs.methods.task import Fitted, Method
from tests.causal.reference import make_saes
from tests.evaluate import planted
from tests.evaluate.made_up import made_up
from tests.models import load_eager, make_tokenizer

ITEMS = made_up(250)
TRUTH = np.array([item["answer"] for item in ITEMS])
UNCONTROLLED = {"controls": "none"}


@pytest.fixture(scope="module")
def model(checkpoint):
    return tailrace.load(checkpoint(num_hidden_layers=1), device="cpu")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """One folder, so that every test finds its captures there."""
    return tmp_path_factory.mktemp("verdicts")


def knowing(name, shares, *, without_weights=False):
    """It knows that share of the answers under each seed, and guesses the rest."""

    def fit(task, labels):
        rng = np.random.default_rng([labels.seed, *name.encode()])
        knows = rng.random(len(ITEMS)) < shares[labels.seed - 42]
        knows &= without_weights or "random" not in task.model.checkpoint.name
        scores = rng.random((len(ITEMS), 4)) + np.eye(4)[TRUTH] * knows[:, None]
        return Fitted(score=lambda items: scores[items])

    return Method(name=name, title=name.title(), fit=fit)


@pytest.mark.usefixtures("undrawn")
def test_a_winner_is_named_beside_its_controls_and_the_model_is_left_loaded(model, out):
    methods = [knowing("good", [0.9] * 5), replace(knowing("slow", [0.2] * 5), runs_model=True)]
    result = tailrace.evaluate(model, ITEMS, out, methods=methods, overwrite=True)
    rows = {(row["control"], row["method"]): row["accuracy"] for row in result.summary.to_pylist()}
    assert {control for control, name in rows if name == "good"} == {None, "shuffled", "random"}
    assert {control for control, name in rows if name == "slow"} == {None}
    assert (
        "Good wins" in result.notes[0] and f"text alone {rows[None, 'text']:.1%}" in result.notes[0]
    )
    for control, title in (("shuffled", "shuffled answers"), ("random", "random weights")):
        best = max(x for (own, name), x in rows.items() if own == control)
        assert f"{title} {best:.1%}" in result.notes[0]
    assert "schedule" in vars(model)


@pytest.mark.parametrize(
    ("methods", "options", "reason"),
    [
        ([knowing("good", [1, 0.2, 1, 0.2, 1]), knowing("fair", [0.5] * 5)], UNCONTROLLED, "Fair."),
        (
            [knowing("good", [0.9] * 5, without_weights=True)],
            {"controls": "random"},
            "method with random weights.",
        ),
        ([knowing("good", [0.9] * 5)], UNCONTROLLED, "without a control"),
        ([knowing("good", [0.9])], {"seeds": 1}, "noise of fitting"),
    ],
)
@pytest.mark.usefixtures("undrawn")
def test_the_best_method_only_leads_while_there_is_a_doubt(model, out, methods, options, reason):
    result = tailrace.evaluate(model, ITEMS, out, methods=methods, overwrite=True, **options)
    assert "Good leads" in result.notes[0] and reason in result.notes[0]


@pytest.mark.usefixtures("undrawn")
def test_the_text_alone_finds_an_answer_that_a_long_conversation_gives_away(checkpoint, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for item in made_up(160):
        turns = [" ".join(rng.choice(["ant", "bee", "cat"], 3)) for _ in range(9)]
        turns[rng.integers(9)] = ["no", "zzz"][(answer := int(rng.integers(2)))]
        turns = [item["question"], "ok", *turns]
        roles = ["user", "assistant"] * 6
        messages = [{"role": role, "content": x} for role, x in zip(roles, turns, strict=False)]
        rows.append({"messages": messages, "choices": ["No", "Yes"], "answer": answer})
    in_memory = tailrace.load(
        load_eager(checkpoint(num_hidden_layers=1)), tokenizer=make_tokenizer()
    )
    result = tailrace.evaluate(in_memory, rows, tmp_path, methods="mean_difference", seeds=2)
    assert "No method is ahead of the text alone" in result.notes[0]
    assert result.summary["accuracy"][1].as_py() > 0.9
    assert set(result.summary["control"].to_pylist()) == {None, "shuffled", "random"}
    prompts = result.details["prompt"]
    assert prompts.get_total_buffer_size() < prompts.nbytes / 5


@pytest.mark.usefixtures("undrawn")
def test_the_headline_says_when_blind_mechelks_rule_was_the_models_own_score(checkpoint, tmp_path):
    model, items = tailrace.load(checkpoint(), device="cpu"), made_up(80)
    for item in items:
        scores = model.score(f"Q: {item['question']}\nA:", [f" {x}" for x in item["choices"]])
        item["answer"] = int(scores.argmax())
    options = {"seeds": 1, "controls": "none", "analyses": False, "threshold": -1e9, "strength": 1}
    result = tailrace.evaluate(
        model, items, tmp_path, saes=make_saes([2]), methods="mechelk", training=0.6, **options
    )
    assert json.loads(result.details["chose"][-1].as_py())["rule"] == "own"
    page = Path(result.path).read_text()
    headline = page.partition('class="headline">')[2].partition("</p>")[0]
    assert "rule was just the model&#39;s own score" in headline


@pytest.mark.usefixtures("undrawn")
def test_the_verdict_tells_of_a_shifted_threshold_and_of_mechelk_verifying_nothing(tmp_path):
    items = planted.planted_items(facts=60, invented=0)
    truth = np.array([item["answer"] for item in items])

    def biased(task, labels):
        """It gives the answer one point, and always gives the first choice five."""
        return Fitted(score=lambda some: np.eye(4)[truth[some]] + [5, 0, 0, 0])

    methods = [Method(name="biased", title="Biased", fit=biased), "mechelk", "mean_difference"]
    options = {"controls": "none", "analyses": False, "threshold": 1e9, "strength": 1}
    options |= {"layers": 3, "saes": {3: planted.planted_saes()[3]}, "seeds": 1, "training": 0.4}
    model = planted.save_planted(tmp_path / "model")
    (note,) = tailrace.evaluate(model, items, tmp_path / "out", methods=methods, **options).notes
    assert "The threshold has shifted for: Biased. " in note
    assert "Blind MechELK just gave the model's own answer" in note


def test_a_report_of_the_earlier_version_is_kept_whole_beside_the_new_one(model, out, tmp_path):
    options = {"methods": "own", "controls": "none", "seeds": 1}
    tailrace.evaluate(model, ITEMS, out, overwrite=True, **options)
    folder = shutil.copytree(out, tmp_path / "earlier")
    record = json.loads((folder / "evaluation.json").read_text())
    del record["version"]
    record["settings"]["seeds"] = 3
    (folder / "evaluation.json").write_text(json.dumps(record))
    (folder / "report.html").write_text("The earlier page")
    names = ["evaluation.json", "report.html", "summary.parquet", "predictions.parquet"]
    names += ["numbers.parquet", *record["figures"]]
    before = [(folder / name).read_bytes() for name in names]
    for expected in (True, False):
        result = tailrace.evaluate(model, ITEMS, folder, **options)
        assert ("version-1" in result.notes[-1]) == expected
        assert [(folder / "version-1" / name).read_bytes() for name in names] == before
    assert "For comparison" in (folder / "report.html").read_text()
