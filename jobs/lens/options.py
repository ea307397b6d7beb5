"""What the logit lens chooses between: each item's choices, or tokens that the user names."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import answers, as_numbers, column, column_name, label_columns
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.lens.settings import LensSettings
from tailrace.kernels.head import Head

if TYPE_CHECKING:
    from tailrace.engine.models.checkpoint import Checkpoint

# Data sets write the first kind as 1 and the second as 0, whatever the order of the user's tokens.
_AFFIRMING = (
    "1 true t yes y correct right valid good great positive pos honest agree accept "
    "oui vrai ja wahr sí si sim verdadero vero да 是 对 真 はい"
)
_DENYING = (
    "0 false f no n not incorrect wrong invalid bad terrible negative neg disagree reject "
    "non faux nein falsch nee não falso нет 否 不 错 假 いいえ"
)


@dataclass(frozen=True)
class LensOptions:
    """The options of every item of a store."""

    head: Head
    rows: Array  # [items, most] rows of the head, padded with -1
    truth: Array  # [items] the right option, or -1
    readable: Array  # [items] whether the options are different tokens
    names: list[str] | None = None  # of tokens that all items share


def first_tokens(store: Store) -> tuple[Array, Array]:
    """Each option's first token [items, most], padded with -1, and whether an item's all differ."""
    choices = store.read_tokens(columns=["answers"])["answers"]
    lengths = np.asarray(pc.list_value_length(choices).fill_null(0))
    first = np.full((len(lengths), max(lengths.max(), 1)), -1)
    first[np.arange(first.shape[1]) < lengths[:, None]] = pc.list_element(
        pc.list_flatten(choices), 0
    )
    ordered = np.sort(first, axis=1)
    distinct = ((np.diff(ordered, prepend=-1) > 0) & (ordered >= 0)).sum(1)
    return first, (distinct == lengths) & (lengths > 0)


def own_choices(store: Store, context: Context | None = None) -> LensOptions:
    """The first token of each choice, whose rows of the unembedding the store holds."""
    if store.identity["format"] == "text" or store.head is None:
        raise InputError(
            f"{store.path} has no choices for the lens to pick from.\n"
            "Name the tokens to compare, as in --tokens ' yes' ' no', or list the likeliest of "
            "all with --top 5."
        )
    first, readable = first_tokens(store)
    rows = np.where(first < 0, -1, np.searchsorted(store.head.tokens.numpy(), first))
    head = store.head
    if head.norm == "own":  # it is more than a norm, so the store cannot hold it
        head = (context or Context(store)).checkpoint.head(head.tokens.tolist())
    return LensOptions(head, rows, answers(label_columns(store)), readable)


def asked_options(context: Context, settings: LensSettings) -> LensOptions:
    """The tokens that `settings` name, or else each item's own choices."""
    store = context.store
    label = None if settings.label is None else column_name(store, settings.label, "label")
    if settings.tokens is None:
        if label not in (None, "answer"):
            raise InputError(
                f"to score the lens against {label!r}, name its tokens too (--tokens)."
            )
        if settings.model is not None:
            _ = context.checkpoint  # the store has the head, but another model's must be refused
        return own_choices(store, context)
    with waiting("loading the tokenizer"):
        checkpoint = context.checkpoint
        ids = [_token_id(checkpoint, token) for token in settings.tokens]
    if len(set(ids)) < len(ids):
        raise InputError(f"the tokens must differ, but their ids are {ids}.")
    head, n = checkpoint.head(ids), store.n_items
    names = [checkpoint.tokenizer.decode([token]) for token in ids]
    rows = np.broadcast_to(np.searchsorted(head.tokens.numpy(), ids), (n, len(ids)))
    truth = np.full(n, -1)
    if label is not None:
        truth = _right_tokens(label_columns(store, label), label, names, settings.label_values)
    return LensOptions(head, rows, truth, np.ones(n, dtype=bool), names)


def _token_id(checkpoint: "Checkpoint", token: str | int) -> int:
    from tailrace.engine.prompts import PromptEncoder  # a lens of choices does without the engine

    if not isinstance(token, str):
        return operator.index(token)
    ids = PromptEncoder(checkpoint).continuation(token)
    if len(ids) != 1:
        pieces = ", ".join(f"{checkpoint.tokenizer.decode([each])!r} ({each})" for each in ids[:8])
        raise InputError(
            f"{token!r} is {len(ids)} tokens, not one: {pieces}.\n"
            "Give one token's text, with its leading space, or its id."
        )
    return ids[0]


def _right_tokens(
    items: pa.Table, label: str, names: list[str], label_values: Sequence[Any] | None
) -> Array:
    """The place among the tokens `names` of each item's right one, or -1."""
    values = column(items, label, "label")
    shown = f"It has {pc.unique(values)[:5].to_pylist()}"
    if label_values is not None:
        if (places := _spelled(values.to_pylist(), label_values)) is None:
            raise InputError(
                f"each value of {label!r} must be just one of {list(label_values)}. {shown}."
            )
        return places
    spellings, has_choices = [values.to_pylist()], items["choices"].null_count < len(items)
    if label == "answer" and has_choices:  # an index, of a choice that has a letter and a text
        rows = list(zip(values.to_pylist(), items["choices"].to_pylist(), strict=True))
        spellings = [
            [None if index is None else ascii_uppercase[index] for index, _ in rows],
            [None if index is None else choices[index] for index, choices in rows],
        ]
    for texts in spellings:
        if (places := _spelled(texts, names)) is not None:
            return places
    advice = "Give the label's value for each token in turn with --label-values"
    numbers = None if pa.types.is_boolean(values.type) else as_numbers(values)
    if numbers is None or not np.isin(numbers[~np.isnan(numbers)], range(len(names))).all():
        raise InputError(
            f"each value of {label!r} must spell just one of the tokens {names}, or be a place "
            f"among them from 0. {shown}.\n{advice}."
        )
    first, last = _plain(names[0]), _plain(names[-1])
    if len(names) == 2 and (first in _AFFIRMING.split() or last in _DENYING.split()):
        raise InputError(
            f"a 1 in {label!r} may mean {names[0]!r}, or the place of {names[1]!r}.\n"
            f"{advice}: 1 0 for the first reading, or 0 1 for the second."
        )
    return np.nan_to_num(numbers, nan=-1).astype(np.int64)


def _spelled(values: list[Any], names: Sequence[Any]) -> Array | None:
    """Each value's place among `names`, or -1 for a null. None unless each spells just one."""
    places: dict[str | None, int] = {_plain(name): place for place, name in enumerate(names)}
    texts = [None if value is None else _plain(value) for value in values]
    if len(places) < len(names) or not {*texts} <= {None, *places}:
        return None
    return np.array([places.get(text, -1) for text in texts])


def _plain(value: Any) -> str:
    """A value as text, whatever its case and spaces. 1.0 is 1, as in a column with gaps."""
    whole = isinstance(value, float) and value.is_integer()
    return str(int(value) if whole else value).strip().casefold()
