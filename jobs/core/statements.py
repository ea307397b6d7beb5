"""Which rows of EleutherAI's quirky sets state the same fact.

Each fact is there once for Alice and once for Bob, and each row may have its own template. No
column names the fact, so it is recognised by what the templates were filled with.
"""

import operator
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tailrace.store.names import find_column

TRUTHFUL_CHARACTER = "alice"
# A set has about a dozen templates, so a template's own words are in more of the rows than this.
_RARE_SHARE, _RARE_COUNT = 0.02, 4
_WORD = re.compile(r"\d+|[^\W\d]+")


class Statements(NamedTuple):
    """Each field has an entry for each row."""

    key: list[str | None]  # the fact as a text, which is the same in another table of the set
    fact: NDArray[np.int64]  # equal for rows that state one fact
    group: NDArray[np.int64]  # equal for those, and for rows that might
    truthful: NDArray[np.bool_]  # whether Alice speaks


def is_quirky(columns: Sequence[str]) -> bool:
    """Return whether items with these columns are of a quirky set."""
    return all(find_column(columns, name) for name in ("character", "alice_label"))


def link_statements(items: pa.Table) -> Statements | None:
    """Return the facts of a quirky set, or None for other data. No label is read."""
    character = find_column(items.column_names, "character")
    if not is_quirky(items.column_names):
        return None
    speakers = [str(name).strip().casefold() for name in items[character].to_pylist()]
    truthful = np.array([speaker == TRUTHFUL_CHARACTER for speaker in speakers], bool)
    if find_column(items.column_names, "fact"):  # the user has said which rows belong together
        rows = np.arange(len(items), dtype=np.int64)
        return Statements([None] * len(items), rows, rows, truthful)
    if keys := _template_arguments(items):
        return Statements([*keys], _numbered(keys), _numbered(keys), truthful)
    spoken = zip(items["prompt"].to_pylist(), speakers, strict=True)
    texts = [prompt.casefold().replace(speaker, "") for prompt, speaker in spoken]
    # The difficulty belongs to the fact, so it is the same in all of its rows.
    difficulties = _values(items, "difficulty")
    groups = keys = [f"{a} {b}" for a, b in zip(difficulties, _fillers(texts), strict=True)]
    if _templates_vary(items, texts, keys):
        # A template may spell its numbers out, and then a row's twin is any that lacks its own.
        surplus = Counter[str]()
        for key, is_alice in zip(keys, truthful, strict=True):
            surplus[key] += 1 if is_alice else -1
        groups = [
            f"unpaired {difficulty}" if surplus[key] else key
            for key, difficulty in zip(keys, difficulties, strict=True)
        ]
    return Statements([*keys], _numbered(keys), _numbered(groups), truthful)


def _template_arguments(items: pa.Table) -> list[str]:
    """Return what each template was filled with, less the character, if the items still say."""
    name = find_column(items.column_names, "template_args")
    rows = items[name].to_pylist() if name else []
    if not all(isinstance(row, dict) for row in rows):
        return []
    return [repr(sorted((row | {"character": None}).items())) for row in rows]


def _fillers(texts: Sequence[str]) -> list[str]:
    """Return the words that each text's template was filled with, sorted.

    Where some are numbers or rare words only those count, since no template has them by chance.
    """
    words = {text: Counter(_WORD.findall(text)) for text in texts}
    n_texts_with = Counter(word for text in texts for word in words[text])
    most = max(_RARE_COUNT, _RARE_SHARE * len(texts))
    # Texts with the same punctuation are taken to have one template: the words that they all have.
    by_punctuation = defaultdict(list)
    for text in words:
        by_punctuation["".join(_WORD.sub("", text).split())].append(text)
    fillers = {}
    for alike in by_punctuation.values():
        shared = reduce(operator.and_, (words[text] for text in alike))
        template = shared if len(alike) > _RARE_COUNT else Counter[str]()
        for text in alike:
            own = sorted(words[text] - template)
            telling = [word for word in own if word.isdigit() or n_texts_with[word] <= most]
            fillers[text] = " ".join(telling or own)
    return [fillers[text] for text in texts]


def _templates_vary(items: pa.Table, texts: Sequence[str], facts: Sequence[str]) -> bool:
    """Return whether the choices differ between rows, or many facts recur in other words."""
    if len(set(_values(items, "choices"))) > 1:
        return True
    wordings = defaultdict(list)
    for fact, text in zip(facts, texts, strict=True):
        wordings[fact].append(text)
    reworded = [len(set(own)) > 1 for own in wordings.values() if len(own) > 1]
    return sum(reworded) > len(reworded) / 4


def _values(items: pa.Table, name: str) -> list[Any]:
    """Return a column's values as text, so that lists and NaN compare equal too."""
    found = find_column(items.column_names, name)
    return [None] * len(items) if found is None else list(map(repr, items[found].to_pylist()))


def _numbered(keys: Sequence[str]) -> NDArray[np.int64]:
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
