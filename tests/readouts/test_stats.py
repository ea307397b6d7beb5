import itertools

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import binomtest
from sklearn.metrics import r2_score, roc_auc_score, roc_curve

from tailrace.jobs.core import figures, stats
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.summary import columns


def plain_bootstrap(statistic, n):
    draws = np.random.default_rng(42).integers(n, size=(stats.RESAMPLES, n))
    return [statistic(np.arange(n)), *np.percentile([statistic(d) for d in draws], [2.5, 97.5])]


@pytest.mark.parametrize("n", [2, 17, 1501])  # the last is drawn in two blocks
def test_a_mean_equals_the_plain_bootstrap(n):
    values = np.random.default_rng(0).random(n)
    expected = plain_bootstrap(lambda drawn: values[drawn].mean(), n)
    np.testing.assert_allclose(stats.mean_interval(values)[:3], expected)


def test_copies_resampled_together_add_no_confidence():
    values = np.random.default_rng(0).random(20) < 0.5
    copies = stats.mean_interval(np.tile(values, 4), clusters=np.tile(np.arange(20), 4))
    np.testing.assert_allclose(copies[:3], stats.mean_interval(values)[:3])
    assert copies.n == 80 and not copies.reliable


def test_few_items_support_no_claim():
    assert not stats.mean_interval([True] * 3).exceeds(0.25)
    assert stats.mean_interval([True] * 3).text() == "100.0% (of only 3)"
    assert stats.mean_interval([]).text() == "no items"


@pytest.mark.parametrize("n", [1, 3, 100, 5000])
def test_items_that_all_agree_get_the_exact_binomial_interval(n):
    exact = binomtest(n, n).proportion_ci()
    assert stats.mean_interval([True] * n)[:3] == pytest.approx((1, exact.low, 1))
    assert stats.mean_interval([False] * n)[:3] == pytest.approx((0, 0, 1 - exact.low))
    no_gain = stats.mean_interval(np.zeros(n, int))
    assert no_gain[:3] == pytest.approx((0, exact.low - 1, 1 - exact.low))
    copies = stats.mean_interval([True] * 2 * n, clusters=np.arange(2 * n) // 2)
    assert copies.low == pytest.approx(exact.low)
    assert len(set(stats.mean_interval([True] * n).ends(".0f", 100))) == 2


def test_a_perfect_ranking_is_as_certain_as_its_rarer_class_allows():
    for interval in stats.detection_intervals(np.arange(100.0), np.arange(100) >= 90):
        assert interval[:3] == pytest.approx((1, binomtest(10, 10).proportion_ci().low, 1))


def test_an_effect_with_no_spread_has_no_interval():
    for interval in (
        stats.mean_interval([0.3]),
        stats.mean_interval([0.1, 0.7], clusters=np.zeros(2)),
        stats.mean_interval([0.1] * 50),
    ):
        assert columns("effect", interval, main=True)["low"] is None
        assert np.isnan(interval.high) and not interval.exceeds(0)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_score_that_is_not_finite_is_an_error(bad):
    scores = np.array([0.0, 1.0, bad])
    for measure in (stats.detection_intervals, stats.regression_intervals):
        with pytest.raises(InputError, match="not finite"):
            measure(scores, np.array([0, 1, 1]))
    with pytest.raises(InputError, match="not finite"):
        stats.mean_interval(scores)


def test_detection_and_regression_equal_scikit_learn(monkeypatch):
    monkeypatch.setattr(stats, "RESAMPLES", 40)
    rng = np.random.default_rng(0)
    y = rng.random(500) < 0.3
    scores = np.round(y + rng.normal(size=500), 1)  # with ties

    def recall(drawn):
        alarms, hits, _ = roc_curve(y[drawn], scores[drawn], drop_intermediate=False)
        return hits[alarms <= 0.01].max()

    both = np.stack([-scores, scores])  # each row is scored as it would be alone
    found = [*stats.detection_intervals(both, y)[2:], stats.regression_intervals(both, 9.0 + y)[2]]
    references = (
        lambda drawn: roc_auc_score(y[drawn], scores[drawn]),
        recall,
        lambda drawn: r2_score(9.0 + y[drawn], scores[drawn]),
    )
    for interval, statistic in zip(found, references, strict=True):
        np.testing.assert_allclose(interval[:3], plain_bootstrap(statistic, 500))


@pytest.mark.parametrize(("gained", "lost"), [(165, 133), (170, 222), (0, 4), (7, 7)])
def test_mcnemar_is_the_exact_binomial_test(gained, lost):
    differences, exact = np.repeat([1, -1, 0], [gained, lost, 9]), binomtest(gained, gained + lost)
    assert stats.mcnemar(differences) == pytest.approx(exact.pvalue)
    thrice = np.arange(3 * len(differences)) // 3
    assert stats.mcnemar(differences[thrice], thrice) == pytest.approx(exact.pvalue)
    assert stats.mcnemar(np.zeros(3)) == 1


def test_mcnemar_flips_whole_clusters():
    nets = np.array([3, 2, 2, 1, -1, 4, 0, 1])
    totals = np.array(list(itertools.product([-1, 1], repeat=8))) @ nets
    clusters = np.repeat(range(8), np.abs(nets))
    p = stats.mcnemar(np.sign(nets)[clusters], clusters)
    assert p == pytest.approx(np.mean(np.abs(totals) >= nets.sum()))


def test_a_result_shows_users_text_as_text():
    name = "<b>$\\frac$\x1b[2J"
    summary = pa.table({"method": [name], "accuracy": [0.5], "low": [0.4], "high": [0.6]})
    result = Result(summary, summary, {}, title=name, notes=[name])
    assert "<b>" not in result._repr_html_() and "0.500" in result._repr_html_()
    assert "\x1b" not in repr(result)
    assert result.plot()._repr_png_().startswith(b"\x89PNG")
    assert figures.render(result.plot(), "svg") == figures.render(result.plot(), "svg")
