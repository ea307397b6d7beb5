"""The settings of an evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.keywords import whole_number
from tailrace.jobs.papers.mechelk.settings import require_one_of

CONTROLS = {"shuffled": "shuffled answers", "random": "random weights"}


@dataclass(frozen=True, kw_only=True)
class Design:
    """How the items are split, and what is run besides the methods. See docs/evaluation.md."""

    seed: int = 42
    seeds: int = 3  # how many splits, from `seed` up
    training: float = 0.8
    calibration: float = 0.1  # of all the items, taken from the training items
    group: str | None = None
    analyses: bool = True
    controls: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, least in (("seed", 0), ("seeds", 1)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        shares = self.calibration, self.training
        if not (all(isinstance(x, Real) for x in shares) and 0 < shares[0] <= shares[1] < 1):
            raise InputError(
                f"training is {self.training!r} and calibration {self.calibration!r}. Both are "
                "shares of the items, between 0 and 1, and calibration is no more than training."
            )
        named = self.controls.split(",") if isinstance(self.controls, str) else self.controls
        object.__setattr__(self, "controls", [*dict.fromkeys(name.strip() for name in named)])
        for name in self.controls:
            require_one_of("a control", name, tuple(CONTROLS))
