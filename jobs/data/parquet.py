"""A Parquet file as sheets of rows, and how large it is once it is decoded."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tailrace.jobs.data.inflation import ALWAYS_ALLOWED_BYTES, inflation_limit, require_bounded
from tailrace.jobs.data.marks import Portion, mark_items
from tailrace.jobs.data.sheet import BATCH_BYTES, Sheet, check_width

OpenBytes: TypeAlias = Callable[[], AbstractContextManager[Any]]  # gives a file that can seek

_VALUE_BYTES = 16  # the least that a value takes once it is read, though it be a null in a run


def read_parquet(name: str, open_bytes: OpenBytes, portion: Portion) -> Iterator[Sheet]:
    """Yield one sheet, or several of at most the portion's `batch_rows`."""
    with open_bytes() as source:
        stored = source.seek(0, 2)
        file = pq.ParquetFile(source, buffer_size=BATCH_BYTES, pre_buffer=False)
        check_width(name, len(file.schema_arrow))
        measure = partial(_decoded_size, source, file.metadata, inflation_limit(stored))
        require_bounded(name, stored, lambda _: measure(), whole=portion.batch_rows is None)
        first = portion.start.rows if portion.unchanged else 0
        sheets = _sheets(name, file, first, portion.batch_rows)
        yield from mark_items(name, sheets, portion, skipped=portion.unchanged)


def parquet_size(open_bytes: OpenBytes, limit: int) -> int:
    """About how many bytes a file holds once it is decoded. Counting stops past `limit`."""
    with open_bytes() as source:
        return _decoded_size(source, pq.read_metadata(source), limit)


def _sheets(name: str, file: pq.ParquetFile, first: int, batch_rows: int | None) -> Iterator[Sheet]:
    """The rows from `first` on. Row groups before it are not read."""
    if batch_rows is None:
        if len(table := file.read().slice(first)):
            yield Sheet.of_table(name, table, first)
        return
    stop = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        place, stop = stop, stop + group.num_rows
        if stop <= max(first, place):
            continue
        size = min(batch_rows, 1 + BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
        for batch in file.iter_batches(size, row_groups=[index], use_threads=False):
            start, place = max(first, place), place + len(batch)
            if start < place:
                sheet = Sheet.of_table(name, pa.table(batch[start - place :]), start)
                yield replace(sheet, share=place / file.metadata.num_rows)


def _chunks(metadata: pq.FileMetaData, group: int) -> list[pq.ColumnChunkMetaData]:
    return [metadata.row_group(group).column(index) for index in range(metadata.num_columns)]


def _stated_size(metadata: pq.FileMetaData) -> int:
    """The bytes of a file's pages and values, by its footer. A repeated text counts once."""
    widths = [_VALUE_BYTES + max(0, column.length) for column in metadata.schema]
    return sum(
        chunk.total_uncompressed_size + chunk.num_values * width
        for group in range(metadata.num_row_groups)
        for chunk, width in zip(_chunks(metadata, group), widths, strict=True)
    )


def _decoded_size(source: Any, metadata: pq.FileMetaData, limit: int) -> int:
    """A dictionary or a shared prefix can repeat a long text, which the footer does not show."""
    size = _stated_size(metadata)
    for group in range(metadata.num_row_groups):
        for chunk in _chunks(metadata, group):
            if chunk.physical_type == "BYTE_ARRAY" and size <= limit:
                size += _repeated_bytes(source, metadata, group, chunk, limit - size)
    return size


def _repeated_bytes(
    source: Any, metadata: pq.FileMetaData, group: int, chunk: pq.ColumnChunkMetaData, limit: int
) -> int:
    """What a column of texts takes beyond its pages."""
    pages, column = chunk.total_uncompressed_size, [chunk.path_in_schema]
    if "DELTA_BYTE_ARRAY" in chunk.encodings:  # no value is longer than the pages
        file, rows = pq.ParquetFile(source, metadata=metadata), 1 + ALWAYS_ALLOWED_BYTES // pages
    elif chunk.has_dictionary_page:  # each distinct text is then held once
        file, rows = pq.ParquetFile(source, metadata=metadata, read_dictionary=column), 1 << 16
    else:
        return 0
    size = -pages
    for batch in file.iter_batches(rows, [group], column, use_threads=False):
        if (size := size + sum(map(_text_bytes, batch.columns))) > limit:
            break
    return max(0, size)


def _text_bytes(array: pa.Array) -> int:
    """The bytes of the texts in an array, however deep they lie, with dictionaries spelled out."""
    if isinstance(array, pa.DictionaryArray):
        lengths = pc.binary_length(array.dictionary).take(array.indices)
        return int(lengths.fill_null(0).to_numpy().sum(dtype=np.int64))
    if isinstance(array, pa.StructArray):
        return sum(map(_text_bytes, array.flatten()))
    return _text_bytes(array.values) if pa.types.is_nested(array.type) else int(array.nbytes)
