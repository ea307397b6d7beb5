"""A conversation's text in a model's chat template, and the message that each part comes from."""

import datetime
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import jinja2

from tailrace.engine.errors import ModelError
from tailrace.engine.messages import REASONING_FIELDS, Conversation, Message

# What comes after a conversation's text: nothing, the assistant's turn from its very beginning,
# or the assistant's final answer, which is past any thinking.
Follows: TypeAlias = Literal["nothing", "turn", "answer"]

# Unicode noncharacters, which are set aside for a program's internal use.
_OPEN, _TEXT, _CLOSE, _PLACEHOLDER = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_MARKED = re.compile(f"{_OPEN}([0-9]+)([a-z]+){_TEXT}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_THINK_TAG = re.compile(r"(</?think>)")
_OPEN_THINKING = re.compile(r"(<(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[THINK\])\s*$")
_CLOCK = re.compile(r"""\bstrftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_OUR_KEYWORDS = ("messages", "add_generation_prompt", "continue_final_message", "chat_template")
_QUESTION = {"role": "user", "content": "?"}


class Span(NamedTuple):
    """The characters `start:stop` of a conversation's text, which one message supplied."""

    start: int
    stop: int
    turn: int
    part: str  # content, reasoning or calls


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


class TemplateRefusal(ModelError):
    """The template itself raised an error."""


@dataclass(frozen=True)
class _BoundTemplate:
    """A template's source with one conversation's keywords."""

    tokenizer: Any
    source: str
    keywords: Mapping[str, Any]

    def __call__(self, messages: list[Message], *, goes_on: bool = False) -> str:
        """With `goes_on`, the text ends where the assistant's next word goes."""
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

    def reads(self, name: str) -> bool:
        return name in self.source and re.search(rf"\b{re.escape(name)}\b", self.source) is not None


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
        self._argument_forms: dict[str, set[type]] = {}
        self._answer_leads: dict[tuple[str, str], tuple[str, str | None]] = {}

    def render(self, conversation: Conversation, follows: Follows) -> Rendered:
        """The text, which ends where `follows` begins."""
        keywords = {**self.keywords, **conversation.keywords}
        if any(keywords.get(switch) for switch in _THINKING_SWITCHES) and follows == "answer":
            follows = "turn"  # the user asked for thinking
        template = self._bound(keywords, follows)
        messages = [self._as_read(template, m) for m in _with_system(conversation)]
        first_turn = len(conversation.messages) - len(messages)
        goes_on = follows != "nothing"
        text, spans = _find_spans(template, messages, goes_on)
        if mended := self._without_doubled_tokens(messages, text, spans):
            messages = mended
            text, spans = _find_spans(template, messages, goes_on)
        spans = _with_calls(template, messages, text, spans, first_turn)
        _require_whole(template, messages, spans, first_turn)
        if keywords.get("tools"):
            _require_tools(template, messages, text, goes_on)
        gap = None
        if follows == "answer" and messages[-1]["role"] != "assistant":
            ending = text[max((span.stop for span in spans), default=0) :]
            if (key := (template.source, ending)) not in self._answer_leads:
                self._answer_leads[key] = _answer_lead(template, messages, text)
            lead, gap = self._answer_leads[key]
            text += lead
            if text.endswith(" ") and not text.endswith("  "):
                text, gap = text[:-1], " "  # a tokenizer joins a space to the word after it
        roles = [message["role"] for message in messages]
        return Rendered(text=text, spans=spans, roles=roles, first_turn=first_turn, gap=gap)

    def _bound(self, keywords: dict[str, Any], follows: Follows) -> _BoundTemplate:
        has_tools = bool(keywords.get("tools"))  # some tokenizers keep a template for tool use
        if has_tools not in self._sources:
            source = self.tokenizer.get_chat_template(tools=[] if has_tools else None)
            # A fixed date in place of the clock lets a capture resume on another day.
            self._sources[has_tools] = _CLOCK.sub(
                lambda call: json.dumps(self.date.strftime(call[2])), source
            )
        template = _BoundTemplate(self.tokenizer, self._sources[has_tools], keywords)
        for name in keywords.keys() - {"tools"}:
            if name in _OUR_KEYWORDS or not template.reads(name):
                raise ModelError(
                    f"the model's chat template takes no keyword {name!r}, so it would be "
                    "ignored. Remove it from chat_template_kwargs."
                )
        if follows == "answer" and "enable_thinking" in template.source:
            return replace(template, keywords={"enable_thinking": False, **keywords})
        return template

    def _as_read(self, template: _BoundTemplate, message: Message) -> Message:
        """A message with its reasoning under every name, and its calls as the template takes them.

        Logs hold a call's arguments as JSON text, which most templates would encode once more.
        """
        if len(message) == 2:
            return message
        reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
        message = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        if reasoning is not None:
            if not isinstance(reasoning, str):
                raise ModelError(f"a message's reasoning must be text, not {reasoning!r:.60}.")
            message |= dict.fromkeys(REASONING_FIELDS, reasoning)
        if "tool_calls" in message:
            if template.source not in self._argument_forms:
                self._argument_forms[template.source] = _argument_forms(template)
            forms = self._argument_forms[template.source]
            message["tool_calls"] = [_with_arguments(call, forms) for call in message["tool_calls"]]
        return message

    @cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        added = self.tokenizer.added_tokens_decoder.values()
        return tuple(token.content for token in added if token.special)

    def _without_doubled_tokens(
        self, messages: list[Message], text: str, spans: list[Span]
    ) -> list[Message] | None:
        """The messages without the end tokens that the template writes too, if any has one."""
        special, opening = self._special_tokens, messages[0]["content"]
        for token in filter(opening.startswith, special if opening.startswith(special) else ()):
            if text.startswith(token) or token == self.tokenizer.bos_token:
                raise ModelError(
                    f"it begins with {token}, so it seems to be in the chat template already. "
                    "Pass it as a plain prompt, without chat."
                )
        mended = list(messages)
        for span in spans:
            content = messages[span.turn]["content"].rstrip()
            if span.part == "content" and content.endswith(special):
                after = text[span.stop :].lstrip()
                for token in filter(after.startswith, filter(content.endswith, special)):
                    mended[span.turn] = messages[span.turn] | {"content": content[: -len(token)]}
        return mended if mended != messages else None


def _with_system(conversation: Conversation) -> list[Message]:
    messages, system = conversation.messages, conversation.system
    if system is None:
        return messages
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"].strip() != system.strip():
        raise ModelError("its `system` and its first message are two system prompts. Keep one.")
    return messages


# Finding each message in the text


def _find_spans(
    template: _BoundTemplate, messages: list[Message], goes_on: bool
) -> tuple[str, list[Span]]:
    """The text, and where each message's content and reasoning lie in it.

    Searching the text for a content would find "user" in a header. So the template is run again
    with marks round each, and that run counts only if it gives the same text without the marks.
    """
    text = template(messages, goes_on=goes_on)
    for mark in (_mark_whole, _mark_pieces):
        marked = [_marked(message, turn, mark) for turn, message in enumerate(messages)]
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


def _with_calls(
    template: _BoundTemplate, messages: list[Message], text: str, spans: list[Span], first_turn: int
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
        for history in ([_QUESTION], messages[:turn]):
            calls = _calls_text(template, history, message)
            if calls and (start := text.find(calls, position)) >= 0:
                spans.append(Span(start, start + len(calls), turn, "calls"))
                break
        else:
            raise _left_out(f"a tool call of message {first_turn + turn}")
    return spans


def _calls_text(template: _BoundTemplate, history: list[Message], message: Message) -> str:
    """What the template writes for a message's calls, in the place of a plain reply's content."""
    calls = message["tool_calls"]
    calling = template.attempt([*history, _reply("", tool_calls=calls)])
    before, _, after = template.attempt([*history, _reply(_PLACEHOLDER)]).partition(_PLACEHOLDER)
    calling = calling[_shared_length(calling, before) :]
    calling = calling[: len(calling) - _shared_length(calling[::-1], after[::-1])]
    names = Counter(str(call.get("function", {}).get("name", "")) for call in calls)
    has_all = all(calling.count(name) >= count for name, count in names.items())
    return calling.strip() if has_all else ""


def _shared_length(one: str, other: str) -> int:
    """How many characters two texts begin with alike."""
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _reply(content: str, **fields: Any) -> Message:
    return {"role": "assistant", "content": content, **fields}


# Refusing what the template leaves out


def _require_whole(
    template: _BoundTemplate, messages: list[Message], spans: list[Span], first_turn: int
) -> None:
    """A template that has a place for reasoning may leave it out: models are trained so."""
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


def _shows(template: _BoundTemplate, message: Message, *fields: str) -> bool:
    """Whether the template writes these fields of a message while that is the last one."""
    marked = message | dict.fromkeys(fields, _PLACEHOLDER)
    return _PLACEHOLDER in template.attempt([_QUESTION, marked])


def _require_tools(
    template: _BoundTemplate, messages: list[Message], text: str, goes_on: bool
) -> None:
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


# A call's arguments


def _argument_forms(template: _BoundTemplate) -> set[type]:
    """Whether the template writes arguments right if they are JSON text (str), and if a dict."""

    def written(arguments: Any) -> str:
        function = {"name": "name", "arguments": arguments}
        call = {"id": "call00001", "type": "function", "function": function}
        return template.attempt([_QUESTION, _reply("", tool_calls=[call])])

    arguments, forms = {"key": "probe_value"}, set[type]()
    if json.dumps(arguments) in written(json.dumps(arguments)):
        forms.add(str)
    if "probe_value" in (text := written(arguments)) and repr(arguments) not in text:
        forms.add(dict)
    return forms


def _with_arguments(call: dict[str, Any], forms: set[type]) -> dict[str, Any]:
    function = call.get("function")
    if not isinstance(function, dict) or "arguments" not in function:
        return call
    arguments = function["arguments"]
    if isinstance(arguments, str) and str not in forms:
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise ModelError(
                f"the arguments of a call to {function.get('name')!r} are not valid JSON, which "
                "the model's chat template needs. Mend them, or pass the text as `prompt`."
            ) from None
    elif not isinstance(arguments, str) and forms == {str}:
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": function | {"arguments": arguments}}


# Where an answer is given


def _answer_lead(
    template: _BoundTemplate, messages: list[Message], opened: str
) -> tuple[str, str | None]:
    """What lies between the opening of the assistant's turn and its answer, and `Rendered.gap`.

    That is whatever the template writes there for a finished reply, such as gpt-oss's final
    channel. Where that leaves the model thinking, it is the tag that ends the thinking.
    """
    before, found, _ = template.attempt([*messages, _reply(_PLACEHOLDER)]).partition(_PLACEHOLDER)
    extends = bool(found) and before.startswith(opened)
    lead = before[len(opened) :] if extends else ""
    if thinking := _OPEN_THINKING.search((opened + lead)[-64:]):
        tag = thinking[1]
        return f"{lead}\n{tag[0]}/{tag[1:]}\n\n", ""
    ends_in_tag = opened.rstrip(" ").endswith(">")
    return lead, "" if extends or ends_in_tag or opened[-1:].isspace() else None
