"""A capture that keeps only codes and scores, against encoding and scoring stored rows."""

import numpy as np
import pytest

import tailrace
from tailrace import InputError, StoreError
from tests.gpus import GPUS
from tests.sae.test_sites import random_sae

Z = "blocks.1.attn.hook_z"
ITEMS = [{"prompt": f"{'ab'[n % 2] * (3 + n % 5)} number {n}", "label": n % 2} for n in range(90)]


@pytest.fixture(scope="module")
def model(checkpoint):
    return tailrace.load(checkpoint(), device="cpu")


@pytest.fixture(scope="module")
def full(model, tmp_path_factory):
    return tailrace.capture(model, ITEMS, tmp_path_factory.mktemp("f"), sites=[2, Z], tokens="all")


@pytest.fixture(scope="module")
def readers(full):
    saes = [random_sae(48, layer=2, k=5), random_sae(full.read(Z)[0].numel(), site=Z)]
    return {"saes": saes, "probes": tailrace.probe(full, layers=2, pca=8).probe()}


def assert_reduced(store, full, saes, probes):
    assert store.sites == [] and store.info()["complete"] and store.verify() == []
    for sae in saes:
        expected = sae.encode(full.read(sae.site)).to_dense()
        np.testing.assert_allclose(
            tailrace.features(store, sae.site).read().toarray(), expected, atol=1e-4
        )
    details = probes.apply(store, per_token=True).details
    assert details.select(["item", "position"]) == full.rows.select(["item", "position"])
    assert details["row"].to_pylist() == list(range(full.n_rows))
    np.testing.assert_allclose(details["score"], probes(full.read(2)), atol=1e-4)


def test_only_codes_and_scores_are_kept_and_they_extend_with_an_append(
    model, full, readers, tmp_path
):
    tailrace.capture(model, ITEMS[:50], tmp_path, tokens="all", **readers)
    store = tailrace.capture(model, ITEMS[50:], tmp_path, tokens="all", append=True, **readers)
    assert_reduced(store, full, **readers)
    sae, probe = readers["saes"][0], readers["probes"]
    ours, theirs = (tailrace.encode_sae(each, sae).summary.to_pylist()[0] for each in (store, full))
    assert ours == pytest.approx(theirs, rel=1e-4)
    ours, theirs = (probe.apply(each).details["scores"].to_pylist() for each in (store, full))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    ours, theirs = (tailrace.probe(each, features=True, layers=2).summary for each in (store, full))
    assert ours["accuracy"] == theirs["accuracy"]


def test_what_does_not_fit_the_model_is_refused_before_anything_is_written(
    checkpoint, model, readers, tmp_path
):
    with pytest.raises(InputError, match="width 7"):
        tailrace.capture(model, ITEMS, tmp_path / "a", saes=random_sae(7, layer=2))
    with pytest.raises(StoreError, match="weights"):
        tailrace.capture(checkpoint(seed=5), ITEMS, tmp_path / "a", probes=readers["probes"])
    assert not (tmp_path / "a").exists()


def test_a_probe_of_a_packed_store_leaves_out_each_contexts_first_token(model, readers, tmp_path):
    store, probe = tailrace.capture(model, ITEMS, tmp_path, layers=2, pack=8), readers["probes"]
    rows, scores = store.rows, probe(store.read(2)).numpy()
    kept = np.asarray(rows["context_position"]) > 0
    items = np.asarray(rows["item"])[kept]
    margins = np.diff(probe.apply(store).details["scores"].to_pylist())[:, 0]
    np.testing.assert_allclose(
        margins, np.bincount(items, scores[kept]) / np.bincount(items), atol=1e-4
    )


@pytest.mark.parametrize("device", GPUS)
def test_on_a_gpu(checkpoint, full, readers, tmp_path, device):
    options = {"device": device, "dtype": "float32", "tokens": "all"}
    assert_reduced(
        tailrace.capture(checkpoint(), ITEMS, tmp_path, **options, **readers), full, **readers
    )
