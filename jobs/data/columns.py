"""Finding what each column means, and checking every row of it."""

import math
import re
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import pyarrow as pa

from tailrace.engine.errors import ModelError
from tailrace.engine.messages import json_text, message_records
from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.data.answers import readings, settle_answers
from tailrace.jobs.data.choices import take_choices, with_gaps
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.sheet import (
    Cells,
    RowError,
    Sheet,
    as_list,
    as_text,
    holds_messages,
    is_missing,
    log,
    parsed,
)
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
CHAT_COLUMNS = {  # each beside the other name that it goes by
    "system": "system_prompt",
    "tools": "functions",
    "chat_template_kwargs": "chat_template_kwargs",
}
MASK_NAMES = ("mask", "assistant_mask", "assistant_masks")
_WITHHELD = ("-1", "?")  # what test splits have in place of every answer
_TOTAL = re.compile(r"\s*(grand )?(total|sum)s?:?\s*", re.IGNORECASE)
_ANSWER_LIKE = re.compile("answer|correct|right|solution|key|gold|target|label|truth", re.I)
_MMLU_FILE = re.compile(r"(.+)_(test|dev|val)\.\w+(\.gz|\.zst|\.bz2)?")


def standardise(sheet: Sheet, settings: DataSettings) -> None:
    """Give the sheet checked columns under the names in TYPES, beside its other columns."""
    for name in _SHARED_NAMES:
        if found := sheet.find(name):
            sheet.columns = {name if k == found else k: x for k, x in sheet.columns.items()}
    if (donor := sheet.find("donor")) and isinstance(sheet.columns[donor], Cells):
        sheet.columns[donor] = list(sheet.columns[donor])  # prompts for `patch`, never numbers
    _prompt_sources(sheet, settings)
    if settings.chat or "messages" in sheet.columns:
        _chat_columns(sheet, settings.template or "")
    choices = take_choices(sheet, settings)
    _answers(sheet, choices, settings)
    sheet.put("choices", choices)
    named = sheet.path and _MMLU_FILE.fullmatch(sheet.path.name)
    if named and any(choices) and "subject" not in sheet.columns:
        sheet.put("subject", [named[1]] * len(sheet))


def has_choices(sheet: Sheet, settings: DataSettings) -> bool:
    """Tell whether any row has choices, without reading the answers. It uses the sheet up."""
    _prompt_sources(sheet, settings)
    return any(take_choices(sheet, settings))


def _prompt_sources(sheet: Sheet, settings: DataSettings) -> None:
    """Check the columns that a prompt comes from: question, prompt, messages or token ids."""
    found = {name: sheet.take(column) for name, column in _source_columns(sheet, settings).items()}
    if not found and not settings.template:
        raise InputError(
            f"{sheet.name} has no column named question, prompt, text, messages or input_ids. "
            "Name one with --question-column or --prompt-column, or add a header."
            f"\n{sheet.listing()}"
        )
    gaps = zip(*(map(is_missing, values) for values in found.values()), strict=True)
    if True in (empty := list(map(all, gaps))):
        cause = "the question or prompt is empty. Fill it in, or delete the row."
        raise sheet.error(empty.index(True), cause)
    checks: dict[str, Callable[[Any], Any]] = {
        "prompt": _text,
        "question": _text,
        "messages": partial(_for_chat, message_records, sheet),
        "input_ids": _ids,
    }
    for name in checks:
        if name not in found and sheet.has(name):  # passed over for a column that was named
            sheet.put(f"input_{name}", sheet.take(name))
    for name, values in found.items():
        _refuse_total(sheet, values)
        sheet.put(name, sheet.each(checks[name], values))
    if "input_ids" in found:
        masks = sheet.take(*MASK_NAMES)
        padding = sheet.values(sheet.find("attention_mask"))
        sheet.put("mask", sheet.each(_mask, sheet.columns["input_ids"], masks, padding))


def _source_columns(sheet: Sheet, settings: DataSettings) -> dict[str, str]:
    if settings.question_column:
        return {"question": sheet.require(settings.question_column, why=" for --question-column")}
    if settings.prompt_column:
        name = sheet.require(settings.prompt_column, why=" for --prompt-column")
        return {"messages" if holds_messages(sheet.first(name)) else "prompt": name}
    typed = ("prompt",) if sheet.has("question") else ("prompt", "text", "statement")
    usual = (typed, ("question",), ("messages",), ("input_ids", "token_ids"))
    columns = {names[0]: found for names in usual if (found := sheet.find(*names))}
    sharegpt = sheet.find("conversations", "conversation")
    if sharegpt and "messages" not in columns:
        first = parsed(sheet.first(sharegpt))
        if holds_messages(first) or (isinstance(first, list) and not columns):
            columns["messages"] = sharegpt
    return columns


