"""Files in a bucket of S3, Google Cloud or Azure, or on a web server, through obstore."""

import contextlib
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, cast
from urllib.parse import unquote

from tailrace.store.errors import StoreError
from tailrace.store.io.clouds import HOW_TO_SIGN_IN, Bucket
from tailrace.store.io.failures import explain
from tailrace.store.io.interface import Content, Expected, Numbered
from tailrace.store.io.readers import Reader
from tailrace.store.io.server import Server
from tailrace.store.threads import ahead

FIRST_BYTES = 1 << 20  # what opening a file fetches: all of most JSON and Parquet files


class ObjectFiles:
    """The server must create an object only if its name is free, as `If-None-Match` asks."""

    threads = 16

    def __init__(self, path: str) -> None:
        self.path = path.rstrip("/")
        self._scheme, _, place = self.path.partition("://")
        self._bucket, _, prefix = place.partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._check_path()
        self._server = Server(self._scheme, self._bucket, self.path)

    def _check_path(self) -> None:
        scheme = self._scheme
        if not re.fullmatch(r"[\w.-]+", self._bucket):  # not echoed: it may hold a key
            raise StoreError(f"the path must be {scheme}://bucket/prefix. {HOW_TO_SIGN_IN[scheme]}")
        if {"", ".", ".."} & set(self._prefix.split("/")[:-1]):
            raise StoreError(f"{self.path} has //, /./ or /../ in it, which a prefix may not.")

    def client(self) -> Any:
        """An obstore store whose root is this one's, for another library to read with."""
        return self._server.request(lambda bucket: bucket.client(prefix=self._prefix[:-1] or None))

    def names(self, folder: str, expected: Expected = None) -> list[str]:
        sizes, folders = self._list(folder, expected)
        return [*sizes, *folders]

    def folders(self, folder: str, expected: Expected = None) -> list[str]:
        return self._list(folder, expected)[1]

    def sizes(self, folder: str, expected: Expected = None) -> dict[str, int]:
        return self._list(folder, expected)[0]

    def exists(self, key: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            self.fetch(key, 0, 1)  # a reply to HEAD would not say that the bucket is missing
            return True
        return False

    def reader(self, key: str) -> Reader:
        return _ObjectReader(self, key)

    def open(self, key: str) -> BinaryIO:
        return cast(BinaryIO, _ObjectFile(self, key))

    def fetch(self, key: str, offset: int, n_bytes: int) -> tuple[memoryview, int]:
        """Up to `n_bytes` of an object, and its size."""

        def get(bucket: Bucket) -> tuple[memoryview, int]:
            span = offset, offset + n_bytes
            try:
                reply = bucket.reader.get(self._prefix + key, options={"range": span})
            except Exception as error:
                if explain(error).status == 416:  # it ends before `offset`
                    return memoryview(b""), 0
                raise
            size = reply.meta["size"]
            return memoryview(reply.bytes()), size

        return self._server.request(get, key)

    def publish(self, contents: Mapping[str, Content]) -> list[str]:
        keys = list(contents)
        created = ahead(lambda key: self._create(key, contents[key]), keys, self.threads)
        return [key for key, done in zip(keys, created, strict=True) if not done]

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._server.request(lambda b: b.writer.delete(self._prefix + key), key, writing=True)

    def sweep(self) -> None:
        """An upload that is cut short leaves nothing."""

    def _create(self, key: str, content: Content) -> bool:
        """Upload an object unless its name is taken. Returns whether it is this one's now."""
        if not isinstance(content, Sequence):
            content.seek(0)
            content = [content.read()]
        body, attempts = b"".join(content), itertools.count()

        def put(bucket: Bucket) -> bool:
            repeated = next(attempts)
            try:
                bucket.writer.put(self._prefix + key, body, mode="create")
            except Exception as error:
                failure = explain(error)
                # S3 also says 409 while another upload is under way, which may yet fail.
                if failure.status not in (304, 409, 412) or not self.exists(key):
                    raise
                # An earlier attempt may have arrived, though its reply did not.
                return bool(repeated) and self.fetch(key, 0, len(body) + 1)[0].tobytes() == body
            return True

        return self._server.request(put, writing=True)

    def _list(self, folder: str, expected: Expected) -> tuple[dict[str, int], list[str]]:
        prefix = self._prefix + (f"{folder}/" if folder else "")
        found = self._server.request(lambda b: b.reader.list_with_delimiter(prefix[:-1] or None))
        sizes = {entry["path"][len(prefix) :]: entry["size"] for entry in found["objects"]}
        sizes.pop("", None)  # consoles mark a folder with an empty object of its name
        return sizes, [path[len(prefix) :] for path in found["common_prefixes"]]


class WebFiles(ObjectFiles):
    """A folder that a web server hands out. It is read-only, and has no listings."""

    def _check_path(self) -> None:
        if not re.fullmatch(r"[\w.:\[\]-]+", self._bucket) or re.search(r"[?#]", self._prefix):
            raise StoreError(
                "a web address must be https://host/folder, with no password or query."
            )
        self._prefix = unquote(self._prefix)

    def client(self) -> Any:
        return self._server.request(lambda bucket: bucket.client(url=self.path))

    def _list(self, folder: str, expected: Expected) -> tuple[dict[str, int], list[str]]:
        if expected is None:
            raise StoreError(
                f"this needs a list of the files in {self.path}/{folder}, which a web server does "
                "not give.\nCopy the store to a folder, or name its bucket as s3://, gs:// or az://."
            )
        found: dict[str, int] = {}
        for keys in _in_rounds(expected, self.threads):
            sizes = ahead(lambda key: self._size(f"{folder}/{key}".lstrip("/")), keys, self.threads)
            some = {key: size for key, size in zip(keys, sizes, strict=True) if size is not None}
            found |= some
            if len(some) < len(keys):
                break
        folders = {key.partition("/")[0]: None for key in found if "/" in key}
        return {key: size for key, size in found.items() if "/" not in key}, list(folders)

    def _size(self, key: str) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return int(
                self._server.request(lambda b: b.reader.head(self._prefix + key), key)["size"]
            )
        return None


def _in_rounds(expected: Expected, size: int) -> Iterator[list[str]]:
    """The keys to look for together. Numbered files go on without end."""
    if isinstance(expected, Numbered):
        for first in itertools.count(expected.first, size):
            yield [expected.pattern.format(number) for number in range(first, first + size)]
    else:
        yield list(expected or ())


class _ObjectReader:
    def __init__(self, files: ObjectFiles, key: str) -> None:
        self._files, self._key = files, key
        self.size = 0  # known from the first read

    def read_into(self, offset: int, buffers: Sequence[memoryview], *, cache: bool = True) -> int:
        data, self.size = self._files.fetch(self._key, offset, sum(map(len, buffers)))
        done = 0
        for buffer in buffers:
            part = data[done : done + len(buffer)]
            buffer[: len(part)] = part
            done += len(part)
        return done

    def close(self) -> None:
        pass


class _ObjectFile(io.RawIOBase):
    """An object as a file that can seek, so that Parquet fetches only the row groups it needs."""

    def __init__(self, files: ObjectFiles, key: str) -> None:
        self._files, self._key, self._offset = files, key, 0
        self._first, self._size = files.fetch(key, 0, FIRST_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        start = self._offset
        self._offset = self._size if size < 0 else min(start + size, self._size)
        if self._offset <= max(start, len(self._first)):
            return self._first[start : self._offset].tobytes()
        return self._files.fetch(self._key, start, self._offset - start)[0].tobytes()
