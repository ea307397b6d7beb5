import contextlib
import signal
import threading
import time
from concurrent.futures import CancelledError

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score, roc_curve
from sklearn.model_selection import KFold, PredefinedSplit, StratifiedKFold, cross_val_predict

import tailrace
from tailrace.jobs.core.stats import mean_interval
from tailrace.jobs.probe import fit, pipeline, sites, solver, vectors
from tests.readouts.planted import at, exact_pipeline, plant, residuals

FOLDS = StratifiedKFold(5, shuffle=True, random_state=42)


def classes(n, count, seed=0):
    return np.random.default_rng(seed).integers(count, size=n)


@pytest.mark.parametrize("pca", [24, None])
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("shape", [(120, 200), (300, 40)], ids=["wide", "tall"])
def test_equals_the_exact_pipeline(tmp_path, shape, count, pca):
    y = classes(shape[0], count)
    x = residuals(y, shape[1])
    result = tailrace.probe(plant(tmp_path, {3: x}, label=y), pca=pca)
    expected = cross_val_predict(
        exact_pipeline(pca), x.astype(float), y, cv=FOLDS, method="predict_proba"
    )
    np.testing.assert_allclose(np.exp(at(result, 3, "scores")), expected, atol=1e-3)
    np.testing.assert_array_equal(at(result, 3, "prediction"), expected.argmax(1))
    assert result.summary.column_names[:4] == ["layer", "accuracy", "low", "high"]
    assert result.summary["accuracy"][0].as_py() == (expected.argmax(1) == y).mean()


@pytest.mark.parametrize("pca", [24, None])
@pytest.mark.parametrize("shape", [(120, 200), (300, 40)], ids=["wide", "tall"])
def test_numbers_are_ridge_regressed(tmp_path, shape, pca):
    x = residuals(classes(shape[0], 2), shape[1])
    y = 1e6 + 1e3 * (x[:, 5] / x[:, 5].std() + np.random.default_rng(0).normal(size=len(x)))
    result = tailrace.probe(plant(tmp_path, {1: x}, size=y), label="size", pca=pca, C=0.1)
    folds = KFold(5, shuffle=True, random_state=42)
    expected = cross_val_predict(
        exact_pipeline(pca, C=0.1, regress=True), x.astype(float), y, cv=folds
    )
    np.testing.assert_allclose(at(result, 1, "prediction"), expected, atol=1e-3 * y.std(), rtol=0)
    assert result.summary["r2"][0].as_py() == pytest.approx(r2_score(y, expected), abs=1e-4)


