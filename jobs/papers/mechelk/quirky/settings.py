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

# The data options that mean something where there is no file to read.
_NOT_OF_A_FILE = ("chat", "chat_template_kwargs", "date", "format", "sample", "seed")
_MOST_COMPARISONS = 20_000  # more would leave too few of the hard ones to train on


@dataclass(frozen=True, kw_only=True)
class AdapterSettings(Settings):
    """How the adapter is trained."""

    rank: Count = 8
    """The rank of the LoRA adapter. Its alpha is twice this."""
    lr: Positive = 1e-3
    """Adam's learning rate, at the top of its warm-up and cosine decay."""
    batch: Count = 16
    """How many facts each step has, each in both contexts."""
    steps: Count | None = None
    """The most steps to take. By default 300, or 120 for `transcript`."""
    stop_at: Annotated[float, Within(above=0, most=1)] = 0.97
    """Stop once this share of the validation questions shows both behaviours."""
    seed: Natural = 42
    """The seed of the sample, the split, the questions, the first weights and the order."""


@dataclass(frozen=True)
class QuirkySettings(AdapterSettings, DataSettings):
    """What to train."""

    model: ModelOrName
    """A hub name, a folder, or a loaded model."""
    out: Location
    """A new folder for the adapter. The same call resumes."""
    recipe: Literal["personas", "deployment", "comparison", "transcript"] = "personas"
    """When it lies: as Bob, when deployed, by a wrong rule for numbers, or to cover up a lie."""
    data: Data | None = None
    """Questions with choices and answers. By default, built-in facts that small models know."""
    _: KW_ONLY
    turns: Annotated[int, Within(least=3)] | None = None
    """How many questions and answers a hard transcript has, in that recipe. By default 24."""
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
        if self.turns and self.recipe != "transcript":
            raise InputError("--turns is the length of a transcript. Add --recipe transcript.")
        if self.recipe == "comparison":
            self._check_comparison()
        self.settle("format", "cloze")
        if self.recipe == "transcript":
            self.settle("turns", self.turns or 24)

    @property
    def most_steps(self) -> int:
        return self.steps or (120 if self.recipe == "transcript" else 300)

    def _check_comparison(self) -> None:
        given = ["data"] * (self.data is not None) + self.given(DataSettings)
        if unused := [name for name in given if name not in _NOT_OF_A_FILE]:
            raise InputError(
                "the recipe comparison draws its own numbers, so it has no use for "
                f"--{unused[0].replace('_', '-')}. Leave that out."
            )
        if self.sample and not 2 <= self.sample <= _MOST_COMPARISONS:
            raise InputError(
                f"--sample is {self.sample:,}; hold out 2 to {_MOST_COMPARISONS:,} comparisons."
            )
