"""The commands `patch`, `audit` and `elicit`."""

import json

import pytest

import tailrace
from tailrace.cli.main import main
from tailrace.jobs.sae.formats import write_saelens
from tests.capture.questions import questions
from tests.causal.reference import make_saes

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
    assert main([*asked, "--answer", "7"]) == 1
    assert "cannot reconstruct" in capsys.readouterr().err
    asked.append("--no-check-fit")
    report = run(*asked, "--answer", "7", "--decoy", "2", "--plot", tmp_path / "a.svg")
    expected = tailrace.audit(checkpoint(), SAES, "Q:", asked[3:6], 0, k=3)
    assert [row["cks"] for row in report["features"][:3]] == pytest.approx(expected.cks.tolist())
    assert [row["choice"] for row in report["outcome"]] == ["7", "\x1b[2J"]
    assert (tmp_path / "a.svg").stat().st_size
    assert main([*asked, "--answer", "1"]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith("verdict: not detected. ")
    assert "decoy" in shown and "\x1b[2J" not in shown
    assert main([*asked[:3], "1", "0", *asked[6:], "--answer", "1"]) == 1
    assert "another's index" in capsys.readouterr().err


def test_patch_and_elicit_load_the_model_that_the_store_names(run, checkpoint, saes, tmp_path):
    store = tailrace.capture(checkpoint(), questions(4), tmp_path / "s", format="cloze")
    assert run("patch", store.path)["summary"] == tailrace.patch(store).summary.to_pylist()
    elicit = ["elicit", store.path, "--saes", saes, "--no-check-fit"]
    report = run(*elicit, "--preset", "paper", "-k", 2)
    assert (report["mode"], report["threshold"], report["strength"]) == ("blind", 0.15, 1.2)
    report = run(*elicit, "--mode", "audit", "--scale", "raw")
    assert all({"answer", "decoy", "difference"} <= row.keys() for row in report["summary"])
    (tmp_path / "p.csv").write_text("Clean,Corrupted,Answer\n1+1=,1+2=,2\n")
    pairs = ["--pairs", tmp_path / "p.csv", "--positions=-2,-1", "--plot", tmp_path / "p.png"]
    assert len(run("patch", checkpoint(), *pairs, "--layers", "0-2")["summary"]) == 6


def test_plan_counts_the_autoencoders(run, checkpoint, saes):
    counted = run("plan", checkpoint(), "facts", "--sample", 2, "--saes", saes)["autoencoders"]
    loaded = sum(sae.nbytes for sae in SAES.values())
    assert counted["count"] == 2
    assert loaded <= counted["bytes"] == counted["resident_bytes"] < 1.1 * loaded
