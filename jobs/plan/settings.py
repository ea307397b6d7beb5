"""The options of `plan`."""

from dataclasses import KW_ONLY, dataclass

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.capture.settings import ContentSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count, Positive
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.jobs.sae.settings import SAESource


@dataclass(frozen=True)
class PlanSettings(ContentSettings, DataSettings, ModelSettings):
    """What to plan for."""

    model: ModelOrName
    """A hub name, a folder, or a loaded model."""
    data: Data
    """A file, a folder, mmlu, truthfulqa or facts. In Python, also a list or a table."""
    _: KW_ONLY
    gpus: Count | None = None
    """Plan for this many GPUs of `memory` each (80GiB), and not for the devices that are here."""
    tflops: Positive | None = None
    """One device's matrix-multiply rate. By default it is measured here, or taken as an A100's."""
    saes: SAESource | None = None
    """Also count these autoencoders, which `audit` and `elicit` load on demand."""
    download: bool = False
    """Also download the weights, so that the capture can run where there is no network."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpus is not None and (self.address or str(self.device or "cuda") != "cuda"):
            raise InputError("--gpus plans for other hardware. Leave out --device and --address.")
        if self.gpus is not None:
            self.settle("device", None)  # this machine need have no GPU
