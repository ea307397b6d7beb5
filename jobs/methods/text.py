"""A baseline that sees only the text: logistic regression on the tokens of prompts and choices.

It reads no activation, so whatever it gets right needs none of the model's knowledge.
"""

import math
from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import (
    AllowedLabels,
    Fitted,
    LabelledItems,
    Method,
    Task,
    in_batches,
)

C = 10.0  # rows of unit norm need a weaker penalty than standardised ones
_MULTIPLIER = 1_000_003  # above any vocabulary's size, so that pairs of tokens have distinct keys


class _Wording(NamedTuple):
    """What can be seen of some items. Each field has an entry for each of their choices."""

    own: list[Array]  # the keys of the choice's tokens and pairs of tokens
    crossed: list[Array]  # those of the prompt's, joined to the choice's whole text
    measures: Array  # [choice rows, 3]: its length, and how much and how often the prompt has it


class _Bag:
    """The TF-IDF of the keys that the training rows have. A row has each of its keys once."""

    def __init__(self, rows: list[Array]) -> None:
        self.keys, n_rows_with = np.unique(np.concatenate(rows), return_counts=True)
        self.idf = 1 + np.log((1 + len(rows)) / (1 + n_rows_with))

    def __call__(self, rows: list[Array]) -> sparse.csr_array:
        keys, row = np.concatenate(rows), np.repeat(np.arange(len(rows)), list(map(len, rows)))
        column = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        seen = self.keys[column] == keys
        entries = self.idf[column[seen]], np.array([row[seen], column[seen]], np.int32)
        return sparse.csr_array(normalize(sparse.csr_array(entries, (len(rows), len(self.keys)))))


class _Features:
    """Turns items into a row of numbers for each choice, in the training items' vocabulary."""

    def __init__(self, task: Task, training: Array) -> None:
        counts = Counter(_text_key(x) for item in training for x in _choices(task, item))
        self.wording = partial(_wording, task, {key for key, n in counts.items() if n > 1})
        seen = self.wording(training)
        self.own, self.crossed = _Bag(seen.own), _Bag(seen.crossed)
        spread = seen.measures.std(0) * np.sqrt(C)  # so that these are penalised as a probe's are
        self.spread = np.where(spread > 0, spread, np.inf)

    def __call__(self, items: Array) -> sparse.csr_array:
        seen = self.wording(items)
        measures = sparse.csr_array(seen.measures / self.spread)
        return sparse.hstack([self.own(seen.own), self.crossed(seen.crossed), measures], "csr")


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    known = labels.training
    features = _Features(task, known.items)
    batches = in_batches(np.arange(len(known)))
    pairs = sparse.vstack([_pairs(task, known[some], features) for some in batches], "csr")
    # The solver needs two classes. With no intercept, a pair counts the same turned round.
    signs = np.resize([1, -1], pairs.shape[0])
    pairs.data *= np.repeat(signs.astype(np.int8), np.diff(pairs.indptr))
    n_wrong = task.n_choices[known.items] - 1
    solver = LogisticRegression(C=C, fit_intercept=False, solver="liblinear", random_state=0)
    weights = solver.fit(pairs, signs, np.repeat(1 / n_wrong, n_wrong)).coef_[0]

    def score(items: Array) -> Array:
        logits = [features(some) @ weights for some in in_batches(items)]
        return task.by_item(items, np.concatenate(logits))

    return Fitted(score=score, labels=len(known))


def _pairs(task: Task, known: LabelledItems, features: _Features) -> sparse.csr_array:
    """Return each answer's features minus each wrong choice's, so what the two share cancels."""
    x, is_right = features(known.items), task.is_right(known)
    answer_rows = task.by_choice(known.items, np.flatnonzero(is_right))
    return x[answer_rows[~is_right]] - x[~is_right]


def _wording(task: Task, recurring: set[int], items: Array) -> _Wording:
    """Only the `recurring` choices are joined to the prompt, since no other could be learnt."""
    own, crossed, measures = [], [], []
    for item in items.tolist():
        prompt = task.queries.rows.prompts[item]
        prompt_keys = np.append(_keys(prompt), -1)  # the last stands for the choice's text alone
        for choice in _choices(task, item):
            own.append(_keys(choice))
            text = _text_key(choice)
            crossed.append((prompt_keys if text in recurring else prompt_keys[-1:]) ^ text)
            repeats = (prompt == choice[:, None]).sum(1).tolist()
            shared = 1 - repeats.count(0) / len(repeats)
            measures.append([math.log(len(repeats)), shared, math.log1p(min(repeats))])
    return _Wording(own, crossed, np.array(measures))


def _choices(task: Task, item: int) -> list[Array]:
    tokens = task.queries.rows
    return [tokens.answers[index] for index in tokens.choices.span(item)]


def _text_key(ids: Array) -> int:
    return hash(tuple(ids.tolist()))  # unlike a string's, this is the same in every process


def _keys(ids: Array) -> Array:
    """Return a number for each distinct token, and for each distinct pair of neighbours."""
    ids = ids.astype(np.int64)
    return np.union1d(ids, (ids[:-1] + 1) * _MULTIPLIER + ids[1:])


METHOD = Method(name="text", title="The text alone", fit=fit, order=5)
