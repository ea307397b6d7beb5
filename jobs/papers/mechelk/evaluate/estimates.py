"""Metrics of methods that were fitted several times, with intervals that allow for the fitting.

A metric varies for two reasons. Other test items would give another value, which the bootstrap
measures. So would another fit, with other training items, folds or first weights. That shows as a
spread between the seeds, beyond what their different test items explain.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.special import stdtrit

from tailrace.jobs.core.stats import (
    LEVEL,
    RESAMPLES,
    Array,
    Bounds,
    Interval,
    percentile_interval,
    resample,
    with_width,
)

# Of one fit's standard deviation. Fits share most of their labels, so however many there are,
# their noise does not all average out.
_LEAST_MULTIPLE = 1.5


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """One metric on the test items as they are, and then on each resample of them."""

    pooled: Array  # [1 + resamples]
    by_seed: Array  # [1 + resamples, seeds]; NaN where a seed has no items for it
    n: int
    n_clusters: int
    bounds: Bounds | None
    n_pairs: int | None = None  # of an AUROC: its independent pairs of a right and a wrong choice
    fitted: bool = True  # the model's own answer is not, so its seeds differ only in their items

    @property
    def value(self) -> float:
        return float(self.pooled[0])

    def __sub__(self, other: Self) -> Self:
        """Return the paired difference of two shares that were resampled alike."""
        return replace(
            self,
            pooled=self.pooled - other.pooled,
            by_seed=self.by_seed - other.by_seed,
            bounds=(-1, 1),
            fitted=self.fitted or other.fitted,
        )

    def share_between(self, floor: Self, ceiling: Self) -> Interval:
        """Return how far it lies from `floor` (0) to `ceiling` (1), which no fit decides."""
        above, span = self - floor, ceiling.pooled - floor.pooled
        span = np.where(span > 0, span, np.nan)
        by_seed = above.by_seed / span[:, None]
        found = replace(above, pooled=above.pooled / span, by_seed=by_seed, bounds=None).interval()
        if np.isnan(found.low) and self.fitted:  # it equals one of the two in every resample
            low, high = ((end - floor.value) / float(span[0]) for end in self.interval()[1:3])
            return found._replace(low=low, high=high)
        return found

    def interval(self) -> Interval:
        """Return the bootstrap's interval, widened by the noise of fitting."""
        found = percentile_interval(self.pooled, self.n, self.n_clusters)
        return self.widen(with_width(found, self.bounds, self.n_pairs)) if self.n else found

    def widen(self, interval: Interval) -> Interval:
        """Add this metric's noise of fitting to an interval that allows only for its items."""
        value, margin = interval.value, self._fitting_margin()
        low = value - np.hypot(value - interval.low, margin)
        high = value + np.hypot(interval.high - value, margin)
        low, high = np.clip([low, high], *(self.bounds or (None, np.inf))).tolist()
        return interval._replace(low=low, high=high)

    def _fitting_margin(self) -> float:
        by_seed = self.by_seed[:, np.isfinite(self.by_seed[0])]
        n_seeds = by_seed.shape[1]
        if n_seeds < 2 or not self.fitted:
            return 0.0
        # So few seeds often agree by luck. With `ddof=0`, a little less than the items' part is
        # taken off, which keeps the coverage near 95%.
        from_items = (by_seed[1:] - by_seed[0]).var(1, ddof=0)
        variance = by_seed[0].var(ddof=1) - from_items[np.isfinite(from_items)].mean()
        student = stdtrit(n_seeds - 1, (1 + LEVEL) / 2) / np.sqrt(n_seeds)
        multiple = max(student, _LEAST_MULTIPLE)
        return float(multiple * np.sqrt(max(variance, 0)))


def means(values: Array, sizes: Sequence[int], clusters: Array) -> list[Estimate]:
    """Estimate the share of true values in each row of `values` [metrics, items].

    The items are each seed's in turn, and `sizes` says how many each seed has.
    """
    seeds, numbers = seed_slices(sizes), values.astype(np.float64)

    def statistic(counts: Array) -> Array:
        sums = np.stack([counts[:, own] @ numbers[:, own].T for own in seeds], 2)
        totals = np.stack([counts[:, own].sum(1) for own in seeds], 1)[:, None]
        return np.dstack([sums.sum(2) / totals.sum(2), sums / totals])

    if not len(clusters):
        return _estimates(np.full((1 + RESAMPLES, len(values), 1 + len(sizes)), np.nan), clusters)
    return _estimates(resample(statistic, len(clusters), clusters), clusters)


def seed_means(statistic: Callable[[Array], Array], clusters: Array) -> list[Estimate]:
    """Estimate shares that cannot be pooled over seeds, by the mean of each seed's own.

    `statistic` maps how often each item was drawn to [resamples, metrics, seeds].
    """
    by_seed = resample(statistic, len(clusters), clusters)
    pooled = np.ma.masked_invalid(by_seed).mean(2).filled(np.nan)
    return _estimates(np.dstack([pooled, by_seed]), clusters)


def seed_slices(sizes: Sequence[int]) -> list[slice]:
    """Return where each seed's items lie, when they follow each other."""
    return [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]).tolist())]


def _estimates(resampled: Array, clusters: Array) -> list[Estimate]:
    """Split [1 + resamples, metrics, 1 + seeds], in which the pooled value comes first."""
    n, n_clusters = len(clusters), len(np.unique(clusters))
    return [
        Estimate(pooled=x[:, 0], by_seed=x[:, 1:], n=n, n_clusters=n_clusters, bounds=(0, 1))
        for x in resampled.transpose(1, 0, 2)
    ]
