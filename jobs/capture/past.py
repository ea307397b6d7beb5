"""The inputs that a store holds, from what each of its segments noted of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tailrace.jobs.core.store import Store
from tailrace.jobs.data.items import SOURCE_COLUMN
from tailrace.jobs.data.marks import ChangedError, Portion
from tailrace.jobs.data.sheet import Mark
from tailrace.jobs.data.source import BATCH_ROWS, InputFile, Source
from tailrace.store.segment import Segment
from tailrace.store.tables import column_digests

_ASKED = ["prompt", "choices"]  # the columns that say what the model was given


class FileEnd(NamedTuple):
    """How much of a file a store holds."""

    key: str  # the one that it had when it was first read
    stamp: str | None
    mark: Mark
    ended: bool  # it had no more rows

    def is_all_of(self, file: InputFile) -> bool:
        """Whether the file is known, without being opened, to have nothing more."""
        return self.ended and self.stamp is not None and self.stamp == file.stamp

    def rest_of(self, file: InputFile, batch_rows: int | None) -> Portion:
        """The rows that follow. What is before them is checked, if the file has been touched."""
        unchanged = self.stamp is not None and self.stamp == file.stamp
        return Portion(batch_rows=batch_rows, start=self.mark, unchanged=unchanged, marked=True)


@dataclass(frozen=True)
class PastInput:
    """What one call gave a store, with the calls that resumed it."""

    segments: list[Segment]
    name: str | None

    @property
    def note(self) -> Mapping[str, Any]:
        """Its first segment's. A store from before notes has none."""
        return self.segments[0].note or {}

    @property
    def n_items(self) -> int:
        return sum(segment.layout.n_items for segment in self.segments)

    @cached_property
    def ends(self) -> dict[str, FileEnd]:
        """Its files, in the order in which they were read."""
        files = (each for x in self.segments for each in (x.note or {}).get("files", ()))
        return {
            file["key"]: FileEnd(file["key"], file["stamp"], Mark(*file["mark"]), file["ended"])
            for file in files
        }

    def begins_like(self, items: pa.Table) -> bool:
        """Whether its first items have these prompts, as far as both go."""
        first = self.segments[0]
        count = min(len(items), first.layout.n_items)
        return _asked(first.table("items").take(range(count), _ASKED)) == _asked(items[:count])


def past_inputs(store: Store | None) -> list[PastInput]:
    """A store's inputs, in order."""
    inputs: list[PastInput] = []
    for segment in store.segments if store else ():
        if inputs and not (segment.note or {}).get("begins", True):
            inputs[-1].segments.append(segment)
        else:
            name = (segment.note or segment.read_provenance()).get("data")
            inputs.append(PastInput([segment], name))
    return inputs


def held_files(
    source: Source, inputs: Sequence[PastInput], *, append: bool
) -> dict[InputFile, FileEnd]:
    """How much these inputs hold of each of a source's files that they have met.

    Files may have been moved, copied or linked to. Without `append` the source is the first input,
    so its files are known by their order. With it they are known by their names and contents.
    """
    ends = {key: end for past in inputs for key, end in past.ends.items()}
    held = {file: ends[file.key] for file in source.files if file.key in ends}
    keys = {file.key for file in source.files}
    if not append:
        first = list(inputs[0].ends) if inputs else []
        in_order = {file: ends[key] for file, key in zip(source.files, first, strict=False)}
        return held if keys.issuperset(first) else in_order
    elsewhere = [end for key, end in ends.items() if key not in keys and Path(key).is_absolute()]
    by_stamp, by_name = {end.stamp: end for end in elsewhere}, defaultdict(list)
    for end in elsewhere:
        by_name[Path(end.key).name].append(end)
    for file in (file for file in source.files if file not in held):
        if file.stamp in by_stamp:  # the very file, by another path
            held[file] = by_stamp[file.stamp]
        elif namesakes := by_name.get(Path(file.key).name):
            end = max(namesakes, key=lambda end: _shared_parts(end.key, file.key))
            if _begins_with(file, end):
                held[file] = end
    return held


def holder_of(table: pa.Table, inputs: Sequence[PastInput], *, of_files: bool) -> PastInput | None:
    """The input that is these items, or is the part of them that was captured before a stop."""
    digests = cache(lambda start, count: column_digests(table.slice(start, count)))

    def holds(past: PastInput) -> bool:
        # A file from before notes has no mark, so that is how it is known to have grown.
        may_be_part = not past.segments[-1].ended or (of_files and not past.note)
        if not (past.n_items == len(table) or (past.n_items < len(table) and may_be_part)):
            return False
        first = past.segments[0].first_item
        return all(
            digests(x.first_item - first, x.layout.n_items) == x.layout.columns
            for x in past.segments
        )

    return next(filter(holds, inputs), None)


def file_within(items: pa.Table, past: PastInput) -> str | None:
    """One of these items' files, if an input's first segment has all of its prompts in a row."""
    stored = past.segments[0].table("items").take(range(past.segments[0].layout.n_items), _ASKED)
    first = 0
    for file, group in groupby(items[SOURCE_COLUMN].to_pylist()):
        own = items.slice(first, len(list(group)))
        place = pc.index(stored["prompt"], own["prompt"][0].as_py()).as_py()
        if place >= 0 and _asked(stored.slice(place, len(own))) == _asked(own):
            return str(file)
        first += len(own)
    return None


def _asked(items: pa.Table) -> list[list[Any]]:
    return [items[name].to_pylist() for name in _ASKED]


def _shared_parts(one: str, other: str) -> int:
    """How many names two paths have in common at their ends."""
    pairs = zip(*(reversed(Path(key).parts) for key in (one, other)), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _begins_with(file: InputFile, end: FileEnd) -> bool:
    try:
        next(file.read(end.rest_of(file, BATCH_ROWS)), None)
    except ChangedError:
        return False
    return True
