"""Probes: cross-validated on some stores, or fitted on them and scored on others."""

from dataclasses import dataclass, field, replace

from tailrace.engine.sites import Site, canonical
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import choose_sites
from tailrace.jobs.core.option_types import listed
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.probe.direction import Probe
from tailrace.jobs.probe.experiment import Experiment
from tailrace.jobs.probe.settings import ProbeSettings
from tailrace.jobs.probe.sites import Probed, concatenated, each_head
from tailrace.jobs.probe.training import TrainingSet
from tailrace.jobs.probe.transfer import plot_transfer, transfer_matrix
from tailrace.jobs.probe.vectors import Codes, stored_codes
from tailrace.jobs.sae.features import encoded_sites


@dataclass(frozen=True, repr=False, eq=False)
class ProbeResult(Result):
    """A probe's metrics by layer or site. `probe()` gives the probe itself."""

    _experiment: Experiment = field(kw_only=True)

    def probe(self, layer: Site | None = None, *, head: int | None = None) -> Probe:
        """The probe fitted on all the training items, with the control's threshold if any.

        Args:
            layer: A layer or another site. By default the one of the summary's that does best in
                cross-validation on the training store. A test store has no say in it.
            head: Fit on this head of the site alone.
        """
        training = self._experiment.training
        key = self._key(layer, head)
        fitted, (site, head) = self._experiment.fit([key]), Probed.of(key)
        widths, linear = tuple(training.vectors.widths(key)), fitted.map_at(key)
        has_shape = len(widths) == 1 and not training.vectors.codes
        return Probe(
            site,
            linear.weights,
            fitted.reading,
            fitted.trained_on,
            head=head,
            shape=tuple(training.context.store.shape(site)) if has_shape else None,
            widths=widths if len(widths) > 1 else None,
            at_mean=linear.at_mean,
            control=fitted.thresholds.get(key),
        )

    def transfer(self) -> Result:
        """The transfer matrix: a probe of each training store, and of all, on each test store.

        Each probe is at the layer that does best in cross-validation on its own training items.
        """
        return transfer_matrix(self._experiment)

    def _key(self, layer: Site | None, head: int | None) -> Site:
        """The key of what the user named, which the training store must have."""
        training, keys = self._experiment.training, self._experiment.keys
        if layer is None:
            if head is not None:
                raise InputError("name the site whose head is meant.")
            return training.best_layer(keys)
        if head is None and isinstance(layer, str) and layer in keys:
            return layer
        probed, store = Probed(canonical(layer), head), training.context.store
        if codes := training.vectors.codes:
            if probed.key not in codes:
                raise InputError(f"the probe read features at layers {[*codes]} only.")
        else:
            choose_sites(store, [probed.site])
            if head is not None and probed.key not in each_head(store, [probed.site]):
                raise InputError(f"{probed.site} has no head {head}.")
        return probed.key


@public(ProbeSettings)
def probe(settings: ProbeSettings) -> ProbeResult:
    """How well a probe reads a label from each site: out of fold, or on one test store or more.

    Test items that are related to a training item get predictions, and count in no metric.
    """
    context = Context.of(settings)
    tests = list({store.path: store for store in map(open_store, listed(settings.test))}.values())
    control = None if settings.control is None else open_store(settings.control)
    codes = stored_codes(
        context.store, settings.sites, settings.layers, settings.features, context.out
    )
    keys = _choose_keys(context, settings, codes, [*tests, *([] if control is None else [control])])
    training = TrainingSet(context, settings.label, settings, codes)
    experiment = Experiment(training, settings, keys, tests, control)
    if not tests:
        result = experiment.cross_validate()
    elif isinstance(settings.test, list | tuple):
        result = experiment.score_tests()
    else:
        (result,) = experiment.score_each(keys)
    if len(tests) > 1 or (tests and len(context.store.members()) > 1):
        summary = result.summary
        result = replace(result, draw=lambda: plot_transfer(experiment, summary))
    return ProbeResult(**vars(result), _experiment=experiment)


def _choose_keys(
    context: Context, settings: ProbeSettings, codes: Codes | None, others: list[Store]
) -> list[Site]:
    """What each probe reads. By default, the sites that the `others` have too."""
    store, sites, layers = context.store, settings.sites, settings.layers
    if settings.per_head and sites is None and layers is None:
        sites = [site for site in store.sites if len(store.shape(site)) == 2] or None
    chosen = list(codes) if codes else choose_sites(store, sites, layers)
    for other in others if settings.sites is None and layers is None else ():
        there = encoded_sites(other, context.out) + encoded_sites(other) if codes else other.sites
        chosen = [site for site in chosen if site in there] or chosen
    if settings.concatenate:
        return [concatenated(chosen)]
    return each_head(store, chosen) if settings.per_head else chosen
