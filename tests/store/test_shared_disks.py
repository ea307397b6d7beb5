"""File systems that lack some of what a local disk has."""

import errno
import os
import stat
from pathlib import Path
from unittest import mock

import pytest
import torch

from tailrace.store.errors import StoreError
from tailrace.store.io import commit
from tests.store.making import expected, make_store, snapshot, write

LINK, FSYNC = os.link, os.fsync


def lacking(number):
    return mock.Mock(side_effect=OSError(number, os.strerror(number)))


def link_within_a_folder(old, new):
    (LINK if Path(old).parent == Path(new).parent else lacking(errno.EXDEV))(old, new)


def sync_files_only(fd):
    (lacking(errno.EINVAL) if stat.S_ISDIR(os.fstat(fd).st_mode) else FSYNC)(fd)


@pytest.mark.parametrize(
    "lacks",
    [
        [(os, "link", link_within_a_folder), (commit, "_rename_unless_taken", lacking(22))],
        [(os, "link", lacking(errno.ENOTSUP)), (os, "fsync", sync_files_only)],
    ],
    ids=["AFS", "CIFS"],
)
def test_a_second_writer_replaces_nothing(tmp_path, monkeypatch, lacks):
    usual = snapshot(make_store(tmp_path / "usual").path)
    for patch in lacks:
        monkeypatch.setattr(*patch)
    store = make_store(tmp_path / "shared")
    write(store, 0, [1], shift=1)
    assert torch.equal(store.read(1), expected(store, 1))
    assert snapshot(store.path) == usual


def test_a_name_that_is_taken_at_the_last_instant_is_kept(tmp_path, monkeypatch):
    draft, target = tmp_path / "draft", tmp_path / "target"
    draft.write_text("late")
    monkeypatch.setattr(os, "link", lacking(errno.EPERM))
    # The other writer commits just after this one has seen that the name is free.
    answers = (bool(target.write_text("first")) == taken for taken in (False, True))
    monkeypatch.setattr(Path, "exists", lambda _: next(answers) and target.read_text() == "first")
    assert not commit.commit(draft, target)
    assert draft.read_text() == "late"


def test_one_that_can_only_replace_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", lacking(errno.EPERM))
    monkeypatch.setattr(commit, "_rename_unless_taken", lacking(errno.EINVAL))
    with pytest.raises(StoreError, match="neither hard links nor a rename"):
        make_store(tmp_path)
    assert not snapshot(tmp_path)
