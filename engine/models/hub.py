"""The files of a model or an adapter, in a folder or on the hub."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, Self

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError

from tailrace.engine.errors import ModelError
from tailrace.kernels.hashing import file_sha256

_HASH, _COMMIT = re.compile(r"[0-9a-f]{64}"), re.compile(r"[0-9a-f]{40}")
_RETRY_WAITS_S = (1, 2, 4, 8, 8)  # as the hub's client waits, in the calls that it retries itself


class FileStamp(NamedTuple):
    """What changes when a file is written or replaced. Unlike the others, ctime cannot be set."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class ModelFiles:
    """A folder as it is now, or one commit of a hub repository that is downloaded as needed.

    Weights are read late: a stage's on its worker, the head's by a capture, and a streamed block's
    at every turn. So a file that has changed since this object was made is refused.
    """

    def __init__(
        self, name: str | Path, revision: str | None, *, marker: str, repo_type: str = "model"
    ) -> None:
        """`marker` is the file that makes it the kind of repository that is wanted."""
        folder = Path(name).expanduser()
        self.local = folder.is_dir()
        self.name = str(folder.resolve() if self.local else name)
        self.revision = revision
        self._marker, self._repo_type = marker, repo_type
        present = folder.iterdir() if self.local else ()
        self._stamps = {file.name: self._stamp(file.name) for file in present}
        self._sha256: dict[str, str] = {}
        self._json: dict[str, dict[str, Any]] = {}
        if self.local and revision:
            raise ModelError(f"{name} is a folder, so it has no revision {revision}.")
        path = self.optional(marker)
        if path is None and not (self.local or self.is_online):
            raise ModelError(
                f"{name} is not a folder, and the hub did not give it.\n{_advice(self._hub_error)}"
            ) from self._hub_error
        if path is None:
            advice = "Name the folder that holds that file."
            if self.optional("adapter_config.json"):
                advice = (
                    "It is an adapter: load its base model, and give this as adapter= (--adapter)."
                )
            raise ModelError(f"{name} has no {marker}. {advice}")
        if not self.local:
            self.revision = path.parent.name  # the commit, so that every later file matches

    def __getstate__(self) -> dict[str, Any]:
        """Another machine has its own network, and may have its own copy of a folder.

        A copy's stamps differ, so it is held to the hashes instead, or to the hub's commit.
        """
        state = {name: value for name, value in vars(self).items() if name != "_hub_error"}
        hashed = {file: stamp for file, stamp in self._stamps.items() if file in self._sha256}
        return state | {"_stamps": hashed if self.local else {}}

    @property
    def is_online(self) -> bool:
        """Whether the hub gives this repository's files."""
        return self._hub_error is None

    def optional(self, filename: str) -> Path | None:
        """The file, downloaded if need be. With no network only what is downloaded counts."""
        if self.local:
            path = Path(self.name, filename)
            if path.is_file():
                return path
            self.require_unchanged(filename)  # one that was deleted is not one that never was
            return None
        if not self.is_online:
            return self._downloaded(filename)
        if (cached := self._cached(filename)) is hub._CACHED_NO_EXIST:
            return None
        # A commit's file never changes, and this is asked again for each weight that is read.
        if isinstance(cached, str) and _COMMIT.fullmatch(self.revision or ""):
            return Path(cached)
        try:
            return Path(hub.hf_hub_download(self.name, filename, **self._where))
        except Exception as error:  # the kinds of network error depend on the client's version
            if _status(error) == HTTPStatus.NOT_FOUND:  # a mirror gives no more than this
                return None
            raise self._not_given(filename, error) from error

    def first(self, *filenames: str) -> str | None:
        """The first of these files that there is."""
        return next(filter(self.optional, filenames), None)

    def path(self, filename: str) -> Path:
        """A file that must be there."""
        path = self.optional(filename)
        if path is None and not (self.local or self.is_online):
            raise self._not_given(filename, self._hub_error) from self._hub_error
        if path is None:
            raise ModelError(
                f"{self.name} has no {filename}. Weights are read from safetensors files only, "
                "since loading other kinds can run code."
            )
        return path

    def json(self, filename: str) -> dict[str, Any]:
        """The object in a JSON file, which is read once."""
        if filename not in self._json:
            with self.unchanged(filename) as path:
                try:
                    value = json.loads(path.read_bytes())
                except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
                    message = f"{filename} of {self.name} is not valid JSON: {error}"
                    raise ModelError(message) from error
            if not isinstance(value, dict):
                raise ModelError(f"{filename} of {self.name} is not a JSON object.")
            self.sha256(filename)  # so that the same settings, saved again, are not a change
            self._json[filename] = value
        return self._json[filename]

    @contextmanager
    def unchanged(self, filename: str) -> Iterator[Path]:
        """A file's path, which is refused if it changes before or while it is read."""
        self.require_unchanged(filename)
        try:
            yield self.path(filename)
        finally:
            self.require_unchanged(filename)

    def require_unchanged(self, filename: str) -> None:
        """A file with a new stamp is still accepted if it has the hash that it had."""
        now = self._stamp(filename)
        will_download = now is None and not self.local
        if self._stamps.get(filename) is None or will_download:  # or this is another machine
            self._stamps[filename] = now
        if self._stamps[filename] == now:
            return
        known = self._sha256.get(filename) or self._hub_sha256(filename)
        if now is None or known is None or file_sha256(self.path(filename)) != known:
            raise ModelError(
                f"{filename} of {self.name} has changed since the model was loaded, or differs "
                "between machines.\nLoad it again, from a copy that nothing is writing to."
            )
        self._stamps[filename] = now

    def sha256(self, filename: str) -> str:
        """The hub names a large file by this hash, so it need not be read, or even downloaded."""
        if filename not in self._sha256:
            hashed = self._hub_sha256(filename)
            if hashed is None:
                with self.unchanged(filename) as path:
                    hashed = file_sha256(path)
            self._sha256[filename] = hashed
        return self._sha256[filename]

    def xet_hash(self, filename: str) -> str | None:
        """The file's name in the hub's Xet storage, which some stores recorded as its hash."""
        path = self.path(filename) if self.local else self._downloaded(filename)
        if path is not None:
            blob = path.resolve().name  # the cache links to a shared blob, where it has one
            if _HASH.fullmatch(blob) and blob != self.sha256(filename):
                return blob
        if not self.local and self.is_online:
            xet = self._metadata(filename).xet_file_data
            return xet.file_hash if xet else None
        import hf_xet

        with self.unchanged(filename) as path:
            (hashed,) = hf_xet.hash_files([str(path)])
        return str(hashed.hash)

    @property
    def _where(self) -> dict[str, Any]:
        return {"revision": self.revision, "repo_type": self._repo_type}

    def _stamp(self, filename: str) -> FileStamp | None:
        path = Path(self.name, filename) if self.local else self._downloaded(filename)
        return FileStamp.of(path) if path and path.exists() else None

    def _hub_sha256(self, filename: str) -> str | None:
        if self.local:
            return None
        if path := self._downloaded(filename):
            # One link only: that blob may itself be a link to one that is named by its Xet hash.
            tag = path.readlink().name if path.is_symlink() else None
        else:
            tag = self._metadata(filename).etag if self.is_online else None
        return tag if tag and _HASH.fullmatch(tag) else None

    @cached_property
    def _hub_error(self) -> Exception | None:
        """Why the hub does not give this repository, if it does not.

        The hub's client retries every failure for half a minute. That is right for a hub that is
        busy and wrong when there is no network, so one question with no retry tells them apart.
        """
        try:
            url = hub.hf_hub_url(self.name, self._marker, **self._where)
            try:
                hub.get_hf_file_metadata(url)
            except HfHubHTTPError as error:
                if not _is_busy(error):
                    raise
                hub.get_hf_file_metadata(url, retry_on_errors=True)
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the kinds of network error depend on the client's version
            return error.with_traceback(None)  # its frames would keep the caller's tensors alive
        return None

    def _metadata(self, filename: str) -> hub.HfFileMetadata:
        url = hub.hf_hub_url(self.name, filename, **self._where)
        try:
            return hub.get_hf_file_metadata(url, retry_on_errors=True)
        except Exception as error:
            raise self._not_given(filename, error) from error

    def _cached(self, filename: str) -> object:
        try:
            return hub.try_to_load_from_cache(self.name, filename, **self._where)
        except HFValidationError:  # a name that no hub has, such as that of a missing folder
            return None

    def _downloaded(self, filename: str) -> Path | None:
        cached = self._cached(filename)
        return Path(cached) if isinstance(cached, str) else None

    def _not_given(self, filename: str, error: Exception | None) -> ModelError:
        return ModelError(f"{filename} of {self.name} could not be downloaded.\n{_advice(error)}")


