"""Which tokens of which sequences become a store's rows."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.engine.request import Ints
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import tokenize

if TYPE_CHECKING:  # these import transformers, which readouts do not need
    from tailrace.engine.checkpoint import Checkpoint
    from tailrace.jobs.capture.settings import CaptureSettings

_ITEMS_A_BATCH = 1024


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
        """Of every item's every answer."""
        firsts: Ints = self.answers.values[self.answers.offsets[:-1]]
        return firsts

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        ids = self.prompts.values, self.answers.values
        for array in (*ids, self.prompts.sizes, self.choices.sizes, self.answers.sizes):
            digest.update(array.astype("<i4", copy=False).data)
        if "mask" in self.table.column_names:
            digest.update(_Lists(self.table["mask"]).values.tobytes())
        return digest.hexdigest()[:16]


class Span(NamedTuple):
    """The kept tokens of one sequence: a row each, or one row in all if pooled."""

    candidate: int  # -1 for the prompt
    ids: Ints
    positions: Ints


class RowMap(Sequences):
    """An item's rows are its prompt's kept tokens, and then in `cloze` those of each answer."""

    def __init__(self, table: pa.Table, *, format: str, tokens: str, pool: str | None) -> None:
        super().__init__(table)
        self.cloze, self.last, self.pooled = format == "cloze", tokens == "last", pool is not None
        self._mask = _Lists(table["mask"]) if tokens == "assistant" else None
        if self.last or self.pooled:
            counts = 1 + self.choices.sizes * self.cloze
        else:
            counts = np.diff(self.answers.offsets[self.choices.offsets]) * self.cloze
            if self._mask is None:
                counts += self.prompts.sizes
            else:
                counts += np.add.reduceat(self._mask.values, self._mask.offsets[:-1], dtype=int)
        self.offsets = np.concatenate([[0], np.cumsum(counts)])  # each item's first row
        self.n_rows = int(self.offsets[-1])

    def items_in(self, rows: range) -> range:
        first, last = np.searchsorted(self.offsets, [rows[0], rows[-1]], side="right") - 1
        return range(first, last + 1)

    def spans(self, item: int) -> list[Span]:
        prompt = self.prompts[item]
        kept = np.arange(len(prompt)) if self._mask is None else np.flatnonzero(self._mask[item])
        spans = [Span(-1, prompt, kept)]
        for candidate, ids in enumerate(self.answered(item) if self.cloze else ()):
            spans.append(Span(candidate, ids, np.arange(len(prompt), len(ids))))
        if self.last:
            return [Span(candidate, ids, kept[-1:]) for candidate, ids, kept in spans]
        return spans

    def record_batches(self) -> Iterator[pa.RecordBatch]:
        """The store's `rows` table."""
        turns = _Lists(self.table["turn"]) if "turn" in self.table.column_names else None
        for start in range(0, len(self), _ITEMS_A_BATCH):
            items = range(start, min(start + _ITEMS_A_BATCH, len(self)))
            spans = [span for item in items for span in self.spans(item)]
            if self.pooled:
                spans = [Span(candidate, ids, kept[-1:]) for candidate, ids, kept in spans]
            item = np.repeat(items, np.diff(self.offsets[items.start : items.stop + 1]))
            candidate = np.repeat([s.candidate for s in spans], [len(s.positions) for s in spans])
            position = np.concatenate([span.positions for span in spans])
            token = np.concatenate([span.ids[span.positions] for span in spans])
            pooled = np.full(len(item), self.pooled)
            columns = {
                "item": pa.array(item, pa.int64()),
                "candidate": pa.array(candidate, pa.int32(), mask=candidate < 0),
                "position": pa.array(position, pa.int32(), mask=pooled),
                "token": pa.array(token, pa.int32(), mask=pooled),
            }
            if turns is not None:
                flat = self.prompts.offsets[item] + position
                places = pa.array(flat, mask=pooled | (candidate >= 0))
                roles = pc.list_flatten(self.table["role"]).take(places)
                columns["role"] = roles.cast(pa.string()).combine_chunks()
                columns["turn"] = turns.flat.take(places).combine_chunks()
            yield pa.record_batch(columns)


def map_rows(
    items: pa.Table,
    format: str,
    checkpoint: "Checkpoint",
    kept: "CaptureSettings",
    data: DataSettings,
) -> RowMap:
    """Tokenise the items, and refuse any that the model cannot take."""
    limits = {"context": checkpoint.context, "vocab_size": checkpoint.vocab_size}
    assistant = kept.tokens == "assistant"
    tokens = tokenize(items, format, data, checkpoint.tokenizer, assistant=assistant, **limits)
    return RowMap(tokens, format=format, tokens=str(kept.tokens), pool=kept.pool)
