"""What a study needs of its items and its stores."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import FACT, column
from tailrace.jobs.core.option_types import listed
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.columns import TYPES
from tailrace.store.names import find_column


def interleave(base: Any, tuned: Any) -> list[Any]:
    """Base, tuned, base, tuned and so on, from two values or two lists."""
    bases, tuneds = listed(base), listed(tuned)
    if len(bases) != len(tuneds) or not bases:
        raise InputError(
            f"there are {len(bases)} base and {len(tuneds)} tuned; give them in pairs."
        )
    return [each for pair in zip(bases, tuneds, strict=True) for each in pair]


def check_study(format: str, items: pa.Table, tokens: object, pool: str | None) -> None:
    """Refuse anything but answered questions with choices, read at the prompt's last token."""
    others = ", ".join(name for name in items.column_names if name not in TYPES) or "none"
    if format == "text":
        raise InputError(
            "a study needs questions with choices, in letters or cloze format. Name them with "
            f"--choices-columns (other columns: {others}).\n"
            "For text with labels, use `capture` and then `probe`."
        )
    if items["answer"].null_count == len(items):
        raise InputError(
            "a study needs the right answers, and no column has them. Name it with "
            f"--answer-column (other columns: {others})."
        )
    if pool or tokens not in ("last", "all"):
        raise InputError("a study reads the prompt's last token. Leave out --pool and --tokens.")


def check_inner_layer(layers: Sequence[int], depth: int) -> None:
    if min(layers) == depth:
        raise InputError("a study needs a layer before the last. Use --layers even:10, say.")


def check_unseen(seen: Array) -> None:
    """Refuse if any question was `seen` in the text that a tuned lens is trained on."""
    if seen.any():
        raise InputError(
            f"{seen.sum():,} of the questions, such as item {seen.argmax()}, are in the tuned "
            "lens's text, which would flatter it. Train it on other text."
        )


def check_same_items(base: Store, tuned: Store, group: str | None) -> None:
    """Refuse stores whose items, or what makes them related, differ."""

    def refuse(difference: str) -> InputError:
        return InputError(
            f"{base.path} and {tuned.path} cannot be compared: {difference}.\n"
            "Capture both from the same data, with the same format, sample and seed."
        )

    if base.n_items != tuned.n_items:
        raise refuse(f"they have {base.n_items:,} and {tuned.n_items:,} items")
    if base.identity["format"] != tuned.identity["format"]:
        raise refuse(f"their formats are {base.identity['format']} and {tuned.identity['format']}")
    for name in ("choices", "prompt", "answer", FACT, *([group] if group else [])):
        if name in TYPES and base.items[name].equals(tuned.items[name]):
            continue
        ours, theirs = (_values(store.items, name) for store in (base, tuned))
        if ours == theirs:
            continue
        if ours is None or theirs is None:
            raise refuse(f"only one has the column {name!r}")
        item = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b)
        reordered = name == "choices" and sorted(ours[item] or []) == sorted(theirs[item] or [])
        raise refuse(f"item {item} differs in its {'order of choices' if reordered else name}")


def _values(items: pa.Table, name: str) -> list[Any] | None:
    if not find_column(items.column_names, name):
        return None
    return list((items[name] if name in TYPES else column(items, name, "group")).to_pylist())
