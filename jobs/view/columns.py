"""The items' columns, as a page shows, ranks and filters by them."""

import json
import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.jobs.core.items import column, padded
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store

# The tokens show these.
_IN_TOKENS = {
    "prompt",
    "messages",
    "input_ids",
    "mask",
    "completion",
    "completion_ids",
    "log_probs",
}
_MOST_CHARACTERS = 400
_MOST_TEXT = 4000  # characters of a prompt or a completion, where its tokens have no text
_EXACT = 2**53  # the largest whole number that a script holds exactly


class ItemColumn(NamedTuple):
    """A value for each of some items: all numbers or all texts, with None where there is none."""

    name: str
    values: list[Any]

    @property
    def sizes(self) -> Array:
        """The bytes that each value takes in the page."""
        return np.array([len(json.dumps(value)) + 1 for value in self.values])


def flags(name: str, values: Array) -> ItemColumn:
    """A column of true and false."""
    return ItemColumn(name, list(map(json.dumps, values.tolist())))


def item_columns(store: Store, items: Array, *, with_text: bool) -> list[ItemColumn]:
    """The columns that have any value. `with_text` adds the prompts and the completions."""
    texts = [name for name in ("prompt", "completion") if with_text and name in store.columns]
    names = [name for name in store.columns if name not in _IN_TOKENS]
    table = store.read_items(items, texts + names)
    found = [
        ItemColumn(name, _plain(table, name, _MOST_TEXT if name in texts else _MOST_CHARACTERS))
        for name in table.column_names
        if table[name].null_count < len(table)
    ]
    return found + _own_answers(store, items, table)


def _plain(table: pa.Table, name: str, limit: int) -> list[Any]:
    is_nested = pa.types.is_nested(table[name].type)
    values = (table[name] if is_nested else column(table, name, "a page")).to_pylist()
    if all(value is None or _is_exact(value) for value in values):
        return list(values)

    def text(value: Any) -> str:
        plain = isinstance(value, str)
        whole: str = value if plain else json.dumps(value, ensure_ascii=False, default=str)
        return whole if len(whole) <= limit else f"{whole[:limit]}…"

    return [None if value is None else text(value) for value in values]


def _is_exact(value: Any) -> bool:
    return (
        math.isfinite(value) if type(value) is float else type(value) is int and abs(value) < _EXACT
    )


def _own_answers(store: Store, items: Array, table: pa.Table) -> list[ItemColumn]:
    """The choice that the model scores highest, and whether it is right."""
    results = store.find_row_results("scores")
    if "choices" not in table.column_names or not (results and results.complete):
        return []
    scores = store.scores()
    scores = scores.filter(np.isin(scores["item"], items))
    scores = scores.filter(np.asarray(pc.list_value_length(scores["scores"]).fill_null(0)) > 0)
    if not len(scores):
        return []
    best = padded(scores["scores"], -np.inf).argmax(1).tolist()
    by_item = dict(zip(scores["item"].to_pylist(), best, strict=True))
    picks = [by_item.get(item) for item in items.tolist()]
    right = [
        None if None in (pick, answer) else json.dumps(pick == answer)
        for pick, answer in zip(picks, table["answer"].to_pylist(), strict=True)
    ]
    found = [ItemColumn("the model's answer", picks), ItemColumn("the model is right", right)]
    return found if any(right) else found[:1]
