"""Fitting probes on a store's labelled items: out of fold, or on all of them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.engine.parallel.devices import cpu_threads
from tailrace.engine.sites import Site
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.fingerprints import fingerprints_of
from tailrace.jobs.core.items import column_name, label_columns, n_choices
from tailrace.jobs.core.layers import site_unit
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.splits import Relations, assign_folds, grouping_columns, shuffle_within
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.summary import left_out
from tailrace.jobs.probe.apply import FittedLayers
from tailrace.jobs.probe.below_chance import below_chance_note, layers_below_chance
from tailrace.jobs.probe.fit import EVERYTHING, ProbeFitter, side_by_side
from tailrace.jobs.probe.labels import Label
from tailrace.jobs.probe.metrics import chance
from tailrace.jobs.probe.reading import ProbeReading, ending_of, require_pool
from tailrace.jobs.probe.settings import Pool, ProbeFitSettings
from tailrace.jobs.probe.sites import read_one
from tailrace.jobs.probe.solver import Target
from tailrace.jobs.probe.vectors import Codes, Vectors, means_include_first_token
from tailrace.kernels.hashing import array_digest
from tailrace.store.results import Results

VERSION = 2  # of the predictions and the weights that are saved


class TrainingSet:
    """A store's labelled items, ready to be fitted on."""

    def __init__(
        self,
        context: Context,
        label: str | None,
        settings: ProbeFitSettings,
        codes: Codes | None = None,
    ) -> None:
        self.context, self.settings = context, settings
        store = context.store
        self.label = Label.of(store, label, settings)
        self.columns = label_columns(store, self.label.name)
        self.truth = self.label.truth(self.columns)  # for every item, NaN where it has no label
        self.items = np.flatnonzero(~np.isnan(self.truth))
        self.group = settings.group and column_name(store, settings.group, "group")
        spans = Spans.of(store, candidates=self.label.kind == "candidate")
        usual: Pool = "last" if self.label.of_choices else "none"
        pool = require_pool(store, settings.pool) or settings.pool or usual
        vectors = Vectors(store, spans[np.isin(spans.item, self.items)], pool, codes)
        self.vectors = vectors.without_first_tokens()
        self.target = self.label.target(self.truth, self.vectors.spans)
        self.reading = ProbeReading(
            label=self.label,
            pool=pool,
            d_model=store.d_model,
            model=store.provenance["model"],
            origin=dict(fingerprints_of(store)),
            saes={str(layer): code.sae for layer, code in codes.items()} if codes else None,
            group=self.group,
            ending=ending_of(store),
            first_token=means_include_first_token(store),
        )

    @cached_property
    def relations(self) -> Relations:
        return Relations.of_store(self.context.store, self.group)

    @property
    def groups(self) -> Array:
        """For each labelled item, a number that is equal for related ones."""
        return np.asarray(self.relations.groups[self.items])

    @cached_property
    def folds(self) -> Array:
        """The fold of each labelled item."""
        classes = None if self.label.kind == "number" else self.truth[self.items].astype(np.int64)
        with waiting("drawing folds"):
            return assign_folds(self.groups, classes, self.settings.folds, self.settings.seed)

    def notes(self) -> list[str]:
        total = self.context.store.n_items
        notes = left_out(total - len(self.items), total, f"they have no {self.label.name!r}")
        if self.reading.first_token:
            notes.append("Tailrace 0.2 made these means, with the first token. Capture them again.")
        return notes

    def out_of_fold(self, layers: Sequence[Site], title: str = "probe") -> Results:
        """Save each item's prediction by the other folds. `title` labels the progress bar."""
        label, n_options = self.label, n_choices(self.columns)
        record = {"readout": "probe", **self._record(), "folds": array_digest(self.folds)}
        targets, extra = [self.target], {"fold": self.folds}
        if self.settings.shuffled:
            strata = n_options[self.items] if label.of_choices else np.zeros(len(self.items))
            control = self.truth.copy()
            control[self.items] = shuffle_within(control[self.items], strata, self.settings.seed)
            targets.append(label.target(control, self.vectors.spans))
            extra["shuffled_truth"] = control[self.items]
            record["shuffled"] = array_digest(control[self.items])
        results = self.context.results("probe", record, version=VERSION)
        by_span = self.folds[np.searchsorted(self.items, self.vectors.spans.item)]
        fitter = self._fitter(by_span, np.unique(self.folds).tolist())
        predict = partial(_predict_out_of_fold, label, targets, n_options, extra)
        self._run(results, layers, fitter, predict, title)
        return results

    def best_layer(self, layers: Sequence[Site]) -> Site:
        """The site that does best out of fold, or the earliest of equal ones."""
        if len(layers) == 1:
            return layers[0]
        try:
            _ = self.folds
        except InputError as error:
            raise InputError(f"name the layer, since none can be picked: {error}") from None
        predicted, truth = self._predicted(self.out_of_fold(layers), layers), self.truth[self.items]
        errors = (predicted - truth) ** 2 if self.label.kind == "number" else predicted != truth
        return layers[int(errors.sum(1).argmin())]

    def below_chance(self, results: Results, layers: Sequence[Site]) -> list[str]:
        """A note, if the out-of-fold `results` show that related items are in different folds."""
        if self.label.kind == "number":
            return []
        store, truth = self.context.store, self.truth[self.items].astype(np.int64)
        predicted = self._predicted(results, layers).astype(np.int64)
        guess = chance(self.label, read_one(results, layers[0]), truth)
        if not (below := layers_below_chance(layers, predicted, truth, self.groups, guess)):
            return []
        used = {"prompt", self.label.name, *grouping_columns(store, self.group)}
        others = store.read_items(self.items, [name for name in store.columns if name not in used])
        return [below_chance_note(below, others, truth, self.settings.folds)]

    def fit_whole(self, layers: Sequence[Site]) -> FittedLayers:
        """The probe at each of `layers`, fitted on all the labelled items."""
        record = {"readout": "probe weights", **self._record()}
        results = self.context.results("probe-weights", record, version=VERSION)
        fitter = self._fitter(np.zeros(len(self.vectors.spans), np.int64), [EVERYTHING])
        self._run(results, layers, fitter, partial(_fit_weights, self.target), "probe")
        return FittedLayers(
            reading=self.reading,
            layers=list(layers),
            weights_at=partial(_read_weights, results, self.target.width),
            source=results.settings | {"store": self.context.store.fingerprint},
            trained_on=self.relations.record(self.items),
        )

    def _predicted(self, results: Results, layers: Sequence[Site]) -> Array:
        """The predictions [layers, items], as the numbers that `truth` holds."""
        return np.array([self.label.numbers(read_one(results, n)["prediction"]) for n in layers])

    def _record(self) -> dict[str, Any]:
        """All that decides the weights, besides the store and the folds."""
        return {
            "label": asdict(self.label),
            "pool": self.vectors.pool,
            "pca": self.settings.pca,
            "saes": self.reading.saes,
            "C": self.settings.C,
            "labels": array_digest(self.items, self.target.values),
        }

    def _fitter(self, folds: Array, held_out: list[int]) -> ProbeFitter:
        components, C = self.settings.pca, self.settings.C
        return ProbeFitter(
            vectors=self.vectors, folds=folds, held_out=held_out, components=components, C=C
        )

    def _run(
        self,
        results: Results,
        layers: Sequence[Site],
        fitter: ProbeFitter,
        work: Callable[[ProbeFitter, Site], pa.Table],
        title: str,
    ) -> None:
        """Layers run side by side on a BLAS thread each, and folds too if cores are left over."""
        cores = min(cpu_threads(), *(_at(fitter, site).most_at_once() for site in layers))
        with side_by_side() as stop:
            if not self.context.workers.on_ray:
                pending = len(set(map(site_unit, layers)) - results.committed())
                fitter = replace(fitter, threads=max(1, cores // max(pending, 1)), stop=stop)
            self.context.map_layers(results, layers, partial(work, fitter), title, cores)


def _at(fitter: ProbeFitter, site: Site) -> ProbeFitter:
    """Sites differ in width, and so in how they are best fitted."""
    return replace(fitter, vectors=fitter.vectors.at(site))


def _predict_out_of_fold(
    label: Label,
    targets: list[Target],
    n_options: Array,
    extra: dict[str, Array],
    fitter: ProbeFitter,
    layer: Site,
) -> pa.Table:
    """One layer's details. A second target is the shuffled control."""
    fitter = _at(fitter, layer)
    vectors, blocks = fitter.vectors, fitter.read(layer)
    fitted = fitter.fit(blocks, targets)
    weights = {fold: np.hstack([each[fold] for each in fitted]) for fold in fitter.held_out}
    outputs = np.empty((len(vectors.spans), len(targets) * targets[0].width))
    for span, x in vectors.pooled().blocks(layer) if vectors.pool == "none" else blocks():
        for fold, w in weights.items():
            held_out = fitter.folds[span] == fold
            outputs[span[held_out]] = x[held_out] @ w[:-1] + w[-1]
    details, *control = (
        label.details(layer, vectors.spans, each, n_options)
        for each in np.hsplit(outputs, len(targets))
    )
    added = extra | ({"shuffled": control[0]["prediction"]} if control else {})
    return pa.table(dict(zip(details.column_names, details.columns, strict=True)) | added)


def _fit_weights(target: Target, fitter: ProbeFitter, layer: Site) -> pa.Table:
    fitter = _at(fitter, layer)
    (fitted,) = fitter.fit(fitter.read(layer), [target])
    return pa.table({"weight": fitted[EVERYTHING].ravel()})


def _read_weights(results: Results, width: int, layer: Site) -> Array:
    return np.asarray(read_one(results, layer)["weight"]).reshape(-1, width)
