"""Findings about a config, kept for this process and on disk, so that each is measured once."""

import json
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.kernels import hashing

_NO_EFFECT = ("_name_or_path", "transformers_version", "dtype", "use_cache")
_found: dict[str, Any] = {}
_measuring = threading.RLock()


def remembered(
    name: str, checkpoint: Checkpoint, measure: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """What `measure` gives for this architecture and config, which is plain JSON.

    A cache that cannot be read or written only costs the time of measuring again.
    """
    architecture = type(checkpoint.skeleton)
    settings = checkpoint.whole_config.to_dict()
    facts = {
        "config": json.dumps(
            {k: v for k, v in settings.items() if k not in _NO_EFFECT}, default=str
        ),
        "class": f"{architecture.__module__}.{architecture.__qualname__}",
        "in_memory": checkpoint.in_memory,
        "code": _code(),
    }
    path = folder() / f"{name}-{hashing.sha256(json.dumps(facts).encode())}.json"
    if not architecture.__module__.startswith("transformers.models."):
        return measure()  # no version says when a user's own class has changed
    with _measuring:
        if str(path) not in _found:
            _found[str(path)] = _read(path) or _write(path, measure())
        return dict(_found[str(path)])


def folder() -> Path:
    """Where findings are kept. It may be deleted at any time."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
    return Path(os.environ.get("TAILRACE_CACHE") or Path(caches, "tailrace")) / "checks"


@cache
def _code() -> list[str]:
    """The versions of the libraries, and a hash of our own code, which may be edited in place."""
    folders = Path(__file__).parents[1], Path(hashing.__file__).parent
    sources = [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))]
    return [version("torch"), version("transformers"), hashing.sha256(*sources)]


def _read(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        finding = json.loads(path.read_bytes())
        return finding if isinstance(finding, dict) else None
    return None


def _write(path: Path, finding: dict[str, Any]) -> dict[str, Any]:
    """The file appears whole, so processes that measure side by side do no harm."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(finding, file)
        Path(file.name).replace(path)
    return finding
