"""The work on one site, as a thread or a Ray task does it: fit, and give a table to commit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tailrace.engine.sites import Site
from tailrace.jobs.core.stats import Array
from tailrace.jobs.probe.fit import ProbeFitter
from tailrace.jobs.probe.methods import PROBE_METHODS, FitProblem, span_outputs
from tailrace.jobs.probe.outputs import ProbeMap
from tailrace.jobs.probe.passes import EVERYTHING
from tailrace.jobs.probe.reading import ProbeReading
from tailrace.jobs.probe.sites import read_one
from tailrace.jobs.probe.solver import Target
from tailrace.jobs.probe.vectors import GroupSums, Vectors
from tailrace.store.results import Results


@dataclass(frozen=True, kw_only=True)
class LayerFit:
    """What is the same at every site."""

    reading: ProbeReading
    targets: Sequence[Target]  # any after the first are shuffled controls
    polarity: Array | None  # by span
    centre_on: Vectors | None  # the items whose means are subtracted, labelled or not

    def out_of_fold(
        self, n_options: Array, extra: dict[str, Array], fitter: ProbeFitter, site: Site
    ) -> pa.Table:
        """One site's details, with the `extra` columns."""
        problem, _ = self._problem(fitter, site)
        fitted = PROBE_METHODS[self.reading.method](problem, self.targets)
        vectors, window = problem.fitter.vectors, self.reading.window
        weights = {fold: np.hstack([each[fold] for each in fitted]) for fold in fitter.held_out}
        outputs = np.empty((len(fitted), len(vectors.spans), self.targets[0].width))
        averages = vectors.pool == "none" and not window
        for span, x in vectors.pooled().blocks(site) if averages else problem.blocks():
            for fold in np.unique(fitter.folds[span]).tolist():
                own, w = fitter.folds[span] == fold, weights[fold]
                by_target = np.hsplit(x[own] @ w[:-1] + w[-1], len(fitted))
                pooled = [span_outputs(each, span[own], window) for each in by_target]
                outputs[:, np.unique(span[own])] = pooled
        details, *control = (
            self.reading.label.details(site, vectors.spans, each, n_options) for each in outputs
        )
        added = extra | ({"shuffled": control[0]["prediction"]} if control else {})
        return pa.table(dict(zip(details.column_names, details.columns, strict=True)) | added)

    def whole(self, fitter: ProbeFitter, site: Site) -> pa.Table:
        """One site's weights from all the items, as `read_map` takes them."""
        problem, stores = self._problem(fitter, site)
        fitted = PROBE_METHODS[self.reading.method](problem, self.targets)
        weights = np.stack([each[EVERYTHING] for each in fitted], axis=1)
        if stores is not None:
            # Vectors that come with no store, as in steering, are centred on the training mean.
            shift = np.tensordot(stores.sums.sum(0) / stores.counts.sum(), weights[:-1], 1)
            weights = np.concatenate([weights[:-1], [weights[-1] - shift, weights[-1]]])
        return pa.table({"weight": weights.ravel()})

    def read_map(self, results: Results, target: int, site: Site) -> ProbeMap:
        """What `whole` committed. A centred probe's last row is its outputs at a store's mean."""
        shape = -1, len(self.targets), 2 if self.reading.window else self.targets[0].width
        rows = np.asarray(read_one(results, site)["weight"]).reshape(shape)[:, target]
        return ProbeMap(rows[:-1], rows[-1]) if self.reading.center else ProbeMap(rows)

    def _problem(self, fitter: ProbeFitter, site: Site) -> tuple[FitProblem, GroupSums | None]:
        """The site's vectors, centred if that was asked, and then each store's sums."""
        stores = None if self.centre_on is None else self.centre_on.store_means(site)
        means = None if stores is None else stores.means
        fitter = replace(fitter, vectors=replace(fitter.vectors.at(site), means=means))
        problem = FitProblem(
            fitter=fitter,
            site=site,
            blocks=fitter.read(site),
            polarity=self.polarity,
            window=self.reading.window,
        )
        return problem, stores
