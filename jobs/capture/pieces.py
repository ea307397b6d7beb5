"""From batches of items to the contents of segments: tokenising, and where to cut."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.request import Ints
from tailrace.jobs.capture.intake import Intake, ItemBatch
from tailrace.jobs.capture.kinds import PackedRows, stored_rows
from tailrace.jobs.capture.rows import Lists, RowMap, item_tokenizer, require_means, rows_of_tokens
from tailrace.jobs.capture.settings import ContentSettings
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.items import Items, join_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import ItemTokenizer
from tailrace.store.columns import concat
from tailrace.store.errors import StoreError

# A segment's tables are held while it is computed, and it is the least that readouts load.
MAX_ITEMS, MAX_ITEM_BYTES = 1 << 17, 64 << 20
MAX_TOKENS, MAX_STORED_TOKENS = 1 << 23, 1 << 21
# The first segment is one batch, so that the model starts at once. Each later one has this many
# times the items of all before it, and so can be read while those are computed.
_GROWTH = 3
_COMPARED_ITEMS = 16


class Tokenised(NamedTuple):
    batch: ItemBatch
    tokens: pa.Table


class Piece(NamedTuple):
    """The items and rows of a segment that is not yet in the store."""

    items: Items
    rows: RowMap
    note: dict[str, Any]
    ended: bool  # it is its input's last
    rows_to_come: int | None  # about how many the rest of its input has, if that is known


@dataclass(frozen=True)
class PieceMaker:
    """Tokenises a capture's batches, and gathers them into segments."""

    checkpoint: Checkpoint
    settings: ContentSettings
    data: DataSettings  # with its date settled

    def __post_init__(self) -> None:
        if (size := self.settings.pack or 0) > (context := self.checkpoint.context):
            raise InputError(f"pack is {size:,}, and the model's context is {context:,}.")

    @cached_property
    def _tokenizer(self) -> ItemTokenizer:
        packed = bool(self.settings.pack)
        return item_tokenizer(self.checkpoint, self.settings, self.data, documents=packed)

    def tokens(self, items: Items) -> pa.Table:
        """The items' ids. One that the model or the settings cannot take is refused."""
        return self._checked(items, self._tokenizer.with_progress(items))

    def tokenised(self, batch: ItemBatch, count: Callable[[int], object] = int) -> Tokenised:
        """Likewise, with no progress bar of its own. `count` is told of items as they are done."""
        return Tokenised(batch, self._checked(batch.items, self._tokenizer(batch.items, count)))

    def _checked(self, items: Items, tokens: pa.Table) -> pa.Table:
        require_means(items, tokens, self.settings)
        for edit in self.settings.edits:
            self.checkpoint.sites.check_edit(edit, int(Lists(tokens["prompt"]).sizes.min()))
        return tokens

    def rows(self, tokens: pa.Table, format: str, lead: Ints | None = None) -> RowMap:
        """`lead` is the context that earlier documents have left unfilled."""
        if self.settings.pack:
            lead = np.zeros(0, np.int32) if lead is None else lead
            return PackedRows.after(lead, tokens, self.settings.pack)
        return rows_of_tokens(tokens, format, self.settings)

    def tail_of(self, part: Store) -> Ints | None:
        """The context that a stored segment has left unfilled, if contexts are packed."""
        return _tail(stored_rows(part)) if self.settings.pack else None

    def require_same_ids(self, store: Store) -> None:
        """Refuse a tokenizer or a chat template by which the store's own items get other ids."""
        some = range(min(_COMPARED_ITEMS, store.segments[0].layout.n_items))
        table = store.segments[0].table("items").take(some, None)
        items = Items(table, store.identity["format"], lambda item: f"{store.path}, item {item}")
        stored = store.segments[0].table("tokens").take(some, ["prompt"])
        if self._tokenizer(items)["prompt"].to_pylist() != stored["prompt"].to_pylist():
            raise StoreError(
                f"{store.path} holds another capture: its own items would now get other token "
                "ids.\nUse the tokenizer and the chat template that made it, or a new path."
            )

    def pieces(self, batches: Iterable[Tokenised], intake: Intake) -> Iterator[Piece]:
        """Where an input is cut depends only on its items, and on where an error stopped it."""
        n_before, share = intake.n_held, None
        lead = self.tail_of(intake.store.part(-1)) if intake.store and n_before else None
        for gathered in self._gather(batches, n_before):
            own = [each.batch for each in gathered]
            items = join_items([batch.items for batch in own])
            rows = self.rows(concat([each.tokens for each in gathered]), items.format, lead)
            # After a resume, the share that had been read before is not known.
            began = 0.0 if not n_before else own[0].share if share is None else share
            share, ended = own[-1].share, own[-1].is_last
            to_come = int(rows.n_rows * (1 - share) / (share - began)) if share > began else None
            yield Piece(items, rows, intake.note(own, begins=not n_before), ended, to_come)
            n_before, lead = n_before + len(rows), _tail(rows)

    def _gather(self, batches: Iterable[Tokenised], n_before: int) -> Iterator[list[Tokenised]]:
        is_dense = self.settings.tokens in ("all", "assistant") and not self.settings.pool
        max_tokens = MAX_STORED_TOKENS if is_dense else MAX_TOKENS
        gathered: list[Tokenised] = []
        n_items = n_tokens = n_bytes = 0
        try:
            for each in batches:
                gathered.append(each)
                n_items += len(each.tokens)
                n_tokens += int(Lists(each.tokens["prompt"]).sizes.sum())
                n_bytes += each.batch.items.table.nbytes
                is_full = n_items >= min(_GROWTH * n_before, MAX_ITEMS) or n_tokens >= max_tokens
                if is_full or n_bytes >= MAX_ITEM_BYTES or each.batch.is_last:
                    yield gathered
                    gathered, n_before = [], n_before + n_items
                    n_items = n_tokens = n_bytes = 0
        except Exception:
            if gathered:  # what came before a bad row is captured all the same
                yield gathered
            raise


def _tail(rows: RowMap) -> Ints | None:
    return rows.tail if isinstance(rows, PackedRows) else None
