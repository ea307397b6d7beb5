import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import binomtest
from sklearn.metrics import r2_score, roc_auc_score, roc_curve

from tailrace.jobs.core import figures, stats
from tailrace.jobs.core.result import Result


def plain_bootstrap(statistic, n):
    draws = np.random.default_rng(42).integers(n, size=(stats.RESAMPLES, n))
    return [statistic(np.arange(n)), *np.percentile([statistic(d) for d in draws], [2.5, 97.5])]


@pytest.mark.parametrize("n", [1, 17, 1501])  # the last is drawn in two blocks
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
    assert stats.mcnemar(gained, lost) == pytest.approx(binomtest(gained, gained + lost).pvalue)
    assert stats.mcnemar(0, 0) == 1


def test_a_result_shows_users_text_as_text():
    name = "<b>$\\frac$\x1b[2J"
    summary = pa.table({"method": [name], "accuracy": [0.5], "low": [0.4], "high": [0.6]})
    result = Result(summary, summary, {}, title=name, notes=[name])
    assert "<b>" not in result._repr_html_() and "0.500" in result._repr_html_()
    assert "\x1b" not in repr(result)
    assert result.plot()._repr_png_().startswith(b"\x89PNG")
    assert figures.render(result.plot(), "svg") == figures.render(result.plot(), "svg")
