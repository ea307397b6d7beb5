"""Linear probes: cross-validated on one store, or fitted on one and scored on another."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from tailrace.jobs.core.context import open_results
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import column_name, facts, interval_notes, n_choices, subset
from tailrace.jobs.core.keywords import check_keywords, field_names, positive_number, whole_number
from tailrace.jobs.core.layers import WEIGHTS, Workers, choose_layers
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.splits import assign_folds, group_columns, group_items, shuffle_within
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.core.summary import left_out
from tailrace.jobs.probe.apply import Reading, score_store, stored_codes, summarise
from tailrace.jobs.probe.direction import Probe
from tailrace.jobs.probe.fit import EVERYTHING, Pipeline, side_by_side
from tailrace.jobs.probe.labels import Label
from tailrace.jobs.probe.solver import Target
from tailrace.jobs.probe.vectors import Pool, Vectors, stored_pool
from tailrace.jobs.sae.features import Features
from tailrace.kernels.hashing import array_digest
from tailrace.store.io.location import Location
from tailrace.store.names import find_column
from tailrace.store.results import Results


@dataclass(frozen=True, kw_only=True)
class ProbeSettings:
    """The keywords of `probe` that shape the fit. See docs/readouts.md."""

    label: str | None = None
    task: str | None = None
    positive: Any = None
    group: str | None = None
    pool: Pool | None = None
    pca: int | None = 256
    C: float = 1.0
    folds: int = 5
    seed: int = 42
    shuffled: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "pca", self.pca or None)  # 0 and False turn it off too
        if self.pca is not None:
            whole_number("pca", self.pca, 1)
        whole_number("folds", self.folds, 2)
        whole_number("seed", self.seed, 0, below=2**32)
        positive_number("C", self.C)
        if self.pool not in (None, "last", "mean", "none"):
            raise InputError(f"pool is {self.pool!r}; use last, mean or none.")


@dataclass(frozen=True, repr=False, eq=False)
class ProbeResult(Result):
    _fit: Callable[[int], Probe] = field(kw_only=True)

    def probe(self, layer: int | None = None) -> Probe:
        """The probe fitted on all the training items, at `layer` or at the best in the summary."""
        if layer is None:
            figures = np.asarray(self.summary.column(1).cast(pa.float64()))
            if np.isnan(figures).all() and len(figures) > 1:
                raise InputError("no layer has a score, so name the layer.")
            layer = self.summary["layer"][int(np.nan_to_num(figures, nan=-np.inf).argmax())].as_py()
        return self._fit(layer)


def probe(
    store: Location | Store,
    label: str | None = None,
    *,
    test: Location | Store | None = None,
    layers: Layers | None = None,
    features: Any = False,
    other_weights: bool = False,
    out: Location | None = None,
    workers: int | None = None,
    address: str | None = None,
    **options: Any,
) -> ProbeResult:
    """How well a linear probe reads a label from each layer: out of fold, or on the store `test`.

    label: a column of the items; by default the right answer. Numbers are ridge-regressed, unless
        task="classify". positive: which of two classes is to be detected.
    group: a column whose equal values stay in one fold, as equal prompts and `fact`s always do.
    pool: of an item's stored tokens, fit on the "last", on their "mean", or on each ("none").
    pca: how many components to keep, or None for no PCA. C: the inverse of the L2 penalty.
    features: True, or the autoencoders, to read their stored features in place of residuals.
    shuffled: also fit a control on shuffled labels. folds, seed: for the cross-validation.
    """
    check_keywords("probe", options, field_names(ProbeSettings), probe)
    where, store = Workers(workers=workers, address=address), open_store(store)
    settings = ProbeSettings(label=label, **options)
    codes = stored_codes(store, layers, features, out)
    chosen = choose_layers(store, codes or layers)
    training = Training(store, settings, codes, out, where)
    if test is None:
        result = training.cross_validate(chosen)
    else:
        test = open_store(test)
        shared = [layer for layer in chosen if layers is not None or layer in test.layers]
        chosen = choose_layers(test, shared or chosen)
        codes = stored_codes(test, chosen, features, out)
        result = training.transfer(training.reading.vectors(test, other_weights, codes), chosen)
    return ProbeResult(**vars(result), _fit=training.probe)


class Training:
    """A store's labelled items, ready to be fitted on."""

    def __init__(
        self,
        store: Store,
        settings: ProbeSettings,
        codes: dict[int, Features] | None,
        out: Location | None,
        where: Workers,
    ) -> None:
        settings = replace(settings, pca=None) if codes else settings
        self.store, self.settings, self.out, self.where = store, settings, out, where
        items = store.items
        unanswered = items["answer"].null_count == len(items) and find_column(
            items.column_names, "label"
        )
        usual = "label" if unanswered else "answer"
        name = column_name(items, usual if settings.label is None else settings.label, "label")
        self.label = label = Label.of(store, name, settings.task, settings.positive)
        self.truth = label.truth(items)
        self.items = np.flatnonzero(~np.isnan(self.truth))
        spans = Spans.of(store, candidates=label.kind == "candidate")
        self.vectors = Vectors(store, spans[np.isin(spans.item, self.items)], self._pool(), codes)
        self.groups = group_columns(items, settings.group)
        self.target = label.target(self.truth, self.vectors.spans)
        self.reading = Reading(
            label=label,
            pool=self.vectors.pool,
            d_model=store.d_model,
            model=store.provenance["model"],
            origin={key: store.identity.get(key) for key in WEIGHTS},
            saes={str(layer): code.sae for layer, code in codes.items()} if codes else None,
        )
        self.record = {
            "label": asdict(label),
            "pool": self.vectors.pool,
            "pca": settings.pca and int(settings.pca),
            "saes": self.reading.saes,
            "C": float(settings.C),
            "labels": array_digest(self.items, self.target.values),
        }
        self.notes = left_out(len(items) - len(self.items), len(items), f"they have no {name!r}")

    def _pool(self) -> Pool:
        asked, stored = self.settings.pool, stored_pool(self.store)
        if stored and asked not in (None, "none", stored):
            raise InputError(
                f"pool {asked} needs a store of tokens, and {self.store.path} has only the "
                f"{stored} vector of each item.\nCapture with --tokens all and no --pool."
            )
        return stored or asked or ("last" if self.label.of_choices else "none")

    def out_of_fold(self, layers: list[int], title: str = "probe") -> tuple[Results, Array]:
        """The saved predictions, and each labelled item's fold. `title` is the progress bar's."""
        items, settings, label = self.store.items, self.settings, self.label
        truth = self.truth[self.items]
        classes = None if label.kind == "number" else truth.astype(np.int64)
        with waiting("drawing folds"):
            groups = group_items(items, self.groups)[self.items]
            folds = assign_folds(groups, classes, settings.folds, settings.seed)
        record = {"readout": "probe", **self.record, "folds": array_digest(folds)}
        targets, extra = [self.target], {"fold": folds}
        if settings.shuffled:
            control, strata = self.truth.copy(), n_choices(items)[self.items] * label.of_choices
            control[self.items] = shuffle_within(truth, strata, settings.seed)
            targets.append(label.target(control, self.vectors.spans))
            extra["shuffled_truth"] = control[self.items]
            record["shuffled"] = array_digest(control[self.items])
        results = open_results(self.store, "probe", record, self.out)
        by_span = folds[np.searchsorted(self.items, self.vectors.spans.item)]
        fit = partial(_out_of_fold, label, targets, n_choices(items), extra)
        self._run(results, layers, fit, by_span, np.unique(folds).tolist(), title)
        return results, folds

    def cross_validate(self, layers: list[int]) -> Result:
        settings, label, truth = self.settings, self.label, self.truth[self.items]
        results, folds = self.out_of_fold(layers)
        clusters = subset(facts(self.store.items), self.items)
        notes = self.notes + label.notes() + interval_notes(len(truth), clusters)
        if len(self.groups) > 1:
            notes.append(f"Items with the same {' or '.join(self.groups[1:])} stay in one fold.")
        if label.kind == "class":
            spread = np.bincount(
                np.unique(truth.astype(np.int64) * settings.folds + folds) // settings.folds
            )
            if lone := int((spread == 1).sum()):
                notes.append(
                    f"{lone} of the classes lie in one fold, so are never predicted there."
                )
        asked = {"folds": settings.folds, "seed": settings.seed, "group": self.groups}
        return Result(
            summarise(label, results, layers, truth, clusters, self.where),
            results.read(layers),
            results.settings | asked | {"layers": layers},
            title=f"Probe for {label.name!r} on {self.store.path}",
            notes=notes,
            path=results.path,
        )

    def transfer(self, vectors: Vectors, layers: list[int]) -> Result:
        if self.settings.shuffled:
            raise InputError("the shuffled control is for cross-validation. Leave out --test.")
        test = vectors.store
        if find_column(test.items.column_names, self.label.name):
            self.label.truth(test.items)  # so that a class that it cannot know is refused at once
        weights_at = partial(_read_weights, self._fit_whole(layers), self.target.width)
        source = {**self.record, "store": self.store.fingerprint}
        result = score_store(
            self.reading, vectors, layers, weights_at, source, self.out, self.where
        )
        notes = [*result.notes, *(f"In training, {note}" for note in self.notes)]
        for name in (name for name in self.groups if name in test.items.column_names):
            seen = self.store.items[name].take(self.items).cast(pa.string()).drop_null()
            shared = pc.sum(pc.is_in(test.items[name].cast(pa.string()), seen.combine_chunks()))
            if count := shared.as_py():
                notes.append(f"{count:,} test items have a {name} that was in the training data.")
        return replace(result, notes=notes)

    def probe(self, layer: int) -> Probe:
        (layer,) = choose_layers(self.store, layer)
        if self.vectors.codes and layer not in self.vectors.codes:
            raise InputError(f"the probe read features at layers {[*self.vectors.codes]} only.")
        weights = _read_weights(self._fit_whole([layer]), self.target.width, layer)
        return Probe(layer, weights, self.reading)

    def _fit_whole(self, layers: list[int]) -> Results:
        record = {"readout": "probe weights", **self.record}
        results = open_results(self.store, "probe-weights", record, self.out)
        one_fold = np.zeros(len(self.vectors.spans), np.int64)
        self._run(results, layers, partial(_fit_weights, self.target), one_fold, [EVERYTHING])
        return results

    def _run(
        self,
        results: Results,
        layers: list[int],
        fit: Callable[[Pipeline, int], pa.Table],
        folds: Array,
        held_out: list[int],
        title: str = "probe",
    ) -> None:
        """Layers run side by side on a BLAS thread each, and folds too if cores are left over."""
        pipeline = Pipeline(
            vectors=self.vectors,
            folds=folds,
            held_out=held_out,
            components=self.settings.pca,
            C=self.settings.C,
        )
        cores = min(torch.get_num_threads(), pipeline.most_at_once())
        with side_by_side() as stop:
            if not self.where.on_ray:
                pending = len(set(layers) - results.committed())
                pipeline = replace(pipeline, threads=max(1, cores // max(pending, 1)), stop=stop)
            self.where.compute(results, layers, partial(fit, pipeline), title, cores)


def _out_of_fold(
    label: Label,
    targets: list[Target],
    n_options: Array,
    extra: dict[str, Array],
    pipeline: Pipeline,
    layer: int,
) -> pa.Table:
    vectors, blocks = pipeline.vectors, pipeline.read(layer)
    fitted = pipeline.fit(blocks, targets)
    weights = {fold: np.hstack([each[fold] for each in fitted]) for fold in pipeline.held_out}
    outputs = np.empty((len(vectors.spans), len(targets) * targets[0].width))
    for span, x in vectors.pooled().blocks(layer) if vectors.pool == "none" else blocks():
        for fold, w in weights.items():
            held_out = pipeline.folds[span] == fold
            outputs[span[held_out]] = x[held_out] @ w[:-1] + w[-1]
    details, *control = (
        label.details(layer, vectors.spans, each, n_options)
        for each in np.hsplit(outputs, len(targets))
    )
    added = extra | ({"shuffled": control[0]["prediction"]} if control else {})
    return pa.table(dict(zip(details.column_names, details.columns, strict=True)) | added)


def _fit_weights(target: Target, pipeline: Pipeline, layer: int) -> pa.Table:
    (fitted,) = pipeline.fit(pipeline.read(layer), [target])
    return pa.table({"weight": fitted[EVERYTHING].ravel()})


def _read_weights(results: Results, width: int, layer: int) -> Array:
    return np.asarray(results.read([layer])["weight"]).reshape(-1, width)
