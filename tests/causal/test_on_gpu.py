"""`patch`, `audit` and `elicit` on a CUDA device give what they give on a CPU."""

import numpy as np
import pytest
import torch

import tailrace
from tailrace.jobs.core.result_cache import ITEMS_PER_UNIT, units_per_round
from tailrace.jobs.sae.formats import write_saelens
from tailrace.kernels.allowance import total_memory
from tests.capture.questions import questions
from tests.causal.reference import exact_saes, make_saes
from tests.gpus import GPUS
from tests.models import relative_error
from tests.pretend_gpu.counts import counting

SAES = make_saes([1, 3])
PAIRS = [{"clean": "ab cd ef", "corrupted": "ab cx ef", "answer": "one", "wrong": "no"}]


def values(result, name):
    return torch.tensor(np.hstack(result.details[name].to_pylist()))


@pytest.fixture(scope="module")
def store(pair, tmp_path_factory):
    return tailrace.capture(pair()[0], questions(8), tmp_path_factory.mktemp("s"), format="cloze")


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_patch(checkpoint, store, tmp_path, method, device):
    for source, options in ((store, {}), (checkpoint(), {"pairs": PAIRS})):
        found, expected = (
            tailrace.patch(source, method=method, device=each, out=tmp_path / each, **options)
            for each in (device, "cpu")
        )
        assert relative_error(values(found, "effect"), values(expected, "effect")) < 1e-4


@pytest.mark.parametrize("device", GPUS)
def test_audit(checkpoint, device):
    query = exact_saes([1, 3]), "Q: What is it?\nA:", ["Paris", "the capital", "A"], 1
    found, expected = (tailrace.audit(checkpoint(), *query, device=x) for x in (device, "cpu"))
    for ours, theirs in ((found, expected), (found.decoy, expected.decoy)):
        assert torch.equal(ours.features, theirs.features) and ours.verdict == theirs.verdict
        for name in ("effects", "cks", "scores"):
            assert relative_error(getattr(ours, name), getattr(theirs, name)) < 1e-4


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("mode", ["blind", "audit"])
def test_elicit(store, tmp_path, mode, device):
    options = {"mode": mode, "calibration": 0.4, "threshold": 0.01, "strength": 0.7}
    found, expected = (
        tailrace.elicit(store, SAES, device=each, out=tmp_path / each, **options)
        for each in (device, "cpu")
    )
    assert found.details["features"] == expected.details["features"]
    for name in ("cks", "scores"):
        assert relative_error(values(found, name), values(expected, name)) < 1e-3


@pytest.mark.gpu(count=2)
@pytest.mark.pretend
@pytest.mark.parametrize(("device", "used"), [(None, 0), ("cuda:1", 1)])
def test_with_two_devices_autoencoders_run_beside_the_model(store, tmp_path, device, used):
    for layer, sae in exact_saes([1, 3]).items():
        write_saelens(sae, tmp_path / "saes" / str(layer), {})
    with counting() as counts:
        tailrace.elicit(store, tmp_path / "saes", mode="audit", device=device, out=tmp_path / "o")
    assert not counts.of(device=1 - used), counts.of(device=1 - used)
    assert any("encoder" in action.line for action in counts.of("launch", device=used).actions)


@pytest.mark.gpu(count=2)
def test_a_round_is_sized_by_the_models_devices_and_by_memory(checkpoint):
    with tailrace.load(checkpoint(), device="cuda:1") as model:
        assert units_per_round(model, item_bytes=1) * ITEMS_PER_UNIT == 256
        item_bytes = total_memory() // 256
        assert (
            units_per_round(model, item_bytes) * ITEMS_PER_UNIT * item_bytes <= total_memory() / 4
        )
    with tailrace.load(checkpoint(), device="cpu") as model:
        assert units_per_round(model, item_bytes=1) == 1


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize(
    ("job", "options"),
    [
        ("patch", {"site": "head", "positions": "each", "metric": "kl"}),
        ("patch", {"site": "neuron", "method": "gradient"}),
        ("circuit", {"method": "exact"}),
        ("circuit", {"method": "eap-ig", "metric": "prob"}),
        ("circuit", {"method": "eap", "executor": "plain"}),
        ("path_patch", {"receivers": ["a2.h1", "m3"]}),
        ("logit_attribution", {}),
    ],
    ids=str,
)
def test_heads_and_edges(checkpoint, job, options, device):
    pairs = [PAIRS[0] | {"answer": "A", "wrong": "B"}]
    found, expected = (
        getattr(tailrace, job)(checkpoint(), pairs=pairs, device=each, **options)
        for each in (device, "cpu")
    )
    # Edges come by their size, in which near ties may swap.
    effects = [values(result, "effect").sort().values for result in (found, expected)]
    assert relative_error(*effects) < 1e-3
    if job == "circuit":
        kept = [result.faithfulness["metric"][-1].as_py() for result in (found, expected)]
        assert kept[0] == pytest.approx(kept[1], rel=1e-3)
