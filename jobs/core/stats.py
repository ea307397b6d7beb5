"""Intervals and tests. Every interval in Tailrace is the cluster bootstrap defined here.

A percentile interval has no width when the resamples agree, as they do if every item is right. That
shows only that other outcomes are rare, so there the exact binomial (Clopper-Pearson) bound takes
its place. A metric with no known range then has no interval.
"""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tailrace.jobs.core.errors import InputError

Array: TypeAlias = NDArray[Any]
Bounds: TypeAlias = tuple[float, float]  # the least and the most that a metric can be

RESAMPLES, SEED, LEVEL = 2000, 42, 0.95
SHARE: Bounds = (0.0, 1.0)
DIFFERENCE: Bounds = (-1.0, 1.0)  # of two shares
FEWEST_ITEMS = 30  # with fewer, a percentile interval is too narrow to carry a claim
_TAIL = (1 - LEVEL) / 2
_BLOCK_CELLS, _CACHED_CELLS = 2**19, 2**16
_FEWEST_RESAMPLES = 32  # in a block: each block is another pass over the items' values


class Interval(NamedTuple):
    """An estimate from `n` items. `low` is below `high`, or both are NaN: there is no interval."""

    value: float
    low: float
    high: float
    n: int
    n_clusters: int | None = None  # if items were resampled together

    @property
    def reliable(self) -> bool:
        """Whether there is an interval, and it rests on enough independent items."""
        return (self.n_clusters or self.n) >= FEWEST_ITEMS and not math.isnan(self.low)

    def exceeds(self, bound: float = 0.0) -> bool:
        """Whether the interval is reliable, and lies wholly above `bound`."""
        return self.reliable and self.low > bound

    def falls_short(self, bound: float = 0.0) -> bool:
        """Whether the interval is reliable, and lies wholly below `bound`."""
        return self.reliable and self.high < bound

    def ends(self, spec: str = ".1%", scale: float = 1.0) -> tuple[str, str]:
        """`low` and `high`, times `scale`, with more decimals than `spec` if they need them."""
        sign, decimals, kind = re.split(r"\.(\d+)", spec)
        for places in range(int(decimals), 16):
            low, high = (f"{x * scale:{sign}.{places}{kind}}" for x in (self.low, self.high))
            if float(low.rstrip("%")) != float(high.rstrip("%")):
                break
        return low, high

    def text(self, spec: str = ".1%") -> str:
        if self.n == 0:
            return "no items"
        if self.reliable:
            spread = " to ".join(self.ends(spec))
        else:
            few = (self.n_clusters or self.n) < FEWEST_ITEMS
            spread = f"of only {self.n}" if few else "no interval"
        return f"{self.value:{spec}} ({spread})".replace("-", "−")


def bootstrap(
    statistic: Callable[[Array], Array],
    n: int,
    *,
    clusters: Array | None = None,
    bounds: Bounds | None = None,
) -> list[Interval]:
    """Intervals for the m metrics of `statistic`, all from the same resamples of `n` > 0 items.

    `statistic` maps how often each item was drawn, [resamples, n], to [resamples, m]. It gives NaN
    where a metric is undefined. Items with one value of `clusters` are drawn together.
    """
    return [with_width(interval, bounds) for interval in _percentile(statistic, n, clusters)]


