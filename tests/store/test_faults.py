"""Kills, full disks and harmed files: no wrong number, and nothing committed is lost."""

import errno
import itertools
import multiprocessing
import os
import resource
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from tailrace.jobs.core.store import Store
from tailrace.store.errors import StoreError
from tests.store.kills import killed_after
from tests.store.making import (
    arguments,
    expected,
    fill,
    flip,
    make_store,
    segment_arguments,
    shard,
    snapshot,
    write,
)


def test_a_kill_at_any_step_is_completed_by_the_same_call(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # a kill keeps the page cache, and is quicker

    def capture(path):
        return make_store(path, [1], n_rows=70, d_model=4)

    whole = snapshot(capture(tmp_path / "whole").path)
    for n_calls in itertools.count():
        path, finished = tmp_path / str(n_calls), None
        with killed_after(n_calls):
            finished = capture(path)
        capture(path)
        assert snapshot(path) == whole  # and so no draft is left either
        if finished:
            break
    assert n_calls > 50


def test_so_is_one_during_an_append(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    first = make_store(tmp_path / "first", [1], n_rows=3, d_model=4, head=None).path

    def capture(path):
        store = Store(path)
        if len(store.segments) == 1:
            store.add_segment(**segment_arguments(3, 70, 4, head=None, ended=False))
        fill(store).finish()
        return store

    whole = snapshot(capture(shutil.copytree(first, tmp_path / "whole")).path)
    for n_calls in itertools.count():
        path, finished = shutil.copytree(first, tmp_path / str(n_calls)), None
        with killed_after(n_calls):
            finished = capture(path)
        store = Store(path)
        if store.info()["complete"]:  # as it was before, or as it should be
            assert torch.equal(store.read(1), expected(store, 1)) and len(store.rows) in (3, 73)
        capture(path).files.sweep()
        assert snapshot(path) == whole
        if finished:
            break
    assert n_calls > 40


def swap_chunks(store, other):
    data, size = shard(store, 1, 1).read_bytes(), store.array(1).first.codec.chunk_bytes + 512
    first, second = data[512 : 512 + size], data[512 + size : 512 + 2 * size]
    shard(store, 1, 1).write_bytes(data[:512] + second + first + data[512 + 2 * size :])


def append(store, other):
    shard(store, 1, 1).write_bytes(shard(store, 1, 1).read_bytes() + b"\0")


ELSEWHERE = "from another place or store"
HARMS = {
    "deleted": (lambda s, _: shard(s, 1, 1).unlink(), "missing"),
    "emptied": (lambda s, _: os.truncate(shard(s, 1, 1), 0), "truncated"),
    "cut": (
        lambda s, _: os.truncate(shard(s, 1, 1), shard(s, 1, 1).stat().st_size - 1),
        "truncated",
    ),
    "extended": (append, "damaged"),
    "bit": (lambda s, _: flip(shard(s, 1, 1), 600), "damaged"),
    "index": (lambda s, _: flip(shard(s, 1, 1), 17), "damaged"),
    "shard": (lambda s, _: shutil.copy(shard(s, 1, 0), shard(s, 1, 1)), ELSEWHERE),
    "layer": (lambda s, _: shutil.copy(shard(s, 2, 1), shard(s, 1, 1)), ELSEWHERE),
    "store": (lambda s, other: shutil.copy(shard(other(), 1, 1), shard(s, 1, 1)), ELSEWHERE),
    "chunks": (swap_chunks, ELSEWHERE),
}


@pytest.mark.parametrize(
    ("harm", "compression"),
    [(h, c) for h in HARMS for c in (None, "lz4") if (h, c) != ("chunks", "lz4")],
)
def test_a_harmed_shard_is_named_by_every_read_and_can_be_repaired(tmp_path, harm, compression):
    options = {"d_model": 1024, "compression": compression}
    store = make_store(tmp_path / "a", **options)
    before, want = snapshot(store.path), expected(store, 1)
    assert torch.equal(store.read(1), want)  # nothing remembered from this may hide the harm
    do, problem = HARMS[harm]
    do(store, lambda: make_store(tmp_path / "b", identity={"weights": "w2"}, **options))
    for read in (
        lambda: store.read(1),
        lambda: store.read(1, [64]),
        lambda: store.read(1, slice(60, 66)),
        lambda: list(store.batches(1, 16, cache=False)),
        lambda: list(store.batches([2, 1], 16, seed=0)),
    ):
        with pytest.raises(StoreError, match=rf"resid/1/c\.1\.0 \(rows 64 to 127\) is {problem}"):
            read()
    assert torch.equal(store.read(1, [63, 128]), want[[63, 128]])
    if problem in ("missing", "truncated"):
        assert store.pending() == {1: [1]}
    faults = store.verify()
    assert [(f.layer, f.shard, f.problem) for f in faults] == [(1, 1, problem)]
    store.discard(faults)
    fill(store)
    store.discard(faults)  # stale by now, and so harmless
    assert snapshot(store.path) == before


def test_every_byte_of_a_shard_is_checked(tmp_path):
    store = make_store(tmp_path, [1], n_rows=70, d_model=1, dtype="bfloat16", shard_rows=192)
    path = shard(store, 1, 0)
    for offset in range(0, path.stat().st_size, 3):
        flip(path, offset)
        with pytest.raises(StoreError):
            store.read(1)
        flip(path, offset)


@pytest.mark.parametrize("harm", ["delete", "truncate", "flip"])
@pytest.mark.parametrize(
    "key",
    [
        "items.parquet",
        "rows.parquet",
        "activations.zarr/head/unembed/c.0.0",
        "activations.zarr/resid/1/zarr.json",
    ],
)
def test_other_harmed_files_are_found_and_made_again(tmp_path, key, harm):
    make_store(tmp_path)
    before, path = snapshot(tmp_path), tmp_path / key
    {"delete": Path.unlink, "truncate": lambda p: os.truncate(p, 99)}.get(
        harm, lambda p: flip(p, 100)
    )(path)
    store = Store(tmp_path)
    if not key.endswith("json"):
        with pytest.raises(StoreError, match=key):
            assert all([store.items, store.rows, store.head])
    faults = store.verify()
    assert [fault.file for fault in faults] == [key]
    store.discard(faults)
    assert path.exists() == (key.endswith("json") or (key.endswith("parquet") and harm != "delete"))
    Store.create(tmp_path, **arguments())
    assert snapshot(tmp_path) == before


def test_another_stores_table_is_refused(tmp_path):
    store, other = make_store(tmp_path / "a"), make_store(tmp_path / "b", identity={})
    shutil.copy(f"{other.path}/items.parquet", store.path)
    with pytest.raises(StoreError, match=ELSEWHERE):
        assert store.items


def fill_with_small_files(path):
    store = Store(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
    fill(store)


def test_a_disk_that_fills_in_mid_shard(tmp_path):
    """The kernel's own limit on a file's size gives a short write and then an error.

    The limit holds for every thread of a process, so the writer gets a process of its own.
    """
    store = make_store(tmp_path, [1])
    store.add_layers([2, 3])
    before = snapshot(tmp_path)
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as writer,
        pytest.raises(StoreError, match=r"no space left.*\nNothing committed is lost"),
    ):
        writer.submit(fill_with_small_files, tmp_path).result()
    assert snapshot(tmp_path) == before
    assert fill(store).verify() == []


@pytest.mark.parametrize("call", ["writev", "fsync", "link"])
def test_a_full_disk_at_any_step(tmp_path, call):
    store = make_store(tmp_path, [1])
    store.add_layers([2, 3])
    before = snapshot(tmp_path)
    full = mock.patch.object(os, call, side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, pytest.raises(StoreError, match="no space left"):
        fill(store)
    assert snapshot(tmp_path) == before


def test_a_shard_is_on_the_disk_before_it_has_a_name_and_its_name_before_write_returns(tmp_path):
    store = Store.create(tmp_path, **arguments())
    store.add_layers([1, 2])
    events, link = [], os.link

    def record_link(draft, target):
        events.append(("link", draft.stat().st_ino))
        link(draft, target)

    def record_sync(fd):
        events.append(("sync", os.fstat(fd).st_ino))

    with mock.patch.multiple(os, fsync=record_sync, link=record_link):
        write(store, 0, [1, 2])
    assert len(events) == 6
    for path in shard(store, 1, 0), shard(store, 2, 0):
        file, folder = path.stat().st_ino, path.parent.stat().st_ino
        steps = [("sync", file), ("link", file), ("sync", folder)]
        assert [event for event in events if event in steps] == steps


@pytest.mark.parametrize("paused_in", ["writev", "link"])
def test_a_woken_writer_changes_no_committed_byte(tmp_path, paused_in):
    store = Store.create(tmp_path, **arguments())
    store.add_layers([1, 2])
    real, paused, wake = getattr(os, paused_in), threading.Event(), threading.Event()
    finished = []

    def pause(*args):
        if not paused.is_set():  # the sleeper's first such call, on whichever thread
            paused.set()
            wake.wait()
        return real(*args)

    sleeper = threading.Thread(target=lambda: finished.append(write(store, 0, [1, 2], shift=1)))
    with mock.patch.object(os, paused_in, pause):
        sleeper.start()
        paused.wait()
        fill(Store(tmp_path))
        committed = snapshot(tmp_path)
        wake.set()
        sleeper.join()
    assert finished
    assert snapshot(tmp_path) == committed
    assert torch.equal(store.read(2), expected(store, 2))


def test_a_file_system_without_links_or_direct_reads(tmp_path):
    refuse = mock.Mock(side_effect=OSError(errno.EPERM, "Operation not permitted"))
    with mock.patch("os.link", refuse), mock.patch("fcntl.fcntl", refuse):
        store = make_store(tmp_path)
        write(store, 0, [1], shift=1)
        assert store.verify() == []
    assert torch.equal(store.read(1), expected(store, 1))
