"""Iterators that run on threads of their own, a little ahead of whoever takes from them."""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar

T = TypeVar("T")

_POLL_S = 0.1
_LAST_STEP_S = 2.0  # a thread that waits for a server is then left behind


class Conveyor:
    """Its threads last as long as a `with` block. An error is raised where its value would be."""

    def __init__(self) -> None:
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._pool = ThreadPoolExecutor(1, "tailrace-segment")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stopped.set()
        self._pool.shutdown(wait=kind is not KeyboardInterrupt)
        for thread in self._threads:
            thread.join(_LAST_STEP_S)

    def begin(self, call: Callable[[], T]) -> Future[T]:
        """Start a call that may write. It has returned when the block ends, unless by Ctrl-C."""
        return self._pool.submit(call)

    def ahead(self, values: Iterator[T], depth: int) -> Iterator[T]:
        """The same values, of which `depth` may wait. Work starts when the first is asked for."""
        waiting: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
        thread = threading.Thread(
            target=self._fill, args=(values, waiting), name="tailrace-reader", daemon=True
        )
        self._threads.append(thread)
        thread.start()
        while not self._stopped.is_set():
            try:
                value, error = waiting.get(timeout=_POLL_S)
            except queue.Empty:
                continue
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            yield value
        raise CancelledError  # or the values so far would pass for all

    def _fill(self, values: Iterator[T], waiting: queue.Queue[Any]) -> None:
        error = None
        while error is None and not self._stopped.is_set():
            try:
                value = next(values)
            except BaseException as raised:
                value, error = None, raised
            while not self._stopped.is_set():
                with suppress(queue.Full):
                    waiting.put((value, error), timeout=_POLL_S)
                    break
