"""Python objects as data: lists, tables and frames, `datasets` objects, and any other iterable."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.marks import Portion, mark_items
from tailrace.jobs.data.sheet import MAX_DEPTH, Sheet, batched, weight
from tailrace.jobs.data.source import BATCH_ROWS, SMALL_BYTES, InputFile, Source

_IN_PYTHON = "the data"
_SCALARS = {str, int, float, bool, type(None)}
_ROW_BYTES = 32  # what a row counts for beside its values


class ObjectRows:
    """An object's rows. Those that take reading are taken only until they are known to be many."""

    def __init__(self, data: Any, name: str = _IN_PYTHON) -> None:
        self.is_frame = hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")
        if not self.is_frame and (
            isinstance(data, Mapping | bytes) or not isinstance(data, Iterable)
        ):
            advice = "a path, a built-in name, a list of strings or dicts, or an Arrow table"
            if type(data).__name__.endswith("DatasetDict"):
                advice = f"one of its splits, such as data[{next(iter(data), 'train')!r}]"
            raise InputError(f"data is a {type(data).__name__}; pass {advice}.")
        self.is_data_set = hasattr(data, "features") and hasattr(data, "iter")
        self.data, self.name = _unformatted(data) if self.is_data_set else data, name
        self.n_bytes = 0  # of the head
        self._rest: Iterator[Any] | None = None  # what follows the head, until that is taken

    @cached_property
    def head(self) -> list[Any]:
        """All the rows, unless they are too many to hold. A table's are not taken apart."""
        if self.is_frame or (isinstance(self.data, Sized) and not self.is_data_set):
            return [] if self.is_frame else list(self.data)
        head, rest = [], self._iterate(self.data)
        for record in rest:
            head.append(record)
            self.n_bytes += weight(record) + _ROW_BYTES
            if self.n_bytes > SMALL_BYTES:
                self._rest = rest
                break
        return head

    def size(self, _limit: int = SMALL_BYTES) -> int:
        """The bytes that had to be read for the head."""
        return self.n_bytes if self.head else 0

    def read(self, portion: Portion) -> Iterator[Sheet]:
        """One sheet, or several if the portion is in batches."""
        if self.is_frame:
            sheets: Iterable[Sheet] = filter(len, [_sheet_of_frame(self.data)])
        else:
            first = portion.start.rows if portion.unchanged else 0
            sheets = self._sheets(self._from(first), first, portion.batch_rows)
        has_rows = bool(portion.start.rows)
        for sheet in mark_items(
            self.name, map(_with_plain_values, sheets), portion, skipped=portion.unchanged
        ):
            has_rows = True
            yield sheet
        if not has_rows:
            raise InputError(f"{self.name} has no rows.")

    def opening(self) -> Sheet:
        """The first batch, which leaves an iterator as it is."""
        return _with_plain_values(next(self._sheets(self.head, 0, BATCH_ROWS)))

    def _sheets(self, records: Iterable[Any], first: int, size: int | None) -> Iterator[Sheet]:
        for batch in batched(records, size, weight):
            sheet = Sheet.of_records(self.name, batch, range(first, first + len(batch)), "item")
            first += len(batch)
            share = first / len(self.data) if isinstance(self.data, Sized) else 0.0
            # A data set keeps its rows in Arrow.
            yield replace(sheet, null_filled=self.is_data_set, share=share)

    def hold(self) -> None:
        """Keep all of an iterator's rows, for a job that reads them twice."""
        if isinstance(self.data, Iterator):
            self.data, self._rest = list(self._from(0)), None

    def _from(self, first: int) -> Iterable[Any]:
        if first:
            is_past = isinstance(self.data, Sized) and first >= len(self.data)
            return () if is_past else self._iterate(self.data.skip(first))
        if self.size() <= SMALL_BYTES:
            return self.head
        if self._rest is not None:
            rest, self._rest = self._rest, None
            return chain(self.head, rest)
        if isinstance(self.data, Iterator):
            raise InputError(
                f"{self.name} is an iterator, which can be read only once, and this needs it "
                "twice. Pass a list, a file or a `datasets` object."
            )
        return self._iterate(self.data)

    def _iterate(self, data: Any) -> Iterator[Any]:
        if not self.is_data_set:
            rows: Iterator[Any] = iter(data)
            return rows
        batches = data.iter(batch_size=256)  # several times as quick as a row at a time
        return (
            dict(zip(batch, row, strict=True))
            for batch in batches
            for row in zip(*batch.values(), strict=True)
        )


def object_source(rows: ObjectRows) -> Source:
    """The source of an object's rows."""
    if rows.size() <= SMALL_BYTES:
        return Source([InputFile(key=rows.name, read=rows.read, size=rows.size)], in_memory=True)
    # Rows have no name, so their first batch stands for one. Mending a later row keeps it.
    opening = zlib.crc32(repr(next(batched(rows.head, BATCH_ROWS, weight))).encode())
    # `datasets` gives a table a new fingerprint with each change. A stream has none.
    stamp = getattr(rows.data, "_fingerprint", None) if rows.is_data_set else None
    key = f"{rows.name} {opening:08x}"
    file = InputFile(key=key, read=rows.read, size=rows.size, stamp=stamp, opening=rows.opening)
    return Source([file])


def _unformatted(data: Any) -> Any:
    """A `datasets` format would round numbers to float32, or give each row as a table."""
    if not isinstance(format := getattr(data, "format", None), dict):
        return data.with_format(None)  # a stream
    if format.get("type") not in (None, "custom"):
        return data.with_format(None, format["columns"], format["output_all_columns"])
    return data


def _with_plain_values(sheet: Sheet) -> Sheet:
    sheet.columns = {k: _plain(x) if isinstance(x, list) else x for k, x in sheet.columns.items()}
    return sheet


def _sheet_of_frame(frame: Any) -> Sheet:
    objects = {}
    if hasattr(frame, "notna"):  # Arrow would give all the dicts in a pandas column one type
        columns = ((name, column) for name, column in frame.items() if column.dtype == object)
        objects = {name: x.where(x.notna(), None).tolist() for name, x in columns}
        frame = frame.copy(deep=False)
        frame[list(objects)] = None
    try:
        sheet = Sheet.of_table(_IN_PYTHON, pa.table(frame))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(f"the data is not a table of plain columns: {error}") from None
    sheet.columns |= {str(name): values for name, values in objects.items()}
    if objects:  # lists that came through Arrow, as from read_parquet, are arrays
        sheet.null_filled = any(np.ndarray in map(type, values) for values in objects.values())
    return sheet


def _plain(value: Any, depth: int = 0) -> Any:
    """Turn tensors and arrays into Python's numbers and lists, however deep they lie."""
    if depth > MAX_DEPTH:
        raise InputError(f"{_IN_PYTHON} nests more than {MAX_DEPTH} deep.")
    if isinstance(value, list | tuple) and not _SCALARS.issuperset(map(type, value)):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if hasattr(value, "tolist") and not isinstance(value, np.datetime64 | np.timedelta64):
        return _plain(value.tolist(), depth + 1)
    return value
