"""The files of a model or an adapter, in a folder or on the hub."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError
from safetensors import SafetensorError, safe_open

from tailrace.engine.errors import ModelError

_SHA256 = re.compile(r"[0-9a-f]{64}")


class Files:
    """A folder, or one commit of a hub repository whose files are downloaded when first needed."""

    def __init__(self, name: str | Path, revision: str | None, *, marker: str) -> None:
        """`marker` is the file that makes it the kind of repository that is wanted."""
        folder = Path(name).expanduser()
        self.local = folder.is_dir()
        self.name = str(folder.resolve() if self.local else name)
        self.revision = revision
        if self.local and revision:
            raise ModelError(f"{name} is a folder, so it has no revision {revision}.")
        self._marker = marker
        try:
            path = self.optional(marker)
            if path is None and not (self.local or self.is_online):
                raise FileNotFoundError(marker)
        except (OSError, HFValidationError) as error:
            advice = "Check the name, or run `hf auth login` if it is gated or private."
            if not self.is_online:
                advice = "Check the name, the network and HF_HUB_OFFLINE."
            raise ModelError(
                f"{name} is not a folder, and the hub did not give it.\n{advice}"
            ) from error
        if path is None:
            raise ModelError(f"{name} has no {marker}. Name the folder that holds that file.")
        if not self.local:
            self.revision = path.parent.name  # the commit, so that every later file matches

    @cached_property
    def is_online(self) -> bool:
        """Whether the hub answers. Asked once, since its client retries each call for minutes."""
        try:
            self._metadata(self._marker)
        except (HfHubHTTPError, HFValidationError):  # a refusal, or a name that no hub has
            return True
        except Exception:  # the kinds of network error depend on the client's version
            return False
        return True

    def optional(self, filename: str) -> Path | None:
        """As `find`, but with no network only what is downloaded counts."""
        if self.local or self.is_online:
            return self.find(filename)
        cached = self._cached(filename)
        return Path(cached) if isinstance(cached, str) else None

    def find(self, filename: str) -> Path | None:
        if self.local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        if self._cached(filename) is hub._CACHED_NO_EXIST:
            return None
        try:
            return Path(hub.hf_hub_download(self.name, filename, revision=self.revision))
        except RemoteEntryNotFoundError:
            return None

    def first(self, *filenames: str) -> str | None:
        """The first that is downloaded, so that no network is needed, or else that exists."""

        def here(filename: str) -> bool:
            return not self.local and isinstance(self._cached(filename), str)

        return next(filter(here, filenames), None) or next(filter(self.find, filenames), None)

    def _metadata(self, filename: str) -> hub.HfFileMetadata:
        return hub.get_hf_file_metadata(hub.hf_hub_url(self.name, filename, revision=self.revision))

    def _cached(self, filename: str) -> object:
        return hub.try_to_load_from_cache(self.name, filename, revision=self.revision)

    def path(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise ModelError(
                f"{self.name} has no {filename}. Weights are read from safetensors files only, "
                "since loading other kinds can run code."
            )
        return path

    def json(self, filename: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.path(filename).read_bytes()))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ModelError(f"{filename} of {self.name} is not valid JSON: {error}") from error

    def sha256(self, filename: str) -> str:
        """The hub names a large file by its hash, so it need not be read, or even downloaded."""
        if not self.local:
            if isinstance(cached := self._cached(filename), str):
                tag = Path(cached).resolve().name
            else:
                tag = (self.is_online and self._metadata(filename).etag) or ""
            if _SHA256.fullmatch(tag):
                return tag
        with self.path(filename).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def open_tensors(files: Files, filename: str) -> Iterator[Any]:
    try:
        with safe_open(files.path(filename), "pt") as file:
            yield file
    except SafetensorError as error:
        raise ModelError(f"{filename} of {files.name} is damaged: {error}") from error
