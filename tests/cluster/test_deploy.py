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

from tailrace.cli.parser import parse

DEPLOY = Path(__file__).parents[2] / "deploy"
SCRIPT = DEPLOY / "capture.sbatch"
# Each records its arguments. Those that would stay up wait to be ended.
STAND_INS = {
    "scontrol": '[ "$1" != show ] || printf "127.0.0.1\\n127.0.0.2\\n"',
    "squeue": 'echo "$STATE"',
    "getent": 'echo "$2 STREAM"',
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
    "ray": 'env > "$CALLS.env$$"; echo $$ >> "$CALLS.pids"; exec sleep 60',
    "sbatch": "",
    "python": "sleep 0.2; echo made-up-token",
    "tailrace": '[ -z "$EXIT" ] || exit "$EXIT"; echo $$ >> "$CALLS.pids"; exec sleep 60',
}


def options_of(arguments):
    """What the real command line makes of a command's arguments."""
    _, typed, _ = parse(arguments)
    return typed


def stand_ins(folder):
    """The environment in which the stand-ins are found, and log their calls in `folder`/calls."""
    (folder / "calls").touch()
    for name, body in STAND_INS.items():
        (folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >> "$CALLS"\n{body}\n')
        (folder / name).chmod(0o755)
    path = f"{folder}:{os.environ['PATH']}"
    return {"CALLS": str(folder / "calls"), "HOME": str(folder), "PATH": path}


@pytest.mark.parametrize("exit_code", ["0", "1"])
def test_on_a_login_node_the_script_downloads_and_only_then_submits(tmp_path, exit_code):
    arguments = ["model", "mmlu/test", "store", "--shots", "5", "--revision", "v2"]
    environment = stand_ins(tmp_path) | {"EXIT": exit_code}
    done = subprocess.run(["bash", SCRIPT, *arguments], env=environment)
    assert done.returncode == int(exit_code)
    plan, *submitted = map(str.split, (tmp_path / "calls").read_text().splitlines())
    wanted = {"model": "model", "data": "mmlu/test", "shots": 5, "revision": "v2", "download": True}
    assert wanted.items() <= options_of(plan[1:]).items()
    assert submitted == ([["sbatch", str(SCRIPT), *arguments]] if exit_code == "0" else [])


def test_the_image_installs_the_pinned_versions():
    assert "--constraint /src/constraints.txt" in (DEPLOY / "Dockerfile").read_text()
    assert "!constraints.txt" in (DEPLOY / "Dockerfile.dockerignore").read_text().split()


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
def test_the_slurm_script_requeues_only_when_preempted(tmp_path, state, exit_code, requeued):
    log = tmp_path / "calls"
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_CPUS_PER_TASK": "2"}
    environment = stand_ins(tmp_path) | slurm | {"STATE": state, "EXIT": exit_code}
    job = subprocess.Popen(
        ["bash", SCRIPT, "model", "data", "store", "--layers", "even:10"],
        env=environment,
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
    for seen in (file.read_text().split() for file in tmp_path.glob("calls.env*")):
        assert f"HOME={tmp_path}" not in seen
        assert f"AWS_SHARED_CREDENTIALS_FILE={tmp_path}/.aws/credentials" in seen
        assert f"AWS_CONFIG_FILE={tmp_path}/.aws/config" in seen
    assert not any(
        Path("/proc", pid).exists() for pid in (tmp_path / "calls.pids").read_text().split()
    )


def test_the_ray_job_has_valid_pods_and_a_valid_command():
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
