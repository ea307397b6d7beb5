"""Stages, replicas and tasks on a real cluster of two nodes, with things going wrong.

An actor takes seconds to start, so each test puts its actors to several uses.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import ray

import tailrace
from tailrace import ModelError
from tailrace.engine.parallel import cluster, pipeline
from tailrace.engine.request import Request
from tailrace.jobs.core.runner import fan_out, map_units
from tests import s3 as s3_module
from tests.cluster.checks import (
    CAPTURE,
    DATA,
    assert_gone,
    assert_same_completions,
    assert_same_outputs,
    assert_same_store,
    capture_with_mishap,
    committed,
)
from tests.cluster.nodes import nodes
from tests.models import DEPTH
from tests.s3 import s3, s3_server  # noqa: F401
from tests.store import making

HUB_TOKEN = "hf_a_test_token_that_must_not_leak"


@pytest.fixture(scope="module")
def two_nodes(s3_server):  # noqa: F811
    with nodes({**s3_server, "HF_TOKEN": HUB_TOKEN}) as made:
        made.add()
        made.add()
        yield made


@pytest.fixture
def load(two_nodes, checkpoint):
    with contextlib.ExitStack() as stack:

        def make(**options):
            model = tailrace.load(checkpoint(), device="cpu", address=two_nodes.address, **options)
            return stack.enter_context(model)

        yield make


def ask(model, question):
    """`question(worker)` from every actor."""
    actors = [actor for replica in model.schedule.replicas for actor in replica.actors]
    return ray.get([actor.__ray_call__.remote(question) for actor in actors])


def pids(model):
    return ask(model, lambda _: os.getpid())


def test_two_stages_on_two_nodes_write_to_s3_and_outlive_a_node(
    two_nodes,
    load,
    one_device,
    expected,
    s3,  # noqa: F811
    caplog,
):
    model = load(stages=2)
    assert len(set(ask(model, lambda _: Path.cwd())) - {Path.cwd()}) == 2
    assert ask(model, lambda worker: list(worker.runner.weights.blocks)) == [[1, 2], [3, 4]]
    assert_same_outputs(model, one_device)

    (other,) = two_nodes.cluster.worker_nodes
    try:
        store = capture_with_mishap(model, f"{s3}/run", lambda: two_nodes.kill(other))
    finally:
        two_nodes.add()
    assert "A stage was lost" in caplog.text
    assert_same_store(store, expected)

    client, bucket = s3_module.client(), s3.removeprefix("s3://")
    keys = [entry["Key"] for entry in client.list_objects_v2(Bucket=bucket)["Contents"]]
    written = [client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys]
    logs = [file.read_bytes() for file in two_nodes.folder.glob("ray/session_2*/logs/*.*")]
    assert len(logs) > 10
    for secret in (HUB_TOKEN, s3_module.SECRET, (two_nodes.folder / "token").read_text()):
        assert not any(secret.encode() in text for text in [*written, *logs, caplog.text.encode()])


def test_replicas_of_the_plain_executor(load, one_device, expected, tmp_path):
    model = load(replicas=2, executor="plain")
    assert_same_outputs(model, one_device)
    assert_same_completions(model, one_device)
    first, actors = pids(model)[0], pids(model)
    with pytest.raises(ModelError, match="no layer 9"):
        model.run_one(Request(sequences=[[5]], sites=[9], taps=[(0, 0)]))
    assert pids(model) == actors
    store = capture_with_mishap(model, tmp_path / "run", lambda: os.kill(first, signal.SIGKILL))
    assert_same_store(store, expected)


def test_three_stages_and_a_stage_that_fails_half_way(load, one_device, expected, tmp_path):
    model = load(stages=3)
    assert_same_outputs(model, one_device)
    assert_same_completions(model, one_device)

    # A run that is left early, and one inside another, keep the stages in step.
    request = Request(sequences=[[5, 6, 7]], sites=[DEPTH], taps=[(0, 2)], keep=[2])
    for _ in model.run([request] * 9):
        assert model.run_one(request).activations[DEPTH].shape == (1, 48)
        break
    with pytest.raises(ModelError, match="no layer 9"):
        model.residuals([[5]], layers=[9])
    assert_same_outputs(model, one_device)

    def fail_once(worker):
        calls = iter(range(10**6))
        if 2 in worker.runner.layers:
            block = worker.runner.weights.blocks[2]
            block.register_forward_pre_hook(lambda *_: 1 / (next(calls) - 5) and None)

    ask(model, fail_once)
    with pytest.raises(ZeroDivisionError):
        tailrace.capture(model, DATA, tmp_path, **CAPTURE)
    # What the three had committed is right, and one process can finish it.
    assert_same_store(tailrace.capture(one_device, DATA, tmp_path, **CAPTURE), expected)


def test_replicas_of_stages_outlive_an_actor(load, one_device, expected, tmp_path, caplog):
    model = load(stages=2, replicas=2)
    assert_same_outputs(model, one_device)
    assert all(ask(model, lambda worker: worker.next_ticket > 1))
    victim, before = pids(model)[1], {}

    def kill():
        before.update(committed(tmp_path))
        os.kill(victim, signal.SIGKILL)

    assert_same_store(capture_with_mishap(model, tmp_path, kill), expected)
    assert "A stage was lost" in caplog.text
    assert before.items() <= committed(tmp_path).items()


def test_streaming_replicas_outlive_a_frozen_actor(
    load, one_device, expected, tmp_path, monkeypatch, caplog
):
    model = load(memory="400KiB", replicas=2)
    assert model.schedule.arrangement.streams
    assert_same_outputs(model, one_device)
    frozen, _ = pids(model)

    def freeze():
        os.kill(frozen, signal.SIGSTOP)
        monkeypatch.setattr(pipeline, "SILENCE_S", 4.0)

    try:
        store = capture_with_mishap(model, tmp_path, freeze, after=1)
        before = committed(tmp_path)
    finally:
        with contextlib.suppress(ProcessLookupError):  # Ray may have ended it
            os.kill(frozen, signal.SIGCONT)
    assert "no answer" in caplog.text
    assert_same_store(store, expected)
    assert committed(tmp_path) == before


def test_tasks_keep_order_raise_here_and_are_retried(two_nodes, tmp_path):
    def run(fn, count):
        return list(fan_out(fn, range(count), address=two_nodes.address))

    def dies_once(number):
        if number == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        time.sleep(0.2 * (number == 0))
        return number**2

    assert run(dies_once, 20) == [number**2 for number in range(20)]
    with pytest.raises(ZeroDivisionError) as caught:
        run(lambda number: 1 / number, 3)
    assert "1 / number" in caught.value.__notes__[0]
    with socket.socket() as unsendable, pytest.raises(ModelError, match="cannot be sent"):
        run(lambda _: unsendable, 1)


def test_map_on_ray_and_a_writer_that_wakes_after_it_was_replaced(two_nodes, tmp_path):
    store = tailrace.open(making.make_store(tmp_path / "store"))
    mapped = store.map(
        lambda rows, x: {"first": x[:, 0], "pid": rows * 0 + os.getpid()},
        name="mine", layers=2, size=10, address=two_nodes.address,
    )  # fmt: skip
    np.testing.assert_array_equal(mapped.array("first"), making.expected(store, 2)[:, 0])
    assert os.getpid() not in mapped.array("pid")

    late = making.Store.create(tmp_path / "late", **making.arguments())
    late.add_layers([1])
    stale = {1: making.expected(late, 1)[:64] + 1}

    def sleeper(_):
        (tmp_path / "asleep").touch()
        while not (tmp_path / "wake").exists():
            time.sleep(0.02)
        late.write(0, stale)

    with ThreadPoolExecutor(1) as pool:
        woken = pool.submit(list, fan_out(sleeper, [0], address=two_nodes.address))
        while not (tmp_path / "asleep").exists() and not woken.done():
            time.sleep(0.02)
        making.fill(late)
        before = committed(tmp_path / "late")
        (tmp_path / "wake").touch()
        woken.result()
    assert committed(tmp_path / "late") == before


def test_a_store_that_workers_cannot_see_is_refused_before_any_work(
    two_nodes, checkpoint, tmp_path, monkeypatch
):
    cluster.connect(two_nodes.address)
    monkeypatch.chdir(tmp_path)
    path = Path("/proc/self/cwd/store")  # to each node, a folder of its own
    with pytest.raises(ModelError, match=r"cannot see.*\n.*shared file system"):
        tailrace.capture(checkpoint(), DATA, path, device="cpu", address=two_nodes.address)
    store = tailrace.open(path)
    assert store.layers == []
    results = store.results("mine", {}, out=tmp_path / "seen")
    with pytest.raises(ModelError, match="cannot see"):
        map_units(results, 3, store.read, label="mine", address=two_nodes.address)
    assert not results.committed()


def test_a_wrong_address_is_refused_at_once(two_nodes):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{closed.getsockname()[1]}", "nonsense"):
            with pytest.raises(ModelError, match="cannot join"):
                cluster.connect(address)


PRIVATE = """
import json, os, subprocess, sys, psutil, ray
from tailrace.jobs.core.runner import fan_out

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
home = os.environ["HOME"]
assert list(fan_out(lambda _: os.environ["HOME"], range(2), workers=2)) == [home, home]
processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
sockets = [c for process in processes for c in process.net_connections() if c.status == "LISTEN"]
stranger = f"import ray; ray._raylet.GcsClient({ray.get_runtime_context().gcs_address!r})"
wrong = os.environ | {"RAY_AUTH_TOKEN": "wrong"}
refused = subprocess.run([sys.executable, "-c", stranger], env=wrong, capture_output=True)
print(json.dumps({
    "listening": [c.laddr.ip for c in sockets],
    "cores": ray.cluster_resources()["CPU"],
    "runtime_env": list(ray.get_runtime_context().runtime_env),
    "refusal": refused.stderr.decode(),
    "pids": [process.pid for process in processes],
    "folder": ray._private.worker._global_node.get_temp_dir_path(),
}))
"""


def users_environment(home):
    """As a user's shell has it: nothing set that would make Ray safe."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return kept | {"HOME": str(home)}


