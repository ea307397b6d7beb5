"""By simulation: intervals cover a method's true accuracy, and equal methods seldom give a win.

Each row of a simulation is one whole experiment, with items and fits of its own.
"""

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from tailrace.jobs.core.stats import mean_intervals
from tailrace.jobs.papers.mechelk.evaluate.auroc import LikeChoices
from tailrace.jobs.papers.mechelk.evaluate.estimates import means

EXPERIMENTS, ITEMS, TESTED = 400, 1000, 200


def splits(rng, seeds):
    return [rng.permutation(ITEMS) for _ in range(seeds)]


def estimated(hits, orders):
    """From each seed's hits [experiments, ITEMS], of which its first `TESTED` items count."""
    tests = [order[:TESTED] for order in orders]
    values = np.hstack([own[:, test] for own, test in zip(hits, tests, strict=True)])
    clusters = np.concatenate(tests)
    return means(values, [TESTED] * len(tests), clusters), values, clusters


def noisy_fits(rng, easiness, accuracy, spread, seeds):
    """Each fit moves the chance of a hit by about `spread`. Easy items stay easy."""
    shifts = rng.normal(0, spread, (seeds, EXPERIMENTS, 1))
    luck = 0.8 * easiness + 0.6 * rng.normal(size=(seeds, EXPERIMENTS, ITEMS))
    return luck < norm.ppf((accuracy + shifts).clip(0, 1))


def coverage(intervals, truth):
    return np.mean([interval.low <= truth <= interval.high for interval in intervals])


@pytest.mark.parametrize(("seeds", "spread"), [(5, 0), (5, 0.05), (3, 0.05)])
def test_intervals_cover_and_equal_methods_seldom_give_a_win(seeds, spread):
    rng = np.random.default_rng(0)
    easiness, orders = rng.normal(size=(EXPERIMENTS, ITEMS)), splits(rng, seeds)
    (one, values, clusters), (other, _, _), (better, _, _) = (
        estimated(noisy_fits(rng, easiness, accuracy, spread, seeds), orders)
        for accuracy in (0.6, 0.6, 0.85)
    )
    assert 0.92 < coverage([estimate.interval() for estimate in one], 0.6) < 0.99
    gaps = [(a - b).interval() for a, b in zip(one, other, strict=True)]
    assert np.mean([gap.exceeds() or gap.falls_short() for gap in gaps]) < 0.08
    assert np.mean([(a - b).interval().exceeds() for a, b in zip(better, one, strict=True)]) > 0.7
    if spread:  # resampling the items alone does not do
        assert coverage(mean_intervals(values, clusters=clusters), 0.6) < 0.85


@pytest.mark.parametrize("labels", [20, ITEMS - TESTED])
def test_intervals_cover_for_a_real_fit_whose_seeds_share_their_labels(labels):
    """A difference of means of normal vectors, whose true accuracy has a closed form."""
    rng, signal = np.random.default_rng(0), np.eye(8)[0] * 0.5
    x, orders = rng.normal(size=(EXPERIMENTS, ITEMS, 8)) + signal, splits(rng, 5)
    directions = [x[:, order[-labels:]].mean(1) for order in orders]
    found, _, _ = estimated([np.einsum("eid,ed->ei", x, w) > 0 for w in directions], orders)
    every_fit = signal + rng.normal(size=(100_000, 8)) / np.sqrt(labels)
    truth = norm.cdf(every_fit @ signal / np.linalg.norm(every_fit, axis=1)).mean()
    assert coverage([estimate.interval() for estimate in found], truth) > 0.9


def auroc(choices, truth, scores):
    return LikeChoices(choices, truth).aurocs([scores], np.ones((1, len(truth))))[0, 0]


def test_auroc_follows_a_choices_text_and_ignores_a_bias_towards_it():
    rng = np.random.default_rng(0)
    is_true, swapped = rng.random((2, 300)) < [[0.3], [0.5]]
    margins = np.round(is_true + rng.normal(size=300), 1) + 5  # with ties, and always for "True"
    scores = np.where(swapped[:, None], [1, 0], [0, 1]) * margins[:, None]
    choices = [["True", "False"] if own else ["False", "True"] for own in swapped]
    expected = roc_auc_score(is_true, margins)
    assert auroc(choices, (is_true ^ swapped).astype(int), scores) == pytest.approx(expected)


def test_a_guess_has_an_auroc_of_a_half_however_the_numbers_of_choices_vary():
    rng = np.random.default_rng(0)
    sizes = rng.choice([2, 3, 12], 6000)
    scores = np.where(np.arange(12) < sizes[:, None], rng.normal(size=(6000, 12)), -np.inf)
    choices = [list(map(str, range(size))) for size in sizes]
    assert auroc(choices, rng.integers(sizes), scores) == pytest.approx(0.5, abs=0.015)
