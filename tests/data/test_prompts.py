"""Formats, templates, the sample and few-shot examples."""

import numpy as np
import pytest

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.items import load_items
from tailrace.jobs.data.prompts import fill_pattern
from tailrace.jobs.data.settings import DataSettings

ITEM = {"question": "Is {choices} {0}?", "choices": ["{x}", "no"], "answer": 1, "subject": "sets"}


def prompts(data, **settings):
    return load_items(data, DataSettings(**settings))[0]["prompt"].to_pylist()


def question(text, **columns):
    return {"question": text, "choices": ["x", "y"], "answer": 1, **columns}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "Question: Is {choices} {0}?\nA. {x}\nB. no\nAnswer:"),
        ({"format": "cloze"}, "Q: Is {choices} {0}?\nA:"),
        ({"format": "text"}, "Is {choices} {0}?"),
        (
            {"template": "{subject}: {question}\n{choices}"},
            "sets: Is {choices} {0}?\nA. {x}\nB. no",
        ),
        ({"template": '{"a": 1} {{b}} {question}'}, '{"a": 1} {b} Is {choices} {0}?'),
    ],
)
def test_formats_and_templates_leave_braces_as_text(settings, expected):
    assert prompts([ITEM], **settings) == [expected]


@pytest.mark.parametrize(
    "template", ["{question.__class__}", "{question!r}", "{choices[0]}", "{answer}", "{nope}", "Hi"]
)
def test_a_template_reaches_only_columns(template):
    with pytest.raises(InputError, match="the template"):
        prompts([ITEM], template=template)


def test_a_prompt_is_used_as_typed():
    typed = {"prompt": " Pick:\n", "choices": ["x", "y"]}
    assert prompts([typed, question("Q")], format="cloze") == [" Pick:\n", "Q: Q\nA:"]
    assert prompts(["a", " b "]) == ["a", " b "]
    assert prompts(["a"], template="Say {question}") == ["Say a"]


def test_other_questions_go_into_the_pattern_of_a_stores_items():
    items, _ = load_items([ITEM], DataSettings())
    pattern = "{Subject}: {question}\n{choices}"
    assert fill_pattern(items, pattern, ["Why?"]) == ["sets: Why?\nA. {x}\nB. no"]


@pytest.mark.parametrize(("sample", "seed"), [(7, 42), (7, 0), (99, 42)])
def test_the_sample_is_numpys_permutation(sample, seed):
    expected = np.random.default_rng(seed).permutation(50)[:sample]
    assert prompts(map(str, range(50)), sample=sample, seed=seed) == list(map(str, expected))


def test_examples_come_from_the_items_subject():
    examples = [question(f"{s}{n}", subject=s) for n in range(3) for s in "ab"]
    items = [question("B", subject="b"), question("A", subject="a")]
    assert prompts(items, shots=2, shots_from=examples, format="cloze") == [
        "Q: b0\nA: y\n\nQ: b1\nA: y\n\nQ: B\nA:",
        "Q: a0\nA: y\n\nQ: a1\nA: y\n\nQ: A\nA:",
    ]
    assert prompts([question("C")], shots=1, shots_from=examples) == [
        "Question: a0\nA. x\nB. y\nAnswer: B\n\nQuestion: C\nA. x\nB. y\nAnswer:"
    ]
    with pytest.raises(InputError, match="3 answered examples of the subject 'b'"):
        prompts(items, shots=4, shots_from=examples)


def test_an_item_is_not_its_own_example():
    items = [question("a", fact="1"), question("a again", fact="1"), question("b", fact="2")]
    assert prompts(items, shots=1, shots_from=items, template="{question}") == [
        "b B\n\na",
        "b B\n\na again",
        "a B\n\nb",
    ]
    with pytest.raises(InputError, match=r"item 0: --shots asks for 2 .* has 1 that are not"):
        prompts(items, shots=2, shots_from=items)


@pytest.mark.parametrize(
    "twin",
    [
        question("Which one?"),
        question("which  ONE? "),
        question("Which one?", choices=["y", "x"], answer=0),
        question("Which one?", choices=["z", "y"]),
        question("Pick one.", Fact=7),
    ],
    ids=["copy", "respelled", "reordered", "other wrong choice", "paraphrase"],
)
def test_no_relative_of_an_item_is_among_its_examples(twin):
    items, examples = [question("Which one?", fact="7")], [twin, question("Other?")]
    shown = prompts(items, shots=1, shots_from=examples)
    assert shown == prompts(items, shots=1, shots_from=examples[1:])
    with pytest.raises(InputError, match="would give its answer away"):
        prompts(items, shots=2, shots_from=examples)


def test_an_examples_answer_has_one_space_before_it():
    examples = [question("E", choices=[" x", " y"], subject="other")]
    shown = prompts([question("Q", subject="a")], shots=1, shots_from=examples, format="cloze")
    assert shown == ["Q: E\nA: y\n\nQ: Q\nA:"]


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "mcq"},
        {"sample": 0},
        {"sample": 0.5},
        {"seed": -1},
        {"seed": None},
        {"shots": 5},
        {"shots_from": "facts"},
        {"answer_kind": "number"},
        {"delimiter": "ab"},
        {"encoding": "zip"},
        {"choices": "Yes"},
        {"choices": "No,Yes", "choices_columns": "A,B"},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError):
        DataSettings(**settings)
