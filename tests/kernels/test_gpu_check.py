"""`make gpu-check`: every part at its toy size on the pretend device, and the runner round them."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks import gpu_check

pytestmark = [pytest.mark.gpu, pytest.mark.pretend]


def saved(folder, part):
    return json.loads((folder / f"{part}.json").read_text())


def test_every_part_runs_with_only_the_packages_that_it_asks_for(tmp_path):
    command = [sys.executable, "-m", "tests.kernels.bare_machine", tmp_path]
    run = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]
    assert "Wheels to bring: google-crc32c liger-kernel pyarrow\n" in run.stdout
    reports = {part: saved(tmp_path, part) for part in gpu_check.PARTS}
    for report in reports.values():
        assert report["finished"] and report["toy"] and report["device"] == "Pretend H100"
        assert report["figures"] and all(f["value"] > 0 for f in report["figures"].values())
        assert not any(figure.get("met") for figure in report["figures"].values())
    assert "liger_kernel is not installed" in reports["capture"]["kernels_not_used"]["SwiGLU gate"]

    def targets(part):
        figures = reports[part]["figures"].values()
        return [t for figure in figures if (t := figure.get("at_least") or figure.get("at_most"))]

    parts = "capture", "tokens", "query", "sae-encode"
    assert list(map(targets, parts)) == [[33, 0.8], [75_000, 0.8], [25], [0.8]]


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    """The runner's children get the pretend device as Python starts."""
    start = "from tests.pretend_gpu import device\ndevice.install()\n"
    (tmp_path / "sitecustomize.py").write_text(start)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (tmp_path, gpu_check.ROOT))))
    (tmp_path / "scratch").mkdir()
    return ["--toy", "--out", str(tmp_path / "out"), "--folder", str(tmp_path / "scratch")]


def test_a_part_that_lacks_a_package_is_skipped_and_the_next_runs(
    arguments, tmp_path, monkeypatch, capfd
):
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    assert gpu_check.main(["capture", "encoder", *arguments]) == 0
    printed = capfd.readouterr().out
    assert "capture       skipped: needs google_crc32c" in printed
    assert "pip download --dest wheels google-crc32c" in printed
    assert saved(tmp_path / "out", "encoder")["finished"]
    assert not list((tmp_path / "scratch").iterdir())


def test_a_part_that_outlasts_its_limit_is_ended(arguments, capfd):
    assert gpu_check.main(["engine", "--limit", "0.1", *arguments]) == 1
    assert "engine        out of time" in capfd.readouterr().out
