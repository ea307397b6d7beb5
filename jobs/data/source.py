"""An input as a list of files, each of which can be read whole, in batches, or from a mark."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from tailrace.jobs.data.marks import Portion
from tailrace.jobs.data.sheet import Sheet
from tailrace.store.names import column_key

SMALL_BYTES = 16 << 20  # an input that holds no more is read and checked whole
BATCH_ROWS = 1024


@dataclass(frozen=True, kw_only=True, eq=False)
class InputFile:
    """A file here or on the hub, or the rows of a Python object."""

    key: str  # names it from one run to the next
    read: Callable[[Portion], Iterator[Sheet]]
    size: Callable[[int], int]  # about how many bytes it holds; it may stop past the given limit
    stamp: str | None = None  # if this is as it was, so are its contents
    stored_bytes: int = 1  # its weight in the share of the input that has been read
    opening: Callable[[], Sheet] | None = None  # its first batch, if `read` would use that up

    def first_sheet(self) -> Sheet:
        """Its first batch of rows."""
        return self.opening() if self.opening else next(self.read(Portion(batch_rows=BATCH_ROWS)))


class FileSheet(NamedTuple):
    """A sheet, and where in the input it ends."""

    sheet: Sheet
    file: InputFile
    share: float  # about how much of the whole input has been read


@dataclass(frozen=True)
class Source:
    """What a user passed as data. Nothing is read before it is asked for."""

    files: Sequence[InputFile]
    name: str | None = None  # as it was given; None for a Python object
    in_memory: bool = False  # its rows are held already, and it has no marks
    has_several: bool = False  # it is a folder, a pattern, a list of files or a hub's data set

    @cached_property
    def is_of_one_kind(self) -> bool:
        """Whether all its files have the same suffixes, and so are read alike."""
        return len({PurePath(file.key).suffix for file in self.files}) == 1

    @cached_property
    def is_small(self) -> bool:
        """Whether all of it can be read and checked in a moment."""
        left = SMALL_BYTES
        return all((left := left - file.size(left)) >= 0 for file in self.files)

    def sheets(self, batch_rows: int | None = None) -> Iterator[Sheet]:
        """A sheet for each file, or for each batch of a file's rows."""
        portions = dict.fromkeys(self.files, Portion(batch_rows=batch_rows))
        return (each.sheet for each in self.read(portions))

    def read(
        self, portions: Mapping[InputFile, Portion], columns: Sequence[str] = ()
    ) -> Iterator[FileSheet]:
        """These portions, in the files' order.

        A column is one column throughout, spelled as in `columns` or in the first file that has it.
        """
        spellings = {column_key(name): name for name in columns}
        before, total = 0, max(1, sum(file.stored_bytes for file in self.files))
        for file in self.files:
            for sheet in file.read(portions[file]) if file in portions else ():
                for name in list(sheet.columns):
                    if (first := spellings.setdefault(column_key(name), name)) not in sheet.columns:
                        sheet.columns[first] = sheet.columns.pop(name)
                yield FileSheet(sheet, file, (before + sheet.share * file.stored_bytes) / total)
            before += file.stored_bytes
