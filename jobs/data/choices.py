"""An item's choices: which columns hold them, and checking every row of those."""

import re
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.sheet import (
    BareNA,
    RowError,
    Sheet,
    as_list,
    as_text,
    is_missing,
    parsed,
)
from tailrace.store.names import column_key

_COLUMN = re.compile(r"((?:choice|option|answer|ending)_?)?([a-z]|[0-9]{1,2})")
_NUMBERS = [str(number) for number in range(100)]
_LETTERED = re.compile(r"\s*(?:\(([A-Z])\)|([A-Z])(?: ?\)|[.:]\s))\s*(\S.*)", re.I | re.DOTALL)
_GAP_MARKS = {"NA", "#N/A", "<NA>", "NaN", "nan", "NULL"}  # what programs write in an empty cell


def take_choices(sheet: Sheet, settings: DataSettings) -> list[list[str] | None]:
    """Remove the columns that hold choices, and give each row's."""
    names = [sheet.require(name, why=" for --choices-columns") for name in settings.choice_names]
    names = names or choice_columns(sheet)
    if settings.choices:
        if names:
            raise InputError(f"{sheet.name} has its own choices, in {names[0]!r}. Omit --choices.")
        return [settings.fixed_choices] * len(sheet)
    if len(names) <= 1:
        choices = sheet.each(_listed, sheet.take(*names))
    else:
        columns = [sheet.take(name) for name in names]
        choices = sheet.each(_spread, *(with_gaps(sheet, x, settings) for x in columns))
        if not settings.na:
            sheet.gap_marks = _last_gap_marks(choices, columns)
    # A prompt that is used as typed lists its choices itself, in the way that it likes.
    return _without_letters(choices) if "question" in sheet.columns else choices


def with_gaps(sheet: Sheet, values: list[Any], settings: DataSettings) -> list[Any]:
    """Read NA and the like in a column of choices or answers as the option `na` says."""
    if not settings.na:
        return values
    sheet.options_used.add("na")
    if settings.na == "text":
        return [str(value) if isinstance(value, BareNA) else value for value in values]
    return [None if str(value).strip() in _GAP_MARKS else value for value in values]


def choice_columns(sheet: Sheet) -> list[str]:
    """Find a column of lists, or columns such as A, B, C or choice_1, choice_2 in their order."""
    if listed := sheet.find("choices", "options"):
        return [listed]
    series: dict[str, dict[str, str]] = {}
    for name in sheet.columns:
        if match := _COLUMN.fullmatch(column_key(name).strip("()")):
            series.setdefault(match[1] or "", {})[match[2]] = name
    for prefix, columns in series.items():
        for labels in (ascii_lowercase, _NUMBERS, _NUMBERS[1:]):
            found = [columns[label] for label in takewhile(columns.__contains__, labels)]
            # Beside a plain text, `a` and `b` are as likely to be labels or operands.
            if len(found) > 1 and (prefix or sheet.find("question", "answer")):
                return found
    return []


def _spread(*cells: Any) -> list[str] | None:
    choices = list(cells)
    while choices and is_missing(choices[-1]):
        choices.pop()
    return _checked(choices)


def _listed(value: Any) -> list[str] | None:
    if type(value) is list:
        return _checked(value)
    if isinstance(value := parsed(value), dict):
        by_letter = {str(key).upper(): text for key, text in value.items() if text is not None}
        if "".join(sorted(by_letter)) == ascii_uppercase[: len(by_letter)]:
            value = [by_letter[letter] for letter in sorted(by_letter)]
    return None if is_missing(value) else _checked(as_list(value, "the choices"))


def _checked(choices: list[Any]) -> list[str] | None:
    if not choices:
        return None
    if not 2 <= len(choices) <= len(ascii_uppercase):
        raise RowError(f"an item needs 2 to 26 choices, and this one has {len(choices)}.")
    if set(map(type, choices)) == {str}:
        return choices
    return [as_text(x, f"choice {a}") for a, x in zip(ascii_uppercase, choices, strict=False)]


def _last_gap_marks(choices: list[Any], columns: list[list[Any]]) -> dict[int, str]:
    lasts = ((row, own[-1].strip()) for row, own in enumerate(choices) if own)
    marks = {row: last for row, last in lasts if last in _GAP_MARKS}
    # Where R has marked the gaps, an NA in quotes is a text.
    from_r = marks and any(isinstance(cell, BareNA) for column in columns for cell in column)
    return {} if from_r else marks


def refuse_gap_marks(sheets: list[Sheet]) -> None:
    """One NA is a choice like any other. Several, all last, are as likely to be empty cells."""
    marked = [(sheet, *place) for sheet in sheets for place in sheet.gap_marks.items()]
    for sheet, row, mark in marked:
        if len(marked) > 1 or sheet.columns["choices"][row][-2].strip() == mark:
            raise sheet.error(
                row,
                f"{mark} stands several times as a last choice. Pass --na missing if it means an "
                "empty cell, or --na text if it is a choice.",
            )


def _without_letters(choices: list[Any]) -> list[Any]:
    """Drop the letters from choices that all begin with their own, as A)5 and B)6 do."""
    bare = {}
    for row, own in enumerate(choices):
        if own and _LETTERED.fullmatch(own[0]):
            matches = [match for text in own if (match := _LETTERED.fullmatch(text))]
            if "".join(x[1] or x[2] for x in matches).upper() == ascii_uppercase[: len(own)]:
                bare[row] = [match[3] for match in matches]
    if 20 * len(bare) < len(choices):
        return choices  # a stray one, as MMLU has, stays as it was published
    if 2 * len(bare) <= len(choices):  # then "A. Smith" and "B. Jones" are names
        bare = {row: own for row, own in bare.items() if choices[row][0].lstrip()[1] != "."}
    return [bare.get(row, own) for row, own in enumerate(choices)]
