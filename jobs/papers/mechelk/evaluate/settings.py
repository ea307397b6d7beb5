"""The options of an evaluation."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Union

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count, Layers, Natural, Share
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.jobs.papers.mechelk.settings import MechELKSettings, names_among
from tailrace.jobs.sae.settings import SAESource
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    from tailrace.jobs.methods.task import Method

CONTROLS = {"shuffled": "shuffled answers", "random": "random weights"}


@dataclass(frozen=True, kw_only=True)
class SplitSettings(Settings):
    """How the items are split."""

    seed: Natural = 42
    """The seed of the first split, of the sample and of shuffled choices."""
    seeds: Count = 5
    """How many splits to draw, with seeds that count up from that one. Their spread shows the noise
    of fitting, so fewer give wider intervals, and one names no winner."""
    training: Share = 0.8
    """The share of the items that probes are fitted on. The rest are tested."""
    calibration: Share = 0.1
    """The share of all the items that calibrates MechELK and CCS, taken from the training side."""
    group: str | None = None
    """Keep the items that have one value in this column on one side of each split."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.calibration > self.training:
            raise InputError(
                f"training is {self.training} and calibration {self.calibration}. The calibration "
                "items are training items, so calibration is no more than training."
            )


@dataclass(frozen=True)
class EvaluateSettings(SplitSettings, MechELKSettings, DataSettings, ModelSettings):
    """What to compare."""

    model: ModelOrName | Sequence[ModelOrName]
    """A hub name or a folder. In Python, also a loaded model, or a list of models."""
    data: Data
    """Questions with choices and answers, a folder from `quirky`, or several of either."""
    out: Location
    """The folder for the report. The same call resumes."""
    _: KW_ONLY
    saes: SAESource | Sequence[SAESource] | None = None
    """The sparse autoencoders of each model. Without them, only the other methods run."""
    methods: str | Sequence[Union[str, "Method"]] | None = None
    """The methods to compare, such as probe,ccs,mechelk. By default all that can run."""
    layers: Layers = "even:10"
    """The layers that the baselines read."""
    sae_layers: Layers | None = None
    """The layers that MechELK, patching and the probe on features use. By default, those that have
    an autoencoder."""
    difficulty: bool = True
    """Fit on easy items and test on hard ones, if the data has two contexts and a column
    `difficulty`."""
    controls: str | Sequence[str] | None = None
    """Repeat every method with shuffled answers, with random weights, with both (shuffled,random)
    or with none. By default both are run, on the quick methods and on the one that leads."""
    analyses: bool = True
    """Run MechELK's ablations and sweeps, and count what the audit's verdict detects."""
    overwrite: bool = False
    """Replace another report in that folder. Its stores are reused."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format not in (None, "cloze") or self.backend == "vllm":
            raise InputError(
                "evaluate steers the model, and needs --format cloze and --backend native."
            )
        if self.saes is None and self.sae_layers is not None:
            raise InputError("sae_layers says which autoencoders to use. Give --saes.")
        self.settle("format", "cloze")
        if self.controls == "none":
            self.settle("controls", [])
        elif self.controls is not None:
            self.settle("controls", names_among(self.controls, list(CONTROLS), "a control"))

    @property
    def chosen_controls(self) -> Sequence[str]:
        return list(CONTROLS) if self.controls is None else self.controls

    @property
    def mechelk(self) -> MechELKSettings:
        return self.part(MechELKSettings, layers=self.sae_layers)
