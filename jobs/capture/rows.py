"""Which tokens of which sequences become a store's rows."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.prompts import MEAN_FROM, ONE_TOKEN_MEAN
from tailrace.engine.request import Ints
from tailrace.jobs.capture.settings import KeepSettings
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.items import Items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import item_error, tokenize_items

_ROWS_PER_BATCH = 1 << 16


class _Lists:
    """An Arrow list column as one flat NumPy array and its offsets."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self.sizes = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
        self.offsets = np.concatenate([[0], np.cumsum(self.sizes)])
        self.flat = pc.list_flatten(column)

    @cached_property
    def values(self) -> np.ndarray:
        values: np.ndarray = self.flat.to_numpy()
        return values

    def span(self, index: int) -> range:
        """Where one list lies in `values`."""
        return range(self.offsets[index], self.offsets[index + 1])

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]


class Sequences:
    """The token ids in a store's `tokens` table."""

    def __init__(self, tokens: pa.Table) -> None:
        self.table = tokens
        self.prompts = _Lists(tokens["prompt"])
        self.choices = _Lists(tokens["answers"])
        self.answers = _Lists(self.choices.flat)

    def __len__(self) -> int:
        return len(self.table)

    def answered(self, item: int) -> list[Ints]:
        """The item's prompt followed by each of its answers."""
        prompt = self.prompts[item]
        return [np.concatenate([prompt, self.answers[i]]) for i in self.choices.span(item)]

    @cached_property
    def first_tokens(self) -> Ints:
        """The first token of every answer of every item."""
        firsts: Ints = self.answers.values[self.answers.offsets[:-1]]
        return firsts

    def fingerprint(self) -> str:
        """A hash of every id and mask, which a store records."""
        digest = hashlib.sha256()
        ids = self.prompts.values, self.answers.values
        for array in (*ids, self.prompts.sizes, self.choices.sizes, self.answers.sizes):
            digest.update(array.astype("<i4", copy=False).data)
        if "mask" in self.table.column_names:
            digest.update(_Lists(self.table["mask"]).values.tobytes())
        return digest.hexdigest()[:16]


class Kept(NamedTuple):
    """One entry for each token that some items' rows are made from, in the order of the rows."""

    item: Ints
    candidate: Ints  # -1 for the prompt
    position: Ints
    row: Ints  # the same for all of a sequence's tokens, if they are pooled


