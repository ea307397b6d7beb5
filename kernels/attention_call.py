"""What a block asks of one attention call. Every route computes its output from this."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Positions = TypeVar("Positions", np.ndarray, Tensor)

UNLIMITED = 2**31 - 1


@dataclass(frozen=True)
class Reach:
    """How far back a query sees."""

    window: int | None = None  # this many positions, its own included
    chunk: int | None = None  # back to the last position that is a multiple of this

    @property
    def most(self) -> int:
        """The most positions that any query sees."""
        return min(self.window or UNLIMITED, self.chunk or UNLIMITED)

    def first(self, positions: Positions) -> Positions:
        """The first position that a query at each of `positions` sees."""
        behind = positions % self.chunk if self.chunk else positions
        first: Positions = positions - behind.clip(max=self.most - 1)
        return first


class AttentionCall(NamedTuple):
    """All that decides an attention's output, besides its queries, keys and values."""

    scale: float
    softcap: float | None = None  # a scaled logit x becomes softcap * tanh(x / softcap)
    sinks: Tensor | None = None  # [heads]: one more logit in each softmax, whose value is zero
    reach: Reach = Reach()

    def weights(self, query: Tensor, key: Tensor, bias: Tensor) -> Tensor:
        """The softmax's float32 weights [..., heads, queries, keys].

        `query` is [..., heads, queries, d_key] and `key` [..., kv_heads, keys, d_key]. `bias` is 0
        where a key is visible and -inf elsewhere.
        """
        grouped = query.unflatten(-3, (key.shape[-3], -1)).flatten(-3, -2)
        logits: Tensor = (grouped @ key.mT).float().view(*query.shape[:-1], -1) * self.scale
        if self.softcap is not None:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        logits = logits + bias
        if self.sinks is None:
            return logits.softmax(-1)
        return logits.softmax(-1) * self.share(logits.logsumexp(-1))[..., None]

    def share(self, log_sum: Tensor) -> Tensor:
        """The weight that the sinks leave, given the keys' logsumexp [..., heads, queries]."""
        assert self.sinks is not None
        return torch.sigmoid(log_sum - self.sinks.float()[:, None])
