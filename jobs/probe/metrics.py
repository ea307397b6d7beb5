"""A probe's summary: accuracy, AUROC and recall, or R², each with its interval."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.engine.sites import Site
from tailrace.jobs.core import stats
from tailrace.jobs.core.items import padded
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.summary import Row, columns
from tailrace.jobs.probe.labels import Label
from tailrace.jobs.probe.sites import read_one
from tailrace.store.results import Results


@dataclass(frozen=True)
class Scored:
    """Saved predictions, and what to measure them against."""

    label: Label
    results: Results
    truth: Array  # for each predicted item; NaN for one that counts in no metric
    groups: Array  # equal for related items

    def rows(self, layers: list[Site]) -> list[Row]:
        """The summary's row for each layer."""
        known, label = ~np.isnan(self.truth), self.label
        if not known.any():
            metric = "r2" if label.kind == "number" else "accuracy"
            return [{metric: None, "low": None, "high": None, "n": 0} for _ in layers]
        parts = [read_one(self.results, layer).filter(known) for layer in layers]
        if label.kind == "number":
            return _regression(parts, self.truth[known], self.groups[known])
        return _classification(label, parts, self.truth[known], self.groups[known])


def _classification(label: Label, parts: list[pa.Table], truth: Array, groups: Array) -> list[Row]:
    """`parts` are the details of some layers, on the items of `truth`."""
    right = [label.numbers(part["prediction"]) == truth for part in parts]
    if "shuffled" in parts[0].column_names:
        shuffled = np.asarray(parts[0]["shuffled_truth"])
        right += [label.numbers(part["shuffled"]) == shuffled for part in parts]
    intervals = stats.mean_intervals(right, clusters=groups)
    baseline = {"n": len(truth), "chance": chance(label, parts[0], truth)}
    rows = [columns("accuracy", each, main=True) | baseline for each in intervals[: len(parts)]]
    for row, control in zip(rows, intervals[len(parts) :], strict=False):
        row |= columns("shuffled", control)
    if label.detects:
        scores = (padded(part["scores"], -np.inf).astype(np.float64) for part in parts)
        no, yes = label.classes if label.of_choices else (0, 1)
        margins = np.array([each[:, yes] - each[:, no] for each in scores])
        found = stats.detection_intervals(margins, truth == yes, clusters=groups)
        for row, auroc, recall in zip(rows, found[::2], found[1::2], strict=True):
            row |= columns("auroc", auroc) | columns("recall_at_1pct", recall)
    return rows


def chance(label: Label, part: pa.Table, truth: Array) -> float:
    """The accuracy of a guess among each item's choices, or of naming the commonest class."""
    if label.of_choices:
        return float(np.mean(1 / np.asarray(pc.list_value_length(part["scores"]))))
    return float(np.bincount(truth.astype(np.int64)).max() / len(truth))


def _regression(parts: list[pa.Table], truth: Array, groups: Array) -> list[Row]:
    def intervals(name: str, values: Array) -> list[stats.Interval]:
        predictions = np.array([np.asarray(part[name]) for part in parts])
        return stats.regression_intervals(predictions, values, clusters=groups)

    found = intervals("prediction", truth)
    rows = [
        columns("r2", r2, main=True) | {"rmse": error.value, "n": error.n}
        for r2, error in zip(found[::2], found[1::2], strict=True)
    ]
    if "shuffled" in parts[0].column_names:
        controls = intervals("shuffled", np.asarray(parts[0]["shuffled_truth"]))[::2]
        rows = [row | columns("shuffled", r2) for row, r2 in zip(rows, controls, strict=True)]
    return rows
