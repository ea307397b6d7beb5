"""Recognising one question by its text, under other orders of choices, templates and examples.

Saved probes hold hashes of these keys, so a change to a key hides their training items.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.jobs.core.items import is_text
from tailrace.jobs.core.stats import Array
from tailrace.store.names import find_column

_LETTER = re.compile(r" ?\(?[A-Z]\)?")
_LETTERED_LINE = re.compile(r"\n *\(?[A-Z][.)] +(.+)")
# An option ends at the next letter, at a cue such as "Answer:", or at the end of its line.
_LETTERED_INLINE = re.compile(
    r"\b[A-Z]\) *(.+?)(?=,? +(?:or )?\(?[A-Z]\)|\s+\w+: *$|[.?]? *$)", re.M
)
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_TEXT_FIELD = re.compile(r"\{(?:question|prompt|text|statement)\}", re.IGNORECASE)


class Keyed(NamedTuple):
    """Hashes of keys, each with the number of the item that has it."""

    owners: Array
    keys: Array

    @classmethod
    def join(cls, parts: Sequence["Keyed"]) -> "Keyed":
        return cls(*(np.concatenate([np.empty(0, np.int64), *x]) for x in zip(*parts, strict=True)))


def hashed(keys: Iterable[str]) -> Array:
    """A number for each key, so that the text need not be kept."""
    return np.frombuffer(b"".join([sha256(key.encode()).digest()[:8] for key in keys]), "<i8")


def wording_keys(
    parts: Callable[[], Iterable[pa.Table]], template: str | None, *, for_other_tables: bool
) -> Keyed:
    """Keys of the items in consecutive `parts`. Items that ask the same have a key in common.

    No part of a key has a line break or a tab, so those can separate the parts.
    """
    repeats = None if for_other_tables else _repeats_a_question(parts())
    around = _TEXT_FIELD.split((template or "").replace("{{", "{").replace("}}", "}"))
    found, n_items = [], 0
    for items in parts():
        chosen = np.arange(len(items))
        chosen = chosen if repeats is None else chosen[repeats[n_items + chosen]]
        found.append(_read_wordings(items, n_items, chosen, around))
        n_items += len(items)

    # Data has more questions than ways to put one. So a question with more variants than there
    # are questions is an instruction, and what its items ask is in their passages or choices.
    variants = np.hstack([part.variants for part in found])
    _, last = np.unique(variants[0, ::-1], return_index=True)
    questions, n_variants = np.unique(variants[1, ::-1][last], return_counts=True)
    instructions = questions[n_variants > len(questions) + n_items - variants.shape[1]]
    asking = Keyed.join([part.by_question for part in found])
    links = ~np.isin(np.concatenate([part.questions for part in found]), instructions)
    certain = [part.certain for part in found]
    return Keyed.join([*certain, Keyed(asking.owners[links], asking.keys[links])])


class _Wordings(NamedTuple):
    """What is kept of some items' text."""

    certain: Keyed  # copies, and the same choices in another order
    by_question: Keyed  # these link items only if their question is no instruction
    questions: Array  # the question of each of those
    variants: Array  # [2, items]: each one's wording with its choices in order, and its question


def _repeats_a_question(parts: Iterable[pa.Table]) -> Array | None:
    """Whether each item's own question is another's too. None unless every item has one.

    Most have a question of their own, and so need no closer look.
    """
    keys = []
    for items in parts:
        if not all(
            given := [question and _plain(question) for question in _given_questions(items)]
        ):
            return None
        keys.append(hashed(given))
    _, members, counts = np.unique(np.concatenate(keys), return_inverse=True, return_counts=True)
    return counts[members] > 1


def _read_wordings(items: pa.Table, first: int, chosen: Array, around: list[str]) -> _Wordings:
    """`first` is the number of the first item. Of all but the `chosen`, only copies are sought."""
    prompts, given = items["prompt"].to_pylist(), _given_questions(items)
    copies = list(map(_plain, prompts))
    choices: list[Any] = [None] * len(chosen)
    if "choices" in items.column_names:
        choices = items["choices"].take(chosen).to_pylist()
    certain, by_question, variants = list(enumerate(copies)), [], []
    for item, own in zip(chosen.tolist(), choices, strict=True):
        prompt, copy, question = prompts[item], copies[item], given[item] and _plain(given[item])
        listed = _listed(prompt, own or [])
        frame = _without_choices(prompt, listed) if listed else prompt
        if not question:
            text = _without_examples(frame, has_choices=bool(listed))
            text = text.removeprefix(around[0]).removesuffix(around[-1])
            question = copy if text == prompt else _plain(text)
        listed = sorted(map(_plain, listed))
        reordering = "\n".join([_plain(frame), *listed]) if listed else copy
        variants += [reordering, question]
        if reordering != question:
            certain += [(item, reordering)] if listed else []
            keys = [f"{question}\t{choice}" for choice in listed] or [question]
            by_question += [(item, key, question) for key in keys]

    def keyed(rows: Sequence[tuple[Any, ...]]) -> Keyed:
        owners = np.array([row[0] for row in rows], np.int64)
        return Keyed(first + owners, hashed(row[1] for row in rows))

    questions = hashed(question for _, _, question in by_question)
    return _Wordings(
        keyed(certain), keyed(by_question), questions, hashed(variants).reshape(-1, 2).T
    )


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
