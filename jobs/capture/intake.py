"""What a store lacks of an input, as batches of items. No model or tokenizer is needed.

A small input is read and checked whole. A large one is read a batch at a time, from where the
store's notes say that it stopped.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import pyarrow.compute as pc

from tailrace.jobs.capture.past import (
    FileEnd,
    PastInput,
    file_within,
    held_files,
    holder_of,
    past_inputs,
)
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.items import (
    BatchReader,
    Items,
    comes_in_batches,
    reading,
    sample_batches,
    slice_items,
    source_of,
    whole_items,
)
from tailrace.jobs.data.marks import Portion
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.jobs.data.sheet import Mark, batched
from tailrace.jobs.data.source import BATCH_ROWS, SMALL_BYTES, FileSheet, InputFile, Source
from tailrace.store import manifest
from tailrace.store.errors import StoreError
from tailrace.store.history import refusal
from tailrace.store.segment import TABLES, Segment

ONE_SEGMENT_ITEMS = 1 << 15  # with more, later segments can have larger shards
_NOT_OF_READING = ("shots_from", "date", "format")  # the store has them elsewhere, or cannot
_TABLES_WAIT_S = 3.0
_TO_APPEND = "To add them after its own, pass append=True (--append)."


class ItemBatch(NamedTuple):
    """Consecutive items of an input."""

    items: Items
    ends: Sequence[FileEnd]  # of the files that have been read this far, once it is stored
    share: float  # about how much of the input is read by then; 0 if that is not known
    is_last: bool


class Intake:
    """The part of an input that `store` lacks. Another input than its own needs `append`.

    Attributes:
        batches: The items that it lacks. They can be taken once.
        opening: The first of those batches' items, if there are any.
        whole: All the items that were read, if they were read whole.
        is_small: Whether those are few enough to tokenise before anything is computed.
        n_held: How many of the input's items the store has, if that input was left open.
        first_items: What the store's first segment must hold, if that is to be checked or mended.
    """

    def __init__(
        self,
        source: Source | Items,
        settings: DataSettings,
        store: Store | None,
        *,
        append: bool = False,
        read_whole: bool = False,
    ) -> None:
        self.source, self.settings, self.store = source, settings, store
        self.name = source.name if isinstance(source, Source) else None
        self.whole: Items | None = None
        self.first_items: Items | None = None
        self.is_small, self.n_held, self._streamed = False, 0, False
        self._past = past_inputs(store)
        self._open = self._past[-1] if store and not store.ended else None
        # Only the first segment can be left without tables, and only its own input can mend it.
        self._is_damaged = bool(store and _lacks_tables(store.segments[0], patient=append))
        self._appends = append and store is not None and not self._is_damaged
        batches = self._find(source, read_whole)
        if (batch := next(batches, None)) and self._open and not self.n_held:
            raise StoreError(
                f"{self._path} has not reached the end of {self._open.name or 'its last input'}."
                "\nLet that capture finish, or run it again. To give its rest up: store.finish()."
            )
        self.opening = batch.items if batch else None
        self.batches: Iterator[ItemBatch] = chain([batch] if batch else [], batches)

    @classmethod
    def of(cls, data: Data, settings: DataSettings, store: Store | None, **keywords: bool) -> Self:
        """From what a user passed as data."""
        return cls(source_of(data, settings), settings, store, **keywords)

    @property
    def may_finish(self) -> bool:
        """Whether the store is complete once it has these batches: no other input is open."""
        return self._open is None or self.n_held > 0

    def note(self, batches: Sequence[ItemBatch], *, begins: bool) -> dict[str, Any]:
        """What a segment of these batches records. It `begins` if it has the input's first item."""
        ends = {end.key: end for batch in batches for end in batch.ends}
        return {
            "data": self.name,
            "begins": begins,
            "streamed": self._streamed,
            "reading": self._reading,
            "format": self.settings.format,
            "files": [end._asdict() for end in ends.values()],
        }

    @property
    def _path(self) -> str:
        return self.store.path if self.store else ""

    @cached_property
    def _reading(self) -> dict[str, Any]:
        """The options that make items of rows. With others, the same file is another input."""
        names = [x for x in self.settings.given(DataSettings) if x not in _NOT_OF_READING]
        return dict(manifest.as_stored({name: getattr(self.settings, name) for name in names}))

    def _find(self, source: Source | Items, read_whole: bool) -> Iterator[ItemBatch]:
        if isinstance(source, Items):
            return self._from_whole(source, [], is_small=False)
        settings, past = self.settings, self._past
        alike = [each for each in past if each.note.get("reading") == self._reading]
        if not self._appends and alike[:1] != past[:1]:
            alike = []
        held = {} if source.in_memory else held_files(source, alike, append=self._appends)
        keys = {end.key for end in held.values()}
        was_streamed = any(each.note["streamed"] and keys & each.ends.keys() for each in alike)
        # A store from before notes does not say where its file ended, so its items are compared.
        unmarked = past and not past[0].note and (not self._appends or past[0].name == self.name)
        must_be_whole = read_whole or unmarked or settings.sample
        with waiting("reading"):
            is_large = not (was_streamed or must_be_whole) and comes_in_batches(source, settings)
            if was_streamed or (is_large and not self._repeats_unmarked(source, held)):
                return self._stream(source, held)
            if self._holds_all(source, held, alike):
                return iter(())
        return self._read_whole(source, held)

    # A large input

    def _repeats_unmarked(self, source: Source, held: dict[InputFile, FileEnd]) -> bool:
        """Whether it begins as a store from before notes does, though under another name.

        If it begins as an input that was read with other options, it is refused. They may have
        changed no item, and marks made with them cannot be gone on from.
        """
        others = [x for x in self._past if x.note.get("reading") != self._reading]
        if not (self._appends and others) or source.files[0] in held:
            return False
        opening = BatchReader(source, self.settings, sourced=False).opening
        same = next((each for each in others if each.begins_like(opening.table)), None)
        if same and same.ends:
            differ = manifest.differences(same.note["reading"], self._reading)
            raise StoreError(
                f"{self._path} has these items already, read with other options: "
                f"{'; '.join(differ)}.\nGive the same options, to add only what is new."
            )
        return bool(same and not same.note)

    def _stream(self, source: Source, held: dict[InputFile, FileEnd]) -> Iterator[ItemBatch]:
        self._streamed, sourced = True, source.has_several or self.name is not None
        last = list(self._open.ends)[-1:] if self._open else []
        going_on = [file for file, end in held.items() if [end.key] == last]
        if self._open and going_on and (self._appends or self._open is self._past[0]):
            self.n_held = self._open.n_items
        may_add = set(source.files)
        if self.store and not self._appends:
            self._require_first_input(source, held)
            place = source.files.index(going_on[0]) if self.n_held else len(source.files)
            may_add = set(source.files[place:])
        reader = BatchReader(source, self.settings, sourced)
        if self._is_damaged:
            self.first_items = reader(source.files[0].first_sheet())

        def batch_of(read: FileSheet) -> ItemBatch:
            if read.file not in may_add:
                raise StoreError(
                    f"{read.sheet.name} has items that {self._path} lacks.\n{_TO_APPEND}"
                )
            return ItemBatch(reader(read.sheet), [_end_of(read, held)], read.share, is_last=False)

        columns = self.store.captured_columns if self.store and self.n_held else ()
        return _with_endings(map(batch_of, source.read(_rest(source, held, BATCH_ROWS), columns)))

    def _require_first_input(self, source: Source, held: dict[InputFile, FileEnd]) -> None:
        first = self._past[0]
        if differ := manifest.differences(first.note.get("reading", {}), self._reading):
            raise refusal(self._path, differ)
        met = {end.key for end in held.values()}
        if not first.ends or first.ends.keys() - met:
            raise self._other_items()

    # An input that is read whole

    def _holds_all(
        self, source: Source, held: dict[InputFile, FileEnd], alike: Sequence[PastInput]
    ) -> bool:
        """Whether the files are as they were when they were captured, so need not be read."""
        if self.store is None or self._open or self._is_damaged or self.settings.shots:
            return False
        keys = {end.key for file, end in held.items() if end.is_all_of(file)}
        if len(keys) < len(source.files):
            return False
        if self.settings.sample:  # which is of those files together
            alike = [each for each in alike if each.ends.keys() == keys]
        if self._appends:
            return bool(alike)
        is_quick = source.is_small and len(self.store.segments) == 1  # and says what differs
        if is_quick or alike[:1] != self._past[:1]:
            return False
        return alike[0].note["format"] == self.settings.format and keys >= alike[0].ends.keys()

    def _read_whole(self, source: Source, held: dict[InputFile, FileEnd]) -> Iterator[ItemBatch]:
        settings, is_of_files = self.settings, not source.in_memory
        sourced = source.has_several or (
            self.name is not None and (self._appends or not source.is_small)
        )
        if settings.sample and comes_in_batches(source, settings):
            with waiting("drawing the sample"):
                items = sample_batches(source, settings, sourced=sourced)
            ends = [FileEnd(file.key, file.stamp, Mark(), ended=True) for file in source.files]
            return self._from_whole(items, ends, is_small=False)
        if not self._appends or settings.sample or settings.shots:
            held = {}
        portions = _rest(source, held, None) if is_of_files else {source.files[0]: Portion()}
        with reading():
            if not (read := list(source.read(portions))):
                return iter(())
            items = whole_items([each.sheet for each in read], settings, sourced=sourced)
        ends = [_end_of(each, held)._replace(ended=True) for each in read if is_of_files]
        return self._from_whole(items, ends, is_small=is_of_files and source.is_small)

    def _from_whole(
        self, items: Items, ends: list[FileEnd], *, is_small: bool
    ) -> Iterator[ItemBatch]:
        self.whole, n_items, start = items, len(items.table), 0
        lengths = pc.binary_length(items.table["prompt"]).to_numpy()
        self.is_small = is_small or lengths.sum() <= SMALL_BYTES * (1 + self.settings.shots)
        if self.store is not None:
            start = self._count_held(items)
        if self.is_small and n_items <= ONE_SEGMENT_ITEMS and not start:
            return iter([ItemBatch(items, ends, 1.0, is_last=True)])
        runs = batched(range(start, n_items), BATCH_ROWS, lengths.item)
        return (
            ItemBatch(
                slice_items(items, run[0], stop := run[-1] + 1),
                ends if stop == n_items else [],
                stop / n_items,
                is_last=stop == n_items,
            )
            for run in runs
        )

    def _count_held(self, items: Items) -> int:
        """How many of these items the store has already."""
        first = self._past[0]
        if not self._appends and len(first.segments) == 1 and first.segments[0].ended:
            self.first_items = items
            return len(items.table)
        own = items.table.drop_columns(list(items.added))
        of_files = isinstance(self.source, Source) and not self.source.in_memory
        holder = holder_of(own, self._past if self._appends else [first], of_files=of_files)
        if holder is None:
            if not self._appends:
                raise self._other_items()
            if items.added and not first.note and (file := file_within(items.table, first)):
                raise StoreError(
                    f"{self._path} has the items of {file} already, from Tailrace 0.2, which "
                    "kept no list of files.\nAppend only the new files."
                )
            return 0
        if holder is self._open:
            self.n_held = holder.n_items
        elif holder.n_items < len(own) and not self._appends:
            raise StoreError(f"the data has items that {self._path} lacks.\n{_TO_APPEND}")
        if self._is_damaged:
            self.first_items = slice_items(items, 0, first.segments[0].layout.n_items)
        return holder.n_items

    def _other_items(self) -> StoreError:
        source = f"those of {name}" if (name := self._past[0].name) else "other items"
        return StoreError(
            f"{self._path} holds another capture. The items differ: it has {source}, as they "
            f"were.\nUse a new path. {_TO_APPEND}"
        )


