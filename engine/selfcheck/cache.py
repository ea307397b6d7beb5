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
from weakref import WeakKeyDictionary

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.kernels import hashing

_NO_EFFECT = ("_name_or_path", "transformers_version", "dtype", "use_cache")
_found: dict[Path, dict[str, Any]] = {}
_by_checkpoint: WeakKeyDictionary[Checkpoint, dict[str, dict[str, Any]]] = WeakKeyDictionary()
_measuring = threading.RLock()


def remembered(
    name: str, checkpoint: Checkpoint, measure: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """What `measure` gives for this architecture and config, which is plain JSON.

    A cache that cannot be read or written only costs the time of measuring again.
    """
    with _measuring:
        own = _by_checkpoint.setdefault(checkpoint, {})
        if name not in own:
            # No version says when a user's own class has changed.
            is_stock = type(checkpoint.skeleton).__module__.startswith("transformers.models.")
            own[name] = _kept(_path(name, checkpoint), measure) if is_stock else measure()
        return dict(own[name])


def _kept(path: Path, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if path not in _found:
        _found[path] = _read(path) or _write(path, measure())
    return _found[path]


def _path(name: str, checkpoint: Checkpoint) -> Path:
    """A file whose name stands for all that decides the finding."""
    settings = checkpoint.whole_config.to_dict()
    config = {key: value for key, value in settings.items() if key not in _NO_EFFECT}
    facts = config, type(checkpoint.skeleton).__name__, checkpoint.in_memory, _code()
    return _folder() / f"{name}-{hashing.sha256(json.dumps(facts, default=str).encode())}.json"


def _folder() -> Path:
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
