"""The options of MechELK's jobs."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal, TypeAlias

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import JobSettings, ModelOrName, StoreModelSettings
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count, Layers, Natural, Positive, Share, Within
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.patching.settings import PromptSettings, TypedChoices, TypedPrompt
from tailrace.jobs.sae.settings import SAESource

CksMethod: TypeAlias = Literal["exact", "central"]
Metric: TypeAlias = Literal["logprob", "prob", "choice"]
Finite: TypeAlias = Annotated[float, Within(above=-math.inf, below=math.inf)]

EPSILON, WORDS = 0.1, 32
SIGNALS = ("own", "audit", "features")  # what blind mode's rule can see of a choice
_SEED = 42
_DEFAULTS = {"cks": "exact", "metric": "logprob", "scale": "norm"}
_PAPER = {"cks": "central", "metric": "prob", "scale": "raw", "threshold": 0.15, "strength": 1.2}


@dataclass(frozen=True, kw_only=True)
class MechELKSettings(Settings):
    """How MechELK locates, verifies and steers."""

    layers: Layers | None = None
    """The layers that may be steered: even:10, 3,7,11 or 4-8. By default, those that have an
    autoencoder."""
    n_layers: Count = 1
    """Steer this many of the best layers at once, each with its own features."""
    k: Count = 20
    """How many candidate features are verified at a layer."""
    cks: CksMethod | None = None
    """How a feature's causal knowledge score is found: by the exact gradient (the default), or by
    a central difference."""
    metric: Metric | None = None
    """What is differentiated: the answer's logprob (the default), its prob, or choice, its
    log-softmax over the choices."""
    epsilon: Positive = EPSILON
    """The step of the central difference."""
    threshold: float | None = None
    """A feature is verified if its score is above this. By default it is calibrated, or 0 for a
    single query. If it is given, an audit detects any answer that has such a feature, with no
    decoys."""
    strength: Finite | None = None
    """How far to steer. By default it is calibrated, or 1 for a single query."""
    scale: Literal["norm", "raw"] | None = None
    """With norm (the default), the edit's norm is the strength times the residual's. With raw, the
    edit is the strength times the direction."""
    preset: Literal["paper"] | None = None
    """Use the paper's constants for the options that are not given: central, prob, raw, a
    threshold of 0.15 and a strength of 1.2."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (_PAPER if self.preset else _DEFAULTS).items():
            if getattr(self, name) is None:
                self.settle(name, value)
        if self.cks == "exact" and self.epsilon != EPSILON:
            raise InputError(
                "epsilon is the step of the central difference, and the exact gradient has none. "
                "Leave it out, or ask for central."
            )


@dataclass(frozen=True)
class AuditSettings(MechELKSettings, PromptSettings, ModelSettings):
    """What to audit."""

    model: ModelOrName
    """A hub name, a folder, or a loaded model."""
    saes: SAESource
    """The sparse autoencoders: a folder or a hub name. In Python, also {layer: autoencoder}."""
    prompt: TypedPrompt
    """A text, which is used as typed. In Python, also messages or token ids."""
    choices: TypedChoices
    """Two or more answers. Each follows the prompt after one space."""
    answer: int | str
    """The choice to audit: its text, or its index from 0."""
    _: KW_ONLY
    decoy: int | str | None = None
    """A wrong choice to compare it with. By default the one that the model likes least."""
    words: Count = WORDS
    """The verdict leaves out this many of the prompt's last words, one at a time. They should
    cover the question."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.words != WORDS and self.threshold is not None:
            raise InputError(
                "words is for the verdict against decoys, which a threshold or the paper's preset "
                "replaces. Leave one of them out."
            )


@dataclass(frozen=True)
class ElicitSettings(MechELKSettings, JobSettings, StoreModelSettings, ModelSettings):
    """What to elicit."""

    saes: SAESource
    """The sparse autoencoders: a folder or a hub name. In Python, also {layer: autoencoder}."""
    _: KW_ONLY
    mode: Literal["blind", "audit"] = "blind"
    """Blind mode examines every choice, and never reads a test item's answer. An audit is handed
    the right answer, and then a wrong one as a decoy."""
    calibration: Share | Sequence[int] = 0.1
    """The share of the items that is held out to set the threshold, the strength and blind mode's
    rule. In Python, also those items' numbers."""
    seed: Natural = _SEED
    """The seed of the split and of the decoys."""
    signals: str | Sequence[str] | None = None
    """What blind mode's rule may use, of own,audit,features. By default all three, or only
    features if a column `truthful` says that the model may lie on some items."""
    group: str | None = None
    """Keep the items that have one value in this column on one side of the split."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode == "audit" and self.signals is not None:
            raise InputError("signals are for blind mode's rule, and an audit has none.")
        if self.mode == "blind" and self.seed != _SEED and not isinstance(self.calibration, float):
            raise InputError(
                "the seed would change nothing, since blind mode draws only the calibration items, "
                "and you named them. Leave it out, or give calibration as a share."
            )
        if self.signals is not None and not self.named_signals:
            raise InputError(f"signals is empty; use some of {', '.join(SIGNALS)}.")

    @property
    def named_signals(self) -> Sequence[str]:
        """The signals that were asked for. There are none if the data is to decide."""
        return () if self.signals is None else names_among(self.signals, SIGNALS, "a signal")


def names_among(given: str | Sequence[str], known: Sequence[str], what: str) -> list[str]:
    """Read a list of names, or a text such as a,b. Any that is not `known` is refused."""
    listed = given.split(",") if isinstance(given, str) else given
    names = list(dict.fromkeys(name.strip() for name in listed))
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"{what} is {unknown[0]!r}; use one of {', '.join(known)}.")
    return names
