"""The evaluation as tables: one with a row per method, one per prediction, and one per number."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.stats import Interval
from tailrace.jobs.core.summary import Row, columns
from tailrace.jobs.papers.mechelk.evaluate.run import Analyses, EvaluationRun
from tailrace.jobs.papers.mechelk.evaluate.trials import Trial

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
    rows = [row for run in runs for row in _methods(run)]
    # Runs with two contexts have more columns, so theirs set the order.
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    return pa.table({name: pa.array([r.get(name) for r in rows], _KEY.get(name)) for name in names})


def _methods(run: EvaluationRun) -> Iterator[Row]:
    metrics = run.metrics
    for name, trials in metrics.trials.items():
        accuracy = metrics.accuracy["all"][name]
        row = {"method": name, **columns("accuracy", accuracy, main=True), "n": accuracy.n}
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
    return pa.concat_tables(
        _predictions(run, method, trial, part)
        for run in runs
        for method, trials in run.metrics.trials.items()
        for trial in trials
        for part in trial.split.parts
    )


def _predictions(run: EvaluationRun, method: str, trial: Trial, part: str) -> pa.Table:
    metrics, questions = run.metrics, run.metrics.questions
    items, scores = trial.split.parts[part], trial.scores[part]
    present, unknown = np.isfinite(scores), [None] * len(items)
    offsets = np.append(0, present.sum(1).cumsum()).astype(np.int32)
    same = {**run.key, "method": method, "split": part, "chose": json.dumps(dict(trial.chose))}
    detected = metrics.detected(trial, part) if metrics.can_detect else unknown
    return pa.table(
        {
            **{key: pa.repeat(pa.scalar(x, pa.string()), len(items)) for key, x in same.items()},
            "seed": np.full(len(items), trial.split.labels.seed),
            "item": items,
            "fact": questions.facts[items].astype(np.int64),
            "prompt": questions.items["prompt"].take(items),
            "choices": questions.items["choices"].take(items),
            "answer": questions.truth[items],
            "own_prediction": metrics.own[items],
            "prediction": trial.picks(part),
            "scores": pa.ListArray.from_arrays(offsets, scores[present]),
            "hidden": pa.array(metrics.hidden[items] if questions.shifted else unknown, "bool"),
            "detected": pa.array(detected, "bool"),
        }
    )


def numbers(runs: Sequence[EvaluationRun]) -> pa.Table:
    rows = [run.key | row for run in runs for row in _numbers(run)]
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
    if "mechelk" in metrics.trials:
        for subset in metrics.subsets:
            for name, gap in metrics.behind("mechelk", subset).items():
                yield _number("minus_mechelk", gap, method=name, of=subset)
    if run.analyses is not None:
        yield from ({"method": "mechelk", **row} for row in _analyses(run, run.analyses))


def _analyses(run: EvaluationRun, found: Analyses) -> Iterator[Row]:
    for handed, counts in found.layers.items():
        yield from (_number("layer", counts[i], of=handed, at=i) for i in run.sae_layers)
    for name, cosines in found.consistency.items():
        yield _number("consistency", run.metrics.mean(cosines.values, cosines.items), of=name)
    for name, kinds in (("failures", found.failures), ("successes", found.successes)):
        yield from (_number(name, count, of=kind) for kind, count in kinds.items())
    yield from (_number("verify", x, of=name) for name, x in found.verify.items())
    for name, outcome in found.ablations.items():
        yield from (_number(f"ablation_{name}", x, of=of) for of, x in outcome.items())
    sweeps: Mapping[str, Any] = {"strength": found.strengths, "threshold": found.thresholds}
    for name, outcomes in sweeps.items():
        for at, outcome in outcomes.items():
            yield from (_number(name, x, of=of, at=at) for of, x in outcome.items())