def snapshot(repository: str, patterns: list[str], revision: str | None = None) -> Path:
    """Download a repository's files that match `patterns`. With no network the cache is used."""
    waits = iter(_RETRY_WAITS_S)
    while True:
        try:
            return Path(
                hub.snapshot_download(repository, revision=revision, allow_patterns=patterns)
            )
        except Exception as error:  # the kinds of network error depend on the client's version
            if not _is_busy(error) or (wait := next(waits, None)) is None:
                message = f"{repository} is not a folder, and the hub did not give it."
                raise ModelError(f"{message}\n{_advice(error)}") from error
        time.sleep(wait)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error of the hub's client, which may wrap it in another."""
    for cause in (error, error and error.__cause__):
        if isinstance(cause, HfHubHTTPError):
            return int(cause.response.status_code)
    return None


def _is_busy(error: BaseException | None) -> bool:
    status = _status(error) or HTTPStatus.OK
    return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def _advice(error: BaseException | None) -> str:
    if _is_busy(error):
        return f"The hub is busy (HTTP {_status(error)}). Try again later."
    if _status(error) or isinstance(error, HFValidationError):
        return "Check the name and revision, or run `hf auth login` if it is gated or private."
    if isinstance(error, OSError) and error.strerror:  # such as a full disk
        return f"{error.strerror}."
    return "Check the name, the network and HF_HUB_OFFLINE."
