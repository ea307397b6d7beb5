"""Moved to shards.py."""

from tailrace.jobs.capture.shards import choose_shard_rows as window_rows
from tailrace.jobs.capture.shards import fill

__all__ = ["fill", "window_rows"]
_MAX_WINDOW_ROWS = 4096
