"""The logistic pipeline, at sizes where it searches for its components, against scikit-learn."""

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.special import expit, softmax

import tailrace
from tailrace.jobs.probe import passes, pca, pipeline
from tailrace.jobs.probe.pipeline import fit_logistic
from tailrace.jobs.probe.solver import Target
from tests.readouts.planted import at, exact_pipeline, plant, residuals

WIDE, TALL = (400, 420), (440, 290)
SHAPES = pytest.mark.parametrize("shape", [WIDE, TALL], ids=["wide", "tall"])


def vectors(kind, n, width, n_classes=2):
    rng = np.random.default_rng(1)
    y = rng.integers(n_classes, size=n)
    x = residuals(y, width, signal=3 if kind == "separable" else 0.5)
    if kind == "templated":  # the eigenvalues at the cut are a millionth of the first
        x = rng.normal(size=(n, 3)) @ rng.normal(size=(3, width)) + 0.005 * x / (x.std(0) + 1)
    elif kind == "flat":
        x = rng.normal(size=(n, width)) + 0.1 * y[:, None]
    elif kind.endswith("tokens"):  # as at layer 0
        x = x[rng.integers(int(kind.split()[0]), size=n)]
    elif kind == "outlier":
        x[7] *= 300
    return x.astype(np.float32), y


def in_blocks(x, size=150):
    starts = range(0, x.shape[0], size)
    return lambda: [(np.arange(x.shape[0])[i : i + size], x[i : i + size]) for i in starts]


def assert_as_exact_pipeline(x, y, components, C=1.0, held_out=(0,), **options):
    folds, n_classes = np.arange(len(y)) % 5, y.max() + 1
    (fitted,) = fit_logistic(
        in_blocks(x), [Target(y, n_classes)], folds, held_out, components=components, C=C, **options
    )
    x = x.toarray().astype(float) if sparse.issparse(x) else x.astype(float)
    for fold, weights in fitted.items():
        exact = exact_pipeline(components, C=C).fit(x[folds != fold], y[folds != fold])
        logits = x[folds == fold] @ weights[:-1] + weights[-1]
        found = expit(logits * [-1, 1]) if n_classes == 2 else softmax(logits, 1)
        np.testing.assert_allclose(found, exact.predict_proba(x[folds == fold]), atol=1e-3, rtol=0)
    assert list(fitted) == list(held_out)


@SHAPES
@pytest.mark.parametrize(
    ("kind", "n_classes", "C"),
    [
        ("spread", 3, 1),
        ("templated", 2, 1e3),
        ("flat", 2, 1),
        ("separable", 2, 1e4),
        ("separable", 3, 1e3),
        ("outlier", 2, 1),
        ("8 tokens", 2, 1),
        ("22 tokens", 2, 1),
        ("60 tokens", 2, 1),
    ],
)
def test_probabilities_are_within_a_thousandth(shape, kind, n_classes, C):
    assert_as_exact_pipeline(*vectors(kind, *shape, n_classes), 24, C)


@pytest.mark.parametrize(
    ("kind", "n_classes", "C"), [("spread", 3, 1), ("templated", 2, 1e3), ("separable", 2, 1e4)]
)
def test_vectors_that_are_too_many_to_project(kind, n_classes, C, monkeypatch):
    monkeypatch.setattr(pipeline, "PROJECTED_CELLS", 0)
    assert_as_exact_pipeline(*vectors(kind, 400, 40, n_classes), 24, C, held_out=(0, 3))


def test_templated_text_needs_no_float64_decomposition(monkeypatch):
    monkeypatch.setattr(pca, "exact_components", None)
    assert_as_exact_pipeline(*vectors("templated", *WIDE), 24, C=1e3)


@pytest.mark.parametrize(("shape", "components"), [(WIDE, 2), ((300, 320), 200)])
def test_very_few_components_and_nearly_all(shape, components):
    assert_as_exact_pipeline(*vectors("spread", *shape), components)


