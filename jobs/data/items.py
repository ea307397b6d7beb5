"""From a user's data to the items of a capture. No tokenizer or model is needed."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.data.choices import refuse_gap_marks
from tailrace.jobs.data.columns import CHAT_COLUMNS, TYPES, has_choices, standardise
from tailrace.jobs.data.files import open_source, read_sheets
from tailrace.jobs.data.prompts import with_examples, write_prompts
from tailrace.jobs.data.published import adapt_published
from tailrace.jobs.data.settings import Data, DataSettings, FileSettings
from tailrace.jobs.data.sheet import Sheet, as_text, collector_paused, is_missing
from tailrace.jobs.data.source import BATCH_ROWS, Source
from tailrace.jobs.data.table import to_table
from tailrace.store.columns import concat, widen
from tailrace.store.names import find_column

DOCUMENTS_PER_BATCH = 4096
SOURCE_COLUMN = "source_file"
_FREE_ANSWER = "input_answer"  # where an answer that picks no choice is kept
_FIRST_COLUMNS = ("prompt", "choices", "answer", "question")
_OPTIONS_FOR = {
    "delimiter": "CSV, TSV and .txt files",
    "encoding": "text files",
    "worksheet": "workbooks",
    "split": "data sets on the hub",
    "subset": "data sets on the hub",
    "na": "choices and answers in columns of their own",
    "answer_kind": "a column of answers that pick among choices",
}


class Items(NamedTuple):
    table: pa.Table  # prompt, choices, answer from 0, the input's other columns
    format: str
    locate: Callable[[int], str]  # an item's file and line, for messages
    added: tuple[str, ...] = ()  # columns that say where an item came from, and not what it is


@contextmanager
def reading() -> Iterator[None]:
    """Round the reading of whole files."""
    with collector_paused(), waiting("reading"):
        yield


def load_items(data: Data, settings: DataSettings) -> tuple[pa.Table, str]:
    """Give only the items and their format."""
    items = read_items(data, settings)
    return items.table, items.format


@reading()
def read_items(data: Data, settings: DataSettings) -> Items:
    """Read and check every row, write the prompts, draw the sample and add the examples."""
    source = source_of(data, settings)
    if settings.sample is not None and comes_in_batches(source, settings):
        return sample_batches(source, settings)
    return whole_items(source.sheets(), settings)


def source_of(data: Data, settings: DataSettings) -> Source:
    """The source of some items."""
    named = (settings.question_column, settings.prompt_column, settings.answer_column)
    return open_source(data, settings, filter(None, named))


def comes_in_batches(source: Source, settings: DataSettings) -> bool:
    """Whether a source is too large to read whole, and a batch of it means what it does in all.

    That is not so of questions with choices: only a whole file settles what its answers are.
    """
    if source.in_memory or settings.shots or source.is_small:
        return False
    first = source.files[0].first_sheet()
    return not has_choices(first, adapt_published(first, settings))


def whole_items(sheets: Iterable[Sheet], settings: DataSettings, *, sourced: bool = False) -> Items:
    """The items of whole files. With `sourced`, each names its file."""
    sheets = list(sheets)
    items, used = items_of(sheets, settings, sourced=sourced), _options_used(sheets)
    if settings.sample is not None:
        items = _taken(items, _draw(len(items.table), settings))
    if settings.shots_from is not None:
        if items.format == "text":
            raise InputError("--shots needs answered examples: use the letters or cloze format.")
        theirs = settings.part(DataSettings, format=items.format)
        sheets = list(source_of(settings.shots_from, theirs).sheets())
        examples = items_of(sheets, theirs).table
        table = with_examples(items.table, examples, items.format, settings, items.locate)
        items, used = items._replace(table=table), used | _options_used(sheets)
    _refuse_unused(settings, DataSettings, used)
    return items


@dataclass(frozen=True)
class BatchReader:
    """Gives the items of each batch of a source that `comes_in_batches`."""

    source: Source
    settings: DataSettings
    sourced: bool  # each item names its file

    @cached_property
    def opening(self) -> Items:
        """The items of the source's first batch."""
        return self._items(self.source.files[0].first_sheet())

    def __call__(self, sheet: Sheet) -> Items:
        # Free answers stay free in a batch where all happen to be whole numbers or letters.
        is_unsettled = sheet.has("answer") and not sheet.has(_FREE_ANSWER)
        if is_unsettled and _FREE_ANSWER in self.opening.table.column_names:
            sheet.put(_FREE_ANSWER, sheet.take("answer"))
        return self._items(sheet)

    def _items(self, sheet: Sheet) -> Items:
        items = items_of([sheet], self.settings, sourced=self.sourced)
        if items.format != "text":
            row = next(row for row, choices in enumerate(sheet.columns["choices"]) if choices)
            raise sheet.error(row, "it has choices, and the first items have none. Remove them.")
        if self.source.is_of_one_kind:  # or another file might use the option
            _refuse_unused(self.settings, DataSettings, sheet.options_used)
        return items


