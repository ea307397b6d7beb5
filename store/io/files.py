"""Opening the place where a store's bytes live, and writing local files durably."""

import contextlib
import errno
import fcntl
import functools
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import quote, unquote

from tailrace.kernels import allowance
from tailrace.kernels.buffers import SECTOR, address_of
from tailrace.store.errors import StoreError
from tailrace.store.io.commit import PARTIAL, commit, draft_beside, is_draft, sync
from tailrace.store.io.interface import Content, Expected, Files, read_only
from tailrace.store.io.location import Location
from tailrace.store.io.readers import DIRECT, IOV_MAX, LocalReader, Reader

__all__ = [
    "PARTIAL",
    "Content",
    "Files",
    "LocalFiles",
    "check_space",
    "human_bytes",
    "open_files",
    "write_whole",
]

A = TypeVar("A")

_WRITE_THREADS = 8  # a disk serves the syncs of several files with one flush
_MIN_DIRECT_BYTES = 1 << 20  # a smaller file gains nothing by going past the page cache


def open_files(location: Location) -> Files:
    if not isinstance(location, str | os.PathLike):
        raise StoreError(f"give a store or its path, not a {type(location).__name__}.")
    path = os.fspath(location)
    if path.startswith(("s3://", "gs://", "az://", "https://", "http://")):
        from tailrace.store.io.objects import ObjectFiles, WebFiles  # a folder needs no obstore

        return (WebFiles if path.startswith("http") else ObjectFiles)(path)
    if re.match(r"\w+://|(s3|gs|az|https?):/", path):  # pathlib drops the second slash
        raise StoreError(
            "a store's path must be a folder, or a string like s3://bucket/prefix, "
            "gs://bucket/prefix, az://container/prefix or https://host/folder."
        )
    return LocalFiles(path)


def check_space(location: Location, n_bytes: int) -> None:
    """Refuse to start writing `n_bytes` under `location` if its disk has less room than that."""
    files = open_files(location)
    if isinstance(files, LocalFiles):
        root = Path(files.path)
        free = shutil.disk_usage(next(p for p in (root, *root.parents) if p.exists())).free
        if n_bytes > free:
            raise StoreError(
                f"{root} needs {human_bytes(n_bytes)} more, and its disk has {human_bytes(free)} "
                "free.\nFree some space, choose another path, or capture fewer layers or tokens."
            )


def human_bytes(n_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 1000:
            return f"{n_bytes:.4g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.4g} TB"


class LocalFiles:
    """Files in a folder. Each is written as a draft, synced, and then linked to its name."""

    threads = min(2 * allowance.cores(), 8)

    def __init__(self, path: str) -> None:
        self._root = Path(path).expanduser().absolute()  # workers have other working folders
        self.path = str(self._root)

    def names(self, folder: str, expected: Expected = None) -> list[str]:
        return [entry.name for entry in self._entries(folder)]

    def folders(self, folder: str, expected: Expected = None) -> list[str]:
        return [entry.name for entry in self._entries(folder) if entry.is_dir()]

    def exists(self, key: str) -> bool:
        return (self._root / key).exists()

    def sizes(self, folder: str, expected: Expected = None) -> dict[str, int]:
        return {e.name: e.stat().st_size for e in self._entries(folder) if e.is_file()}

    def reader(self, key: str) -> Reader:
        return LocalReader(f"{self.path}/{key}")

    def open(self, key: str) -> BinaryIO:
        return (self._root / key).open("rb")

    def remove(self, key: str) -> None:
        with self._writing():
            (self._root / key).unlink(missing_ok=True)

    def publish(self, contents: Mapping[str, Content]) -> list[str]:
        drafts = {
            key: self._root / PARTIAL / f"{quote(key, safe='')}.{uuid.uuid4().hex}"
            for key in contents
        }
        folders = {(self._root / key).parent for key in contents}
        with self._writing():
            _make_folder(self._root / PARTIAL)
            try:
                _side_by_side(lambda key: _write(drafts[key], contents[key]), list(contents))
                for folder in folders:
                    _make_folder(folder)
                taken = [key for key in contents if not commit(drafts[key], self._root / key)]
                _side_by_side(sync, list(folders))
            finally:
                for draft in drafts.values():
                    draft.unlink(missing_ok=True)
        self.sweep()
        return taken

    def sweep(self) -> None:
        for name in self.names(PARTIAL):
            if self.exists(unquote(name.rpartition(".")[0])):  # so the draft can never be linked
                with contextlib.suppress(OSError):
                    (self._root / PARTIAL / name).unlink()

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            return [entry for entry in os.scandir(self._root / folder) if not is_draft(entry.name)]
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            raise StoreError(f"{self._root / folder} is not a folder.") from None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise StoreError(
                    f"no space left to write in {self.path} ({error.strerror}).\n"
                    "Nothing committed is lost: free some space and run the same command again."
                ) from error
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise read_only(self.path) from error
            raise


def _side_by_side(fn: Callable[[A], None], arguments: Sequence[A]) -> None:
    """Call `fn` on each argument, and raise an error only once all the calls have ended."""
    if len(arguments) == 1:
        fn(*arguments)
        return
    calls = [_write_pool(os.getpid()).submit(fn, argument) for argument in arguments]
    wait(calls)
    for call in calls:
        call.result()


@functools.lru_cache(maxsize=1)
def _write_pool(pid: int) -> ThreadPoolExecutor:
    """One for each process, since a fork inherits no threads, and for all of its writers."""
    return ThreadPoolExecutor(_WRITE_THREADS, "tailrace-files")


def _write(path: Path, content: Content) -> None:
    """Make a file and sync it. It leaves no cached pages, so a long capture evicts nothing."""
    with path.open("xb") as file:
        if not isinstance(content, Sequence):
            shutil.copyfileobj(content, file)
        elif not _write_direct(file.fileno(), content):
            _write_pieces(file.fileno(), content)
        file.flush()
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _write_direct(fd: int, pieces: Sequence[bytes | memoryview]) -> bool:
    """Try to have the disk take `pieces` straight from memory, which spares the CPU a copy.

    That needs addresses and lengths on the disk's block boundaries. If it fails, the file is left
    ready for a plain write, which does the work or says why it cannot.
    """
    if sum(map(len, pieces)) < _MIN_DIRECT_BYTES or address_of(max(pieces, key=len)) % SECTOR:
        return False
    if not os.major(os.fstat(fd).st_dev):  # a network file system would send each piece by itself
        return False
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, DIRECT)
        _write_pieces(fd, pieces)
    except OSError:
        fcntl.fcntl(fd, fcntl.F_SETFL, 0)
        os.lseek(fd, 0, os.SEEK_SET)
        return False
    return True


def _write_pieces(fd: int, pieces: Sequence[bytes | memoryview]) -> None:
    for start in range(0, len(pieces), IOV_MAX):
        group = pieces[start : start + IOV_MAX]
        written, n_bytes = os.writev(fd, group), sum(map(len, group))
        while written < n_bytes:  # a plain write finishes it, or says why it cannot
            written += os.write(fd, b"".join(group)[written:])


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def write_whole(path: Location, content: bytes | Callable[[Path], object]) -> None:
    """Write one local file, or replace it, so that a crash leaves the old bytes or the new.

    `content` may be a function that writes to the path that it is given.
    """
    target = Path(path).expanduser()
    _make_folder(target.absolute().parent)
    draft = draft_beside(target)
    try:
        if callable(content):
            content(draft)
        else:
            draft.write_bytes(content)
        sync(draft)
        draft.replace(target)
        sync(target.parent)
    finally:
        draft.unlink(missing_ok=True)
