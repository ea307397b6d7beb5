"""The limits on what a file may inflate to. A file is measured before any of it is held."""

from collections.abc import Callable

from tailrace.jobs.core.errors import InputError

MAX_FILE_BYTES = 2**31  # of a file that is read whole
# Text compresses about five times, and tables that repeat themselves some tens of times.
MAX_RATIO = 200
# Reading takes about ten times what a file holds, so whatever its ratio this much is bearable.
ALWAYS_ALLOWED_BYTES = 64 << 20


def inflation_limit(stored: int, allowed: int = ALWAYS_ALLOWED_BYTES) -> int:
    """The most that a file of `stored` bytes may hold."""
    return min(MAX_FILE_BYTES, max(allowed, MAX_RATIO * stored))


def require_bounded(
    name: str,
    stored: int,
    measure: Callable[[int], int],
    *,
    whole: bool,
    allowed: int = ALWAYS_ALLOWED_BYTES,
) -> None:
    """Refuse a file of `stored` bytes that holds too much.

    `measure(limit)` counts what it holds, and may stop once that passes the limit. Anything up to
    `allowed` passes. A large file that is not read `whole` is not measured: its batches are small.
    """
    if MAX_RATIO * stored > MAX_FILE_BYTES and not whole:
        return
    size, limit = measure(MAX_FILE_BYTES), inflation_limit(stored, allowed)
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name} holds over {MAX_FILE_BYTES >> 30} GiB. Split it up.")
    if size > limit:
        raise InputError(
            f"{name} has {stored:,} bytes, and would inflate to over {limit:,}, which is too "
            "much for its size. If it is what you meant, split it up or save it as plain text."
        )