def test_a_private_ray_keeps_to_loopback_and_its_allowance_and_leaves_nothing(tmp_path):
    # In a network of its own, so that if this test fails, nothing was reached.
    sealed = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "connect,sendto", "-o", tmp_path / "trace"]
    if not shutil.which("unshare") or subprocess.run([*sealed, *trace, "true"]).returncode:
        pytest.skip("needs strace and network namespaces")
    (tmp_path / "home").mkdir()
    # Ray knows `uv run` by the command line of a parent process: here a shell with that name.
    (tmp_path / "run").write_text('"$@"; exit $?')
    under_uv = ["bash", "-c", 'exec -a uv bash run "$@"', "-"]
    command = [*sealed, *trace, *under_uv, sys.executable, "-c", PRIVATE]
    environment = users_environment(tmp_path / "home")
    report = json.loads(subprocess.check_output(command, env=environment, cwd=tmp_path))
    assert (report["cores"], report["runtime_env"]) == (1, ["env_vars"])  # and no working_dir
    aimed_at = re.findall(r'(?:inet_addr\(|AF_INET6, )"(.+?)"', (tmp_path / "trace").read_text())
    for addresses in (report["listening"], aimed_at):
        assert addresses
        assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in (tmp_path / "trace").read_text()
    assert "AuthenticationError" in report["refusal"]
    assert_gone(report["pids"])
    assert not Path(report["folder"]).exists()
    assert not list((tmp_path / "home").iterdir())


