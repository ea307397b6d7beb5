"""The files in deploy/, as far as they can be checked with no Slurm, Kubernetes or Docker."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from ray.scripts.scripts import start

from tailrace.cli import capture
from tailrace.cli.main import main

DEPLOY = Path(__file__).parents[2] / "deploy"
SCRIPT = DEPLOY / "capture.sbatch"
# Each records its arguments. Those that would stay up wait to be ended.
STAND_INS = {
    "scontrol": '[ "$1" != show ] || printf "127.0.0.1\\n127.0.0.2\\n"',
    "squeue": 'echo "$STATE"',
    "getent": 'echo "$2 STREAM"',
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
    "ray": 'echo $$ >> "$CALLS.pids"; exec sleep 60',
    "python": "sleep 0.2; echo made-up-token",
    "tailrace": '[ -z "$EXIT" ] || exit "$EXIT"; echo $$ >> "$CALLS.pids"; exec sleep 60',
}


@pytest.fixture
def options_of(monkeypatch):
    """What the real command line makes of a capture's arguments."""

    def parse(arguments):
        seen = {}
        monkeypatch.setattr(capture, "capture", lambda **options: seen.update(options) or {})
        assert main(arguments) == 0
        return seen

    return parse


def test_the_slurm_script_passes_shellcheck():
    subprocess.run([Path(sys.executable).with_name("shellcheck"), SCRIPT], check=True)


@pytest.mark.parametrize(
    ("state", "exit_code", "requeued"),
    [
        ("RUNNING", "", True),
        ("COMPLETING", "", False),
        ("RUNNING", "0", False),
        ("RUNNING", "1", False),
    ],
)
def test_the_slurm_script_requeues_only_when_preempted(
    tmp_path, options_of, state, exit_code, requeued
):
    log = tmp_path / "calls"
    log.touch()
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >> "$CALLS"\n{body}\n')
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_CPUS_PER_TASK": "2"}
    own = {"CALLS": str(log), "STATE": state, "EXIT": exit_code, "HOME": str(tmp_path)}
    job = subprocess.Popen(
        ["bash", SCRIPT, "model", "data", "store", "--layers", "even:10"],
        env=slurm | own | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
    )
    if not exit_code:
        while "tailrace capture" not in log.read_text() and job.poll() is None:
            time.sleep(0.02)
        job.send_signal(signal.SIGTERM)
    assert job.wait(30) == int(exit_code or 143)

    calls = [line.split() for line in log.read_text().splitlines()]
    assert (["scontrol", "requeue", "7"] in calls) == requeued
    head, worker = (start.make_context("start", c[2:]).params for c in calls if c[0] == "ray")
    (command,) = (call[1:] for call in calls if call[0] == "tailrace")
    assert options_of(command)["address"] == worker["address"] == f"127.0.0.1:{head['port']}"
    assert (head["head"], worker["node_ip_address"]) == (True, "127.0.0.2")
    assert not Path(head["temp_dir"]).exists()
    assert not any(
        Path("/proc", pid).exists() for pid in (tmp_path / "calls.pids").read_text().split()
    )


def test_the_ray_job_has_valid_pods_and_a_valid_command(options_of):
    spec = yaml.safe_load((DEPLOY / "rayjob.yaml").read_text())["spec"]
    ray_cluster = spec["rayClusterSpec"]
    (workers,) = ray_cluster["workerGroupSpecs"]
    for group in (ray_cluster["headGroupSpec"], workers):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "x"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.33", strict=True)
        start.make_context("start", [f"--{k}={v}" for k, v in group["rayStartParams"].items()])
    gpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert options_of(shlex.split(spec["entrypoint"])[1:])["stages"] == int(gpus)
    assert f"ray[default]=={ray_cluster['rayVersion']}" in (DEPLOY / "Dockerfile").read_text()
