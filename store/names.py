"""The one rule by which a column's name matches, in inputs, labels and options alike."""

import re
from collections.abc import Iterable


def column_key(name: str) -> str:
    """A column's name without the case, spaces and punctuation that people and R vary."""
    return "_".join(re.sub("[-.:]", " ", name.casefold()).split())


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """The spelling in `columns` of the first of `names` that is there."""
    columns = list(columns)
    for name in names:
        if name in columns:
            return name
        key = column_key(name)
        for column in columns:
            if column_key(column) == key:
                return column
    return None
