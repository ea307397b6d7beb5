"""The work of `capture`: run a model over items, and keep its activations in a store."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import TypeAlias

import pyarrow as pa

from tailrace.engine.model import Model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.jobs.capture.conveyor import Conveyor
from tailrace.jobs.capture.identity import (
    require_precise_edits,
    require_same_prompts,
    require_same_rules,
)
from tailrace.jobs.capture.intake import Intake
from tailrace.jobs.capture.pieces import Piece, PieceMaker, Tokenised
from tailrace.jobs.capture.recipe import CaptureRecipe
from tailrace.jobs.capture.reducers import Reducer, Reducers
from tailrace.jobs.capture.requests import SegmentWork
from tailrace.jobs.capture.restore import restore_segment
from tailrace.jobs.capture.rows import RowMap
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.capture.shards import Pace, fill
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.models import closing_own, resolve_model
from tailrace.jobs.core.progress import progress_bar, waiting
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.items import Items, source_of
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.source import Source
from tailrace.store.errors import OvertakenError, StoreError
from tailrace.store.io.files import check_space
from tailrace.store.io.location import Location

ReducersFor: TypeAlias = Callable[[Checkpoint], Sequence[Reducer]]

_BATCHES_AHEAD = 2


def prepare(
    settings: CaptureSettings, read: Items | None = None, reducers_for: ReducersFor | None = None
) -> "Prepared":
    """The part of `capture` that finds mistakes: in all of a small input, or a large one's start.

    `read` has the items, if they are read already. `reducers_for` gives what the settings' `saes`
    and `probes` stand for.
    """
    reading = settings.part(DataSettings)
    with waiting("finding the data"):
        source = read or source_of(settings.data, reading)
    existing = Store(settings.path) if Store.exists(settings.path) else None
    if existing and settings.append:
        settings = settings.following(existing.identity)
    intake = _intake(source, settings, existing)
    with waiting("opening the model"):
        model = resolve_model(settings.model, settings, existing)
        reducers = reducers_for(model.checkpoint) if reducers_for else ()
    # Only Ray has the native engine's requests pickled.
    shared = Reducers(reducers, through_ray=not model.vllm)
    return Prepared(model=model, settings=settings, intake=intake, reducers=shared).checked()


def _intake(source: Source | Items, settings: CaptureSettings, store: Store | None) -> Intake:
    by_item = any(edit.differs_by_item for edit in settings.edits)  # which counts the items
    reading = settings.part(DataSettings)
    return Intake(source, reading, store, append=settings.append, read_whole=by_item)


@dataclass(frozen=True, kw_only=True, eq=False)
class Prepared:
    """A capture that is ready to run, once. Nothing is written and no weight is loaded."""

    model: Model
    settings: CaptureSettings
    intake: Intake
    reducers: Reducers

    @property
    def path(self) -> Location:
        return self.settings.path

    @property
    def format(self) -> str:
        return self._opening.format

    @property
    def items(self) -> pa.Table:
        """All the items of an input that is read whole, or else some at its start."""
        return self._opening.table

    @cached_property
    def rows(self) -> RowMap:
        """The rows of `items`."""
        if self._held_first and self._held_first.items is self._opening:
            return self._held_first.rows
        only = self._checked[0] if len(self._checked) == 1 else None
        is_at_hand = only is not None and only.batch.items is self._opening
        tokens = only.tokens if only and is_at_hand else self._maker.tokens(self._opening)
        return self._maker.rows(tokens, self.format)

    def checked(self) -> "Prepared":
        """Refuse what can be refused without the weights."""
        settings, store, whole = self.settings, self.intake.store, self.intake.whole
        self._recipe.check()
        if settings.date and not (settings.chat or "messages" in self.items.column_names):
            raise InputError("--date is for a chat template, so it needs --chat or messages.")
        for edit in (edit for edit in settings.edits if edit.differs_by_item):
            if store and settings.append and self._checked and not self.intake.n_held:
                raise InputError("an edit with a list of positions for each item cannot append.")
            edit.check_items(len(whole.table) if whole else store.n_items if store else 0)
            for item, length in enumerate(self.rows.prompts.sizes.tolist() if whole else ()):
                edit.on_prompt(length, item)
        if store and self.intake.first_items is None:
            store.require_identity(self._recipe.identity)
            require_same_prompts(store, self._recipe.provenance)
            self._maker.require_same_ids(store)
        _ = self._checked if self.intake.first_items is None else self._held_first
        return self

    def run(self, label: str = "capturing") -> Store:
        """Make or reopen the store, add the segments that it lacks, and compute their shards."""
        with closing_own(self.model, self.settings.model):
            prepared = self
            while True:
                try:
                    return prepared._run(label)
                except OvertakenError:  # what is left to add is then less, or goes elsewhere
                    intake = _intake(self.intake.source, self.settings, Store(self.path))
                    prepared = replace(self, intake=intake).checked()

    def _run(self, label: str) -> Store:
        with Conveyor() as conveyor:
            rest = conveyor.ahead(self.intake.batches, _BATCHES_AHEAD)
            batches = chain(self._checked, map(self._maker.tokenised, rest))
            pieces = conveyor.ahead(self._maker.pieces(batches, self.intake), 1)
            with waiting("preparing the store"):
                first = None if self.intake.store else next(pieces)
                store = self._open(first)
            pace = Pace()
            fill(self.model, self._works(store, first, pieces, pace), label, conveyor, pace)
        if self.intake.may_finish:
            store.finish()
        return store

    def _open(self, first: Piece | None) -> Store:
        """The store, with the sites that are asked for. `first` begins a new one."""
        store = self.intake.store
        if first is not None:
            if not self.settings.upcast:
                require_precise_edits(self.model, self.settings, first.rows)
            check_space(self.path, first.rows.n_rows * self._recipe.row_bytes(self._recipe.shapes))
            if self.model.vllm:  # if it cannot start, no store is left that is tied to it
                _ = self.model.schedule
        if store and (first := self._held_first):
            require_same_rules(store, self._recipe.identity_for(first.rows), first.rows)
        if first is not None:
            opened = self._create(first)
            store = store or opened
        assert store is not None
        self.model.placement.require_visible(store)
        new = self._recipe.shapes.keys() - set(store.sites)
        check_space(self.path, store.n_rows * self._recipe.row_bytes(new))
        store.add_sites(self._recipe.shapes)
        return store

    def _create(self, first: Piece) -> Store:
        """Begin the store or mend its first segment. Another writer may have begun it meanwhile."""
        is_new = self.intake.store is None
        overtaken = OvertakenError(f"another writer is capturing into {self.path}.")
        try:
            opened = Store.create(self.path, **self._recipe.contents(first))
        except StoreError:
            if is_new and self.settings.append and Store.exists(self.path):
                raise overtaken from None
            raise
        if is_new and len(opened.segments) > 1:
            raise overtaken
        return opened

    def _works(
        self, store: Store, first: Piece | None, pieces: Iterator[Piece], pace: Pace
    ) -> Iterator[SegmentWork]:
        """The segments that were under way, the new ones, and last a look at all the others."""
        n_known = len(store.segments)
        if first is not None:
            yield self._work(store.part(0), first.rows, first.rows_to_come)
        unchecked = [] if first else [part.segments[0].number for part in store.unchecked_parts()]
        yield from (self._stored_work(store, number) for number in unchecked)
        for piece in pieces:
            check_space(self.path, piece.rows.n_rows * self._recipe.row_bytes(store.sites))
            earlier = None if piece.note["begins"] else store.segments[-1].layout.shard_rows
            contents = self._recipe.contents(piece, pace, earlier)
            yield self._work(store.add_segment(**contents), piece.rows, piece.rows_to_come)
        checked = range(0 if first else min(unchecked, default=n_known))
        yield from (self._stored_work(store, number) for number in checked)

    def _stored_work(self, store: Store, number: int) -> SegmentWork:
        restore_segment(store, number, self.intake, self._maker, self._recipe)
        part = store.part(number)
        to_come = store.n_rows - part.first_row - part.n_rows if store.ended else None
        rows = self._held_first.rows if number == 0 and self._held_first else None
        return self._work(part, rows, to_come)

    def _work(self, part: Store, rows: RowMap | None, to_come: int | None) -> SegmentWork:
        checkpoint, edits = self.model.checkpoint, self.settings.edits
        return SegmentWork(part, checkpoint, edits, self.reducers, rows=rows, rows_to_come=to_come)

    @cached_property
    def _maker(self) -> PieceMaker:
        store = self.intake.store
        dated = self.intake.settings.dated(store.provenance.get("date") if store else None)
        return PieceMaker(self.model.checkpoint, self.settings, dated)

    @cached_property
    def _checked(self) -> list[Tokenised]:
        """The batches that are tokenised before anything is written."""
        intake = self.intake
        if not (intake.is_small and intake.whole):
            return list(map(self._maker.tokenised, islice(intake.batches, 1)))
        with progress_bar("tokenising", len(intake.whole.table), unit="items") as bar:
            return [self._maker.tokenised(batch, bar.update) for batch in intake.batches]

    @cached_property
    def _opening(self) -> Items:
        intake = self.intake
        if found := intake.whole or intake.first_items or intake.opening:
            return found
        assert intake.store is not None  # it has them all
        first = intake.store.segments[0]
        format = self.settings.format or first.layout.identity["format"]
        return Items(first.table("items").read(), format, str)

    @cached_property
    def _held_first(self) -> Piece | None:
        """What the first segment must be, if it is to be checked against the input or mended."""
        if (items := self.intake.first_items) is None:
            return None
        rows = self._maker.rows(self._maker.tokens(items), items.format)
        return Piece(items, rows, {}, ended=True, rows_to_come=0)

    @cached_property
    def _recipe(self) -> CaptureRecipe:
        return CaptureRecipe(
            model=self.model,
            settings=self.settings,
            reading=self._maker.data,
            reducers=self.reducers,
            format=self.format,
            store=self.intake.store,
        )