def _lacks_tables(first: Segment, *, patient: bool) -> bool:
    """If `patient`, a writer that has only just begun the store is given time to write them."""
    deadline = time.monotonic() + _TABLES_WAIT_S * patient
    while problems := {first.table(name).problem(deep=True) for name in TABLES} - {None}:
        if problems != {"missing"} or time.monotonic() >= deadline:
            return True
        time.sleep(0.05)
    return False


def _rest(
    source: Source, held: dict[InputFile, FileEnd], batch_rows: int | None
) -> dict[InputFile, Portion]:
    """What is to be read of each file."""
    all_of_it = Portion(batch_rows=batch_rows, marked=True)
    return {
        file: held[file].rest_of(file, batch_rows) if file in held else all_of_it
        for file in source.files
        if file not in held or not held[file].is_all_of(file)
    }


def _end_of(read: FileSheet, held: dict[InputFile, FileEnd]) -> FileEnd:
    file = read.file
    return FileEnd(held[file].key if file in held else file.key, file.stamp, read.sheet.end, False)


def _with_endings(batches: Iterable[ItemBatch]) -> Iterator[ItemBatch]:
    """Say of each batch whether it ends its file, and the input. That takes reading the next."""
    previous = None
    try:
        for batch in batches:
            if previous:
                ended = previous.ends[0].key != batch.ends[0].key
                yield previous._replace(ends=[previous.ends[0]._replace(ended=ended)])
            previous = batch
    except Exception:
        if previous:  # it is valid, whatever is wrong with the next
            yield previous
        raise
    if previous:
        yield previous._replace(ends=[previous.ends[0]._replace(ended=True)], is_last=True)
