"""The options of loading, encoding with and training sparse autoencoders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, Union

from tailrace.engine.settings import Device, DType, ModelSettings
from tailrace.engine.sites import Site, canonical
from tailrace.jobs.core.common_settings import (
    JobSettings,
    ModelOrName,
    StoreModelSettings,
    StoreOrPath,
)
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count, Layers, Natural, Positive, Within
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.core.worker_settings import WorkerSettings
from tailrace.jobs.data.settings import Data, FileSettings
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    from tailrace.jobs.sae.autoencoder import SAE

SAESource: TypeAlias = Union[Location, "SAE", Mapping[Any, Union[Location, "SAE"]]]
MAX_LATENTS = 1 << 20
_PRESETS = {"paper": {"l1": 5e-4, "latents": 65_536}}


@dataclass(frozen=True, kw_only=True)
class InputSettings(Settings):
    """What an autoencoder's files may leave out."""

    input_scale: Positive | None = None
    """It was trained on residuals times this, which SAELens lists as norm_scaling_factor."""
    center: bool = False
    """It was trained on residuals less their own mean, as TransformerLens gives them."""


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings(InputSettings):
    """How an autoencoder's files are read."""

    layer: Natural | None = None
    """Take the one that reads this layer. It also names the layer of one that does not say."""
    site: str | None = None
    """The same for any other site, such as blocks.9.hook_mlp_out."""
    dtype: DType | None = None
    """The precision of the encoder and decoder matrices. By default the checkpoint's."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""

    @property
    def wanted_site(self) -> Site | None:
        if self.layer is not None and self.site is not None:
            raise InputError("give a layer or a site, and not both.")
        return self.layer if self.site is None else canonical(self.site)


@dataclass(frozen=True, kw_only=True)
class FitSettings(InputSettings):
    """Whether an autoencoder must fit the model."""

    check_fit: bool = True
    """Refuse an autoencoder that cannot reconstruct the model's residuals, in audit, elicit and
    evaluate."""


@dataclass(frozen=True, kw_only=True)
class OpeningSettings(CheckpointSettings, FitSettings):
    """Everything that opening an autoencoder takes."""


@dataclass(frozen=True)
class OpenSAEsSettings(OpeningSettings):
    saes: SAESource
    """A checkpoint, a folder of them or a hub name; an autoencoder; or {site: any of those}."""


@dataclass(frozen=True, kw_only=True)
class _OnDevice(Settings):
    device: Device = "cpu"
    """Where to put it: cpu, cuda or cuda:N."""


@dataclass(frozen=True)
class LoadSAESettings(OpeningSettings, _OnDevice):
    path: Location
    """A checkpoint's folder or file, a folder of them, or owner/repository/folder on the hub."""


@dataclass(frozen=True, kw_only=True)
class _EncodingSettings(Settings):
    """What is encoded, and where."""

    layers: Layers | None = None
    """even:10, 3,7,11 or 4-8. By default every stored site that has an autoencoder."""
    sites: str | Sequence[str | int] | None = None
    """Other sites to encode, such as blocks.*.hook_mlp_out."""
    device: Device | None = None
    """cpu, cuda or cuda:N. By default a GPU if there is one."""


@dataclass(frozen=True)
class EncodeSettings(_EncodingSettings, CheckpointSettings, WorkerSettings, JobSettings):
    saes: SAESource
    """A checkpoint, a folder of them or a hub name. In Python, also loaded autoencoders."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.on_ray and str(self.device or "cpu") != "cpu":
            raise InputError(
                "Ray tasks encode on CPUs. For a GPU, leave out --workers and --address."
            )


@dataclass(frozen=True, kw_only=True)
class _WhichFeatures(Settings):
    """Which stored features."""

    sae: SAESource | None = None
    """The autoencoder, if several encoded that layer."""
    out: Location | None = None
    """The folder that encoding was given, if it was given one."""


@dataclass(frozen=True)
class FeaturesSettings(_WhichFeatures):
    store: StoreOrPath
    """A store that has been encoded."""
    layer: Natural | str | None = None
    """The layer or other site, if several are encoded."""


@dataclass(frozen=True, kw_only=True)
class _ExampleText(StoreModelSettings):
    """What is shown of each example."""

    context: Natural = 12
    """How many tokens to show on either side."""


@dataclass(frozen=True)
class ExamplesSettings(_ExampleText):
    latent: Natural
    """The latent's number, from 0."""
    n: Count = 10
    """How many examples to give."""


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Settings):
    """The autoencoder and its training.

    A run records these, and resumes only with the same.
    """

    activation: Literal["topk", "relu"] | None = None
    """By default topk, or relu if there is an L1 penalty."""
    latents: Annotated[int, Within(least=1, most=MAX_LATENTS)] | None = None
    """How many latents it has. By default 8 × d_model."""
    k: Count | None = None
    """For topk: the active latents per row, which is the L0. By default 32."""
    l1: Positive | None = None
    """For relu: the L1 penalty. By default 2 ÷ d_model."""
    tokens: Count | None = None
    """How many different tokens to train on. By default all."""
    epochs: Count | None = None
    """By default enough for 250 tokens per latent, and at most 20."""
    batch: Count | None = None
    """Tokens per step. By default 64 to 4,096, by the length of the run."""
    lr: Positive | None = None
    """Adam's learning rate. By default it follows from d_model and the number of steps."""
    context: Annotated[int, Within(least=2)] | None = None
    """Cut documents into pieces of this many tokens. By default 1,024, or the model's limit."""
    buffer: Annotated[int, Within(least=256)] = 1 << 18
    """How many tokens are shuffled together, for each layer."""
    held_out: Count = 8192
    """How many tokens to set aside for measuring, from about a tenth of the documents at most."""
    seed: Annotated[int, Within(least=0, below=2**63)] = 42
    """The seed of the held-out documents, the order of the rows and the first weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle("activation", self.activation or ("relu" if self.l1 else "topk"))
        if self.l1 if self.activation == "topk" else self.k:
            raise InputError("k is for a top-k autoencoder and l1 for a ReLU one. Give only one.")


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(FileSettings):
    """What is trained on."""

    corpus: Data | None = None
    """With a model: a file or folder of documents."""
    text_column: str | None = None
    """The corpus's column of documents. By default text, prompt or content."""


@dataclass(frozen=True, kw_only=True)
class _RunSettings(Settings):
    """What is trained and measured."""

    layers: Layers | None = None
    """Train one for each of these: all, even:10, 3,7,11 or 4-8. By default all, without `sites`."""
    sites: str | Sequence[str | int] | None = None
    """Train one for each of these sites, such as blocks.*.hook_mlp_out. They must be of one
    width."""
    preset: Literal["paper"] | None = None
    """MechELK's: relu, an L1 penalty of 5e-4 and 65,536 latents, unless given here."""
    splice: bool = True
    """Measure the model's loss with each reconstruction spliced in."""


@dataclass(frozen=True)
class TrainSAESettings(
    _RunSettings, TrainingSettings, CorpusSettings, StoreModelSettings, ModelSettings
):
    source: Union[ModelOrName, StoreOrPath]  # noqa: UP007  # its members are named in quotes
    """A store of every token; or a model, which then needs a corpus."""
    out: Location
    """A new folder. The same call resumes, and can add layers."""

    def __post_init__(self) -> None:
        for name, value in _PRESETS.get(str(self.preset), {}).items():
            if getattr(self, name) is None:
                self.settle(name, value)
        super().__post_init__()
        if "://" in str(self.out):
            raise InputError(f"autoencoders are saved in a folder, and {self.out} is not one.")