class RowMap(Sequences):
    """An item's rows are its prompt's kept tokens, and then in `cloze` those of each answer.

    `mean_from` is the first position of a prompt that goes into a mean of all its tokens.
    """

    def __init__(
        self, table: pa.Table, *, format: str, tokens: str, pool: str | None, mean_from: int = 0
    ) -> None:
        super().__init__(table)
        self.cloze, self.last, self.pooled = format == "cloze", tokens == "last", pool is not None
        self.mean_from = mean_from
        self._mask = _Lists(table["mask"]) if tokens == "assistant" else None
        if self.last or self.pooled:
            counts = self._sequence_counts(range(len(self)))
        else:
            if self._mask is None:
                counts = self.prompts.sizes
            else:
                counts = np.add.reduceat(self._mask.values, self._mask.offsets[:-1], dtype=int)
            if self.cloze:
                counts = counts + np.diff(self.answers.offsets[self.choices.offsets])
        self.offsets = np.concatenate([[0], np.cumsum(counts)])  # each item's first row
        self.n_rows = int(self.offsets[-1])

    @classmethod
    def of(cls, store: Store) -> Self:
        """A store's rows, by the ids and the rules that made it."""
        identity = store.identity
        return cls(
            store.tokens,
            format=identity["format"],
            tokens=identity["tokens"],
            pool=identity["pool"],
            mean_from=identity.get("mean_from", 0),
        )

    def _sequence_counts(self, items: range) -> Ints:
        """How many of each item's sequences have rows: its prompt, and in `cloze` its answers."""
        n_choices = self.choices.sizes[items.start : items.stop]
        counts: Ints = 1 + n_choices if self.cloze else np.ones_like(n_choices)
        return counts

    def items_in(self, rows: range) -> range:
        """The items that have any of these rows."""
        first, last = np.searchsorted(self.offsets, [rows[0], rows[-1]], side="right") - 1
        return range(first, last + 1)

    def kept(self, items: range, *, ends_only: bool = False) -> Kept:
        """The tokens behind these items' rows, or with `ends_only` each sequence's last."""
        item, place = _expand(self._sequence_counts(items))
        item, candidate = item + items.start, place - 1
        stop, answered = self.prompts.sizes[item], candidate >= 0
        start = np.where(answered, stop, self.mean_from)
        stop[answered] += self.answers.sizes[(self.choices.offsets[item] + candidate)[answered]]
        if self.last or ends_only:
            start = stop - 1
        sequence, step = _expand(stop - start)
        columns = np.stack([item[sequence], candidate[sequence], start[sequence] + step, sequence])
        if self._mask is not None and not ends_only:
            in_prompt = columns[1] < 0
            wanted = ~in_prompt
            span = slice(self._mask.offsets[items.start], self._mask.offsets[items.stop])
            wanted[in_prompt] = self._mask.values[span]
            columns = columns[:, wanted]
        item, candidate, position, sequence = columns
        row = sequence if self.pooled else np.arange(len(item))
        return Kept(item, candidate, position, self.offsets[items.start] + row)

    def answer_rows(self, item: int) -> Ints:
        """In `cloze`, the last row of each of the item's answers."""
        kept = self.kept(range(item, item + 1))
        ends = np.searchsorted(kept.candidate, range(self.choices.sizes[item]), side="right")
        return np.asarray(kept.row[ends - 1])

    def record_batches(self) -> Iterator[pa.RecordBatch]:
        """The store's `rows` table."""
        turns = _Lists(self.table["turn"]) if "turn" in self.table.column_names else None
        starts = np.searchsorted(self.offsets, range(0, self.n_rows, _ROWS_PER_BATCH))
        for start, stop in pairwise(np.unique([*starts, len(self)]).tolist()):
            item, candidate, position, _ = self.kept(range(start, stop), ends_only=self.pooled)
            pooled, answered = np.full(len(item), self.pooled), candidate >= 0
            columns = {
                "item": pa.array(item, pa.int64()),
                "candidate": pa.array(candidate, pa.int32(), mask=~answered),
                "position": pa.array(position, pa.int32(), mask=pooled),
                "token": pa.array(self._ids(item, candidate, position), pa.int32(), mask=pooled),
            }
            if turns is not None:
                places = pa.array(self.prompts.offsets[item] + position, mask=pooled | answered)
                roles = pc.list_flatten(self.table["role"]).take(places)
                columns["role"] = roles.cast(pa.string()).combine_chunks()
                columns["turn"] = turns.flat.take(places).combine_chunks()
            yield pa.record_batch(columns)

    def _ids(self, item: Ints, candidate: Ints, position: Ints) -> Ints:
        answered = candidate >= 0
        ids: Ints = self.prompts.values[
            self.prompts.offsets[item] + np.where(answered, 0, position)
        ]
        answer = (self.choices.offsets[item] + candidate)[answered]
        within = (position - self.prompts.sizes[item])[answered]
        ids[answered] = self.answers.values[self.answers.offsets[answer] + within]
        return ids


def _expand(counts: Ints) -> tuple[Ints, Ints]:
    """Each index as often as `counts` says, and which of its repeats each is."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]


def map_rows(
    items: Items, checkpoint: Checkpoint, kept: KeepSettings, data: DataSettings
) -> RowMap:
    """Tokenise the items, and refuse any that the model cannot take."""
    assistant, pooled = kept.tokens == "assistant", kept.pool is not None
    tokens = tokenize_items(items, checkpoint, data, assistant=assistant, pooled=pooled)
    mean_from = MEAN_FROM if kept.pool and kept.tokens == "all" else 0
    rows = RowMap(
        tokens, format=items.format, tokens=str(kept.tokens), pool=kept.pool, mean_from=mean_from
    )
    if len(too_short := np.flatnonzero(rows.prompts.sizes <= mean_from)):
        raise item_error(items, int(too_short[0]), ONE_TOKEN_MEAN)
    return rows
