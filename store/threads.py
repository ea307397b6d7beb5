"""Work done a little ahead of its consumer, on threads."""

import contextlib
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
R = TypeVar("R")


def ahead(fn: Callable[[A], R], arguments: Sequence[A], threads: int) -> Iterator[R]:
    """`map(fn, arguments)` on `threads` threads, or here if one would do."""
    if threads == 1 or len(arguments) < 2:
        return map(fn, arguments)
    return prefetch(fn, arguments, threads=threads, depth=4 * threads)


def run_all(calls: Sequence[Callable[[], object]], threads: int) -> None:
    """Make each call, on `threads` threads."""
    for _ in ahead(operator.call, calls, threads):
        pass


def prefetch(
    fn: Callable[[A], R], arguments: Iterable[A], *, threads: int, depth: int
) -> Iterator[R]:
    """`map(fn, arguments)`, with `depth` calls begun beyond the one whose result is in use."""
    with thread_pool(threads) as pool:
        calls = (pool.submit(fn, argument) for argument in arguments)
        begun = deque(itertools.islice(calls, depth))
        while begun:
            begun[0].result()
            begun.extend(itertools.islice(calls, 1))
            yield begun.popleft().result()


@contextlib.contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Threads whose waiting calls are dropped when the block ends."""
    pool = ThreadPoolExecutor(threads)  # not shared: a forked process inherits no threads
    interrupted = False
    try:
        yield pool
    except KeyboardInterrupt:  # a call that has begun cannot be stopped, and may take minutes
        interrupted = True
        raise
    finally:
        pool.shutdown(wait=not interrupted, cancel_futures=True)
