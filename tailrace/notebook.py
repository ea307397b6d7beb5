"""Less noise in Jupyter."""

import linecache
import traceback
import warnings

from tailrace.cli.output import printable
from tailrace.engine.errors import ModelError
from tailrace.jobs.core.errors import InputError
from tailrace.store.errors import StoreError


def adapt() -> None:
    # Without ipywidgets tqdm warns of it, and then draws text bars, which do as well.
    warnings.filterwarnings("ignore", "IProgress not found")
    for kind in (InputError, ModelError, StoreError):
        kind._render_traceback_ = brief_traceback  # type: ignore[union-attr]  # IPython's hook


def brief_traceback(error: BaseException) -> list[str]:
    """The user's own last line and the message, without the frames in between."""
    called = []
    for frame, number in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] == "tailrace":
            break
        called = [f"----> {number} {linecache.getline(frame.f_code.co_filename, number).strip()}"]
    return [*called, *map(printable, f"{type(error).__name__}: {error}".split("\n"))]
