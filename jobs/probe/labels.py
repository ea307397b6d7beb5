"""What a probe predicts, and how its outputs become predictions."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import log_softmax

from tailrace.engine.sites import Site
from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.core.items import (
    GAPS,
    NUMBER,
    answers,
    as_numbers,
    column,
    column_name,
    is_text,
    n_choices,
    padded,
)
from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.stats import Array, require_finite
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.summary import details_table
from tailrace.jobs.probe.conditions import kept_labels
from tailrace.jobs.probe.settings import ProbeLabelSettings
from tailrace.jobs.probe.solver import Target
from tailrace.store.names import find_column
from tailrace.store.segment import site_words

MOST_CLASSES = 1000
_MOST_NUMBERED_CLASSES = 26  # whole numbers with more values than this are taken as a quantity
# Stores that are read as one may spell the same two classes in different ways.
_TRUTH_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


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
    def of(cls, store: Store, name: str | None, settings: ProbeLabelSettings, kept: Array) -> Self:
        """The column `name` of the `kept` items. By default the answer, or else `label`."""
        items = kept_labels(store, name or "label", kept)
        if name is None:
            unanswered = items["answer"].null_count == len(items)
            name = "label" if unanswered and find_column(items.column_names, "label") else "answer"
        label = cls._of_values(store, items, column_name(store, name, "label"), settings.task)
        return label if settings.positive is None else label._detecting(settings.positive)

    @classmethod
    def _of_values(cls, store: Store, items: pa.Table, name: str, task: str | None) -> Self:
        values = column(items, name, "label")
        classes = pc.unique(values.drop_null()).sort().to_pylist()
        if not classes:
            raise InputError(
                f"no item has a value for {name!r}. Name the column to predict with --label; "
                f"the items have {', '.join(store.columns)}."
            )
        if name == "answer" and task != "regress" and store.identity["format"] == "cloze":
            return cls(name, "candidate", [False, True])
        if len(classes) < 2:
            raise InputError(f"every item has the same {name!r}, so there is nothing to predict.")
        if task == "regress" or (task is None and name != "answer" and is_quantity(values)):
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
        if any(isinstance(value, float) and np.isinf(value) for value in classes):
            raise InputError(f"{name!r} has a value that is not finite. Correct the labels.")
        by_place = name == "answer" and n_choices(items).any()
        return cls(name, "choice" if by_place else "class", classes)

    def _detecting(self, positive: Any) -> Self:
        """With the class `positive` last. It matches as text, since a command line has no types."""
        if not self.detects:
            raise InputError(
                f"positive must be one of two classes, and {self.name!r} is not read as two. "
                "Leave out --positive."
            )
        matches = [value for value in self.classes if str(value) == str(positive)] or [
            value for value in self.classes if str(value).lower() == str(positive).lower()
        ]
        if len(matches) != 1:
            raise InputError(f"positive must be one of the classes {self.classes}.")
        return replace(self, classes=sorted(self.classes, key=matches.__contains__))

    @property
    def of_choices(self) -> bool:
        """Whether the probe picks one of each item's choices."""
        return self.kind in ("choice", "candidate")

    @property
    def detects(self) -> bool:
        """Whether there is a negative and a positive class, and so an AUROC."""
        if self.kind == "choice":
            return sorted(self.classes) == [0, 1]
        return self.is_binary

    @property
    def is_binary(self) -> bool:
        """Whether it is a category with two values, so that a threshold flags the second."""
        return self.kind == "class" and len(self.classes) == 2

    @property
    def sides(self) -> tuple[int, int]:
        """The negative and the positive class, as the numbers that `truth` gives."""
        no, yes = self.classes if self.of_choices else (0, 1)
        return no, yes

    def margins(self, details: pa.Table) -> Array:
        """How far each row of `details` favours the positive class over the negative one."""
        scores, (no, yes) = padded(details["scores"], -np.inf).astype(np.float64), self.sides
        return np.asarray(scores[:, yes] - scores[:, no])

    def notes(self) -> list[str]:
        if self.is_binary:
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
        """What the solver is to predict for each span, from every item's `truth`."""
        values = truth[spans.item]
        if self.kind == "number":
            return Target(values, None)
        if self.kind == "candidate":
            values = values == spans.candidate
        elif self.kind == "choice":
            values = np.argmax(values[:, None] == np.array(self.classes), axis=1)
        return Target(values.astype(np.int64), len(self.classes))

    def details(self, layer: Site, spans: Spans, outputs: Array, n_options: Array) -> pa.Table:
        """From a probe's `outputs` [spans, outputs]. `n_options` is by item of the store."""
        require_finite(outputs, f"the probe's output at {site_words(layer)}")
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
            if len(stranded := items[np.isinf(scores).all(1)]):
                raise InputError(
                    f"item {stranded[0]} has no choice in a place where a training item had its "
                    "answer. Fit the probe on items whose answers are in every place."
                )
            scores = log_softmax(scores, axis=1)
        return details_table(items, layer, scores.argmax(1), scores, n)

    def numbers(self, predictions: pa.ChunkedArray) -> Array:
        """Predictions as the numbers that `truth` gives."""
        return self._class_numbers(predictions) if self.kind == "class" else np.asarray(predictions)

    def _class_numbers(self, values: pa.Array | pa.ChunkedArray) -> Array:
        """Classes match as text, so that 1 from a CSV file is the 1 of a JSON file."""
        places = pc.index_in(values.cast(pa.string()), pa.array(self.classes).cast(pa.string()))
        if strange := values.filter(pc.and_(values.is_valid(), places.is_null()))[:1].to_pylist():
            raise InputError(
                f"{self.name!r} has the value {strange[0]!r} here, but the probe was fitted on "
                f"{self.classes[:10]}. Use the same values in both stores."
            )
        return np.asarray(places.cast(pa.float64()))


def _doubt(classes: list[str]) -> str | None:
    """Why these texts may be slips of typing or saving, and not so many classes."""
    numbers = [text.replace(",", ".") for text in classes if re.match(NUMBER, text)]
    if 2 * len(numbers) > len(classes) and is_quantity(pa.array(numbers)):
        if len(numbers) == len(classes):
            return "looks like numbers with a decimal comma, which --task regress reads as such"
        odd = next(text for text in classes if not re.match(NUMBER, text))
        return f"is mostly numbers, but has {excerpt(odd)}"
    spellings: dict[str | float, str] = {}
    for text in classes:
        if text.strip() in GAPS:
            return f"has the value {text!r}, which may mean that an item has no label"
        word = text.strip().casefold()
        is_number = re.match(NUMBER, text)
        plain = float(text.replace(",", ".")) if is_number else _TRUTH_VALUES.get(word, word)
        if (first := spellings.setdefault(plain, text)) != text:
            return f"has both {excerpt(first)} and {excerpt(text)}"
    return None


def _with_points(texts: pa.Array) -> pa.Array:
    """Decimal commas as points, unless each comma could be one between thousands."""
    decimal = pc.any(pc.match_substring_regex(texts, r",(\d{1,2}|\d{4,})\s*$|^[-\s]*0,")).as_py()
    dotted = pc.any(pc.match_substring(texts, ".")).as_py()
    return pc.replace_substring(texts, ",", ".") if decimal and not dotted else texts


def is_quantity(values: pa.Array) -> bool:
    """Whether they are numbers with a fraction or with too many values to be classes."""
    numbers = as_numbers(values.drop_null())
    if numbers is None:
        return False
    distinct = np.unique(numbers)
    return len(distinct) > 2 and bool(
        len(distinct) > _MOST_NUMBERED_CLASSES or (distinct % 1).any()
    )