KILLED = """
import json, os, sys, psutil, tailrace
from tailrace.jobs.capture import shards
from tests.cluster.checks import capture_with_mishap

tailrace.load(sys.argv[1], device="cpu", memory="200KiB")
assert "ray" not in sys.modules, "one device needs no Ray"

def die():
    pids = [process.pid for process in psutil.Process().children(recursive=True)]
    folder = sys.modules["ray"]._private.worker._global_node.get_temp_dir_path()
    print(json.dumps({"pids": pids, "folder": folder}), flush=True)
    os.kill(os.getpid(), 9)

shards.MAX_SHARD_ROWS = 128
capture_with_mishap(tailrace.load(sys.argv[1], device="cpu", stages=2), sys.argv[2], die)
"""


def test_a_killed_driver_takes_its_ray_with_it_and_resumes_on_one_stage(
    two_nodes, checkpoint, expected, tmp_path
):
    path = tmp_path / "store"
    done = subprocess.run(
        [sys.executable, "-c", KILLED, checkpoint(), path],
        env=users_environment(tmp_path) | {"RAY_ADDRESS": two_nodes.address},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
    )
    assert done.returncode == -signal.SIGKILL
    report = json.loads(done.stdout)
    assert_gone(report["pids"])
    assert not Path(report["folder"]).exists()
    assert 0 < len(tailrace.open(path).pending()) < expected.n_shards
    before = committed(path)
    assert_same_store(tailrace.capture(checkpoint(), DATA, path, device="cpu", **CAPTURE), expected)
    assert before.items() <= committed(path).items()
    # The other Ray on this machine was neither used nor harmed.
    assert list(fan_out(abs, [-1], address=two_nodes.address)) == [1]
