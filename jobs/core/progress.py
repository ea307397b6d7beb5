"""The signs of progress that every job shows, on standard error."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Never

from tqdm.auto import tqdm


def progress_bar(
    label: str,
    total: int | Callable[[], int | None],
    *,
    unit: str,
    done: int = 0,
    count: Callable[[], int] | None = None,
) -> "AbstractContextManager[tqdm[Never]]":
    """A bar with rate and time left. In a log file it prints a line every half minute.

    The caller updates it, or else it follows `count`, which it calls from a thread of its own. A
    `total` that is a function is an estimate, and is asked for in the same way.
    """

    def follow(bar: "tqdm[Never]") -> int:
        step = max(0, count() - bar.n) if count else 0
        if callable(total):
            bar.total = (estimate := total()) and max(estimate, bar.n + step)
        return int(step)

    known = total() if callable(total) else total
    return _ticking(label, 0.5, follow, total=known, initial=done, unit=f" {unit}", smoothing=0)


def waiting(label: str) -> "AbstractContextManager[tqdm[Never]]":
    """For a step with nothing to count: the time that it has taken, once that is noticeable."""
    return _ticking(label, 1.0, lambda _: 0, bar_format="{desc}: {elapsed}", leave=False)


@contextmanager
def _ticking(
    label: str, delay_s: float, follow: "Callable[[tqdm[Never]], int]", **options: Any
) -> "Iterator[tqdm[Never]]":
    """tqdm draws only when it is updated, so one long unit would look like a hang."""
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    delay_s, interval_s = (delay_s, 0.1) if interactive else (30, 30)
    ended = threading.Event()

    def tick() -> None:
        last = False
        while not last:
            last = ended.wait(0.25)
            bar.update(follow(bar))

    with tqdm(desc=label, delay=delay_s, mininterval=interval_s, miniters=0, **options) as bar:
        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield bar
        finally:
            ended.set()
            ticker.join()
