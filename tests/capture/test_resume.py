"""Interrupted, damaged and mismatched captures, through Python and through the command."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time

import pytest
import torch

import tailrace
from tailrace import InputError, StoreError
from tailrace.cli.main import main
from tailrace.jobs.capture import shards as shard_loop
from tailrace.jobs.core.models import model_of
from tests.capture.questions import questions
from tests.models import relative_error


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "questions.jsonl"
    path.write_text("\n".join(map(json.dumps, questions(1500))))
    return path


@pytest.fixture(scope="module")
def whole(checkpoint, data, tmp_path_factory):
    return tailrace.capture(checkpoint(), data, tmp_path_factory.mktemp("whole"))


@pytest.fixture
def requests(monkeypatch):
    """Every request that a model is given."""
    seen, run = [], tailrace.Model.run

    def watched(model, requests):
        return run(model, (seen.append(request) or request for request in requests))

    monkeypatch.setattr(tailrace.Model, "run", watched)
    return seen


def assert_equal(store, whole):
    assert store.layers == whole.layers and store.rows == whole.rows and not store.verify()
    for layer in whole.layers:
        assert relative_error(store.read(layer), whole.read(layer)) < 1e-5
    ours, theirs = (sum(side.scores()["scores"].to_pylist(), []) for side in (store, whole))  # noqa: RUF017
    assert ours == pytest.approx(theirs, abs=1e-4)


def shards(path, layer="*"):
    return sorted(path.glob(f"activations.zarr/resid/{layer}/c.*.0"))


def test_a_killed_capture_redoes_only_unfinished_shards(
    checkpoint, data, whole, tmp_path, requests
):
    path = tmp_path / "store"
    arguments = ["capture", str(checkpoint()), str(data), str(path)]
    command = [sys.executable, "-m", "tailrace", *arguments]
    with subprocess.Popen(command) as process:
        while len(shards(path)) < 10 and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    store = tailrace.open(path)
    unscored = set(range(store.n_shards)) - store.results("scores", {}).committed()
    left = store.pending().keys() | unscored
    assert 0 < len(left) < store.n_shards
    with pytest.raises(StoreError):
        store.read(1)
    kept = {shard: shard.stat().st_ino for shard in shards(path)}
    assert main(arguments) == 0
    assert len(requests) == len(left)
    assert kept == {shard: shard.stat().st_ino for shard in kept}
    assert_equal(tailrace.open(path), whole)


def test_a_full_disk_loses_nothing(checkpoint, data, whole, tmp_path, monkeypatch, capsys):
    arguments, sync = ["capture", str(checkpoint()), str(data), str(tmp_path / "s")], os.fsync

    def full(descriptor):
        if len(shards(tmp_path / "s")) > 12:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        patch.setattr(os, "fdatasync", full)
        assert main(arguments) == 1
    message = capsys.readouterr().err
    assert ("full" in message or "space" in message) and len(message.splitlines()) <= 2
    first = tailrace.open(tmp_path / "s").read(1, rows=range(128))
    assert torch.equal(first, whole.read(1, rows=range(128)))
    assert main(arguments) == 0
    assert_equal(tailrace.open(tmp_path / "s"), whole)


def test_repair_recomputes_damaged_and_missing_shards(whole, tmp_path, requests):
    path = shutil.copytree(whole.path, tmp_path / "store")
    flipped, missing = shards(path, 2)[1], shards(path, 4)[3]
    content = bytearray(flipped.read_bytes())
    content[500] ^= 1
    flipped.unlink()
    flipped.write_bytes(content)
    missing.unlink()
    assert main(["verify", str(path)]) == 1
    assert main(["verify", str(path), "--repair"]) == 0
    assert sorted(max(request.sites) for request in requests) == [2, 4]
    assert_equal(tailrace.open(path), whole)


def test_layers_can_be_added_and_the_last_brings_the_scores(
    checkpoint, data, whole, tmp_path, requests
):
    store = tailrace.capture(checkpoint(), data, tmp_path, layers="1,2")
    assert {max(request.sites) for request in requests} == {2}
    with pytest.raises(StoreError, match="last layer"):
        store.scores()
    assert_equal(tailrace.capture(checkpoint(), data, tmp_path, layers="2-4"), whole)
    assert set(requests[-1].sites) == {3, 4}


def test_a_finished_capture_loads_no_weights(checkpoint, data, whole, monkeypatch):
    monkeypatch.setattr(tailrace.Model, "schedule", None)
    assert tailrace.capture(checkpoint(), data, whole.path).layers == whole.layers


def test_a_capture_resumes_in_the_precision_that_it_began_with(checkpoint, tmp_path):
    tailrace.capture(checkpoint(), ["text"], tmp_path, layers=1, dtype="bfloat16")
    for layer, model in [(2, checkpoint()), (3, tailrace.load(checkpoint()))]:
        store = tailrace.capture(model, ["text"], tmp_path, layers=layer)
        assert store.read(layer).dtype == torch.bfloat16


def test_another_capture_cannot_mix_in_its_rows(checkpoint, tmp_path):
    store = tailrace.capture(checkpoint(), questions(3), tmp_path, layers=1)
    relabelled = [{**item, "answer": "A"} for item in questions(3)]
    for model, items, options, cause in [
        (checkpoint(seed=1), questions(3), {}, "weights"),
        (checkpoint(), questions(3, seed=1), {}, "token_ids"),
        (checkpoint(), relabelled, {}, "answer"),
        (checkpoint(), questions(3), {"tokens": "all"}, "tokens"),
        (checkpoint(), questions(3), {"dtype": "bfloat16"}, "dtype"),
    ]:
        with pytest.raises(StoreError, match=cause):
            tailrace.capture(model, items, tmp_path, **options)
    assert store.layers == [1]
    with pytest.raises(InputError, match="weights"):
        model_of(store, checkpoint(seed=1))


def test_json_is_all_that_is_printed(checkpoint, data, tmp_path, capsys):
    arguments = [str(checkpoint()), str(data), str(tmp_path), "--sample", "3", "--layers", "even:2"]
    assert main(["capture", *arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["layers"] == [2, 4]


def test_the_bar_moves_inside_a_shard(checkpoint, tmp_path, monkeypatch):
    counts, bar = [], shard_loop.progress_bar

    def watched(*arguments, count, **keywords):
        for block in model.schedule.stage.weights.blocks.values():
            block.register_forward_pre_hook(lambda *_: counts.append(count()))
        return bar(*arguments, count=count, **keywords)

    model = tailrace.load(checkpoint())
    model.schedule.planner.batch_rows = 200
    monkeypatch.setattr(shard_loop, "progress_bar", watched)
    assert tailrace.capture(model, questions(40), tmp_path).n_shards == 1
    assert counts == sorted(counts) and len(set(counts)) > 5 and 30 < counts[-1] < 40
