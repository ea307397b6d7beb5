"""A list that only grows, in files that never change, and that a few requests read whole.

Entry n is added by publishing the file n, so of two writers only one gets the number. That file
also repeats some entries before it: it holds as many as the largest power of two that divides n.
Entries 1 to 13 are therefore in the files 8, 12 and 13.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

from tailrace.kernels.hashing import digest
from tailrace.store import manifest
from tailrace.store.errors import StoreError
from tailrace.store.io.interface import Files, Numbered
from tailrace.store.threads import ahead

Entry: TypeAlias = dict[str, Any]

_NAMES = Numbered("{:06}.json", first=1)


class Log:
    """The entries in one folder, as they were when it was read, and those added through it."""

    def __init__(self, files: Files, folder: str, owner: str) -> None:
        """`owner` is the checksum of the store, so that a file from another is refused."""
        self._files, self._folder, self._owner = files, folder, owner
        stems = (name.removesuffix(".json") for name in files.names(folder, _NAMES))
        length = max((int(stem) for stem in stems if stem.isdecimal()), default=0)
        parts = ahead(self._read, sorted(_covering(length)), files.threads)
        self.entries = [entry for part in parts for entry in part]

    def key(self, number: int) -> str:
        return f"{self._folder}/{_NAMES.pattern.format(number)}"

    def append(self, entry: Entry) -> bool:
        """Take the next number, and say whether it holds `entry`. If not, it holds a rival's."""
        entry, number = manifest.as_stored(entry), len(self.entries) + 1
        record = self._record(number, [*self.entries[number - _span(number) :], entry])
        taken = self._files.publish({self.key(number): manifest.encode_json(record)})
        self.entries.append(self._read(number)[-1] if taken else entry)
        return digest(self.entries[-1]) == digest(entry)

    def record(self, number: int) -> dict[str, Any]:
        """What the file with this number should hold."""
        return self._record(number, self.entries[number - _span(number) : number])

    def _record(self, number: int, entries: list[Entry]) -> dict[str, Any]:
        return {"entries": entries, "checksum": digest([self._owner, self.key(number), entries])}

    def _read(self, number: int) -> list[Entry]:
        key = self.key(number)
        record = manifest.read_json(self._files, key)
        if record is None:
            raise StoreError(f"{self._files.path}/{key} is missing. Restore it from a copy.")
        entries: list[Entry] = record.get("entries", [])
        if record.get("checksum") != self._record(number, entries)["checksum"]:
            raise manifest.damaged(self._files, key)
        return entries


def _span(number: int) -> int:
    """How many entries the file with this number holds."""
    return number & -number


def _covering(length: int) -> Iterator[int]:
    """The files that together hold the first `length` entries."""
    while length:
        yield length
        length -= _span(length)
