"""The filter on items: conditions such as `subject=law` or `difficulty<3`."""

import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import as_numbers, column, column_name, label_columns
from tailrace.jobs.core.option_types import listed
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.probe.settings import Where

_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(<=|>=|!=|==|=|<|>)\s*(.+?)\s*", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MOST_NAMED = 10


def kept_items(store: Store, where: Where | None) -> Array:
    """Whether each item meets every condition. Several `=` on one column are alternatives.

    An item that has no value in a column meets no condition on it.
    """
    kept = np.ones(store.n_items, bool)
    for (name, sign), wanted in _conditions(where).items():
        name = column_name(store, name, "where")
        values = column(store.read_items(columns=[name]), name, "where")
        kept &= np.asarray(values.is_valid()) & _meet(values, sign, wanted, name)
    if not kept.all() and not kept.any():
        raise InputError(f"no item of {store.path} meets {where!r}.")
    return kept


def kept_labels(store: Store, name: str, kept: Array) -> pa.Table:
    """The label's columns, with nulls for the items that are not kept."""
    labels = label_columns(store, name)
    return labels if kept.all() else labels.take(pa.array(np.arange(len(kept)), mask=~kept))


def filter_notes(kept: Array, where: Where | None) -> list[str]:
    """A note on how many items a filter kept."""
    return [f"{kept.sum():,} of {len(kept):,} items meet {where!r}."] if where else []


def _conditions(where: Where | None) -> dict[tuple[str, str], list[Any]]:
    """The values that each column is compared with, by the column and the sign."""
    conditions: dict[tuple[str, str], list[Any]] = defaultdict(list)
    if isinstance(where, Mapping):
        for name, wanted in where.items():
            plain = wanted.tolist() if hasattr(wanted, "tolist") else wanted
            several = isinstance(plain, Iterable) and not isinstance(plain, str)
            conditions[name, "="] += list(plain) if several else [plain]
        return conditions
    for text in listed(where):
        if not (match := _CONDITION.fullmatch(text)):
            raise InputError(
                f"the condition {text!r} is not understood. Write a column, one of = != < <= > >=, "
                "and a value, as in subject=law or difficulty<3."
            )
        name, sign, value = match.groups()
        conditions[name, sign.replace("==", "=")].append(value)
    return conditions


def _meet(values: pa.Array, sign: str, wanted: list[Any], name: str) -> Array:
    if sign in _ORDERS:
        numbers, bounds = as_numbers(values), as_numbers(pa.array(wanted))
        if numbers is None or bounds is None:
            raise InputError(f"{sign} compares numbers, and {name}{sign}{wanted[0]} has text.")
        return np.asarray(_ORDERS[sign](numbers[:, None], bounds).all(1))
    equal = np.zeros(len(values), bool)
    for each in wanted:
        equal |= _equal(values, each, name)
    return equal if sign == "=" else ~equal


def _equal(values: pa.Array, wanted: Any, name: str) -> Array:
    """Values match as text, since a command line has no types, and failing that as numbers."""
    text = str(wanted).lower() if pa.types.is_boolean(values.type) else str(wanted)
    equal = np.asarray(pc.equal(values.cast(pa.string()), text).fill_null(False))
    if not equal.any() and (numbers := as_numbers(values)) is not None:
        with suppress(TypeError, ValueError):
            equal = numbers == float(wanted)
    if not equal.any():  # a slip in a value would otherwise drop or keep items unnoticed
        known = pc.unique(values.drop_null())[:_MOST_NAMED].to_pylist()
        raise InputError(f"no item has {wanted!r} for {name!r}. Its values include {known}.")
    return equal
