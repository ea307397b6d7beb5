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
from tailrace.jobs.core.items import column_name, n_choices
from tailrace.jobs.core.layers import site_unit
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.splits import Relations, assign_folds, grouping_columns, shuffle_within
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.summary import left_out
from tailrace.jobs.lens.device import layer_device
from tailrace.jobs.probe.apply import FittedLayers
from tailrace.jobs.probe.below_chance import below_chance_note, layers_below_chance
from tailrace.jobs.probe.centring import centring_notes, require_mixed_stores
from tailrace.jobs.probe.conditions import filter_notes, kept_items, kept_labels
from tailrace.jobs.probe.fit import ProbeFitter, side_by_side
from tailrace.jobs.probe.labels import Label
from tailrace.jobs.probe.layer_fit import LayerFit
from tailrace.jobs.probe.metrics import chance
from tailrace.jobs.probe.passes import EVERYTHING
from tailrace.jobs.probe.polarity import read_polarity
from tailrace.jobs.probe.reading import ProbeReading, ending_of, require_pool, require_tokens
from tailrace.jobs.probe.settings import MethodName, Pool, ProbeFitSettings
from tailrace.jobs.probe.sites import read_one
from tailrace.jobs.probe.solver import Target
from tailrace.jobs.probe.vectors import Codes, Vectors, means_include_first_token
from tailrace.kernels.hashing import array_digest
from tailrace.store.results import Results

VERSION = 3  # of the predictions and the weights that are saved


