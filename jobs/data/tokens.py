"""A table of the items' token ids: each prompt, what its choices add, and a transcript's turns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.prompts import BATCH_CHARACTERS, Encoded, Prompt, PromptEncoder, PromptError
from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.core.progress import progress_bar
from tailrace.jobs.data.columns import MASK_NAMES
from tailrace.jobs.data.items import Items
from tailrace.jobs.data.positions import column_positions
from tailrace.jobs.data.prompts import answer_texts
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.sheet import RowError, parsed
from tailrace.store.names import column_key, find_column

_TYPES = {
    "prompt": pa.list_(pa.int32()),
    "answers": pa.list_(pa.list_(pa.int32())),
    "role": pa.list_(pa.dictionary(pa.int32(), pa.string())),
    "turn": pa.list_(pa.int32()),
    "mask": pa.list_(pa.bool_()),
    "edit_positions": pa.list_(pa.list_(pa.int32())),
    "started": pa.bool_(),
}
_BESIDE_MESSAGES = ("system", "tools", "chat_template_kwargs")


def encoder_of(options: Mapping[str, Any], checkpoint: Checkpoint, **more: bool) -> PromptEncoder:
    """The encoder for a store's provenance, or for the fields of some data settings."""
    return PromptEncoder(
        checkpoint,
        chat=bool(options.get("chat")),
        date=options.get("date"),
        chat_template_kwargs=options.get("chat_template_kwargs"),
        **more,
    )


@dataclass(frozen=True)
class ItemTokenizer:
    """Gives a table with a row for each item, and refuses an item that the model cannot take.

    `prompt` has its ids, and `answers` those that each choice adds. Conversations also get a `role`
    and a `turn` for each token. Unless `tokens` is last or all, `mask` marks the tokens to keep.
    """

    checkpoint: Checkpoint
    settings: DataSettings
    tokens: str = "last"  # as a store's identity spells it
    pooled: bool = False  # their mean is to be kept
    # For each edit, ("last" or "span", a column) or None. They give the column `edit_positions`.
    edit_columns: Sequence[tuple[str, str] | None] = ()
    # The items are to be packed. `started` then marks those that begin with the start token, and
    # the other texts are given the end token.
    documents: bool = False
    continued: bool = False  # the model is to write what follows each text

    def __call__(self, items: Items, count: Callable[[int], object] = int) -> pa.Table:
        """`count` is told of each batch's items, once they are done."""
        _refuse_ignored_masks(items, assistant=self.tokens == "assistant", pooled=self.pooled)
        if self.documents and items.format != "text":
            raise InputError(
                "--pack joins texts, and these items have choices. Pass --format text."
            )
        table = items.table
        has_turns = self.settings.chat or "messages" in table.column_names
        names = {name: _require_column(table, name) for _, name in self._named_columns}
        sources = table.select(
            [*{*_source_columns(table, self.settings, has_turns), *names.values()}]
        )
        tables = []
        for part in _batch_ranges(pc.binary_length(sources["prompt"]).to_numpy()):
            rows = sources[part].to_pylist()
            try:
                columns = self._columns(rows, items.format, names, has_turns)
            except PromptError as error:
                raise item_error(items, part.start + error.index, error.cause) from None
            tables.append(pa.table({k: pa.array(v, _TYPES[k]) for k, v in columns.items()}))
            count(len(rows))
        return pa.concat_tables(tables)

    @cached_property
    def _named_columns(self) -> list[tuple[str, str]]:
        kind, _, name = self.tokens.partition(":")
        return [*filter(None, self.edit_columns), *([(kind, name)] if name else [])]

    @cached_property
    def _encoder(self) -> PromptEncoder:
        return encoder_of(
            vars(self.settings),
            self.checkpoint,
            with_offsets=bool(self._named_columns),
            any_length=self.documents,
        )

    def _columns(
        self, rows: list[dict[str, Any]], format: str, names: dict[str, str], has_turns: bool
    ) -> dict[str, list[Any]]:
        encoded = _encode(self._encoder, rows, format, continued=self.continued)
        columns: dict[str, list[Any]] = {
            "prompt": [each.ids for each in encoded],
            "answers": [each.answers or None for each in encoded],
        }
        if has_turns:
            # A plain text among conversations has nulls, so that all line up with the ids.
            columns["role"] = [x.roles or [None] * len(x.ids) for x in encoded]
            columns["turn"] = [x.turns or [None] * len(x.ids) for x in encoded]
        readers: dict[str, Callable[[dict[str, Any], Encoded], Any]] = {}
        if self.tokens not in ("last", "all"):
            readers["mask"] = partial(self._mask, names)
        if any(self.edit_columns):
            readers["edit_positions"] = partial(self._edit_positions, names)
        if self.documents:
            readers["started"] = self._end_document
        for name, read in readers.items():
            columns[name] = []
            try:
                columns[name].extend(map(read, rows, encoded))  # it keeps what precedes an error
            except RowError as error:
                raise PromptError(len(columns[name]), str(error)) from None
        return columns

    def _mask(self, names: dict[str, str], row: dict[str, Any], encoded: Encoded) -> list[bool]:
        if self.tokens == "assistant":
            return _assistant_mask(row, encoded)
        kind, _, name = self.tokens.partition(":")
        mask = [False] * len(encoded.ids)
        if name:
            positions = column_positions(encoded, kind, name, row[names[name]])
        else:
            positions = list(map(int, kind.split(",")))
        for position in positions:
            if not -len(mask) <= position < len(mask):
                raise RowError(f"it has {len(mask)} tokens, so none at position {position}.")
            mask[position] = True
        return mask

    def _edit_positions(
        self, names: dict[str, str], row: dict[str, Any], encoded: Encoded
    ) -> list[list[int] | None]:
        return [
            column and column_positions(encoded, *column, row[names[column[1]]])
            for column in self.edit_columns
        ]

    def _end_document(self, row: dict[str, Any], encoded: Encoded) -> bool:
        """Part it from the next: by a start token if it has one, and else by the end token."""
        if row.get("input_ids"):  # which are used as they are
            return False
        ids, (start, end) = encoded.ids, self._separators
        if ids[0] != start and end not in (None, ids[-1]):
            ids.append(end)
        return bool(ids[0] == start)

    @cached_property
    def _separators(self) -> tuple[Any, Any]:
        """The start token, if the tokenizer puts one before a text, and the end token."""
        return next(iter(self._encoder.start_ids), None), self.checkpoint.tokenizer.eos_token_id

    def with_progress(self, items: Items) -> pa.Table:
        """The same table, with a progress bar."""
        with progress_bar("tokenising", len(items.table), unit="items") as bar:
            return self(items, bar.update)


