import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import tailrace
from tailrace import InputError, StoreError, encode_sae
from tailrace.cli.main import main
from tailrace.jobs.sae import features
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.formats import write_saelens
from tailrace.jobs.sae.quality import measure
from tests.capture.questions import questions
from tests.models import D_MODEL

N = 130


def random_sae(layer, d_model=D_MODEL, seed=0, **more):
    torch.manual_seed(seed)
    W = torch.randn(N, d_model) / d_model**0.5
    biases = {"b_enc": torch.randn(N) - 2, "b_dec": torch.randn(d_model)}
    return SAE(W_enc=W.T, W_dec=W, layer=layer, **biases, **more)


def dense(sae, x):
    code = ((x.double() - sae.b_dec) @ sae.W_enc.double() + sae.b_enc).relu()
    return code * (code >= code.topk(sae.k).values[:, -1:]) if sae.k else code


@pytest.fixture
def store(model, tmp_path, monkeypatch):
    """One of several units."""
    monkeypatch.setattr(features, "MOST_ROWS_PER_UNIT", 128)
    data, path = questions(16), tmp_path / "store"
    return tailrace.capture(model, data, path, layers=[1, 3], tokens="all", format="cloze")


@pytest.mark.parametrize("k", [None, 6])
def test_stored_features_and_their_figures_equal_the_formula(store, k):
    sae, x = random_sae(3, k=k), store.read(3).double()
    result, code = encode_sae(store, {3: sae, 2: random_sae(2)}), dense(sae, x)
    stored = pickle.loads(pickle.dumps(features.features(store)))
    assert stored.n_units > 3
    np.testing.assert_allclose(stored.read().toarray(), code, atol=1e-5)
    for rows in ([300, 5, 0, 5], slice(100, 260), []):
        np.testing.assert_allclose(stored.read(rows).toarray(), code[rows], atol=1e-5)

    def unexplained(rows):
        error = code[rows] @ sae.W_dec.double() + sae.b_dec - x[rows]
        return float(error.square().sum() / (x[rows] - x[rows].mean(0)).square().sum())

    expected = {
        "layer": 3,
        "unexplained_variance": unexplained(np.asarray(store.rows["position"]) > 0),
        "active": float((code > 0).sum() / len(x)),
        "unused": float((code.sum(0) == 0).double().mean()),
        "outsized": 16,
        "with_outsized": unexplained(slice(None)),
    }
    assert result.summary.to_pylist() == [pytest.approx(expected, rel=1e-5)]
    assert "lacks layers [2]" in result.notes[0]
    fired = code[:, result.details["latent"].to_pylist()]
    np.testing.assert_allclose(result.details["largest"], fired.amax(0), atol=1e-5)
    np.testing.assert_allclose(result.details["mean"], fired.sum(0) / (fired > 0).sum(0), atol=1e-5)


def test_outsized_rows_do_not_flatter_the_figure():
    eye = torch.eye(8)
    sae = SAE(W_enc=eye[:, :1], W_dec=eye[:1], b_enc=torch.zeros(1), b_dec=torch.zeros(8))
    x = torch.randn(500, 8, generator=torch.manual_seed(0))
    x[7, 0] = 19_000
    _, everything, ordinary, _ = measure(sae, x)
    assert everything.fvu < 0.001 and ordinary.fvu > 0.9 and ordinary.rows == 499


def test_encoding_resumes_and_keeps_autoencoders_apart(store):
    sae, other = random_sae(1), random_sae(1, seed=1)
    first = encode_sae(store, sae)
    parts = sorted(Path(features.features(store).results.path).glob("*.parquet"))
    parts.pop(2).unlink()
    times = [part.stat().st_mtime_ns for part in parts]
    with pytest.raises(StoreError, match="not complete"):
        features.features(store)
    assert features.find_features(store, sae) is None
    again = encode_sae(store, sae)
    assert (again.summary, again.details) == (first.summary, first.details)
    assert [part.stat().st_mtime_ns for part in parts] == times
    encode_sae(store, other)
    with pytest.raises(InputError, match="several autoencoders"):
        features.features(store, 1)
    for each in (sae, other):
        code = features.features(store, sae=each).read().toarray()
        np.testing.assert_allclose(code, dense(each, store.read(1)), atol=1e-5)
        assert features.find_features(store, each).sae == each.fingerprint
    assert store.verify() == []


