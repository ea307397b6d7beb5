"""Probes of sites and of single heads, and readouts of several segments."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tailrace
from tailrace import InputError

Z, NEURONS = "blocks.1.attn.hook_z", "blocks.1.mlp.hook_post"
RNG = np.random.default_rng(0)
ITEMS = [
    {
        "prompt": " ".join(RNG.choice(list("abcde" if i % 2 else "cdefg"), 5)) + f" {i}",
        "label": i % 2,
    }
    for i in range(120)
]


@pytest.fixture(scope="module")
def model(checkpoint):
    return tailrace.load(checkpoint(), device="cpu")


@pytest.fixture(scope="module")
def store(model, tmp_path_factory):
    return tailrace.capture(model, ITEMS, tmp_path_factory.mktemp("s"), sites=[2, Z, NEURONS])


def reference_scores(x):
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10, max_iter=2000))
    return pipeline.fit(x.double(), [item["label"] for item in ITEMS]).decision_function(x.double())


def test_sites_of_several_widths_are_probed_together(store):
    result = tailrace.probe(store, sites=[2, Z, NEURONS], pca=0)
    assert result.summary["site"].to_pylist() == [Z, NEURONS, "2"]
    assert result.details["site"].unique().to_pylist() == [Z, NEURONS, "2"]
    for site in Z, NEURONS:
        x = store.read(site)
        np.testing.assert_allclose(result.probe(site)(x), reference_scores(x.flatten(1)), atol=1e-2)


def test_each_head_gets_a_probe_that_can_be_saved_applied_and_steered_by(store, model, tmp_path):
    result, z = tailrace.probe(store, per_head=True, pca=0), store.read(Z)
    assert result.summary["head"].to_pylist() == list(range(z.shape[1]))
    assert result.plot().axes[0].images[0].get_array().shape == (1, z.shape[1])
    assert result.probe().head == np.argmax(result.summary["accuracy"])
    result.probe(Z, head=2).save(tmp_path / "probe")
    probe = tailrace.load_probe(tmp_path / "probe")
    np.testing.assert_allclose(probe(z), reference_scores(z[:, 2]), atol=1e-2)
    np.testing.assert_allclose(
        probe.apply(store, per_token=True).details["score"], probe(z), atol=1e-5
    )
    steered = model.activations(ITEMS[0]["prompt"], [Z], edits=[probe.steer(model, 3.0)])[Z]
    expected = z[:1].clone()
    expected[0, 2] += 3 * probe.direction
    torch.testing.assert_close(steered, expected, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="has no heads"):
        tailrace.probe(store, sites=NEURONS, per_head=True)


def test_two_stores_give_the_numbers_of_one_and_a_copy_stays_in_its_fold(model, tmp_path):
    items = [*ITEMS, {**ITEMS[3], "prompt": ITEMS[3]["prompt"].upper()}]
    one, *halves = (
        tailrace.capture(model, part, tmp_path / str(len(part)), layers=2)
        for part in (items, items[:50], items[50:])
    )
    whole, joined = tailrace.probe(one), tailrace.probe(halves)
    assert joined.summary == whole.summary
    assert joined.details["fold"] == whole.details["fold"]
    assert joined.details["fold"][3] == joined.details["fold"][120]
