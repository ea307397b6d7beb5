"""A checkpoint's safetensors files: where each weight is, and their fingerprint."""

import itertools
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TypeVar

from tailrace.engine.errors import ModelError
from tailrace.engine.models.hub import ModelFiles
from tailrace.engine.models.mapped_tensors import MappedTensors, open_tensors
from tailrace.kernels.hashing import short_digest

R = TypeVar("R")

_ONE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer|gpt_neox)\.)+")
_FILES_AT_A_TIME = 8  # the threads wait for the network or the disk, so cores do not limit them


def bare_name(key: str) -> str:
    """A weight's name without the wrappers, which depend on the class that saved it."""
    return _WRAPPERS.sub("", key)


class WeightFiles:
    """The files that transformers would load. None is read or downloaded until it is needed."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files

    @cached_property
    def places(self) -> dict[str, str]:
        """The file that holds each stored tensor, by its key."""
        if not self._entry.endswith(".index.json"):
            with self.open(self._entry) as file:
                return dict.fromkeys(file.entries, self._entry)
        filenames = self.files.json(self._entry).get("weight_map")
        if not isinstance(filenames, dict):
            raise ModelError(f"{self._entry} of {self.files.name} has no weight_map.")
        return filenames

    @cached_property
    def filenames(self) -> list[str]:
        return sorted(set(self.places.values()))

    def open(self, filename: str) -> AbstractContextManager[MappedTensors]:
        return open_tensors(self.files, filename)

    def download(self) -> None:
        self._each_file(self.files.path)

    def require_unchanged(self) -> None:
        for filename in (self._entry, *self.filenames):
            self.files.require_unchanged(filename)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of each file's SHA-256, wherever the files are and whether or not downloaded."""
        return short_digest(self._each_file(self.files.sha256))

    def xet_fingerprints(self) -> Iterator[str]:
        """The fingerprints that Tailrace 0.2 gave these files, by which of them it had downloaded.

        It took the Xet hash of each file that was in the cache. Files are fetched in order and a
        few at a time, apart from the last two, where the head is. That keeps the subsets few.
        """
        plain, xet = self._each_file(self.files.sha256), self._each_file(self.files.xet_hash)
        choices = [(ours, theirs or ours) for ours, theirs in zip(plain, xet, strict=True)]
        last = len(choices) - 2
        for start in reversed(range(max(last - _FILES_AT_A_TIME, 0) + 1)):
            stop = start + _FILES_AT_A_TIME
            possible = [
                both[1:] if i < start else both if i < stop or i >= last else both[:1]
                for i, both in enumerate(choices)
            ]
            yield from map(short_digest, itertools.product(*possible))

    @cached_property
    def _entry(self) -> str:
        """The file that holds or lists the weights. transformers prefers them in this order."""
        named = self.files.json("config.json").get("transformers_weights")
        if named is None:
            return self.files.first(_ONE_FILE, _INDEX) or _ONE_FILE
        if not re.fullmatch(r"[^/\\]+\.safetensors(\.index\.json)?", str(named)):
            raise ModelError(
                f"{self.files.name} sets transformers_weights to {named}. "
                "Weights are read from safetensors files only, in the model's own folder."
            )
        return str(named)

    def _each_file(self, function: Callable[[str], R]) -> list[R]:
        pool = ThreadPoolExecutor(_FILES_AT_A_TIME)
        try:
            return list(pool.map(function, self.filenames))
        finally:  # a file can take minutes, which Ctrl-C must not wait for
            pool.shutdown(wait=False, cancel_futures=True)
