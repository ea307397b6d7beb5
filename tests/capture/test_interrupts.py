"""Ctrl-C, as a terminal sends it, while one step is held up for much longer than the test waits."""

import json
import os
import select
import signal
import subprocess
import sys

import psutil
import pytest

import tailrace
from tests.capture.questions import questions
from tests.capture.test_resume import assert_equal
from tests.cluster.checks import assert_gone

# The command, with one function that says when it has been called enough and then never returns.
# It imports once and forks for each case, since imports are most of a capture this small.
RUNNER = """
import os, pkgutil, sys, time
from tailrace.cli.main import main
import tailrace.jobs.capture.job, transformers.models.llama.modeling_llama

def hold(name, calls):
    owner, attribute = name.rsplit(".", 1)
    owner, left = pkgutil.resolve_name(owner), iter(range(int(calls)))
    function, unsaid = getattr(owner, attribute), iter([os.getpid()])

    def held(*arguments, **keywords):
        if next(left, None) is None:
            time.sleep(0.5)  # Python misses a signal that comes just as it begins to wait on a lock
            for pid in unsaid:  # once, though several writers may get here
                print(pid, file=sys.__stdout__, flush=True)
            time.sleep(600)
        return function(*arguments, **keywords)

    setattr(owner, attribute, held)

for line in sys.stdin:
    log, name, calls, *sys.argv[1:] = line.rstrip().split("\\t")
    if not (child := os.fork()):
        os.setsid()
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
        hold(name, calls)
        sys.exit(main())
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture(scope="module")
def runner():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", RUNNER], **pipes) as process:
        yield process


@pytest.fixture(scope="module")
def whole(checkpoint, tmp_path_factory):
    data = tmp_path_factory.mktemp("data") / "questions.jsonl"
    data.write_text("\n".join(map(json.dumps, questions(700))))
    return tailrace.capture(checkpoint(), data, data.parent / "store")


@pytest.mark.parametrize(
    ("name", "calls", "options"),
    [
        ("engine.models.hub.ModelFiles.sha256", 0, []),
        ("engine.models.weights.Weights.run_block", 40, []),
        ("jobs.core.store.Store.write", 2, []),
        ("engine.parallel.streaming.StreamedWeights.read", 10, ["--memory", "200KiB"]),
        ("engine.parallel.pipeline.RayReplica.send", 5, ["--stages", "2"]),
    ],
    ids=["hashing", "batch", "writer", "streaming", "ray"],
)
def test_it_stops_within_seconds_and_the_rerun_gives_the_same_store(
    runner, checkpoint, whole, tmp_path, name, calls, options
):
    data, path, log = whole.provenance["data"], tmp_path / "store", tmp_path / "log"
    command = ["capture", checkpoint(), data, path, "--device", "cpu", *options]
    print(log, f"tailrace.{name}", calls, *command, sep="\t", file=runner.stdin)
    pid = int(runner.stdout.readline())
    assert psutil.Process(pid).ppid() == runner.pid, log.read_text()
    family = psutil.Process(pid).children(recursive=True)
    os.killpg(pid, signal.SIGINT)
    if not select.select([runner.stdout], [], [], 30)[0]:  # it takes seconds, on an idle machine
        os.kill(pid, signal.SIGKILL)
    assert int(runner.stdout.readline()) == 130
    assert "resume" in log.read_text() and "Traceback" not in log.read_text()
    assert_gone([process.pid for process in family])
    assert not calls or tailrace.open(path).pending()
    assert_equal(tailrace.capture(checkpoint(), data, path), whole)
