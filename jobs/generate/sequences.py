"""The sequences of a generation: one for each input, condition and sample, in that order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from tailrace.engine.decode.generation import Completion, Continuation, sequence_seed
from tailrace.engine.edits import Edit
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.jobs.capture.rows import RowMap
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.items import Items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import ItemTokenizer, item_error
from tailrace.jobs.generate.settings import GenerateSettings
from tailrace.kernels.hashing import digest
from tailrace.store.names import column_key
from tailrace.store.tables import column_digests

_IDS = pa.list_(pa.int32())
_OWN_COLUMNS = (
    "input_item",
    "condition",
    "sample",
    "completion",
    "completion_ids",
    "log_probs",
    "stop_reason",
)


@dataclass(frozen=True)
class Conditions:
    """Every edit of a generation, once, and which of them each condition has."""

    edits: list[Edit]
    numbers: dict[str, list[int]]

    @classmethod
    def of(cls, settings: GenerateSettings) -> Self:
        named = settings.conditions or {"edited" if settings.edits else "plain": ()}
        for name, own in named.items():
            are_edits = isinstance(own, Sequence) and all(isinstance(x, Edit) for x in own)
            if not (isinstance(name, str) and are_edits):
                raise InputError(f"condition {name!r} must be a text with a list of Edits.")
        lists = {name: [*settings.edits, *own] for name, own in named.items()}
        edits = list(dict.fromkeys(edit for own in lists.values() for edit in own))
        return cls(edits, {name: list(map(edits.index, own)) for name, own in lists.items()})


class Inputs:
    """The prompts to continue. All of them are tokenised and checked when this is made."""

    def __init__(
        self,
        items: Items,
        checkpoint: Checkpoint,
        reading: DataSettings,
        conditions: Conditions,
        samples: int,
    ) -> None:
        self.items, self.conditions, self.samples, self.seed = (
            items,
            conditions,
            samples,
            reading.seed,
        )
        columns = [edit.column for edit in conditions.edits]
        tokenizer = ItemTokenizer(checkpoint, reading, edit_columns=columns, continued=True)
        tokens = tokenizer.with_progress(items._replace(format="text"))
        kept = [
            name for name in ("prompt", "answers", "edit_positions") if name in tokens.column_names
        ]
        self.rows = RowMap(tokens.select(kept), format="text", tokens="last", pool=None)
        self.per_input = len(conditions.numbers) * samples
        self._check(checkpoint)

    def __len__(self) -> int:
        return len(self.rows)

    def _check(self, checkpoint: Checkpoint) -> None:
        sizes, edits = self.rows.prompts.sizes, self.conditions.edits
        if len(full := np.flatnonzero(sizes >= checkpoint.context)):
            cause = f"its {sizes[full[0]]} tokens fill the model's context, so none can follow."
            raise item_error(self.items, int(full[0]), cause)
        for edit in edits:
            edit.check_items(len(self))
            checkpoint.sites.check_edit(edit, int(sizes.min()))
        for item in range(len(self) if any(edit.differs_by_item for edit in edits) else 0):
            self.rows.edits_on(item, edits)

    @cached_property
    def key(self) -> str:
        """A hash of the items and their ids, by which a store knows how far it has come."""
        own = self.items.table.drop_columns(list(self.items.added))
        return digest([column_digests(own), self.rows.fingerprint()])

    def continuations(self, start: int) -> Iterator[Continuation]:
        """Those of the inputs from `start` on. Conditions draw the same random numbers."""
        seen: Counter[int] = Counter()  # a prompt that is listed again gets its next samples
        for item in range(len(self)):
            prompt = self.rows.prompts[item]
            first = seen[key := sequence_seed(0, prompt)]
            seen[key] += self.samples
            if item < start:
                continue
            seeds = [sequence_seed(self.seed, prompt, first + n) for n in range(self.samples)]
            tied = self.rows.edits_on(item, self.conditions.edits)
            for numbers in self.conditions.numbers.values():
                edits = [tied[number] for number in numbers]
                yield from (Continuation(prompt=prompt, edits=edits, seed=seed) for seed in seeds)

    def tables(self, start: int, completions: Sequence[Completion]) -> tuple[pa.Table, pa.Table]:
        """A store's items and tokens, for all the completions of some inputs from `start` on."""
        places = np.arange(len(completions))
        inputs, within = start + places // self.per_input, places % self.per_input
        condition, sample = np.divmod(within, self.samples)
        ids = pa.array([completion.ids for completion in completions], _IDS)
        own = (
            inputs,
            pa.array(list(self.conditions.numbers)).take(condition),
            sample,
            pa.array([completion.text for completion in completions]),
            ids,
            pa.array([x.log_probs.numpy() for x in completions], pa.list_(pa.float32())),
            pa.array([completion.stop_reason for completion in completions]),
        )
        items = self._given.take(inputs)
        for name, values in zip(_OWN_COLUMNS, own, strict=True):
            items = items.append_column(name, pa.array(values))
        numbers = pa.array(list(self.conditions.numbers.values()), _IDS).take(condition)
        tokens = self.rows.table.take(inputs).append_column("completion", ids)
        return items, tokens.append_column("edits", numbers)

    @cached_property
    def _given(self) -> pa.Table:
        """The input's own columns. One that has the name of ours, such as a reference, is kept."""
        names = self.items.table.column_names
        taken = set(map(column_key, _OWN_COLUMNS))
        used = taken | set(map(column_key, names))
        renamed = []
        for name in names:
            if column_key(name) in taken:
                while column_key(name) in used:
                    name = f"given_{name}"
                used.add(column_key(name))
            renamed.append(name)
        return self.items.table.rename_columns(renamed)
