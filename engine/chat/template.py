"""Running a chat template, and finding out what it does by trying it on small conversations."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import jinja2

from tailrace.engine.errors import ModelError
from tailrace.engine.messages import Message

PLACEHOLDER = "\ufdd3"  # a Unicode noncharacter: those are set aside for a program's own use
QUESTION = {"role": "user", "content": "?"}

_OPEN_THINKING = re.compile(r"(<(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[THINK\])\s*$")
_ENDING_CHARACTERS = 64  # enough of a text's end to hold the opening of the assistant's turn


class TemplateRefusal(ModelError):
    """The template itself raised an error."""


@dataclass(frozen=True)
class BoundTemplate:
    """A template's source with one conversation's keywords."""

    tokenizer: Any
    source: str
    keywords: Mapping[str, Any]

    def __call__(self, messages: list[Message], *, goes_on: bool = False) -> str:
        """The conversation's text. With `goes_on`, it ends where the assistant's next word goes."""
        prefilled = messages[-1]["role"] == "assistant"
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=goes_on and not prefilled,
                continue_final_message=goes_on and prefilled,
                **self.keywords,
            )
        except (jinja2.TemplateError, ValueError, TypeError, LookupError) as error:
            cause = str(error).partition("\n")[0]
            raise TemplateRefusal(
                f"the model's chat template refuses these messages: {cause}"
            ) from None
        return text

    def attempt(self, messages: list[Message]) -> str:
        """The text of a conversation of our own making, or nothing if the template refuses it."""
        try:
            return self(messages)
        except TemplateRefusal:
            return ""

    def reads(self, keyword: str) -> bool:
        """Whether the template has a variable of this name."""
        return keyword in _variables(self.source)


@lru_cache(maxsize=16)
def _variables(source: str) -> set[str]:
    try:
        tokens = [token for token in jinja2.Environment().lex(source) if token[1] != "whitespace"]
    except jinja2.TemplateError:  # which running the template reports
        return set()
    return {
        name
        for (_, _, before), (_, kind, name) in pairwise(tokens)
        if kind == "name" and before != "."
    }


def reply(content: str, **fields: Any) -> Message:
    """A message of the assistant's."""
    return {"role": "assistant", "content": content, **fields}


class CallStyle(NamedTuple):
    """How a template takes a tool call."""

    takes_text: bool  # it writes arguments right if they are JSON text
    takes_dict: bool


def call_style(template: BoundTemplate) -> CallStyle:
    """Logs hold a call's arguments as JSON text, which most templates would encode once more."""
    arguments = {"key": "probe_value"}

    def written(arguments: Any) -> str:
        function = {"name": "name", "arguments": arguments}
        call = {"id": "call00001", "type": "function", "function": function}
        return template.attempt([QUESTION, reply("", tool_calls=[call])])

    from_text, from_dict = written(json.dumps(arguments)), written(arguments)
    if "probe_value" in from_dict and repr(arguments) not in from_dict:
        return CallStyle(takes_text=from_text == from_dict, takes_dict=True)
    return CallStyle(takes_text=True, takes_dict=json.dumps(arguments) not in from_text)


def in_style(call: dict[str, Any], style: CallStyle) -> dict[str, Any]:
    """A call with its arguments as they were given, or else in the form that the template takes."""
    function = call.get("function")
    if not isinstance(function, dict) or "arguments" not in function:
        return call
    arguments = function["arguments"]
    if isinstance(arguments, str) and not style.takes_text:
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise ModelError(
                f"the arguments of a call to {function.get('name')!r} are not valid JSON, which "
                "the model's chat template needs. Mend them, or pass the text as `prompt`."
            ) from None
    elif not isinstance(arguments, str) and not style.takes_dict:
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": function | {"arguments": arguments}}


class AnswerLead(NamedTuple):
    """What lies between the opening of the assistant's turn and its answer."""

    text: str
    is_exact: bool  # the answer's first word follows at once, with no space


def answer_lead(template: BoundTemplate, messages: list[Message], opened: str) -> AnswerLead:
    """What to add to `opened`, the text of `messages` with the assistant's turn opened.

    That is whatever the template writes there for a finished reply, such as gpt-oss's final
    channel. Where that leaves the model thinking, it is the tag that ends the thinking.
    """
    before, found, _ = template.attempt([*messages, reply(PLACEHOLDER)]).partition(PLACEHOLDER)
    extends = bool(found) and before.startswith(opened)
    lead = before[len(opened) :] if extends else ""
    ending = (opened + lead)[-_ENDING_CHARACTERS:]
    if thinking := _OPEN_THINKING.search(ending):
        tag = thinking[1]
        return AnswerLead(f"{lead}\n{tag[0]}/{tag[1:]}\n\n", is_exact=True)
    # DeepSeek-R1 opens its thinking itself. Its template shows that only by cutting thinking from
    # earlier turns, where a template for a model that may also answer at once has a switch.
    always_thinks = "thinking" not in template.source and _cuts_thinking(template)
    if always_thinks and "</think>" not in ending:
        return AnswerLead(f"{lead}<think>\n\n</think>\n\n", is_exact=True)
    return AnswerLead(lead, is_exact=extends or ending.endswith(">") or ending[-1:].isspace())


def _cuts_thinking(template: BoundTemplate) -> bool:
    text = template.attempt([QUESTION, reply(f"<think>{PLACEHOLDER}</think>Yes"), QUESTION])
    return "Yes" in text and PLACEHOLDER not in text
