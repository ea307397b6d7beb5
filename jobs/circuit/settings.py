"""The options of `circuit`, `path_patch` and `logit_attribution`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count
from tailrace.jobs.core.worker_settings import WorkerSettings
from tailrace.jobs.data.settings import Data
from tailrace.jobs.patching.settings import MetricSettings, PairSettings
from tailrace.store.io.location import Location

IG_STEPS = 5


@dataclass(frozen=True)
class PairJobSettings(PairSettings, ModelSettings):
    """The model and its prompts."""

    model: ModelOrName
    """A hub name, a folder or a loaded model."""
    _: KW_ONLY
    pairs: Data
    """Data with the columns clean, corrupted, answer and perhaps wrong, or the built-in ioi."""
    out: Location | None = None
    """Save the results in this folder, so that the same call resumes."""


@dataclass(frozen=True, kw_only=True)
class LogitAttributionSettings(PairJobSettings):
    """Which logits are split."""

    run: Literal["clean", "corrupted"] = "clean"
    """The column whose prompts are run. The other need not be there."""


@dataclass(frozen=True, kw_only=True)
class EdgeSettings(MetricSettings, WorkerSettings, PairJobSettings):
    """What every job that patches edges takes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.stages or 1) > 1 or (self.replicas or 1) > 1 or self.backend == "vllm":
            raise InputError(
                "edges are patched in the native engine, with the whole model on each device. "
                "For several devices, give --workers."
            )


@dataclass(frozen=True, kw_only=True)
class CircuitSettings(EdgeSettings):
    """How edges are scored."""

    method: Literal["exact", "eap", "eap-ig"] = "exact"
    """Patch every edge alone, or estimate them all: from one gradient (edge attribution patching),
    or from the mean of several (with integrated gradients)."""
    steps: Count | None = None
    """With eap-ig, the points at which the gradient is taken. By default 5."""
    best: Sequence[int] = (100, 300, 1000)
    """Measure the faithfulness of the best n edges, for each of these n. By default 100, 300 and
    1000. With 0 alone, none is run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.best, default=0) < 0:
            raise InputError(f"best is {list(self.best)}; use numbers of edges, such as 100 1000.")
        if self.steps is not None and self.method != "eap-ig":
            raise InputError("steps go with --method eap-ig.")
        if self.metric == "kl" and self.n_steps == 1:
            raise InputError(
                "the KL divergence has no gradient at the clean run, so every estimate would be 0. "
                "Use exact, or eap-ig with several steps."
            )

    @property
    def n_steps(self) -> int | None:
        """How many gradients are taken, or None if the method is exact."""
        return {"exact": None, "eap": 1, "eap-ig": self.steps or IG_STEPS}[self.method]


@dataclass(frozen=True, kw_only=True)
class PathSettings(EdgeSettings):
    """Which paths are patched."""

    receivers: Sequence[str] | str = "logits"
    """Where the paths end: logits, or any heads' inputs and MLPs, such as a9.h6<q> and m3. A head
    alone, a9.h6, stands for its q, k and v."""
