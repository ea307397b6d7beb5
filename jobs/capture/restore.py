"""Writing a later segment's tables again, from the input that they came from."""

from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from tailrace.jobs.capture.intake import Intake
from tailrace.jobs.capture.past import past_inputs
from tailrace.jobs.capture.pieces import Piece, PieceMaker
from tailrace.jobs.capture.recipe import CaptureRecipe
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.items import Items, join_items, slice_items
from tailrace.store.segment import TABLES, Segment, describe_segment


def restore_segment(
    store: Store, number: int, intake: Intake, maker: PieceMaker, recipe: CaptureRecipe
) -> None:
    """Write a later segment's tables if one is lost, and the intake's input gives the same again.

    The log has the fingerprints of the segment's items and token ids, so no others are taken.
    """
    segment = store.segments[number]
    if not number or not any(segment.table(name).problem(deep=False) for name in TABLES):
        return
    begun = [past.segments[0] for past in past_inputs(store) if past.segments[0].number <= number]
    start = segment.first_item - begun[-1].first_item
    with suppress(InputError):  # this is another input, or an iterator that is used up
        if not (found := list(_items_between(intake, start, start + segment.layout.n_items))):
            return
        items = _with_own_columns(join_items(found), segment, intake.name)
        lead = maker.tail_of(store.part(number - 1)) if start else None
        rows = maker.rows(maker.tokens(items), items.format, lead)
        contents = recipe.contents(Piece(items, rows, {}, ended=True, rows_to_come=0))
        if not segment.layout.differences(describe_segment(contents, number).layout):
            segment.restore_header(contents["provenance"])
            segment.restore(contents)


def _items_between(intake: Intake, start: int, stop: int) -> Iterator[Items]:
    """The input's items from `start` to before `stop`, read again from its beginning."""
    first = 0
    for batch in Intake(intake.source, intake.settings, None).batches:
        count = len(batch.items.table)
        if first + count > start:
            yield slice_items(batch.items, max(0, start - first), min(count, stop - first))
        if (first := first + count) >= stop:
            return


def _with_own_columns(items: Items, segment: Segment, name: str | None) -> Items:
    """A small file's items name it only if they were appended, so they may lack that column."""
    table, added = items.table, tuple(segment.input["unhashed"])
    for column in set(added) - set(table.column_names):
        table = table.append_column(column, pa.repeat(pa.scalar(name, pa.string()), len(table)))
    return items._replace(table=table, added=added)
