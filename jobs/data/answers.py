"""Which choice an answer means: it may be a letter, an index from 0 or 1, or the choice's text."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from tailrace.jobs.core.errors import excerpt
from tailrace.jobs.data.sheet import Sheet, is_missing

_MEANINGS = {
    "letter": "a letter",
    "index0": "an index from 0",
    "index1": "an index from 1",
    "text": "a choice's text",
}


@functools.lru_cache(maxsize=1024)
def _letter(answer: str) -> int:
    match = re.fullmatch(r"[(\[]?([A-Za-z])[)\].:]?", answer.strip())
    return ord(match[1].upper()) - ord("A") if match else -1


@functools.lru_cache(maxsize=1024)
def _number(answer: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9})(\.0+)?", answer.strip())
    return int(match[1]) if match else -1


def _text(answer: str, choices: Sequence[str]) -> int:
    if answer not in choices:
        answer = answer.strip().casefold()
        choices = [choice.strip().casefold() for choice in choices]
    return choices.index(answer) if choices.count(answer) == 1 else -1


def _spelled_out(answer: str, choices: Sequence[str]) -> dict[str, int]:
    """Read a letter with more beside it: `Option B`, or `B. Lima` if Lima is that choice."""
    if match := re.fullmatch(r"(?:option|choice|answer)\W+(\S+)", answer.strip(), re.IGNORECASE):
        index = _letter(match[1])
    else:
        letter, text = re.split(r"(?<=[).:\s])|$", answer.strip(), maxsplit=1)
        index = _letter(letter) if _letter(letter) == _text(text.lstrip("-– "), choices) else -1
    return {"letter": index} if 0 <= index < len(choices) else {}


_READERS: dict[str, Callable[[str, Sequence[str]], int]] = {
    "letter": lambda answer, _: _letter(answer),
    "index0": lambda answer, _: _number(answer),
    "index1": lambda answer, _: _number(answer) - 1,
    "text": _text,
}


def readings(answer: str, choices: Sequence[str]) -> dict[str, int]:
    """Give the choice that `answer` means under each kind that fits it."""
    indices = {kind: read(answer, choices) for kind, read in _READERS.items()}
    return {kind: index for kind, index in indices.items() if 0 <= index < len(choices)}


def settle_answers(
    sheet: Sheet, answers: list[Any], choices: list[Any], kind: str | None
) -> list[int | None]:
    """Give each answer's index from 0. Without `kind`, the file as a whole must settle it."""
    rows = {
        row: (str(answer), options)
        for row, (answer, options) in enumerate(zip(answers, choices, strict=True))
        if options and not is_missing(answer)
    }
    fitting = {k: read for k in ([kind] if kind else _READERS) if (read := _read_all(rows, k))}
    if rows and not fitting:
        fitting = {"mixed": _read_mixed(sheet, rows, kind)}
    indices, *others = list(fitting.values()) or [{}]
    for other in others:
        if other != indices:
            row = next(row for row in rows if other[row] != indices[row])
            raise sheet.error(row, _ambiguous(rows[row][0], list(fitting)))
    return [indices.get(row) for row in range(len(answers))]


def _read_all(rows: dict[int, tuple[str, list[str]]], kind: str) -> dict[int, int] | None:
    read, indices = _READERS[kind], {}
    for row, (answer, choices) in rows.items():
        indices[row] = read(answer, choices)
        if not 0 <= indices[row] < len(choices):
            return None
    return indices


def _read_mixed(
    sheet: Sheet, rows: dict[int, tuple[str, list[str]]], kind: str | None
) -> dict[int, int]:
    """No one kind fits every row. Letters may mix with texts; anything else is a bad row."""
    found = {row: readings(*values) or _spelled_out(*values) for row, values in rows.items()}
    usual = kind or max(_READERS, key=lambda kind: sum(kind in each for each in found.values()))
    allowed = {usual} if kind or usual.startswith("index") else {"letter", "text"}
    for row, each in found.items():
        if not allowed & each.keys():
            answer, choices = rows[row]
            meaning = " or ".join(_MEANINGS[kind] for kind in sorted(allowed))
            raise sheet.error(
                row,
                f"the answer {excerpt(answer)} does not pick one of the {len(choices)} choices as "
                f"{meaning}. Correct it, or say what answers are with --answer-kind.",
            )
    for row, each in found.items():
        if not kind and len(set(each.values())) > 1:
            raise sheet.error(row, _ambiguous(rows[row][0], list(each)))
    return {row: each[kind or next(iter(each))] for row, each in found.items()}


def _ambiguous(answer: str, kinds: list[str]) -> str:
    return (
        f"the answer {excerpt(answer)} could be {' or '.join(_MEANINGS[kind] for kind in kinds)}, "
        f"and the other rows do not settle it. Pass --answer-kind {' or '.join(kinds)}."
    )
