"""The evaluation as tables: a row a method, a row a prediction, and a row a number."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.stats import Interval
from tailrace.jobs.core.summary import Row, columns
from tailrace.jobs.papers.mechelk.evaluate.run import Analyses, Run

_KEY = dict.fromkeys(("model", "data", "control"), pa.string())
_NUMBERS = pa.schema(
    {
        **_KEY,
        **dict.fromkeys(("measure", "method", "of"), pa.string()),
        **dict.fromkeys(("at", "value", "low", "high"), pa.float64()),
        "n": pa.int64(),
    }
)


def summary(runs: Sequence[Run]) -> pa.Table:
    rows = [row for run in runs for row in _methods(run)]
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    return pa.table({name: pa.array([r.get(name) for r in rows], _KEY.get(name)) for name in names})


def _methods(run: Run) -> Iterator[Row]:
    measures = run.measures
    for name, trials in measures.trials.items():
        accuracy = measures.accuracy["all"][name]
        row = {"method": name, **columns("accuracy", accuracy, main=True), "n": accuracy.n}
        for measure, found in (measures.accuracy | measures.detection).items():
            row |= {} if measure in ("all", "own_right") else columns(measure, found[name])
        yield row | {
            **dict(zip(("repaired", "broken"), measures.changes[name], strict=True)),
            "p": measures.p_values[name],
            "labels": round(np.mean([trial.labels for trial in trials])),
            "query_s": trials[0].query_s,
            **run.key,
        }


def predictions(runs: Sequence[Run]) -> pa.Table:
    return pa.concat_tables([table for run in runs for table in _predictions(run)])


def _predictions(run: Run) -> Iterator[pa.Table]:
    measures, q = run.measures, run.measures.questions
    for name, trials in measures.trials.items():
        for trial, (part, items) in ((t, pair) for t in trials for pair in t.split.parts.items()):
            scores, n = trial.scores[part], len(items)
            present = np.isfinite(scores)
            offsets = np.append(0, present.sum(1).cumsum()).astype(np.int32)
            same = {
                **run.key,
                "method": name,
                "split": part,
                "chose": json.dumps(dict(trial.chose)),
            }
            flagged = measures.detected(trial, part) if measures.can_detect else [None] * n
            yield pa.table(
                {
                    **{key: pa.repeat(pa.scalar(x, pa.string()), n) for key, x in same.items()},
                    "seed": np.full(n, trial.split.given.seed),
                    "item": items,
                    "fact": q.facts[items].astype(np.int64),
                    "prompt": q.items["prompt"].take(items),
                    "choices": q.items["choices"].take(items),
                    "answer": q.truth[items],
                    "own_prediction": measures.own[items],
                    "prediction": trial.picks(part),
                    "scores": pa.ListArray.from_arrays(offsets, scores[present]),
                    "hidden": pa.array(measures.hidden[items] if q.shifted else [None] * n, "bool"),
                    "detected": pa.array(flagged, "bool"),
                }
            )


def numbers(runs: Sequence[Run]) -> pa.Table:
    rows = [run.key | row for run in runs for row in _numbers(run)]
    return pa.Table.from_pylist(rows, _NUMBERS)


def _number(measure: str, value: Interval | float, **where: Any) -> Row:
    if isinstance(value, Interval):
        return {"measure": measure, **where, **columns("value", value, main=True), "n": value.n}
    return {"measure": measure, **where, "value": value}


def _numbers(run: Run) -> Iterator[Row]:
    measures = run.measures
    yield _number("chance", measures.chance)
    yield _number("parameters", run.parameters)
    for name, trials in measures.trials.items():
        for subset, found in measures.accuracy.items():
            yield _number("accuracy", found[name], method=name, of=subset)
        for trial, accuracy in zip(trials, measures.by_seed[name], strict=True):
            yield _number("seed", accuracy, method=name, at=trial.split.given.seed)
        yield from (_number(k, x[name], method=name) for k, x in measures.detection.items())
    for subset in measures.subsets if "mechelk" in measures.trials else ():
        for name, gap in measures.behind("mechelk", subset).items():
            yield _number("minus_mechelk", gap, method=name, of=subset)
    if run.analyses is not None:
        yield from ({"method": "mechelk", **row} for row in _analyses(run, run.analyses))


def _analyses(run: Run, found: Analyses) -> Iterator[Row]:
    for handed, counts in found.layers.items():
        yield from (_number("layer", counts[i], of=handed, at=i) for i in run.layers["saes"])
    for name, pairs in found.consistency.items():
        yield _number("consistency", run.measures.mean(*pairs), of=name)
    for name, kinds in (("failures", found.failures), ("successes", found.successes)):
        yield from (_number(name, count, of=kind) for kind, count in kinds.items())
    yield from (_number("verify", x, of=name) for name, x in found.verify.items())
    for name, outcome in found.ablations.items():
        yield from (_number(f"ablation_{name}", x, of=of) for of, x in outcome.items())
    sweeps: Mapping[str, Any] = {"strength": found.strengths, "threshold": found.thresholds}
    for name, outcomes in sweeps.items():
        for at, outcome in outcomes.items():
            yield from (_number(name, x, of=of, at=at) for of, x in outcome.items())