def templated(n, width):
    """A few directions vary a thousand times as much as the rest, as with templated statements."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 3)) @ rng.normal(size=(3, width)) + 1e-3 * rng.normal(size=(n, width))
    return x.astype(np.float32)


@pytest.mark.parametrize("shape", [(130, 200), (300, 90)], ids=["wide", "tall"])
@pytest.mark.parametrize("kind", ["spread", "templated", "separable", "rare"])
def test_probabilities_are_within_a_thousandth_on_hard_inputs(tmp_path, shape, kind):
    y = classes(shape[0], 12) == 0 if kind == "rare" else classes(shape[0], 2) == 0
    x = templated(*shape) if kind == "templated" else residuals(y * 1, shape[1], signal=1)
    C = 1 if kind == "spread" else 1e4
    result = tailrace.probe(plant(tmp_path, {1: x}, label=y), pca=48, C=C)
    expected = cross_val_predict(
        exact_pipeline(48, C=C), x.astype(float), y, cv=FOLDS, method="predict_proba"
    )
    np.testing.assert_allclose(np.exp(at(result, 1, "scores")), expected, atol=1e-3, rtol=0)


def test_a_probe_that_does_not_converge_is_an_error_and_is_not_saved(tmp_path, monkeypatch):
    y = classes(60, 2)
    store = plant(tmp_path, {1: residuals(y, 8)}, label=y)
    monkeypatch.setattr(solver, "MOST_PASSES", 3)
    with pytest.raises(tailrace.InputError, match="did not converge"):
        tailrace.probe(store)
    assert not list(tmp_path.glob("results/*/*.parquet"))


def test_related_items_that_no_rule_knows_get_a_note_with_the_columns_to_group_by(tmp_path):
    rng, town, y = np.random.default_rng(0), np.arange(200) // 2, np.arange(200) % 2
    x = rng.normal(size=(100, 300))[town] + 0.1 * rng.normal(size=(200, 300))
    others = {"id": np.arange(200), "verdict": y * 7 + town % 3, "skewed": rng.random(200) < 0.15}
    store = plant(tmp_path, {1: x}, label=y, Town=town, **others)
    result = tailrace.probe(store)
    assert result.summary["high"][0].as_py() < 0.5
    assert result.notes[-1].endswith("--group. Columns that would do: 'Town'.")
    grouped = tailrace.probe(store, group="town")
    assert grouped.summary["high"][0].as_py() > 0.5
    # A noisy probe that only falls short of naming the commonest class is no sign of them.
    skewed = tailrace.probe(store, "skewed", C=1e3)
    assert skewed.summary["high"][0].as_py() < skewed.summary["chance"][0].as_py()
    assert not any("chance" in note for note in [*grouped.notes, *skewed.notes])


def test_a_label_that_changes_the_folds_gets_new_results(tmp_path):
    y = classes(60, 2)
    store = plant(tmp_path, {1: residuals(y, 8)}, label=y)
    before = tailrace.probe(store)
    store.add_labels({"item": range(60), "FACT": np.arange(60) // 2})
    after = tailrace.probe(store)
    assert after.path != before.path and "algorithm" in after.settings
    assert (np.diff(at(after, 1, "fold").reshape(30, 2)) == 0).all()


def test_an_answer_is_one_of_the_items_own_choices(tmp_path):
    sizes = 2 + classes(150, 4, seed=1)
    y = classes(150, 60) % sizes
    y[y == 3] = 0  # so that one place is never right
    x = residuals(y, 20, signal=0.2)
    choices = [list("abcde"[:size]) for size in sizes]
    store = plant(tmp_path, {1: x}, format="letters", choices=choices, answer=y)
    result = tailrace.probe(store, shuffled=True)
    odds = cross_val_predict(
        exact_pipeline(None), x.astype(float), y, cv=FOLDS, method="predict_proba"
    )
    odds = np.insert(odds, 3, 0, axis=1) * (np.arange(5) < sizes[:, None])
    np.testing.assert_array_equal(at(result, 1, "prediction"), odds.argmax(1))
    assert [len(scores) for scores in result.details["scores"].to_pylist()] == sizes.tolist()
    assert (at(result, 1, "shuffled") < sizes).all()
    assert result.summary["chance"][0].as_py() == pytest.approx(np.mean(1 / sizes))


def test_cloze_scores_each_candidate_and_picks_the_best(tmp_path):
    sizes = 2 + classes(90, 3, seed=1)
    y = classes(90, 12) % sizes
    item = np.repeat(np.arange(90), sizes + 1)
    candidate = np.concatenate([np.arange(-1, size) for size in sizes])
    right = (candidate == y[item]).astype(int)
    x, real = residuals(right, 16), candidate >= 0
    rows = {"item": item, "candidate": pa.array(candidate, mask=~real)}
    choices = [list("abcd"[:size]) for size in sizes]
    store = plant(tmp_path, {1: x}, rows=rows, format="cloze", choices=choices, answer=y)
    result = tailrace.probe(store, pca=8)
    folds = PredefinedSplit(at(result, 1, "fold")[item[real]])
    expected = cross_val_predict(
        exact_pipeline(8), x[real].astype(float), right[real], cv=folds, method="decision_function"
    )
    scores = result.details["scores"].to_pylist()
    np.testing.assert_allclose(np.concatenate(scores), expected, atol=1e-3)
    assert at(result, 1, "prediction").tolist() == [np.argmax(row) for row in scores]


@pytest.mark.parametrize("column", ["prompt", "fact", "Fact ", "story"])
def test_copies_do_not_leak_across_folds(tmp_path, column):
    """The labels are noise, so only a copy in the training folds could give one away."""
    source = np.tile(np.arange(80), 3)
    y = classes(80, 2)[source]
    x = np.random.default_rng(0).normal(size=(80, 300))[source]
    store = plant(tmp_path, {1: x}, label=y, **{column: [f"text {i}" for i in source]})
    result = tailrace.probe(store, group="story" if column == "story" else None)
    folds = at(result, 1, "fold").reshape(3, 80)
    assert (folds == folds[0]).all()
    assert result.summary["accuracy"][0].as_py() < 0.7
    row, hits = result.summary.to_pylist()[0], at(result, 1, "prediction") == y
    assert (row["low"], row["high"]) == pytest.approx(mean_interval(hits[:80])[1:3])
    if column == "story":
        assert tailrace.probe(store).summary["accuracy"][0].as_py() > 0.9


def test_groups_and_equal_prompts_chain(tmp_path):
    y, pairs = classes(60, 2), np.arange(60)
    prompts, groups = (pairs // 2).astype(str), (pairs + 1) // 2 + 100 * (pairs // 6)
    store = plant(tmp_path, {1: residuals(y, 8)}, label=y, prompt=prompts, story=groups)
    folds = at(tailrace.probe(store, group="story"), 1, "fold").reshape(10, 6)
    assert (folds == folds[:, :1]).all() and len(np.unique(folds)) == 5


@pytest.mark.parametrize("pool", ["last", "mean", "none"])
def test_token_stores_pool_without_the_first_token_and_stream_alike(pool, monkeypatch, tmp_path):
    y, lengths = classes(70, 2), 2 + classes(70, 9, seed=2)
    item, position = np.repeat(np.arange(70), lengths), np.concatenate([*map(np.arange, lengths)])
    x = residuals(y[item], 12)
    x[position == 0] *= 100
    store = plant(tmp_path / "tokens", {1: x}, rows={"item": item, "position": position}, label=y)
    x, item = x[position > 0].astype(float), item[position > 0]
    parts = np.split(x, np.flatnonzero(np.diff(item)) + 1)
    if pool != "none":
        x = np.stack([part[-1] if pool == "last" else part.mean(0) for part in parts])
        item = np.arange(70)
    held = tailrace.probe(store, pool=pool, pca=6)
    folds = PredefinedSplit(at(held, 1, "fold")[item])
    logits = cross_val_predict(exact_pipeline(6), x, y[item], cv=folds, method="decision_function")
    expected = np.bincount(item, logits) / np.bincount(item)

    monkeypatch.setattr(fit, "HELD_BYTES", 0)
    monkeypatch.setattr(pipeline, "PROJECTED_CELLS", 0)
    monkeypatch.setattr(vectors, "BLOCK_BYTES", 4 * 12 * 50)
    read, sizes = sites.read, []
    monkeypatch.setattr(sites, "read", lambda *args: sizes.append(len(args[2])) or read(*args))
    streamed = tailrace.probe(store, pool=pool, pca=6, out=tmp_path / "out")
    assert max(sizes) < 60 and sum(sizes) > 3 * len(x)
    for result in (held, streamed):
        np.testing.assert_allclose(np.diff(at(result, 1, "scores"))[:, 0], expected, atol=1e-3)


def test_a_layer_that_is_constant_predicts_the_commonest_class(tmp_path):
    y = np.array([0, 1, 1, 1, 2] * 8)
    for name, width in (("tall", 5), ("wide", 50)):
        store = plant(tmp_path / name, {0: np.full((40, width), 0.3)}, label=y)
        assert set(at(tailrace.probe(store), 0, "prediction")) == {1}


def test_shuffled_labels_are_at_chance_and_change_nothing_else(tmp_path):
    y = classes(400, 4)
    store = plant(tmp_path, {1: residuals(y, 16, signal=2)}, label=y)
    result = tailrace.probe(store, shuffled=True)
    (row,) = result.summary.to_pylist()
    assert row["accuracy"] > 0.9 and 0.18 < row["shuffled"] < 0.32
    assert result.details["scores"] == tailrace.probe(store).details["scores"]


def test_two_classes_get_auroc_and_recall_for_the_positive_one(tmp_path):
    y = classes(400, 2)
    names = np.array(["honest", "deceptive"])[y].tolist()
    store = plant(tmp_path, {1: residuals(y, 16)}, label=[None, "", *names[2:]])
    result = tailrace.probe(store, positive="deceptive")
    scores, (row,) = at(result, 1, "scores")[:, 1], result.summary.to_pylist()
    alarms, hits, _ = roc_curve(y[2:], scores, drop_intermediate=False)
    assert row["auroc"] == pytest.approx(roc_auc_score(y[2:], scores))
    assert row["recall_at_1pct"] == pytest.approx(hits[alarms <= 0.01].max())
    assert set(at(result, 1, "prediction")) == {"honest", "deceptive"}
    assert result.notes[0].startswith("2 of 400 items are left out")


def test_results_are_reused_only_while_the_settings_match(tmp_path, monkeypatch):
    y = classes(60, 2)
    store = plant(tmp_path, {1: residuals(y, 8), 2: residuals(y, 8, seed=1)}, label=y)
    fitted, read = [], fit.ProbeFitter.read
    monkeypatch.setattr(fit.ProbeFitter, "read", lambda self, n: fitted.append(n) or read(self, n))
    first = tailrace.probe(store, layers=[2])
    both = tailrace.probe(store.path)
    assert fitted == [2, 1] and both.path == first.path
    assert both.path.startswith(f"{store.path}/results/")
    assert tailrace.probe(store).summary == both.summary and fitted == [2, 1]
    others = [tailrace.probe(store, **change) for change in ({"C": 2}, {"seed": 1}, {"pca": 3})]
    assert len({result.path for result in (both, *others)}) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "missing"}, "no column 'missing'"),
        ({"label": "answer"}, "no item has a value"),
        ({"label": "same"}, "nothing to predict"),
        ({"label": "prompt", "task": "regress"}, "finite numbers"),
        ({"group": "same"}, "5 folds need"),
        ({"positive": 7}, "positive must be"),
        ({"pool": "mean"}, "--tokens all"),
        ({"pool": "none"}, "--tokens all"),
        ({"label": "size", "positive": 1}, "not read as two"),
        ({"label": "endless"}, "finite"),
        ({"other_weights": True}, "about the test store"),
        ({"test_pool": "mean"}, "about the test store"),
        ({"features": True, "pca": 8}, "has no PCA"),
        ({"layers": [9]}, "no layer 9"),
        ({"folds": 1}, "folds is 1"),
        ({"pca": -1}, "pca is -1"),
        ({"C": 0}, "C is 0"),
        ({"workers": 0}, "workers is 0"),
    ],
)
def test_mistakes_are_explained(tmp_path, options, message):
    y = classes(30, 2)
    store = plant(
        tmp_path,
        {1: residuals(y, 8)},
        label=y,
        same=["x"] * 30,
        size=np.arange(30) / 2,
        endless=np.where(y, np.inf, 0),
    )
    with pytest.raises((tailrace.InputError, tailrace.StoreError), match=message):
        tailrace.probe(store, **options)


def test_gaps_among_numbers_are_items_with_no_label(tmp_path):
    y = classes(60, 2)
    texts = ["NA" if i % 10 == 0 else "NaN" if i == 1 else str(v) for i, v in enumerate(y)]
    clean = [None if text.startswith("N") else text for text in texts]
    store = plant(tmp_path, {1: residuals(y, 8)}, Saved=texts, clean=clean)
    result = tailrace.probe(store, "saved")
    assert result.summary == tailrace.probe(store, "clean").summary
    assert result.notes[0].startswith("7 of 60 items are left out")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["yes", "no", "Yes "], "has both 'Yes ' and 'yes'"),
        (["yes", "no", "NA"], "'NA', which may mean that an item has no label"),
        (["0.5", "1.5", "2.5", "#DIV/0!"], "mostly numbers, but has '#DIV/0!'"),
        (["0,5", "1,5", "2"], "decimal comma"),
        (["0", "1", "1.0"], "has both '1' and '1.0'"),
        (["0", "1", "false", "true"], "has both '0' and 'false'"),
    ],
)
def test_slips_in_labels_are_not_taken_for_classes_unasked(tmp_path, values, message):
    y = classes(60, len(values))
    store = plant(tmp_path, {1: residuals(y, 8)}, label=[values[i] for i in y])
    with pytest.raises(tailrace.InputError, match=f"(?s){message}.*--task classify"):
        tailrace.probe(store)
    assert tailrace.probe(store, task="classify").settings["label"]["classes"] == sorted(values)


def test_decimal_commas_are_regressed_on_unless_they_may_mark_thousands(tmp_path):
    y = classes(60, 3)
    columns = {"point": y + 0.5, "comma": [f"{v},5" for v in y], "odd": [f"1,{v}00" for v in y]}
    store = plant(tmp_path, {1: residuals(y, 8)}, **columns)
    comma, point = (tailrace.probe(store, name, task="regress") for name in ("comma", "point"))
    assert comma.summary == point.summary
    with pytest.raises(tailrace.InputError, match="finite numbers"):
        tailrace.probe(store, "odd", task="regress")


def test_a_misspelt_keyword_gets_the_nearest():
    with pytest.raises(TypeError, match=r"probe\(\) has no keyword 'layer'. Did you mean 'layers'"):
        tailrace.probe("nowhere", layer=3)


def test_ctrl_c_stops_every_thread_and_a_rerun_fits_only_the_rest(tmp_path, monkeypatch):
    y = classes(200, 2)
    store = plant(tmp_path / "store", {n: residuals(y, 8, seed=n) for n in (1, 2, 3)}, label=y)
    read, stopped, fitted = fit.ProbeFitter.read, threading.Event(), []

    def endless_at_layer_3(fitter, layer):
        blocks = read(fitter, layer)
        if layer == 3:
            while len(list((tmp_path / "store").glob("results/*/*.parquet"))) < 2:
                time.sleep(0.01)
            time.sleep(0.2)  # a signal that comes just as a wait begins does not end that wait
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            with contextlib.suppress(CancelledError):
                for _ in range(2000):
                    list(blocks()), time.sleep(0.01)
                return blocks
            stopped.set()
            raise CancelledError
        return blocks

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(fit.ProbeFitter, "read", endless_at_layer_3)
    with pytest.raises(KeyboardInterrupt):
        tailrace.probe(store)
    assert stopped.wait(10)
    monkeypatch.setattr(fit.ProbeFitter, "read", lambda p, n: fitted.append(n) or read(p, n))
    resumed = tailrace.probe(store)
    assert fitted == [3]
    assert resumed.summary == tailrace.probe(store, out=tmp_path / "fresh").summary


def test_an_unfinished_store_is_refused(tmp_path):
    y = classes(30, 2)
    store = plant(tmp_path, {1: residuals(y, 8)}, label=y)
    store.add_layers([2])
    with pytest.raises(tailrace.StoreError, match="not complete at layer 2"):
        tailrace.probe(store)
