"""Which items are related, and folds that never part them.

Related items give each other's answers away and are one piece of evidence. So they stay in one fold
or one side of a split, and are resampled together. Two items are related if a chain of these links
them, whatever their case and spacing:

- They have the same prompt, or would with their choices in one order.
- They ask the same question, under any template or few-shot examples, and share a choice or have
  none. A question that is only an instruction, such as "Is this true?", links nothing.
- They have the same `fact`, or the same value in the column that `group` names.
- They state one fact of EleutherAI's quirky sets.

Answers are never looked at, so changing one moves no item.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import FACT, column, column_name, column_names
from tailrace.jobs.core.statements import is_quirky, link_statements
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.wording import Keyed, hashed, wording_keys
from tailrace.kernels.hashing import digest
from tailrace.store.names import column_key

# Balancing groups takes scikit-learn a moment for each. Past this many, they balance by chance.
_MOST_BALANCED = 5000


def related_groups(items: pa.Table, group: str | None = None) -> Array:
    """A number for each item, equal for related ones. They count up in order of appearance."""
    return Relations.of(items, group).groups


def related_to(items: pa.Table, others: pa.Table, group: str | None = None) -> Array:
    """Whether each of `items` is related to any of `others`. Both have the column `group`."""
    return Relations.of(items, group).among(Relations.of(others, group).record())


def with_relatives(chosen: Array, groups: Array) -> Array:
    """A mask of the items that `chosen` selects, by a mask or by number, and of their groups."""
    return np.isin(groups, groups[chosen])


def grouping_columns(items: pa.Table | Store, group: str | None = None) -> list[str]:
    """The columns in which equal values make items related, as the items spell them."""
    paraphrases = [name for name in column_names(items) if column_key(name) == FACT]
    named = [] if group is None else [column_name(items, group, "group")]
    return list(dict.fromkeys(paraphrases + named))


@dataclass(frozen=True, eq=False)
class Relations:
    """Which of a table's items are related to each other, or to the items of another table."""

    items: pa.Table | Store  # a store's are read a segment at a time
    group: str | None
    template: str | None

    @classmethod
    def of(
        cls, items: pa.Table | Store, group: str | None = None, template: str | None = None
    ) -> Self:
        """`template` made the prompts. It shows the own text of items that have no `question`."""
        return cls(items, group and column_name(items, group, "group"), template)

    @classmethod
    def of_store(cls, store: Store, group: str | None = None) -> Self:
        """Those of a store's items, under the template that it was captured with."""
        return cls.of(store, group, store.provenance.get("template"))

    @cached_property
    def groups(self) -> Array:
        """A number for each item, equal for related ones."""
        n_items = self.items.n_items if isinstance(self.items, Store) else len(self.items)
        return _link(n_items, *self._find_keys(for_other_tables=False))

    @property
    def keys(self) -> list[int]:
        """Items with a key in common are related, also in different tables."""
        return list(self._keyed.keys.tolist())

    @property
    def owners(self) -> Array:
        """Each key's item."""
        return self._keyed.owners

    def record(self, chosen: Array | None = None) -> Array:
        """Hashes of the keys of the items numbered `chosen`, or of all, and of their relatives.

        Saved with what was fitted on those items, they tell `among` which others it has seen.
        """
        owners, hashes = self._keyed
        return np.unique(
            hashes if chosen is None else hashes[with_relatives(chosen, self.groups)[owners]]
        )

    def among(self, record: Array) -> Array:
        """Whether each item is related to any item in a `record`."""
        owners, hashes = self._keyed
        return with_relatives(owners[np.isin(hashes, record)], self.groups)

    @cached_property
    def _keyed(self) -> Keyed:
        return self._find_keys(for_other_tables=True)

    def _parts(self) -> Iterator[pa.Table]:
        if isinstance(self.items, Store):
            return (part.items for part in self.items.parts())
        return iter([self.items])

    def _columns(self, names: list[str]) -> pa.Table:
        return self.items.read_items(columns=names) if isinstance(self.items, Store) else self.items

    def _find_keys(self, *, for_other_tables: bool) -> Keyed:
        found = [wording_keys(self._parts, self.template, for_other_tables=for_other_tables)]
        for name in grouping_columns(self.items, self.group):
            values = column(self._columns([name]), name, "group").cast(pa.large_string())
            prefix, present = f"\0{column_key(name)}\0", values.drop_null().to_pylist()
            keys = hashed(prefix + value.strip().casefold() for value in present)
            found.append(Keyed(np.flatnonzero(values.is_valid()), keys))
        names = column_names(self.items)
        if is_quirky(names) and (pairs := list(_statement_keys(self._columns(names)))):
            owners, texts = zip(*pairs, strict=True)
            found.append(Keyed(np.array(owners, np.int64), hashed(texts)))
        return Keyed.join(found)


def _statement_keys(items: pa.Table) -> Iterator[tuple[int, str]]:
    """Item numbers with keys, for a quirky set."""
    if (statements := link_statements(items)) is None:
        return
    table = digest(items["prompt"].to_pylist())  # a group's number means nothing in another table
    for item, (group, fact) in enumerate(zip(statements.group, statements.key, strict=True)):
        yield item, f"\0statements\0{table}\0{group}"
        if fact is not None:
            yield item, f"\0statement\0{fact}"


def _link(n_items: int, owners: Array, keys: Array) -> Array:
    """A number for each item, equal for those that a chain of shared keys links."""
    _, first, numbers = np.unique(keys, return_index=True, return_inverse=True)
    firsts = owners[first][numbers]
    ends = np.stack([owners, firsts])[:, owners != firsts]
    # Connected components, without the time that SciPy takes to import: of two linked roots the
    # later one joins the earlier, until no link is left between roots.
    roots = np.arange(n_items)
    while (roots[ends[0]] != roots[ends[1]]).any():
        np.minimum.at(roots, roots[ends].max(0), roots[ends].min(0))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return np.unique(roots, return_inverse=True)[1]


def assign_folds(groups: Array, classes: Array | None, n_folds: int, seed: int) -> Array:
    """Each item's fold: shuffled, and stratified by `classes` if there are enough of any."""
    # Here, since it takes a second to import, and a probe that is fitted whole has no folds.
    from sklearn.model_selection import KFold, StratifiedGroupKFold, StratifiedKFold

    _, first, members = np.unique(groups, return_index=True, return_inverse=True)
    if len(first) < n_folds:
        raise InputError(
            f"{n_folds} folds need {n_folds} labelled items that are not related to each other, "
            f"and there are {len(first)}. Use more items, another --group or fewer --folds."
        )
    options = {"n_splits": n_folds, "shuffle": True, "random_state": seed}
    if classes is None or np.bincount(classes[first]).max() < n_folds:
        splits = KFold(**options).split(first)
    elif len(first) < min(len(groups), _MOST_BALANCED):
        splits = StratifiedGroupKFold(**options).split(groups, classes, groups)
        members = np.arange(len(groups))  # these splits are of items, and the others of groups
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
