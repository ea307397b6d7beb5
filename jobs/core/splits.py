"""Folds that cannot leak: items that are the same, or say the same, are never split."""

import warnings

import numpy as np
import pyarrow as pa
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import FACT, codes, column, column_name
from tailrace.jobs.core.stats import Array

# Balancing groups takes scikit-learn a moment for each. Past this many, they balance by chance.
_MOST_BALANCED = 5000


def group_columns(items: pa.Table, group: str | None) -> list[str]:
    """The columns in which equal values keep items together."""
    paraphrases = [FACT] if FACT in items.column_names else []
    named = [] if group is None else [column_name(items, group, "group")]
    return list(dict.fromkeys(["prompt", *paraphrases, *named]))


def group_items(items: pa.Table, names: list[str]) -> Array:
    """One number for all the items that any chain of equal values in `names` links."""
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
