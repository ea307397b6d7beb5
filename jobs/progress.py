"""The progress bar that every job shows, on standard error."""

import sys
from typing import Never

from tqdm.auto import tqdm


def progress_bar(label: str, total: int, *, unit: str, done: int = 0) -> "tqdm[Never]":
    """A bar with rate and time left. In a log file it prints a line every half minute."""
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=f" {unit}",
        smoothing=0,
        delay=0.5 if interactive else 30,
        mininterval=0.1 if interactive else 30,
    )
