"""Pairs of prompts, from a user's data or from a column of a store's items."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tailrace.engine.model import Model
from tailrace.engine.prompts import Encoded, PromptEncoder, is_one_prompt
from tailrace.engine.request import Ints
from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.core.items import FACT, answers
from tailrace.jobs.core.splits import related_groups
from tailrace.jobs.data.items import whole_sheets
from tailrace.jobs.data.settings import Data
from tailrace.jobs.data.sheet import RowError, Sheet, as_text, parsed
from tailrace.jobs.patching.donors import donor_prompts
from tailrace.jobs.patching.ioi_pairs import IOI_NAMES, ioi_rows
from tailrace.jobs.patching.metrics import PatchMetric
from tailrace.jobs.patching.pairs import PairSet, PromptPair
from tailrace.jobs.patching.queries import StoredQueries, encode_typed
from tailrace.jobs.patching.settings import (
    ABLATIONS,
    MetricName,
    PairSettings,
    Positions,
    PromptSettings,
)

_ANSWERS = ("answer", "wrong")
_COLUMNS = ("clean", "corrupted", *_ANSWERS, "answer_id", "wrong_id", FACT)


class ListedPairs(NamedTuple):
    """A user's pairs, with the metric that their columns settle."""

    pairs: PairSet
    metric: PatchMetric


def listed_pairs(
    model: Model,
    data: Data,
    settings: PairSettings,
    metric_name: MetricName | None,
    *,
    donor: str,
    patched: str | None = None,
    positions: Positions | None = None,
) -> ListedPairs:
    """Read the columns `clean`, `corrupted`, `answer` and, if it is there, `wrong`.

    The prompts are those of the column `patched`. By default that is `corrupted` if the `donor` is
    "clean", and otherwise `clean`. An ablation needs no second column.
    """
    sheets = whole_sheets(_or_built_in(model, data), settings, _COLUMNS)
    has_wrong = any(sheet.find("wrong", "wrong_id") for sheet in sheets)
    metric = PatchMetric.chosen(metric_name, has_wrong=has_wrong)
    patched = patched or ("corrupted" if donor == "clean" else "clean")
    source = patched if donor in ABLATIONS else donor
    prompts = {name: _prompts(sheets, name) for name in sorted({patched, source})}
    choices = [
        own
        for sheet in sheets
        for own in _choices(sheet, _prompts([sheet], patched), _ANSWERS[: metric.n_answers])
    ]
    encoded = {name: _encode(model, own, choices, settings, name) for name, own in prompts.items()}
    items = np.arange(len(choices))
    if settings.sample is not None:
        items = np.sort(np.random.default_rng(settings.seed).permutation(items)[: settings.sample])
    wanted, pairs = _parse_positions(positions), []
    for item in items.tolist():
        own, other = encoded[patched][item], encoded[source][item]
        scored = [np.array(answer) for answer in own.answers]
        pairs.append(_pair(item, np.array(own.ids), np.array(other.ids), scored, wanted))
    relating = {"prompt": list(map(str, prompts[patched]))}
    if any(sheet.has(FACT) for sheet in sheets):
        relating[FACT] = [text for sheet in sheets for text in sheet.texts(FACT)]
    return ListedPairs(PairSet(pairs, items, related_groups(pa.table(relating))[items]), metric)


def stored_pairs(
    model: Model,
    queries: StoredQueries,
    items: Ints,
    metric: PatchMetric,
    *,
    column: str | None,
    positions: Positions | None,
) -> PairSet:
    """Pair each item's prompt and right answer with the donor in `column`, or else with itself."""
    store, rows, wanted = queries.store, queries.rows, _parse_positions(positions)
    prompts, truth = [rows.prompts[item] for item in items.tolist()], answers(store.items)
    donors = prompts if column is None else donor_prompts(model, queries, column, items)
    pairs = []
    for item, prompt, donor in zip(items.tolist(), prompts, donors, strict=True):
        answer = rows.answers[rows.choices.span(item)[truth[item]]]
        pairs.append(_pair(item, prompt, donor, [answer][: metric.n_answers], wanted))
    return PairSet(pairs, items, related_groups(store.items)[items])


def _or_built_in(model: Model, data: Data) -> Data:
    """Return the rows that a built-in name stands for. A path that exists comes first."""
    if not (isinstance(data, str) and data in IOI_NAMES) or Path(data).exists():
        return data
    encoder = PromptEncoder(model.checkpoint)
    return ioi_rows(data, lambda text: len(encoder.continuation(text)))


