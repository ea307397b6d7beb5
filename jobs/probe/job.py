"""Linear probes: cross-validated on one store, or fitted on one and scored on another."""

from dataclasses import dataclass, field, replace

import numpy as np

from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import interval_notes
from tailrace.jobs.core.layers import choose_layers
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.splits import grouping_columns
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.probe.direction import Probe
from tailrace.jobs.probe.metrics import Scored
from tailrace.jobs.probe.settings import ProbeSettings
from tailrace.jobs.probe.training import TrainingSet
from tailrace.jobs.probe.vectors import stored_codes, stored_pool
from tailrace.store.names import find_column


@dataclass(frozen=True, repr=False, eq=False)
class ProbeResult(Result):
    """A probe's metrics by layer. `probe()` gives the probe itself."""

    _training: TrainingSet = field(kw_only=True)

    def probe(self, layer: int | None = None) -> Probe:
        """The probe fitted on all the training items.

        By default `layer` is the one of the summary's layers that does best in cross-validation on
        the training store. A test store has no say in it.
        """
        training = self._training
        if layer is None:
            layer = training.best_layer(self.summary["layer"].to_pylist())
        (layer,) = choose_layers(training.context.store, layer)
        if (codes := training.vectors.codes) and layer not in codes:
            raise InputError(f"the probe read features at layers {[*codes]} only.")
        fitted = training.fit_whole([layer])
        return Probe(layer, fitted.weights_at(layer), fitted.reading, fitted.trained_on)


@public(ProbeSettings)
def probe(settings: ProbeSettings) -> ProbeResult:
    """How well a linear probe reads a label from each layer: out of fold, or on a test store.

    Test items that are related to a training item get predictions, and count in no metric.
    """
    context = Context.of(settings)
    codes = stored_codes(context.store, settings.layers, settings.features, context.out)
    layers = choose_layers(context.store, codes or settings.layers)
    training = TrainingSet(context, settings.label, settings, codes)
    if settings.test is None:
        result = _cross_validate(training, layers)
    else:
        result = _transfer(training, open_store(settings.test), layers, settings)
    return ProbeResult(**vars(result), _training=training)


def _cross_validate(training: TrainingSet, layers: list[int]) -> Result:
    context, settings, label = training.context, training.settings, training.label
    results, truth = training.out_of_fold(layers), training.truth[training.items]
    grouped_by = grouping_columns(context.store.items, training.group)
    notes = training.notes() + label.notes() + interval_notes(training.groups)
    if grouped_by:
        notes.append(f"Items with the same {' or '.join(grouped_by)} stay in one fold.")
    if label.kind == "class":
        class_of_pair, _ = np.unique(np.stack([truth, training.folds]), axis=1)
        if lone := int((np.unique(class_of_pair, return_counts=True)[1] == 1).sum()):
            notes.append(f"{lone} of the classes lie in one fold, so are never predicted there.")
    asked = {"folds": settings.folds, "seed": settings.seed, "group": ["prompt", *grouped_by]}
    return Result(
        context.summarise(layers, Scored(label, results, truth, training.groups).rows),
        results.read(layers),
        results.settings | asked | {"layers": layers},
        title=f"Probe for {label.name!r} on {context.store.path}",
        notes=notes + training.below_chance(results, layers),
        path=results.path,
    )


def _transfer(
    training: TrainingSet, test: Store, layers: list[int], settings: ProbeSettings
) -> Result:
    reading, context = training.reading, replace(training.context, store=test)
    shared = [layer for layer in layers if settings.layers is not None or layer in test.layers]
    layers = choose_layers(test, shared or layers)
    reading.check_model(test, test.d_model, settings.other_weights)
    pool = settings.test_pool
    if pool is None and settings.pool == "last" and not stored_pool(test):
        pool = "last"
    codes = stored_codes(test, layers, settings.features, context.out)
    vectors = reading.vectors(test, codes, pool)
    if find_column(test.items.column_names, reading.label.name):
        reading.label.truth(test.items)  # so that a class that it cannot know is refused at once
    result = training.fit_whole(layers).score(context, vectors)
    return replace(result, notes=[*result.notes, *(f"In training: {n}" for n in training.notes())])
