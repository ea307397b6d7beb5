"""Which items a page holds: all that fit, or else the top ones and a random sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from tailrace.jobs.core.items import as_numbers, column, is_text
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.view.columns import ItemColumn, item_columns
from tailrace.jobs.view.transcripts import ItemTokens

# What takes about as long as one byte's share of a page, so that 20 MB take a few seconds.
READ_BYTES_PER_BYTE, FLOPS_PER_BYTE = 100, 10_000
_TOKEN_BYTES, _ITEM_BYTES = 13, 120
_CHUNK_ROWS, _CHUNK_BYTES = 64, 128 << 10  # the most that is read for one row of a site
_FEWEST_ITEMS = 40  # among which a page is shared, if they are too long to show whole
_MOST_CLASSES = 40


class RankedItems(NamedTuple):
    """Items that deserve a place, the most deserving first."""

    reason: str  # such as "with the highest score"
    items: Array
    weight: float = 1.0  # its share of the page, beside the other rankings


class RowCost(NamedTuple):
    """What showing one row takes."""

    page_bytes: float
    site_bytes: list[int]  # that are read at each site
    flops: float


@dataclass(frozen=True)
class ItemSelection:
    """The items of a page, in order of their claim to it, and how many tokens each may show."""

    items: Array
    sizes: Array
    tokens: ItemTokens  # of these items, and then of those that did not fit
    columns: list[ItemColumn]
    is_whole: bool  # whether all of every item fitted


def select(
    store: Store, order: Array, n_rows: Array, cost: RowCost, budget: float, *, with_text: bool
) -> ItemSelection:
    """As many of the first items of `order` as fit in `budget` bytes. Each has `n_rows` rows."""
    tokens = ItemTokens(store, store.read_tokens(order))
    columns = item_columns(store, order, with_text=with_text)
    lengths = np.maximum(tokens.lengths + n_rows * bool(store.identity.get("pool")), n_rows)
    fixed = sum((each.sizes for each in columns), np.full(len(order), float(_ITEM_BYTES)))
    apart = 1 - len(order) / store.n_items  # the share of chunks that no other item needs
    chunks = sum(min(_CHUNK_ROWS * size, _CHUNK_BYTES) for size in cost.site_bytes)
    reading = sum(cost.site_bytes) / READ_BYTES_PER_BYTE
    per_row = max(cost.page_bytes, reading, cost.flops / FLOPS_PER_BYTE)
    # Showing fewer of an item's tokens saves nothing on its first row, or on its columns.
    fixed += np.maximum(per_row, apart * chunks / READ_BYTES_PER_BYTE)
    costs = lengths * _TOKEN_BYTES + (n_rows - 1) * per_row
    shares = np.ones(len(order))
    if not (is_whole := bool((costs + fixed).sum() <= budget)):
        shares = np.minimum(1, 0.9 * budget / min(len(order), _FEWEST_ITEMS) / costs)
    n = max(1, int((costs * shares + fixed).cumsum().searchsorted(budget, "right")))
    sizes = np.ceil(lengths * shares).astype(np.int64)
    return ItemSelection(order[:n], sizes[:n], tokens, columns, is_whole)


def interleave(named: Array, rankings: Sequence[RankedItems], most: int) -> Array:
    """The `named` items, and then the rankings' in turn by their weights, each item once."""
    turns = [(np.arange(len(each.items)) + 0.5) / each.weight for each in rankings]
    merged = np.concatenate([each.items for each in rankings])
    order = np.append(named, merged[np.concatenate(turns).argsort(kind="stable")])
    return first_of_each(order)[:most]


def first_of_each(items: Array) -> Array:
    """These items in their order, without their repeats."""
    return np.asarray(items[np.sort(np.unique(items, return_index=True)[1])])


def n_shown(ranking: RankedItems, shown: Array) -> int:
    """How many of a ranking's first items are all among those `shown`."""
    return int(np.append(np.isin(ranking.items, shown), False).argmin())


def ends(name: str, values: Array, most: int) -> list[RankedItems]:
    """The items with the highest and with the lowest of `values` [items], which may be NaN."""
    known = np.flatnonzero(~np.isnan(values))

    def least(keys: Array) -> Array:
        some = np.argpartition(keys, most)[:most] if most < len(keys) else np.arange(len(keys))
        return np.asarray(known[some[np.lexsort([some, keys[some]])]])

    return [
        RankedItems(f"with the highest {name}", least(-values[known])),
        RankedItems(f"with the lowest {name}", least(values[known]), 0.4),
    ]


def by_label(store: Store, name: str, shuffled: Array, most: int) -> list[RankedItems]:
    """Some of each class of a column, so that a rare one is there, or else its two ends.

    `shuffled` has all the items that can be shown, in a random order.
    """
    values = column(store.read_items(columns=[name]), name, "label")
    encoded = pc.dictionary_encode(values)
    numbers = None if is_text(values) else as_numbers(values)
    if numbers is not None and len(encoded.dictionary) > _MOST_CLASSES:
        showable = np.full(len(numbers), np.nan)
        showable[shuffled] = numbers[shuffled]
        return ends(name, showable, most)
    classes = encoded.indices.fill_null(-1).to_numpy()[shuffled]
    order = classes.argsort(kind="stable")
    turns = np.arange(len(order)) - classes[order].searchsorted(classes[order])
    early = turns < most
    items = shuffled[order[early][turns[early].argsort(kind="stable")]]
    return [RankedItems(f"taken evenly from the classes of {name}", items[:most], 0.3)]
