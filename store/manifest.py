"""The JSON files that say what a folder holds, and how a folder is claimed for one purpose."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tailrace.kernels.hashing import digest
from tailrace.store.errors import StoreError
from tailrace.store.io.files import PARTIAL
from tailrace.store.io.interface import Files

FORMAT_VERSION = 2
_LITTER = {PARTIAL, ".DS_Store", "lost+found"}  # a folder that holds only these is empty


class DamagedError(StoreError):
    """A JSON file was read, and is not what it should be."""


def damaged(files: Files, key: str) -> DamagedError:
    return DamagedError(
        f"{files.path}/{key} is damaged. Restore it from a copy, or use a new path."
    )


def encode_json(value: Any) -> list[bytes]:
    return [json.dumps(value, indent=2, default=str).encode() + b"\n"]


def as_stored(value: Any) -> Any:
    """`value` as it reads back, with lists for tuples and so on."""
    return json.loads(encode_json(value)[0])


def read_json(files: Files, key: str) -> dict[str, Any] | None:
    """The object in a file, or None if there is no such file."""
    try:
        with files.open(key) as file:
            value = json.loads(file.read())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (json.JSONDecodeError, UnicodeDecodeError):
        value = None
    if not isinstance(value, dict):
        raise damaged(files, key)
    return value


def check_version(files: Files, key: str, record: Mapping[str, Any]) -> None:
    version = record.get("format_version")
    if not isinstance(version, int):
        raise damaged(files, key)
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{files.path} has format version {version}, and this Tailrace reads up to version "
            f"{FORMAT_VERSION}. Upgrade Tailrace."
        )


def claim(files: Files, key: str, record: Mapping[str, Any], what: str) -> None:
    """Put `record` at `key` in an empty folder. The first to do so decides what the folder is."""
    if read_json(files, key) is not None:
        return
    folder = key.rpartition("/")[0]  # a process that was killed may have left this, empty
    found = {*files.names("", ()), *(files.names(folder, ()) if folder else ())}
    found -= {*_LITTER, folder}
    if found and read_json(files, key) is not None:  # another has claimed it since
        return
    if found:
        raise StoreError(
            f"{files.path} is not {what} and is not empty (it has {min(found)}). Choose a new path."
        )
    # The second must be refused. It has other bytes, as an upload that finds its own is done.
    content = encode_json(record)
    if not files.publish({key: content}) and not files.publish({key: [*content, b"\n"]}):
        files.remove(key)
        raise StoreError(
            f"the server of {files.path} ignores If-None-Match, so one writer could replace "
            "another's work. Use a newer server, or a folder."
        )


def differences(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> list[str]:
    """Each setting that is not the same on both sides, in words."""
    found = []
    for name in {**stored, **asked}:
        there, now = stored.get(name), asked.get(name)
        if digest(there) != digest(now):
            hashes = all(re.fullmatch(r"[0-9a-f]{16,}", str(value)) for value in (there, now))
            found.append(name if hashes else f"{name} ({_brief(there)} there, {_brief(now)} now)")
    return found


def _brief(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 44 else f"{text[:40]}..."
