"""Which tokens of which sequences become a store's rows."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.engine.edits import Edit
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.prompts import MEAN_FROM, ONE_TOKEN_MEAN
from tailrace.engine.request import Ints
from tailrace.engine.sites import Site
from tailrace.jobs.capture.settings import ContentSettings, KeepSettings
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.items import Items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import ItemTokenizer, item_error

_ROWS_PER_BATCH = 1 << 16


class Lists:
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
        self.prompts = Lists(tokens["prompt"])
        self.choices = Lists(tokens["answers"])
        self.answers = Lists(self.choices.flat)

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
            digest.update(Lists(self.table["mask"]).values.tobytes())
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
        self.mean_from, self.every_token = mean_from, tokens == "all"
        self._mask = None if tokens in ("last", "all") else Lists(table["mask"])
        # Where a prompt's rows are a few chosen tokens, an answer's row is its last token.
        self._whole_answers = self.pooled or tokens in ("all", "assistant")
        self.offsets = np.concatenate([[0], np.cumsum(self._row_counts())])  # of each item's rows
        self.n_rows = int(self.offsets[-1])

    def _row_counts(self) -> Ints:
        if self.last or self.pooled:
            return self._sequence_counts(range(len(self)))
        counts: Ints = self.prompts.sizes
        if self._mask is not None:
            counts = np.add.reduceat(self._mask.values, self._mask.offsets[:-1], dtype=int)
        if self.cloze and self._whole_answers:
            counts = counts + np.diff(self.answers.offsets[self.choices.offsets])
        elif self.cloze:
            counts = counts + self.choices.sizes
        return counts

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
        if ends_only or not self._whole_answers:
            start = stop - 1
        if self._mask is None or ends_only:
            sequence, step = _expand(stop - start)
            position = start[sequence] + step
        else:
            offsets = self._mask.offsets[items.start : items.stop + 1]
            marked = offsets[0] + np.flatnonzero(self._mask.values[offsets[0] : offsets[-1]])
            counts = stop - start
            counts[~answered] = np.diff(np.searchsorted(marked, offsets))
            sequence, step = _expand(counts)
            position, in_prompt = start[sequence] + step, ~answered[sequence]
            position[in_prompt] = marked - self._mask.offsets[item[sequence[in_prompt]]]
        row = self.offsets[items.start] + (sequence if self.pooled else np.arange(len(sequence)))
        return Kept(item[sequence], candidate[sequence], position, row)

    def edits_on(self, item: int, edits: Sequence[Edit], first_item: int = 0) -> tuple[Edit, ...]:
        """The edits, each tied to an item's prompt. `first_item` is this table's in its store."""
        found = self._edit_positions[item] if self._edit_positions else [None] * len(edits)
        length = self.prompt_length(item)
        return tuple(
            (edit if own is None else edit.at(own)).on_prompt(length, first_item + item)
            for edit, own in zip(edits, found, strict=True)
        )

    def prompt_length(self, item: int) -> int:
        """Where an item's prompt ends, from which an edit's negative positions count."""
        return int(self.prompts.sizes[item])

    @cached_property
    def _edit_positions(self) -> list[list[list[int] | None]]:
        has_any = "edit_positions" in self.table.column_names
        return self.table["edit_positions"].to_pylist() if has_any else []

    def answer_rows(self, item: int) -> Ints:
        """In `cloze`, the last row of each of the item's answers."""
        kept = self.kept(range(item, item + 1))
        ends = np.searchsorted(kept.candidate, range(self.choices.sizes[item]), side="right")
        return np.asarray(kept.row[ends - 1])

    def record_batches(self) -> Iterator[pa.RecordBatch]:
        """The store's `rows` table."""
        turns = Lists(self.table["turn"]) if "turn" in self.table.column_names else None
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
                # An answer's tokens have no turn, and nor has a document's end token.
                lacking = pooled | (position >= turns.sizes[item])
                places = pa.array(turns.offsets[item] + position, mask=lacking)
                columns["role"] = self._roles.take(places).cast(pa.string())
                columns["turn"] = turns.flat.take(places).combine_chunks()
            yield pa.record_batch(columns)

    @cached_property
    def _roles(self) -> pa.Array:
        return pc.list_flatten(self.table["role"]).combine_chunks()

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


def chosen_sites(
    settings: ContentSettings, checkpoint: Checkpoint, *, all_by_default: bool = True
) -> list[Site]:
    """The layers and other sites that the settings name. With neither, every layer or none."""
    layers, names = settings.layers, settings.sites
    if layers is None and names is None and all_by_default:
        layers = "all"
    sites: list[Site] = [*([] if layers is None else parse_layers(layers, checkpoint.depth))]
    if names is not None:
        listed = names.replace(" ", "").split(",") if isinstance(names, str) else names
        sites += checkpoint.sites.expand(listed)
    return list(dict.fromkeys(sites))


def item_tokenizer(
    checkpoint: Checkpoint, kept: KeepSettings, data: DataSettings, *, documents: bool = False
) -> ItemTokenizer:
    """The tokenizer that also finds the tokens to keep and to edit."""
    columns = [edit.column for edit in kept.edits]
    return ItemTokenizer(checkpoint, data, str(kept.tokens), bool(kept.pool), columns, documents)


def first_of_mean(kept: KeepSettings) -> int:
    """The first position of a prompt that goes into its mean."""
    return MEAN_FROM if kept.pool and kept.tokens == "all" else 0


def require_means(items: Items, tokens: pa.Table, kept: KeepSettings) -> None:
    """Refuse an item that is too short to have a mean."""
    if len(too_short := np.flatnonzero(Lists(tokens["prompt"]).sizes <= first_of_mean(kept))):
        raise item_error(items, int(too_short[0]), ONE_TOKEN_MEAN)


def rows_of_tokens(tokens: pa.Table, format: str, kept: KeepSettings) -> RowMap:
    """The rows that these settings keep of some tokenised items."""
    mean_from = first_of_mean(kept)
    return RowMap(
        tokens, format=format, tokens=str(kept.tokens), pool=kept.pool, mean_from=mean_from
    )
