"""What a probe predicts, and how its outputs become predictions and figures."""

import re
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import log_softmax

from tailrace.jobs.core import stats
from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.core.items import (
    GAPS,
    NUMBER,
    answers,
    as_numbers,
    column,
    is_text,
    n_choices,
    padded,
)
from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.summary import Row, columns, details_table
from tailrace.jobs.probe.solver import Target

MOST_CLASSES = 1000
_MOST_NUMBERED_CLASSES = 26  # whole numbers with more values than this are taken as a quantity


@dataclass(frozen=True)
class Label:
    """A column of the items, read in one of four ways.

    choice: the answer's place, from the prompt's vector. candidate: whether each candidate is
    right, from its own vector. class: any other category. number: a quantity.
    """

    name: str
    kind: Literal["choice", "candidate", "class", "number"]
    classes: list[Any]  # in the order of the probe's outputs; of two, the positive one is last

    @classmethod
    def of(cls, store: Store, name: str, task: str | None, positive: Any) -> Self:
        if task not in (None, "classify", "regress"):
            raise InputError(f"task is classify or regress, not {task!r}.")
        values = column(store.items, name, "label")
        classes = pc.unique(values.drop_null()).sort().to_pylist()
        if not classes:
            raise InputError(
                f"no item has a value for {name!r}. Name the column to predict with --label; "
                f"the items have {', '.join(store.items.column_names)}."
            )
        if name == "answer" and task != "regress" and store.identity["format"] == "cloze":
            return cls(name, "candidate", [False, True])
        if len(classes) < 2:
            raise InputError(f"every item has the same {name!r}, so there is nothing to predict.")
        if task == "regress" or (task is None and name != "answer" and _is_quantity(values)):
            return cls(name, "number", [])
        if task is None and is_text(values) and (doubt := _doubt(classes)):
            raise InputError(
                f"{name!r} {doubt}.\nCorrect the labels, or take each value as a class of its own "
                "with --task classify."
            )
        if len(classes) > MOST_CLASSES:
            raise InputError(
                f"{name!r} has {len(classes):,} values, and a probe takes up to {MOST_CLASSES:,} "
                "classes. Choose another label, or merge some."
            )
        if positive is not None:
            if len(classes) != 2 or str(positive).lower() not in [str(c).lower() for c in classes]:
                raise InputError(
                    f"positive must be one of two classes; {name!r} has {classes[:5]}."
                )
            classes.sort(key=lambda value: str(value).lower() == str(positive).lower())
        by_place = name == "answer" and n_choices(store.items).any()
        return cls(name, "choice" if by_place else "class", classes)

    @property
    def of_choices(self) -> bool:
        return self.kind in ("choice", "candidate")

    def notes(self) -> list[str]:
        if self.kind == "class" and len(self.classes) == 2:
            return [f"AUROC and recall are for detecting {self.classes[1]!r}."]
        return [f"{self.name!r} is taken as a quantity."] if self.kind == "number" else []

    def truth(self, items: pa.Table) -> Array:
        """Each item's answer, class number or quantity, as a float; NaN where it has none."""
        if self.of_choices:
            return np.where(answers(items) < 0, np.nan, answers(items))
        values = column(items, self.name, "label")
        if self.kind == "class":
            return self._class_numbers(values)
        numbers = as_numbers(_with_points(values) if is_text(values) else values)
        if numbers is None or np.isinf(numbers).any():
            raise InputError(
                f"{self.name!r} must hold finite numbers, such as 1200.5, to be regressed on."
            )
        return numbers

    def target(self, truth: Array, spans: Spans) -> Target:
        values = truth[spans.item]
        if self.kind == "number":
            return Target(values, None)
        if self.kind == "candidate":
            values = values == spans.candidate
        elif self.kind == "choice":
            values = np.argmax(values[:, None] == np.array(self.classes), axis=1)
        return Target(values.astype(np.int64), len(self.classes))

    def details(self, layer: int, spans: Spans, outputs: Array, n_options: Array) -> pa.Table:
        """From a probe's `outputs` [spans, outputs]. `n_options` is by item of the store."""
        items, place = np.unique(spans.item, return_inverse=True)
        if self.kind == "number":
            return details_table(items, layer, outputs[:, 0], outputs, np.ones_like(items))
        if self.kind != "candidate" and outputs.shape[1] == 1:
            outputs = np.hstack([np.zeros_like(outputs), outputs])
        if self.kind == "class":
            picked = pa.array(self.classes).take(outputs.argmax(1))
            n = np.full(len(items), len(self.classes))
            return details_table(items, layer, picked, log_softmax(outputs, axis=1), n)
        n = n_options[items]
        scores = np.full((len(items), max(n.max(), max(self.classes) + 1)), -np.inf)
        if self.kind == "candidate":
            scores[place, spans.candidate] = outputs[:, 0]
        else:
            scores[:, self.classes] = outputs
            scores[np.arange(scores.shape[1]) >= n[:, None]] = -np.inf
            scores = log_softmax(scores, axis=1)
        return details_table(items, layer, scores.argmax(1), scores, n)

    def measure(self, parts: list[pa.Table], truth: Array, clusters: Array | None) -> list[Row]:
        """A summary's row for each of `parts`, the details of layers on the items of `truth`."""
        if self.kind == "number":
            return _regression(parts, truth, clusters)
        right = [self._numbers(part["prediction"]) == truth for part in parts]
        if "shuffled" in parts[0].column_names:
            shuffled = np.asarray(parts[0]["shuffled_truth"])
            right += [self._numbers(part["shuffled"]) == shuffled for part in parts]
        intervals = stats.mean_intervals(right, clusters=clusters)
        baseline = {"n": len(truth), "chance": self._chance(parts[0], truth)}
        rows = [columns("accuracy", i, main=True) | baseline for i in intervals[: len(parts)]]
        for row, control in zip(rows, intervals[len(parts) :], strict=False):
            row |= columns("shuffled", control)
        if len(self.classes) == 2 and (
            self.kind == "class" or (self.kind == "choice" and max(self.classes) == 1)
        ):
            found = self._detection(parts, truth, clusters)
            for row, auroc, recall in zip(rows, found[::2], found[1::2], strict=True):
                row |= columns("auroc", auroc) | columns("recall_at_1pct", recall)
        return rows

    def _detection(
        self, parts: list[pa.Table], truth: Array, clusters: Array | None
    ) -> list[stats.Interval]:
        no, yes = self.classes if self.of_choices else (0, 1)
        scores = (padded(part["scores"], -np.inf).astype(np.float64) for part in parts)
        margins = np.array([each[:, yes] - each[:, no] for each in scores])
        return stats.detection_intervals(margins, truth == yes, clusters=clusters)

    def _chance(self, part: pa.Table, truth: Array) -> float:
        """A guess among each item's choices, or always naming the commonest class."""
        if self.of_choices:
            return float(np.mean(1 / np.asarray(pc.list_value_length(part["scores"]))))
        return float(np.bincount(truth.astype(np.int64)).max() / len(truth))

    def _numbers(self, predictions: pa.ChunkedArray) -> Array:
        return np.asarray(predictions) if self.of_choices else self._class_numbers(predictions)

    def _class_numbers(self, values: pa.Array | pa.ChunkedArray) -> Array:
        """Classes match as text, so that 1 from a CSV file is the 1 of a JSON file."""
        places = pc.index_in(values.cast(pa.string()), pa.array(self.classes).cast(pa.string()))
        if strange := values.filter(pc.and_(values.is_valid(), places.is_null()))[:1].to_pylist():
            raise InputError(
                f"{self.name!r} has the value {strange[0]!r} here, but the probe was fitted on "
                f"{self.classes[:10]}. Use the same values in both stores."
            )
        return np.asarray(places.cast(pa.float64()))


