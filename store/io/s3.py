"""Files on S3, or on any server that speaks its protocol and honours `If-None-Match`."""

import contextlib
import functools
import io
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, cast

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from tailrace.store.errors import StoreError
from tailrace.store.io.interface import Content, read_only
from tailrace.store.io.readers import Reader
from tailrace.store.threads import ahead

FIRST_BYTES = 1 << 20  # what opening a file fetches: all of most JSON and Parquet files


class S3Files:
    threads = 16

    def __init__(self, path: str) -> None:
        self.path = path.rstrip("/")
        self._bucket, _, prefix = self.path.removeprefix("s3://").partition("/")
        if not re.fullmatch(r"[\w.-]+", self._bucket):  # not echoed: it may hold a key
            raise StoreError(
                "an S3 path is s3://bucket/prefix. Keys go in AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and a server's address in AWS_ENDPOINT_URL."
            )
        self._prefix = f"{prefix}/" if prefix else ""

    def names(self, folder: str) -> list[str]:
        sizes, folders = self._list(folder)
        return [*sizes, *folders]

    def folders(self, folder: str) -> list[str]:
        return self._list(folder)[1]

    def sizes(self, folder: str) -> dict[str, int]:
        return self._list(folder)[0]

    def exists(self, key: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            self.fetch(key, 0, 1)
            return True
        return False

    def reader(self, key: str) -> Reader:
        return _S3Reader(self, key)

    def open(self, key: str) -> BinaryIO:
        return cast(BinaryIO, _S3File(self, key))

    def fetch(self, key: str, offset: int, n_bytes: int) -> tuple[bytes, int]:
        """Up to `n_bytes` of an object, and its size."""
        with self._requests() as client:
            try:
                span = f"bytes={offset}-{offset + n_bytes - 1}"
                reply = client.get_object(**self._object(key), Range=span)
            except ClientError as error:
                if _code(error) == "NoSuchKey":
                    raise FileNotFoundError(f"{self.path}/{key}") from None
                if _code(error) == "InvalidRange":  # it ends before `offset`
                    return b"", 0
                raise
            return reply["Body"].read(), int(reply["ContentRange"].rpartition("/")[2])

    def publish(self, contents: Mapping[str, Content]) -> list[str]:
        keys = list(contents)
        created = ahead(lambda key: self._put(key, contents[key]), keys, self.threads)
        return [key for key, done in zip(keys, created, strict=True) if not done]

    def remove(self, key: str) -> None:
        with self._requests(writing=True) as client:
            client.delete_object(**self._object(key))

    def sweep(self) -> None:
        """An upload that is cut short leaves nothing."""

    def _put(self, key: str, content: Content, attempts: int = 8) -> bool:
        body = b"".join(content) if isinstance(content, Sequence) else content
        with self._requests(writing=True) as client:
            try:
                if not isinstance(body, bytes):
                    body.seek(0)
                client.put_object(**self._object(key), Body=body, IfNoneMatch="*")
                return True
            except ClientError as error:
                if _code(error) == "PreconditionFailed":
                    return False
                if _code(error) != "ConditionalRequestConflict" or attempts == 1:
                    raise
        time.sleep(0.5)  # another upload of this key is under way, and may yet fail
        return self._put(key, content, attempts - 1)

    def _list(self, folder: str) -> tuple[dict[str, int], list[str]]:
        prefix = self._prefix + (f"{folder}/" if folder else "")
        sizes: dict[str, int] = {}
        folders: list[str] = []
        with self._requests() as client:
            pages = client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
                sizes |= {o["Key"][len(prefix) :]: o["Size"] for o in page.get("Contents", ())}
                folders += [o["Prefix"][len(prefix) : -1] for o in page.get("CommonPrefixes", ())]
        sizes.pop("", None)  # consoles mark a folder with an empty object of its name
        return sizes, folders

    def _object(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    @contextlib.contextmanager
    def _requests(self, *, writing: bool = False) -> Iterator[Any]:
        """A client. Errors keep only their kind, since a server's words can quote a key."""
        try:
            settings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
            yield _client(os.getpid(), tuple(settings))
        except NoCredentialsError:
            raise StoreError(
                f"no credentials for {self.path}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_PROFILE;\nto use an EC2 instance's role, AWS_EC2_METADATA_DISABLED=false."
            ) from None
        except (BotoCoreError, ClientError) as error:
            if writing and _code(error) == "AccessDenied":
                raise read_only(self.path) from None
            raise StoreError(
                f"S3 could not serve {self.path} ({_code(error)}). Nothing committed is lost.\n"
                "Check the bucket, the credentials and AWS_ENDPOINT_URL, then run it again."
            ) from None


@functools.lru_cache(maxsize=1)
def _client(pid: int, settings: tuple[tuple[str, str], ...]) -> Any:
    """One for each process, as a fork must not share connections, and for each environment."""
    log = logging.getLogger("botocore")
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)  # at DEBUG it prints each request's key id and session token
    session = botocore.session.Session()
    # botocore asks the instance metadata address for credentials when it finds none, and for the
    # region in the defaults mode "auto". Off EC2 that address is someone else's, so it is opt-in.
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    session.set_config_variable("defaults_mode", "legacy")
    if session.get_credentials() is None:
        raise NoCredentialsError
    config = Config(
        retries={"mode": "standard"}, connect_timeout=10, max_pool_connections=4 * S3Files.threads
    )
    return session.create_client("s3", config=config)


def _code(error: Exception) -> str:
    if isinstance(error, ClientError):
        return str(error.response.get("Error", {}).get("Code"))
    return type(error).__name__


class _S3Reader:
    def __init__(self, files: S3Files, key: str) -> None:
        self._files, self._key = files, key
        self.size = 0  # known from the first read

    def read_into(self, offset: int, buffers: Sequence[memoryview], *, cache: bool = True) -> int:
        data, self.size = self._files.fetch(self._key, offset, sum(map(len, buffers)))
        source = io.BytesIO(data)
        return sum(source.readinto(buffer) for buffer in buffers)

    def close(self) -> None:
        pass


class _S3File(io.RawIOBase):
    """An object as a file that can seek, so that Parquet fetches only the row groups it needs."""

    def __init__(self, files: S3Files, key: str) -> None:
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
            return self._first[start : self._offset]
        return self._files.fetch(self._key, start, self._offset - start)[0]
