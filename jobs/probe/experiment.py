"""Measuring a probe: out of fold on its training items, or on other stores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tailrace.engine.sites import Site
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.items import interval_notes
from tailrace.jobs.core.layers import choose_sites
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.splits import grouping_columns
from tailrace.jobs.core.store import Store
from tailrace.jobs.probe.apply import FittedLayers, require_threshold
from tailrace.jobs.probe.conditions import filter_notes, kept_items
from tailrace.jobs.probe.metrics import Scored
from tailrace.jobs.probe.plots import heads_plot, matrix_plot
from tailrace.jobs.probe.settings import ProbeSettings, Where
from tailrace.jobs.probe.shuffles import SHUFFLES, with_shuffled
from tailrace.jobs.probe.sites import parts_of, with_heads
from tailrace.jobs.probe.training import TrainingSet
from tailrace.jobs.probe.vectors import Vectors, stored_codes, stored_pool

_RARE_CLASS = "Where one class is rare, go by AUROC, or set it with control= (--control)."
_CONTROL_UNUSED = (
    "The control sets the threshold of the probe that is saved, and not of the folds here."
)


@dataclass(frozen=True, eq=False)
class Experiment:
    """The items that a probe is fitted on, what it reads, and the stores that it meets."""

    training: TrainingSet
    settings: ProbeSettings
    keys: list[Site]  # a probe is fitted for each
    tests: list[Store]
    control: Store | None

    def __post_init__(self) -> None:
        if self.control is not None:
            require_threshold(self.training.reading)

    def cross_validate(self, member: Store | None = None) -> Result:
        """Each training item's prediction by the other folds, and their metrics.

        With `member`, they are only those of that one of the training stores, numbered as in it.
        """
        training, settings, keys = self.training, self.settings, self.keys
        context, label = training.context, training.label
        if self.control is not None:
            self.fit(keys[:1])  # so that one that cannot set a threshold is refused at once
        results, truth = training.out_of_fold(keys), training.truth[training.items]
        grouped_by = grouping_columns(context.store, training.group)
        first, n_items = (0, np.inf) if member is None else (member.first_item, member.n_items)
        numbers = training.items - first
        own = (numbers >= 0) & (numbers < n_items)
        notes = training.notes() + label.notes() + interval_notes(training.groups[own])
        if grouped_by:
            notes.append(f"Items with the same {' or '.join(grouped_by)} stay in one fold.")
        if label.kind == "class":
            class_of_pair, _ = np.unique(np.stack([truth, training.folds]), axis=1)
            if n := int((np.unique(class_of_pair, return_counts=True)[1] == 1).sum()):
                notes.append(f"{n} of the classes lie in one fold, so are never predicted there.")
        notes += [] if self.control is None else [_CONTROL_UNUSED]
        asked = {"folds": settings.folds, "seed": settings.seed, "group": ["prompt", *grouped_by]}
        scored = Scored(label, results, np.where(own, truth, np.nan), training.groups)
        summary, details = with_heads(context.summarise(keys, scored.rows)), scored.details(keys)
        notes += scored.threshold_notes(keys, summary, details, _RARE_CLASS)
        if member is not None:
            details = details.set_column(0, "item", [np.tile(numbers, len(keys))])
            details = details.filter(np.tile(own, len(keys)))
        return Result(
            summary,
            details,
            results.settings | asked | {"layers": keys},
            title=f"{training.reading.title} on {context.store.path}",
            notes=notes + training.below_chance(results, keys),
            path=results.path,
            draw=heads_plot(summary),
        )

    def fit(self, keys: Sequence[Site]) -> FittedLayers:
        """The probes of `keys` from all the training items, with the control's thresholds."""
        if self.control is None:
            return self.training.fit_whole(keys)
        vectors, rate = self._vectors(self.control, keys, None), self.settings.false_positives
        return self.training.fit_whole(keys).calibrated(self._context(self.control), vectors, rate)

    def score_each(self, keys: Sequence[Site]) -> list[Result]:
        """The result of the probes of `keys` on each test store."""
        where, training = self.settings.test_where, self.training
        # Every store is checked before anything is fitted.
        each = [self._vectors(test, keys, where) for test in self.tests]
        fitted, results = self.fit(keys), []
        shuffled = training.fit_shuffled(keys, SHUFFLES) if self.settings.shuffled else []
        for test, vectors in zip(self.tests, each, strict=True):
            result = fitted.score(self._context(test), vectors)
            if shuffled:
                result = with_shuffled(result, shuffled, vectors)
            notes = [*filter_notes(kept_items(test, where), where), *result.notes]
            notes += [f"In training: {note}" for note in training.notes() if note not in notes]
            results.append(replace(result, notes=notes))
        return results

    def score_tests(self) -> Result:
        """The test stores' results as one, with a first column that names the store."""
        paths = [test.path for test in self.tests]
        result = stacked("test", dict(zip(paths, self.score_each(self.keys), strict=True)))
        title = f"{self.training.reading.title}, fitted on {self.training.context.store.path}"
        return replace(result, title=title, draw=matrix_plot(result.summary))

    def _context(self, store: Store) -> Context:
        return replace(self.training.context, store=store)

    def _vectors(self, store: Store, keys: Sequence[Site], where: Where | None) -> Vectors:
        """What the probes of `keys` read of a test or a control store."""
        reading, settings, out = self.training.reading, self.settings, self.training.context.out
        sites = list(dict.fromkeys(part.site for key in keys for part in parts_of(key)))
        store.require_ended()
        if not settings.features:
            choose_sites(store, sites)
        reading.check_model(store, store.d_model, settings.other_weights)
        pool = settings.test_pool
        if pool is None and settings.pool == "last" and not stored_pool(store):
            pool = "last"
        codes = stored_codes(store, sites, None, settings.features, out)
        vectors = reading.vectors(store, kept_items(store, where), codes, pool)
        reading.truth(vectors)  # which refuses a class that the probe cannot know
        return vectors


def stacked(name: str, results: dict[str, Result]) -> Result:
    """Several results as one. A first column, `name`, has the key of each row's own result.

    A note that they all have is given once, and any other under its result's key.
    """

    def stack(tables: list[pa.Table]) -> pa.Table:
        named = (
            table.add_column(0, name, pa.repeat(key, len(table)))
            for key, table in zip(results, tables, strict=True)
        )
        return pa.concat_tables(named, promote_options="permissive")

    each = list(results.values())
    shared = [note for note in each[0].notes if all(note in other.notes for other in each)]
    own = [f"{key}: {n}" for key, one in results.items() for n in one.notes if n not in shared]
    return Result(
        stack([result.summary for result in each]),
        stack([result.details for result in each]),
        {name: {key: result.settings for key, result in results.items()}},
        notes=shared + own,
    )
