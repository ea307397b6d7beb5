"""The options of `study`, `compare` and `report`."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import TypeAlias

from tailrace.engine.settings import Device, ModelSettings
from tailrace.jobs.capture.settings import KeepSettings
from tailrace.jobs.core.common_settings import ModelOrName, StoreOrPath
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count, Layers
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.core.worker_settings import WorkerSettings
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.jobs.lens.settings import TunedLens
from tailrace.store.io.location import Location

Models: TypeAlias = ModelOrName | Sequence[ModelOrName]
Stores: TypeAlias = StoreOrPath | Sequence[StoreOrPath]


@dataclass(frozen=True, kw_only=True)
class AnalysisSettings(Settings):
    """The readouts and the report."""

    group: str | None = None
    """A column whose equal values make items related, as copies and equal `fact`s always are.
    Related items stay in one fold of the probes, and are resampled together."""
    overwrite: bool = False
    """Replace another study's report in the folder."""

    def __post_init__(self) -> None:
        for field in fields(self):  # what an iterator gives is needed again for each model
            if isinstance(value := getattr(self, field.name), Iterator):
                self.settle(field.name, list(value))
        super().__post_init__()


@dataclass(frozen=True)
class StudySettings(AnalysisSettings, KeepSettings, DataSettings, ModelSettings, WorkerSettings):
    """The two models."""

    base: Models
    """The base model: a hub name or a folder. In Python, a list gives several pairs."""
    tuned: Models
    """Its tuned version, or a list as long as that of the base models."""
    data: Data
    """A file, a folder, mmlu, truthfulqa or facts. In Python, also a list or a table."""
    out: Location
    """The folder for the stores and the report. The same call resumes."""
    _: KW_ONLY
    layers: Layers = "even:10"
    """The layers to store. The last is always added, since it gives the model's own answers."""
    base_revision: str | None = None
    """A branch, tag or commit of the base model on the hub."""
    tuned_revision: str | None = None
    """The same for the tuned model."""
    revision: str | None = None
    """This is refused, since there are two models: give `base_revision` or `tuned_revision`."""
    adapter: Location | None = None
    """A LoRA adapter for the tuned model: a folder or a hub name."""
    tuned_lens: Data | None = None
    """Also train a tuned lens for each model, on this plain text."""
    lens_sample: Count | None = None
    """Use this many items of that text."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.revision is not None:
            raise InputError("say whose revision it is: --base-revision or --tuned-revision.")
        if self.lens_sample is not None and self.tuned_lens is None:
            raise InputError("--lens-sample needs --tuned-lens, the text to draw it from.")


@dataclass(frozen=True)
class CompareSettings(AnalysisSettings, WorkerSettings):
    """The two stores."""

    base: Stores
    """The base model's store, with the last layer. In Python, a list gives several pairs."""
    tuned: Stores
    """The tuned model's store of the same items, or a list as long as that of the base stores."""
    out: Location
    """The folder for the report."""
    _: KW_ONLY
    layers: Layers | None = None
    """The layers to read: even:10, 3,7,11 or 4-8. By default all that are stored."""
    lenses: Sequence[TunedLens] | None = None
    """A tuned lens for each store: base, tuned, and so on for further pairs."""
    results: Location | None = None
    """Save the readouts in this folder, and not in the stores."""
    device: Device | None = None
    """Where the lens and probes run: cpu, cuda or cuda:N. By default the current GPU, if any."""


@dataclass(frozen=True)
class ReportSettings(Settings):
    """The studies."""

    predictions: Location | Sequence[Location]
    """A study's folder or its predictions.parquet. Several give one report of all their pairs."""
    out: Location | None = None
    """The folder for the report. With one study, by default its own."""
    _: KW_ONLY
    overwrite: bool = False
    """Replace another study's report in that folder."""
