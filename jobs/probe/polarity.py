"""Which statements are affirmative and which are negated, as TTPD needs to know.

Swapping the two changes no score, so any column of two values will do.
"""

from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import column, column_name
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.store.labels import SOURCE_FILE
from tailrace.store.names import find_column

_NEGATED_FILES = "neg_"  # as Marks and Tegmark, and Bürger et al., name theirs


class Polarity(NamedTuple):
    """The polarity of some items, and a note on where it came from."""

    values: Array  # 0 or 1 for each
    note: str


def read_polarity(store: Store, name: str | None, items: Array) -> Polarity:
    """From the column `name`, or else `polarity`, or else the names of the items' data files."""
    if name is None and not find_column(store.columns, "polarity"):
        return _of_files(store, items)
    name = column_name(store, name or "polarity", "polarity")
    values = column(store.read_items(items, [name]), name, "polarity")
    if values.null_count:
        lacking = items[np.asarray(values.is_null())][0]
        raise InputError(
            f"item {lacking} has a label and no {name!r}. Give every statement its polarity."
        )
    if len(kinds := pc.unique(values).sort()) != 2:
        raise InputError(
            f"ttpd needs affirmative and negated statements, so {name!r} must have two values. "
            f"It has {kinds[:5].to_pylist()}."
        )
    codes = np.asarray(pc.index_in(values, kinds), np.int64)
    return Polarity(codes, f"Each statement's polarity is its {name!r}.")


def _of_files(store: Store, items: Array) -> Polarity:
    sources = np.array([source for part in store.parts() for source in _sources(part)])[items]
    files, own = np.unique(sources, return_inverse=True)
    names = np.array([PurePath(file).name for file in files])
    negated = np.char.startswith(np.char.lower(names), _NEGATED_FILES)
    if negated.all() or not negated.any():
        raise InputError(
            "ttpd needs both affirmative and negated statements, and each one's polarity.\n"
            "Give the items a column `polarity` of 1 and -1, or name such a column with "
            "--polarity: `store` will do for one store of each. Statements from a file named "
            f"{_NEGATED_FILES}… count as negated."
        )
    listed = ", ".join(dict.fromkeys(names[negated]))
    note = f"The statements of {listed} are taken as negated, and the others as affirmative."
    return Polarity((~negated[own]).astype(np.int64), note)


def _sources(part: Store) -> list[str]:
    """The data file of each item of one segment, or an empty text."""
    (segment,) = part.segments
    if SOURCE_FILE in segment.columns:
        return list(part.read_items(columns=[SOURCE_FILE])[SOURCE_FILE].fill_null("").to_pylist())
    return [(segment.note or segment.read_provenance()).get("data") or ""] * part.n_items
