"""Donor prompts from a column of a store's items, each written as its item's own prompt was."""

from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.engine.model import Model
from tailrace.engine.request import Ints
from tailrace.jobs.capture.rows import Sequences
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import column_name
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.items import Items
from tailrace.jobs.data.prompts import PATTERNS, fill_pattern
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import tokenize_items
from tailrace.jobs.patching.queries import StoredQueries

_SLOT = "\0the question\0"  # stands for an item's text, to show what its pattern puts round it
_EXAMPLE_END = "\n\n"


def donor_prompts(model: Model, queries: StoredQueries, column: str, items: Ints) -> list[Ints]:
    """Return each donor's token ids, in its item's pattern, few-shot examples and conversation."""
    store = queries.store
    table = store.items.take(items)
    own = _tokenize(model, store, table, items)
    for ids, item in zip(own, items.tolist(), strict=True):
        if not np.array_equal(ids, queries.rows.prompts[item]):
            raise InputError(
                f"item {item} of {store.path} has other token ids than its prompt gets now, so a "
                "donor would differ from it in more than its text.\nCapture the items again."
            )
    name = column_name(table, column, "donor")
    rows, frames = table.to_pylist(), _frames(store, table)
    for item, row, frame in zip(items.tolist(), rows, frames, strict=True):
        try:
            row |= _as_donor(row, row[name], frame, store.provenance["shots"])
        except InputError as error:
            raise InputError(f"item {item}, column {name!r}: {error}") from None
    return _tokenize(model, store, pa.Table.from_pylist(rows, table.schema), items)


def _tokenize(model: Model, store: Store, table: pa.Table, items: Ints) -> list[Ints]:
    recorded: dict[str, Any] = dict(store.provenance)
    names = ("template", "chat", "chat_template_kwargs", "date")
    settings = DataSettings(**{name: recorded[name] for name in names if name in recorded})
    located = Items(table, store.identity["format"], lambda index: f"item {items[index]}")
    prompts = Sequences(tokenize_items(located, model.checkpoint, settings)).prompts
    return [prompts[index] for index in range(len(table))]


def _frames(store: Store, table: pa.Table) -> list[str]:
    """Return each item's pattern, filled with everything but its own text."""
    template = store.provenance["template"]
    frames = fill_pattern(
        table, template or PATTERNS[store.identity["format"]], [_SLOT] * len(table)
    )
    if template:
        if _SLOT not in frames[0]:
            raise InputError(
                f"the template of {store.path} has no {{question}} for a donor to fill. "
                "Write out both prompts, and give them to the model with --pairs."
            )
        return frames
    # With no template, an item that had a prompt of its own got no pattern.
    asked = (
        table["question"].to_pylist() if "question" in table.column_names else [None] * len(table)
    )
    return [
        frame if question and prompt.endswith(frame.replace(_SLOT, question)) else _SLOT
        for frame, question, prompt in zip(frames, asked, table["prompt"].to_pylist(), strict=True)
    ]


def _as_donor(row: dict[str, Any], donor: Any, frame: str, shots: int) -> dict[str, Any]:
    """Return the columns that change when `donor` takes the place of an item's own text."""
    if isinstance(donor, float):
        raise InputError(f"it was read as the number {donor}. Capture that column as text.")
    if row.get("messages") and isinstance(donor, list):
        return {"messages": donor}
    if not isinstance(donor, str | int) or donor == "":
        raise InputError("it has no text.")
    text = str(donor)
    if messages := row.get("messages"):
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "user"]
        if not turns:
            raise InputError("its item has no user's turn to replace. Give the donor as messages.")
        messages[turns[-1]]["content"] = text
        return {"messages": messages}
    examples = _examples(row, frame, shots)
    text = text.removeprefix(examples)
    before, after = frame.partition(_SLOT)[0], frame.rpartition(_SLOT)[2]
    # A donor that is written out may list other choices, so only the outer lines are compared.
    cue = after.rpartition("\n")[2]
    is_written_out = bool(before or cue) and text.startswith(before) and text.endswith(cue)
    return {"prompt": examples + (text if is_written_out else frame.replace(_SLOT, text))}


def _examples(row: dict[str, Any], frame: str, shots: int) -> str:
    """Return what stands before the item's own prompt: few-shot examples, and a set's passage."""
    prompt: str = row["prompt"]
    own = row.get("question") and frame.replace(_SLOT, row["question"])
    if own and (shots or frame != _SLOT) and prompt.endswith(own):
        return prompt.removesuffix(own)
    if not shots:
        return ""
    paragraphs = prompt.split(_EXAMPLE_END)
    per_prompt = frame.count(_EXAMPLE_END) + 1
    if len(paragraphs) != (shots + 1) * per_prompt:
        raise InputError(
            "blank lines hide where its few-shot examples end. "
            "Write out both prompts, and give them to the model with --pairs."
        )
    return _EXAMPLE_END.join(paragraphs[:-per_prompt]) + _EXAMPLE_END
