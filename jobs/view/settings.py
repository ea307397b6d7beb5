"""The options of a store's page."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias, Union

from tailrace.engine.settings import Device
from tailrace.jobs.core.common_settings import StoreModelSettings, StoreOrPath
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count, Layers, Seed, Within
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.lens.settings import TunedLens
from tailrace.jobs.sae.settings import SAESource
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    from tailrace.jobs.probe.direction import Probe

ProbeSource: TypeAlias = Union[Location, "Probe"]


@dataclass(frozen=True, kw_only=True)
class SampleSettings(Settings):
    """Which items of a large store are shown."""

    items: str | int | Iterable[int] | None = None
    """Be sure to show these items, by their numbers from 0, as in 3,7,11 or 4-8."""
    latents: str | int | Iterable[int] | None = None
    """Take the top items of these latents of the one autoencoder, and not of all its latents."""
    label: str | None = None
    """A column from each of whose classes, or both of whose ends, items are taken. By default the
    probe's label, or `label`."""
    max_items: Count = 3000
    """The most items that the page holds."""
    megabytes: Annotated[float, Within(least=1, most=400)] = 20
    """The most that the page may take. The work that is spent on it is in proportion."""
    seed: Seed = 42
    """The seed of the random sample."""


@dataclass(frozen=True)
class ViewSettings(SampleSettings, StoreModelSettings):
    """What the page shows."""

    store: StoreOrPath
    """A store that `capture` or `generate` made: a folder or s3://…"""
    out: Location | None = None
    """The .html file to write. Only an earlier page of `view` is replaced."""
    _: KW_ONLY
    probe: ProbeSource | Sequence[ProbeSource] | None = None
    """A saved probe, or several, to score the items and tokens. By default the scores that a
    capture kept."""
    other_weights: bool = False
    """Allow a probe that was fitted on another model."""
    saes: SAESource | None = None
    """Autoencoders, whose latents are shown. By default those whose codes are stored."""
    results: Location | None = None
    """The folder that `sae encode` was given as its out, if it was given one."""
    layers: Layers | None = None
    """The layers to show: even:10, 3,7,11 or 4-8. By default all that are stored or encoded."""
    sites: str | Sequence[str | int] | None = None
    """Other sites to show, such as blocks.*.attn.hook_z. By default all."""
    lens: Literal["all", "some", "none"] | None = None
    """Which tokens get the logit lens. By default some do, if the store and the model are small
    and the model's files are on this machine."""
    tuned: TunedLens | None = None
    """A tuned lens to show in place of the logit lens."""
    device: Device | None = None
    """Where to encode and to unembed: cpu, cuda or cuda:N. By default a GPU if there is one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tuned is not None:
            if self.lens == "none":
                raise InputError("--lens none would leave out the tuned lens. Give one of them.")
            self.settle("lens", self.lens or "some")
