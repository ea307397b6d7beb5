"""The files of a model or an adapter, in a folder or on the hub."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError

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
        try:
            path = self.find(marker)
        except (OSError, HFValidationError) as error:
            raise ModelError(
                f"{name} is not a folder, and the hub did not give it: check the name, "
                f"or run `hf auth login` if it is gated ({str(error).splitlines()[0]})"
            ) from error
        if path is None:
            raise ModelError(f"{name} has no {marker}. Name the folder that holds that file.")
        if not self.local:
            self.revision = path.parent.name  # the commit, so that every later file matches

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
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ModelError(f"{filename} of {self.name} is not valid JSON: {error}") from error

    def sha256(self, filename: str) -> str:
        """The hub names a large file by its hash, so it need not be read, or even downloaded."""
        if not self.local:
            if isinstance(cached := self._cached(filename), str):
                tag = Path(cached).resolve().name
            else:
                url = hub.hf_hub_url(self.name, filename, revision=self.revision)
                tag = hub.get_hf_file_metadata(url).etag or ""
            if _SHA256.fullmatch(tag):
                return tag
        with self.path(filename).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
