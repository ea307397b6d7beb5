"""From a user's data to the items of a capture. No tokenizer or model is needed."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.data.choices import refuse_gap_marks
from tailrace.jobs.data.columns import CHAT_COLUMNS, TYPES, standardise
from tailrace.jobs.data.files import read_sheets
from tailrace.jobs.data.prompts import with_examples, write_prompts
from tailrace.jobs.data.published import adapt_published
from tailrace.jobs.data.settings import Data, DataSettings, FileSettings
from tailrace.jobs.data.sheet import Sheet, as_text, collector_paused, is_missing
from tailrace.jobs.data.table import to_table

DOCUMENTS_PER_BATCH = 4096
_FIRST_COLUMNS = ("prompt", "choices", "answer", "question")
_OPTIONS_FOR = {
    "delimiter": "CSV, TSV and .txt files",
    "encoding": "text files",
    "worksheet": "workbooks",
    "na": "choices and answers in columns of their own",
    "answer_kind": "a column of answers that pick among choices",
}


class Items(NamedTuple):
    table: pa.Table  # prompt, choices, answer from 0, the input's other columns
    format: str
    locate: Callable[[int], str]  # an item's file and line, for messages


@contextmanager
def _reading() -> Iterator[None]:
    with collector_paused(), waiting("reading"):
        yield


def load_items(data: Data, settings: DataSettings) -> tuple[pa.Table, str]:
    """Give only the items and their format."""
    items = read_items(data, settings)
    return items.table, items.format


@_reading()
def read_items(data: Data, settings: DataSettings) -> Items:
    """Read and check every row, write the prompts, draw the sample and add the examples."""
    (table, format, locate), used = _load(data, settings)
    if settings.sample is not None:
        order = np.random.default_rng(settings.seed).permutation(len(table))[: settings.sample]
        table, locate = table.take(order), partial(_locate_drawn, locate, order)
    if settings.shots_from is not None:
        if format == "text":
            raise InputError("--shots needs answered examples: use the letters or cloze format.")
        examples, also_used = _load(settings.shots_from, settings.part(DataSettings, format=format))
        table, used = (
            with_examples(table, examples.table, format, settings, locate),
            used | also_used,
        )
    _refuse_unused(settings, DataSettings, used)
    return Items(table, format, locate)


@_reading()
def read_table(
    data: Data, settings: FileSettings | None = None, *, text: Sequence[str] = ()
) -> pa.Table:
    """Read any data with its columns as they are. Those in `text` stay text, as they were typed."""
    sheets, types = _whole_sheets(data, settings or FileSettings(), text), {}
    for sheet, name in itertools.product(sheets, text):
        if found := sheet.find(name):
            sheet.columns[found] = sheet.each(_optional_text, sheet.values(found))
            types[found] = pa.string()
    return to_table(sheets, types)


@_reading()
def read_typed(
    data: Data,
    required: Sequence[str],
    optional: Sequence[str] = (),
    settings: FileSettings | None = None,
) -> dict[str, list[str]]:
    """Read some columns as the text that was typed. An empty cell is refused, with its place."""
    sheets = _whole_sheets(data, settings or FileSettings(), [*required, *optional])
    names = [*required, *(name for name in optional if any(x.has(name) for x in sheets))]
    return {name: [text for sheet in sheets for text in sheet.texts(name)] for name in names}


@_reading()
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


def _whole_sheets(data: Data, settings: FileSettings, names: Sequence[str]) -> list[Sheet]:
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


def _load(data: Data, settings: DataSettings) -> tuple[Items, set[str]]:
    """Give all the items, and the names of the options that reading them made use of."""
    named = (settings.question_column, settings.prompt_column, settings.answer_column)
    sheets = list(read_sheets(data, settings, filter(None, named)))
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
    files = [(f"{sheet.name}, {sheet.unit}", np.asarray(sheet.places)) for sheet in sheets]
    return Items(table, format, partial(_locate, files)), _options_used(sheets)


def _locate(files: list[tuple[str, NDArray[np.int64]]], row: int) -> str:
    for name, places in files:
        if row < len(places):
            return f"{name} {places[row]}"
        row -= len(places)
    raise IndexError(row)


def _locate_drawn(locate: Callable[[int], str], order: NDArray[np.int64], item: int) -> str:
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
