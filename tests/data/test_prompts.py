"""Formats, templates, the sample and few-shot examples."""

import argparse
import dataclasses

import numpy as np
import pytest

from tailrace.cli.data import add_data_options
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.items import load_items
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


def test_a_space_before_the_answer_is_pointed_out(caplog):
    prompts([ITEM], template="{question} Answer: ")
    assert "prompts end in a space" in caplog.text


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


def test_an_item_is_not_its_own_example(caplog):
    items = [question("a", fact="1"), question("a again", fact="1"), question("b", fact="2")]
    assert prompts(items, shots=1, shots_from=items, template="{question}") == [
        "b B\n\na",
        "b B\n\na again",
        "a B\n\nb",
    ]
    assert not caplog.text
    prompts(items, shots=2, shots_from=items)
    assert "2 items are among their own examples" in caplog.text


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
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError):
        DataSettings(**settings)


def test_the_command_line_has_every_setting():
    add_data_options(parser := argparse.ArgumentParser())
    options = vars(parser.parse_args(["--template", r"{question}\nA: \\nu", "--delimiter", r"\t"]))
    assert options.keys() == {field.name for field in dataclasses.fields(DataSettings)}
    assert (options["template"], options["delimiter"]) == ("{question}\nA: \\nu", "\t")
