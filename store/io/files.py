"""Where a store's bytes live: the operations that it needs, and a local folder that has them."""

import contextlib
import errno
import io
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol, TypeAlias
from urllib.parse import quote, unquote

from tailrace.store.errors import StoreError
from tailrace.store.io.location import Location
from tailrace.store.io.readers import IOV_MAX, LocalReader, Reader
from tailrace.store.threads import ahead

Content: TypeAlias = Sequence[bytes | memoryview] | BinaryIO  # pieces to join, or a file to copy

PARTIAL = ".partial"  # the folder of files that are still being written
SYNC_THREADS = 8
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)


class Files(Protocol):
    """Files under one root, named by keys with slashes. They appear whole and never change."""

    path: str
    threads: int  # how many reads at a time keep the medium busy

    def names(self, folder: str) -> list[str]:
        """The files and folders directly in `folder`; none if it is absent."""

    def folders(self, folder: str) -> list[str]: ...

    def exists(self, key: str) -> bool: ...

    def sizes(self, folder: str) -> dict[str, int]:
        """The bytes of each file directly in `folder`."""

    def reader(self, key: str) -> Reader: ...

    def open(self, key: str) -> BinaryIO: ...

    def publish(self, contents: Mapping[str, Content]) -> list[str]:
        """Durably create each file unless it exists. Returns the keys that did exist."""

    def remove(self, key: str) -> None: ...

    def sweep(self) -> None:
        """Delete what killed writers left of files that have been published since."""


def open_files(location: Location) -> Files:
    if not isinstance(location, str | os.PathLike):
        raise StoreError(f"give a store or its path, not a {type(location).__name__}.")
    path = os.fspath(location)
    if path.startswith("s3://"):
        from tailrace.store.io.s3 import S3Files

        return S3Files(path)
    if "://" in path or path.startswith("s3:/"):  # pathlib drops the second slash
        raise StoreError("a store's path must be a folder, or a string like s3://bucket/prefix.")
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
    threads = min(2 * (os.cpu_count() or 1), 8)

    def __init__(self, path: str) -> None:
        self._root = Path(path).expanduser().absolute()  # workers have other working folders
        self.path = str(self._root)

    def names(self, folder: str) -> list[str]:
        return [entry.name for entry in self._entries(folder)]

    def folders(self, folder: str) -> list[str]:
        return [entry.name for entry in self._entries(folder) if entry.is_dir()]

    def exists(self, key: str) -> bool:
        return (self._root / key).exists()

    def sizes(self, folder: str) -> dict[str, int]:
        return {e.name: e.stat().st_size for e in self._entries(folder) if e.is_file()}

    def reader(self, key: str) -> Reader:
        return LocalReader(f"{self.path}/{key}")

    def open(self, key: str) -> BinaryIO:
        return (self._root / key).open("rb")

    def remove(self, key: str) -> None:
        with self._writing():
            (self._root / key).unlink(missing_ok=True)

    def publish(self, contents: Mapping[str, Content]) -> list[str]:
        """Each step is done for all files before the next, so that their syncs overlap."""
        drafts = {
            key: self._root / PARTIAL / f"{quote(key, safe='')}.{uuid.uuid4().hex}"
            for key in contents
        }
        folders = {(self._root / key).parent for key in contents}
        with self._writing():
            _make_folder(self._root / PARTIAL)
            try:
                for key, content in contents.items():
                    _write(drafts[key], content)
                # Released, so that a long capture reuses a few pages and evicts nothing.
                _sync_all(list(drafts.values()), release=True)
                for folder in folders:
                    _make_folder(folder)
                taken = [key for key in contents if not _link(drafts[key], self._root / key)]
                _sync_all(list(folders))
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
            return list(os.scandir(self._root / folder))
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


def read_only(path: str) -> StoreError:
    return StoreError(
        f"cannot write in {path}: it is read-only.\n"
        "Choose another path; a job that reads a store saves elsewhere with out= (--out)."
    )


def _write(path: Path, content: Content) -> None:
    with path.open("xb") as file:
        if isinstance(content, Sequence):
            _write_pieces(file, content)
        else:
            shutil.copyfileobj(content, file)
        file.flush()
        _release_pages(file.fileno())  # so the disk works while the next file is made


def _release_pages(fd: int) -> None:
    """Start writing back a file's cached pages, and free those that are on the disk."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def _write_pieces(file: io.BufferedWriter, pieces: Sequence[bytes | memoryview]) -> None:
    for start in range(0, len(pieces), IOV_MAX):
        group = pieces[start : start + IOV_MAX]
        written = os.writev(file.fileno(), group)
        if written < sum(map(len, group)):  # a plain write finishes it, or says why it cannot
            file.write(b"".join(group)[written:])
            file.flush()


def _sync_all(paths: list[Path], *, release: bool = False) -> None:
    """Side by side, as the disk then serves many with one flush."""

    def sync(path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):  # a draft swept by a writer that won
            _sync(path, release=release)

    list(ahead(sync, paths, SYNC_THREADS))


def _sync(path: Path, *, release: bool = False) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
        if release:
            _release_pages(fd)
    finally:
        os.close(fd)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _link(draft: Path, target: Path) -> bool:
    """Give `draft` its name unless that is taken. A rename would replace; a link cannot."""
    try:
        os.link(draft, target)
    except OSError as error:
        if target.exists():
            return False
        if error.errno not in _NO_LINKS:
            raise
        draft.rename(target)  # exFAT and many FUSE mounts have no links
    return True


def write_whole(path: Location, content: bytes | Callable[[Path], object]) -> None:
    """Write one local file, or replace it, so that a crash leaves the old bytes or the new.

    `content` may be a function that writes to the path that it is given.
    """
    target = Path(path).expanduser()
    _make_folder(target.absolute().parent)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}{PARTIAL}")
    try:
        if callable(content):
            content(draft)
        else:
            draft.write_bytes(content)
        _sync(draft)
        draft.replace(target)
        _sync(target.parent)
    finally:
        draft.unlink(missing_ok=True)
