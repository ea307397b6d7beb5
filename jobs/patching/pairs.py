"""A prompt with the donor that it is patched from, and a set of such pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tailrace.engine.request import Ints
from tailrace.kernels.hashing import array_digest


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptPair:
    """A prompt and its donor, as token ids. Where it is ablated, a prompt is its own donor."""

    prompt: Ints
    donor: Ints
    answers: Sequence[Ints]  # the right one, and the wrong one if the metric has a use for it
    positions: Ints  # in the prompt, ascending
    sources: Ints  # for each, the donor's position

    @property
    def n_shared(self) -> int:
        """How many tokens the two prompts share before they first differ."""
        length = min(len(self.prompt), len(self.donor))
        return int(np.cumprod(self.prompt[:length] == self.donor[:length]).sum())


class PairSet(NamedTuple):
    """The pairs to patch. Each field has an entry for each."""

    pairs: list[PromptPair]
    items: Ints  # their numbers, ascending
    clusters: Ints  # equal for related pairs, which intervals resample together

    def of_items(self, items: Sequence[int]) -> list[PromptPair]:
        """Return the pairs that have these numbers."""
        return [self.pairs[index] for index in np.searchsorted(self.items, items)]

    def digest(self) -> str:
        """Return a hash of every token and position, for the key of cached results."""
        parts = [(p.prompt, p.donor, p.positions, p.sources, *p.answers) for p in self.pairs]
        arrays = [array for own in parts for array in own]
        return array_digest(self.items, np.array(list(map(len, arrays))), *arrays)
