"""The one runner: list the units that have no commit, do them here or on Ray, commit each."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import progress_bar
from tailrace.store.threads import prefetch

if TYPE_CHECKING:
    import pyarrow as pa

    from tailrace.store.results import Results
    from tailrace.store.row_results import RowResults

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
    shares: dict[int, float] | None = None,
) -> None:
    """Stream the units that are not `done` through `work`, which yields each once committed.

    `sizes[i]` is what `units[i]` counts for in the progress bar, and in `shares` the work may say
    how much of a long unit is done. With nothing left to do, `work` is not called, so it is the
    place to load a model.
    """
    size = dict(zip(units, [1] * len(units) if sizes is None else sizes, strict=True))
    left = {index: count for index, count in size.items() if index not in done}
    if not left:
        return
    total = sum(size.values())
    committed, begun = total - sum(left.values()), {} if shares is None else shares

    def count() -> int:
        return committed + int(sum(left.get(i, 0) * share for i, share in begun.copy().items()))

    with progress_bar(label, total, unit=unit, done=committed, count=count):
        for index in work(iter(list(left))):
            committed += left.pop(index)
            begun.pop(index, None)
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
        from tailrace.engine.parallel.cluster import run_tasks

        return run_tasks(fn, arguments, workers=workers, address=address)
    if threads <= 1:
        return map(fn, arguments)
    return prefetch(fn, arguments, threads=threads, depth=2 * threads)


def map_units(
    results: "Results | RowResults",
    units: int | Sequence[int],
    fn: Callable[[int], "pa.Table"],
    *,
    label: str,
    unit: str = "units",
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
    run_units(units, done=results.committed(), work=work, label=label, unit=unit)


def _commit(results: "Results | RowResults", fn: Callable[[int], "pa.Table"], unit: int) -> int:
    results.commit(unit, fn(unit))
    return unit
