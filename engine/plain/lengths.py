"""Which sequences may share a batch without changing each other's values."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class LengthGroups:
    """Some models compute with the length of the batch, so padding must keep to a prompt's group.

    `longrope` has one set of rotary factors up to a length and another past it. `dynamic` scaling
    has other factors for each length past its trained one.
    """

    switches: tuple[int, ...] = ()  # ascending: a new group begins past each
    exact_above: float = math.inf  # each length past this is a group of its own

    @classmethod
    def of(cls, config: Any, *, pads: bool = True) -> Self:
        """For a text config. A model that padding would change has a group for every length."""
        switches, exact_above = set(), math.inf if pads else 0
        for rotary in _rotary_settings(getattr(config, "rope_parameters", None)):
            if rotary["rope_type"] == "longrope":
                switches.add(int(rotary["original_max_position_embeddings"]))
            elif "dynamic" in rotary["rope_type"]:
                exact_above = min(exact_above, config.max_position_embeddings)
        return cls(switches=tuple(sorted(switches)), exact_above=exact_above)

    def group(self, length: int) -> int:
        """A number that is equal for lengths that may be padded to each other.

        It is 0 for the shortest, which are the only ones that may also be cut short.
        """
        return -length if length > self.exact_above else bisect_left(self.switches, length)


def _rotary_settings(parameters: Any) -> Iterator[dict[str, Any]]:
    """They are the model's own, or there is one for each type of block."""
    if isinstance(parameters, dict):
        if parameters.get("rope_type"):
            yield parameters
        for value in parameters.values():
            yield from _rotary_settings(value)
