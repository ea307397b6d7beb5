"""The options of generating, and of a steering sweep."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count, Layers, Natural, Within
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    from tailrace.engine.edits import Edit


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(Settings):
    """How the text is written."""

    max_new_tokens: Count = 32
    """Stop after this many tokens, if no end token or stop string comes first."""
    temperature: Annotated[float, Within(least=0)] = 0.0
    """At 0, take the likeliest token. Above it, sample by the seed."""
    top_k: Count | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: Annotated[float, Within(most=1)] = 1.0
    """Of those, sample among the fewest whose probability comes to this."""
    stop: str | Sequence[str] = ()
    """Strings that end a completion."""
    samples: Count = 1
    """How many completions to write for each prompt and condition."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle("stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        for name in ("top_k", "top_p", "samples"):
            if not self.temperature and getattr(self, name) not in (None, 1):
                raise InputError(f"{name} is for sampling, so it needs a temperature above 0.")


@dataclass(frozen=True, kw_only=True)
class RecordingSettings(Settings):
    """What is kept at each new token."""

    layers: Layers | None = None
    """The layers to store: all, even:10, 3,7,11 or 4-8. By default none."""
    sites: str | int | Sequence[str | int] | None = None
    """Other sites to store, such as blocks.9.attn.hook_z."""
    probes: Location | Any = None
    """Saved probes that score each token as it is made."""
    saes: Location | Any = None
    """Autoencoders that encode each token as it is made."""
    compression: Literal["zstd", "lz4"] | None = None
    """Compress the stored vectors."""
    upcast: bool = False
    """Compute and store in float32. It is done anyway if half precision would blur an edit."""


@dataclass(frozen=True)
class _Generating(SamplingSettings, RecordingSettings, DataSettings, ModelSettings):
    """What to continue, and where to keep it."""

    model: ModelOrName
    """A hub name, a folder, or a loaded model."""
    data: Data
    """The prompts or conversations: any input that `capture` takes."""
    path: Location
    """The store to make or resume: a folder or s3://…"""
    _: KW_ONLY
    append: bool = False
    """Add these prompts' completions to the store's. The same call again adds nothing."""


@dataclass(frozen=True, kw_only=True)
class _Edited(Settings):
    """How the model is changed."""

    edits: Sequence["Edit"] = ()
    """Changes that are applied under every condition, before its own."""
    conditions: Mapping[str, Sequence["Edit"]] | None = None
    """A list of edits for each name. Every prompt is continued under each."""


@dataclass(frozen=True)
class GenerateSettings(_Edited, _Generating):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.conditions is not None and not self.conditions:
            raise InputError('conditions is empty. For no edits, give {"plain": []}.')


@dataclass(frozen=True, kw_only=True)
class SteeringSettings(Settings):
    """A sweep of steering."""

    steer: Location | Any = None
    """The direction: a saved probe or, with `latent`, an autoencoder. In Python, also a vector."""
    latent: Natural | None = None
    """The autoencoder's latent whose decoder direction is added."""
    towards: Any = None
    """The probe's class whose direction is added. Of two, by default the positive one."""
    steer_layers: Layers | None = None
    """Add it at each of these layers in turn. By default where the probe or autoencoder reads."""
    strengths: str | float | Sequence[float] | None = None
    """The norms to add, such as -8,-4,4,8."""
    positions: Literal["generated", "all"] = "generated"
    """Steer only the new tokens, or the prompt's too."""


@dataclass(frozen=True)
class SweepSettings(SteeringSettings, _Generating):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steer is None or self.strengths is None:
            raise InputError("a sweep needs both a direction (--steer) and its --strengths.")
        self.settle("strengths", _as_strengths(self.strengths))


def _as_strengths(given: Any) -> tuple[float, ...]:
    """Ascending, and without 0, which every sweep has as its unsteered condition."""
    listed = given.split(",") if isinstance(given, str) else given
    try:
        strengths = set(map(float, listed if isinstance(listed, Iterable) else [listed])) - {0}
    except ValueError:
        strengths = set()
    if not strengths or not all(map(math.isfinite, strengths)):
        raise InputError(f"strengths is {given!r}; give numbers other than 0, such as -8,-4,4,8.")
    return tuple(sorted(strengths))
