"""Scoring a store with fitted weights."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.engine.sites import Site
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.items import interval_notes, label_columns, n_choices
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.splits import Relations
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.summary import left_out, seen_notes, with_seen
from tailrace.jobs.probe.labels import Label
from tailrace.jobs.probe.metrics import Scored
from tailrace.jobs.probe.reading import ProbeReading
from tailrace.jobs.probe.sites import plot_heads, read_details, with_heads
from tailrace.jobs.probe.vectors import Vectors
from tailrace.store.names import find_column

VERSION = 2  # of the scores that are saved
_NO_RECORD = (
    "Tailrace 0.2 saved this probe with no record of its training items, so any that are here "
    "count in these metrics. Fit it again to have them left out."
)


@dataclass(frozen=True, kw_only=True)
class FittedLayers:
    """A probe at one site or more."""

    reading: ProbeReading
    layers: list[Site]
    weights_at: Callable[[Site], Array]  # a layer's [width + 1, outputs]
    source: dict[str, Any]  # what identifies those weights
    trained_on: Array | None  # the record of its training items

    def score(self, context: Context, vectors: Vectors, group: str | None = None) -> Result:
        """Predict every item, and measure on those that are labelled and were not trained on."""
        store, label = context.store, self.reading.label
        items = np.unique(vectors.spans.item)
        truth = np.full(len(items), np.nan)
        columns = label_columns(store, label.name)
        if find_column(store.columns, label.name):
            truth = label.truth(columns)[items]
        own_group = self.reading.group and find_column(store.columns, self.reading.group)
        relations = Relations.of_store(store, own_group)
        groups = (Relations.of_store(store, group) if group else relations).groups[items]
        seen = np.zeros(len(items), bool)
        if self.trained_on is not None:
            seen = relations.among(self.trained_on)[items]

        settings = {"readout": "applied probe", **asdict(self.reading), "source": self.source}
        settings["scored_pool"] = vectors.pool
        results = context.results("applied-probe", settings, version=VERSION)
        predict = partial(_predict, label, vectors, self.weights_at, n_choices(columns))
        context.map_layers(results, self.layers, predict, "probe")
        scored = Scored(label, results, np.where(seen, np.nan, truth), groups)

        unlabelled = np.isnan(truth)
        notes = [f"No item has {label.name!r}, so there are predictions and no metrics."]
        if not unlabelled.all():
            notes = left_out(int(unlabelled.sum()), len(items), f"they have no {label.name!r}")
            notes += [_NO_RECORD] if self.trained_on is None else seen_notes(seen, own_group)
        notes += self.reading.notes(vectors) + interval_notes(groups[~unlabelled & ~seen])
        summary = with_heads(context.summarise(self.layers, scored.rows))
        return Result(
            summary,
            with_seen(read_details(results, self.layers), seen),
            results.settings | {"layers": self.layers},
            title=f"Probe for {label.name!r}, applied to {store.path}",
            notes=notes + label.notes(),
            path=results.path,
            draw=partial(plot_heads, summary) if "head" in summary.column_names else None,
        )


def _predict(
    label: Label,
    vectors: Vectors,
    weights_at: Callable[[Site], Array],
    n_options: Array,
    layer: Site,
) -> pa.Table:
    weights = weights_at(layer)
    blocks = (x for _, x in vectors.blocks(layer))
    outputs = np.vstack([x if vectors.scores else x @ weights[:-1] + weights[-1] for x in blocks])
    return label.details(layer, vectors.spans, outputs, n_options)
