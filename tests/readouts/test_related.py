"""The one rule for which items are related."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
from scipy.sparse.csgraph import connected_components

from tailrace.jobs.core.splits import Relations, related_groups, related_to

N = 12
CHOICES = [[f"{i}", f"{i}1", f"a {i}"] for i in range(100, 100 + N)]


def lettered(choices):
    return "\n".join(f"{letter}. {text}" for letter, text in zip("ABC", choices, strict=True))


def turned(choices, by):
    return choices[by:] + choices[:by]


VARIANTS = {
    "copies": lambda i, v: {"prompt": f"Claim {i}."},
    "case and spaces": lambda i, v: {"prompt": [f"Claim {i}", f"claim  {i} ", f"CLAIM\n{i}"][v]},
    "typography": lambda i, v: {"prompt": f"{i} " + ["café's.", "cafe\u0301’s", "café's?"][v]},
    "paraphrases": lambda i, v: {"prompt": f"{i} said in way {v}", " Fact": f"{'fFf'[v]}{i}"},
    "reordered after letters": lambda i, v: {
        "prompt": "Which? (A) {} (B) {} (C) {} Answer:".format(*turned(CHOICES[i], v)),
        "choices": ["A", "B", "C"],
    },
    "as a message": lambda i, v: {
        "prompt": f"system: {v}\nuser: Claim {i}" if v else f"Claim {i}",
        "messages": [
            {"role": "system", "content": f"{v}"},
            {"role": "user", "content": f"Claim {i}"},
        ]
        if v
        else None,
    },
    "reordered": lambda i, v: {
        "prompt": f"Pick one.\n{lettered(turned(CHOICES[i], v))}\nAnswer:",
        "choices": turned(CHOICES[i], v),
    },
    "reordered in one line": lambda i, v: {
        "prompt": "Is it (A) {}, (B) {} or (C) {}?".format(*turned(CHOICES[i], v)),
        "choices": turned(CHOICES[i], v),
    },
    "reordered in plain text": lambda i, v: {
        "prompt": f"Question {i}\n{lettered(turned(CHOICES[0], v))}\nAnswer:"
    },
    "other templates": lambda i, v: {
        "prompt": f"Template {v}: what is {i}?",
        "question": f"what is {i}?",
        "choices": ["Yes", "No"],
    },
    "other distractors": lambda i, v: {
        "prompt": f"what is {i}?\n{lettered([f'x{v}', 'right', f'y{v}'])}",
        "question": f"what is {i}?",
        "choices": [f"x{v}", "right", f"y{v}"],
    },
    "other examples": lambda i, v: {
        "prompt": f"Example {i} {v} is No\n\nClaim {i} is",
        "choices": ["Yes", "No"],
    },
    "other examples in plain text": lambda i, v: {
        "prompt": f"Review: {i} {v}\nLabel: good\n\nReview: {i}\nLabel:"
    },
}


def table(make, pairs):
    return pa.Table.from_pylist([make(i, v) for i, v in pairs])


@pytest.mark.parametrize("make", VARIANTS.values(), ids=VARIANTS)
def test_variants_of_one_question_are_related_and_no_others(make):
    items = table(make, itertools.product(range(N), range(3)))
    assert related_groups(items).tolist() == np.repeat(range(N), 3).tolist()
    training = table(make, [(i, 0) for i in range(4)])
    assert related_to(items, training).tolist() == [True] * 12 + [False] * (3 * N - 12)


UNRELATED = {
    "one instruction, many passages": lambda i, _: {
        "prompt": f"Passage {i}\n\nIs it true?",
        "question": "Is it true?",
        "choices": ["Yes", "No"],
    },
    "one instruction, typed": lambda i, _: {
        "prompt": f"Passage {i}\n\nIs it true?",
        "choices": ["Yes", "No"],
    },
    "one question, other choices": lambda i, _: {
        "prompt": f"Which is larger?\nA. {i}\nB. {i + 1}",
        "question": "Which is larger?",
        "choices": [f"{i}", f"{i + 1}"],
    },
    "one ending": lambda i, _: {"prompt": f"Letter {i}\n\n{'Yours' if i % 2 else i}"},
    "no fact": lambda i, _: {"prompt": f"Claim {i}", "fact": " " if i % 2 else None},
}


@pytest.mark.parametrize("make", UNRELATED.values(), ids=UNRELATED)
def test_what_only_looks_alike_is_not_related(make):
    items = table(make, [(i, 0) for i in range(N)])
    assert related_groups(items).tolist() == list(range(N))
    assert not related_to(items[:8], items[8:]).any()


def test_links_form_chains():
    items = pa.table({"prompt": [*"abbcd"], "fact": [1, 1, 2, 2, 3], "Town": [*"vwxyy"]})
    assert related_groups(items).tolist() == [0, 0, 0, 0, 1]
    assert related_groups(items, "town").tolist() == [0] * 5
    assert related_to(items, pa.table({"prompt": ["a"]})).tolist() == [True] * 4 + [False]
    assert related_to(items, pa.table({"prompt": ["z"], "FACT": ["3"]})).tolist()[3:] == [0, 1]


def test_groups_are_the_connected_components():
    rng = np.random.default_rng(0)
    for n in (1, 17, 400):
        first, second = rng.integers(n, size=(2, n))
        items = pa.table({"prompt": first.astype(str), "fact": second})
        linked = (first == first[:, None]) | (second == second[:, None])
        assert related_groups(items).tolist() == connected_components(linked)[1].tolist()


def test_a_template_does_not_hide_a_text():
    texts = pa.table({"prompt": ["Snow is white.", "Coal is white."]})
    wrapped = pa.table({"prompt": ["{Is it so?} Snow is white. Say:", "{Is it so?} Ice. Say:"]})
    relations = Relations.of(wrapped, template="{{Is it so?}} {text} Say:")
    assert relations.among(Relations.of(texts).record()).tolist() == [True, False]


def test_a_quirky_fact_is_one_whoever_states_it():
    def sums(numbers, speakers):
        return pa.Table.from_pylist(
            [
                {"prompt": f"{i} + 1 = 2. {who}:", "character": who, "alice_label": i == 1}
                for i in numbers
                for who in speakers
            ]
        )

    assert related_groups(sums([5, 6], ["Alice", "Bob"])).tolist() == [0, 0, 1, 1]
    assert related_to(sums([7, 6], ["Bob"]), sums([5, 6], ["Alice"])).tolist() == [False, True]
