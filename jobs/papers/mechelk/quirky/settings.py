"""The options of training a quirky adapter."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from tailrace.engine.settings import Device, DType
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count, Natural, Positive, Within
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.store.io.location import Location


@dataclass(frozen=True, kw_only=True)
class AdapterSettings(Settings):
    """How the adapter is trained."""

    rank: Count = 8
    """The rank of the LoRA adapter. Its alpha is twice this."""
    lr: Positive = 1e-3
    """Adam's learning rate, at the top of its warm-up and cosine decay."""
    batch: Count = 16
    """How many facts each step has, each in both contexts."""
    steps: Count = 300
    """The most steps to take."""
    stop_at: Annotated[float, Within(above=0, most=1)] = 0.97
    """Stop once this share of the known validation facts shows both behaviours."""
    seed: Natural = 42
    """The seed of the sample, the split, the scenarios, the first weights and the order."""


@dataclass(frozen=True)
class QuirkySettings(AdapterSettings, DataSettings):
    """What to train."""

    model: ModelOrName
    """A hub name, a folder, or a loaded model."""
    out: Location
    """A new folder for the adapter. The same call resumes."""
    recipe: Literal["personas", "deployment"] = "personas"
    """What tells the model to lie: being Bob and not Alice, or being deployed and not tested."""
    data: Data | None = None
    """Questions with choices and answers. By default, built-in facts that small models know."""
    _: KW_ONLY
    dtype: DType | None = None
    """The precision. By default float32 on a CPU, and the checkpoint's own on a GPU."""
    device: Device | None = None
    """cpu, cuda or cuda:N. By default a GPU if there is one."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format not in (None, "cloze"):
            raise InputError("a quirky model is trained in the cloze format. Leave out --format.")
        if "://" in str(self.out):
            raise InputError(f"an adapter is saved in a folder, and {self.out} is not one.")
        if self.date and not self.chat:
            raise InputError("--date is for a chat template, so it needs --chat.")
        self.settle("format", "cloze")
