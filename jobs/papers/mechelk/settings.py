"""The options of MechELK's jobs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self, TypeAlias

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core import settings as core
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.keywords import check_keywords, field_names
from tailrace.jobs.core.option_types import Count, Layers, Positive, Within

CksMethod: TypeAlias = Literal["exact", "central"]
Metric: TypeAlias = Literal["logprob", "prob", "choice"]
Finite: TypeAlias = Annotated[float, Within(above=-math.inf, below=math.inf)]

EPSILON = 0.1
_DEFAULTS = {"cks": "exact", "metric": "logprob", "scale": "norm"}
_PAPER = {"cks": "central", "metric": "prob", "scale": "raw", "threshold": 0.15, "strength": 1.2}


@dataclass(frozen=True, kw_only=True)
class MechELKSettings(core.Settings):
    """How MechELK locates, verifies and steers."""

    layers: Layers | None = None
    """The layers that may be steered. By default, those that have an autoencoder."""
    n_layers: Count = 1
    """Steer this many of the best layers at once, each with its own features."""
    k: Count = 20
    """How many candidate features are verified at a layer."""
    cks: CksMethod | None = None
    """How a feature's causal knowledge score is found: by the exact gradient (the default), or by
    a central difference."""
    metric: Metric | None = None
    """What is differentiated: the answer's logprob (the default), its prob, or choice, its
    log-softmax over the choices."""
    epsilon: Positive = EPSILON
    """The step of the central difference."""
    threshold: float | None = None
    """A feature is verified if its score is above this. By default it is calibrated, or 0 for a
    single query."""
    strength: Finite | None = None
    """How far to steer. By default it is calibrated, or 1 for a single query."""
    scale: Literal["norm", "raw"] | None = None
    """With norm (the default), the edit's norm is the strength times the residual's. With raw, the
    edit is the strength times the direction."""
    preset: Literal["paper"] | None = None
    """Use the paper's constants for the options that are not given: central, prob, raw, a
    threshold of 0.15 and a strength of 1.2."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (_PAPER if self.preset else _DEFAULTS).items():
            if getattr(self, name) is None:
                self.settle(name, value)
        if self.cks == "exact" and self.epsilon != EPSILON:
            raise InputError(
                "epsilon is the step of the central difference, and the exact gradient has none. "
                "Leave it out, or ask for central."
            )

    @classmethod
    def split(cls, options: Mapping[str, Any], job: str) -> tuple[Self, dict[str, Any]]:
        check_keywords(job, options, field_names(cls, ModelSettings))
        given = {name: value for name, value in options.items() if value is not None}
        own = {name: given.pop(name) for name in field_names(cls) if name in given}
        return cls(**own), given


Settings = MechELKSettings
PRESETS: dict[str, dict[str, Any]] = {"paper": {"k": 20, "epsilon": EPSILON, **_PAPER}}


def load_keywords(options: Mapping[str, Any], job: str) -> dict[str, Any]:
    check_keywords(job, options, [field.name for field in fields(ModelSettings)])
    return dict(options)


def require_one_of(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise InputError(f"{name} is {value!r}; use one of {', '.join(allowed)}.")
