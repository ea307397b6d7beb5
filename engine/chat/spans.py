"""Where each message lies in a conversation's text, and refusing what the template leaves out."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tailrace.engine.chat.template import (
    PLACEHOLDER,
    QUESTION,
    BoundTemplate,
    TemplateRefusal,
    reply,
)
from tailrace.engine.errors import ModelError
from tailrace.engine.messages import REASONING_FIELDS, Message

_OPEN, _TEXT, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"  # Unicode noncharacters, as PLACEHOLDER is
_MARKED = re.compile(f"{_OPEN}([0-9]+)([a-z]+){_TEXT}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_THINK_TAG = re.compile(r"(</?think>|/no_think|/think)")  # templates cut these out


class Span(NamedTuple):
    """The characters `start:stop` of a conversation's text, which one message supplied."""

    start: int
    stop: int
    turn: int
    part: str  # content, reasoning or calls


def find_spans(
    template: BoundTemplate, messages: list[Message], goes_on: bool
) -> tuple[str, list[Span]]:
    """The text, and where each message's content and reasoning lie in it.

    Searching the text for a content would find "user" in a header. So the template is run again
    with marks round each, and that run counts only if it gives the same text without the marks.
    """
    text = template(messages, goes_on=goes_on)
    for mark in (_mark_whole, _mark_pieces):
        marked = [_marked(message, turn, mark) for turn, message in enumerate(messages)]
        with suppress(TemplateRefusal):  # transformers cannot go on from a message that was split
            unmarked, spans = _unmark(template(marked, goes_on=goes_on))
            if unmarked == text:
                return text, spans
    raise ModelError(
        "the model's chat template rewrites the messages, so its turns cannot be told apart. "
        "Pass input_ids with a mask."
    )


def _marked(message: Message, turn: int, mark: Callable[[str, str], str]) -> Message:
    marked = message | {"content": mark(message["content"], f"{turn}content")}
    if reasoning := message.get(REASONING_FIELDS[0]):
        marked |= dict.fromkeys(REASONING_FIELDS, mark(reasoning, f"{turn}reasoning"))
    return marked


def _mark_whole(text: str, label: str) -> str:
    return f"{_OPEN}{label}{_TEXT}{text}{_CLOSE}" if text else text


def _mark_pieces(text: str, label: str) -> str:
    """For templates that trim a text or cut its thinking out: marks inside what they keep."""
    pieces = _THINK_TAG.split(text)
    for index in range(0, len(pieces), 2):
        if core := pieces[index].strip():
            pieces[index] = pieces[index].replace(core, _mark_whole(core, label), 1)
    return "".join(pieces)


def _unmark(marked: str) -> tuple[str, list[Span]]:
    spans, removed = [], 0
    for match in _MARKED.finditer(marked):
        turn, part, inner = match.groups()
        start = match.start() - removed
        spans.append(Span(start, start + len(inner), int(turn), part))
        removed += len(match[0]) - len(inner)
    return _MARKED.sub(lambda match: match[3], marked), spans


def with_calls(
    template: BoundTemplate, messages: list[Message], text: str, spans: list[Span], first_turn: int
) -> list[Span]:
    """`spans`, and one for each message's tool calls with the syntax that the model writes."""
    spans = list(spans)
    for turn, message in enumerate(messages):
        if "tool_calls" not in message:
            continue
        # Some templates move the system prompt to the last user's turn.
        earlier = [s for s in spans if s.turn < turn and messages[s.turn]["role"] != "system"]
        position = max((span.stop for span in earlier), default=0)
        # Nearly every template writes a call alike after any history, and a short one is quicker.
        for history in ([QUESTION], messages[:turn]):
            calls = _calls_text(template, history, message)
            if calls and (start := text.find(calls, position)) >= 0:
                spans.append(Span(start, start + len(calls), turn, "calls"))
                break
        else:
            raise _left_out(f"a tool call of message {first_turn + turn}")
    return spans


def _calls_text(template: BoundTemplate, history: list[Message], message: Message) -> str:
    """What the template writes for a message's calls, in the place of a plain reply's content."""
    calls = message["tool_calls"]
    calling = template.attempt([*history, reply("", tool_calls=calls)])
    before, _, after = template.attempt([*history, reply(PLACEHOLDER)]).partition(PLACEHOLDER)
    calling = calling[_shared_length(calling, before) :]
    calling = calling[: len(calling) - _shared_length(calling[::-1], after[::-1])]
    names = Counter(str(call.get("function", {}).get("name", "")) for call in calls)
    has_all = all(calling.count(name) >= count for name, count in names.items())
    return calling.strip() if has_all else ""


def _shared_length(one: str, other: str) -> int:
    """How many characters two texts begin with alike."""
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def require_whole(
    template: BoundTemplate, messages: list[Message], spans: list[Span], first_turn: int
) -> None:
    """Refuse a message that is not in the text.

    A template that has a place for reasoning may leave out that of earlier turns, since its model
    was trained so.
    """
    shown = {(span.turn, span.part) for span in spans}
    for turn, message in enumerate(messages):
        name = f"message {first_turn + turn}" if first_turn + turn >= 0 else "the `system` column"
        content_is_gone = (turn, "content") not in shown and message["content"].strip()
        # gpt-oss takes the text beside a call for reasoning.
        if content_is_gone and not (
            "tool_calls" in message and _shows(template, message, "content")
        ):
            raise _left_out(f"the content of {name}, whose role is {message['role']!r}")
        reasoning_is_gone = (turn, "reasoning") not in shown and message.get(
            "reasoning", ""
        ).strip()
        if reasoning_is_gone and not _shows(template, message, *REASONING_FIELDS):
            raise _left_out(f"the reasoning of {name}")


def _shows(template: BoundTemplate, message: Message, *fields: str) -> bool:
    """Whether the template writes these fields of a message while that is the last one."""
    marked = message | dict.fromkeys(fields, PLACEHOLDER)
    return PLACEHOLDER in template.attempt([QUESTION, marked])


def require_tools(
    template: BoundTemplate, messages: list[Message], text: str, goes_on: bool
) -> None:
    """Refuse tools that make no difference to the text."""
    without = replace(template, keywords={**template.keywords, "tools": None})
    try:
        ignored = without(messages, goes_on=goes_on) == text
    except TemplateRefusal:  # a template for tool use needs them
        ignored = False
    if ignored:
        raise _left_out("`tools`")


def _left_out(what: str) -> ModelError:
    return ModelError(
        f"the model's chat template leaves out {what}, so the model would not see it. "
        "Remove it, put it in a message that the template writes, or pass the text as `prompt`."
    )