def test_ray_tasks_store_the_same_features(store, tmp_path, request):
    from tailrace.engine.parallel import cluster

    request.addfinalizer(cluster.disconnect)
    sae = random_sae(3, k=4)
    here, there = encode_sae(store, sae), encode_sae(store, sae, workers=1, out=tmp_path / "out")
    assert here.summary.to_pylist() == [pytest.approx(there.summary.to_pylist()[0])]
    codes = [features.features(store, out=out).read().toarray() for out in (None, tmp_path / "out")]
    np.testing.assert_allclose(*codes, atol=1e-6)


@pytest.mark.parametrize(
    ("saes", "options", "message"),
    [
        (random_sae(2), {}, r"read layers \[2\]; the store has \[1, 3\]"),
        (random_sae(9), {}, "layers 0 to 4"),
        (random_sae(3), {"layers": [1]}, "no autoencoder reads layer 1"),
        ({1: random_sae(3)}, {}, "reads layer 3, not layer 1"),
        (random_sae(3, d_model=40), {}, "width 40"),
        (replace(random_sae(3), layer=None, site=None), {}, "does not say which layer"),
        (random_sae(3), {"device": "cuda", "workers": 1}, "Ray tasks encode on CPUs"),
    ],
)
def test_a_mismatch_is_refused(every_token, saes, options, message):
    with pytest.raises(InputError, match=message):
        encode_sae(every_token, saes, **options)
    assert features.encoded_sites(every_token) == []


def test_top_examples_show_the_token_in_its_own_text(store, model, tmp_path, capsys):
    sae = random_sae(3)
    write_saelens(sae, tmp_path / "sae", {})
    assert main(["sae", "encode", store.path, str(tmp_path / "sae")]) == 0
    code, rows = dense(sae, store.read(3)), store.rows.to_pylist()
    latent = int((code > 0).sum(0).argmax())
    capsys.readouterr()
    assert main(["sae", "top", store.path, str(latent), "-n", "99", "--json"]) == 0
    examples = json.loads(capsys.readouterr().out)["examples"]
    assert [e["value"] for e in examples] == pytest.approx(code[:, latent].topk(99)[0], abs=1e-5)
    assert {rows[e["row"]]["candidate"] is None for e in examples} == {True, False}
    for example in examples:
        row, item = rows[example["row"]], store.items.to_pylist()[example["item"]]
        assert example["value"] == pytest.approx(float(code[example["row"], latent]), abs=1e-5)
        assert example["token"] == model.tokenizer.decode([row["token"]])
        answer = "" if row["candidate"] is None else " " + item["choices"][row["candidate"]]
        shown = example["before"] + example["token"] + example["after"]
        assert shown in f"<s>{item['prompt']}{answer}"
    assert main(["sae", "top", store.path, str(N)]) == 1


def test_a_released_autoencoder_and_its_codes_open_and_are_reused(tmp_path):
    released = shutil.copytree(Path(__file__).parent / "version_1", tmp_path / "released")
    store = tailrace.open(Path(__file__).parents[1] / "store/version_1/plain")
    sae, before = tailrace.load_sae(released / "layer_3"), sorted(released.rglob("*"))
    stored = tailrace.features(store, sae=sae, out=released / "codes")
    np.testing.assert_allclose(stored.read().toarray(), sae.encode_dense(store.read(3)), rtol=1e-4)
    expected = pytest.approx(*json.loads((released / "summary.json").read_text()))
    for out in (released / "codes", tmp_path / "again"):
        assert encode_sae(store, sae, out=out).summary.to_pylist() == [expected]
    assert sorted(released.rglob("*")) == before
