"""Conversations through a tokenizer's chat template, and the turn that each token belongs to."""

import datetime
import json
import re
from collections.abc import Callable
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.sheet import RowError

Message = dict[str, Any]
Span = tuple[int, int, int]  # start, end, turn

# Unicode noncharacters, which are set aside for a program's internal use.
_OPEN, _TEXT, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKED = re.compile(f"{_OPEN}([0-9]+){_TEXT}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_THINKING = re.compile(r"(</?think>)")
_CLOCK = re.compile(r"""\bstrftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")


def dated_template(tokenizer: Any, date: str) -> str:
    """The chat template with `date` in place of the clock, so that a capture can resume."""
    if not tokenizer.chat_template:
        raise InputError(
            "this model has no chat template, which --chat and messages need. "
            "Use its tuned version, or pass the text as `prompt`."
        )
    day = datetime.date.fromisoformat(date)
    return _CLOCK.sub(lambda call: json.dumps(day.strftime(call[2])), tokenizer.get_chat_template())


def conversation(messages: list[Message] | None, prompt: str) -> list[Message]:
    """An item's messages as a chat template takes them; without any, its prompt as the user's."""
    if messages is None:
        return [{"role": "user", "content": prompt}]
    return [
        {**json.loads(m["extra"] or "{}"), "role": m["role"], "content": m["content"]}
        for m in messages
    ]


def render(
    tokenizer: Any, template: str, messages: list[Message], *, answered: bool
) -> tuple[str, list[Span]]:
    """The conversation's text, and where in it each message's content lies.

    With `answered` the text ends where the assistant's next word goes. Searching the text for a
    content would find "user" in a header, so the template is run again on contents with marks
    round them, and that run counts only if it gives the same text once the marks are removed.
    """
    opening = answered and messages[-1]["role"] != "assistant"

    def run(mark: Callable[[str, int], str]) -> str:
        turns = [{**m, "content": mark(m["content"], turn)} for turn, m in enumerate(messages)]
        try:
            text: str = tokenizer.apply_chat_template(
                turns,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=opening,
                continue_final_message=answered and not opening,
            )
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise RowError(f"the model's chat template refuses these messages: {cause}") from None
        return text

    text = run(lambda content, _: content)
    for mark in (_mark_whole, _mark_pieces):
        plain, spans = _unmark(run(mark))
        if plain == text:
            return text, spans
    raise RowError(
        "the model's chat template rewrites the messages, so its turns cannot be told apart. "
        "Pass input_ids with a mask."
    )


def token_turns(offsets: list[tuple[int, int]], spans: list[Span], size: int) -> NDArray[np.int32]:
    """Each token's turn: that of the content which it overlaps, or -1 for the template's own."""
    owner = np.full(size + 1, -1, np.int32)
    for start, end, turn in spans:
        owner[start:end] = turn
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    # Some tokenizers trim spaces from offsets, which leaves a space's token empty, at its end.
    last = owner[ends - 1]
    return np.where(last >= 0, last, owner[np.minimum(starts, ends - 1)])


def _mark_whole(content: str, turn: int) -> str:
    return f"{_OPEN}{turn}{_TEXT}{content}{_CLOSE}" if content else content


def _mark_pieces(content: str, turn: int) -> str:
    """For templates that trim a content or cut its reasoning out: marks inside what they keep."""
    pieces = _THINKING.split(content)
    for index in range(0, len(pieces), 2):
        if core := pieces[index].strip():
            pieces[index] = pieces[index].replace(core, _mark_whole(core, turn), 1)
    return "".join(pieces)


def _unmark(marked: str) -> tuple[str, list[Span]]:
    first, *rest = _MARKED.split(marked)
    pieces, spans, size = [first], [], len(first)
    for turn, content, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        spans.append((size, size + len(content), int(turn)))
        pieces += [content, after]
        size += len(content) + len(after)
    return "".join(pieces), spans
