"""A conversation's text in a model's chat template."""

import datetime
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

from tailrace.engine.chat.spans import Span, find_spans, require_tools, require_whole, with_calls
from tailrace.engine.chat.template import (
    AnswerLead,
    BoundTemplate,
    CallStyle,
    answer_lead,
    call_style,
    in_style,
)
from tailrace.engine.errors import ModelError
from tailrace.engine.messages import REASONING_FIELDS, Conversation, Message

# What comes after a conversation's text: nothing, the assistant's turn from its very beginning,
# or the assistant's final answer, which is past any thinking.
Follows: TypeAlias = Literal["nothing", "turn", "answer"]

_CLOCK = re.compile(r"""\bstrftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_OUR_KEYWORDS = ("messages", "add_generation_prompt", "continue_final_message", "chat_template")


@dataclass(frozen=True, kw_only=True)
class Rendered:
    """A conversation as the model reads it."""

    text: str
    spans: list[Span]
    roles: list[str]  # of each turn
    first_turn: int  # -1 if the first turn is a system prompt that came beside the messages
    # What the template writes before an answer's first word: a space or nothing. It is None where
    # an answer goes on from other text, and the rule for plain prompts holds.
    gap: str | None = None


class ChatTemplate:
    """A tokenizer's chat template. A conversation arrives in it whole, or is refused."""

    def __init__(self, tokenizer: Any, date: datetime.date, keywords: Mapping[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise ModelError(
                "this model has no chat template, which --chat and messages need. "
                "Use its tuned version, or pass the text as `prompt`."
            )
        self.tokenizer, self.date, self.keywords = tokenizer, date, keywords
        self._sources: dict[bool, str] = {}
        self._call_styles: dict[str, CallStyle] = {}
        self._answer_leads: dict[tuple[str, str], AnswerLead] = {}

    def render(self, conversation: Conversation, follows: Follows) -> Rendered:
        """The text, which ends where `follows` begins."""
        keywords = {**self.keywords, **conversation.keywords}
        if follows == "answer" and any(map(keywords.get, _THINKING_SWITCHES)):
            follows = "turn"  # the user asked for thinking
        template = self._bound(keywords, follows)
        messages = list(map(_with_every_reasoning_field, _with_system(conversation)))
        if any("tool_calls" in message for message in messages):
            messages = self._with_styled_calls(template, messages)
        first_turn = len(conversation.messages) - len(messages)

        goes_on = follows != "nothing"
        text, spans = find_spans(template, messages, goes_on)
        self._refuse_second_template(messages[0]["content"], text)
        if (mended := self._without_end_tokens(messages, text, spans)) != messages:
            messages, (text, spans) = mended, find_spans(template, mended, goes_on)
        spans = with_calls(template, messages, text, spans, first_turn)
        require_whole(template, messages, spans, first_turn)
        if keywords.get("tools"):
            require_tools(template, messages, text, goes_on)

        roles = [message["role"] for message in messages]
        rendered = Rendered(text=text, spans=spans, roles=roles, first_turn=first_turn)
        if follows == "answer" and roles[-1] != "assistant":
            return self._up_to_answer(rendered, template, messages)
        return rendered

    def _up_to_answer(
        self, opened: Rendered, template: BoundTemplate, messages: list[Message]
    ) -> Rendered:
        ending = opened.text[max((span.stop for span in opened.spans), default=0) :]
        if (key := (template.source, ending)) not in self._answer_leads:
            self._answer_leads[key] = answer_lead(template, messages, opened.text)
        lead = self._answer_leads[key]
        text = opened.text + lead.text
        if text.endswith(" "):  # a tokenizer joins a space to the word after it
            return replace(opened, text=text[:-1], gap=" ")
        return replace(opened, text=text, gap="" if lead.is_exact else " ")

    def _bound(self, keywords: dict[str, Any], follows: Follows) -> BoundTemplate:
        """The template for these keywords. Before an answer, its thinking is switched off."""
        has_tools = bool(keywords.get("tools"))  # some tokenizers keep a template for tool use
        if has_tools not in self._sources:
            source = self.tokenizer.get_chat_template(tools=[] if has_tools else None)
            # A fixed date in place of the clock lets a capture resume on another day.
            self._sources[has_tools] = _CLOCK.sub(
                lambda call: json.dumps(self.date.strftime(call[2])), source
            )
        template = BoundTemplate(self.tokenizer, self._sources[has_tools], keywords)
        for name in keywords.keys() - {"tools"}:
            if name in _OUR_KEYWORDS or not template.reads(name):
                raise ModelError(
                    f"the model's chat template takes no keyword {name!r}, so it would be "
                    "ignored. Remove it from chat_template_kwargs."
                )
        if follows == "answer" and template.reads("enable_thinking"):
            return replace(template, keywords={"enable_thinking": False, **keywords})
        return template

    def _with_styled_calls(self, template: BoundTemplate, messages: list[Message]) -> list[Message]:
        if template.source not in self._call_styles:
            self._call_styles[template.source] = call_style(template)
        style = self._call_styles[template.source]
        return [
            message | {"tool_calls": [in_style(call, style) for call in message["tool_calls"]]}
            if "tool_calls" in message
            else message
            for message in messages
        ]

    @cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        added = self.tokenizer.added_tokens_decoder.values()
        return tuple(token.content for token in added if token.special)

    def _refuse_second_template(self, opening: str, text: str) -> None:
        """`opening` is the first message's content, and `text` the whole conversation's."""
        if not opening.startswith(self._special_tokens):
            return
        for token in filter(opening.startswith, self._special_tokens):
            if text.startswith(token) or token == self.tokenizer.bos_token:
                raise ModelError(
                    f"it begins with {token}, so it seems to be in the chat template already. "
                    "Pass it as a plain prompt, without chat."
                )

    def _without_end_tokens(
        self, messages: list[Message], text: str, spans: list[Span]
    ) -> list[Message]:
        """The messages, less any end token of theirs that the template writes once more."""
        special = self._special_tokens
        mended = list(messages)
        for span in spans:
            content = messages[span.turn]["content"].rstrip()
            if span.part == "content" and content.endswith(special):
                after = text[span.stop :].lstrip()
                for token in filter(after.startswith, filter(content.endswith, special)):
                    mended[span.turn] = messages[span.turn] | {"content": content[: -len(token)]}
        return mended


def _with_every_reasoning_field(message: Message) -> Message:
    """Templates differ in the name under which they look for it."""
    if message.keys().isdisjoint(REASONING_FIELDS):
        return message
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), "")
    if not isinstance(reasoning, str):
        raise ModelError(f"a message's reasoning must be text, not {reasoning!r:.60}.")
    rest = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    return rest | dict.fromkeys(REASONING_FIELDS if reasoning else (), reasoning)


def _with_system(conversation: Conversation) -> list[Message]:
    messages, system = conversation.messages, conversation.system
    if system is None:
        return messages
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"].strip() != system.strip():
        raise ModelError("its `system` and its first message are two system prompts. Keep one.")
    return messages
