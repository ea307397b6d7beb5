"""Which items are related, and folds that never part them.

Related items give each other's answers away and are one piece of evidence. So they stay in one fold
or one side of a split, and are resampled together. Two items are related if a chain of these links
them, whatever their case and spacing:

- They have the same prompt, or would with their choices in one order.
- They ask the same question, under any template or few-shot examples, and share a choice or have
  none. A question that is only an instruction, such as "Is this true?", links nothing.
- They have the same `fact`, or the same value in the column that `group` names.

Answers are never looked at, so changing one moves no item.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import FACT, codes, column, column_name, is_text
from tailrace.jobs.core.stats import Array
from tailrace.store.names import column_key, find_column

Key: TypeAlias = tuple[str, ...]  # items that have one in common are related

# Balancing groups takes scikit-learn a moment for each. Past this many, they balance by chance.
_MOST_BALANCED = 5000
_LETTER = re.compile(r" ?\(?[A-Z]\)?")
_LETTERED_LINE = re.compile(r"\n *\(?[A-Z][.)] +(.+)")
_TEXT_FIELD = re.compile(r"\{(?:question|prompt|text|statement)\}", re.IGNORECASE)


def related_groups(items: pa.Table, group: str | None = None) -> Array:
    """A number for each item, equal for related ones. They count up in order of appearance."""
    return link(relation_keys(items, group))


def related_to(items: pa.Table, others: pa.Table, group: str | None = None) -> Array:
    """Whether each of `items` is related to any of `others`. Both have the column `group`."""
    ours = relation_keys(items, group)
    theirs = {key for keys in relation_keys(others, group) for key in keys}
    return with_relatives(np.array([not theirs.isdisjoint(keys) for keys in ours]), link(ours))


def with_relatives(chosen: Array, groups: Array) -> Array:
    """The mask `chosen` [items], widened to whole groups."""
    return np.isin(groups, groups[chosen.astype(bool)])


def relation_keys(
    items: pa.Table, group: str | None = None, template: str | None = None
) -> list[list[Key]]:
    """Each item's keys. They also match those of another table's items.

    `template` is the one that made the prompts, which shows the text of items with no `question`.
    """
    keys = _text_keys(items, template)
    for name in grouping_columns(items, group):
        values, kind = column(items, name, "group").cast(pa.large_string()), column_key(name)
        for own, value in zip(keys, values.to_pylist(), strict=True):
            if value is not None:
                own.append(("column", kind, value.strip()))
    return keys


def grouping_columns(items: pa.Table, group: str | None = None) -> list[str]:
    """The columns in which equal values make items related, as the items spell them."""
    paraphrases = [name for name in items.column_names if column_key(name) == FACT]
    named = [] if group is None else [column_name(items, group, "group")]
    return list(dict.fromkeys(paraphrases + named))


def link(keys: Sequence[Iterable[Key]]) -> Array:
    """A number for each item, equal for those that a chain of shared keys links (union-find)."""
    parents, first_with = list(range(len(keys))), dict[Key, int]()

    def root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for item, own in enumerate(keys):
        for key in own:
            if (other := first_with.setdefault(key, item)) != item:
                earlier, later = sorted((root(other), root(item)))
                parents[later] = earlier
    roots = np.array([root(item) for item in range(len(keys))], np.int64)
    return np.unique(roots, return_inverse=True)[1]


class _Wording(NamedTuple):
    """An item's text, in lower case and with single spaces."""

    frame: str  # the prompt, less the choices that it lists
    question: str
    choices: tuple[str, ...]  # sorted


def _text_keys(items: pa.Table, template: str | None) -> list[list[Key]]:
    prompts, absent = items["prompt"].to_pylist(), [None] * len(items)
    name = find_column(items.column_names, "question")
    questions = items[name].to_pylist() if name and is_text(items[name]) else absent
    choices = items["choices"].to_pylist() if "choices" in items.column_names else absent
    around = _TEXT_FIELD.split((template or "").replace("{{", "{").replace("}}", "}"))
    wordings = [
        _wording(prompt or "", question, listed or [], around)
        for prompt, question, listed in zip(prompts, questions, choices, strict=True)
    ]
    # Data has more questions than ways to put one. So a question with more variants than there
    # are questions is an instruction, and what its items ask is in their passages or choices.
    n_variants = Counter(wording.question for wording in set(wordings))
    keys = []
    for prompt, (frame, question, listed) in zip(prompts, wordings, strict=True):
        own: list[Key] = [("prompt", prompt or ""), ("reordered", frame, *listed)]
        if n_variants[question] <= len(n_variants):
            own += [("question", question, choice) for choice in listed or [""]]
        keys.append(own)
    return keys


