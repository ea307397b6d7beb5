"""How a block's tokens reach each other: only through the `Mixer` that it is run with.

All else in a block works on one row at a time, so its rows may be any tokens in any order. Whoever
runs the block knows which they are, and says so with `with mixing(mixer):`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from torch import Tensor

from tailrace.engine.errors import ModelError
from tailrace.kernels.attention_call import AttentionCall, Reach
from tailrace.kernels.recurrence import RecurrenceRule, Update

# Keywords that a model passes down to every function, and that decide none of their values.
_IDLE_KEYWORDS = {
    "cache_position",
    "logits_to_keep",
    "num_items_in_batch",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_embeddings",
    "position_ids",
    "return_dict",
    "use_cache",
}


class Mixer(ABC):
    """Mixes the rows of one run of one block, which may call it any number of times."""

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
        """Attention's output [rows, heads, d_value]. Each input is [rows, its heads, its width]."""

    @abstractmethod
    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A causal convolution of each channel of `x` [rows, channels], by [channels, width]."""

    @abstractmethod
    def recur(self, query: Tensor, update: Update, rule: RecurrenceRule) -> Tensor:
        """A recurrence's output [rows, heads, d_value], for `query` [rows, key_heads, d_key]."""


_current: ContextVar[Mixer] = ContextVar("mixer")


@contextmanager
def mixing(mixer: Mixer) -> Iterator[None]:
    """While inside, the blocks that this thread runs mix their rows with `mixer`."""
    token = _current.set(mixer)
    try:
        yield
    finally:
        _current.reset(token)


def current_mixer() -> Mixer:
    return _current.get()


def refuse_dropped(who: str, keywords: Mapping[str, Any]) -> None:
    """Refuse whatever `who` was asked for, among `keywords`, and would not compute."""
    given = [name for name, value in keywords.items() if value is not None]
    if dropped := [name for name in given if name not in _IDLE_KEYWORDS]:
        raise ModelError(
            f"{who} is asked for {' and '.join(dropped)}, which the token tree does not compute."
        )


class Mixing(NamedTuple):
    """One of a block's calls to its mixer."""

    kind: Literal["attention", "convolution", "recurrence"]
    shape: tuple[int, ...]  # of what a token leaves in the KV cache
    state: tuple[int, ...] = ()  # of all that a sequence's next token needs, if that is bounded
    heads: int = 0
    d_value: int = 0
    reach: Reach = Reach()
    rule: RecurrenceRule | None = None

    @property
    def size(self) -> int:
        """How many numbers a token leaves in the KV cache."""
        return math.prod(self.shape)


class Survey(Mixer):
    """Records a block's calls, and gives zeros. It works on the meta device too."""

    def __init__(self) -> None:
        self.calls: list[Mixing] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
        (rows, heads, d_key), d_value = query.shape, value.shape[2]
        shape = key.shape[1], d_key + d_value
        self.calls.append(Mixing("attention", shape, (), heads, d_value, call.reach))
        return value.new_zeros(rows, heads, d_value)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        channels, width = weight.shape
        self.calls.append(Mixing("convolution", (channels,), (width - 1, channels)))
        return x.new_zeros(x.shape)

    def recur(self, query: Tensor, update: Update, rule: RecurrenceRule) -> Tensor:
        shape, state = (sum(rule.widths),), rule.state_shape
        self.calls.append(Mixing("recurrence", shape, state, rule.heads, rule.d_value, rule=rule))
        return update.value.new_zeros(update.value.shape)
