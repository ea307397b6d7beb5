"""Giving a finished local file its name, in one step that can never replace another file."""

import contextlib
import ctypes
import errno
import glob
import os
import sys
import uuid
from pathlib import Path

from tailrace.store.errors import StoreError

PARTIAL = ".partial"  # the folder of files that are still being written
# How file systems say that they lack an operation.
_LACKS = (errno.EPERM, errno.EXDEV, errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
_AT_FDCWD, _RENAME_NOREPLACE, _RENAME_EXCL = -100, 1, 4


def commit(draft: Path, target: Path) -> bool:
    """Give `draft` the name `target`, unless that is taken. Returns whether it did."""
    for name_it in (os.link, _rename_unless_taken, _link_within_folder):
        try:
            name_it(draft, target)
        except OSError as error:
            if target.exists():
                return False
            if error.errno not in _LACKS:
                raise
        else:
            return True
    raise StoreError(
        f"the file system of {target.parent} has neither hard links nor a rename that refuses to "
        "replace, so one writer could overwrite another's work.\nUse another disk, and copy the "
        "finished folder here. A bucket that is mounted can be named as s3://, gs:// or az://."
    )


def _rename_unless_taken(draft: Path, target: Path) -> None:
    """For exFAT and CIFS, which have no links. Python's own rename would replace."""
    libc, old, new = ctypes.CDLL(None, use_errno=True), bytes(draft), bytes(target)
    if sys.platform == "darwin":
        failed = libc.renamex_np(old, new, _RENAME_EXCL)
    else:
        failed = libc.renameat2(_AT_FDCWD, old, _AT_FDCWD, new, _RENAME_NOREPLACE)
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))


def _link_within_folder(draft: Path, target: Path) -> None:
    """For AFS and BeeGFS, whose links cannot leave a folder."""
    beside = draft_beside(target)
    draft.rename(beside)  # no other file has this name
    try:
        os.link(beside, target)
    finally:
        beside.unlink(missing_ok=True)
    for left in target.parent.glob(f".{glob.escape(target.name)}.*{PARTIAL}"):  # by killed writers
        left.unlink(missing_ok=True)


def draft_beside(target: Path) -> Path:
    """A hidden name of its own, in the folder of `target`."""
    return target.with_name(f".{target.name}.{uuid.uuid4().hex}{PARTIAL}")


def is_draft(name: str) -> bool:
    """Whether `draft_beside` made this name."""
    return name.startswith(".") and name.endswith(PARTIAL) and name != PARTIAL


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    with contextlib.ExitStack() as stack:
        fd = os.open(path, os.O_RDONLY)
        stack.callback(os.close, fd)
        try:
            os.fsync(fd)
        except OSError as error:
            # Where folders cannot be synced, a crash can at most lose a name, and so a commit.
            if not (error.errno in (*_LACKS, errno.EBADF) and path.is_dir()):
                raise
