"""Finding what each column means, and checking every row of it."""

import json
import re
from numbers import Integral
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import pyarrow as pa

from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.data.answers import readings, settle_answers
from tailrace.jobs.data.published import rewrite_published
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.sheet import RowError, Sheet, as_list, as_text, is_missing, log
from tailrace.store.names import column_key

TYPES = {
    "prompt": pa.string(),
    "choices": pa.list_(pa.string()),
    "answer": pa.int64(),
    "question": pa.string(),
    "messages": pa.list_(pa.struct(dict.fromkeys(("role", "content", "extra"), pa.string()))),
    "input_ids": pa.list_(pa.int32()),
    "mask": pa.list_(pa.bool_()),
}
_SHARED_NAMES = ("id", "subject", "fact", "label")  # other jobs look these up
_CHOICE = re.compile(r"((?:choice|option|answer|ending)_?)?([a-z]|[0-9]{1,2})")
_ANSWER_LIKE = re.compile("answer|correct|right|solution|key|gold|target|label|truth", re.I)
_MMLU_FILE = re.compile(r"(.+)_(test|dev|val)")


def standardise(sheet: Sheet, settings: DataSettings) -> None:
    """Give the sheet checked columns under the names in TYPES, beside its other columns."""
    indexed = rewrite_published(sheet, settings) and not settings.answer_column
    for name in _SHARED_NAMES:
        if found := sheet.find(name):
            sheet.columns = {name if k == found else k: v for k, v in sheet.columns.items()}
    _texts(sheet, settings)
    choices = _choices(sheet, settings)
    _answers(sheet, choices, settings, "index0" if indexed else settings.answer_kind)
    sheet.put("choices", choices)
    named = sheet.path and _MMLU_FILE.fullmatch(sheet.path.stem)
    if named and any(choices) and "subject" not in sheet.columns:
        sheet.put("subject", [named[1]] * len(sheet))


def _named(sheet: Sheet, name: str, option: str) -> str:
    if found := sheet.find(name):
        return found
    raise InputError(f"{sheet.name} has no column {name!r} for {option}. {listing(sheet)}")


def listing(sheet: Sheet) -> str:
    return f"Its columns are {', '.join(excerpt(name, 30) for name in list(sheet.columns)[:12])}."


def _texts(sheet: Sheet, settings: DataSettings) -> None:
    """The columns that a prompt comes from: question, prompt, messages or token ids."""
    found: dict[str, list[Any]] = {}
    if settings.question_column:
        found["question"] = sheet.take(_named(sheet, settings.question_column, "--question-column"))
    elif settings.prompt_column:
        found["prompt"] = sheet.take(_named(sheet, settings.prompt_column, "--prompt-column"))
    else:
        typed = ("prompt",) if sheet.find("question") else ("prompt", "text", "statement")
        for names in (typed, ("question",), ("messages",), ("input_ids", "token_ids")):
            if sheet.find(*names):
                found[names[0]] = sheet.take(*names)
    if not found and not settings.template:
        raise InputError(
            f"{sheet.name} has no column named question, prompt, text, messages or input_ids. "
            "Name one with --question-column or --prompt-column, or add a header."
            f"\n{listing(sheet)}"
        )
    if found:
        sheet.each(_check_present, *found.values())
    for name in ("prompt", "question", "messages", "input_ids"):
        if name not in found and sheet.find(name):  # passed over for a column that was named
            sheet.put(f"input_{name}", sheet.take(name))
    for name, values in found.items():
        check = {"messages": _messages, "input_ids": _ids}.get(name, _text)
        sheet.put(name, sheet.each(check, values))
    if "input_ids" in found:
        masks = sheet.take("mask", "assistant_mask", "assistant_masks")
        padding = sheet.values(sheet.find("attention_mask"))
        sheet.put("mask", sheet.each(_mask, sheet.columns["input_ids"], masks, padding))


def _absent(value: Any) -> bool:
    return value is None or (not hasattr(value, "shape") and is_missing(value))


def _check_present(*values: Any) -> None:
    if all(map(_absent, values)):
        raise RowError("the question or prompt is empty. Fill it in, or delete the row.")


def _text(value: Any) -> str | None:
    return None if _absent(value) else as_text(value, "the question or prompt")


def _messages(value: Any) -> list[dict[str, str | None]] | None:
    if _absent(value):
        return None
    if not (messages := as_list(value, "messages")):
        raise RowError("the list of messages is empty.")
    return [_message(message, turn) for turn, message in enumerate(messages)]


def _message(message: Any, turn: int) -> dict[str, str | None]:
    """Role and content. Other fields, such as tool calls, reach the chat template as `extra`."""
    fields = dict(message) if isinstance(message, dict) else {}
    role, content = fields.pop("role", None), fields.pop("content", None)
    fields = {key: value for key, value in fields.items() if value is not None}
    if not isinstance(role, str) or (content is None and not fields):
        raise RowError(f"message {turn} needs a role and a content, but is {excerpt(message)}.")
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(as_text(part, f"the text of a part of message {turn}") for part in parts)
    extra = fields.pop("extra") if isinstance(fields.get("extra"), str) else None  # read before
    return {
        "role": role.strip().lower(),
        "content": as_text("" if content is None else content, f"message {turn}"),
        "extra": json.dumps(fields, default=str) if fields else extra,
    }


