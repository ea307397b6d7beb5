"""The transfer matrix: how a probe of each training store does on each test store."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.store import Store
from tailrace.jobs.probe.experiment import Experiment, stacked
from tailrace.jobs.probe.plots import matrix_plot, plot_matrices
from tailrace.jobs.probe.training import TrainingSet
from tailrace.jobs.probe.vectors import store_numbers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TOGETHER = "all"
_OWN_STORE = (
    "A probe's figure on a store that it was fitted on is cross-validated, at the layer that did "
    "best on its training items."
)


def transfer_matrix(experiment: Experiment) -> Result:
    """A row for each training store and each test store, and then for all of the first together."""
    if not experiment.tests:
        raise InputError("a transfer matrix needs stores to test on. Name them with test=.")
    store, rows, notes = experiment.training.context.store, {}, []
    members = store.members()
    for index, member in enumerate(members if len(members) > 1 else []):
        try:
            rows[member.path] = _row(_fitted_on_one(experiment, index))
        except InputError as error:  # such as TTPD on a store of one polarity
            notes.append(f"{member.path} has no row of its own: {str(error).splitlines()[0]}")
    rows[_TOGETHER if len(members) > 1 else store.path] = _row(experiment)
    matrix = stacked("train", rows)
    notes += [_OWN_STORE] if "fold" in matrix.details.column_names else []
    return replace(
        matrix,
        title=f"{experiment.training.reading.title}, from each training store to each test store",
        notes=[*notes, *matrix.notes],
        draw=matrix_plot(matrix.summary),
    )


def plot_transfer(experiment: Experiment, summary: pa.Table) -> "Figure":
    """The matrix of several training stores and, with several layers or one store, theirs."""
    if "test" not in summary.column_names:
        summary = summary.add_column(0, "test", pa.repeat(experiment.tests[0].path, len(summary)))
    if len(experiment.training.context.store.members()) == 1:
        return plot_matrices([summary])
    by_layer = [summary] if len(experiment.keys) > 1 else []
    return plot_matrices([transfer_matrix(experiment).summary, *by_layer])


def _fitted_on_one(experiment: Experiment, index: int) -> Experiment:
    """The same experiment, with only one of the training stores to fit on."""
    whole, settings = experiment.training, experiment.settings
    store = whole.context.store
    among = store_numbers(store, np.arange(store.n_items)) == index
    if not (among & whole.kept).any():
        raise InputError("the filter keeps none of its items.")
    training = TrainingSet(whole.context, whole.label.name, settings, whole.vectors.codes, among)
    training.relations = whole.relations
    return replace(experiment, training=training)


def _row(experiment: Experiment) -> Result:
    """One probe on every test store. It picks its own layer, so no test store has a say."""
    key = experiment.training.best_layer(experiment.keys)
    return stacked("test", dict(_cells(replace(experiment, keys=[key]))))


def _cells(experiment: Experiment) -> Iterator[tuple[str, Result]]:
    """A store that the probe was fitted on is cross-validated, unless a filter left some of it."""
    plain = experiment.settings.test_where is None and experiment.control is None
    fitted_on = _fitted_on(experiment.training) if plain else {}
    for test, result in zip(experiment.tests, experiment.score_each(experiment.keys), strict=True):
        if result.summary["n"][0].as_py() == 0 and test.fingerprint in fitted_on:
            result = experiment.cross_validate(fitted_on[test.fingerprint])
        yield test.path, result


def _fitted_on(training: TrainingSet) -> dict[str, Store | None]:
    """By fingerprint, each store that has training items. None is the whole, if all have."""
    whole = training.context.store
    members = whole.members()
    used = [members[index] for index in np.unique(training.vectors.stores)]
    each: dict[str, Store | None] = {member.fingerprint: member for member in used}
    return each | ({whole.fingerprint: None} if len(used) == len(members) else {})
