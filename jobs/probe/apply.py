"""What a fitted probe reads in a store, and how well it does there."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.context import open_results
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import facts, interval_notes, n_choices, subset
from tailrace.jobs.core.layers import Workers, choose_layers, require_weights
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.summary import Row, left_out
from tailrace.jobs.probe.labels import Label
from tailrace.jobs.probe.vectors import Pool, Vectors, stored_pool
from tailrace.jobs.sae.features import Features, encoded_layers
from tailrace.jobs.sae.features import features as open_features
from tailrace.store.io.location import Location
from tailrace.store.names import find_column
from tailrace.store.results import Results

_MEANT = "If that is meant, pass other_weights=True (--other-weights)."


@dataclass(frozen=True, kw_only=True)
class Reading:
    """All that a probe is, besides its layer and its weights."""

    label: Label
    pool: Pool
    d_model: int
    model: str
    origin: dict[str, Any]  # the model's fingerprints
    saes: dict[str, str] | None = None  # by layer, the autoencoders whose features it reads

    def vectors(
        self, store: Store, other_weights: bool, codes: dict[int, Features] | None
    ) -> Vectors:
        """What this probe reads in `store`, if it can be used there."""
        self.check(store.identity, store.d_model, other_weights)
        for layer, code in (codes or {}).items():
            if code.sae != (self.saes or {}).get(str(layer)):
                raise InputError(
                    f"the probe does not read the features that {store.path} has at layer {layer}. "
                    "Encode both stores with the same autoencoder."
                )
        by_candidate = self.label.kind == "candidate"
        if self.label.of_choices and (store.identity["format"] == "cloze") != by_candidate:
            format = "cloze" if by_candidate else "letters"
            raise InputError(
                f"this probe picks answers in {format}; capture with --format {format}."
            )
        spans = Spans.of(store, candidates=by_candidate)
        if self.label.of_choices:
            spans = spans[n_choices(store.items)[spans.item] > 0]
        if not len(spans):
            raise InputError(f"{store.path} has no choices for this probe to pick from.")
        return Vectors(store, spans, stored_pool(store) or self.pool, codes).pooled()

    def check(self, identity: dict[str, Any], d_model: int, other_weights: bool) -> None:
        if d_model != self.d_model:
            raise InputError(
                f"the probe reads vectors of {self.d_model}, and these have {d_model}."
            )
        if not other_weights:
            require_weights(self.origin, identity, "the probe", _MEANT)


def stored_codes(
    store: Store, layers: Layers | None, source: Any, out: Location | None
) -> dict[int, Features] | None:
    """The features that `sae encode` left, in `out` or the store. `source`: True, or which ones."""
    if not source:
        return None
    folder = out if out and encoded_layers(store, out) else None
    chosen = choose_layers(
        store, (encoded_layers(store, folder) or None) if layers is None else layers
    )
    sae = None if source is True else source
    return {layer: open_features(store, layer, sae=sae, out=folder) for layer in chosen}


def score_store(
    reading: Reading,
    vectors: Vectors,
    layers: list[int],
    weights_at: Callable[[int], Array],
    source: dict[str, Any],
    out: Location | None,
    where: Workers,
) -> Result:
    """Apply fitted weights to a store. `source` is what identifies the weights."""
    store, label = vectors.store, reading.label
    items = np.unique(vectors.spans.item)
    labelled = find_column(store.items.column_names, label.name)
    truth = label.truth(store.items)[items] if labelled else np.full(len(items), np.nan)
    settings = {"readout": "applied probe", **asdict(reading), "source": source}
    results = open_results(store, "applied-probe", settings, out)
    score = partial(_score, label, vectors, weights_at, n_choices(store.items))
    where.compute(results, layers, score, "probe")
    notes = left_out(int(np.isnan(truth).sum()), len(items), f"they have no {label.name!r}")
    if np.isnan(truth).all():
        notes = [f"No item has {label.name!r}, so there are predictions and no scores."]
    if vectors.pool != ("mean" if reading.pool == "none" else reading.pool):
        notes.append(f"It was fitted with pool {reading.pool}, and this store has {vectors.pool}.")
    clusters, known = subset(facts(store.items), items), ~np.isnan(truth)
    notes += interval_notes(int(known.sum()), subset(clusters, known))
    return Result(
        summarise(label, results, layers, truth, clusters, where),
        results.read(layers),
        settings | {"layers": layers},
        title=f"Probe for {label.name!r}, applied to {store.path}",
        notes=notes + label.notes(),
        path=results.path,
    )


def summarise(
    label: Label,
    results: Results,
    layers: list[int],
    truth: Array,
    clusters: Array | None,
    where: Workers,
) -> pa.Table:
    return where.summarise(layers, partial(_measure, label, results, truth, clusters))


def _measure(
    label: Label, results: Results, truth: Array, clusters: Array | None, layers: list[int]
) -> list[Row]:
    known = ~np.isnan(truth)
    if not known.any():
        figure = "r2" if label.kind == "number" else "accuracy"
        return [{figure: None, "low": None, "high": None, "n": 0} for _ in layers]
    parts = [results.read([layer]).filter(known) for layer in layers]
    return label.measure(parts, truth[known], subset(clusters, known))


def _score(
    label: Label,
    vectors: Vectors,
    weights_at: Callable[[int], Array],
    n_options: Array,
    layer: int,
) -> pa.Table:
    weights = weights_at(layer)
    outputs = np.vstack([x @ weights[:-1] + weights[-1] for _, x in vectors.blocks(layer)])
    return label.details(layer, vectors.spans, outputs, n_options)
