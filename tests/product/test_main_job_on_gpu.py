"""The main job from the command line: a study, then its store's features, then an audit."""

import json

import pytest
import torch

from tailrace.cli.main import main
from tests.capture.questions import questions
from tests.gpus import GPUS
from tests.pretend_gpu.counts import counting

for name in ("google_crc32c", "matplotlib", "pyarrow", "rich", "simple_parsing", "sklearn"):
    pytest.importorskip(name)


@pytest.mark.parametrize("device", GPUS)
def test_a_gpu_gives_the_cpus_study_features_and_audit(checkpoint, tmp_path, capsys, device):
    def run(*words):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    items, data, saes = questions(60), tmp_path / "questions.jsonl", tmp_path / "saes"
    data.write_text("\n".join(map(json.dumps, items)))
    base, tuned, first = checkpoint(), checkpoint(seed=1), items[0]
    run("sae", "train", base, data, saes, "--text-column", "question", "--layers", "2",
        "--latents", "96", "--no-splice", "--device", "cpu")  # fmt: skip
    reports = {}
    for where in ("cpu", device):
        out, on = tmp_path / where, ["--device", where]
        with counting() as counts:
            study = run("study", base, tuned, data, out, "--layers", "2,4", *on)
            encoded = run("sae", "encode", out / "base", saes, *on)
            query = [first["question"], *first["choices"], "--answer", "0"]
            audit = run("audit", base, *query, "--saes", saes, *on)
        of_audit = [row for name in ("effects", "features", "scores") for row in audit[name]]
        reports[where] = study["summary"] + encoded["summary"] + of_audit
    for on_cpu, on_gpu in zip(*reports.values(), strict=True):
        assert numbers(on_gpu) == pytest.approx(numbers(on_cpu), rel=1e-3, abs=1e-4)
    assert len(counts.of(device=torch.device(device).index or 0)) == len(counts), counts


def numbers(row):
    found = {name: value for name, value in row.items() if isinstance(value, int | float)}
    assert found
    return found
