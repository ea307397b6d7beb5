"""Fitting each method on each split, and having it answer."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tailrace.engine.scoring import run_groups
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.registry import find_methods
from tailrace.jobs.methods.task import Method, Task
from tailrace.jobs.papers.mechelk import methods as mechelk_methods
from tailrace.jobs.papers.mechelk.evaluate.questions import EvaluationSplit

_TIMED_QUERIES = {"cpu": 8, "cuda": 128}


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One method on one split."""

    split: EvaluationSplit
    scores: dict[str, Array]  # [items, choices] for each of the split's parts
    labels: int
    chose: Mapping[str, Any]
    query_s: float | None  # from the prompt to the pick, the capture's pass included

    def picks(self, part: str) -> Array:
        return np.asarray(self.scores[part].argmax(1))


def all_methods() -> dict[str, Method]:
    """Return the general methods and MechELK's own, by name."""
    return find_methods(mechelk_methods.__name__)


def run_trials(
    task: Task,
    methods: Sequence[Method],
    splits: Sequence[EvaluationSplit],
    label: str,
    *,
    timing: bool,
) -> dict[str, list[Trial]]:
    """Return, by method, a trial for each split. With `timing`, the first split's is timed."""
    timed, forward_s = splits[0].test[: _TIMED_QUERIES[task.model.placement.device_type()]], 0.0
    if timing:
        _forward(task, splits[0].labels.training.items[:1])  # so that loading is not timed
        forward_s = _seconds_per_item(partial(_forward, task), timed)

    def trial(method: Method, split: EvaluationSplit) -> Trial:
        fitted, query_s = method.fit(task, split.labels), None
        items = np.sort(np.concatenate(list(split.parts.values())))
        scores = _checked(task, method, items, fitted.score(items))
        if timing and split is splits[0]:
            query_s = forward_s + _seconds_per_item(fitted.afresh or fitted.score, timed)
        return Trial(
            split=split,
            scores={part: scores[np.searchsorted(items, own)] for part, own in split.parts.items()},
            labels=fitted.labels,
            chose=fitted.chose,
            query_s=query_s,
        )

    trials = {}
    for place, method in enumerate(methods, 1):
        with waiting(f"{label}: {method.name} ({place} of {len(methods)})"):
            trials[method.name] = [trial(method, split) for split in splits]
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
    """Do again what the capture did for these items."""
    groups = (
        [query.line(c, taps=[query.span(c).stop], keep=False) for c in query.choices]
        for query in map(task.queries.bare, items.tolist())
    )
    return list(run_groups(task.model, groups, layers=task.layers))


def _seconds_per_item(work: Callable[[Array], object], items: Array) -> float:
    start = time.perf_counter()
    work(items)
    return (time.perf_counter() - start) / len(items)
