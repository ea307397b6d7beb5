"""A table of the items' token ids: each prompt, what its choices add, and a transcript's turns."""

from collections.abc import Iterator, Mapping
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
from tailrace.jobs.data.prompts import answer_texts
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.sheet import parsed
from tailrace.store.names import column_key

_TYPES = {
    "prompt": pa.list_(pa.int32()),
    "answers": pa.list_(pa.list_(pa.int32())),
    "role": pa.list_(pa.dictionary(pa.int32(), pa.string())),
    "turn": pa.list_(pa.int32()),
    "mask": pa.list_(pa.bool_()),
}
_BESIDE_MESSAGES = ("system", "tools", "chat_template_kwargs")


def encoder_of(options: Mapping[str, Any], checkpoint: Checkpoint) -> PromptEncoder:
    """The encoder for a store's provenance, or for the fields of some data settings."""
    return PromptEncoder(
        checkpoint,
        chat=bool(options.get("chat")),
        date=options.get("date"),
        chat_template_kwargs=options.get("chat_template_kwargs"),
    )


def tokenize_items(
    items: Items,
    checkpoint: Checkpoint,
    settings: DataSettings,
    *,
    assistant: bool = False,
    pooled: bool = False,
) -> pa.Table:
    """One row for each item: `prompt`, and in `answers` the tokens that each choice adds to it.

    Conversations also get a `role` and a `turn` for each token. With `assistant`, `mask` marks the
    tokens to keep: the assistant's, or those that an item's own mask marks. `pooled` says that
    their mean is to be kept.
    """
    _refuse_ignored_masks(items, assistant=assistant, pooled=pooled)
    encoder = encoder_of(vars(settings), checkpoint)
    has_turns = settings.chat or "messages" in items.table.column_names
    sources = items.table.select(_source_columns(items.table, settings, has_turns))
    tables = []
    with progress_bar("tokenising", len(sources), unit="items") as bar:
        for part in _batch_ranges(pc.binary_length(sources["prompt"]).to_numpy()):
            rows = sources[part].to_pylist()
            try:
                encoded = _encode(encoder, rows, items.format)
                columns: dict[str, list[Any]] = {
                    "prompt": [each.ids for each in encoded],
                    "answers": [each.answers or None for each in encoded],
                }
                if has_turns:
                    # A plain text among conversations has nulls, so that all line up with the ids.
                    columns["role"] = [x.roles or [None] * len(x.ids) for x in encoded]
                    columns["turn"] = [x.turns or [None] * len(x.ids) for x in encoded]
                if assistant:
                    columns["mask"] = list(map(_mask, range(len(rows)), rows, encoded))
            except PromptError as error:
                raise item_error(items, part.start + error.index, error.cause) from None
            tables.append(pa.table({k: pa.array(v, _TYPES[k]) for k, v in columns.items()}))
            bar.update(len(rows))
    return pa.concat_tables(tables)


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


def _encode(encoder: PromptEncoder, rows: list[dict[str, Any]], format: str) -> list[Encoded]:
    prompts = [_prompt(row, encoder.chat) for row in rows]
    if format == "text":
        return encoder.encode(prompts)
    return encoder.encode_choices(prompts, [answer_texts(row["choices"], format) for row in rows])


def _prompt(row: dict[str, Any], chat: bool) -> Prompt:
    prompt: Prompt = row.get("input_ids") or row["prompt"]
    beside = {name: row[name] for name in _BESIDE_MESSAGES if row.get(name)}
    if isinstance(prompt, str) and (row.get("messages") or (chat and beside)):
        return {"messages": row.get("messages") or [{"role": "user", "content": prompt}], **beside}
    return prompt


def _mask(index: int, row: dict[str, Any], encoded: Encoded) -> list[bool]:
    mask = row.get("mask") or [role == "assistant" for role in encoded.roles or ()]
    if not any(mask):
        raise PromptError(
            index,
            "--tokens assistant finds nothing to keep. Give messages with an assistant's turn, "
            "or input_ids with a mask.",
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
