import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import tailrace
from tailrace.cli.main import main
from tailrace.jobs.probe import fit
from tests.capture.questions import questions
from tests.readouts.planted import at, exact_pipeline, plant, residuals

Y = np.random.default_rng(0).integers(2, size=150)
X = residuals(Y, 20)


@pytest.fixture
def stores(tmp_path):
    train = plant(tmp_path / "train", {1: X[:90], 2: X[:90] * 0}, label=Y[:90])
    return train, plant(tmp_path / "test", {1: X[90:], 2: X[90:]}, label=Y[90:])


@pytest.mark.parametrize("pca", [6, None])
def test_fits_on_one_store_and_scores_another(stores, pca):
    result = tailrace.probe(stores[0], test=stores[1], pca=pca)
    expected = (
        exact_pipeline(pca)
        .fit(X[:90].astype(float), Y[:90])
        .decision_function(X[90:].astype(float))
    )
    np.testing.assert_allclose(np.diff(at(result, 1, "scores"))[:, 0], expected, atol=1e-3)
    assert result.summary["auroc"].to_pylist() == pytest.approx(
        [roc_auc_score(Y[90:], expected), 0.5]
    )
    fitted = result.probe()
    assert fitted.layer == 1
    np.testing.assert_allclose(fitted(torch.tensor(X[90:])), expected, atol=1e-3)
    step = torch.tensor(X[90:]).double() + fitted.direction
    np.testing.assert_allclose(
        fitted(step).numpy() - expected, float(fitted.weight.norm()), atol=1e-3
    )


def test_a_saved_probe_gives_the_same_and_is_not_overwritten(stores, tmp_path):
    train, test = stores
    path = tmp_path / "new" / "probe.safetensors"
    tailrace.probe(train).probe(1).save(path)
    loaded = tailrace.load_probe(path)
    expected = tailrace.probe(train, test=test, layers=1)
    assert loaded.apply(test).details == expected.details
    assert loaded.apply(test).summary == expected.summary
    loaded.save(path)  # the same probe again is no loss
    other = tailrace.probe(train, C=0.1).probe(1)
    with pytest.raises(tailrace.InputError, match="exists already"):
        other.save(path)
    assert torch.equal(tailrace.load_probe(path).weight, loaded.weight)
    other.save(path, overwrite=True)
    assert torch.equal(tailrace.load_probe(path).weight, other.weight)
    whole = path.read_bytes()
    flipped = whole[:-1] + bytes([whole[-1] ^ 1])
    for damaged in (whole[:-9], flipped, whole.replace(b'layer\\": 1', b'layer\\": 2')):
        path.write_bytes(damaged)
        with pytest.raises(tailrace.InputError, match="damaged"):
            tailrace.load_probe(path)
    with pytest.raises(tailrace.InputError, match="not finite"):
        loaded(torch.full((20,), torch.nan))


def test_other_weights_are_refused_unless_meant(stores, tmp_path):
    train, test = stores
    other = plant(tmp_path / "other", {1: X[90:]}, label=Y[90:], identity={"weights": "other"})
    fitted = tailrace.probe(train).probe(1)
    for run in (fitted.apply, lambda store, **told: tailrace.probe(train, test=store, **told)):
        with pytest.raises(tailrace.StoreError, match="other_weights=True"):
            run(other)
        assert run(other, other_weights=True).details == fitted.apply(test).details
    with pytest.raises(tailrace.InputError, match="vectors of 20"):
        fitted.apply(plant(tmp_path / "narrow", {1: X[:, :5]}, label=Y), other_weights=True)


def test_test_stores_that_are_unlabelled_mislabelled_or_seen(stores, tmp_path):
    train, test = stores
    bare = tailrace.probe(train, test=plant(tmp_path / "bare", {1: X[90:]}, note=Y[90:]))
    assert bare.details == tailrace.probe(train, test=test, layers=1).details
    assert bare.summary["accuracy"].to_pylist() == [None]
    as_text = plant(tmp_path / "text", {1: X[90:]}, label=Y[90:].astype(str))
    assert tailrace.probe(train, test=as_text).summary["auroc"][0].as_py() > 0.5
    with pytest.raises(tailrace.InputError, match="has the value 2"):
        tailrace.probe(train, test=plant(tmp_path / "wrong", {1: X[90:]}, label=Y[90:] + 1))
    itself = tailrace.probe(train, test=train)
    assert itself.summary["accuracy"].to_pylist() == [None] * 2 and len(itself.details) == 180
    assert itself.notes[0].startswith("90 of 90 items were in the training data")


