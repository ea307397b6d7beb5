"""How many sequences one generation runs at once, and how many tokens its KV pool holds."""

import math
from typing import NamedTuple, Protocol, Self

import torch

from tailrace.engine.decode.generation import Decoding
from tailrace.engine.tree.stage import Stage

# Past these, a token costs no less: the products already run at the multiply rate.
_MOST_ROWS = {"cpu": 128, "cuda": 256}
_MOST_STREAMED_ROWS = 1024  # each step reads the weights from a disk, however few rows it has
_NEW_TOKENS_SHARE = 1 / 4  # of the pool's bytes, where new tokens have slots of their own
_LOGIT_COPIES = 4  # that drawing a token holds at once


class DeviceBudget(Protocol):
    """What is needed of a schedule's `Budget`."""

    @property
    def batch_rows(self) -> int: ...
    @property
    def cache_rows(self) -> int: ...
    @property
    def output_bytes(self) -> int: ...
    @property
    def backward_bytes(self) -> int: ...


class Capacity(NamedTuple):
    """It follows from the whole model, so that every stage of a pipeline finds the same."""

    max_rows: int
    slots: int
    # Slots that only attention's tables have, for new tokens. None if those take the other slots.
    new_slots: int | None

    @classmethod
    def of(cls, stage: Stage, budget: DeviceBudget, decoding: Decoding) -> Self:
        """The pool is as large as the prefix cache. What rows hold takes the outputs' share."""
        checkpoint, float32 = stage.checkpoint, torch.float32.itemsize
        itemsize = float32 if decoding.float32 else stage.dtype.itemsize
        calls = [call for block in checkpoint.mixings.values() for call in block]
        states = sum(math.prod(call.state) for call in calls if call.state)
        read = sum(math.prod(checkpoint.sites.shape(site)) for site in decoding.sites)
        # States are copied as they grow and as a graph is recorded.
        row_bytes = (_LOGIT_COPIES * checkpoint.vocab_size + 2 * states) * float32
        row_bytes += read * min(decoding.max_new_tokens, checkpoint.context) * itemsize
        useful = _MOST_ROWS[stage.device.type] if stage.weights_stay else _MOST_STREAMED_ROWS
        rows = min(decoding.max_rows or useful, budget.batch_rows, budget.output_bytes // row_bytes)
        rows, slots = max(1, int(rows)), budget.cache_rows * stage.dtype.itemsize // itemsize
        if not states:
            return cls(rows, slots, None)
        # A new token goes straight into the states, so it leaves far less than a prompt's does.
        of_attention = sum(call.size for call in calls if call.kind == "attention")
        for_new = int(_NEW_TOKENS_SHARE * slots)
        new_slots = for_new * sum(call.size for call in calls) // max(1, of_attention)
        return cls(rows, slots - for_new, new_slots)
