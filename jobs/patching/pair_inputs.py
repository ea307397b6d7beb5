"""Pairs of prompts, from a user's data or from a column of a store's items."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from tailrace.engine.model import Model
from tailrace.engine.request import Ints
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import answers
from tailrace.jobs.data.items import read_table
from tailrace.jobs.data.settings import Data
from tailrace.jobs.patching.pairs import Pair
from tailrace.jobs.patching.queries import StoredQueries, tokenize_texts
from tailrace.store.names import find_column

Positions: TypeAlias = str | int | Sequence[int] | None


def listed_pairs(model: Model, data: Data, positions: Positions) -> list[Pair]:
    """From the columns `clean`, `corrupted`, `answer` and, if it is there, `wrong`."""
    table = read_table(data)
    names = ["answer", "wrong"] if find_column(table.column_names, "wrong") else ["answer"]
    choices = list(zip(*(_texts(table, name) for name in names), strict=True))
    clean, corrupted = (
        tokenize_texts(model, _texts(table, name), choices, chat=False)
        for name in ("clean", "corrupted")
    )
    return [
        _pair(
            item,
            corrupted.prompts[item],
            clean.prompts[item],
            [corrupted.answers[i] for i in corrupted.choices.span(item)],
            positions,
        )
        for item in range(len(table))
    ]


def stored_pairs(
    model: Model, queries: StoredQueries, column: str, items: Ints, positions: Positions
) -> list[Pair]:
    """Each item's prompt and right answer, and as its donor the prompt in `column`."""
    store, rows = queries.store, queries.rows
    texts, truth = _texts(store.items, column, items), answers(store.items)
    chat = {name: store.provenance.get(name) for name in ("chat", "date")}
    donors = tokenize_texts(model, texts, None, **chat).prompts
    return [
        _pair(
            item,
            rows.prompts[item],
            donors[index],
            [rows.answers[rows.choices.span(item)[truth[item]]]],
            positions,
        )
        for index, item in enumerate(items.tolist())
    ]


def _texts(table: pa.Table, name: str, items: Ints | None = None) -> list[str]:
    if (found := find_column(table.column_names, name)) is None:
        raise InputError(
            f"patching needs a column {name!r}, and there are only {', '.join(table.column_names)}."
        )
    values, texts = table[found].to_pylist(), []
    for item in range(len(values)) if items is None else items.tolist():
        if not isinstance(values[item], str | int | float) or values[item] == "":
            raise InputError(f"item {item} has no text in the column {found!r}.")
        texts.append(str(values[item]))
    return texts


def _pair(item: int, prompt: Ints, donor: Ints, scored: list[Ints], positions: Positions) -> Pair:
    wanted = _parse(positions)
    if wanted is None:
        if len(prompt) != len(donor):
            raise InputError(
                f"item {item} has {len(prompt)} tokens and its donor has {len(donor)}, so they do "
                "not line up.\nMake them equal, or count from the end, as in --positions=-3,-2,-1."
            )
        wanted = np.arange(len(prompt))
    shortest = min(len(prompt), len(donor))
    if not -shortest <= wanted.min() <= wanted.max() < shortest:
        raise InputError(f"the positions do not all lie within item {item}'s {shortest} tokens.")
    own, firsts = np.unique(wanted % len(prompt), return_index=True)
    sources = wanted[firsts] % len(donor)
    return Pair(prompt=prompt, donor=donor, answers=scored, positions=own, sources=sources)


def _parse(positions: Positions) -> Ints | None:
    """None for all of them."""
    if positions is None or (isinstance(positions, str) and positions == "all"):
        return None
    try:
        if isinstance(positions, str):
            positions = [-1 if part == "last" else int(part) for part in positions.split(",")]
        numbers = np.atleast_1d(positions).astype(np.int64, casting="safe")
    except (ValueError, TypeError):
        numbers = np.empty(0, np.int64)
    if numbers.ndim != 1 or not len(numbers):
        raise InputError(f"positions is {positions!r}; use all, last, or numbers such as 3,4,-1.")
    return numbers
