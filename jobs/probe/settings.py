"""The options of fitting a probe, and of applying one."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, TypeAlias

from tailrace.jobs.core.common_settings import JobSettings, StoreOrPath
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Layers, Natural, Positive, Seed, Within
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.core.worker_settings import WorkerSettings

Pool: TypeAlias = Literal["last", "mean", "none"]


@dataclass(frozen=True, kw_only=True)
class ProbeLabelSettings(Settings):
    """How the label is read."""

    task: Literal["classify", "regress"] | None = None
    """Take the label's values as classes or as a quantity. By default numbers are ridge-regressed
    if any has a fraction or more than 26 differ."""
    positive: Any = None
    """Which of two classes is to be detected. By default the last in sorted order."""


@dataclass(frozen=True, kw_only=True)
class ProbeFitSettings(ProbeLabelSettings):
    """How the probe is fitted."""

    group: str | None = None
    """A column whose equal values make items related, as copies and equal `fact`s always are.
    Related items stay in one fold, and are resampled together."""
    pool: Pool | None = None
    """Of an item's stored tokens, fit on the last, on their mean, or on each (none). By default
    last for the answer, and otherwise none."""
    pca: Natural | Literal[False] | None = 256
    """The number of principal components to keep, or 0 for no PCA."""
    C: Positive = 1.0
    """The inverse of the L2 penalty."""
    folds: Annotated[int, Within(least=2)] = 5
    """The number of folds of the cross-validation."""
    seed: Seed = 42
    """The seed of the folds and of the shuffled labels."""
    shuffled: bool = False
    """Also fit a control on shuffled labels."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle("pca", self.pca or None)


@dataclass(frozen=True)
class ProbeSettings(ProbeFitSettings, WorkerSettings, JobSettings):
    """What to probe."""

    label: str | None = None
    """The column to predict. By default the right answer, or `label` if there are no answers."""
    _: KW_ONLY
    layers: Layers | None = None
    """The layers to read: even:10, 3,7,11 or 4-8. By default all that are stored."""
    sites: str | Sequence[str | int] | None = None
    """Other stored sites to read, such as blocks.*.attn.hook_z. Heads are laid end to end."""
    per_head: bool = False
    """Fit a probe on each head of those sites."""
    features: Any = False
    """Read the features that `sae encode` stored, in place of residuals. If a layer has several
    autoencoders' features, give the autoencoders."""
    test: StoreOrPath | None = None
    """Fit on all of the store, and score this other one."""
    test_pool: Literal["last", "mean"] | None = None
    """Score each test item's last stored token, or their mean. By default as it was fitted."""
    other_weights: bool = False
    """Allow a test store from another model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.test is None and (self.other_weights or self.test_pool):
            name = "--other-weights" if self.other_weights else "--test-pool"
            raise InputError(f"{name} is about the test store. Name one with --test.")
        if self.test is not None and self.shuffled:
            raise InputError("the shuffled control is for cross-validation. Leave out --test.")
        if self.features:
            if self.per_head:
                raise InputError("features have no heads. Leave out --per-head.")
            if self.pca not in (None, ProbeFitSettings.pca):
                raise InputError("a probe on features has no PCA. Leave out --pca.")
            self.settle("pca", None)


@dataclass(frozen=True)
class ApplySettings(WorkerSettings, JobSettings):
    """How the probe is applied."""

    _: KW_ONLY
    pool: Literal["last", "mean"] | None = None
    """Score each item's last stored token, or their mean. By default as the probe was fitted."""
    per_token: bool = False
    """Give the details a row for each stored token: row, item, position and score."""
    group: str | None = None
    """A column whose equal values are resampled together. By default the probe's own."""
    features: Any = None
    """For a probe on features: the autoencoders, if a layer has several ones' features."""
    other_weights: bool = False
    """Allow a store from another model."""
