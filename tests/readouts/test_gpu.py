"""Each readout on a CUDA device, against the same on the CPU."""

import numpy as np
import pytest
import torch

import tailrace
from tests.capture.questions import questions
from tests.gpus import GPUS


def scores(result):
    return np.concatenate(result.details["scores"].to_pylist())


@pytest.fixture(scope="module")
def store(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    return tailrace.capture(checkpoint(), questions(40), folder, tokens="all", device="cpu")


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("tokens", [None, [" Y", " N"]])
def test_the_lens(store, tmp_path, device, tokens):
    found = [
        tailrace.lens(store, tokens=tokens, device=d, out=tmp_path / d) for d in ("cpu", device)
    ]
    np.testing.assert_allclose(*map(scores, found), atol=1e-4)


@pytest.mark.parametrize("device", GPUS)
def test_training_and_using_a_tuned_lens(store, tmp_path, device):
    found = []
    for each in ("cpu", device):
        common = {"layers": "1,4", "device": each, "out": tmp_path / each}
        tuned = tailrace.train_lens(store, steps=3, held_out_rows=64, **common)
        found.append(
            (tuned.details["divergence"], scores(tailrace.lens(store, tuned=tuned, **common)))
        )
    for on_cpu, on_gpu in zip(*found, strict=True):
        np.testing.assert_allclose(on_cpu, on_gpu, atol=1e-3)


@pytest.mark.parametrize("device", GPUS)
def test_a_probe_reads_and_steers_there(checkpoint, store, device):
    fitted, x = tailrace.probe(store, layers=2).probe(), store.read(2, slice(9))
    torch.testing.assert_close(fitted(x.to(device)).cpu(), fitted(x))
    with tailrace.load(checkpoint(), device=device) as model:
        edit = fitted.steer(model, 3, towards=fitted.classes[-1])
        plain, steered = (model.residuals(["What is it?"], [2], edits=e) for e in ([], [edit]))
    torch.testing.assert_close((steered - plain).cpu().ravel(), edit.add, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("method", ["ttpd", "attention"])
def test_each_method_is_fitted_there(store, tmp_path, device, method):
    store.add_labels({"item": range(40), "label": np.arange(40) % 2, "polarity": np.arange(40) < 9})
    on_cpu, on_gpu = (
        tailrace.probe(store, "label", layers=2, method=method, folds=2, device=d, out=tmp_path / d)
        for d in ("cpu", device)
    )
    np.testing.assert_allclose(np.exp(scores(on_gpu)), np.exp(scores(on_cpu)), atol=0.05)


@pytest.mark.gpu(count=2)
@pytest.mark.pretend
@pytest.mark.parametrize(("device", "used"), [("cpu", []), ("cuda:1", [1])])
def test_only_the_named_device_is_used(store, tmp_path, device, used):
    from tests.pretend_gpu.counts import counting

    with counting() as counts:
        tuned = tailrace.train_lens(store, steps=1, layers=1, device=device, out=tmp_path)
        tailrace.lens(store, tuned=tuned, layers=1, device=device, out=tmp_path)
    assert [index for index in (0, 1) if counts.of(device=index)] == used, counts
