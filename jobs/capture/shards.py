"""A capture's units: how large a shard is, and the loop that computes those that a store lacks.

A shard is what is committed, and so the most that a crash can spoil. The requests of one segment
after another go to the model as one stream, so it never waits for a segment's last writes.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tailrace.engine.model import Model
from tailrace.engine.parallel.memory import RequestSize
from tailrace.engine.request import Request
from tailrace.jobs.capture.conveyor import Conveyor
from tailrace.jobs.capture.requests import SegmentWork
from tailrace.jobs.capture.rows import RowMap
from tailrace.jobs.core.progress import progress_bar
from tailrace.kernels import allowance
from tailrace.store.schema import ROW_MULTIPLE

MAX_SHARD_ROWS = 4096  # until the model's rate is known
_MAX_SHARD_BYTES = 4 << 30  # at all layers together
# A quick model's shards grow further while they stay small in memory and in the token tree.
_MOST_ROWS, _SMALL_BYTES, _MOST_TOKENS = 16384, 256 << 20, 1 << 19
_AT_RISK_S = 40.0  # the work that is under way at once, which a kill would lose


@dataclass
class Pace:
    """How quickly a run commits, from which later segments take the size of their shards."""

    started: float = 0.0
    tokens: int = 0  # of the prompts whose requests are committed
    elapsed_s: float = 0.0  # by then
    in_flight: int = 0  # requests that are handed out and not yet committed
    output_bytes: int = 0  # what the device has room for in a request, or 0 if it does not say

    def shard_tokens(self, in_flight: int) -> int | None:
        """What one of so many shards may compute, or None until something is committed."""
        return int(self.tokens / self.elapsed_s * _AT_RISK_S / in_flight) if self.tokens else None


def choose_shard_rows(
    rows: RowMap, bytes_per_row: int, pace: Pace | None = None, earlier: int | None = None
) -> int:
    """The rows of a segment's shard: few enough to lose in a crash, and to hold at all layers.

    `earlier` is the size in the segment before, which stands until the pace has been measured.
    """
    items = 128 if len(rows) <= 4096 else 256
    if rows.prompts.sizes.mean() > 1024:
        items = 64
    # Weights may take four fifths of the memory, and a batch some of the rest.
    max_bytes = min(_MAX_SHARD_BYTES, allowance.free_memory() // 8)
    size = min(items * rows.n_rows // len(rows), MAX_SHARD_ROWS)
    if pace and (most := pace.shard_tokens(2)):
        rows_per_token = rows.n_rows / rows.prompts.sizes.sum()
        tokens = min(pace.shard_tokens(max(2, pace.in_flight)) or 0, _MOST_TOKENS)
        grown = min(int(tokens * rows_per_token), _MOST_ROWS)
        grown = min(grown, max(MAX_SHARD_ROWS, _SMALL_BYTES // bytes_per_row))
        grown = min(grown, (pace.output_bytes or max_bytes) // bytes_per_row)
        size = max(grown, min(size, int(most * rows_per_token)))
    elif earlier:
        size = earlier
    return max(1, min(size, max_bytes // bytes_per_row) // ROW_MULTIPLE) * ROW_MULTIPLE


def fill(
    model: Model, works: Iterator[SegmentWork], label: str, conveyor: Conveyor, pace: Pace
) -> None:
    """Compute and commit what each of some segments lacks. If none lacks anything, nothing loads.

    An error in finding the next segment is raised once all before it is committed.
    """
    works = (work for work in works if work.shards)
    if (first := next(works, None)) is None:
        return
    stream = _RequestStream(works, conveyor, pace)
    stream.count_in(first)
    with progress_bar(label, stream.total, unit="rows", done=stream.done, count=stream.count):
        for _ in model.run(stream.requests(first, model.schedule.request_size)):
            stream.commit_oldest()
    if stream.error is not None:
        raise stream.error


@dataclass
class _Handed:
    """A request that is under way."""

    n_rows: int
    n_tokens: int
    share: float = 0.0  # how much of it is computed


class _RequestStream:
    """The requests of some segments. Each segment is made ready while the one before it runs."""

    def __init__(self, works: Iterator[SegmentWork], conveyor: Conveyor, pace: Pace) -> None:
        self._works, self._conveyor, self._pace = works, conveyor, pace
        self._handed: deque[_Handed] = deque()
        self._known, self.done = 0, 0
        self._to_come: int | None = None
        self.error: Exception | None = None

    def total(self) -> int | None:
        """About how many rows there are in all, if the input's length is known."""
        return None if self._to_come is None else self._known + self._to_come

    def count(self) -> int:
        return self.done + int(sum(each.n_rows * each.share for each in self._handed.copy()))

    def count_in(self, work: SegmentWork) -> None:
        self._known += work.part.n_rows
        self._to_come = work.rows_to_come
        self.done += work.part.n_rows - sum(len(work.part.shard_range(i)) for i in work.shards)

    def commit_oldest(self) -> None:
        pace, handed = self._pace, self._handed.popleft()
        self.done += handed.n_rows
        pace.elapsed_s, pace.in_flight = time.monotonic() - pace.started, len(self._handed)
        pace.tokens += handed.n_tokens

    def requests(self, first: SegmentWork, size: RequestSize) -> Iterator[Request]:
        self._pace.started, self._pace.output_bytes = time.monotonic(), size.output_bytes
        work: SegmentWork | None = first.grouped(size)
        while work is not None:
            for index, group in enumerate(work.groups):
                # No sooner, so that its shards are sized by as much as has been measured.
                if index == len(work.groups) // 2:
                    following = self._conveyor.begin(partial(self._next, size))
                self._handed.append(handed := _Handed(*work.measure(group)))
                yield work.request(group, partial(setattr, handed, "share"))
            if work := following.result():
                self.count_in(work)

    def _next(self, size: RequestSize) -> SegmentWork | None:
        try:
            work = next(self._works, None)
            return work and work.grouped(size)
        except Exception as error:
            self.error = error
            return None
