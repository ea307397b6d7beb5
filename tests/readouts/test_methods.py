"""Each way to fit a probe, against its definition written out in NumPy and scikit-learn."""

import csv

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy.special import softmax
from sklearn.neighbors import NearestCentroid

import tailrace
from tailrace import InputError
from tailrace.jobs.probe import fit, vectors
from tests.readouts.planted import at, exact_pipeline, margins, plant, residuals

WIDTH = 12
TRUTH, TWIST, POLARITY = np.random.default_rng(0).normal(size=(3, WIDTH))


def topic(path, seed, polarity=1, n=80, **columns):
    """Statements with a mean of their own, whose truth shows partly through their polarity."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n)
    signal = np.outer(2 * y - 1, 0.3 * TRUTH + 0.6 * polarity * TWIST) + polarity * POLARITY
    x = (signal + rng.normal(size=(n, WIDTH)) + 3 * rng.normal(size=WIDTH)).astype(np.float32)
    x[:, 0] = 0.1 * seed  # a constant that differs by store
    layers = {1: x, 2: rng.normal(size=x.shape).astype(np.float32) + 0.3 * y[:, None]}
    store = plant(path / f"topic{seed}", layers, label=y, polarity=[polarity] * n, **columns)
    return store, x.astype(float), y


def mean_difference(x, y, *_):
    yes, no = x[y == 1].mean(0), x[y == 0].mean(0)
    return lambda z: (z - (yes + no) / 2) @ (yes - no)


def logistic(x, y, *_):
    return exact_pipeline(None).fit(x, y).decision_function


def ttpd(x, y, p, raw):
    tau, centred = 2 * y - 1, raw - np.array([raw[p == each].mean(0) for each in p])
    general = np.linalg.lstsq(np.column_stack([tau, tau * p]), centred, rcond=None)[0][0]
    scaler, regression = exact_pipeline(None).fit(raw, p)
    plane = np.column_stack([general, regression.coef_[0] / scaler.scale_])
    last = exact_pipeline(None).fit(x @ plane, y)
    return lambda z: last.decision_function(z @ plane)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("reference", [logistic, mean_difference, ttpd])
def test_each_method_equals_its_definition(tmp_path, reference, center):
    stores, xs, ys = zip(topic(tmp_path, 1), topic(tmp_path, 2, -1, n=50), strict=True)
    test, z, _ = topic(tmp_path, 3, -1)
    raw, y, p = np.vstack(xs), np.concatenate(ys), np.repeat([1, -1], [80, 50])
    x = np.vstack([each - each.mean(0) for each in xs]) if center else raw
    x[:, 0] *= not center  # which NumPy's rounding leaves at 1e-17, to be standardised
    options = {"method": reference.__name__, "center": center, "layers": 1}

    result = tailrace.probe(stores, **options)
    folds, expected = at(result, 1, "fold"), np.empty(len(y))
    for fold in range(5):
        rest = folds != fold
        expected[~rest] = reference(x[rest], y[rest], p[rest], raw[rest])(x[~rest])
    np.testing.assert_allclose(margins(result.details), expected, atol=5e-3)

    expected = reference(x, y, p, raw)(z - z.mean(0) * center)
    result.probe().save(tmp_path / "probe")
    saved = tailrace.load_probe(tmp_path / "probe")
    assert saved.method == reference.__name__
    for found in (
        margins(tailrace.probe(stores, test=test, **options).details),
        margins(saved.apply(test).details),
        saved.apply(test, per_token=True).details["score"],
        saved.outputs(test).scores[:, 0],
        saved(torch.tensor(z - (z.mean(0) - raw.mean(0)) * center)),
    ):
        np.testing.assert_allclose(found, expected, atol=5e-3)
    some = saved.outputs(test, [3, 7], per_token=True)
    assert some.item.tolist() == some.rows.tolist() == [3, 7]
    np.testing.assert_allclose(some.row_scores[:, 0], expected[[3, 7]], atol=5e-3)


def test_the_difference_of_means_takes_several_classes_and_choices(tmp_path):
    y = np.random.default_rng(0).integers(3, size=90)
    x = residuals(y, 10).astype(float)
    train = plant(tmp_path / "train", {1: x[:60]}, label=y[:60])
    test = plant(tmp_path / "test", {1: x[60:]}, label=y[60:])
    found = at(tailrace.probe(train, test=test, method="mean_difference"), 1, "prediction")
    varying = np.delete(x, 2, axis=1)
    expected = NearestCentroid().fit(varying[:60], y[:60]).predict(varying[60:])
    np.testing.assert_array_equal(found, expected)

    sizes = np.tile([2, 4], 15)
    item, candidate = np.repeat(np.arange(30), sizes), np.concatenate([*map(np.arange, sizes)])
    choices = [list("abcd"[:size]) for size in sizes]
    rows = {"item": item, "candidate": pa.array(candidate)}
    cloze = plant(
        tmp_path / "cloze", {1: x}, rows=rows, format="cloze", choices=choices, answer=[1] * 30
    )
    gaps = [own[1] - np.delete(own, 1, 0).mean(0) for own in np.split(x, np.cumsum(sizes)[:-1])]
    weight = tailrace.probe(cloze, method="mean_difference").probe().weight[0]
    np.testing.assert_allclose(weight, np.mean(gaps, 0), atol=1e-6)


def test_a_stores_mean_uses_its_unlabelled_items_and_no_label(tmp_path):
    (train, *_), (test, z, y) = topic(tmp_path, 1), topic(tmp_path, 2)
    partly = plant(tmp_path / "partly", {1: z}, label=[*(1 - y[:40]), *[None] * 40])
    fitted = tailrace.probe(train, center=True).probe(1)
    assert fitted.apply(partly).details == fitted.apply(test).details
    both = fitted.apply([train, test]).details  # each on its own mean
    np.testing.assert_allclose(margins(both)[80:], margins(fitted.apply(test).details), atol=1e-5)
    lopsided = plant(tmp_path / "lopsided", {1: z}, label=np.arange(80) > 7)
    with pytest.raises(InputError, match="has one item"):
        fitted.apply(plant(tmp_path / "one", {1: z[:1]}, label=[1]))
    assert any("90% of" in note for note in tailrace.probe(lopsided, center=True).notes)
    by_class = [plant(tmp_path / str(c), {1: z[y == c]}, label=y[y == c]) for c in (0, 1)]
    with pytest.raises(InputError, match="would erase the label"):
        tailrace.probe(by_class, center=True)


@pytest.mark.parametrize("reference", [logistic, mean_difference])
def test_several_layers_at_once_are_one_probe_on_them_end_to_end(tmp_path, reference):
    (train, _, y), (test, *_) = topic(tmp_path, 1), topic(tmp_path, 2)
    x, z = (torch.hstack([each.read(1), each.read(2)]).double().numpy() for each in (train, test))
    x[:, 0] = z[:, 0] = 0
    expected = reference(x, y)(z)
    result = tailrace.probe(train, test=test, concatenate=True, method=reference.__name__)
    assert result.summary["site"].to_pylist() == ["1+2"]
    result.probe().save(tmp_path / "probe")
    saved = tailrace.load_probe(tmp_path / "probe")
    assert saved.sites == [1, 2] and saved.layer is None
    for found in (margins(result.details), saved.apply(test, per_token=True).details["score"]):
        np.testing.assert_allclose(found, expected, atol=5e-3)


def transcripts(path, seed, n, length):
    """The label shows in two tokens of each item, which a direction of their own marks."""
    rng, y = np.random.default_rng(seed), np.arange(n) % 2
    x = rng.normal(size=(n, length, 6))
    for item, place in enumerate(rng.integers(1, length - 1, size=n)):
        x[item, place : place + 2, :2] += [4, 6 * y[item]]
    rows = {"item": np.repeat(np.arange(n), length), "position": np.tile(np.arange(length), n)}
    return plant(path, {1: x.reshape(-1, 6) + seed}, rows=rows, label=y), x + seed


@pytest.mark.parametrize("center", [False, True])
def test_an_attention_probe_scores_an_item_by_its_best_window(tmp_path, monkeypatch, center):
    train, x = transcripts(tmp_path / "train", 0, 60, 12)
    test, z = transcripts(tmp_path / "test", int(center), 40, 90)
    options = {"method": "attention", "window": 4, "center": center}
    tailrace.probe(train, **options).probe().save(tmp_path / "probe")
    saved = tailrace.load_probe(tmp_path / "probe")
    z = z - center * (z[:, 1:].mean((0, 1)) - x[:, 1:].mean((0, 1)))
    value, logit = (z @ saved.weight.numpy().T + saved.bias.numpy()).transpose(2, 0, 1)
    windows = [slice(start, start + 4) for start in range(1, 87)]  # without the first token
    by_window = [(softmax(logit[:, w], axis=1) * value[:, w]).sum(1) for w in windows]
    expected = np.max(by_window, axis=0)

    monkeypatch.setattr(vectors, "BLOCK_BYTES", 4 * 6 * 500)
    result = tailrace.probe(train, test=test, **options)
    np.testing.assert_allclose(margins(result.details), expected, atol=1e-3)
    assert result.summary["auroc"][0].as_py() > 0.95
    tokens = saved.apply(test, per_token=True).details
    np.testing.assert_allclose(tokens["score"], value.ravel(), atol=1e-3)
    weighted = np.asarray(tokens["weight"]) * np.asarray(tokens["score"])
    np.testing.assert_allclose(weighted.reshape(40, 90).sum(1), expected, atol=1e-3)


def test_an_attention_probe_predicts_out_of_fold_held_or_streamed(tmp_path, monkeypatch):
    store, _ = transcripts(tmp_path / "store", 0, 40, 8)
    options = {"method": "attention", "folds": 2, "window": 3}
    held = tailrace.probe(store, shuffled=True, **options)
    (row,) = held.summary.to_pylist()
    assert row["accuracy"] > 0.85 > row["shuffled"]
    store.add_labels({"item": range(40), "fold": at(held, 1, "fold")})
    monkeypatch.setattr(fit, "HELD_BYTES", 0)
    other = tailrace.probe(store, where="fold=0", test=store, test_where="fold=1", **options)
    own = margins(held.details)[at(held, 1, "fold") == 1]
    assert np.corrcoef(own, margins(other.details))[0, 1] > 0.99


def test_polarity_comes_from_any_column_of_two_values_or_from_the_files_names(checkpoint, tmp_path):
    model, stores = tailrace.load(checkpoint()), []
    for name, word in (("towns", "is"), ("neg_towns", "is not")):
        with (tmp_path / f"{name}.csv").open("w") as file:
            rows = [(f"Town {i} {word} in {'AB'[i % 2]}.", i % 2, word) for i in range(20)]
            csv.writer(file).writerows([("statement", "label", "verb"), *rows])
        stores.append(tailrace.capture(model, tmp_path / f"{name}.csv", tmp_path / name, layers=2))
    result = tailrace.probe(stores, method="ttpd")
    assert "neg_towns.csv are taken as negated" in result.notes[0]
    for name in ("verb", "store"):
        named = tailrace.probe(stores, method="ttpd", polarity=name)
        np.testing.assert_allclose(margins(named.details), margins(result.details), atol=1e-2)
    one = tailrace.capture(model, f"{tmp_path}/*.csv", tmp_path / "one", layers=2)
    torch.testing.assert_close(
        tailrace.probe(one, method="ttpd").probe().direction,
        result.probe().direction,
        atol=1e-2,
        rtol=0,
    )
    with pytest.raises(InputError, match="a column `polarity` of 1 and -1"):
        tailrace.probe(stores[0], method="ttpd")
    with pytest.raises(InputError, match="must have two values"):
        tailrace.probe(stores, method="ttpd", polarity="prompt")


@pytest.fixture(scope="module")
def texts(checkpoint, tmp_path_factory):
    model = tailrace.load(checkpoint())
    data = [
        {"prompt": f"Town {i} is in {'AB'[i % 2]}.", "label": i % 2, "polarity": i // 2 % 2}
        for i in range(24)
    ]
    folder = tmp_path_factory.mktemp("texts")
    return model, data, tailrace.capture(model, data, folder, layers=[1, 2], tokens="all")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "mean_difference", "center": True, "layers": 2},
        {"method": "ttpd", "layers": 2},
        {"method": "attention", "layers": 2},
        {"method": "attention", "concatenate": True, "center": True},
    ],
)
def test_a_capture_can_keep_any_probes_scores_in_place_of_the_rows(texts, tmp_path, options):
    model, data, store = texts
    fitted = tailrace.probe(store, folds=2, **options).probe()
    scores = tailrace.capture(model, data[:10], tmp_path, tokens="all", probes=fitted)
    scores = tailrace.capture(model, data[10:], tmp_path, probes=fitted, append=True)
    assert not scores.sites
    found, expected = (fitted.outputs(each, per_token=True) for each in (scores, store))
    close = {"atol": 1e-3 * np.abs(expected.row_scores).max()}
    np.testing.assert_allclose(found.row_scores, expected.row_scores, **close)
    np.testing.assert_allclose(
        margins(fitted.apply(scores).details), expected.scores[:, 0], **close
    )
    if len(fitted.sites) > 1:
        with pytest.raises(InputError, match="2 sites at once"):
            fitted.steer(model, 1.0)
        return
    plain, steered = (
        fitted(model.residuals(["Town"], [2], edits=e)) for e in ([], [fitted.steer(model, 2.0)])
    )
    assert (steered - plain).item() == pytest.approx(2 * fitted.weight[0].norm().item(), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "svm"}, "use logistic, mean_difference, ttpd or attention"),
        ({"method": "mean_difference", "label": "size"}, "needs classes"),
        ({"method": "mean_difference", "C": 3}, "takes no C"),
        ({"method": "ttpd", "label": "kind"}, "tells two classes apart"),
        ({"method": "ttpd"}, "must have two values"),
        ({"method": "attention"}, "--tokens all"),
        ({"method": "attention", "pool": "mean"}, "its own pooling"),
        ({"window": 3}, "takes no window"),
        ({"polarity": "kind"}, "takes no polarity"),
        ({"center": True, "features": True}, "no longer be sparse"),
        ({"concatenate": True, "per_head": True}, "not both"),
    ],
)
def test_what_a_method_cannot_do_is_refused(tmp_path, options, message):
    store, *_ = topic(tmp_path, 1, size=np.arange(80) / 2, kind=np.arange(80) % 3)
    with pytest.raises(InputError, match=message):
        tailrace.probe(store, **options)
