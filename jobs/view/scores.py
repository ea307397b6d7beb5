"""Numbers by which a page ranks items and colours tokens: probes' scores, and log-probabilities."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from tailrace.jobs.core.option_types import listed
from tailrace.jobs.core.spans import first_in_context
from tailrace.jobs.core.splits import Relations
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.probe.direction import Probe, load_probe
from tailrace.jobs.probe.outputs import ProbeOutputs
from tailrace.jobs.probe.settings import Pool
from tailrace.jobs.probe.sites import Probed
from tailrace.jobs.probe.token_scores import SavedScores
from tailrace.jobs.probe.vectors import stored_pool
from tailrace.jobs.view.columns import ItemColumn, flags
from tailrace.jobs.view.shown import Showable
from tailrace.store.names import find_column
from tailrace.store.row_results import RowResults
from tailrace.store.rows import as_array
from tailrace.store.segment import site_words

_MOST_OUTPUTS = 8  # of a probe of many classes
_BINS = 48
_POOLS = {
    "last": "its last token's",
    "mean": "the mean of its tokens'",
    "none": "the weighted mean of its tokens' values, in its best window",
}


class Signal(NamedTuple):
    """A number for each token, and perhaps one for each item."""

    name: str
    unit: str  # of a token's number
    items: Array | None = None  # [the store's items], with NaN for one that has none
    item_unit: str = ""  # how an item's number comes from its tokens'
    center: float = 0.0  # the value that has no colour
    threshold: float | None = None
    locates: bool = False  # whether an item is best shown where this is highest, or at its end

    def histogram(self) -> dict[str, Any] | None:
        """How the numbers of all the store's items are spread."""
        known = np.empty(0) if self.items is None else self.items[np.isfinite(self.items)]
        if np.allclose(known, known[:1], rtol=1e-9, atol=0):  # there is no range to divide
            return None
        counts, edges = np.histogram(known, _BINS)
        return {"counts": counts, "low": edges[0], "high": edges[-1]}


class Scorer(Protocol):
    @property
    def signals(self) -> list[Signal]: ...

    def of_rows(self, items: Array, rows: Array) -> list[Array]:
        """Each signal's values at `rows`, which are all those of `items`."""

    def columns(self, items: Array) -> list[ItemColumn]:
        """What else there is to say of each of `items`."""


@dataclass(frozen=True)
class ProbeScores:
    """A probe's scores of the items that are `ready`. `prefix` tells it from other probes."""

    showable: Showable
    probe: Probe
    ready: Array
    prefix: str

    @classmethod
    def given(cls, showable: Showable, ready: Array) -> list["ProbeScores"]:
        sources = listed(showable.settings.probe)
        probes = [x if isinstance(x, Probe) else load_probe(x) for x in sources]
        names = ["probe"] if len(probes) == 1 else [f"probe {n + 1}" for n in range(len(probes))]
        return [cls(showable, x, ready, name) for x, name in zip(probes, names, strict=True)]

    @property
    def label(self) -> str:
        return self.probe.reading.label.name

    @cached_property
    def signals(self) -> list[Signal]:
        probe, label = self.probe, self.probe.reading.label
        by_item = [self._by_item(scores) for scores in self._margins(self._outputs.scores)]
        pool = self._pool
        item_unit = "the highest of its choices'" if label.kind == "candidate" else _POOLS[pool]
        score = Signal(
            f"{self.prefix} score", self._unit, by_item[0], item_unit, locates=pool == "mean"
        )
        if self._classes is not None:
            return [
                score._replace(name=f"{score.name} of {probe.classes[number]}", items=scores)
                for number, scores in zip(self._classes, by_item, strict=True)
            ]
        if label.kind == "number":
            return [score._replace(center=float(np.nanmedian(by_item[0])))]
        score = score._replace(threshold=probe.threshold if label.detects else None)
        if probe.method != "attention":
            return [score]
        return [score, Signal(f"{self.prefix} weight", "share of the best window", locates=True)]

    @property
    def _pool(self) -> Pool:
        """How an item's tokens give its score."""
        store = self.showable.store
        kept = np.bincount(self.ready, minlength=store.n_items) > 0
        return self.probe.reading.vectors(store, kept, None, None, per_token=True).pool

    @property
    def _unit(self) -> str:
        probe, store = self.probe, self.showable.store
        unit = f"{probe.unit}, at {site_words(Probed(probe.site, probe.head).key)}"
        unit += "" if self._classes is None else ", less the others' log-sum-exp"
        has_others = probe.reading.pool == "last" and not stored_pool(store)
        return f"{unit}. It was fitted on last tokens only" if has_others else unit

    def of_rows(self, items: Array, rows: Array) -> list[Array]:
        found = self._scored(items, per_token=True)
        assert found.row_scores is not None
        weights = [] if found.row_weights is None else [found.row_weights]
        return [*self._margins(found.row_scores), *weights]

    def columns(self, items: Array) -> list[ItemColumn]:
        store, probe, found = self.showable.store, self.probe, []
        if self._classes is not None:
            picks = self._by_item(self._outputs.scores.argmax(1))[items].tolist()
            names = [None if np.isnan(x) else str(probe.classes[int(x)]) for x in picks]
            found.append(ItemColumn(f"{self.prefix} predicts", names))
        if probe.trained_on is not None:
            group = probe.reading.group and find_column(store.columns, probe.reading.group)
            relations = Relations.of(
                store.read_items(items), group, store.provenance.get("template")
            )
            if (seen := relations.among(probe.trained_on)).any():
                found.append(flags(f"{self.prefix} was fitted on it", seen))
        return found

    @cached_property
    def _outputs(self) -> ProbeOutputs:
        store = self.showable.store
        is_whole = store.ended and len(self.ready) == store.n_items
        return self._scored(None if is_whole else self.ready)

    def _scored(self, items: Array | None, *, per_token: bool = False) -> ProbeOutputs:
        store, other = self.showable.store, self.showable.settings.other_weights
        return self.probe.outputs(store, items, per_token=per_token, other_weights=other)

    @cached_property
    def _classes(self) -> list[int] | None:
        """Of more than two classes, those that are predicted most often."""
        scores = self._outputs.scores
        counts = np.bincount(scores.argmax(1), minlength=scores.shape[1])
        commonest = np.argsort(-counts, kind="stable")[:_MOST_OUTPUTS]
        return sorted(commonest.tolist()) if scores.shape[1] > 1 else None

    def _margins(self, scores: Array) -> list[Array]:
        """A class's output means nothing but beside the others', so it is taken against those."""
        if self._classes is None:
            return [scores[:, 0]]
        rest = (np.logaddexp.reduce(np.delete(scores, n, 1), 1) for n in self._classes)
        return [scores[:, n] - others for n, others in zip(self._classes, rest, strict=True)]

    def _by_item(self, values: Array) -> Array:
        by_item = np.full(self.showable.store.n_items, np.nan)
        np.fmax.at(by_item, self._outputs.item, values)
        return by_item


