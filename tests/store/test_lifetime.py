"""A store's life, at random: two writers append and fill, are killed, and meet harmed files."""

import contextlib
import itertools
import os
import re
import shutil
import tempfile
from unittest import mock

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tailrace.jobs.core.store import Store
from tailrace.store.errors import OvertakenError, StoreError
from tests.store.kills import killed_after
from tests.store.making import arguments, expected, flip, segment_arguments, shard, write

LAYERS = (1, 2)
writers = st.integers(0, 1)
NEVER = 10**6  # more changes to the disk than anything makes


class Lifetime(RuleBasedStateMachine):
    """Each write has new values and each input new ids, so whatever changed or mixed would show.

    A writer knows only of the segments that there were when it last opened the store.
    """

    @initialize(compression=st.sampled_from([None, "zstd"]))
    def create(self, compression):
        self.path, self.syncing = tempfile.mkdtemp(), mock.patch.object(os, "fsync")
        self.syncing.start()  # a kill keeps the page cache, and this is quicker
        self.arguments = arguments(100, compression=compression, head=None)
        Store.create(self.path, **self.arguments).add_layers(LAYERS)
        self.writers = [Store(self.path), Store(self.path)]
        self.segments = [self.arguments]  # the keywords of each
        self.ended = True
        self.offered = self.arguments  # the last segment that a writer tried to add
        self.shift = 0
        self.sound = {}  # (layer, shard): the shift of its values
        self.flipped = set()  # harmed in a way that only reading finds

    def teardown(self):
        if hasattr(self, "path"):
            self.syncing.stop()
            shutil.rmtree(self.path)

    @rule(writer=writers)
    def reopen(self, writer):
        self.writers[writer] = Store.create(self.path, **self.arguments)

    @rule(
        writer=writers,
        n_rows=st.sampled_from([None, 1, 70]),  # None tries the last input again
        ended=st.booleans(),
        n_calls=st.just(NEVER) | st.integers(0, 30),
    )
    def append(self, writer, n_rows, ended, n_calls):
        if n_rows is not None:
            self.shift += 1
            self.offered = segment_arguments(1000 * self.shift, n_rows, head=None, ended=ended)
        store, part = self.writers[writer], None
        number = len(store.segments)
        with killed_after(n_calls), contextlib.suppress(OvertakenError):
            part = store.add_segment(**self.offered)
        if len(Store(self.path).segments) > len(self.segments):
            assert number == len(self.segments)  # only a writer that has seen them all may add
            self.segments.append(self.offered)
            self.ended = self.offered.get("ended", True)
        if part is not None:
            assert self.segments[number] is self.offered and part.items == self.offered["items"]
        else:
            self.reopen(writer)

    @rule(writer=writers)
    def finish(self, writer):
        self.reopen(writer)
        self.writers[writer].finish()
        self.ended = True

    @rule(
        data=st.data(),
        writer=writers,
        layers=st.sampled_from([[1], [2], [1, 2]]),
        n_calls=st.just(NEVER) | st.integers(0, 16),
    )
    def write(self, data, writer, layers, n_calls):
        store = self.writers[writer]
        self.commit(store, data.draw(st.integers(0, store.n_shards - 1)), layers, n_calls)

    def commit(self, store, index, layers, n_calls):
        self.shift += 1
        paths = {layer: shard(store, layer, index) for layer in layers}
        before = {layer: path.exists() and path.read_bytes() for layer, path in paths.items()}
        with killed_after(n_calls):
            write(store, index, layers, self.shift)
        for layer, path in paths.items():  # what it got as far as naming must be whole
            changed = before[layer] != (path.exists() and path.read_bytes())
            if (layer, index) not in self.sound and (changed or n_calls == NEVER):
                self.flipped.discard((layer, index))
                if path.exists():
                    self.sound[layer, index] = self.shift

    @rule(writer=writers)
    def resume(self, writer):
        self.reopen(writer)
        store = self.writers[writer]
        for index, layers in store.pending().items():
            self.commit(store, index, layers, NEVER)
        assert self.unsound(store) == self.flipped

    @precondition(lambda self: self.sound)
    @rule(data=st.data(), kind=st.sampled_from(["delete", "truncate", "flip"]))
    def harm(self, data, kind):
        key = data.draw(st.sampled_from(sorted(self.sound)))
        path = shard(Store(self.path), *key)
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
        store = Store(self.path)
        faults = store.verify()
        shards = {(fault.layer, fault.shard) for fault in faults if fault.layer is not None}
        assert shards == self.unsound(store)
        assert all(f.layer is not None or f.file.endswith("/zarr.json") for f in faults)
        store.discard(faults)
        self.flipped.clear()

    def unsound(self, store):
        return set(itertools.product(LAYERS, range(store.n_shards))) - self.sound.keys()

    @invariant()
    def it_has_each_claimed_segment_once_and_knows_what_it_lacks(self):
        store = Store(self.path)
        ids = [each for keywords in self.segments for each in keywords["items"]["id"].to_pylist()]
        assert store.table("items").read()["id"].to_pylist() == ids and store.ended == self.ended
        pending = {(n, index) for index, layers in store.pending().items() for n in layers}
        assert pending == self.unsound(store) - self.flipped

    @invariant()
    def a_read_is_right_or_names_the_shard(self):
        store = Store(self.path)
        for layer in LAYERS:
            values = expected(store, layer)
            for index in range(store.n_shards):
                rows = store.shard_range(index)[::5]
                if (layer, index) in self.sound:
                    want = values[rows] + self.sound[layer, index]
                    assert torch.equal(store.read(layer, rows), want)
                else:
                    with pytest.raises(
                        StoreError, match=re.escape(str(shard(store, layer, index)))
                    ):
                        store.read(layer, rows)


TestLifetime = Lifetime.TestCase
TestLifetime.settings = settings(max_examples=30, stateful_step_count=20)