def resample(statistic: Callable[[Array], Array], n: int, clusters: Array | None) -> Array:
    """The `statistic` of the items as they are, and then of each resample: [1 + resamples, ...].

    Calls whose items have the same clusters draw the same resamples, so their results are paired.
    """
    members = np.arange(n) if clusters is None else np.unique(clusters, return_inverse=True)[1]
    n_units, alone = int(members.max()) + 1, np.array_equal(members, np.arange(n))
    rng, block = np.random.default_rng(SEED), max(_FEWEST_RESAMPLES, _BLOCK_CELLS // n)
    with np.errstate(divide="ignore", invalid="ignore"):
        found = [statistic(np.ones((1, n)))]
        for start in range(0, RESAMPLES, block):
            counts = _draw(rng, min(block, RESAMPLES - start), n_units)
            found.append(statistic(counts if alone else counts.take(members, 1)))
    return np.concatenate(found)


def _draw(rng: np.random.Generator, n_resamples: int, n_units: int) -> Array:
    """How often each unit is drawn, [resamples, units]. Small resamples are counted together."""
    counts, step = np.empty((n_resamples, n_units)), max(1, _CACHED_CELLS // n_units)
    for rows in (counts[start : start + step] for start in range(0, n_resamples, step)):
        drawn = rng.integers(n_units, size=rows.shape)
        drawn[1:] += n_units * np.arange(1, len(rows))[:, None]
        rows[:] = np.bincount(drawn.ravel(), minlength=rows.size).reshape(rows.shape)
    return counts


def percentile_interval(resampled: Array, n: int, n_clusters: int | None) -> Interval:
    """The interval of one metric, from its values [1 + resamples] as `resample` gives them."""
    return Interval(float(resampled[0]), *_quantiles(resampled[1:]), n, n_clusters)


def _percentile(
    statistic: Callable[[Array], Array], n: int, clusters: Array | None
) -> list[Interval]:
    n_clusters = None if clusters is None else len(np.unique(clusters))
    return [percentile_interval(x, n, n_clusters) for x in resample(statistic, n, clusters).T]


def _quantiles(resampled: Array) -> tuple[float, float]:
    defined = resampled[np.isfinite(resampled)]
    if len(defined) == 0:
        return np.nan, np.nan
    low, high = np.quantile(defined, [_TAIL, 1 - _TAIL])
    return float(low), float(high)


def with_width(interval: Interval, bounds: Bounds | None, n_units: int | None = None) -> Interval:
    """The interval itself, unless it has no width. `n_units` independent draws are behind it."""
    value = interval.value
    if not math.isclose(interval.low, interval.high, rel_tol=1e-9, abs_tol=1e-14):
        return interval
    if bounds is None:
        return interval._replace(low=np.nan, high=np.nan)
    # Up to this share of the population may be unlike every draw, and lie at either extreme.
    unseen = 1 - _TAIL ** (1 / (n_units or interval.n_clusters or interval.n))
    low, high = (value + unseen * (extreme - value) for extreme in bounds)
    return interval._replace(low=low, high=high)


def mean_intervals(
    values: Iterable[ArrayLike], *, clusters: Array | None = None, bounds: Bounds | None = None
) -> list[Interval]:
    """The mean of each row of `values` [m, items]. A row of differences gives a paired interval.

    Without `bounds`, a row of booleans is a SHARE, and one of integers within ±1 a DIFFERENCE.
    """
    given = [np.asarray(row) for row in values]
    rows = require_finite(np.array(given, dtype=np.float64))
    if rows.size == 0:
        return [Interval(np.nan, np.nan, np.nan, 0)] * len(rows)
    found = _percentile(
        lambda counts: counts @ rows.T / counts.sum(1, keepdims=True), rows.shape[1], clusters
    )
    return [with_width(x, bounds or _bounds_of(row)) for x, row in zip(found, given, strict=True)]


def mean_interval(
    values: ArrayLike, *, clusters: Array | None = None, bounds: Bounds | None = None
) -> Interval:
    """The mean of `values` [items]; of booleans, an accuracy."""
    return mean_intervals([values], clusters=clusters, bounds=bounds)[0]


def _bounds_of(row: Array) -> Bounds | None:
    if row.dtype == bool:
        return SHARE
    return DIFFERENCE if row.dtype.kind == "i" and np.abs(row).max() <= 1 else None


def require_finite(values: Array, what: str = "a score") -> Array:
    """`values`, if none is NaN or infinite."""
    if not np.isfinite(values).all():
        raise InputError(
            f"{what} is not finite. If the model ran in float16, use bfloat16 or float32."
        )
    return values


def detection_intervals(
    scores: Array, positive: Array, *, false_positives: float = 0.01, clusters: Array | None = None
) -> list[Interval]:
    """AUROC, and the best recall of any threshold that lets in at most `false_positives`.

    `scores` are [items], or [m, items] for those two metrics of each row in turn.
    """
    positive = positive.astype(bool)
    rankings = [Ranking(row, positive) for row in np.atleast_2d(require_finite(scores))]

    def statistic(counts: Array) -> Array:
        # A few resamples at a time, and in small integers, counts stay in the processor's cache.
        step = max(1, _CACHED_CELLS // len(positive))
        parts = (counts[i : i + step].astype(np.int16) for i in range(0, len(counts), step))
        return np.vstack(
            [np.hstack([each.rates(part, false_positives) for each in rankings]) for part in parts]
        )

    # Both compare positives with negatives, and the rarer class limits the independent pairs.
    units = np.arange(len(positive)) if clusters is None else clusters
    n_pairs = min(len(np.unique(units[side])) for side in (positive, ~positive))
    found = _percentile(statistic, len(positive), clusters)
    return [with_width(interval, SHARE, n_pairs) for interval in found]


class _Tally(NamedTuple):
    """A ranking's items as some resamples count them. Each array has a row for each resample."""

    hits: Array  # how often each positive was drawn, from the highest score down
    alarms: Array  # the running total of the negatives in that order, from 0
    let_in: Array  # the negatives that a threshold at each positive lets in


class Ranking:
    """Items from the highest score down, which no resample changes."""

    def __init__(self, scores: Array, positive: Array) -> None:
        order = np.argsort(-scores, kind="stable")
        self.yes, self.no = order[positive[order]], order[~positive[order]]
        # How many negatives score at least as much as each positive, and how many more than it.
        self.level = np.searchsorted(-scores[self.no], -scores[self.yes], "right")
        above = np.searchsorted(-scores[self.no], -scores[self.yes], "left")
        self.tied = np.flatnonzero(above != self.level)
        self.above_tied = above[self.tied]

    def auroc(self, counts: Array) -> Array:
        """AUROC [resamples], with items counted as in `counts` [resamples, items].

        It is NaN in a resample that lacks one of the classes.
        """
        return self._auroc(self._tally(counts))

    def rates(self, counts: Array, false_positives: float) -> Array:
        """That AUROC, and the recall at that share of false positives, as [resamples, 2]."""
        tally = self._tally(counts)
        auroc, n_no = self._auroc(tally), tally.alarms[:, -1]
        allowed = np.floor(false_positives * n_no * (1 + 1e-12))  # 0.29 * 100 is under 29
        recall = tally.hits.sum(1, where=tally.let_in <= allowed[:, None]) / tally.hits.sum(1)
        return np.stack([auroc, np.where(np.isnan(auroc), np.nan, recall)], axis=1)

    def _tally(self, counts: Array) -> _Tally:
        alarms = np.zeros((len(counts), len(self.no) + 1), np.int32)
        np.cumsum(counts.take(self.no, axis=1), axis=1, dtype=np.int32, out=alarms[:, 1:])
        hits, let_in = counts.take(self.yes, axis=1), alarms.take(self.level, axis=1)
        return _Tally(hits.astype(np.float64), alarms, let_in.astype(np.float64))

    def _auroc(self, tally: _Tally) -> Array:
        hits, alarms, let_in = tally
        ties = np.vecdot(hits[:, self.tied], let_in[:, self.tied] - alarms[:, self.above_tied])
        return np.asarray(1 - (np.vecdot(hits, let_in) - ties / 2) / (hits.sum(1) * alarms[:, -1]))


def regression_intervals(
    predictions: Array, truth: Array, *, clusters: Array | None = None
) -> list[Interval]:
    """R² and the root mean squared error: of `predictions` [items], or of each row in turn."""
    centred = truth - truth.mean()
    terms = np.vstack([centred, centred**2, (require_finite(predictions) - truth) ** 2])

    def statistic(counts: Array) -> Array:
        means = counts @ terms.T / counts.sum(1, keepdims=True)
        variance, errors = means[:, 1:2] - means[:, :1] ** 2, means[:, 2:]
        return np.stack([1 - errors / variance, np.sqrt(errors)], 2).reshape(len(counts), -1)

    return bootstrap(statistic, len(truth), clusters=clusters)


def mcnemar(differences: Array, clusters: Array | None = None) -> float:
    """The exact two-sided p-value that two models are equally accurate on the same items.

    `differences` [items] are 1 where only the first is right, and -1 where only the second is.
    Each cluster's net difference could as well have had the other sign. With one item in each,
    that is McNemar's test.
    """
    from scipy.special import gammaln  # here, since SciPy takes longer to import than a lens to run

    members = np.arange(len(differences)) if clusters is None else clusters
    nets = np.bincount(members, differences).astype(np.int64)
    odds = np.ones(1)  # of each total that the clusters with a positive sign can have
    for size, count in zip(*np.unique(np.abs(nets[nets != 0]), return_counts=True), strict=True):
        log_factorials = gammaln(np.arange(count + 1) + 1)
        log_ways = log_factorials[-1] - log_factorials - log_factorials[::-1]
        binomial = np.zeros(size * count + 1)
        binomial[::size] = np.exp(log_ways - count * np.log(2))
        odds = np.convolve(odds, binomial)
    smaller = min(nets[nets > 0].sum(), -nets[nets < 0].sum())
    return min(1.0, 2 * float(odds[: smaller + 1].sum()))