def _prompts(sheets: Sequence[Sheet], name: str) -> list[Any]:
    """Return a column's cells: each the text as it was typed, messages or token ids."""

    def read(cell: Any) -> Any:
        return cell if isinstance(cell, list | tuple | Mapping) else as_text(cell, repr(name))

    return [x for sheet in sheets for x in sheet.each(read, sheet.values(sheet.require(name)))]


def _choices(sheet: Sheet, prompts: Sequence[Any], names: Sequence[str]) -> list[list[Any]]:
    """Return each row's answers, from the columns `names` or from those of their token ids."""
    columns = [_answers(sheet, prompts, name) for name in names]
    return [[column[row] for column in columns] for row in range(len(sheet))]


def _answers(sheet: Sheet, prompts: Sequence[Any], name: str) -> list[Any]:
    column = sheet.require(name, f"{name}_id")
    has_ids = column != sheet.find(name)

    def read(cell: Any, prompt: Any) -> Any:
        # A number is a text, as in "2 + 2 =" and 4, unless no text could follow the prompt.
        follows_ids = isinstance(cell, Integral) and not is_one_prompt(prompt)
        if has_ids or follows_ids or isinstance(cell, list | tuple):
            return _token_ids(cell, column)
        return as_text(cell, repr(name))

    return sheet.each(read, sheet.values(column), prompts)


def _token_ids(cell: Any, column: str) -> list[int]:
    value = int(cell) if isinstance(cell, str) and cell.strip().isdecimal() else parsed(cell)
    ids = list(value) if isinstance(value, list | tuple) else [value]
    if not all(type(token) is int and token >= 0 for token in ids):
        raise RowError(f"{column!r} must be a token id or a list of them, not {excerpt(cell)}.")
    return ids


def _encode(
    model: Model, prompts: list[Any], choices: list[list[Any]], settings: PromptSettings, name: str
) -> list[Encoded]:
    """Tokenise the prompts and their answers. Answers that are token ids may follow a text."""
    where = f"the {name} prompt of pair {{}}"
    kinds = {isinstance(choice, str) for own in choices for choice in own}
    if len(kinds) > 1:
        raise InputError("some answers are text and some are token ids. Give them all one way.")
    if kinds != {False}:
        return encode_typed(model, prompts, choices, settings, where)
    bare = encode_typed(model, prompts, [[]] * len(prompts), settings, where)
    return encode_typed(model, [each.ids for each in bare], choices, PromptSettings(), where)


def _pair(
    item: int, prompt: Ints, donor: Ints, scored: list[Ints], wanted: Ints | None
) -> PromptPair:
    if wanted is None:
        if len(prompt) != len(donor):
            raise InputError(
                f"item {item} has {len(prompt)} tokens and its donor has {len(donor)}, so they do "
                "not line up.\nMake them equal. `patch` can also count from the end, as in "
                "--positions=-3,-2,-1."
            )
        wanted = np.arange(len(prompt))
    shortest = min(len(prompt), len(donor))
    if not -shortest <= wanted.min() <= wanted.max() < shortest:
        raise InputError(f"the positions do not all lie within item {item}'s {shortest} tokens.")
    positions, sources = np.unique([wanted % len(prompt), wanted % len(donor)], axis=1)
    if len(set(positions)) < len(positions):
        raise InputError(
            f"two positions are one token of item {item}, but two of its donor. "
            "Count them all from one end."
        )
    return PromptPair(
        prompt=prompt, donor=donor, answers=scored, positions=positions, sources=sources
    )


def _parse_positions(positions: Positions | None) -> Ints | None:
    """Return their numbers, or None for all of them."""
    if positions is None or (isinstance(positions, str) and positions in ("all", "each")):
        return None
    try:
        if isinstance(positions, str):
            positions = [-1 if part == "last" else int(part) for part in positions.split(",")]
        numbers = np.atleast_1d(positions).astype(np.int64, casting="safe")
    except (ValueError, TypeError):
        numbers = np.empty(0, np.int64)
    if numbers.ndim != 1 or not len(numbers):
        raise InputError(
            f"positions is {positions!r}; use all, last, each, or numbers such as 3,4,-1."
        )
    return numbers
