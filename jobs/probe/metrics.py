"""A probe's summary: accuracy, AUROC and recall, or R², each with its interval."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.engine.sites import Site
from tailrace.jobs.core import stats
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.summary import Row, columns
from tailrace.jobs.probe.labels import Label
from tailrace.jobs.probe.sites import read_details, read_one
from tailrace.jobs.probe.threshold import Threshold, excess_notes, shift_notes, with_threshold
from tailrace.store.results import Results
from tailrace.store.segment import site_words


@dataclass(frozen=True)
class Scored:
    """Saved predictions, and what to measure them against."""

    label: Label
    results: Results
    truth: Array  # for each predicted item; NaN for one that counts in no metric
    groups: Array  # equal for related items
    thresholds: Mapping[Site, Threshold] = field(default_factory=dict)  # where a control set one

    def details(self, layers: list[Site]) -> pa.Table:
        """Each layer's predictions in turn."""
        details = read_details(self.results, layers)
        if not self.thresholds:
            return details
        values = [self.thresholds[layer].value for layer in layers]
        return with_threshold(self.label, details, np.repeat(values, len(self.truth)))

    def rows(self, layers: list[Site]) -> list[Row]:
        """The summary's row for each layer."""
        known, label = ~np.isnan(self.truth), self.label
        if not known.any():
            metric = "r2" if label.kind == "number" else "accuracy"
            return [{metric: None, "low": None, "high": None, "n": 0} for _ in layers]
        parts = [read_one(self.results, layer).filter(known) for layer in layers]
        if label.kind == "number":
            return _regression(parts, self.truth[known], self.groups[known])
        truth, groups = self.truth[known], self.groups[known]
        if not self.thresholds:
            return _classification(label, parts, truth, groups)
        values = [self.thresholds[layer].value for layer in layers]
        parts = [with_threshold(label, *each) for each in zip(parts, values, strict=True)]
        rows = _classification(label, parts, truth, groups)
        rates = _flagged_shares(label, parts, truth, groups)
        return [
            row | {"threshold": x} | own for row, x, own in zip(rows, values, rates, strict=True)
        ]

    def threshold_notes(
        self, layers: list[Site], summary: pa.Table, details: pa.Table, remedy: str
    ) -> list[str]:
        """A note if the threshold has shifted. Without a control, `remedy` says what to do."""
        known = ~np.isnan(self.truth)
        if not (self.label.detects and known.any()):
            return []
        rows = dict(zip(map(site_words, layers), summary.to_pylist(), strict=True))
        if self.thresholds:
            return excess_notes(self.thresholds[layers[0]], rows)
        predicted = self.label.numbers(details["prediction"]).reshape(len(layers), -1)
        return shift_notes(self.label, rows, predicted[:, known], self.truth[known], remedy)


def _flagged_shares(label: Label, parts: list[pa.Table], truth: Array, groups: Array) -> list[Row]:
    """The shares of the positives, and of the negatives, that each layer flags."""
    flagged = np.array([label.numbers(part["prediction"]) == 1 for part in parts])
    recalls, alarms = (
        stats.mean_intervals(flagged[:, side], clusters=groups[side])
        for side in (truth == 1, truth == 0)
    )
    return [
        columns("recall", recall) | columns("false_positives", alarm)
        for recall, alarm in zip(recalls, alarms, strict=True)
    ]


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
        margins, (_, yes) = np.array(list(map(label.margins, parts))), label.sides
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
