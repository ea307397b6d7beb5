"""Every script in examples/ runs at a small size, on a tiny random model."""

import ast
import runpy
import sys

import pytest

import tailrace
from tests import models
from tests.product.pages import ROOT, links
from tests.product.stand_ins import TEXTS

EXAMPLES = sorted(ROOT.glob("examples/*.py"))
# The others name layers of SmolLM2-135M. A circuit's cost grows with the cube of the depth.
DEPTH = {"ioi_circuit": 4}


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_an_example_prints_its_findings_and_draws_them(script, tmp_path, monkeypatch, capsys):
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    depth = DEPTH.get(script.stem, 30)
    models.save_model(tmp_path / "model", texts=TEXTS, num_hidden_layers=depth, **sizes)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script.name, "--small", "--model", "model", "--out", "out"])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) >= 5 and "nan" not in printed.split()
    assert {path.name for path in tmp_path.iterdir()} == {"model", "out"}
    assert {path.read_bytes()[:4] for path in tmp_path.glob("out/*.png")} == {b"\x89PNG"}


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_an_example_uses_only_public_names_and_is_in_the_manual(script):
    for node in ast.walk(ast.parse(script.read_bytes())):
        match node:
            case ast.Attribute(value=ast.Name(id="tailrace"), attr=name):
                assert name in tailrace.__all__
            case ast.ImportFrom(module=name) | ast.alias(name=name):
                assert not name.startswith("tailrace.")
    assert f"../examples/{script.name}" in links(ROOT / "docs/examples.md")
