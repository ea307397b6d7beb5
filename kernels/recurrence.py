"""A gated linear recurrence: the gated delta net's, and Mamba-2's.

Each head has a float32 state S [d_key, d_value]. A token does this to it, and then reads it:

    S *= exp(log_decay)
    S += rate * key ⊗ (value - key @ S)     # without the delta rule, rate * key ⊗ value
    output = scale * query @ S

`step` does that for one token. `RecurrenceTile` does the same for many rows at once, by matrix
products (Yang et al. 2024, arXiv 2412.06464). Its rows may branch, since only a mask says which
come first.
"""

from typing import NamedTuple

import torch
from torch import Tensor

NORM_EPS = 1e-6
# A smaller decay changes no float32 sum, and would give denormal numbers, which a CPU is slow at.
_LEAST_LOG_DECAY = -40.0


class Update(NamedTuple):
    """What each token writes to the state."""

    key: Tensor  # [..., key_heads, d_key]; consecutive heads share one
    value: Tensor  # [..., heads, d_value]
    rate: Tensor  # [..., heads]
    log_decay: Tensor  # [..., heads], float32, and at most 0


class RecurrenceRule(NamedTuple):
    """A recurrence's sizes, and its variant."""

    heads: int
    key_heads: int
    d_key: int
    d_value: int
    delta: bool  # whether a token subtracts what the state holds for its key already
    normalises: bool  # whether queries and keys are given a norm of 1
    scale: float

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.d_key, self.d_value

    @property
    def widths(self) -> list[int]:
        """Those of a packed row's parts."""
        return [self.key_heads * self.d_key, self.heads * self.d_value, *[self.heads] * 3]

    def pack(self, update: Update) -> Tensor:
        """One row for each token, in the values' precision."""
        key, value, rate, log_decay = update
        # In two parts, since a decay that is rounded to half precision drifts over many tokens.
        # The bound keeps it within float16.
        log_decay = log_decay.clamp(min=2 * _LEAST_LOG_DECAY)
        rounded = log_decay.to(value.dtype)
        parts = key.flatten(1), value.flatten(1), rate, rounded, log_decay - rounded
        return torch.cat([part.to(value.dtype) for part in parts], 1)

    def unpack(self, rows: Tensor) -> Update:
        """The float32 update of packed `rows` [..., width]."""
        key, value, rate, rounded, rest = rows.float().split(self.widths, -1)
        key, value = key.unflatten(-1, (self.key_heads, -1)), value.unflatten(-1, (self.heads, -1))
        return Update(key, value, rate, rounded + rest)

    def normalised(self, x: Tensor, scale: float = 1.0) -> Tensor:
        """Queries or keys [..., d_key] as the recurrence takes them, in float32, times `scale`."""
        x = x.float()
        if not self.normalises:
            return x if scale == 1 else x * scale
        norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return x * (scale * torch.rsqrt(norms.square() + NORM_EPS))


def step(state: Tensor, query: Tensor, update: Update, rule: RecurrenceRule) -> Tensor:
    """Take one token of each sequence. `state` [sequences, *rule.state_shape] is changed in place.

    `query` is [sequences, key_heads, d_key], and the output [sequences, heads, d_value].
    """
    group = rule.heads // rule.key_heads
    both = rule.normalised(torch.stack([query, update.key], 2)).repeat_interleave(group, 1)
    (q, k), decay = both.unbind(2), update.log_decay.float().exp()[..., None]
    # The state is what takes the time, so it is read once, for the query and the key together.
    read, held = (both @ state).mul_(decay[..., None]).unbind(2)
    written = (update.value - held if rule.delta else update.value.float()) * update.rate[..., None]
    state.mul_(decay[..., None]).addcmul_(k[..., None], written[..., None, :])
    out = read + (q * k).sum(-1, keepdim=True) * written
    return (out * rule.scale).to(update.value.dtype)


class RecurrenceTile:
    """Several tiles of rows, each of which follows one state.

    `rows` is [tiles, size, width], packed. `visible` [tiles, size, size] is 1 where the second row
    is the first or an ancestor of it, and 0 elsewhere. `before` is [tiles, *rule.state_shape], or
    None at the start of a sequence. Inside, tensors are [tiles, key_heads, group, size, ...].
    """

    def __init__(
        self, rows: Tensor, visible: Tensor, before: Tensor | None, rule: RecurrenceRule
    ) -> None:
        self.rule, update = rule, rule.unpack(rows)
        self.before = None if before is None else before.unflatten(1, (rule.key_heads, -1))
        self.key = rule.normalised(self._by_head(update.key).contiguous())
        # In float64, since two long sums are subtracted.
        summed = self._by_head(visible.double() @ update.log_decay.double()).contiguous()
        between = (summed[..., :, None] - summed[..., None, :]).float()
        self.decay = between.clamp_(_LEAST_LOG_DECAY, 0).exp_() * visible[:, None, None]
        self.decay_of_state = summed.float().clamp(min=_LEAST_LOG_DECAY).exp()[..., None]
        self.written = self._written(self._by_head(update.value), self._by_head(update.rate))

    def outputs(self, query: Tensor) -> Tensor:
        """Each row's output [tiles, heads, size, d_value], for [tiles, size, key_heads, d_key]."""
        q = self.rule.normalised(self._by_head(query).contiguous(), self.rule.scale)
        out: Tensor = ((q @ self.key.mT) * self.decay) @ self.written
        if self.before is not None:
            out.addcmul_(q @ self.before, self.decay_of_state)
        return out.flatten(1, 2)

    def states(self, tiles: Tensor, rows: Tensor) -> Tensor:
        """The states [len(rows), *rule.state_shape] after these `rows` of these `tiles`."""
        decayed = self.written.index_select(0, tiles) * self.decay[tiles, :, :, rows][..., None]
        after = self.key.index_select(0, tiles).mT @ decayed
        if self.before is not None:
            decay = self.decay_of_state[tiles, :, :, rows][..., None]
            after.addcmul_(self.before.index_select(0, tiles), decay)
        return after.flatten(1, 2)

    def _written(self, value: Tensor, rate: Tensor) -> Tensor:
        """What each row adds to the state, once multiplied by its key."""
        rate = rate.contiguous()[..., None]
        if self.rule.delta and self.before is not None:
            value = torch.addcmul(value, self.key @ self.before, self.decay_of_state, value=-1)
        written = (rate * value).contiguous()
        if not self.rule.delta:
            return written
        # A row subtracts what its ancestors wrote, and they come before it: a triangular system.
        overlaps = (self.decay * rate).mul_(self.key @ self.key.mT)
        solved = torch.linalg.solve_triangular(
            overlaps.mT, written.mT, upper=True, left=False, unitriangular=True
        )  # transposed, since BLAS takes columns
        return solved.mT  # type: ignore[no-any-return]

    def _by_head(self, x: Tensor) -> Tensor:
        """From [tiles, size, heads or key_heads, ...]."""
        return torch.unflatten(x, 2, (self.rule.key_heads, -1)).movedim(1, 3)
