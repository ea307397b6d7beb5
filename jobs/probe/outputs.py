"""A probe's raw outputs on a store's items and tokens. Nothing here writes or measures."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tailrace.engine.sites import Site
from tailrace.jobs.core.stats import Array, require_finite
from tailrace.jobs.probe.methods import attend, span_outputs
from tailrace.jobs.probe.vectors import Block, Vectors, span_means, store_numbers
from tailrace.store.threads import prefetch

_WIDENED_VALUES = 1 << 16  # that are made float64 at a time, so that they stay in the cache


class ProbeMap(NamedTuple):
    """A probe's outputs at one site, as a function of the vectors there."""

    weights: Array  # float64 [width + 1, outputs], the bias last
    at_mean: Array | None = None  # if it is centred: its outputs at any store's mean vector


class ProbeOutputs(NamedTuple):
    """A probe's scores. There is one output, or one for each class if there are more than two."""

    item: Array  # [n], ascending: an item once, or in `cloze` once for each choice
    scores: Array  # [n, outputs]
    rows: Array | None = None  # [m]: with `per_token`, every row of those items
    row_scores: Array | None = None  # [m, outputs]
    row_weights: Array | None = None  # [m]: an attention probe's, within the item's best window


@dataclass(frozen=True, eq=False)
class StoreScorer:
    """One site's probe on the `vectors` of a store."""

    linear: ProbeMap
    site: Site
    window: int | None  # of an attention probe
    vectors: Vectors  # a centred probe subtracts their mean, whichever of them are then scored

    def span_scores(self, chosen: Vectors) -> Array:
        """[spans, outputs], for `chosen`, which has some or all of the spans of `vectors`."""

        def read(block: tuple[Array, Array]) -> Block:
            span, rows = block
            return span, chosen.read(self.site, rows)

        found, blocks = [], chosen.rows(chosen.rows_per_block(self.site))
        for span, x in prefetch(read, blocks, threads=1, depth=1):
            outputs = self._linear(x)
            if chosen.pool == "mean":  # the map is linear, and outputs are fewer to average
                span, outputs = span_means(span, outputs)
            outputs = outputs + self._shifts[chosen.stores[span]]
            found.append(span_outputs(outputs, span, self.window))
        return np.vstack(found)

    def row_scores(self, chosen: Vectors, rows: Array, item: Array) -> tuple[Array, Array | None]:
        """The scores [rows, outputs] of ascending `rows`, and an attention probe's weights [rows].

        `item` is each row's, and the rows include all those of `chosen`.
        """
        size = chosen.rows_per_block(self.site)
        pieces = (chosen.read(self.site, rows[i : i + size]) for i in range(0, len(rows), size))
        outputs = np.vstack(list(map(self._linear, pieces)))
        outputs = outputs + self._shifts[store_numbers(chosen.store, item)]
        require_finite(outputs, "a probe's score")
        if self.window is None:
            return outputs, None
        weights = np.zeros(len(rows), np.float32)
        for span, own in chosen.rows(len(rows)):
            places = rows.searchsorted(own)
            weights[places] = attend(outputs[places], span, self.window).weights
        return outputs[:, :1], weights

    @cached_property
    def _shifts(self) -> Array:
        """What centring adds to each store's outputs, [stores, outputs].

        The map is linear, so this needs only outputs, which may be all that a capture kept.
        """
        if self.linear.at_mean is None:
            return np.zeros((len(self.vectors.store.members()), 1))
        means = self.vectors.store_means(self.site).means
        return np.asarray(self.linear.at_mean - self._linear(means))

    def _linear(self, x: Any) -> Array:
        if self.vectors.scores:
            return np.asarray(x)
        weight, bias = self.linear.weights[:-1], self.linear.weights[-1]
        size = x.shape[0] if self.vectors.codes else max(16, _WIDENED_VALUES // len(weight))
        return np.asarray(
            np.vstack([x[i : i + size] @ weight for i in range(0, x.shape[0], size)]) + bias
        )
