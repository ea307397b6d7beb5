"""A probe, a tuned lens and a study that Tailrace 0.2 saved give the numbers that it gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tailrace

SAVED = Path(__file__).with_name("version_1")
EXPECTED = json.loads((SAVED / "expected.json").read_text())


def test_a_probe_averages_the_tokens_that_it_was_fitted_on(tmp_path):
    result = tailrace.load_probe(SAVED / "probe.safetensors").apply(SAVED / "tokens", out=tmp_path)
    np.testing.assert_allclose(result.details["scores"].to_pylist(), EXPECTED["probe"], atol=1e-5)
    assert "no record of its training items" in result.notes[0]


def test_a_tuned_lens_is_found_in_its_store(tmp_path):
    store = shutil.copytree(SAVED / "questions", tmp_path / "store")
    shutil.copytree(SAVED / "lens", store / "results" / "translators-0")
    scores = tailrace.lens(store, tuned=store).details["scores"].to_pylist()
    np.testing.assert_allclose(scores, EXPECTED["lens"], atol=1e-5)


def test_a_study_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setattr("tailrace.jobs.core.figures.render", lambda *_: b"")
    result = tailrace.report(SAVED / "predictions.parquet", tmp_path)
    # Its summary had no rows for the tuned model's readouts.
    rows = [row for row in result.summary.to_pylist() if "tuned model's" not in row["measure"]]
    assert [row["accuracy"] for row in rows] == pytest.approx(EXPECTED["study"])
