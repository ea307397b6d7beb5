"""The rows of stores whose sequences are not their prompts: packed and generated ones."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from tailrace.engine.edits import Edit
from tailrace.engine.request import Ints
from tailrace.jobs.capture.rows import Kept, Lists, RowMap
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.packing import Packing
from tailrace.kernels.hashing import sha256

_IDS = pa.list_(pa.int32())


class PackedRows(RowMap):
    """Every token of contexts of `size`, into which the items' documents are joined.

    A context may begin in the segment before. Its tokens there are the first item's `lead`.
    """

    def __init__(self, table: pa.Table, size: int) -> None:
        self.size, self.lead = size, Lists(table["lead"])[0]
        lengths, started = Lists(table["prompt"]).sizes, table["started"].to_numpy()
        self._packing = Packing(lengths, started, size, filled=len(self.lead))
        super().__init__(table, format="text", tokens="all", pool=None)

    @classmethod
    def after(cls, lead: Ints, tokens: pa.Table, size: int) -> "PackedRows":
        """Documents that go on from the tokens of a context that is not yet full."""
        leads = pa.chunked_array([pa.array([lead], _IDS), pa.nulls(len(tokens) - 1, _IDS)])
        return cls(tokens.append_column("lead", leads), size)

    @property
    def tail(self) -> Ints:
        """The tokens of its last context, unless that is full."""
        last = self.contexts(range(self.n_rows - 1, self.n_rows))[0]
        return last[: len(last) % self.size]

    def contexts(self, rows: range) -> list[Ints]:
        """The contexts that hold these rows, each from its beginning. The last ends with them."""
        first = rows.start - self.context_position(rows.start)
        item, position = self._packing.tokens(range(max(first, 0), rows.stop))
        ids = self.prompts.values[self.prompts.offsets[item] + position]
        ids = np.concatenate([self.lead, ids]) if first < 0 else ids
        return np.split(ids, range(self.size, len(ids), self.size))

    def context_position(self, row: int) -> int:
        return (len(self.lead) + row) % self.size

    def kept(self, items: range, *, ends_only: bool = False) -> Kept:
        rows = range(self.offsets[items.start], self.offsets[items.stop])
        item, position = self._packing.tokens(rows)
        return Kept(item, np.full(len(rows), -1), position, np.arange(rows.start, rows.stop))

    def record_batches(self) -> Iterator[pa.RecordBatch]:
        first = 0
        for batch in super().record_batches():
            places = (self.context_position(first) + np.arange(len(batch))) % self.size
            yield batch.append_column("context_position", pa.array(places, pa.int32()))
            first += len(batch)

    def fingerprint(self) -> str:
        return sha256(super().fingerprint().encode(), self.lead.astype("<i4").tobytes())[:16]

    def _row_counts(self) -> Ints:
        return np.diff(self._packing.offsets)


class GeneratedRows(RowMap):
    """A row for each token of each item's `completion`. Its `prompts` have those tokens too."""

    def __init__(self, table: pa.Table) -> None:
        prompts, completions = Lists(table["prompt"]), Lists(table["completion"])
        self._prompt_sizes = prompts.sizes
        ends = prompts.offsets[1:].repeat(completions.sizes)
        offsets = pa.array(prompts.offsets + completions.offsets, pa.int32())
        ids = np.insert(prompts.values, ends, completions.values)
        mask = np.insert(np.zeros(len(prompts.values), bool), ends, True)
        table = table.drop_columns([x for x in ("prompt", "mask") if x in table.column_names])
        for name, values in {"prompt": ids, "mask": mask}.items():
            table = table.append_column(name, pa.ListArray.from_arrays(offsets, pa.array(values)))
        super().__init__(table, format="text", tokens="generated", pool=None)

    def edits_on(self, item: int, edits: Sequence[Edit], first_item: int = 0) -> tuple[Edit, ...]:
        tied = super().edits_on(item, edits, first_item)
        return tuple(tied[index] for index in self._chosen[item]) if self._chosen else tied

    def prompt_length(self, item: int) -> int:
        return int(self._prompt_sizes[item])

    @cached_property
    def _chosen(self) -> list[list[int]]:
        """For each item, which of the store's edits it was generated under, if not all."""
        return self.table["edits"].to_pylist() if "edits" in self.table.column_names else []


def stored_rows(part: Store) -> RowMap:
    """The rows of one segment, by the ids and the rules that made it."""
    if size := part.identity.get("pack"):
        return PackedRows(part.tokens, size)
    return GeneratedRows(part.tokens) if part.identity["tokens"] == "generated" else RowMap.of(part)
