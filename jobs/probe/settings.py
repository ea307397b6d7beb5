"""The options of fitting a probe, of applying one, and of a picture of principal components."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, TypeAlias

from tailrace.jobs.core.common_settings import JobSettings, StoreOrPath
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count, Layers, Natural, Positive, Seed, Share, Within
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.core.worker_settings import WorkerSettings

Pool: TypeAlias = Literal["last", "mean", "none"]
MethodName: TypeAlias = Literal["logistic", "mean_difference", "ttpd", "attention"]
Where: TypeAlias = str | Sequence[str] | Mapping[str, Any]

# The options that only some methods have. With another, they are refused rather than ignored.
_METHODS_WITH = {
    "pca": ("logistic", "ttpd"),
    "C": ("logistic", "ttpd", "attention"),
    "polarity": ("ttpd",),
    "window": ("attention",),
}


@dataclass(frozen=True, kw_only=True)
class FilterSettings(Settings):
    """Which items are used."""

    where: Where | None = None
    """Use only the items that meet conditions such as subject=law, split!=test or difficulty<3.
    In Python, also a dict from a column to its value or a list of values."""


@dataclass(frozen=True, kw_only=True)
class ProbeLabelSettings(Settings):
    """How the label is read."""

    task: Literal["classify", "regress"] | None = None
    """Take the label's values as classes or as a quantity. By default numbers are ridge-regressed
    if any has a fraction or more than 26 differ."""
    positive: Any = None
    """Which of two classes is to be detected. By default the last in sorted order."""


@dataclass(frozen=True, kw_only=True)
class ProbeFitSettings(ProbeLabelSettings, FilterSettings):
    """How the probe is fitted."""

    method: MethodName = "logistic"
    """Logistic regression, the difference of the classes' means, a truth direction that survives
    negation (ttpd), or a probe that learns which tokens to read (attention)."""
    center: bool = False
    """Subtract each store's own mean vector, in fitting and in scoring. It assumes that the
    classes are about equally common in each store."""
    polarity: str | None = None
    """For ttpd: a column whose two values tell affirmative statements from negated ones. By
    default `polarity`, or else whether the name of an item's data file begins with neg_."""
    window: Count = 10
    """For attention: how many consecutive tokens are weighed together. An item's score is that of
    its highest window."""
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
    device: str | None = None
    """Where the solver runs, such as cpu or cuda:1. By default a GPU if there is one, but the
    CPU in Ray tasks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle("pca", self.pca or None)
        for name in self.given(ProbeFitSettings):
            if self.method not in (methods := _METHODS_WITH.get(name, [self.method])) and (
                getattr(self, name) is not None
            ):
                raise InputError(
                    f"the method {self.method} takes no {name}. Leave it out, or use --method "
                    f"{' or '.join(methods)}."
                )
        if self.method not in _METHODS_WITH["pca"]:
            self.settle("pca", None)
        if self.method == "attention" and self.pool not in (None, "none"):
            raise InputError("an attention probe learns its own pooling. Leave out --pool.")


@dataclass(frozen=True, kw_only=True)
class ThresholdSettings(Settings):
    """Where the threshold is put."""

    false_positives: Share = 0.01
    """The share of items like the control store's that the threshold may flag."""


@dataclass(frozen=True)
class ProbeSettings(ProbeFitSettings, ThresholdSettings, WorkerSettings, JobSettings):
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
    concatenate: bool = False
    """Fit one probe on all those layers and sites at once, laid end to end."""
    features: Any = False
    """Read the features that `sae encode` stored, in place of residuals. If a layer has several
    autoencoders' features, give the autoencoders."""
    test: StoreOrPath | Sequence[StoreOrPath] | None = None
    """Fit on all of the store, and score this other one, or each of several."""
    test_where: Where | None = None
    """Score only the test items that meet these conditions, which are written as for `where`."""
    control: StoreOrPath | None = None
    """A store of ordinary items that should not be flagged. The threshold is set on it."""
    test_pool: Literal["last", "mean"] | None = None
    """Score each test or control item's last stored token, or their mean. By default as it was
    fitted."""
    other_weights: bool = False
    """Allow a test or control store from another model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.given(ProbeSettings)
        if isinstance(self.test, list | tuple) and not self.test:
            raise InputError("the list of test stores is empty.")
        of_others = ["other_weights", "test_pool"] if self.control is None else []
        for name in ["test_where", *of_others] if self.test is None else ():
            if name in given:
                flag = name.replace("_", "-")
                raise InputError(f"--{flag} is about the test store. Name one with --test.")
        if self.control is None and "false_positives" in given:
            raise InputError("--false-positives is about the control. Name one with --control.")
        if self.per_head and self.concatenate:
            raise InputError("give --per-head or --concatenate, not both.")
        if self.features:
            self._check_features()

    def _check_features(self) -> None:
        if self.per_head:
            raise InputError("features have no heads. Leave out --per-head.")
        if self.center:
            raise InputError("centred features would no longer be sparse. Leave out --center.")
        if self.pca not in (None, ProbeFitSettings.pca):
            raise InputError("a probe on features has no PCA. Leave out --pca.")
        self.settle("pca", None)


@dataclass(frozen=True)
class ScoreSettings(FilterSettings, WorkerSettings, JobSettings):
    """How the probe reads the store."""

    _: KW_ONLY
    pool: Literal["last", "mean"] | None = None
    """Score each item's last stored token, or their mean. By default as the probe was fitted."""
    features: Any = None
    """For a probe on features: the autoencoders, if a layer has several ones' features."""
    other_weights: bool = False
    """Allow a store from another model."""


@dataclass(frozen=True, kw_only=True)
class ApplySettings(ScoreSettings):
    """How the probe is applied."""

    per_token: bool = False
    """Give the details a row for each stored token: row, item, position and score."""
    group: str | None = None
    """A column whose equal values are resampled together. By default the probe's own."""


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings(ThresholdSettings, ScoreSettings):
    """How a probe's threshold is set on a control store."""


@dataclass(frozen=True)
class PCASettings(FilterSettings):
    """What to draw."""

    store: StoreOrPath
    """A store that `capture` made, or several."""
    layer: int | str
    """The layer, or another stored site."""
    _: KW_ONLY
    color: str | None = None
    """The column that colours the points. By default `label`, if there is one."""
    components: Annotated[int, Within(least=2)] = 2
    """How many components to find. The picture shows the first two."""
    center: bool = False
    """Subtract each store's own mean vector first."""
    pool: Literal["last", "mean"] | None = None
    """Of an item's stored tokens, take the last or their mean. By default their mean."""
