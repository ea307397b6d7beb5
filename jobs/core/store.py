"""The store as users hold it: the one on disk, and the jobs that are its methods."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tailrace.store.io.location import Location
from tailrace.store.rows import Rows
from tailrace.store.segment import Segment

if TYPE_CHECKING:
    from tailrace.jobs.core.mapping import Mapped, Readout


class Store(Segment):
    """An activation store."""

    def map(
        self,
        fn: "Readout",
        *,
        name: str,
        layers: int | Iterable[int] | None = None,
        rows: Rows = None,
        size: int | None = None,
        out: Location | None = None,
        version: str | None = None,
        workers: int | None = None,
        address: str | None = None,
    ) -> "Mapped":
        """Save `fn(rows, x)` for each batch of `self.batches(layers, size, rows=rows)`.

        `fn` returns an array, a dict of arrays, a table or None. What it returns goes under
        results/`name`, or in the folder `out`. The same call resumes, and is refused if `fn` or a
        value that it uses has changed; with `version`, only if that has.
        """
        from tailrace.jobs.core.mapping import map_store  # it imports torch

        return map_store(
            self,
            fn,
            name=name,
            layers=layers,
            rows=rows,
            size=size,
            out=out,
            version=version,
            workers=workers,
            address=address,
        )


def open_store(path: Location | Store) -> Store:
    """Open the store in a folder or at `s3://…`. Every job takes a path or a store through this."""
    return path if isinstance(path, Store) else Store(path)


open = open_store  # its public name
