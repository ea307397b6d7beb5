"""Every hash in Tailrace. Stores and results record them, so none of these may ever change."""

import hashlib
import json
from pathlib import Path
from typing import Any


def sha256(*buffers: Any) -> str:
    """The SHA-256 of these bytes or contiguous arrays, one after another."""
    hashed = hashlib.sha256()
    for buffer in buffers:
        hashed.update(buffer)
    return hashed.hexdigest()


def file_sha256(path: Path) -> str:
    """The SHA-256 of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """A hash of anything that JSON can hold, for the checksums and cache keys of docs/store.md."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=str)
    return sha256(text.encode())[:32]


def short_digest(value: Any) -> str:
    """The form in which a store's identity names a model's weights, config, adapter and edits."""
    return sha256(json.dumps(value, sort_keys=True).encode())[:16]


def array_digest(*arrays: Any) -> str:
    """A hash of arrays' values, whatever their type, for labels or folds in a cache key."""
    import numpy as np  # `tailrace --help` does without it

    return sha256(*(np.asarray(array, dtype="<f8").tobytes() for array in arrays))[:32]
