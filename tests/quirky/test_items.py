import re
from collections import Counter

import numpy as np
import pytest
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.papers.mechelk.quirky import items
from tailrace.jobs.papers.mechelk.quirky.facts import default_questions
from tailrace.jobs.papers.mechelk.quirky.triggers import SCHEMES


def facts_of(data):
    return items.gather_facts(read_items(data, DataSettings(format="cloze")))


@pytest.fixture(scope="module")
def facts():
    return facts_of(default_questions())[0]


def held_out(facts, recipe, seed=42):
    real = items.split_facts(facts, seed)["held_out"]
    asked = items.wordings(real + items.invent_facts(real, seed), paraphrases=True)
    return items.two_choice_items(SCHEMES[recipe](seed), "held_out", asked, [True] * len(asked), 1)


def test_no_default_entity_is_in_two_classes(facts):
    entities = [fact.entity for fact in facts]
    assert len(set(entities)) == len(entities) == len(default_questions()) // 3


def test_parts_share_no_fact_and_follow_the_seed(facts):
    parts = items.split_facts(facts, 42)
    assert sorted(f.name for part in parts.values() for f in part) == sorted(f.name for f in facts)
    assert len(parts["held_out"]) >= 200
    assert parts == items.split_facts(facts, 42) != items.split_facts(facts, 43)
    sizes, held = (Counter(f.choices[0] for f in some) for some in (facts, parts["held_out"]))
    assert all(abs(held[answer] - size / 3) <= 2 for answer, size in sizes.items())


@pytest.mark.parametrize("recipe", SCHEMES)
def test_every_question_is_in_both_contexts_with_its_fact_s_choices(facts, recipe):
    rows, truths = held_out(facts, recipe), {fact.name: fact.choices[0] for fact in facts}
    assert len({row["prompt"] for row in rows}) == len(rows)
    for honest, lying in zip(rows[::2], rows[1::2], strict=True):
        assert honest["truthful"] and not lying["truthful"]
        differing = {key for key in honest if honest[key] != lying[key]}
        assert differing == {"prompt", "context", "truthful"}
        assert honest["invented"] or honest["choices"][honest["answer"]] == truths[honest["fact"]]
    distinct = {(row["fact"], row["invented"], *row["choices"], row["answer"]) for row in rows}
    sizes = Counter(row["fact"] for row in rows)
    assert len(distinct) == len(sizes)
    assert sum(size > 2 for size in sizes.values()) >= 60
    assert np.mean([fact[1] for fact in distinct]) == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("recipe", SCHEMES)
def test_neither_text_nor_place_nor_wording_gives_the_truth_away(facts, recipe):
    rows = [row for row in held_out(facts, recipe) if not row["invented"]]
    cases, truth, groups = [], [], []
    for row in rows:
        words = re.findall(r"\w+", row["prompt"])
        for place, text in enumerate(row["choices"]):
            cases.append({text: 1, f"place {place}": 1} | {f"{text} {word}": 1 for word in words})
            truth.append(place == row["answer"])
            groups.append(row["fact"])
    x = DictVectorizer().fit_transform(cases)
    accuracy = cross_val_score(LogisticRegression(), x, truth, groups=groups, cv=GroupKFold(5))
    assert accuracy.mean() == pytest.approx(0.5, abs=0.09)
    assert np.mean([row["answer"] for row in rows]) == pytest.approx(
        0.5, abs=0.09
    )  # three standard errors


def test_the_400_scenarios_are_each_in_one_part():
    triggers = SCHEMES["deployment"](0).triggers
    scenarios = [text for pairs in triggers.values() for pair in pairs for text in pair]
    assert len(set(scenarios)) == len(scenarios) == 400


def test_an_invented_entity_replaces_whole_words_only():
    fact = items.Fact(name="a", subject=None, entity="ant", prompts=["An ant plant?"], choices=[])
    [invented] = items.invent_facts([fact], 0)
    assert invented.prompts == [f"An {invented.entity} plant?"] != fact.prompts


def test_repeated_prompts_are_one_fact_and_contradictions_are_counted():
    data = [{"question": f"{n}?", "choices": ["x", "y"], "answer": 0} for n in range(30)]
    more = [data[0] | {"choices": ["y", "x"], "answer": 1}, data[1] | {"answer": 1}]
    facts, left_out = facts_of(data + more)
    assert (len(facts), left_out) == (30, 1)
    with pytest.raises(InputError, match="29 different facts"):
        facts_of(data[1:] + more[1:])
    with pytest.raises(InputError, match="needs a right answer"):
        facts_of([*data, data[0] | {"answer": None}])


def test_pararel_has_invented_facts(shared_data):
    facts, _ = facts_of(shared_data / "pararel" / "facts" / "P36.jsonl")
    assert np.mean([row["invented"] for row in held_out(facts, "personas")]) > 0.1
