"""`bench query`, its naive baseline, and what a query costs a GPU's host."""

import numpy as np
import pytest
import torch

import tailrace
from tailrace.engine.models.random_weights import RandomCheckpoint
from tailrace.engine.tree.graphs import WARM_PASSES
from tailrace.jobs.papers.mechelk.bench import bench_query
from tailrace.jobs.papers.mechelk.naive_baseline import NaiveBaseline
from tailrace.jobs.patching.queries import typed_query
from tests.causal.reference import algorithm, make_saes
from tests.gpus import GPUS
from tests.models import FAMILIES, relative_error
from tests.pretend_gpu.counts import counting

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 300,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_baseline_is_algorithm_1(pair, family):
    (model, eager), prompt, answers = pair(family), list(range(10, 22)), [[40, 41], [42]]
    baseline, saes = NaiveBaseline(model.checkpoint, torch.device("cpu"), model.dtype), make_saes()
    found = baseline.run(typed_query(model, prompt, answers), 0, saes, 3)
    options = {"k": 3, "metric": "prob", "epsilon": 0.1, "scale": "raw", "strength": 1.2}
    expected = algorithm(eager, saes, prompt, answers, 0, **options)
    for name in ("effects", "cks", "scores"):
        assert relative_error(getattr(found, name), getattr(expected, name)) < 1e-3


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_bench_query_runs_on_a_shape_with_random_weights(monkeypatch, device):
    # The device's own rates take seconds to measure.
    monkeypatch.setattr("tailrace.jobs.papers.mechelk.bench.multiply_rate", lambda *_: 1e12)
    monkeypatch.setattr("tailrace.jobs.papers.mechelk.bench.memory_bandwidth", lambda *_: 1e11)
    shape = RandomCheckpoint("Mistral-7B", num_hidden_layers=2, **SMALL)
    report = bench_query(shape, device=device, dtype="float32", queries=2, batch=2, k=2)
    assert [row["stage"] for row in report["latency"]] == ["locate", "verify", "elicit", "query"]
    assert all(0 < row["median_ms"] <= row["p99_ms"] for row in report["latency"])
    paper, floor, naive = report["beside"]
    assert "A100" in paper["what"] and "floor" in floor["what"] and "printed" in naive["what"]
    assert float(report["notes"][0].split()[-3]) < 1e-4  # both sides had the same weights


@pytest.mark.gpu
@pytest.mark.pretend
@pytest.mark.parametrize("k", [64, None], ids=["top-k", "ReLU"])
def test_a_query_keeps_to_its_budget_of_waits_and_launches(k):
    """Llama-3-8B's 32 blocks, each with an autoencoder, and the benchmark's lengths."""
    checkpoint, rng = RandomCheckpoint("Llama-3-8B", **SMALL), np.random.default_rng(0)
    model = tailrace.load(checkpoint, device="cuda", dtype="float32")
    saes = make_saes(range(1, 33), d_model=32, k=k)
    prompt, choices = rng.integers(300, size=32), list(rng.integers(300, size=(4, 10)))
    first, *_ = [tailrace.audit(model, saes, prompt, choices, 0) for _ in range(WARM_PASSES + 1)]
    with counting() as counts:
        audit = tailrace.audit(model, saes, prompt, choices, 0)
    assert len(counts.of("wait")) <= 4, counts.of("wait")
    assert len(counts.of("launch")) <= 150, counts.of("launch")
    assert len(counts.of("replay")) == 3 and not len(counts.of("recording"))
    assert audit.layer == first.layer and torch.equal(audit.features, first.features)
    for name in ("effects", "cks", "scores"):  # the first query ran without graphs
        assert relative_error(getattr(audit, name), getattr(first, name)) < 1e-3