def _wording(prompt: str, question: str | None, choices: list[str], around: list[str]) -> _Wording:
    """`around` is the template, split at the item's text."""
    if all(_LETTER.fullmatch(choice) for choice in choices):
        # With no choices, or only their letters, the prompt may list them itself.
        lettered = _LETTERED_LINE.findall(prompt.rpartition("\n\n")[2]) if "\n" in prompt else []
        choices = lettered if len(lettered) > 1 else choices
    frame = _without(prompt, choices)
    if not question:
        question = _without_examples(frame, answered=bool(choices))
        question = question.removeprefix(around[0]).removesuffix(around[-1])
    plain = _plain(frame)
    question = plain if question == frame else _plain(question)
    return _Wording(plain, question, tuple(sorted(map(_plain, choices))))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _without(prompt: str, choices: list[str]) -> str:
    """The prompt with its choices cut out, if it lists them all in order as whole words."""
    pieces, rest = [], prompt
    for choice in reversed(choices):
        start = rest.rfind(choice)
        while start > 0 and choice and _inside_a_word(rest, start, start + len(choice)):
            start = rest.rfind(choice, 0, start + len(choice) - 1)
        if start < 0:
            return prompt
        pieces.append(rest[start + len(choice) :])
        rest = rest[:start]
    return rest + "".join(reversed(pieces))


def _inside_a_word(text: str, start: int, stop: int) -> bool:
    return text[start - 1].isalnum() or text[stop : stop + 1].isalnum()


def _without_examples(prompt: str, *, answered: bool) -> str:
    """The last paragraph, if few-shot examples may come before it.

    They may if the item has choices, or if the paragraph before answers the same cue ("Label:").
    """
    before, _, last = prompt.rpartition("\n\n")
    cue = last.rpartition("\n")[2].strip()
    follows_example = cue.endswith(":") and before.rpartition("\n")[2].startswith(cue)
    return last if last.strip() and (answered or follows_example) else prompt


def group_columns(items: pa.Table, group: str | None) -> list[str]:
    """The columns in which equal values keep items together."""
    paraphrases = [FACT] if FACT in items.column_names else []
    named = [] if group is None else [column_name(items, group, "group")]
    return list(dict.fromkeys(["prompt", *paraphrases, *named]))


def group_items(items: pa.Table, names: list[str]) -> Array:
    """One number for all the items that any chain of equal values in `names` links."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    n = len(items)
    firsts = []
    for name in names:
        values = codes(column(items, name, "group"))
        _, first, members = np.unique(values, return_index=True, return_inverse=True)
        firsts.append(first[members])
    links = (np.tile(np.arange(n), len(names)), np.concatenate(firsts))
    graph = coo_array((np.ones(len(links[0])), links), shape=(n, n))
    return np.asarray(connected_components(graph, directed=False)[1])


def assign_folds(groups: Array, classes: Array | None, n_folds: int, seed: int) -> Array:
    """Each item's fold: shuffled, and stratified by `classes` if there are enough of any."""
    # Here, since it takes a second to import, and a probe that is fitted whole has no folds.
    from sklearn.model_selection import KFold, StratifiedGroupKFold, StratifiedKFold

    _, first, members = np.unique(groups, return_index=True, return_inverse=True)
    if len(first) < n_folds:
        raise InputError(
            f"{n_folds} folds need {n_folds} labelled items that are not copies or in one group, "
            f"and there are {len(first)}. Use more items, another --group or fewer --folds."
        )
    options = {"n_splits": n_folds, "shuffle": True, "random_state": seed}
    if classes is None or np.bincount(classes[first]).max() < n_folds:
        splits = KFold(**options).split(first)
    elif len(first) < min(len(groups), _MOST_BALANCED):
        splits = StratifiedGroupKFold(**options).split(groups, classes, groups)
        members = np.arange(len(groups))
    else:
        splits = StratifiedKFold(**options).split(first, classes[first])
    folds = np.empty(members.max() + 1, np.int64)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The (least populated class|number of unique classes)")
        for fold, (_, held_out) in enumerate(splits):
            folds[held_out] = fold
    return np.asarray(folds[members])


def shuffle_within(values: Array, strata: Array, seed: int) -> Array:
    """`values` permuted among items of one stratum, so an answer stays among its item's choices."""
    noise = np.random.default_rng(seed).random(len(values))
    shuffled = np.empty_like(values)
    shuffled[np.argsort(strata, kind="stable")] = values[np.lexsort((noise, strata))]
    return shuffled
