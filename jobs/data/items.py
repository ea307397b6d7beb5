"""From a user's data to the items of a capture. No tokenizer or model is needed."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.data.columns import TYPES, listing, standardise
from tailrace.jobs.data.files import read_sheets
from tailrace.jobs.data.prompts import with_examples, write_prompts
from tailrace.jobs.data.settings import Data, DataSettings, FileSettings
from tailrace.jobs.data.sheet import Sheet, as_text, collector_paused, is_missing
from tailrace.jobs.data.table import to_table

_FIRST = ("prompt", "choices", "answer")


class Items(NamedTuple):
    table: pa.Table  # prompt, choices, answer from 0, the input's other columns
    format: str
    locate: Callable[[int], str]  # an item's file and line, for messages


def load_items(data: Data, settings: DataSettings) -> tuple[pa.Table, str]:
    """The items and their format."""
    return read_items(data, settings)[:2]


@contextmanager
def _reading() -> Iterator[None]:
    with collector_paused(), waiting("reading"):
        yield


@_reading()
def read_items(data: Data, settings: DataSettings) -> Items:
    items, format, locate = _load(data, settings)
    if settings.sample is not None:
        order = np.random.default_rng(settings.seed).permutation(items.num_rows)[: settings.sample]
        items, locate = items.take(order), partial(_locate_drawn, locate, order)
    if settings.shots_from is not None:
        if format == "text":
            raise InputError("--shots needs answered examples: use the letters or cloze format.")
        examples = _load(settings.shots_from, settings.part(DataSettings, format=format)).table
        items = with_examples(items, examples, format, settings.shots)
    return Items(items, format, locate)


@_reading()
def read_table(
    data: Data, settings: FileSettings | None = None, *, text: Sequence[str] = ()
) -> pa.Table:
    """Read any data with its columns as they are. Those in `text` stay text, as they were typed."""
    sheets = read_sheets(data, (settings or FileSettings()).part(DataSettings))
    names = [found for name in text if (found := sheets[0].find(name))]
    for sheet in sheets:
        for name in names:
            sheet.columns[name] = [
                None if is_missing(value) else str(value) for value in sheet.values(name)
            ]
    return to_table(sheets, dict.fromkeys(names, pa.string()))


@_reading()
def read_typed(
    data: Data,
    required: Sequence[str],
    optional: Sequence[str] = (),
    settings: FileSettings | None = None,
) -> dict[str, list[str]]:
    """Read some columns as the text that was typed. An empty cell is refused, with its place."""
    sheets = read_sheets(data, (settings or FileSettings()).part(DataSettings))
    names = [*required, *(name for name in optional if any(s.find(name) for s in sheets))]
    columns: dict[str, list[str]] = {name: [] for name in names}
    for sheet, name in itertools.product(sheets, names):
        if not sheet.find(name):
            raise InputError(f"{sheet.name} has no column {name!r}. {listing(sheet)}")
        columns[name] += sheet.each(partial(as_text, what=repr(name)), sheet.take(name))
    return columns


@_reading()
def read_texts(data: Data, names: Sequence[str], settings: FileSettings) -> pa.ChunkedArray:
    """From each file, the first of the columns `names` that it has, less its empty cells."""
    sheets = read_sheets(data, settings.part(DataSettings, prompt_column=names[0]))
    for sheet in sheets:
        if (found := sheet.find(*names)) is None:
            raise InputError(
                f"{sheet.name} has no column of text named {' or '.join(names)}. Name one with "
                f"--text-column. {listing(sheet)}"
            )
        sheet.columns = {"text": sheet.each(_document, sheet.values(found))}
    texts = to_table(sheets, {"text": pa.large_string()})["text"]
    return texts.filter(pc.not_equal(texts, ""))


def _document(value: object) -> str:
    return "" if value is None or value != value else as_text(value, "a document")


def _load(data: Data, settings: DataSettings) -> Items:
    sheets = read_sheets(data, settings)
    for sheet in sheets:
        standardise(sheet, settings)
    _refuse_copies(sheets)
    format = settings.format or _usual_format(sheets)
    for sheet in sheets:
        write_prompts(sheet, format, settings)
    # A `mask` beside anything but token ids is the user's own column.
    tokenised = any("input_ids" in sheet.columns for sheet in sheets)
    table = to_table(sheets, {k: dtype for k, dtype in TYPES.items() if tokenised or k != "mask"})
    first = [*_FIRST, *({"question"} & set(table.column_names))]
    table = table.select(first + [name for name in table.column_names if name not in first])
    files = [(f"{sheet.name}, {sheet.unit}", np.asarray(sheet.places)) for sheet in sheets]
    return Items(table, format, partial(_locate, files))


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
