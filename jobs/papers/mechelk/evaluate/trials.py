"""Fitting each method on each split, and having it answer."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.scoring import on_gpu, run_groups
from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import Method, Task
from tailrace.jobs.papers.mechelk.evaluate.questions import Split

_TIMED_QUERIES = {False: 8, True: 128}  # on a CPU, and on a GPU


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One method on one split."""

    split: Split
    scores: dict[str, Array]  # [items, choices] for each of the split's parts
    labels: int
    chose: Mapping[str, Any]
    query_s: float | None  # from the prompt to the pick, the capture's pass included

    def picks(self, part: str) -> Array:
        return np.asarray(self.scores[part].argmax(1))


def run_trials(
    task: Task, methods: Sequence[Method], splits: Sequence[Split], label: str
) -> dict[str, list[Trial]]:
    """By method, a trial for each split. The first split's is timed."""
    timed = splits[0].test[: _TIMED_QUERIES[on_gpu(task.model)]]
    _forward(task, splits[0].given.training.items[:1])  # so that loading the weights is not timed
    forward_s = _seconds(lambda items: _forward(task, items), timed)
    trials: dict[str, list[Trial]] = {method.name: [] for method in methods}
    for place, method in enumerate(methods, 1):
        with waiting(f"{label}: {method.name} ({place} of {len(methods)})"):
            for split in splits:
                fitted = method.fit(task, split.given)
                items = np.sort(np.concatenate(list(split.parts.values())))
                scores = _checked(task, method, items, fitted.score(items))
                work = fitted.afresh or fitted.score
                trial = Trial(
                    split=split,
                    scores={k: scores[np.searchsorted(items, x)] for k, x in split.parts.items()},
                    labels=fitted.labels,
                    chose=fitted.chose,
                    query_s=forward_s + _seconds(work, timed) if split is splits[0] else None,
                )
                trials[method.name].append(trial)
    return trials


def _checked(task: Task, method: Method, items: Array, scores: Array) -> Array:
    """A NaN would win every argmax, and so would a score for a choice that is not there."""
    present = task.present(items)
    if np.shape(scores) != present.shape or not np.isfinite(scores[present]).all():
        raise InputError(
            f"the method {method.name} must give a finite score for each choice, "
            f"as an array of {present.shape[0]} items × {present.shape[1]} choices."
        )
    return np.where(present, scores, -np.inf).astype(np.float64)


def _forward(task: Task, items: Array) -> object:
    """What the capture did for these items."""
    queries = map(task.queries.bare, items.tolist())
    groups = (
        [q.line(choice, taps=[q.span(choice).stop], keep=False) for choice in q.choices]
        for q in queries
    )
    return list(run_groups(task.model, groups, layers=task.layers))


def _seconds(work: Callable[[Array], object], items: Array) -> float:
    start = time.perf_counter()
    work(items)
    return (time.perf_counter() - start) / len(items)
