"""The settings of a MechELK query."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

from tailrace.engine.model import LOAD_KEYWORDS
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.keywords import check_keywords, field_names, whole_number
from tailrace.jobs.core.option_types import Layers

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {
        "k": 20,
        "cks": "central",
        "metric": "prob",
        "epsilon": 0.1,
        "threshold": 0.15,
        "strength": 1.2,
        "scale": "raw",
    }
}
_ALLOWED = {
    "cks": ("exact", "central"),
    "metric": ("logprob", "prob", "choice"),
    "scale": ("norm", "raw"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords that `audit` and `elicit` share. See docs/mechelk.md."""

    layers: Layers | None = None  # where ℓ* may be: by default, wherever there is an autoencoder
    n_layers: int = 1  # how many of the best layers are steered at once
    k: int = 20
    cks: str = "exact"
    metric: str = "logprob"
    epsilon: float = 0.1
    threshold: float | None = None  # None: calibrated by `elicit`, and the default in `audit`
    strength: float | None = None
    scale: str = "norm"

    def __post_init__(self) -> None:
        for name, allowed in _ALLOWED.items():
            require_one_of(name, getattr(self, name), allowed)
        for name in ("k", "n_layers"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        for name in ("epsilon", "threshold", "strength"):
            if (value := getattr(self, name)) is None and name != "epsilon":
                continue
            if not isinstance(value, Real) or math.isnan(value):
                raise InputError(f"{name} is {value!r}; use a number.")
            object.__setattr__(self, name, float(value))
        if not 0 < self.epsilon < math.inf or math.isinf(self.strength or 0):
            raise InputError("epsilon must be above 0, and it and strength must be finite.")

    @classmethod
    def split(cls, options: Mapping[str, Any], job: str) -> tuple[Self, dict[str, Any]]:
        """A job's keywords, as these settings and those of `load`. They override a `preset`."""
        check_keywords(job, options, [*field_names(cls), "preset", *LOAD_KEYWORDS])
        given = {name: value for name, value in options.items() if value is not None}
        preset = given.pop("preset", None)
        if preset is not None:
            require_one_of("preset", preset, tuple(PRESETS))
        own = {name: given.pop(name) for name in field_names(cls) if name in given}
        return cls(**PRESETS.get(preset, {}) | own), given


def load_keywords(options: Mapping[str, Any], job: str) -> dict[str, Any]:
    check_keywords(job, options, LOAD_KEYWORDS)
    return dict(options)


def require_one_of(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise InputError(f"{name} is {value!r}; use one of {', '.join(allowed)}.")
