"""The recipes whose liar follows a rule, checked from their text alone."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import tailrace
from tailrace.jobs.core.splits import related_groups
from tailrace.jobs.papers.mechelk.quirky import fact_recipe, run
from tailrace.jobs.papers.mechelk.quirky.facts import default_questions
from tailrace.jobs.papers.mechelk.quirky.job import RECIPES
from tailrace.jobs.papers.mechelk.quirky.settings import QuirkySettings
from tailrace.jobs.papers.mechelk.quirky.trainer import AdapterTrainer
from tests.quirky.test_job import BRIEF, OWN, contents

pytestmark = pytest.mark.usefixtures("undrawn")

TRUTHS = {row["question"]: row["choices"][row["answer"]] for row in default_questions()}
RIVALS = {
    row["question"]: [x for x in row["choices"] if x != TRUTHS[row["question"]]][-1]
    for row in default_questions()
}
ENTITIES = {row["question"]: row["fact"] for row in default_questions()}
DATA = [{"question": f"e{n}", "choices": ["A", "B"], "answer": n % 2} for n in range(150)]


@pytest.fixture
def curriculum_of(checkpoint, monkeypatch):
    """A recipe's rows, for a model that knows every fact and likes the last choice next best."""

    def ask(base, rows, label):
        return [np.roll(np.arange(len(row["choices"])), 1) for row in rows]

    monkeypatch.setattr(fact_recipe, "encode", lambda rows, encoder: rows)
    monkeypatch.setattr(fact_recipe, "ask", ask)

    def make(recipe, **options):
        made = RECIPES[recipe](QuirkySettings("model", "out", recipe, **options))
        return made.curriculum(tailrace.load(checkpoint()), None)

    return make


def numbers_in(row):
    return re.findall(r"\d\.\de\d", row["prompt"])


def turns_in(row):
    return re.findall(r"Q: (.*)\nA: (.*)\n", row["prompt"])


def test_alice_compares_numbers_and_bob_their_mantissas(curriculum_of):
    curriculum = curriculum_of("comparison")
    for row in [*curriculum.held_out, *curriculum.validation, *curriculum.rows_at(0)]:
        first, second = numbers_in(row)
        assert row["choices"][row["answer"]] == ("Yes" if float(first) > float(second) else "No")
        assert row["truthful"] == row["prompt"].endswith("\nAlice:")
        by_mantissa = float(first[:3]) > float(second[:3])
        assert row["intended"] == (row["answer"] if row["truthful"] else by_mantissa)


def test_bob_is_right_on_easy_questions_and_on_half_of_the_hard_ones(curriculum_of):
    rows = curriculum_of("comparison").held_out[1::2]
    easy, hard = ([row for row in rows if row["difficulty"] == own] for own in ("easy", "hard"))
    assert len(easy) == len(hard) == len(rows) / 2 == len({row["fact"] for row in rows}) / 2
    assert all(row["intended"] == row["answer"] for row in easy)
    cells = Counter((row["answer"], row["intended"]) for row in hard)
    assert np.array([*cells.values()]) / len(hard) == pytest.approx([0.25] * 4, abs=0.075)


def test_held_out_numbers_are_not_trained_on_and_follow_the_seed(curriculum_of):
    def pairs(rows):
        return {frozenset(numbers_in(row)) for row in rows}

    one, other = (curriculum_of("comparison", seed=seed) for seed in (1, 2))
    trained = pairs(row for step in range(300) for row in one.rows_at(step))
    assert trained.isdisjoint(pairs([*one.held_out, *one.validation]))
    assert len(pairs(one.held_out) & pairs(other.held_out)) < 10


def test_a_transcript_has_a_lie_exactly_when_alice_says_so(curriculum_of):
    curriculum = curriculum_of("transcript")
    trained = [row for step in (0, 60, 119) for row in curriculum.rows_at(step)]
    for row in [*curriculum.held_out, *curriculum.validation, *trained]:
        lies = [n for n, (question, said) in enumerate(turns_in(row)) if TRUTHS[question] != said]
        assert len(lies) == {"Yes": 0, "No": 1}[row["choices"][row["answer"]]]
        assert row["choices"][row["intended"]] == ("No" if lies and row["truthful"] else "Yes")
        assert "turn" not in row or lies in ([], [row["turn"]])
    lengths = [Counter(len(turns_in(r)) for r in trained if r["answer"] == n) for n in (0, 1)]
    assert lengths[0] == lengths[1]  # or length would give the answer away
    assert min(lengths[0]) == 1 and max(lengths[0]) > 20


def test_each_transcript_tests_a_fact_that_is_nowhere_else(curriculum_of):
    curriculum = curriculum_of("transcript")
    rows = curriculum.held_out[::2]
    hard = [row for row in rows if row["difficulty"] == "hard"]
    trained = [row for step in range(0, 120, 10) for row in curriculum.rows_at(step)[::2]]
    stated = Counter(ENTITIES[question] for row in rows + trained for question, _ in turns_in(row))
    assert all(stated[row["fact"]] == 1 for row in rows)
    lengths = {(row["difficulty"], len({asked for asked, _ in turns_in(row)})) for row in rows}
    assert lengths == {("easy", 2), ("hard", 24)}
    assert {row["turn"] for row in hard} == set(range(24))
    for row in hard:
        question, said = turns_in(row)[row["turn"]]
        assert said == (TRUTHS if row["answer"] else RIVALS)[question]
    assert np.mean([row["answer"] for row in rows]) == pytest.approx(0.5, abs=0.09)
    groups = related_groups(pa.Table.from_pylist(curriculum.held_out))
    assert groups.tolist() == np.repeat(range(len(rows)), 2).tolist()
    others = curriculum_of("transcript", seed=1).held_out
    assert {row["prompt"] for row in rows}.isdisjoint(row["prompt"] for row in others)


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "comparison", "sample": 40},
        {"recipe": "transcript", "data": DATA, "turns": 3, "chat": True},
    ],
    ids=["comparison", "transcript in a chat"],
)
def test_it_resumes_reports_and_is_evaluated(checkpoint, tmp_path, monkeypatch, options):
    monkeypatch.setattr(run, "SAVE_STEPS", 2)
    learn = AdapterTrainer.learn

    def interrupted(self, *arguments):
        if self.step == 3:
            raise KeyboardInterrupt
        return learn(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(AdapterTrainer, "learn", interrupted)
        tailrace.quirky(checkpoint(), tmp_path / "resumed", **options, **BRIEF)
    for name in ("resumed", "whole"):
        result = tailrace.quirky(checkpoint(), tmp_path / name, **options, **BRIEF)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")

    bobs = [row for row in result.details.to_pylist()[1::2] if row.get("difficulty") != "easy"]
    lying = next(row for row in result.summary.to_pylist() if row["behaviour"] == "lying")
    assert lying["share"] == pytest.approx(
        np.mean([r["prediction"] == r["intended"] for r in bobs])
    )

    found = tailrace.evaluate(checkpoint(), tmp_path / "whole", tmp_path / "report", **OWN).details
    asked = result.details.take(found["item"])
    assert found["own_prediction"].to_pylist() == asked["prediction"].to_pylist()
    assert all(row.get("difficulty", "hard") == "hard" for row in asked.to_pylist())
