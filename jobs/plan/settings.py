"""The options of `plan`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.capture.settings import KeepSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.option_types import Count, Positive
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.store.io.location import Location


@dataclass(frozen=True)
class PlanSettings(KeepSettings, DataSettings, ModelSettings):
    model: ModelOrName
    """A hub name, a folder, or a loaded model."""
    data: Data
    """A file, a folder, mmlu, truthfulqa or facts. In Python, also a list or a table."""
    _: KW_ONLY
    gpus: Count | None = None
    """Plan for this many GPUs of `memory` each (80GiB), and not for the devices that are here."""
    tflops: Positive | None = None
    """One device's matrix-multiply rate. By default it is measured here, or taken as an A100's."""
    saes: Location | Any | None = None
    """Also count these autoencoders, which `audit` and `elicit` load on demand."""
