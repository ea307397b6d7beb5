"""Linear probes: cross-validated on one store, or fitted on one and scored on another."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tailrace.engine.sites import Site, canonical
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import interval_notes, label_columns
from tailrace.jobs.core.layers import choose_sites
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.splits import grouping_columns
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.probe.direction import Probe
from tailrace.jobs.probe.metrics import Scored
from tailrace.jobs.probe.settings import ProbeSettings
from tailrace.jobs.probe.sites import Probed, each_head, plot_heads, read_details, with_heads
from tailrace.jobs.probe.training import TrainingSet
from tailrace.jobs.probe.vectors import stored_codes, stored_pool
from tailrace.jobs.sae.features import encoded_sites
from tailrace.store.names import find_column


@dataclass(frozen=True, repr=False, eq=False)
class ProbeResult(Result):
    """A probe's metrics by layer or site. `probe()` gives the probe itself."""

    _training: TrainingSet = field(kw_only=True)
    _sites: list[Site] = field(kw_only=True)

    def probe(self, layer: Site | None = None, *, head: int | None = None) -> Probe:
        """The probe fitted on all the training items.

        Args:
            layer: A layer or another site. By default the one of the summary's that does best in
                cross-validation on the training store. A test store has no say in it.
            head: Fit on this head of the site alone.
        """
        training, store = self._training, self._training.context.store
        if layer is None and head is not None:
            raise InputError("name the site whose head is meant.")
        probed = (
            Probed.of(training.best_layer(self._sites))
            if layer is None
            else Probed(canonical(layer), head)
        )
        if codes := training.vectors.codes:
            if probed.key not in codes:
                raise InputError(f"the probe read features at layers {[*codes]} only.")
        else:
            choose_sites(store, [probed.site])
            if probed.head is not None and probed.key not in each_head(store, [probed.site]):
                raise InputError(f"{probed.site} has no head {probed.head}.")
        fitted = training.fit_whole([probed.key])
        return Probe(
            probed.site,
            fitted.weights_at(probed.key),
            fitted.reading,
            fitted.trained_on,
            head=probed.head,
            shape=None if codes else tuple(store.shape(probed.site)),
        )


@public(ProbeSettings)
def probe(settings: ProbeSettings) -> ProbeResult:
    """How well a linear probe reads a label from each site: out of fold, or on a test store.

    Test items that are related to a training item get predictions, and count in no metric.
    """
    context = Context.of(settings)
    store, sites, layers = context.store, settings.sites, settings.layers
    codes = stored_codes(store, sites, layers, settings.features, context.out)
    if settings.per_head and sites is None and layers is None:
        sites = [site for site in store.sites if len(store.shape(site)) == 2] or None
    chosen = list(codes) if codes else choose_sites(store, sites, layers)
    test = None if settings.test is None else open_store(settings.test)
    if test is not None and settings.sites is None and layers is None:
        there = encoded_sites(test, context.out) + encoded_sites(test) if codes else test.sites
        chosen = [site for site in chosen if site in there] or chosen
    if test is not None and not codes:
        choose_sites(test, chosen)
    chosen = each_head(store, chosen) if settings.per_head else chosen
    training = TrainingSet(context, settings.label, settings, codes)
    if test is None:
        result = _cross_validate(training, chosen)
    else:
        result = _transfer(training, test, chosen, settings)
    return ProbeResult(**vars(result), _training=training, _sites=chosen)


def _cross_validate(training: TrainingSet, layers: list[Site]) -> Result:
    context, settings, label = training.context, training.settings, training.label
    results, truth = training.out_of_fold(layers), training.truth[training.items]
    grouped_by = grouping_columns(context.store, training.group)
    notes = training.notes() + label.notes() + interval_notes(training.groups)
    if grouped_by:
        notes.append(f"Items with the same {' or '.join(grouped_by)} stay in one fold.")
    if label.kind == "class":
        class_of_pair, _ = np.unique(np.stack([truth, training.folds]), axis=1)
        if lone := int((np.unique(class_of_pair, return_counts=True)[1] == 1).sum()):
            notes.append(f"{lone} of the classes lie in one fold, so are never predicted there.")
    asked = {"folds": settings.folds, "seed": settings.seed, "group": ["prompt", *grouped_by]}
    scored = Scored(label, results, truth, training.groups)
    summary = with_heads(context.summarise(layers, scored.rows))
    return Result(
        summary,
        read_details(results, layers),
        results.settings | asked | {"layers": layers},
        title=f"Probe for {label.name!r} on {context.store.path}",
        notes=notes + training.below_chance(results, layers),
        path=results.path,
        draw=partial(plot_heads, summary) if "head" in summary.column_names else None,
    )


def _transfer(
    training: TrainingSet, test: Store, layers: list[Site], settings: ProbeSettings
) -> Result:
    reading, context = training.reading, replace(training.context, store=test)
    test.require_ended()
    reading.check_model(test, test.d_model, settings.other_weights)
    pool = settings.test_pool
    if pool is None and settings.pool == "last" and not stored_pool(test):
        pool = "last"
    codes = stored_codes(test, layers, None, settings.features, context.out)
    vectors = reading.vectors(test, codes, pool)
    if find_column(test.columns, reading.label.name):
        # So that a class that it cannot know is refused at once.
        reading.label.truth(label_columns(test, reading.label.name))
    result = training.fit_whole(layers).score(context, vectors)
    return replace(result, notes=[*result.notes, *(f"In training: {n}" for n in training.notes())])
