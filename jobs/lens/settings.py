"""The options of the logit lens, and of training a tuned lens."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, Union

from tailrace.engine.settings import Device
from tailrace.jobs.core.common_settings import JobSettings, StoreModelSettings, StoreOrPath
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count, Layers, Natural, Positive, Within
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.core.worker_settings import WorkerSettings

if TYPE_CHECKING:
    from tailrace.jobs.core.result import Result

TunedLens: TypeAlias = Union[StoreOrPath, "Result"]


@dataclass(frozen=True, kw_only=True)
class HeadSettings(Settings):
    """Which layers go through the model's head, and where."""

    layers: Layers | None = None
    """The layers to read: even:10, 3,7,11 or 4-8. By default all that are stored."""
    device: Device | None = None
    """cpu, cuda or cuda:N. By default the current GPU if there is one, and in Ray tasks the CPU."""


@dataclass(frozen=True)
class LensSettings(HeadSettings, StoreModelSettings, WorkerSettings, JobSettings):
    """What the lens chooses between."""

    _: KW_ONLY
    top: Count | None = None
    """List this many of the whole vocabulary's likeliest tokens at each stored token, in place of
    comparing choices."""
    items: str | int | Iterable[int] | None = None
    """With top: the items to read, by their numbers from 0, as in 3,7,11 or 4-8. By default all."""
    tokens: Sequence[str | int] | None = None
    """Compare these tokens, as in ' yes' ' no', in place of each item's choices. In Python they
    may also be ids."""
    label: str | None = None
    """The column that names the right one of those tokens: by its text, or by its place from 0."""
    label_values: Sequence[Any] | None = None
    """The label's value for each token in turn, such as 1 0 for ' True' ' False'."""
    group: str | None = None
    """A column whose equal values are resampled together, as copies and equal `fact`s are."""
    tuned: TunedLens | None = None
    """A tuned lens: what `train_lens` returned, its path, or the store that it was given."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top is None and self.items is not None:
            raise InputError("--items is for the lens over the whole vocabulary. Give --top too.")
        if self.top is not None and (self.tokens is not None or self.label is not None):
            raise InputError("--top reads the whole vocabulary. Leave out --tokens and --label.")
        if self.tokens is not None and not len(self.tokens):
            raise InputError("tokens is empty; use a list of texts or ids, such as ' yes' ' no'.")
        if self.label_values is not None and (
            self.label is None or self.tokens is None or len(self.tokens) != len(self.label_values)
        ):
            raise InputError("--label-values needs --label, and one value for each of --tokens.")


@dataclass(frozen=True, kw_only=True)
class TranslatorSettings(Settings):
    """How each layer's affine map is trained."""

    steps: Natural = 100
    """The number of Adam steps for a layer, of 256 tokens each."""
    learning_rate: Positive = 0.2
    """It is divided by d_model, and falls evenly to zero."""
    vocabulary: Annotated[int, Within(least=2)] = 2048
    """About how many tokens of the vocabulary are sampled for each step."""
    held_out_rows: Count = 1024
    """The number of held-out tokens on which the KL divergence is measured."""
    seed: Natural = 42
    """The seed of the split, the batches and the sampled vocabulary."""


@dataclass(frozen=True)
class TrainLensSettings(
    TranslatorSettings, HeadSettings, StoreModelSettings, WorkerSettings, JobSettings
):
    """What a tuned lens is trained on."""