def tokenize_items(items: Items, checkpoint: Checkpoint, settings: DataSettings) -> pa.Table:
    """The ids of the items' prompts and answers, as `ItemTokenizer` gives them."""
    return ItemTokenizer(checkpoint, settings).with_progress(items)


def _require_column(table: pa.Table, name: str) -> str:
    """The user's column of this name, which was renamed if the name was needed."""
    if found := find_column(table.column_names, f"input_{name}", name):
        return found
    raise InputError(
        f"the items have no column {name!r} to find in their prompts. They have "
        f"{', '.join(table.column_names[:12])}."
    )


def item_error(items: Items, item: int, cause: str) -> InputError:
    """An error that names the item by its file, its line and its first words."""
    [row] = items.table.slice(item, 1).to_pylist()
    prompt = excerpt(row.get("question") or row["prompt"])
    return InputError(f"{items.locate(item)} ({prompt}): {cause}")


def _batch_ranges(lengths: np.ndarray) -> Iterator[slice]:
    """Runs of texts, of these lengths, few enough to hold as Python's lists of ids."""
    ends = np.cumsum(lengths.astype(np.int64) + 128)
    starts = np.unique(ends // BATCH_CHARACTERS, return_index=True)[1].tolist()
    return (slice(start, stop) for start, stop in pairwise([*starts, len(lengths)]))


def _source_columns(table: pa.Table, settings: DataSettings, has_turns: bool) -> list[str]:
    names = ["prompt", "choices", "messages"]
    if "input_ids" in table.column_names:
        names += ["input_ids", "mask"]
    if has_turns:  # but a column that the prompt's pattern names is in the prompt already
        pattern = (settings.template or "").lower()
        names += [name for name in _BESIDE_MESSAGES if f"{{{name}}}" not in pattern]
    return [name for name in names if name in table.column_names]


def _encode(
    encoder: PromptEncoder, rows: list[dict[str, Any]], format: str, *, continued: bool
) -> list[Encoded]:
    prompts = [_prompt(row, encoder.chat) for row in rows]
    if format == "text":
        return encoder.encode(prompts, continued=continued)
    return encoder.encode_choices(prompts, [answer_texts(row["choices"], format) for row in rows])


def _prompt(row: dict[str, Any], chat: bool) -> Prompt:
    prompt: Prompt = row.get("input_ids") or row["prompt"]
    beside = {name: row[name] for name in _BESIDE_MESSAGES if row.get(name)}
    if isinstance(prompt, str) and (row.get("messages") or (chat and beside)):
        return {"messages": row.get("messages") or [{"role": "user", "content": prompt}], **beside}
    return prompt


def _assistant_mask(row: dict[str, Any], encoded: Encoded) -> list[bool]:
    mask = row.get("mask") or [role == "assistant" for role in encoded.roles or ()]
    if not any(mask):
        raise RowError(
            "--tokens assistant finds nothing to keep. Give messages with an assistant's turn, "
            "or input_ids with a mask."
        )
    return mask


def _refuse_ignored_masks(items: Items, *, assistant: bool, pooled: bool) -> None:
    """A list of 0s and 1s under a mask's name chooses tokens. Anything else is a label."""
    table = items.table
    for name in table.column_names:
        marks = _marks(table[name]) if column_key(name) in MASK_NAMES else set()
        if not marks or not marks <= {0, 1}:
            continue
        if "input_ids" not in table.column_names:
            cause = "it goes with input_ids. Give those, or rename the column."
        elif name != "mask":
            cause = "it has another mask too. Remove one."
        elif not assistant and (pooled or 0 in marks):  # a mean would drop a marked first token
            cause = "only --tokens assistant reads it. Pass that, or remove the column."
        else:
            continue
        first = pc.index(pc.is_valid(table[name]), True).as_py()
        raise item_error(items, first, f"its {name} would be ignored, since {cause}")


def _marks(column: pa.ChunkedArray) -> set[Any]:
    """The values in a column's lists, which a CSV file holds as text."""
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        flat = pc.list_flatten(column)
        return set() if pa.types.is_nested(flat.type) else set(flat.unique().to_pylist())
    lists = (x for x in map(parsed, column.to_pylist()) if isinstance(x, list))
    return {x if isinstance(x, int | float) else None for marks in lists for x in marks}