def _refuse_total(sheet: Sheet, texts: list[Any]) -> None:
    """A spreadsheet's last row may sum the others, and would pass for one more item."""
    if not _TOTAL.fullmatch(str(texts[-1])):
        return
    for cells in (x for x in sheet.columns.values() if isinstance(x, Cells) and x[-1]):
        try:
            *above, last = (float(cell or 0) for cell in cells)
        except ValueError:
            continue
        if len(above) > 1 and last and math.isclose(sum(above), last, rel_tol=1e-3):
            cause = "this row sums the others. Delete it or, if it is an item, move it up."
            raise sheet.error(len(sheet) - 1, cause)


def _text(value: Any) -> str | None:
    if isinstance(value, list) and holds_messages(value):
        raise RowError("the prompt is a list of messages. Name its column with --prompt-column.")
    return None if is_missing(value) else as_text(value, "the question or prompt")


def _chat_columns(sheet: Sheet, template: str) -> None:
    """Keep what a chat template takes beside the messages as text, which a table cannot change."""
    for name, other in CHAT_COLUMNS.items():
        found = sheet.find(name, other)
        if found and f"{{{found}}}" not in template:
            sheet.put(name, sheet.each(partial(_for_chat, json_text, sheet), sheet.take(found)))


def _for_chat(read: Callable[..., Any], sheet: Sheet, value: Any) -> Any:
    try:
        return None if is_missing(value) else read(value, null_filled=sheet.null_filled)
    except ModelError as error:
        raise RowError(str(error)) from None
    except RecursionError:
        raise RowError("a conversation nests too deep.") from None


def _ids(value: Any) -> list[int] | None:
    if is_missing(value):
        return None
    ids = as_list(value, "input_ids")
    kinds = set(map(type, ids))
    whole = bool not in kinds and all(issubclass(kind, Integral) for kind in kinds)
    if not (ids and whole and min(ids) >= 0 and max(ids) < 2**31):
        raise RowError(f"input_ids must be token ids, 0 or more, not {excerpt(value)}.")
    return ids


def _mask(ids: list[int] | None, value: Any, attention: Any) -> list[bool] | None:
    if not is_missing(attention) and 0 in as_list(attention, "attention_mask"):
        raise RowError("attention_mask shows that input_ids are padded. Remove the padding.")
    if ids is None or is_missing(value):
        return None
    mask = as_list(value, "the mask")
    if len(mask) != len(ids) or mask.count(0) + mask.count(1) != len(mask):
        raise RowError(f"the mask must have a 0 or 1 for each of the {len(ids)} tokens.")
    return list(map(bool, mask))


def _answers(sheet: Sheet, choices: list[Any], settings: DataSettings) -> None:
    name = sheet.find("answer", "answerKey", "answer_key", "correct_answer")
    if settings.answer_column:
        name = sheet.require(settings.answer_column, why=" for --answer-column")
    answers = sheet.values(name)
    given = [answer for answer in answers if not is_missing(answer)]
    whole = all(isinstance(answer, Integral) and not isinstance(answer, bool) for answer in given)
    if any(choices):
        if _are_withheld(given, choices):
            answers = [None] * len(sheet)
        # Integers are indices from 0 in Python, as in `store.items`, and in the hub's MMLU schema.
        hub_mmlu = sheet.columns.keys() == {"question", "subject", "answer"}  # less its choices
        kind = settings.answer_kind or (
            "index0" if whole and (hub_mmlu or not sheet.path) else None
        )
        answers = settle_answers(sheet, with_gaps(sheet, answers, settings), choices, kind)
        if name is None:
            _suggest_answers(sheet, choices)
    elif whole and all(0 <= answer < 2**31 for answer in given):
        answers = [None if is_missing(answer) else answer for answer in answers]
    elif settings.answer_column:
        raise InputError(
            f"--answer-column picks one of an item's choices, and {sheet.name} has none. Give them "
            f"with --choices-columns or --choices, or omit it: {name!r} is kept as it is."
        )
    elif settings.format != "text" and all(re.fullmatch("[A-H]", str(x)) for x in given):
        raise InputError(
            f"{sheet.name} has letters as answers but no choices. Name them with "
            f"--choices-columns, or pass --format text.\n{sheet.listing()}"
        )
    else:
        answers, name = [None] * len(sheet), None  # free text: `put` keeps it as input_answer
    if name and column_key(name) != "label":
        sheet.take(name)
    sheet.put("answer", answers)


def _are_withheld(answers: list[Any], choices: list[Any]) -> bool:
    mark = str(answers[0]) if answers else None
    if mark not in _WITHHELD or any(str(answer) != mark for answer in answers):
        return False
    return not all(mark in own for own in choices if own)


def _suggest_answers(sheet: Sheet, choices: list[Any]) -> None:
    """Items need no answers, so a column of them under another name would go unnoticed."""
    for name in filter(_ANSWER_LIKE.search, sheet.columns):
        first = zip(sheet.values(name)[:100], choices, strict=False)
        fits = [readings(str(value), own) for value, own in first if own and not is_missing(value)]
        if fits and all(fits):
            advice = "If it holds the right answers, name it with --answer-column."
            log.warning("%r has no column named answer, but has %r. %s", sheet.name, name, advice)
            return