def _regression(parts: list[pa.Table], truth: Array, clusters: Array | None) -> list[Row]:
    def intervals(name: str, values: Array) -> list[stats.Interval]:
        predictions = np.array([np.asarray(part[name]) for part in parts])
        return stats.regression_intervals(predictions, values, clusters=clusters)

    found = intervals("prediction", truth)
    rows = [
        columns("r2", r2, main=True) | {"rmse": error.value, "n": error.n}
        for r2, error in zip(found[::2], found[1::2], strict=True)
    ]
    if "shuffled" in parts[0].column_names:
        controls = intervals("shuffled", np.asarray(parts[0]["shuffled_truth"]))[::2]
        rows = [row | columns("shuffled", r2) for row, r2 in zip(rows, controls, strict=True)]
    return rows


def _doubt(classes: list[str]) -> str | None:
    """Why these texts may be slips of typing or saving, and not so many classes."""
    numbers = [text.replace(",", ".") for text in classes if re.match(NUMBER, text)]
    if 2 * len(numbers) > len(classes) and _is_quantity(pa.array(numbers)):
        if len(numbers) == len(classes):
            return "looks like numbers with a decimal comma, which --task regress reads as such"
        odd = next(text for text in classes if not re.match(NUMBER, text))
        return f"is mostly numbers, but has {excerpt(odd)}"
    spellings: dict[str, str] = {}
    for text in classes:
        if text.strip() in GAPS:
            return f"has the value {text!r}, which may mean that an item has no label"
        if (first := spellings.setdefault(text.strip().casefold(), text)) != text:
            return f"has both {excerpt(first)} and {excerpt(text)}"
    return None


def _with_points(texts: pa.Array) -> pa.Array:
    """Decimal commas as points, unless each comma could be one between thousands."""
    decimal = pc.any(pc.match_substring_regex(texts, r",(\d{1,2}|\d{4,})\s*$|^[-\s]*0,")).as_py()
    dotted = pc.any(pc.match_substring(texts, ".")).as_py()
    return pc.replace_substring(texts, ",", ".") if decimal and not dotted else texts


def _is_quantity(values: pa.Array) -> bool:
    numbers = as_numbers(values.drop_null())
    if numbers is None:
        return False
    distinct = np.unique(numbers)
    return len(distinct) > 2 and bool(
        len(distinct) > _MOST_NUMBERED_CLASSES or (distinct % 1).any()
    )
