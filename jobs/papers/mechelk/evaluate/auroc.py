"""AUROC for questions with choices: how well a method's margins tell right choices from wrong ones.

A choice's margin is its score less the best of its item's other choices. It is compared only with
like choices of other items, so a method that always favours "True" neither gains nor loses. With
two choices, this is the usual AUROC of the second one's margin.
"""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from tailrace.jobs.core.stats import Array, Ranking


class LikeChoices:
    """Some items' choices, in sets of like ones.

    Choices are alike if their items have equally many, and they stand at the same place. Where all
    the items offer the same texts, they are alike if they have the same text.
    """

    def __init__(self, choices: Sequence[Sequence[str]], truth: Array) -> None:
        self.truth, sizes = truth, np.array(list(map(len, choices)))
        same_texts = len({tuple(sorted(own)) for own in choices}) == 1
        self.sets: list[tuple[Array, Array]] = []  # each one's items, and their choices' places
        for size in np.unique(sizes):
            items = np.flatnonzero(sizes == size)
            places = np.tile(np.arange(size), (len(items), 1))
            if same_texts:
                places = np.argsort(np.array(choices), axis=1, kind="stable")
            self.sets += [(items, own) for own in places.T]

    def ranks(self, scores: Array) -> Array:
        """Return each margin's rank among its like, from 0 to 1, as [items, choices]."""
        margins, ranks = _margins(scores), np.zeros(scores.shape)
        for items, places in self.sets:
            ranks[items, places] = rankdata(margins[items, places]) / (len(items) + 1)
        return ranks

    def aurocs(self, scores: Sequence[Array], counts: Array) -> Array:
        """Return [resamples, methods], from each method's `scores` [items, choices].

        `counts` [resamples, items] says how often each item was drawn. The sets' AUROCs are
        averaged, each by the number of its right choices. With no set that has both right and
        wrong ones, the result is NaN.
        """
        margins = list(map(_margins, scores))
        sums, totals = np.zeros((len(counts), len(scores))), np.zeros((len(counts), 1))
        for items, places in self.sets:
            right, drawn = places == self.truth[items], counts[:, items].astype(np.int16)
            n_right = drawn[:, right].sum(1)
            weights = np.where(n_right < drawn.sum(1), n_right, 0)[:, None]
            if weights.any():
                found = [Ranking(own[items, places], right).auroc(drawn) for own in margins]
                sums += weights * np.nan_to_num(np.stack(found, 1))
                totals += weights
        return np.asarray(sums / np.where(totals > 0, totals, np.nan))


def _margins(scores: Array) -> Array:
    """Return each choice's score less the highest of the others', as [items, choices]."""
    second, first = np.sort(scores, 1)[:, -2:].T[:, :, None]
    return np.asarray(scores - np.where(scores == first, second, first))
