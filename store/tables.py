"""Parquet files with every byte under a checksum, each stamped with what it is and whose it is."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tailrace.kernels.hashing import digest
from tailrace.store.columns import gather, widen
from tailrace.store.errors import StoreError
from tailrace.store.io.interface import Files
from tailrace.store.rows import Selection
from tailrace.store.seal import CheckedBody, Seal, SealError, add_seal

GROUP_ROWS = 1 << 17  # a row group: the least that reading a range of rows decodes
_STAMP = b"tailrace"
_SEALED = b"tailrace.sealed"  # so that a file whose seal is damaged does not pass as one with none


class _Footer(NamedTuple):
    metadata: pq.FileMetaData
    seal: Seal | None  # Tailrace 0.2 wrote none, and only its pages have checksums


class TableError(StoreError):
    """A table is missing, damaged, or from another place or store."""

    def __init__(self, table: "TableFile", problem: str) -> None:
        super().__init__(f"{table.files.path}/{table.key} is {problem}.\n{table.remedy}")
        self.problem = problem

    def __reduce__(self) -> tuple[type[StoreError], tuple[str]]:
        return StoreError, (str(self),)


@dataclass(frozen=True)
class TableFile:
    """One Parquet file of a store or of a folder of results."""

    files: Files
    key: str
    owner: str  # the checksum of the store or the results that it belongs to
    remedy: str  # what to do if it cannot be read
    n_rows: int | None = None  # if that is known

    def publish(self, data: pa.Table | Iterable[pa.RecordBatch]) -> bool:
        """Write it unless it exists, and say whether this call did. Holds one row group."""
        with tempfile.SpooledTemporaryFile(max_size=64 << 20) as file:
            written = 0
            with contextlib.ExitStack() as stack:
                writer = None
                for table in _row_groups(data):
                    if writer is None:
                        writer = stack.enter_context(_writer(file, table.schema))
                        writer.add_key_value_metadata({_STAMP: self._stamp, _SEALED: b"1"})
                    writer.write_table(table, row_group_size=GROUP_ROWS)
                    written += len(table)
            if self.n_rows not in (None, written):
                raise StoreError(f"{self.key} must have {self.n_rows} rows, not {written}.")
            add_seal(file)
            file.seek(0)
            return not self.files.publish({self.key: file})  # type: ignore[dict-item]

    def read(self) -> pa.Table:
        with self._open() as file:  # by groups, as a whole column may be past Arrow's offsets
            groups = range(file.num_row_groups)
            parts = [file.read_row_group(group, use_threads=False) for group in groups]
            return _unstamped(pa.concat_tables(parts or [file.read_row_groups([])]))

    def column_names(self) -> list[str]:
        return list(self._footer.metadata.schema.to_arrow_schema().names)

    def count_rows(self) -> int:
        return int(self._footer.metadata.num_rows)

    def take(self, rows: Selection, columns: Sequence[str] | None) -> pa.Table:
        """Some rows, decoding only the row groups that hold them, one at a time."""
        starts = np.arange(0, self.count_rows() + GROUP_ROWS, GROUP_ROWS)
        with self._open(self._footer) as file:

            def take(group: int, own: Selection) -> pa.Table:
                if not len(own):
                    return file.read_row_groups([], columns)
                table = file.read_row_group(group, columns, use_threads=False)
                return (
                    table[own[0] : own[-1] + 1]
                    if isinstance(own, range)
                    else widen(table).take(own)
                )

            return _unstamped(gather(rows, starts, take))

    def problem(self, *, deep: bool) -> str | None:
        """What is wrong with its footer or, if `deep`, with any byte."""
        try:
            with self._source() as source:
                footer = self._read_footer(source)
                if deep and footer.seal:
                    CheckedBody(source, footer.seal).check_all()
                elif deep:
                    file = _reader(source, footer)
                    for group in range(file.num_row_groups):
                        file.read_row_group(group, use_threads=False)
        except TableError as error:
            return error.problem
        return None

    @cached_property
    def _footer(self) -> _Footer:
        with self._source() as source:
            return self._read_footer(source)

    @property
    def _stamp(self) -> bytes:
        return digest([self.owner, self.key]).encode()

    @contextlib.contextmanager
    def _open(self, footer: _Footer | None = None) -> Iterator[pq.ParquetFile]:
        with self._source() as source:
            yield _reader(source, footer or self._read_footer(source))

    def _read_footer(self, source: IO[bytes]) -> _Footer:
        seal = Seal.read(source)
        metadata = pq.read_metadata(pa.BufferReader(b"PAR1" + seal.footer) if seal else source)
        recorded = metadata.metadata or {}
        if recorded.get(_STAMP) != self._stamp:
            raise TableError(self, "from another place or store")
        if (_SEALED in recorded and not seal) or self.n_rows not in (None, metadata.num_rows):
            raise TableError(self, "damaged")
        return _Footer(metadata, seal)

    @contextlib.contextmanager
    def _source(self) -> Iterator[IO[bytes]]:
        """The open file. Whatever goes wrong in reading it is put in the user's terms."""
        try:
            with self.files.open(self.key) as source:
                yield source
        except FileNotFoundError:
            raise TableError(self, "missing") from None
        except (OSError, pa.ArrowException, SealError, UnicodeDecodeError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise  # the machine's trouble, not the file's
            raise TableError(self, "damaged") from error


def check_schema(schema: pa.Schema) -> None:
    """Refuse, by its name, a column that Parquet cannot hold."""
    for field in schema:
        try:
            pq.ParquetWriter(pa.MockOutputStream(), pa.schema([field])).close()
        except pa.ArrowException:
            raise StoreError(
                f"Parquet cannot hold the column {field.name!r} ({field.type}). Leave it out."
            ) from None


def column_digests(table: pa.Table) -> dict[str, str]:
    """A fingerprint of each column's values, whatever its chunks and its exact type."""
    step, digests = 4096, {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_temporal(column.type):  # Python's own times have no nanoseconds
            column = column.cast(pa.string())
        starts = range(0, len(column), step)
        digests[name] = digest([digest(column[i : i + step].to_pylist()) for i in starts])
    return digests


def _reader(source: IO[bytes], footer: _Footer) -> pq.ParquetFile:
    return pq.ParquetFile(
        CheckedBody(source, footer.seal) if footer.seal else source,
        metadata=footer.metadata,
        page_checksum_verification=footer.seal is None,
        pre_buffer=False,
    )


def _writer(file: Any, schema: pa.Schema) -> pq.ParquetWriter:
    """Lists of numbers, such as feature codes and token ids, are most of what is written.

    A dictionary and statistics triple their cost and gain nothing. Floats compress better and
    faster with their bytes split into streams.
    """
    check_schema(schema)
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    float_lists = [
        f"{field.name}.list.element"
        for field in schema
        if isinstance(field.type, pa.ListType | pa.LargeListType)
        and field.type.value_type in (pa.float32(), pa.float64())
    ]
    return pq.ParquetWriter(
        file,
        schema,
        compression="zstd",
        use_dictionary=flat,
        write_statistics=flat,
        use_byte_stream_split=float_lists,
        write_page_checksum=True,
    )


def _unstamped(table: pa.Table) -> pa.Table:
    others = {k: v for k, v in (table.schema.metadata or {}).items() if k not in (_STAMP, _SEALED)}
    return table.replace_schema_metadata(others or None)


def _row_groups(data: pa.Table | Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """`data` as tables of which all but the last fill whole row groups."""
    if isinstance(data, pa.Table):
        yield data
        return
    held: list[pa.RecordBatch] = []
    n_held = 0
    for batch in data:
        held.append(batch)
        n_held += len(batch)
        if n_held >= GROUP_ROWS:
            table = pa.Table.from_batches(held)
            n_held %= GROUP_ROWS
            yield table.slice(0, len(table) - n_held)
            held = table.slice(len(table) - n_held).to_batches() if n_held else []
    if held:
        yield pa.Table.from_batches(held)