def sample_batches(source: Source, settings: DataSettings, *, sourced: bool = False) -> Items:
    """The sample that the whole source would give. Its rows are counted, and then read again."""
    order = _draw(sum(map(len, source.sheets(BATCH_ROWS))), settings)
    wanted, parts, first = np.sort(order), [], 0
    for items in map(BatchReader(source, settings, sourced), source.sheets(BATCH_ROWS)):
        start, stop = np.searchsorted(wanted, [first, first + len(items.table)])
        if start < stop:
            parts.append(_taken(items, wanted[start:stop] - first))
        first += len(items.table)
    return _taken(join_items(parts), np.searchsorted(wanted, order))


def join_items(parts: Sequence[Items]) -> Items:
    """Items of one format, one part under another."""
    if len(parts) == 1:
        return parts[0]
    locate = partial(_locate_in_parts, [(len(part.table), part.locate) for part in parts])
    added = tuple(name for name in parts[0].added if all(name in part.added for part in parts))
    return Items(concat([part.table for part in parts]), parts[0].format, locate, added)


def slice_items(items: Items, start: int, stop: int) -> Items:
    """The items from `start` to before `stop`."""
    locate = partial(_locate_drawn, items.locate, range(start, stop))
    return items._replace(table=items.table[start:stop], locate=locate)


def _draw(n_items: int, settings: DataSettings) -> NDArray[np.int64]:
    return np.random.default_rng(settings.seed).permutation(n_items)[: settings.sample].copy()


def _taken(items: Items, order: NDArray[np.int64]) -> Items:
    locate = partial(_locate_drawn, items.locate, order)
    return items._replace(table=widen(items.table).take(order), locate=locate)


@reading()
def read_table(
    data: Data, settings: FileSettings | None = None, *, text: Sequence[str] = ()
) -> pa.Table:
    """Read any data with its columns as they are. Those in `text` stay text, as they were typed."""
    sheets, types = whole_sheets(data, settings or FileSettings(), text), {}
    for sheet, name in itertools.product(sheets, text):
        if found := sheet.find(name):
            sheet.columns[found] = sheet.each(_optional_text, sheet.values(found))
            types[found] = pa.string()
    return to_table(sheets, types)


@reading()
def read_texts(data: Data, names: Sequence[str], settings: FileSettings) -> pa.ChunkedArray:
    """Read from each file the first of the columns `names` that it has, less its empty cells.

    Files are read in batches, so little more than the texts themselves is ever held.
    """
    chunks, used = [], set()
    for sheet in read_sheets(data, settings, names, DOCUMENTS_PER_BATCH):
        values = sheet.values(sheet.require(*names, why="; name its text with --text-column"))
        sheet.columns = {"text": sheet.each(_optional_text, values)}
        chunks += to_table([sheet], {"text": pa.large_string()})["text"].drop_null().chunks
        used |= sheet.options_used
    _refuse_unused(settings, FileSettings, used)
    return pa.chunked_array(chunks, pa.large_string())


def _optional_text(value: object) -> str | None:
    if isinstance(value, str) and value.isspace():
        return value
    return None if is_missing(value) else as_text(value, "the text")