class TrainingSet:
    """A store's labelled items, ready to be fitted on."""

    def __init__(
        self,
        context: Context,
        label: str | None,
        settings: ProbeFitSettings,
        codes: Codes | None = None,
        among: Array | None = None,
    ) -> None:
        """`among` is whether each item may be used, besides meeting the settings' filter."""
        self.context, self.settings = context, settings
        store = context.store
        self.kept = kept_items(store, settings.where) & (True if among is None else among)
        self.label = Label.of(store, label, settings, self.kept)
        _require_suited(settings.method, self.label)
        self.columns = kept_labels(store, self.label.name, self.kept)
        self.truth = self.label.truth(self.columns)  # for every item, NaN where it has no label
        self.items = np.flatnonzero(~np.isnan(self.truth))
        self.group = settings.group and column_name(store, settings.group, "group")
        spans, pool = Spans.of(store, candidates=self.label.kind == "candidate"), self._pool()

        def vectors_of(items: Array) -> Vectors:
            return Vectors(store, spans[items[spans.item]], pool, codes).without_first_tokens()

        self.vectors = vectors_of(~np.isnan(self.truth))
        self.centre_on = vectors_of(self.kept) if settings.center else None
        self.target = self.label.target(self.truth, self.vectors.spans)
        self.polarity = None
        if settings.method == "ttpd":
            self.polarity = read_polarity(store, settings.polarity, self.items)
        if settings.center or self.polarity:
            require_mixed_stores(self.label, self.vectors, self.truth)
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
            method=settings.method,
            center=settings.center,
            window=settings.window if settings.method == "attention" else None,
        )

    def _pool(self) -> Pool:
        store, asked = self.context.store, self.settings.pool
        if self.settings.method == "attention":
            return require_tokens(store)
        return require_pool(store, asked) or asked or ("last" if self.label.of_choices else "none")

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
        total = int(self.kept.sum())
        notes = filter_notes(self.kept, self.settings.where)
        notes += left_out(total - len(self.items), total, f"they have no {self.label.name!r}")
        notes += [self.polarity.note] if self.polarity else []
        if self.centre_on is not None:
            notes += centring_notes(self.label, self.centre_on, self.truth)
        if self.reading.first_token:
            notes.append("Tailrace 0.2 made these means, with the first token. Capture them again.")
        return notes

    def _shuffled(self, seed: int) -> Array:
        """`truth`, with the labelled items' values permuted."""
        items, truth = self.items, self.truth.copy()
        strata = n_choices(self.columns)[items] if self.label.of_choices else np.zeros(len(items))
        truth[items] = shuffle_within(truth[items], strata, seed)
        return truth

    def out_of_fold(self, layers: Sequence[Site], title: str = "probe") -> Results:
        """Save each item's prediction by the other folds. `title` labels the progress bar."""
        record = {"readout": "probe", **self._record(), "folds": array_digest(self.folds)}
        targets, extra = [self.target], {"fold": self.folds}
        if self.settings.shuffled:
            control = self._shuffled(self.settings.seed)
            targets.append(self.label.target(control, self.vectors.spans))
            extra["shuffled_truth"] = control[self.items]
            record["shuffled"] = array_digest(control[self.items])
        results = self.context.results("probe", record, version=VERSION)
        fitter = self._fitter(self._by_span(self.folds), np.unique(self.folds).tolist())
        predict = partial(self._layer_fit(targets).out_of_fold, n_choices(self.columns), extra)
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
        return self._fit_whole(layers, [self.target])[0]

    def fit_shuffled(self, layers: Sequence[Site], count: int) -> list[FittedLayers]:
        """That many such probes, each of another permutation of the labels."""
        truths = (self._shuffled(self.settings.seed + i) for i in range(count))
        return self._fit_whole(layers, [self.label.target(x, self.vectors.spans) for x in truths])

    def _fit_whole(self, layers: Sequence[Site], targets: list[Target]) -> list[FittedLayers]:
        record = {"readout": "probe weights", **self._record()}
        record["labels"] = array_digest(self.items, *(target.values for target in targets))
        results = self.context.results("probe-weights", record, version=VERSION)
        fitter = self._fitter(np.zeros(len(self.vectors.spans), np.int64), [EVERYTHING])
        layer_fit, trained_on = self._layer_fit(targets), self.relations.record(self.items)
        self._run(results, layers, fitter, layer_fit.whole, "probe")
        return [
            FittedLayers(
                reading=self.reading,
                layers=list(layers),
                map_at=partial(layer_fit.read_map, results, index),
                source=results.settings | {"store": self.context.store.fingerprint, "of": index},
                trained_on=trained_on,
            )
            for index in range(len(targets))
        ]

    def _predicted(self, results: Results, layers: Sequence[Site]) -> Array:
        """The predictions [layers, items], as the numbers that `truth` holds."""
        return np.array([self.label.numbers(read_one(results, n)["prediction"]) for n in layers])

    def _record(self) -> dict[str, Any]:
        """All that decides the weights, besides the store and the folds."""
        centre_on, polarity = self.centre_on, self.polarity
        return {
            "label": asdict(self.label),
            "method": self.settings.method,
            "window": self.reading.window,
            "polarity": polarity and array_digest(polarity.values),
            "centred_on": None if centre_on is None else array_digest(centre_on.spans.item),
            "pool": self.vectors.pool,
            "pca": self.settings.pca,
            "saes": self.reading.saes,
            "C": self.settings.C,
            "labels": array_digest(self.items, self.target.values),
        }

    def _by_span(self, values: Array) -> Array:
        """From a value for each labelled item, one for each of its spans."""
        return np.asarray(values[np.searchsorted(self.items, self.vectors.spans.item)])

    def _layer_fit(self, targets: list[Target]) -> LayerFit:
        polarity = None if self.polarity is None else self._by_span(self.polarity.values)
        return LayerFit(
            reading=self.reading, targets=targets, polarity=polarity, centre_on=self.centre_on
        )

    def _fitter(self, folds: Array, held_out: list[int]) -> ProbeFitter:
        return ProbeFitter(
            vectors=self.vectors,
            folds=folds,
            held_out=held_out,
            components=self.settings.pca,
            C=self.settings.C,
            device=layer_device(self.settings.device, self.context.workers),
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
        each = (replace(fitter, vectors=fitter.vectors.at(site)) for site in layers)
        cores = min(cpu_threads(), *(own.most_at_once() for own in each))
        with side_by_side() as stop:
            if not self.context.workers.on_ray:
                pending = len(set(map(site_unit, layers)) - results.committed())
                fitter = replace(fitter, threads=max(1, cores // max(pending, 1)), stop=stop)
            self.context.map_layers(results, layers, partial(work, fitter), title, cores)


def _require_suited(method: MethodName, label: Label) -> None:
    """Refuse a label that the method has no meaning for."""
    if method == "mean_difference" and label.kind == "number":
        raise InputError(
            f"the method {method} needs classes, and {label.name!r} is a quantity. "
            "Use --method logistic, which regresses it, or --task classify."
        )
    if method in ("ttpd", "attention") and len(label.classes) != 2:
        raise InputError(
            f"the method {method} tells two classes apart, and {label.name!r} is not read as two. "
            "Use --method logistic, or keep two classes with --where."
        )
