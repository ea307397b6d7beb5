"""A baseline that sees only the text: logistic regression on the tokens of prompts and choices.

It reads no activation, so whatever it gets right needs none of the model's knowledge.
"""

import math
from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression

from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import AllowedLabels, Fitted, Method, Task, in_batches

C = 10.0  # rows of unit norm need a weaker penalty than standardised ones
_MULTIPLIER = 1_000_003  # above any vocabulary's size, so that pairs of tokens have distinct keys


class _Wording(NamedTuple):
    """What can be seen of some items. Each field has an entry for each of their choices."""

    own: list[Array]  # the keys of the choice's tokens and pairs of tokens
    crossed: list[Array]  # those of the prompt's, joined to the choice's whole text
    measures: Array  # [choice rows, 3]: its length, and how much and how often the prompt has it


class _Bag:
    """The TF-IDF of the keys that the training rows have."""

    def __init__(self, rows: list[Array]) -> None:
        self.keys = np.unique(np.concatenate(rows))
        self.weighting = TfidfTransformer().fit(self._counts(rows))

    def __call__(self, rows: list[Array]) -> sparse.csr_array:
        return sparse.csr_array(self.weighting.transform(self._counts(rows)))

    def _counts(self, rows: list[Array]) -> sparse.csr_array:
        keys, row = np.concatenate(rows), np.repeat(np.arange(len(rows)), list(map(len, rows)))
        column = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        seen = self.keys[column] == keys
        places = row[seen].astype(np.int32), column[seen].astype(np.int32)
        return sparse.csr_array((np.ones(seen.sum()), places), shape=(len(rows), len(self.keys)))


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    known = labels.training
    counts = Counter(_text_key(x) for item in known.items for x in _choices(task, item))
    wording = partial(_wording, task, {key for key, count in counts.items() if count > 1})
    training = wording(known.items)
    own, crossed = _Bag(training.own), _Bag(training.crossed)
    spread = training.measures.std(0) * np.sqrt(C)  # so that these are penalised as a probe's are

    def features(seen: _Wording) -> sparse.csr_array:
        measures = sparse.csr_array(seen.measures / np.where(spread > 0, spread, np.inf))
        return sparse.hstack([own(seen.own), crossed(seen.crossed), measures], format="csr")

    # Each wrong choice is compared with its item's answer, so what the two share cancels.
    x, is_right = features(training), task.is_right(known)
    answer_row = task.by_choice(known.items, np.flatnonzero(is_right))
    ahead = x[answer_row[~is_right]] - x[~is_right]
    n_wrong = task.by_choice(known.items, task.n_choices[known.items] - 1)[~is_right]
    solver = LogisticRegression(C=C, fit_intercept=False, solver="liblinear", random_state=0)
    both_ways = sparse.vstack([ahead, -ahead], format="csr")
    solver.fit(both_ways, np.repeat([1, 0], len(n_wrong)), np.tile(0.5 / n_wrong, 2))

    def score(items: Array) -> Array:
        logits = [features(wording(some)) @ solver.coef_[0] for some in in_batches(items)]
        return task.by_item(items, np.concatenate(logits))

    return Fitted(score=score, labels=len(known))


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