@dataclass(frozen=True)
class StoredScores:
    """The outputs of a probe for each token, as a capture kept them. The probe is not known."""

    showable: Showable
    results: RowResults
    name: str

    @classmethod
    def find(cls, showable: Showable) -> list["StoredScores"]:
        store = showable.store
        names = [name for name in store.result_names() if name.startswith("token-scores-")]
        found = (
            cls(showable, results, f"stored score {name[-12:-6]}" if names[1:] else "stored score")
            for name in names
            if (results := store.find_row_results(name))
        )
        return [x for x in found if showable.wants(x.site) and showable.can_show(x.site, x.results)]

    @property
    def site(self) -> str | int:
        return Probed.of(self.results.settings["site"]).site

    @cached_property
    def signals(self) -> list[Signal]:
        unit = f"a probe's raw output at {site_words(self.results.settings['site'])}"
        means = self._means()
        names = [
            f"{self.name}, output {n}" if len(means) > 1 else self.name for n in range(len(means))
        ]
        pooled = f"{_POOLS['mean']} (--probe gives the probe's own)"
        named = zip(names, means, strict=True)
        return [Signal(name, unit, own, pooled, locates=True) for name, own in named]

    def of_rows(self, items: Array, rows: Array) -> list[Array]:
        return list(SavedScores(self.results).read(rows).T[:_MOST_OUTPUTS])

    def columns(self, items: Array) -> list[ItemColumn]:
        return []

    def _means(self) -> Array:
        """[outputs, items]. A context's first token, whose norm is an outlier, is left out."""
        store, saved = self.showable.store, SavedScores(self.results)
        runs = list(map(self.results.rows, sorted(self.results.committed())))
        n_outputs = min(saved.read(as_array(runs[0][:1])).shape[1], _MOST_OUTPUTS)
        sums, counts = np.zeros((n_outputs, store.n_items)), np.zeros(store.n_items)
        for run in runs:
            rows = as_array(run)
            scores = saved.read(rows)[:, :_MOST_OUTPUTS]
            kept = ~(first_in_context(store, run) & (store.identity["tokens"] == "all"))
            items = self.showable.item_rows.items(rows[kept])
            for own, column in zip(sums, scores[kept].T, strict=True):
                np.add.at(own, items, column.astype(np.float64))
            np.add.at(counts, items, 1.0)
        counts[(counts == 0) | ~self.showable.covered_by(self.results)] = np.nan
        return np.asarray(sums / counts)


@dataclass(frozen=True)
class GeneratedLogProbs:
    """How likely the model found each token that it generated."""

    store: Store

    @property
    def signals(self) -> list[Signal]:
        return [Signal("log-probability", "Log-probability of the token when it was drawn (nats)")]

    def of_rows(self, items: Array, rows: Array) -> list[Array]:
        return [self.store.read_rows(rows, ["log_prob"])["log_prob"].to_numpy()]

    def columns(self, items: Array) -> list[ItemColumn]:
        return []