def _ids(value: Any) -> list[int] | None:
    if _absent(value):
        return None
    ids = as_list(value, "input_ids")
    kinds = set(map(type, ids))
    whole = bool not in kinds and all(issubclass(kind, Integral) for kind in kinds)
    if not (ids and whole and min(ids) >= 0 and max(ids) < 2**31):
        raise RowError(f"input_ids must be token ids, 0 or more, not {excerpt(value)}.")
    return ids


def _mask(ids: list[int] | None, value: Any, attention: Any) -> list[bool] | None:
    if not _absent(attention) and 0 in as_list(attention, "attention_mask"):
        raise RowError("attention_mask shows that input_ids are padded. Remove the padding.")
    if ids is None or _absent(value):
        return None
    mask = as_list(value, "the mask")
    if len(mask) != len(ids) or mask.count(0) + mask.count(1) != len(mask):
        raise RowError(f"the mask must have a 0 or 1 for each of the {len(ids)} tokens.")
    return list(map(bool, mask))


def _choices(sheet: Sheet, settings: DataSettings) -> list[list[str] | None]:
    names = [_named(sheet, name, "--choices-columns") for name in settings.choice_names]
    if not names:
        names = [found] if (found := sheet.find("choices", "options")) else _choice_columns(sheet)
    if not names:
        return [None] * len(sheet)
    if len(names) == 1:
        return sheet.each(_listed_choices, sheet.take(*names))
    choices = sheet.each(_spread_choices, *(_gaps(sheet, sheet.take(name)) for name in names))
    if (count := sum(own[-1] == "NA" for own in choices if own)) > 1:
        advice = "If that means none, empty those cells."
        log.warning("%r: the last choice of %d items is the text NA. %s", sheet.name, count, advice)
    return choices


def _gaps(sheet: Sheet, values: list[Any]) -> list[Any]:
    return [None if value == "NA" else value for value in values] if sheet.from_r else values


def _choice_columns(sheet: Sheet) -> list[str]:
    """Columns such as A, B, C or choice_1, choice_2, in their order."""
    series: dict[str, dict[str, str]] = {}
    for name in sheet.columns:
        if match := _CHOICE.fullmatch(column_key(name).strip("()")):
            series.setdefault(match[1] or "", {})[match[2]] = name
    for prefix, columns in series.items():
        numbers = [str(number) for number in range(100)]
        for labels in (list(ascii_lowercase), numbers, numbers[1:]):
            count = next((n for n, label in enumerate(labels) if label not in columns), len(labels))
            # Beside a plain text, `a` and `b` are as likely to be labels or operands.
            if count > 1 and (prefix or "question" in sheet.columns or sheet.find("answer")):
                return [columns[label] for label in labels[:count]]
    return []


def _spread_choices(*cells: Any) -> list[str] | None:
    choices = list(cells)
    while choices and is_missing(choices[-1]):
        choices.pop()
    return _listed_choices(choices)


def _listed_choices(value: Any) -> list[str] | None:
    if (
        isinstance(value, dict)
        and "".join(map(str, value)).upper() in ascii_uppercase[: len(value)]
    ):
        value = list(value.values())
    if _absent(value) or not (choices := as_list(value, "the choices")):
        return None
    if not 2 <= len(choices) <= len(ascii_uppercase):
        raise RowError(f"an item needs 2 to 26 choices, and this one has {len(choices)}.")
    if set(map(type, choices)) == {str}:
        return choices
    return [as_text(c, f"choice {a}") for a, c in zip(ascii_uppercase, choices, strict=False)]


def _answers(sheet: Sheet, choices: list[Any], settings: DataSettings, kind: str | None) -> None:
    if settings.answer_column:
        name: str | None = _named(sheet, settings.answer_column, "--answer-column")
    else:
        name = sheet.find("answer", "answerKey", "answer_key", "correct_answer")
    answers = sheet.values(name)
    given = [answer for answer in answers if not is_missing(answer)]
    whole = all(isinstance(answer, Integral) and not isinstance(answer, bool) for answer in given)
    if any(choices):
        # Integers are indices from 0 in Python, as in `store.items`, and in the hub's MMLU schema.
        usual = whole and (sheet.path is None or _is_hub_mmlu(sheet))
        kind = kind or ("index0" if usual else None)
        answers = settle_answers(sheet, _gaps(sheet, answers), choices, kind)
        if name is None:
            _suggest_answers(sheet, choices)
    elif given and settings.format != "text" and all(re.fullmatch("[A-H]", str(a)) for a in given):
        raise InputError(
            f"{sheet.name} has letters as answers but no choices. Name them with "
            f"--choices-columns, or pass --format text.\n{listing(sheet)}"
        )
    elif not (whole and all(0 <= answer < 2**31 for answer in given)):
        answers, name = [None] * len(sheet), None  # free text: `put` keeps it as input_answer
    else:
        answers = [None if is_missing(answer) else answer for answer in answers]
    if name and column_key(name) != "label":
        sheet.take(name)
    sheet.put("answer", answers)


def _suggest_answers(sheet: Sheet, choices: list[Any]) -> None:
    """Items need no answers, so a column of them under another name would go unnoticed."""
    for name in filter(_ANSWER_LIKE.search, sheet.columns):
        first = zip(sheet.values(name)[:100], choices, strict=False)
        if all(readings(str(value), own) for value, own in first if own and not _absent(value)):
            advice = "If it holds the right answers, name it with --answer-column."
            log.warning("%r has no column named answer, but has %r. %s", sheet.name, name, advice)
            return


def _is_hub_mmlu(sheet: Sheet) -> bool:
    return sheet.columns.keys() == {"question", "subject", "answer"}  # `choices` is taken by now
