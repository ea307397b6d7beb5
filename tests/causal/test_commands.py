"""The commands, and the baseline that `bench query` times."""

import json

import pytest
import torch

import tailrace
from tailrace.cli.main import main
from tailrace.engine.models.random_weights import RandomCheckpoint
from tailrace.jobs.papers.mechelk.bench import bench_query
from tailrace.jobs.papers.mechelk.naive_baseline import Printed
from tailrace.jobs.patching.queries import typed_query
from tailrace.jobs.sae.formats import write_saelens
from tests.capture.questions import questions
from tests.causal.reference import algorithm, make_saes
from tests.models import FAMILIES, relative_error

SAES = make_saes([2, 3])


@pytest.fixture(scope="module")
def saes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saes")
    for layer, sae in SAES.items():
        write_saelens(sae, folder / str(layer), {})
    return folder


@pytest.fixture
def run(capsys):
    def call(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return call


def test_audit_shows_the_curve_the_features_and_both_outcomes(
    run, checkpoint, saes, capsys, tmp_path
):
    asked = ["audit", str(checkpoint()), "Q:", "7", "1", "\x1b[2J", "--saes", str(saes), "-k", "3"]
    report = run(*asked, "--answer", "7", "--decoy", "2", "--plot", tmp_path / "a.svg")
    expected = tailrace.audit(checkpoint(), SAES, "Q:", asked[3:6], 0, k=3)
    assert [row["cks"] for row in report["features"][:3]] == pytest.approx(expected.cks.tolist())
    assert [row["choice"] for row in report["outcome"]] == ["7", "\x1b[2J"]
    assert (tmp_path / "a.svg").stat().st_size
    assert main([*asked, "--answer", "1"]) == 0
    shown = capsys.readouterr().out
    assert "decoy" in shown and "\x1b[2J" not in shown
    assert main([*asked[:3], "1", "0", *asked[6:], "--answer", "1"]) == 1
    assert "another's index" in capsys.readouterr().err


def test_patch_and_elicit_load_the_model_that_the_store_names(run, checkpoint, saes, tmp_path):
    store = tailrace.capture(checkpoint(), questions(4), tmp_path / "s", format="cloze")
    assert run("patch", store.path)["summary"] == tailrace.patch(store).summary.to_pylist()
    report = run("elicit", store.path, "--saes", saes, "--preset", "paper", "-k", 2)
    assert (report["mode"], report["threshold"], report["strength"]) == ("blind", 0.15, 1.2)
    report = run("elicit", store.path, "--saes", saes, "--mode", "audit", "--scale", "raw")
    assert all({"answer", "decoy", "difference"} <= row.keys() for row in report["summary"])
    (tmp_path / "p.csv").write_text("Clean,Corrupted,Answer\n1+1=,1+2=,2\n")
    pairs = ["--pairs", tmp_path / "p.csv", "--positions=-2,-1", "--plot", tmp_path / "p.png"]
    assert len(run("patch", checkpoint(), *pairs, "--layers", "0-2")["summary"]) == 6


@pytest.mark.parametrize("family", FAMILIES)
def test_the_baseline_is_algorithm_1(pair, family):
    (model, eager), prompt, answers = pair(family), list(range(10, 22)), [[40, 41], [42]]
    printed = Printed(model.checkpoint, torch.device("cpu"), model.dtype)
    found = printed.run(typed_query(model, prompt, answers), 0, SAES, 3)
    options = {"k": 3, "metric": "prob", "epsilon": 0.1, "scale": "raw", "strength": 1.2}
    expected = algorithm(eager, SAES, prompt, answers, 0, **options)
    for name in ("effects", "cks", "scores"):
        assert relative_error(getattr(found, name), getattr(expected, name)) < 1e-3


def test_bench_query_runs_on_a_shape_with_random_weights():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": 300}
    shape = RandomCheckpoint("Mistral-7B", **sizes)
    report = bench_query(shape, device="cpu", queries=3, batch=2)
    assert [row["stage"] for row in report["latency"]] == ["locate", "verify", "elicit", "query"]
    assert all(0 < row["median_ms"] <= row["p99_ms"] for row in report["latency"])
    paper, floor, printed = report["beside"]
    assert "A100" in paper["what"] and "floor" in floor["what"] and "printed" in printed["what"]
    assert float(report["notes"][0].split()[-3]) < 1e-4  # both sides had the same weights


def test_plan_counts_the_autoencoders(run, checkpoint, saes):
    counted = run("plan", checkpoint(), "facts", "--sample", 2, "--saes", saes)["autoencoders"]
    loaded = sum(sae.nbytes for sae in SAES.values())
    assert counted["count"] == 2
    assert loaded <= counted["bytes"] == counted["resident_bytes"] < 1.1 * loaded
