"""Intervals and tests. Every interval in Tailrace is the percentile bootstrap defined here."""

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]

RESAMPLES, SEED, LEVEL = 2000, 42, 0.95
# Below this a percentile interval is too narrow to carry a claim: three hits of three give 1 to 1.
FEWEST_ITEMS = 30
_BLOCK_CELLS = 2**19
_FEWEST_RESAMPLES = 32  # in a block: each block is another pass over the items' values


class Interval(NamedTuple):
    """An estimate from `n` items. With no items, the three figures are NaN."""

    value: float
    low: float
    high: float
    n: int
    n_clusters: int | None = None  # if items were resampled together

    @property
    def reliable(self) -> bool:
        return (self.n_clusters or self.n) >= FEWEST_ITEMS

    def exceeds(self, bound: float = 0.0) -> bool:
        """Whether there are items enough, and the whole interval lies above `bound`."""
        return self.reliable and self.low > bound

    def falls_short(self, bound: float = 0.0) -> bool:
        return self.reliable and self.high < bound

    def text(self, spec: str = ".1%") -> str:
        if self.n == 0:
            return "no items"
        bounds = (
            f"{self.low:{spec}} to {self.high:{spec}}" if self.reliable else f"of only {self.n}"
        )
        return f"{self.value:{spec}} ({bounds})".replace("-", "−")


def bootstrap(
    statistic: Callable[[Array], Array], n: int, *, clusters: Array | None = None
) -> list[Interval]:
    """Intervals for the m figures of `statistic`, all from the same resamples of `n` > 0 items.

    `statistic` maps how often each item was drawn, [resamples, n], to [resamples, m]. It gives NaN
    where a figure is undefined. Items with one value of `clusters` are drawn together.
    """
    members = None if clusters is None else np.unique(clusters, return_inverse=True)[1]
    n_units = n if members is None else int(members.max()) + 1
    rng, block = np.random.default_rng(SEED), max(_FEWEST_RESAMPLES, _BLOCK_CELLS // n)
    figures = []
    with np.errstate(divide="ignore", invalid="ignore"):
        for start in range(0, RESAMPLES, block):
            counts = np.empty((min(block, RESAMPLES - start), n_units))
            for row in counts:
                row[:] = np.bincount(rng.integers(n_units, size=n_units), minlength=n_units)
            figures.append(statistic(counts if members is None else counts.take(members, 1)))
        values = statistic(np.ones((1, n)))[0]
    columns = zip(values, np.concatenate(figures).T, strict=True)
    sizes = n, None if members is None else n_units
    return [Interval(float(value), *_percentiles(column), *sizes) for value, column in columns]


def _percentiles(figures: Array) -> tuple[float, float]:
    defined = figures[np.isfinite(figures)]
    if len(defined) == 0:
        return np.nan, np.nan
    low, high = np.quantile(defined, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return float(low), float(high)


def mean_intervals(values: ArrayLike, *, clusters: Array | None = None) -> list[Interval]:
    """The mean of each row of `values` [m, items]. A row of differences gives a paired interval."""
    rows = np.asarray(values, dtype=np.float64)
    if rows.shape[1] == 0:
        return [Interval(np.nan, np.nan, np.nan, 0)] * len(rows)
    return bootstrap(
        lambda counts: counts @ rows.T / counts.sum(1, keepdims=True),
        rows.shape[1],
        clusters=clusters,
    )


def mean_interval(values: ArrayLike, *, clusters: Array | None = None) -> Interval:
    """The mean of `values` [items]; of booleans, an accuracy."""
    return mean_intervals(np.asarray(values)[None], clusters=clusters)[0]


def detection_intervals(
    scores: Array, positive: Array, *, false_positives: float = 0.01, clusters: Array | None = None
) -> list[Interval]:
    """AUROC, and the best recall of any threshold that lets in at most `false_positives`.

    `scores` are [items], or [m, items] for those two figures of each row in turn.
    """
    each = [_Ranking(row, positive.astype(bool)) for row in np.atleast_2d(scores)]

    def statistic(counts: Array) -> Array:
        # A resample at a time, and in small integers, its counts stay in the processor's cache.
        drawn = counts.astype(np.int16)
        return np.array([[x for r in each for x in r.rates(own, false_positives)] for own in drawn])

    return bootstrap(statistic, len(positive), clusters=clusters)


class _Ranking:
    """Items from the highest score down, which no resample changes."""

    def __init__(self, scores: Array, positive: Array) -> None:
        order = np.argsort(-scores, kind="stable")
        self.yes, self.no = order[positive[order]], order[~positive[order]]
        # How many negatives score at least as much as each positive, and how many more than it.
        self.level = np.searchsorted(-scores[self.no], -scores[self.yes], "right")
        above = np.searchsorted(-scores[self.no], -scores[self.yes], "left")
        self.tied = np.flatnonzero(above != self.level)
        self.above_tied = above[self.tied]

    def rates(self, counts: Array, false_positives: float) -> tuple[float, float]:
        """AUROC and recall, with each item counted so many times."""
        hits, alarms = (
            counts.take(self.yes).astype(np.float64),
            np.zeros(len(self.no) + 1, np.int32),
        )
        np.cumsum(counts.take(self.no), dtype=np.int32, out=alarms[1:])
        n_yes, n_no = hits.sum(), alarms[-1]
        if not n_yes or not n_no:
            return np.nan, np.nan
        let_in = alarms.take(self.level).astype(np.float64)  # by a threshold at each positive
        ties = hits[self.tied] @ (let_in[self.tied] - alarms[self.above_tied])
        passed = bisect.bisect_right(let_in, false_positives, key=lambda count: count / n_no)
        return 1 - (hits @ let_in - ties / 2) / (n_yes * n_no), hits[:passed].sum() / n_yes


def regression_intervals(
    predictions: Array, truth: Array, *, clusters: Array | None = None
) -> list[Interval]:
    """R² and the root mean squared error: of `predictions` [items], or of each row in turn."""
    centred = truth - truth.mean()
    terms = np.vstack([centred, centred**2, (predictions - truth) ** 2])

    def statistic(counts: Array) -> Array:
        means = counts @ terms.T / counts.sum(1, keepdims=True)
        variance, errors = means[:, 1:2] - means[:, :1] ** 2, means[:, 2:]
        return np.stack([1 - errors / variance, np.sqrt(errors)], 2).reshape(len(counts), -1)

    return bootstrap(statistic, len(truth), clusters=clusters)


def mcnemar(only_first: int, only_second: int) -> float:
    """The exact two-sided p-value, from the counts of items that only one side gets right."""
    from scipy.special import bdtr  # here, since importing scipy takes longer than a whole lens

    flips = only_first + only_second
    return min(1.0, 2 * float(bdtr(min(only_first, only_second), flips, 0.5)))