@pytest.mark.parametrize("column", ["prompt", "Fact", "town"])
def test_items_that_were_trained_on_get_scores_and_count_in_no_metric(tmp_path, column):
    names, group = np.arange(150).astype(str), "town" if column == "town" else None
    labels = [None, *Y[1:90]]  # so the first item is not trained on
    train = plant(tmp_path / "train", {1: X[:90]}, label=labels, **{column: names[:90]})
    order, fresh = np.r_[0:30, 90:150], np.r_[0, 90:150]
    mixed = plant(
        tmp_path / "mixed", {1: X[order]}, label=Y[order], **{column.lower(): names[order]}
    )
    clean = plant(tmp_path / "clean", {1: X[fresh]}, label=Y[fresh])
    tailrace.probe(train, group=group).probe().save(tmp_path / "probe")
    expected = tailrace.probe(train, test=clean).summary
    applied = tailrace.load_probe(tmp_path / "probe").apply(mixed)
    for result in (applied, tailrace.probe(train, test=mixed, group=group)):
        assert result.summary == expected
        assert at(result, 1, "seen").tolist() == [i not in fresh for i in order]
        assert np.isfinite(at(result, 1, "scores")).all()


def test_the_layer_is_picked_on_the_training_store(tmp_path):
    noise = np.random.default_rng(1).normal(size=X.shape)
    train = plant(tmp_path / "train", {1: noise[:90], 2: X[:90]}, label=Y[:90])
    test = plant(tmp_path / "test", {1: noise[90:], 2: X[90:]}, label=1 - Y[90:])
    result = tailrace.probe(train, test=test)
    assert np.argmax(result.summary["accuracy"]) == 0 and result.probe().layer == 2