def whole_sheets(data: Data, settings: FileSettings, names: Sequence[str]) -> list[Sheet]:
    """A sheet for each file, with its cells as they were typed. A header has some of `names`."""
    sheets = list(read_sheets(data, settings, names))
    _refuse_unused(settings, FileSettings, _options_used(sheets))
    return sheets


def _options_used(sheets: list[Sheet]) -> set[str]:
    return {name for sheet in sheets for name in sheet.options_used}


def _refuse_unused(settings: FileSettings, group: type, used: set[str]) -> None:
    for name in settings.given(group):
        if name in _OPTIONS_FOR and name not in used:
            raise InputError(
                f"--{name.replace('_', '-')} is for {_OPTIONS_FOR[name]}, and would do nothing "
                "with this data. Omit it."
            )


def items_of(sheets: list[Sheet], settings: DataSettings, *, sourced: bool = False) -> Items:
    """Check the sheets' rows and write their prompts. With `sourced`, each item names its file."""
    adapted = [adapt_published(sheet, settings) for sheet in sheets]
    for sheet, own in zip(sheets, adapted, strict=True):
        standardise(sheet, own)
        answered = any(sheet.columns["choices"]) and set(sheet.columns["answer"]) != {None}
        if answered and own.answer_kind == settings.answer_kind:
            sheet.options_used.add("answer_kind")
    refuse_gap_marks(sheets)
    _refuse_copies(sheets)
    format = settings.format or _usual_format(sheets)
    for sheet, own in zip(sheets, adapted, strict=True):
        write_prompts(sheet, format, own)
    names, types = dict.fromkeys(name for sheet in sheets for name in sheet.columns), dict(TYPES)
    if "input_ids" not in names:
        del types["mask"]  # beside anything but token ids it is the user's own column
    if settings.chat or all("messages" in sheet.columns for sheet in sheets):
        types |= dict.fromkeys(CHAT_COLUMNS, pa.string())
    order = [name for name in _FIRST_COLUMNS if name in names]
    table = to_table(sheets, types).select(order + [name for name in names if name not in order])
    added = (SOURCE_COLUMN,) if sourced and not find_column(names, SOURCE_COLUMN) else ()
    if added:
        files = [pa.repeat(sheet.name, len(sheet)) for sheet in sheets]
        table = table.append_column(SOURCE_COLUMN, pa.chunked_array(files))
    parts = [(len(x), partial(_place, f"{x.name}, {x.unit}", np.asarray(x.places))) for x in sheets]
    return Items(table, format, partial(_locate_in_parts, parts), added)


def _place(name: str, places: NDArray[np.int64], row: int) -> str:
    return f"{name} {places[row]}"


def _locate_in_parts(parts: Sequence[tuple[int, Callable[[int], str]]], row: int) -> str:
    for size, locate in parts:
        if row < size:
            return locate(row)
        row -= size
    raise IndexError(row)


def _locate_drawn(locate: Callable[[int], str], order: NDArray[np.int64] | range, item: int) -> str:
    return locate(order[item])


def _usual_format(sheets: list[Sheet]) -> str:
    formats = {
        sheet.format or ("letters" if any(sheet.columns["choices"]) else "text"): sheet.name
        for sheet in sheets
    }
    if len(formats) > 1:
        uses = " and ".join(f"{name} is for {format}" for format, name in formats.items())
        raise InputError(f"{uses}. Pass --format, or capture them apart.")
    return next(iter(formats))


def _refuse_copies(sheets: list[Sheet]) -> None:
    """A folder that has one data set in two kinds of file would count every question twice."""
    kinds = {sheet.path.suffix: sheet for sheet in sheets if sheet.path}
    for pair in itertools.combinations(kinds.values(), 2):
        one, other = (set(sheet.values("question")) - {None} for sheet in pair)
        if len(one & other) > 0.9 * max(len(one), len(other)):
            raise InputError(
                f"{pair[0].name} and {pair[1].name} hold the same questions. Name one."
            )
