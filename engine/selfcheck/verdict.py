"""Which executor a model gets, and why. The tree is earned by matching the model's own pass."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.twin import unshrunk
from tailrace.engine.plain.decoder import Caching
from tailrace.engine.plain.executor import PlainExecutor
from tailrace.engine.plain.forward import Habits
from tailrace.engine.plain.lengths import LengthGroups
from tailrace.engine.selfcheck.cache import remembered
from tailrace.engine.selfcheck.trials import (
    LONGEST,
    Mismatch,
    Twin,
    failure_of,
    try_causality,
    twin_of,
)

Executor: TypeAlias = Literal["tree", "plain"]
_PASSED = "it matched the model's own forward pass on a tiny twin"


class ExecutorVerdict(NamedTuple):
    """An executor, and the reason for it as a clause that can follow "because"."""

    executor: Executor
    reason: str


def verdict_for(checkpoint: Checkpoint, wanted: Executor | None = None) -> ExecutorVerdict:
    """The `wanted` executor, or by default the tree if the model has earned it.

    A model that is not causal is refused, and so is the tree for a model that has not earned it.
    """
    if wanted not in (None, "tree", "plain"):
        raise ModelError(f"executor is tree or plain, not {wanted!r}.")
    reason = "it was asked for" if wanted == "plain" else _why_not_tree(checkpoint)
    if reason is None:
        return ExecutorVerdict("tree", _PASSED)
    habits_of(checkpoint)
    if wanted == "tree":
        raise ModelError(
            f"{checkpoint.name} cannot run on the tree, because {reason}.\nLeave out --executor."
        )
    return ExecutorVerdict("plain", reason)


def habits_of(checkpoint: Checkpoint) -> Habits:
    """How the model's own forward pass may be batched. One that is not causal is refused."""
    found = remembered("habits", checkpoint, partial(_measure_habits, checkpoint))
    if found.pop("looks_ahead"):
        raise _not_causal(checkpoint)
    return Habits(**found)


def caching_of(checkpoint: Checkpoint) -> Caching:
    """What the model's own cache gets right. It is measured when the model first generates."""
    found: Caching = remembered("caching", checkpoint, partial(_measure_caching, checkpoint))[
        "kind"
    ]
    return found


def require_causal(executor: PlainExecutor) -> None:
    """Refuse a loaded model that is not causal. It is for one that has no twin."""
    try:
        try_causality(executor)
    except Mismatch:
        raise _not_causal(executor.checkpoint) from None


def _not_causal(checkpoint: Checkpoint) -> ModelError:
    return ModelError(
        f"{checkpoint.name} is not a causal model: its values at a token change with the tokens "
        "after it.\nOnly models that read from left to right are supported."
    )


def _why_not_tree(checkpoint: Checkpoint) -> str | None:
    if reason := checkpoint.whole_only or _hidden_from_twin(checkpoint):
        return reason
    found: str | None = remembered("tree", checkpoint, partial(_measure_tree, checkpoint))[
        "failure"
    ]
    return found


def _hidden_from_twin(checkpoint: Checkpoint) -> str | None:
    """What a few short prompts on a tiny model could pass, and the real ones fail."""
    config = checkpoint.config
    if LengthGroups.of(config).group(checkpoint.context):
        return "its rotary angles depend on the length of the prompt"
    if any("capacity" in name and value for name, value in vars(config).items()):
        return "its experts have a capacity, which a batch's other prompts would use up"
    for name, size in unshrunk(config, above=LONGEST).items():
        return f"its {name} of {size} cannot be shrunk, so a twin would not show what it does"
    return None


def _measure_tree(checkpoint: Checkpoint) -> dict[str, Any]:
    def trial() -> None:
        with twin_of(checkpoint) as twin:
            try:
                twin.try_tree()
            except Mismatch as mismatch:
                raise Mismatch(f"on a tiny twin's tree, {mismatch}") from None

    return {"failure": failure_of(trial)}


def _measure_habits(checkpoint: Checkpoint) -> dict[str, Any]:
    found = asdict(Habits()) | {"looks_ahead": False}

    def measure() -> None:
        with twin_of(checkpoint) as twin:
            try:
                twin.try_causality()
            except Mismatch:
                found["looks_ahead"] = True
            else:
                found.update(asdict(_best_habits(twin)))

    failure_of(measure)  # with no twin, nothing is assumed
    return found


def _best_habits(twin: Twin) -> Habits:
    best = Habits(attention="sdpa", batches=True, pads=True, known_causal=True)
    eager = replace(best, attention="eager")
    for habits in (best, eager, replace(eager, pads=False)):
        if failure_of(partial(twin.try_habits, habits)) is None:
            return habits
    return Habits(known_causal=True)


def _measure_caching(checkpoint: Checkpoint) -> dict[str, Any]:
    habits = habits_of(checkpoint)
    if habits.pads:
        with twin_of(checkpoint) as twin:
            for kind in ("padded", "unpadded"):
                if failure_of(partial(twin.try_caching, habits, kind)) is None:
                    return {"kind": kind}
    return {"kind": "none"}
