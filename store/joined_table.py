"""The files that a table has in several segments, read as one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tailrace.store.columns import NUMBER, gather, shifted, with_columns
from tailrace.store.errors import StoreError
from tailrace.store.rows import Selection, starts_of
from tailrace.store.tables import TableFile
from tailrace.store.threads import ahead


@dataclass(frozen=True)
class JoinedTable:
    """The files that one table has in a store's segments."""

    files: Sequence[TableFile]
    first_items: Sequence[int] | None = None  # of each segment, to add to the column `item`

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return starts_of(file.n_rows or 0 for file in self.files)

    def read(self) -> pa.Table:
        return self.take(range(self._starts[-1]), None)

    def take(self, rows: Selection, columns: Sequence[str] | None) -> pa.Table:
        """Some rows. A column is null in the segments that lack it."""
        first = self.files[0]
        table = gather(rows, self._starts, lambda i, own: self._take(i, own, columns))
        if columns is None:
            return table
        if lacking := [name for name in columns if name not in table.column_names]:
            names = ahead(TableFile.column_names, self.files, first.files.threads)
            known = dict.fromkeys(name for some in names for name in some)
            if unknown := set(lacking) - known.keys():
                raise StoreError(
                    f"{first.key} has no column {min(unknown)!r}; it has {', '.join(known)}."
                )
        return with_columns(table, columns, len(rows))

    def _take(self, index: int, rows: Selection, columns: Sequence[str] | None) -> pa.Table:
        file = self.files[index]
        own = columns and [name for name in columns if name in file.column_names()]
        table = file.take(rows, own)
        return shifted(table, NUMBER, self.first_items[index]) if self.first_items else table
