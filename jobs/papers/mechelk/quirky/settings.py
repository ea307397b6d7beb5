"""The settings of training a quirky adapter."""

import math
from dataclasses import dataclass

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.keywords import positive_number, whole_number
from tailrace.jobs.papers.mechelk.quirky.recipes import RECIPES

_WARM_UP = 10  # steps


@dataclass(frozen=True, kw_only=True)
class QuirkySettings:
    recipe: str = "personas"
    rank: int = 8
    lr: float = 1e-3
    batch: int = 16  # facts a step, each in both contexts
    steps: int = 300  # at most
    stop_at: float = 0.97  # the share of known validation facts that must show both behaviours

    def __post_init__(self) -> None:
        if self.recipe not in RECIPES:
            raise InputError(f"recipe is {self.recipe!r}; use {' or '.join(RECIPES)}.")
        for name in ("rank", "batch", "steps"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        for name in ("lr", "stop_at"):
            positive_number(name, getattr(self, name))
            object.__setattr__(self, name, float(getattr(self, name)))  # so that 1 is 1.0
        if self.stop_at > 1:
            raise InputError(f"stop_at is {self.stop_at}; it is a share, such as 0.97.")

    def lr_at(self, step: int) -> float:
        """A short ramp, then a cosine down to zero at the last step."""
        ramp = min(1, (step + 1) / _WARM_UP)
        return self.lr * ramp * (1 + math.cos(math.pi * step / self.steps)) / 2