def test_an_eigenvalue_with_more_vectors_than_a_search_finds_at_once():
    """Forty equally common tokens have one eigenvalue, which is above all the noise's."""
    rng = np.random.default_rng(0)
    token = np.arange(600) // 5 % 40
    one_hot = np.repeat(np.eye(40)[token], 5, axis=1)
    noise = rng.normal(size=(600, 300)) * 0.9 ** np.arange(300) @ rng.normal(size=(300, 300))
    for fold in range(5):  # the noise has nothing in common with the tokens, in any fold
        for each in range(40):
            rows = (np.arange(600) % 5 == fold) & (token == each)
            noise[rows] -= noise[rows].mean(0)
    y = (rng.random(600) < 0.2 + 0.6 * (token % 2)).astype(int)
    assert_as_exact_pipeline(np.hstack([one_hot, noise]), y, 72)


@SHAPES
def test_the_users_settings_of_torch_change_nothing(shape):
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert_as_exact_pipeline(
            *vectors("spread", *shape), 24, held_out=(0, 3), device="cpu", threads=2
        )


def test_more_folds_than_are_solved_together_on_threads():
    x, y = vectors("spread", 84, 100)
    folds, target = np.arange(84) % 7, Target(y, 2)
    fit = lambda held_out, **more: fit_logistic(  # noqa: E731
        in_blocks(x), [target], folds, held_out, components=10, C=1, **more
    )[0]
    together = fit(range(7), threads=2)
    for fold in (0, 6):
        difference = together[fold] - fit([fold])[fold]
        assert np.abs(x @ difference[:-1] + difference[-1]).max() < 1e-3


@SHAPES
def test_vectors_that_are_not_finite_are_refused(shape):
    x, y = vectors("spread", *shape)
    x[5, 5] = np.inf
    with pytest.raises(tailrace.InputError, match="not all finite"):
        assert_as_exact_pipeline(x, y, 24)


def codes(n, width):
    x, y = vectors("flat", n, width)
    return sparse.csr_array(np.where(x > 1.5, x, 0) * (np.arange(width) % 7 > 0)), y


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["wide", "tall", "held", "sent at every pass", "sparse"])
def test_each_route_on_a_gpu(route, monkeypatch):
    device = f"cuda:{torch.cuda.device_count() - 1}"  # not the current one, if there are several
    if route in ("held", "sent at every pass"):
        monkeypatch.setattr(pipeline, "PROJECTED_CELLS", 0)
    if route == "sent at every pass":
        monkeypatch.setattr(passes, "free_bytes", lambda _: 0)
    if route == "sparse":
        assert_as_exact_pipeline(*codes(200, 50), None, held_out=(0, 3), device=device)
    else:
        x, y = vectors("spread", *(WIDE if route == "wide" else TALL), 2 + (route == "tall"))
        assert_as_exact_pipeline(x, y, 24, held_out=(0, 3), device=device)


@pytest.mark.gpu(count=2)
@pytest.mark.pretend
@pytest.mark.parametrize(("device", "used"), [("cpu", []), (None, [0]), ("cuda:1", [1])])
def test_a_probe_runs_on_the_gpu_and_waits_for_it_once_in_several_passes(tmp_path, device, used):
    from tests.pretend_gpu.counts import counting

    x, y = vectors("spread", 100, 12)
    with counting() as counts:
        result = tailrace.probe(plant(tmp_path, {1: x}, label=y), device=device)
    assert [index for index in (0, 1) if counts.of(device=index)] == used, counts
    assert (at(result, 1, "prediction") == y).mean() > 0.6

    def count(kind, module, **match):
        actions = counts.of(kind, **match).actions
        return sum(n for action, n in actions.items() if f"probe.{module}:" in action.line)

    n_passes = count("launch", "solver", what="softplus")
    assert count("wait", "lbfgs") == 0
    looks, setting_up = n_passes // 4 + 1, 3
    assert count("wait", "solver") <= looks + setting_up, counts.of("wait")
    assert bool(n_passes) == bool(used)
