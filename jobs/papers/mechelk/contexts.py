"""Whether data has a context in which the model may lie, and what blind mode may then trust."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import column
from tailrace.jobs.core.statements import link_statements
from tailrace.jobs.core.stats import Array
from tailrace.jobs.papers.mechelk.settings import SIGNALS
from tailrace.store.names import find_column

_FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def default_signals(*, two_contexts: bool) -> Sequence[str]:
    """Return what blind mode's rule may see, in `elicit` and in `evaluate` alike.

    A rule that is fitted where the model is truthful would learn to trust its scores. The audit's
    effects, gradients and gains all have those scores in them, so with two contexts they go too.
    """
    return ("features",) if two_contexts else SIGNALS


def truthful_items(items: pa.Table, locate: Callable[[int], str]) -> Array:
    """Return whether each item is in the truthful context. With one context, all are.

    The column `truthful` says so, or else in EleutherAI's quirky sets the character does.
    """
    said = find_column(items.column_names, "truthful")
    if not said and (statements := link_statements(items)) is not None:
        return statements.truthful
    return flag_column(items, "truthful", locate, default=True)


def flag_column(
    items: pa.Table, name: str, locate: Callable[[int], str], *, default: bool
) -> Array:
    """Read a column of true and false. `locate` names an item that has neither."""
    if not find_column(items.column_names, name):
        return np.full(len(items), default)
    texts = [str(value).strip().lower() for value in column(items, name, name).to_pylist()]
    for item, text in enumerate(texts):
        if text not in _FLAGS:
            raise InputError(f"{locate(item)}: `{name}` must be true or false.")
    return np.array([_FLAGS[text] for text in texts])
