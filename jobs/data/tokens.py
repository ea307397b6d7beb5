"""The token ids of every item: its prompt, what each choice adds, and a transcript's turns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.core.progress import progress_bar
from tailrace.jobs.data import chat
from tailrace.jobs.data.encoder import Added, Encoder, Ids
from tailrace.jobs.data.prompts import answer_texts
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.sheet import RowError, collector_paused

BATCH_BYTES = 1 << 19  # the tokenizer holds about a hundred bytes a token while it works
TEMPLATE_ROLE = "template"
_TYPES = {
    "prompt": pa.list_(pa.int32()),
    "answers": pa.list_(pa.list_(pa.int32())),
    "role": pa.list_(pa.dictionary(pa.int32(), pa.string())),
    "turn": pa.list_(pa.int32()),
    "mask": pa.list_(pa.bool_()),
}


@dataclass(slots=True)
class _Item:
    """An item on its way to tokens. The fields named in _TYPES become its row."""

    index: int
    text: str
    choices: list[str] | None
    messages: list[chat.Message] | None
    prompt: Ids | None
    mask: list[bool] | None
    answers: Added | None = None
    role: list[str] | None = None
    turn: list[int] | None = None


def tokenize(
    items: pa.Table,
    format: str,
    settings: DataSettings,
    tokenizer: Any,
    *,
    context: int,
    vocab_size: int,
    assistant: bool = False,
    locate: Callable[[int], str] = "item {}".format,
) -> pa.Table:
    """One row an item: `prompt`, and in `answers` the tokens that each choice adds to it.

    Conversations also get a `role` and a `turn` for each token: those of the message whose content
    it is, or "template" and -1. With `assistant`, `mask` marks the tokens to keep.
    `locate` says where an item came from, should it be refused.
    """
    talk = settings.chat or "messages" in items.column_names
    template = chat.dated_template(tokenizer, str(settings.dated().date)) if talk else ""
    names = ["prompt", "answers", *["role", "turn"] * talk, *["mask"] * assistant]
    encoder, answered, tables = Encoder(tokenizer), settings.chat or format != "text", []

    @collector_paused()
    def table_of(part: slice) -> pa.Table:
        batch = _batch(items, part)
        try:
            for item in batch:
                if item.prompt is None and (settings.chat or item.messages):
                    _converse(item, encoder, template, answered=answered)
            _encode(batch, encoder, format)
            for item in batch:
                _check(item, context, vocab_size, assistant)
        except RowError as error:
            [row] = items.slice(item.index, 1).to_pylist()
            prompt = excerpt(row.get("question") or row["prompt"])
            raise InputError(f"{locate(item.index)} ({prompt}): {error}") from None
        return pa.table({n: pa.array([getattr(i, n) for i in batch], _TYPES[n]) for n in names})

    with progress_bar("tokenising", items.num_rows, unit="items") as bar:
        for part in batch_ranges(pc.binary_length(items["prompt"]).to_numpy()):
            tables.append(table_of(part))
            bar.update(len(tables[-1]))
    return pa.concat_tables(tables)


def batch_ranges(lengths: NDArray[np.integer[Any]]) -> Iterator[slice]:
    """Runs of texts, of these lengths in bytes, that the tokenizer can take at once."""
    ends = np.cumsum(lengths.astype(np.int64) + 128)
    starts = np.unique(ends // BATCH_BYTES, return_index=True)[1].tolist()
    return map(slice, starts, [*starts[1:], len(lengths)])


def _batch(items: pa.Table, part: slice) -> list[_Item]:
    names = ["prompt", "choices", "messages", "input_ids", "mask"]
    present = set(items.column_names) - (set() if "input_ids" in items.column_names else {"mask"})
    rows = range(part.start, part.stop)
    columns: list[Any] = [
        items[name][part].to_pylist() if name in present else [None] * len(rows) for name in names
    ]
    return list(map(_Item, rows, *columns))


def _converse(item: _Item, encoder: Encoder, template: str, *, answered: bool) -> None:
    messages = chat.conversation(item.messages, item.text)
    # A finished transcript is left closed unless there are choices to go on with.
    answered &= bool(item.choices) or messages[-1]["role"] != "assistant"
    item.text, spans = chat.render(encoder.tokenizer, template, messages, answered=answered)
    if encoder.backend is None:
        raise RowError("finding the turns needs a tokenizer with a tokenizer.json.")
    encoding = encoder.backend.encode(item.text, add_special_tokens=False)
    turns = chat.token_turns(encoding.offsets, spans, len(item.text)).tolist()
    roles = [message["role"] for message in messages] + [TEMPLATE_ROLE]
    item.prompt, item.turn, item.role = encoding.ids, turns, [roles[turn] for turn in turns]
    item.mask = [role == "assistant" for role in item.role]


def _encode(batch: list[_Item], encoder: Encoder, format: str) -> None:
    plain = [item for item in batch if item.prompt is None]
    for item, ids in zip(plain, encoder.encode([item.text for item in plain], True), strict=True):
        item.prompt = ids
    if format == "text":
        return
    # A chat template writes the special tokens itself.
    for group, special in ((plain, True), ([item for item in batch if item.role], False)):
        texts, prompts = [item.text for item in group], [item.prompt or [] for item in group]
        answers = [_answers(item, format, encoder.tokenizer) for item in group]
        for item, added in zip(group, encoder.added(texts, prompts, answers, special), strict=True):
            item.answers = added


def _answers(item: _Item, format: str, tokenizer: Any) -> Sequence[str]:
    texts = answer_texts(item.choices or [], format)
    if item.role and item.text[-1].isspace():
        # An assistant opens its turn with no space, and says nothing by ending it.
        return [text or tokenizer.eos_token or "" for text in texts]
    return [" " + text for text in texts]


def _check(item: _Item, context: int, vocab_size: int, assistant: bool) -> None:
    if not item.prompt:
        raise RowError("the prompt has no tokens.")
    longest, highest = 0, max(item.prompt)
    for index, ids in enumerate(item.answers or ()):
        if not ids:
            cause = "changes the prompt's own tokens" if ids is None else "adds no token"
            raise RowError(
                f"the answer for {excerpt((item.choices or [])[index])} {cause}, so it cannot be "
                "scored. End the prompt without white space, and use a tokenizer that adds no "
                "end token."
            )
        longest, highest = max(longest, len(ids)), max(highest, *ids)
    if len(item.prompt) + longest > context:
        raise RowError(
            f"it has {len(item.prompt) + longest:,} tokens{' with its answer' * bool(longest)}, "
            f"and the model's context is {context:,}. Shorten it or leave it out."
        )
    if highest >= vocab_size:
        raise RowError(f"token id {highest} is outside the model's vocabulary of {vocab_size:,}.")
    if assistant and not any(item.mask or ()):
        raise RowError(
            "--tokens assistant finds nothing to keep. Give messages with an assistant's turn, "
            "or input_ids with a mask."
        )