def token_store(path, kind, **identity):
    """Fifty items of three tokens."""
    rows = {"item": np.arange(150) // 3, "position": np.arange(150) % 3}
    more = {"messages": [[{"role": "user"}]] * 50} if kind == "transcript" else {}
    return plant(path, {1: X}, rows=rows, label=Y[::3], identity=identity, **more)


@pytest.mark.parametrize("kind", ["text", "transcript", "assistant"])
def test_a_last_token_probe_asks_which_tokens_of_a_transcript_to_score(stores, tmp_path, kind):
    store = token_store(tmp_path / kind, kind, tokens="assistant" if kind == "assistant" else "all")
    fitted = tailrace.probe(stores[0]).probe(1)
    outputs = fitted(torch.tensor(X)).reshape(50, 3)
    averaged = outputs if kind == "assistant" else outputs[:, 1:]
    for pool, expected in (("last", outputs[:, -1]), ("mean", averaged.mean(1))):
        direct = tailrace.probe(stores[0], test=store, test_pool=pool)
        for result in (fitted.apply(store, pool=pool), direct):
            np.testing.assert_allclose(np.diff(at(result, 1, "scores"))[:, 0], expected, atol=1e-4)
    if kind == "text":
        assert fitted.apply(store).details == fitted.apply(store, pool="last").details
    else:
        for run in (fitted.apply, lambda test: tailrace.probe(stores[0], test=test)):
            with pytest.raises(tailrace.InputError, match="Say which to score"):
                run(store)
    assert len(tailrace.probe(store, pool="last").probe().apply(store).details) == 50


def test_means_with_and_without_the_first_token_are_never_mixed(tmp_path):
    pooled = {"tokens": "all", "pool": "mean"}
    old = plant(tmp_path / "old", {1: X}, label=Y, identity=pooled)
    new = plant(tmp_path / "new", {1: X}, label=Y, identity=pooled | {"mean_from": 1})
    tokens = token_store(tmp_path / "tokens", "text")
    for train, test in ((old, new), (new, old), (tokens, old)):
        with pytest.raises(tailrace.InputError, match="include the first token"):
            tailrace.probe(train, test=test)
    assert tailrace.probe(tokens, test=new).summary["n"].to_pylist() == [150]


def test_a_lone_first_token_is_refused(tmp_path):
    rows = {"item": [0, 0, 1], "position": [0, 1, 0]}
    with pytest.raises(tailrace.InputError, match=r"item 1 of .* has one token"):
        tailrace.probe(plant(tmp_path, {1: X[:3]}, rows=rows, label=[0, 1]))


def test_steering_moves_the_probes_own_output(checkpoint, tmp_path):
    model = tailrace.load(checkpoint())
    data = [{"prompt": item["question"], "label": item["answer"]} for item in questions(30)]
    fitted = tailrace.probe(tailrace.capture(model, data, tmp_path, layers=2)).probe()

    def output(*edits):
        return fitted(model.residuals(["What is it?"], [2], edits=edits)).item()

    shift = 3 * float(fitted.weight.norm())
    assert output(fitted.steer(model, 3)) == pytest.approx(output() + shift, rel=1e-4)
    assert output(fitted.steer(model, 3, towards="A")) == pytest.approx(output() - shift, rel=1e-4)
    with pytest.raises(tailrace.StoreError, match="another model"):
        fitted.steer(tailrace.load(checkpoint(seed=1)), 3)


def test_the_commands_save_and_apply(stores, tmp_path, capsys):
    train, test = (store.path for store in stores)
    path = str(tmp_path / "probe.safetensors")
    assert main(["probe", train, "--test", test, "--pca", "0", "--save", path, "--json"]) == 0
    fitted = json.loads(capsys.readouterr().out)
    assert main(["apply-probe", path, test, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["summary"] == fitted["summary"][:1]
    assert main(["apply-probe", path, test, "--per-token", "--json"]) == 0
    saved = pq.read_table(json.loads(capsys.readouterr().out)["path"])
    assert saved == tailrace.load_probe(path).apply(test, per_token=True).details
    assert saved.column_names == ["row", "item", "position", "score"]
    with pytest.raises(tailrace.InputError, match="is a folder"):
        tailrace.load_probe(train)


def test_a_probe_on_stored_features_equals_one_on_their_matrix(stores, tmp_path, monkeypatch):
    train, test = stores

    def autoencoder(seed):
        weights = torch.randn(20, 300, generator=torch.Generator().manual_seed(seed))
        tensors = {"W_enc": weights, "W_dec": weights.T, "b_enc": torch.zeros(300)}
        return tailrace.SAE(**tensors, b_dec=torch.tensor(X.mean(0)), layer=1, k=12)

    with pytest.raises(tailrace.InputError, match="sae encode"):
        tailrace.probe(train, features=True)
    sae = autoencoder(0)
    tailrace.encode_sae(train, sae)
    tailrace.encode_sae(test, autoencoder(1))
    with pytest.raises(tailrace.InputError, match="same autoencoder"):
        tailrace.probe(train, test=test, features=True)
    tailrace.encode_sae(test, sae)

    code = sae.encode(torch.tensor(X)).to_dense().double().numpy()
    pipeline, held = exact_pipeline(None), tailrace.probe(train, features=True)
    folds = PredefinedSplit(at(held, 1, "fold"))
    expected = cross_val_predict(pipeline, code[:90], Y[:90], cv=folds, method="predict_proba")
    monkeypatch.setattr(fit, "HELD_BYTES", 0)
    for result in (held, tailrace.probe(train, features=True, out=tmp_path / "streamed")):
        np.testing.assert_allclose(np.exp(at(result, 1, "scores")), expected, atol=1e-3)
    held.probe().save(tmp_path / "probe")
    applied = tailrace.load_probe(tmp_path / "probe").apply(test, features=sae)
    expected = pipeline.fit(code[:90], Y[:90]).predict_proba(code[90:])
    np.testing.assert_allclose(np.exp(at(applied, 1, "scores")), expected, atol=1e-3)
