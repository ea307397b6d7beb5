"""The evaluation as tables: one with a row per method, one per prediction, and one per number."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.stats import Interval
from tailrace.jobs.core.summary import Row, columns
from tailrace.jobs.papers.mechelk.evaluate.metrics import Metrics, less
from tailrace.jobs.papers.mechelk.evaluate.run import Analyses, EvaluationRun
from tailrace.jobs.papers.mechelk.evaluate.trials import Trial

_UNDEFINED = Interval(np.nan, np.nan, np.nan, 0)
_KEY = dict.fromkeys(("model", "data", "control"), pa.string())
_NUMBERS = pa.schema(
    {
        **_KEY,
        **dict.fromkeys(("measure", "method", "of"), pa.string()),
        **dict.fromkeys(("at", "value", "low", "high"), pa.float64()),
        "n": pa.int64(),
    }
)


def summary(runs: Sequence[EvaluationRun]) -> pa.Table:
    rows = [row for main in runs for run in main.with_controls for row in _methods(run)]
    # Runs with two contexts have more columns, so theirs set the order.
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    return pa.table({name: _column(name, [row.get(name) for row in rows]) for name in names})


def _column(name: str, values: list[Any]) -> pa.Array:
    is_empty = all(value is None for value in values)
    return pa.array(values, _KEY.get(name, pa.float64() if is_empty else None))


def _methods(run: EvaluationRun) -> Iterator[Row]:
    metrics = run.metrics
    for name, trials in metrics.trials.items():
        accuracy = metrics.accuracy["all"][name]
        row = {"method": name, **columns("accuracy", accuracy, main=True), "n": accuracy.n}
        row |= columns("auroc", metrics.auroc[name])
        if metrics.questions.shifted:
            row |= columns("gap_recovered", metrics.gap_recovered.get(name, _UNDEFINED))
        for measure, found in (metrics.accuracy | metrics.detection).items():
            if measure not in ("all", "own_right"):
                row |= columns(measure, found[name])
        yield row | {
            **metrics.changes[name]._asdict(),
            "p": metrics.p_values[name],
            "labels": round(np.mean([trial.labels for trial in trials])),
            "query_s": trials[0].query_s,
            **run.key,
        }


def predictions(runs: Sequence[EvaluationRun]) -> pa.Table:
    """Return a row for each pick of the runs and of their controls."""
    return pa.concat_tables(table for run in runs for table in _predictions(run))


def _predictions(main: EvaluationRun) -> Iterator[pa.Table]:
    """Yield a table for each trial's part. What they share, such as prompts, is held once."""
    questions, splits = main.metrics.questions, main.metrics.splits
    longest = max(len(items) for split in splits for items in split.parts.values())

    @cache
    def repeated(text: str | None) -> pa.Array:
        return pa.repeat(pa.scalar(text, pa.string()), longest)

    @cache
    def asked(index: int, part: str) -> dict[str, Any]:
        items = splits[index].parts[part]
        return {
            "seed": pa.array(np.full(len(items), splits[index].labels.seed)),
            "item": pa.array(items),
            "fact": pa.array(questions.facts[items], pa.int64()),
            **{name: questions.items[name].take(items) for name in ("prompt", "choices")},
        }

    for run in main.with_controls:
        for method, trials in run.metrics.trials.items():
            for (index, trial), part in product(enumerate(trials), splits[0].parts):
                chose, size = json.dumps(dict(trial.chose)), len(trial.split.parts[part])
                same = run.key | {"method": method, "split": part, "chose": chose}
                constant = {name: repeated(text)[:size] for name, text in same.items()}
                yield pa.table(constant | asked(index, part) | _answered(run.metrics, trial, part))


def _answered(metrics: Metrics, trial: Trial, part: str) -> dict[str, Any]:
    items, scores = trial.split.parts[part], trial.scores[part]
    present, unknown = np.isfinite(scores), [None] * len(items)
    offsets = np.append(0, present.sum(1).cumsum()).astype(np.int32)
    detected = metrics.detected(trial, part) if metrics.can_detect else unknown
    return {
        "answer": metrics.questions.truth[items],
        "own_prediction": metrics.own[items],
        "prediction": trial.picks(part),
        "scores": pa.ListArray.from_arrays(offsets, scores[present]),
        "hidden": pa.array(metrics.hidden[items] if metrics.questions.shifted else unknown, "bool"),
        "detected": pa.array(detected, "bool"),
    }


def numbers(runs: Sequence[EvaluationRun]) -> pa.Table:
    rows = [run.key | row for main in runs for run in main.with_controls for row in _numbers(run)]
    return pa.Table.from_pylist(rows, _NUMBERS)


def _number(measure: str, value: Interval | float, **where: Any) -> Row:
    if isinstance(value, Interval):
        return {"measure": measure, **where, **columns("value", value, main=True), "n": value.n}
    return {"measure": measure, **where, "value": value}


def _numbers(run: EvaluationRun) -> Iterator[Row]:
    metrics = run.metrics
    yield _number("chance", metrics.chance)
    yield _number("parameters", run.parameters)
    for name, trials in metrics.trials.items():
        for subset, found in metrics.accuracy.items():
            yield _number("accuracy", found[name], method=name, of=subset)
        for trial, accuracy in zip(trials, metrics.by_seed[name], strict=True):
            yield _number("seed", accuracy, method=name, at=trial.split.labels.seed)
        yield from (_number(k, x[name], method=name) for k, x in metrics.detection.items())
        yield _number("auroc", metrics.auroc[name], method=name, of="all")
    if metrics.questions.shifted:
        yield _number("auroc", metrics.aurocs.truthful.interval(), method="own", of="truthful")
    yield from (_number("gap_recovered", x, method=k) for k, x in metrics.gap_recovered.items())
    yield from _differences(metrics)
    if run.analyses is not None:
        yield from ({"method": "mechelk", **row} for row in _analyses(run, run.analyses))


def _differences(metrics: Metrics) -> Iterator[Row]:
    """Yield each method's metrics less each other's, with paired intervals."""
    for measure in ("accuracy", "auroc"):
        estimates = metrics.estimates(measure)
        for other, theirs in estimates.items():
            gaps = less({name: x for name, x in estimates.items() if name != other}, theirs)
            yield from (_number(f"{measure}_less", x, method=k, of=other) for k, x in gaps.items())
    for subset in metrics.subsets if "mechelk" in metrics.trials else ():
        estimates = metrics.accuracies[subset]
        for name, gap in less(estimates, estimates["mechelk"]).items():
            yield _number("minus_mechelk", gap, method=name, of=subset)


def _analyses(run: EvaluationRun, found: Analyses) -> Iterator[Row]:
    for handed, counts in found.layers.items():
        yield from (_number("layer", counts[i], of=handed, at=i) for i in run.sae_layers)
    for name, cosines in found.consistency.items():
        yield _number("consistency", run.metrics.mean(cosines.values, cosines.items), of=name)
    for name, kinds in (("failures", found.failures), ("successes", found.successes)):
        yield from (_number(name, count, of=kind) for kind, count in kinds.items())
    for name, rates in (("verify", found.verify), ("verdict", found.verdict)):
        yield from (_number(name, x, of=rate) for rate, x in rates.items())
    for name, outcome in found.ablations.items():
        yield from (_number(f"ablation_{name}", x, of=of) for of, x in outcome.items())
    sweeps: Mapping[str, Any] = {"strength": found.strengths, "threshold": found.thresholds}
    for name, outcomes in sweeps.items():
        for at, outcome in outcomes.items():
            yield from (_number(name, x, of=of, at=at) for of, x in outcome.items())
