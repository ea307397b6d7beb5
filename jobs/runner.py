"""The one runner: list the units that have no commit, do them here or on Ray, commit each."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from tailrace.jobs.errors import InputError
from tailrace.jobs.progress import progress_bar

if TYPE_CHECKING:
    import pyarrow as pa

    from tailrace.store.results import Results

A = TypeVar("A")
R = TypeVar("R")


def run_units(
    units: Sequence[int],
    *,
    done: Collection[int],
    work: Callable[[Iterator[int]], Iterator[int]],
    label: str,
    sizes: Sequence[int] | None = None,
    unit: str = "units",
) -> None:
    """Stream the units that are not `done` through `work`, which yields each once committed.

    `sizes[i]` is what `units[i]` counts for in the progress bar. With nothing left to do, `work`
    is not called, so it is the place to load a model.
    """
    size = dict(zip(units, [1] * len(units) if sizes is None else sizes, strict=True))
    left = {index: count for index, count in size.items() if index not in done}
    if not left:
        return
    total = sum(size.values())
    with progress_bar(label, total, unit=unit, done=total - sum(left.values())) as bar:
        for index in work(iter(list(left))):
            bar.update(left.pop(index))
    if left:
        raise RuntimeError(f"{label} ended with {len(left)} units not committed")


def fan_out(
    fn: Callable[[A], R],
    arguments: Iterable[A],
    *,
    workers: int | None = None,
    address: str | None = None,
    threads: int = 1,
) -> Iterator[R]:
    """`fn(argument)` for each argument, in order, with a bounded number under way.

    With `workers` or `address` the calls are Ray tasks, and one whose process dies is run again.
    Otherwise they run here, on `threads` threads.
    """
    if workers is not None and workers < 1:
        raise InputError(f"workers must be 1 or more, not {workers}")
    if workers is not None or address is not None:
        from tailrace.engine.cluster import run_tasks

        return run_tasks(fn, arguments, workers=workers, address=address)
    return map(fn, arguments) if threads <= 1 else _on_threads(fn, arguments, threads)


def map_units(
    results: "Results",
    units: int | Sequence[int],
    fn: Callable[[int], "pa.Table"],
    *,
    label: str,
    workers: int | None = None,
    address: str | None = None,
    threads: int = 1,
) -> None:
    """Commit `fn(unit)` for each unit that has no commit, from the process that computed it.

    `units` are their numbers, or how many there are.
    """
    units = range(units) if isinstance(units, int) else units
    commit = partial(_commit, results, fn)
    work = partial(fan_out, commit, workers=workers, address=address, threads=threads)
    run_units(units, done=results.committed(), work=work, label=label)


def _commit(results: "Results", fn: Callable[[int], "pa.Table"], unit: int) -> int:
    results.commit(unit, fn(unit))
    return unit


def _on_threads(fn: Callable[[A], R], arguments: Iterable[A], threads: int) -> Iterator[R]:
    # Executor.map would take every argument at once, and hold every result.
    pool = ThreadPoolExecutor(threads)
    running: deque[Future[R]] = deque()
    try:
        for argument in arguments:
            running.append(pool.submit(fn, argument))
            if len(running) >= 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
