"""Conversations in OpenAI's or ShareGPT's layout, brought into the one that chat templates read."""

import ast
import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, Self, TypeAlias

from tailrace.engine.errors import ModelError

Message: TypeAlias = dict[str, Any]  # role and content, and perhaps tool_calls and reasoning

# Templates read a message's reasoning under one of these names.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "ai", "bot"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT gives a call a message of its own
_ARGUMENTS_KEYS = ("arguments", "parameters", "args", "input")  # as clients name them
_THOUGHT_PARTS = ("thinking", "reasoning")  # types of a content's parts
_MESSAGES_KEYS = ("messages", "conversations", "conversation")


@dataclass(frozen=True)
class Conversation:
    """Everything that a chat template is given for one prompt."""

    messages: list[Message]
    system: str | None = None  # a system prompt that came beside the messages
    keywords: dict[str, Any] = field(default_factory=dict)  # the template's own, `tools` among them

    @classmethod
    def of(cls, value: Any) -> Self:
        """From a list of messages, or a dict that has them beside `tools` and `system`."""
        if not isinstance(value, Mapping):
            return cls(read_messages(value))
        value = {str(key).lower(): item for key, item in value.items()}
        name = next((name for name in _MESSAGES_KEYS if name in value), None)
        if name is None:
            raise ModelError(f"a dict needs the key 'messages', but this is {_brief(value)}.")
        keywords = _parsed(value.get("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(keywords, Mapping):
            raise ModelError(f"chat_template_kwargs must be a dict, not {_brief(keywords)}.")
        if tools := _tools(value.get("tools") or value.get("functions") or []):
            keywords = {**keywords, "tools": tools}
        system = _content(value.get("system") or value.get("system_prompt"), "system", "system")
        return cls(read_messages(value[name]), system or None, dict(keywords))


def is_message(value: Any) -> bool:
    """Whether this is one message, as against a conversation or any other kind of prompt."""
    if isinstance(value, Mapping):
        return not any(str(key).lower() in _MESSAGES_KEYS for key in value)
    return hasattr(value, "model_dump")


def read_messages(value: Any, *, null_filled: bool = False) -> list[Message]:
    """Messages with the usual roles, text as their content, and calls in OpenAI's layout.

    `null_filled` says that they come from a typed table, such as a Parquet file, where every dict
    has gained the keys of all the others, with nulls.
    """
    messages = _plain(_parsed(value, "the list of messages"), null_filled)
    if not isinstance(messages, list):
        raise ModelError(f"messages must be a list, not {_brief(value)}.")
    if not messages:
        raise ModelError("the list of messages is empty.")
    return [_message(message, f"message {turn}") for turn, message in enumerate(messages)]


def message_records(value: Any, *, null_filled: bool = False) -> list[dict[str, str | None]]:
    """Messages as a store's items hold them: role, content, and the rest as JSON in `extra`."""
    records = []
    for message in read_messages(value, null_filled=null_filled):
        role, content = message.pop("role"), message.pop("content")
        extra = json.dumps(message, default=str) if message else None
        records.append({"role": role, "content": content, "extra": extra})
    return records


def json_text(value: Any, *, null_filled: bool = False) -> str | None:
    """A cell such as `tools` as text, which a table cannot reorder or fill with nulls."""
    if value is None or isinstance(value, str):
        return value or None
    try:
        return json.dumps(_plain(value, null_filled))
    except TypeError:
        raise ModelError(f"{_brief(value)} cannot be written as JSON.") from None


def spaced(prompt: str, answer: str) -> str:
    """An answer as it follows a plain prompt: after one space, unless white space is there."""
    return answer if prompt[-1:].isspace() or answer[:1].isspace() else " " + answer


def _message(given: Any, what: str) -> Message:
    fields = dict(given) if isinstance(given, dict) else {}
    if isinstance(fields.get("extra"), str):  # from `message_records`
        fields |= _parsed(fields.pop("extra"), f"the extra fields of {what}")
    fields = {key: value for key, value in fields.items() if value is not None}
    role = fields.pop("role" if "role" in fields else "from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    if not content and "refusal" in fields:
        content = fields.pop("refusal")
    content, thoughts = _without_thoughts(content)
    _, details = _without_thoughts(fields.get("reasoning_details"))
    if (thoughts or details) and not any(map(fields.get, REASONING_FIELDS)):
        fields["reasoning_content"] = thoughts or details
    if not isinstance(role, str):
        raise ModelError(f"{what} needs a role and a content, but is {_brief(given)}.")
    role = role.strip().lower()
    if role in _CALL_ROLES:
        role, content, fields["tool_calls"] = "assistant", "", content
    if calls := fields.pop("function_call", None) or fields.get("tool_calls"):
        calls = _parsed(calls, f"the tool call of {what}")
        fields["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if not fields.get("tool_calls"):  # some templates only ask whether the key is there
        fields.pop("tool_calls", None)
    if content is None and not fields.keys() & {"tool_calls", *REASONING_FIELDS}:
        raise ModelError(f"{what} needs a role and a content, but is {_brief(given)}.")
    role = _ROLES.get(role, role)
    return {"role": role, "content": _content(content, role, what), **fields}


def _without_thoughts(content: Any) -> tuple[Any, str]:
    """A content less its parts of reasoning, and the text of those."""
    if not isinstance(content, list):
        return content, ""
    rest, thoughts = [], []
    for part in content:
        is_thought = isinstance(part, dict) and str(part.get("type")).startswith(_THOUGHT_PARTS)
        text = is_thought and (part.get("thinking") or part.get("text"))
        if isinstance(text, str):
            thoughts.append(text)
        else:
            rest.append(part)
    return rest, "".join(thoughts)


def _content(content: Any, role: str, what: str) -> str:
    if content is None or isinstance(content, str | Number):
        return "" if content is None else str(content)
    parts = content if isinstance(content, list) else [None]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    in_parts = all(isinstance(part, dict) and "type" in part for part in parts)
    if role == "tool" and not (parts and in_parts):  # a tool's result may be any JSON value
        return json.dumps(content, ensure_ascii=False, default=str)
    if not all(isinstance(text, str) for text in texts):
        raise ModelError(f"the content of {what} must be text, not {_brief(content)}.")
    return "".join(map(str, texts))


def _call(call: Any) -> Any:
    call = _parsed(call, "a tool call")
    if not isinstance(call, dict):
        raise ModelError(f"a tool call needs a name and arguments, but is {_brief(call)}.")
    if "name" in call and "function" not in call:
        function = {key: call.pop(key) for key in ("name", *_ARGUMENTS_KEYS) if key in call}
        call = {**call, "type": "function", "function": function}
    if isinstance(function := call.get("function", {}), dict) and "name" in function:
        key = next(filter(function.get, _ARGUMENTS_KEYS), "arguments")
        function["arguments"] = function.get(key) or {}
        if key != "arguments":
            del function[key]
    return call


def _tools(value: Any) -> list[Any]:
    tools = _plain(_parsed(value, "tools"), null_filled=False)
    tools = tools if isinstance(tools, list) else [tools]
    tools = [_parsed(tool, "a tool") for tool in tools if tool is not None]
    if not all(isinstance(tool, dict) or callable(tool) for tool in tools):
        raise ModelError(f"tools must be a list of JSON schemas, not {_brief(value)}.")
    return list(map(_without_null_parameters, tools))


def _without_null_parameters(schema: Any) -> Any:
    """A parameter is never null in a schema: it is another tool's, from a data set's table."""
    if not isinstance(schema, dict):
        return schema
    if isinstance(parameters := schema.get("properties"), dict) and None in parameters.values():
        schema = {**schema, "properties": _plain(parameters, null_filled=True)}
    return {key: _without_null_parameters(value) for key, value in schema.items()}


def _parsed(value: Any, what: str) -> Any:
    """The value itself or, if it is text, what it spells in JSON or as Python prints it."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    raise ModelError(f"{what} is not valid JSON: {_brief(value)}.")


def _plain(value: Any, null_filled: bool) -> Any:
    """A copy that is made of dicts and lists, whatever library held it."""
    if value is None or isinstance(value, str):
        return value
    if hasattr(value, "model_dump"):  # as OpenAI's client returns a message
        value = value.model_dump()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if null_filled and isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)  # Arrow gives a map as pairs
    if isinstance(value, Mapping):
        kept = ((key, item) for key, item in value.items() if item is not None or not null_filled)
        return {key: _plain(item, null_filled) for key, item in kept}
    if isinstance(value, list | tuple):
        return [_plain(item, null_filled) for item in value]
    return value


def _brief(value: Any) -> str:
    return reprlib.repr(value)
