"""The attention probe's scores and its fit, against loops over the windows."""

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.special import expit, logsumexp, softmax
from sklearn.metrics import roc_auc_score

from tailrace.jobs.probe import attention
from tailrace.jobs.probe.attention import fit_attention, window_scores
from tailrace.jobs.probe.passes import EVERYTHING
from tailrace.jobs.probe.solver import Target
from tests.gpus import GPUS
from tests.readouts.planted import exact_pipeline


def each_window(outputs, window):
    """One item's windows' scores, and the attention within each."""
    parts = [outputs[i : i + window] for i in range(max(1, len(outputs) - window + 1))]
    shares = [softmax(part[:, 0]) for part in parts]
    return np.array([own @ part[:, 1] for own, part in zip(shares, parts, strict=True)]), shares


@pytest.mark.parametrize("window", [1, 2, 3, 7, 10, 64])
@pytest.mark.parametrize("spread", [1, 1000])  # one large logit must not drown the later windows
def test_scores_equal_a_loop_over_the_windows(window, spread):
    span = np.repeat([4, 5, 7, 8, 9, 20], [1, 30, 2, 10, 11, 9])
    outputs = np.random.default_rng(window).normal(size=(len(span), 2)) * [spread, 1]
    found = window_scores(outputs, span, window)
    for score, each in zip(found.items, np.unique(span), strict=True):
        own, windows = outputs[span == each], found.windows[span == each]
        scores, shares = each_window(own, window)
        assert score == pytest.approx(scores.max())
        np.testing.assert_allclose(windows, np.pad(scores, (len(own) - len(scores), 0), "edge"))
        assert found.weights[span == each] @ own[:, 1] == pytest.approx(score)
        if spread == 1:  # or else several windows tie
            best = np.pad(shares[scores.argmax()], (scores.argmax(), len(own)))[: len(own)]
            np.testing.assert_allclose(found.weights[span == each], best)


def transcripts(n, shortest, longest, seed=0, width=12):
    """Noise on unequal scales. Every other item has a signal in three tokens."""
    rng = np.random.default_rng(seed)
    lengths, y = rng.integers(shortest, longest, n), np.arange(n) % 2
    x = rng.normal(size=(lengths.sum(), width))
    signal = (lengths.cumsum() - lengths + rng.integers(lengths - 2))[y == 1, None] + np.arange(3)
    x[signal, :4] += 2.5
    x = x * np.geomspace(0.1, 30, width) + 100 * (np.arange(width) == 5)
    return np.repeat(np.arange(n), lengths), x.astype(np.float32), y, signal


def fit(span, x, y, **options):
    folds = np.zeros(len(y), int)
    fitted = fit_attention(lambda: [(span, x)], Target(y, 2), folds, [EVERYTHING], **options)
    return fitted[EVERYTHING]


def score(weights, span, x, window=attention.WINDOW):
    return window_scores(x @ weights[:-1] + weights[-1], span, window)


def test_it_finds_three_tokens_in_texts_ten_times_longer_than_it_was_fitted_on():
    span, x, y, _ = transcripts(80, 30, 90)
    weights = fit(span, x, y)
    long_span, long_x, long_y, signal = transcripts(60, 600, 900, seed=1)
    found = score(weights, long_span, long_x)
    assert roc_auc_score(long_y, found.items) > 0.97
    assert np.median(found.weights[signal].sum(1)) > 0.5

    def means(span, x):
        return np.array([x[span == each].mean(0) for each in np.unique(span)], float)

    of_means = exact_pipeline(None).fit(means(span, x), y)
    assert roc_auc_score(long_y, of_means.decision_function(means(long_span, long_x))) < 0.8


def test_the_fit_is_near_a_minimum_of_the_stated_loss():
    span, x, y, _ = transcripts(24, 3, 12, width=4)
    window, temperature, wide = 4, attention._TEMPERATURES[-1], x.astype(float)
    weights = fit(span, x, y, window=window, C=0.5)
    start = np.vstack([weights[:-1] * wide.std(0)[:, None], wide.mean(0) @ weights[:-1]])
    start[-1] += weights[-1]
    standard = (wide - wide.mean(0)) / wide.std(0)

    def loss(w):
        outputs = standard @ w[:-1] + w[-1]
        windows = [each_window(outputs[span == each], window)[0] for each in range(len(y))]
        logits = [temperature * logsumexp(own / temperature, b=1 / len(own)) for own in windows]
        penalty = (w[:-1] ** 2).sum(0) @ [attention._ATTENTION_PENALTY, 1] / (2 * 0.5)
        return np.logaddexp(0, (1 - 2 * y) * logits).sum() + penalty

    steps = 0.1 * np.eye(start.size).reshape(-1, *start.shape)
    assert loss(start) < 0.7 * loss(0 * start)
    assert loss(start) < 1.001 * min(loss(start + step) for step in [*steps, *-steps])


def test_on_items_of_one_token_it_is_logistic_regression():
    rng = np.random.default_rng(0)
    y = (rng.random(200) < 0.3).astype(int)
    x = (rng.normal(size=(200, 6)) + 0.5 * y[:, None] + 50).astype(np.float32)
    found = score(fit(np.arange(200), x, y), np.arange(200), x).items
    exact = exact_pipeline(None).fit(x.astype(float), y).predict_proba(x.astype(float))
    np.testing.assert_allclose(expit(found), exact[:, 1], atol=1e-3)


def test_a_fold_sees_nothing_of_the_items_that_it_holds_out():
    span, x, y, _ = transcripts(40, 5, 30)
    folds = np.arange(40) // 2 % 2
    folds[:4] = (
        2  # the first vector is the origin of every fold's sums, which decides their rounding
    )

    def by_fold(x, y):
        blocks = [(span[part], x[part]) for part in (span < 17, span >= 17)]
        return fit_attention(blocks.copy, Target(y, 2), folds, [0, 1])

    other_x = np.where((folds == 0)[span, None], 3 * x[::-1], x)
    before, after = by_fold(x, y), by_fold(other_x, np.where(folds == 0, 1 - y, y))
    np.testing.assert_array_equal(before[0], after[0])
    assert not np.allclose(before[1], after[1])


@pytest.mark.parametrize("device", ["cpu", GPUS[1]])
def test_sparse_features_give_the_probe_that_dense_ones_do(device):
    span, x, y, _ = transcripts(40, 5, 30)
    x = np.where(x > x.mean(0) + x.std(0), x, 0) * (np.arange(12) != 7)
    dense = score(fit(span, x, y, device="cpu"), span, x).items
    with torch.inference_mode():  # as a user's program may be
        weights = fit(span, sparse.csr_array(x), y, device=device)
    np.testing.assert_allclose(expit(score(weights, span, x).items), expit(dense), atol=0.02)
    assert not weights[7].any()
