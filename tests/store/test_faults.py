"""Kills, full disks and harmed files: no wrong number, and nothing committed is lost."""

import contextlib
import errno
import itertools
import os
import resource
import shutil
import signal
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tailrace.jobs.core.store import Store
from tailrace.store.errors import StoreError
from tests.store.making import arguments, expected, fill, flip, make_store, shard, snapshot, write

CHANGES = ("writev", "fsync", "link", "unlink", "mkdir")  # how a store changes the disk


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(n_calls):
    """The disk sees `n_calls` changes, half of one more, and then nothing: not even cleaning up."""
    calls = itertools.count()

    def wrap(name, real):
        def call(*args, **keywords):
            number = next(calls)
            if number < n_calls:
                return real(*args, **keywords)
            if number == n_calls and name == "writev":
                data = b"".join(args[1])
                os.write(args[0], data[: len(data) // 2])
            raise Killed

        return call

    patches = {name: wrap(name, getattr(os, name)) for name in CHANGES}
    with mock.patch.multiple(os, **patches), contextlib.suppress(Killed):
        yield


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


class Lifetime(RuleBasedStateMachine):
    """Each write has new values, so a committed shard that changed would show."""

    @initialize(compression=st.sampled_from([None, "zstd"]))
    def create(self, compression):
        self.path = tempfile.mkdtemp()
        self.arguments = arguments(compression=compression, head=None)
        self.store = Store.create(self.path, **self.arguments)
        self.store.add_layers([1, 2])
        self.shift = 0
        self.sound = {}  # (layer, index): the shift of its values
        self.flipped = set()  # harmed in a way that only reading finds

    def teardown(self):
        if hasattr(self, "path"):
            shutil.rmtree(self.path)

    @rule(index=st.integers(0, 2), layers=st.sets(st.sampled_from([1, 2]), min_size=1))
    def write(self, index, layers):
        self.shift += 1
        write(self.store, index, layers, self.shift)
        for layer in layers:
            self.sound.setdefault((layer, index), self.shift)
            self.flipped.discard((layer, index))

    @rule(index=st.integers(0, 2), n_calls=st.integers(0, 16))
    def crash(self, index, n_calls):
        self.shift += 1
        paths = {layer: shard(self.store, layer, index) for layer in (1, 2)}
        before = {layer: path.exists() and path.read_bytes() for layer, path in paths.items()}
        with killed_after(n_calls):
            write(self.store, index, [1, 2], self.shift)
        for layer, path in paths.items():  # what it got as far as naming must be whole
            if (layer, index) not in self.sound and before[layer] != (
                path.exists() and path.read_bytes()
            ):
                self.flipped.discard((layer, index))
                if path.exists():
                    self.sound[layer, index] = self.shift

    @rule()
    def resume(self):
        self.store = Store.create(self.path, **self.arguments)
        for index, layers in self.store.pending().items():
            self.write(index, layers)
        assert len(self.sound) + len(self.flipped) == 6

    @precondition(lambda self: self.sound)
    @rule(data=st.data(), kind=st.sampled_from(["delete", "truncate", "flip"]))
    def harm(self, data, kind):
        key = data.draw(st.sampled_from(sorted(self.sound)))
        path = shard(self.store, *key)
        del self.sound[key]
        if kind == "delete":
            path.unlink()
        elif kind == "truncate":
            os.truncate(path, data.draw(st.integers(0, path.stat().st_size - 1)))
        else:
            flip(path, data.draw(st.integers(512, path.stat().st_size - 1)))
            self.flipped.add(key)

    @rule()
    def repair(self):
        faults = self.store.verify()
        assert {(fault.layer, fault.shard) for fault in faults} == self.unsound()
        self.store.discard(faults)
        self.flipped.clear()

    def unsound(self):
        return set(itertools.product([1, 2], range(3))) - self.sound.keys()

    @invariant()
    def pending_is_what_is_not_whole(self):
        pending = {(n, index) for index, layers in self.store.pending().items() for n in layers}
        assert pending == self.unsound() - self.flipped

    @invariant()
    def a_read_is_right_or_names_the_shard(self):
        for layer, index in itertools.product([1, 2], range(3)):
            rows = self.store.shard_range(index)[1::5]
            if (layer, index) in self.sound:
                want = expected(self.store, layer)[rows] + self.sound[layer, index]
                assert torch.equal(self.store.read(layer, rows), want)
            else:
                with pytest.raises(StoreError, match=rf"resid/{layer}/c\.{index}\.0"):
                    self.store.read(layer, rows)


TestLifetime = Lifetime.TestCase
TestLifetime.settings = settings(max_examples=30, stateful_step_count=20)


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


def test_a_disk_that_fills_in_mid_shard(tmp_path):
    """The kernel's own limit on a file's size gives a short write and then an error."""
    store = make_store(tmp_path, [1])
    store.add_layers([2, 3])
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with pytest.raises(StoreError, match=r"no space left.*\nNothing committed is lost"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
        try:
            fill(store)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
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
