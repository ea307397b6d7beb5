"""Recognising one question by its text, under other orders of choices, templates and examples.

Saved probes hold hashes of these keys, so a change to a key hides their training items.
"""

import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.jobs.core.items import is_text
from tailrace.store.names import find_column

_LETTER = re.compile(r" ?\(?[A-Z]\)?")
_LETTERED_LINE = re.compile(r"\n *\(?[A-Z][.)] +(.+)")
# An option ends at the next letter, at a cue such as "Answer:", or at the end of its line.
_LETTERED_INLINE = re.compile(
    r"\b[A-Z]\) *(.+?)(?=,? +(?:or )?\(?[A-Z]\)|\s+\w+: *$|[.?]? *$)", re.M
)
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_TEXT_FIELD = re.compile(r"\{(?:question|prompt|text|statement)\}", re.IGNORECASE)


def wording_keys(
    items: pa.Table, template: str | None, *, for_other_tables: bool
) -> tuple[list[int], list[str]]:
    """Item numbers, and a key for each. Items that ask the same have a key in common.

    No part of a key has a line break or a tab, so those can separate the parts.
    """
    prompts = items["prompt"].to_pylist()
    given = [question and _plain(question) for question in _given_questions(items)]
    copies, chosen = list(map(_plain, prompts)), list(range(len(items)))
    if not for_other_tables and all(given):  # most have a question of their own, so need no more
        counts = Counter(given)
        chosen = [item for item in chosen if counts[given[item]] > 1]
    choices: list[Any] = [None] * len(chosen)
    if "choices" in items.column_names:
        choices = items["choices"].take(pa.array(chosen, pa.int64())).to_pylist()
    around = _TEXT_FIELD.split((template or "").replace("{{", "{").replace("}}", "}"))

    reorderings, questions = [], []
    for item, own in zip(chosen, choices, strict=True):
        prompt, copy, question = prompts[item], copies[item], given[item]
        listed = _listed(prompt, own or [])
        frame = _without_choices(prompt, listed) if listed else prompt
        if not question:
            text = _without_examples(frame, has_choices=bool(listed))
            text = text.removeprefix(around[0]).removesuffix(around[-1])
            question = copy if text == prompt else _plain(text)
        questions.append(question)
        reorderings.append(
            "\n".join([_plain(frame), *sorted(map(_plain, listed))]) if listed else copy
        )

    # Data has more questions than ways to put one. So a question with more variants than there
    # are questions is an instruction, and what its items ask is in their passages or choices.
    n_variants = Counter(dict(zip(reorderings, questions, strict=True)).values())
    n_questions = len(n_variants) + len(items) - len(chosen)
    owners, keys = list(range(len(items))), copies
    for item, reordering, question in zip(chosen, reorderings, questions, strict=True):
        if reordering == question:
            continue
        _, *listed = reordering.split("\n")
        more = [reordering] if listed else []
        if n_variants[question] <= n_questions:
            more += [f"{question}\t{choice}" for choice in listed] or [question]
        keys += more
        owners += [item] * len(more)
    return owners, keys


def _given_questions(items: pa.Table) -> list[Any]:
    """Each item's `question`, or else the user's message if that is all its conversation asks."""
    name = find_column(items.column_names, "question")
    questions = items[name].to_pylist() if name and is_text(items[name]) else [None] * len(items)
    if "messages" in items.column_names and pa.types.is_list(items["messages"].type):
        short = np.flatnonzero(np.asarray(pc.list_value_length(items["messages"])) <= 2)
        for item, messages in zip(short, items["messages"].take(short).to_pylist(), strict=True):
            spoken = [message for message in messages if message["role"] != "system"]
            if [message["role"] for message in spoken] == ["user"]:
                questions[item] = questions[item] or spoken[0].get("content")
    return questions


def _plain(text: str) -> str:
    """The text without what copies differ in: case, spaces, kinds of quotes and a final stop."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_STRAIGHT_QUOTES)
    text = " ".join(text.casefold().split())
    return text.rstrip(".?! ") or text


def _listed(prompt: str, choices: list[str]) -> list[str]:
    """An item's choices. If it has none, or only their letters, the prompt may list them."""
    if ("\n" in prompt or "A)" in prompt) and all(map(_LETTER.fullmatch, choices)):
        for pattern in (_LETTERED_LINE, _LETTERED_INLINE):
            if len(lettered := pattern.findall(prompt.rpartition("\n\n")[2])) > 1:
                return lettered
    return choices


def _without_choices(prompt: str, choices: list[str]) -> str:
    """The prompt with its choices cut out, if it lists them all in order as whole words."""
    rest, after = prompt, ""
    for choice in reversed(choices):
        start, length = rest.rfind(choice), len(choice)
        while start > 0 and choice and _inside_a_word(rest, start, start + length):
            start = rest.rfind(choice, 0, start + length - 1)
        if start < 0:
            return prompt
        rest, after = rest[:start], rest[start + length :] + after
    return rest + after


def _inside_a_word(text: str, start: int, stop: int) -> bool:
    return text[start - 1].isalnum() or text[stop : stop + 1].isalnum()


def _without_examples(prompt: str, *, has_choices: bool) -> str:
    """The last paragraph, if few-shot examples may come before it.

    They may if the item has choices, or if the paragraph before answers the same cue ("Label:").
    """
    before, _, last = prompt.rpartition("\n\n")
    if not before or not last.strip():
        return prompt
    cue = last.rpartition("\n")[2].strip()
    follows_example = cue.endswith(":") and before.rpartition("\n")[2].startswith(cue)
    return last if has_choices or follows_example else prompt
