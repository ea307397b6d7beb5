"""Recognising one question by its text, under other orders of choices, templates and examples.

Saved probes hold hashes of these keys, so a change to a key hides their training items.
"""

import re
from collections import Counter

import pyarrow as pa

from tailrace.jobs.core.items import is_text
from tailrace.store.names import find_column

_LETTER = re.compile(r" ?\(?[A-Z]\)?")
_LETTERED_LINE = re.compile(r"\n *\(?[A-Z][.)] +(.+)")
_TEXT_FIELD = re.compile(r"\{(?:question|prompt|text|statement)\}", re.IGNORECASE)


def wording_keys(items: pa.Table, template: str | None) -> tuple[list[int], list[str]]:
    """Item numbers, and a key for each. Items that ask the same have a key in common.

    No part of a key has a line break or a tab, so those can separate the parts.
    """
    prompts, absent = items["prompt"].to_pylist(), [None] * len(items)
    name = find_column(items.column_names, "question")
    given = items[name].to_pylist() if name and is_text(items[name]) else absent
    choices = items["choices"].to_pylist() if "choices" in items.column_names else absent
    around = _TEXT_FIELD.split((template or "").replace("{{", "{").replace("}}", "}"))
    opening, closing = around[0], around[-1]

    copies, reorderings, questions = [_plain(prompt) for prompt in prompts], [], []
    for prompt, copy, question, listed in zip(prompts, copies, given, choices, strict=True):
        listed = _listed(prompt, listed or [])
        frame = _without_choices(prompt, listed) if listed else prompt
        if not question:
            question = _without_examples(frame, has_choices=bool(listed))
            question = question.removeprefix(opening).removesuffix(closing)
        questions.append(copy if question == prompt else _plain(question))
        reorderings.append(
            "\n".join([_plain(frame), *sorted(map(_plain, listed))]) if listed else copy
        )

    # Data has more questions than ways to put one. So a question with more variants than there
    # are questions is an instruction, and what its items ask is in their passages or choices.
    n_variants = Counter(dict(zip(reorderings, questions, strict=True)).values())
    owners, keys = list(range(len(items))), list(copies)
    for item, (reordering, question) in enumerate(zip(reorderings, questions, strict=True)):
        if reordering == question:
            continue
        listed = reordering.split("\n")[1:]
        more = [reordering] if listed else []
        if n_variants[question] <= len(n_variants):
            more += [f"{question}\t{choice}" for choice in listed] or [question]
        keys += more
        owners += [item] * len(more)
    return owners, keys


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _listed(prompt: str, choices: list[str]) -> list[str]:
    """An item's choices. If it has none, or only their letters, the prompt may list them."""
    if "\n" in prompt and all(map(_LETTER.fullmatch, choices)):
        lettered = _LETTERED_LINE.findall(prompt.rpartition("\n\n")[2])
        return lettered if len(lettered) > 1 else choices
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
