"""Scoring a store with fitted weights."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tailrace.engine.sites import Site
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import interval_notes, label_columns, n_choices
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.splits import Relations
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.summary import left_out, seen_notes, with_seen
from tailrace.jobs.probe.centring import centring_notes
from tailrace.jobs.probe.metrics import Scored
from tailrace.jobs.probe.outputs import ProbeMap, StoreScorer
from tailrace.jobs.probe.plots import heads_plot
from tailrace.jobs.probe.reading import ProbeReading
from tailrace.jobs.probe.sites import read_one, with_heads
from tailrace.jobs.probe.threshold import Threshold
from tailrace.jobs.probe.vectors import Vectors
from tailrace.kernels.hashing import array_digest
from tailrace.store.names import find_column
from tailrace.store.results import Results

VERSION = 2  # of the scores that are saved
_NO_RECORD = (
    "Tailrace 0.2 saved this probe with no record of its training items, so any that are here "
    "count in these metrics. Fit it again to have them left out."
)
_CONTROL_SEEN = "The control store's negatives set the threshold, so they count as training data."


@dataclass(frozen=True, kw_only=True)
class FittedLayers:
    """A probe at one site or more."""

    reading: ProbeReading
    layers: list[Site]
    map_at: Callable[[Site], ProbeMap]
    source: dict[str, Any]  # what identifies those maps
    trained_on: Array | None  # the record of its training items, and of any control's
    thresholds: Mapping[Site, Threshold] = field(default_factory=dict)  # if a control set them

    def score(self, context: Context, vectors: Vectors, group: str | None = None) -> Result:
        """Predict every item, and measure on those that are labelled and were not trained on."""
        store, reading, label = context.store, self.reading, self.reading.label
        items, own_group = np.unique(vectors.spans.item), self._own_group(vectors)
        truth = reading.truth(vectors)
        relations = Relations.of_store(store, own_group)
        groups = (Relations.of_store(store, group) if group else relations).groups[items]
        seen, unlabelled = self._seen(relations)[items], np.isnan(truth[items])
        results = self._predict(context, vectors)
        counted = np.where(seen, np.nan, truth[items])
        scored = Scored(label, results, counted, groups, self.thresholds)
        summary = with_heads(context.summarise(self.layers, scored.rows))
        details = scored.details(self.layers)

        notes = [f"No item has {label.name!r}, so there are predictions and no metrics."]
        if not unlabelled.all():
            notes = left_out(int(unlabelled.sum()), len(items), f"they have no {label.name!r}")
            notes += [_NO_RECORD] if self.trained_on is None else seen_notes(seen, own_group)
            notes += [_CONTROL_SEEN] if self.thresholds and seen.any() else []
        notes += reading.notes(vectors) + interval_notes(groups[~unlabelled & ~seen])
        notes += centring_notes(label, vectors, truth) if reading.center else []
        notes += self.thresholds[self.layers[0]].notes(vectors.pool) if self.thresholds else []
        remedy = "Set it on a store of negatives like these, with control= (--control)"
        remedy += " and no centring." if reading.center else ", or try center=True (--center)."
        notes += scored.threshold_notes(self.layers, summary, details, remedy)
        return Result(
            summary,
            with_seen(details, seen),
            results.settings | {"layers": self.layers},
            title=f"{reading.title}, applied to {store.path}",
            notes=notes + label.notes(),
            path=results.path,
            draw=heads_plot(summary),
        )

    def calibrated(self, context: Context, control: Vectors, false_positives: float) -> Self:
        """With a threshold at each site, set on the control's negative and unlabelled items.

        Those items join the record, so that no false-positive rate is measured on them.
        """
        label, items = self.reading.label, np.unique(control.spans.item)
        require_threshold(self.reading)
        relations = Relations.of_store(context.store, self._own_group(control))
        usable = (~self._seen(relations) & (self.reading.truth(control) != 1))[items]
        results, groups = self._predict(context, control), relations.groups[items[usable]]
        thresholds = {}
        for site in self.layers:
            scores = label.margins(read_one(results, site))[usable]
            thresholds[site] = Threshold.of(scores, groups, false_positives, control.pool)
        record = self.trained_on
        if record is not None:
            record = np.union1d(record, relations.record(items[usable]))
        return replace(self, thresholds=thresholds, trained_on=record)

    def _own_group(self, vectors: Vectors) -> str | None:
        return self.reading.group and find_column(vectors.store.columns, self.reading.group)

    def _seen(self, relations: Relations) -> Array:
        """Whether each of a store's items is related to one that the probe was fitted on."""
        if self.trained_on is None:
            return np.zeros(len(relations.groups), bool)
        return relations.among(self.trained_on)

    def _predict(self, context: Context, vectors: Vectors) -> Results:
        settings = {"readout": "applied probe", **asdict(self.reading), "source": self.source}
        settings |= {"scored_pool": vectors.pool, "items": array_digest(vectors.spans.item)}
        results = context.results("applied-probe", settings, version=VERSION)
        n_options = n_choices(label_columns(context.store))
        work = partial(predict, self.reading, vectors, self.map_at, n_options)
        context.map_layers(results, self.layers, work, "probe")
        return results


def require_threshold(reading: ProbeReading) -> None:
    """Refuse a control for a probe that has no threshold, or whose scores move with its store."""
    if not reading.label.is_binary:
        raise InputError(
            f"a control sets the threshold between two classes, and {reading.label.name!r} is not "
            "read as two."
        )
    if reading.center:
        raise InputError(
            "a control has one class, so centring it would move its scores onto the threshold. "
            "Use a control or --center, not both."
        )


def predict(
    reading: ProbeReading,
    vectors: Vectors,
    map_at: Callable[[Site], ProbeMap],
    n_options: Array,
    layer: Site,
) -> pa.Table:
    """One layer's details. `n_options` is by item of the store."""
    outputs = StoreScorer(map_at(layer), layer, reading.window, vectors).span_scores(vectors)
    return reading.label.details(layer, vectors.spans, outputs, n_options)
