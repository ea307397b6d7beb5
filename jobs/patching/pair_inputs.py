"""Pairs of prompts, from a user's data or from a column of a store's items."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tailrace.engine.model import Model
from tailrace.engine.request import Ints
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import FACT, answers
from tailrace.jobs.core.splits import related_groups
from tailrace.jobs.data.items import read_typed
from tailrace.jobs.patching.donors import donor_prompts
from tailrace.jobs.patching.pairs import PromptPair
from tailrace.jobs.patching.queries import StoredQueries, encode_typed
from tailrace.jobs.patching.settings import PatchSettings, Positions


class PairSet(NamedTuple):
    """The pairs to patch. Each field has an entry for each."""

    pairs: list[PromptPair]
    items: Ints  # their numbers, ascending
    clusters: Ints  # equal for related pairs, which intervals resample together


def listed_pairs(model: Model, settings: PatchSettings) -> PairSet:
    """Read the columns `clean`, `corrupted`, `answer` and, if it is there, `wrong`."""
    texts = read_typed(settings.pairs, ["clean", "corrupted", "answer"], ["wrong", FACT], settings)
    choices = list(zip(*(texts[n] for n in ("answer", "wrong") if n in texts), strict=True))
    clean, corrupted = (
        encode_typed(model, texts[name], choices, settings, f"the {name} prompt of pair {{}}")
        for name in ("clean", "corrupted")
    )
    wanted = _parse_positions(settings.positions)
    pairs = [
        _pair(item, np.array(own.ids), np.array(donor.ids), [*map(np.array, own.answers)], wanted)
        for item, (own, donor) in enumerate(zip(corrupted, clean, strict=True))
    ]
    relating = {"prompt": texts["corrupted"]} | {n: texts[n] for n in texts.keys() & {FACT}}
    return PairSet(pairs, np.arange(len(pairs)), related_groups(pa.table(relating)))


def stored_pairs(
    model: Model, queries: StoredQueries, items: Ints, settings: PatchSettings
) -> PairSet:
    """Pair each item's prompt and right answer with the donor that its column names."""
    assert settings.donor is not None
    store, rows, wanted = queries.store, queries.rows, _parse_positions(settings.positions)
    donors, truth = donor_prompts(model, queries, settings.donor, items), answers(store.items)
    pairs = []
    for item, donor in zip(items.tolist(), donors, strict=True):
        answer = rows.answers[rows.choices.span(item)[truth[item]]]
        pairs.append(_pair(item, rows.prompts[item], donor, [answer], wanted))
    return PairSet(pairs, items, related_groups(store.items)[items])


def _pair(
    item: int, prompt: Ints, donor: Ints, scored: list[Ints], wanted: Ints | None
) -> PromptPair:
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
