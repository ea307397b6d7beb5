"""A probe's output for each row of a store. A capture can keep these in place of the rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from tailrace.engine.sites import Site
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.layers import choose_sites
from tailrace.jobs.core.runner import map_units
from tailrace.jobs.core.spans import BLOCK_BYTES
from tailrace.jobs.core.stats import Array, require_finite
from tailrace.jobs.core.store import Store
from tailrace.jobs.probe.sites import Probed
from tailrace.kernels.hashing import array_digest, digest
from tailrace.store.io.location import Location
from tailrace.store.row_results import RowResults

VERSION = 1  # of the scores that are saved
_ROWS_PER_UNIT = 1 << 16


@dataclass(frozen=True, eq=False)
class TokenScorer:
    """It is also a capture's `Reducer`."""

    probed: Probed
    weights: Array  # float64 [width + 1, outputs], the bias last

    @property
    def site(self) -> Site:
        return self.probed.site

    @cached_property
    def settings(self) -> dict[str, Any]:
        weights = array_digest(self.weights)
        return {
            "readout": "token scores",
            "site": self.probed.key,
            "weights": weights,
            "algorithm": VERSION,
        }

    @property
    def name(self) -> str:
        return f"token-scores-{digest(self.settings)[:12]}"

    def on(self, device: torch.device) -> Callable[..., Mapping[str, Tensor]]:
        weights = torch.tensor(self.weights, device=device)

        def score(x: Tensor, first: Tensor | None = None) -> Mapping[str, Tensor]:
            # In float64, since standardising can give a large weight to a large constant.
            pieces = self.probed.vectors(x).split(max(1, BLOCK_BYTES // (8 * len(weights))))
            outputs = [torch.addmm(weights[-1], piece.double(), weights[:-1]) for piece in pieces]
            return {"score": torch.cat(outputs).float()}

        return score

    def table(self, reduced: Mapping[str, Tensor], rows: pa.Table) -> pa.Table:
        """The columns row, item, position and score."""
        column = score_column(require_finite(reduced["score"].numpy(), "a probe's score"))
        return rows.select(["row", "item", "position"]).append_column("score", column)

    def find(self, store: Store, out: Location | None = None) -> RowResults | None:
        """The scores that are saved, if every row has one."""
        for folder in (None, *([f"{out}/{self.name}"] if out else [])):
            if (found := store.find_row_results(self.name, out=folder)) and found.complete:
                return found
        return None

    def compute(self, context: Context) -> RowResults:
        """Score the rows that have no score yet."""
        store, out = context.store, context.out
        if found := self.find(store, out):
            return found
        choose_sites(store, [self.site])
        folder = out and f"{out}/{self.name}"
        results = store.row_results(self.name, self.settings, unit_rows=_ROWS_PER_UNIT, out=folder)
        work = _UnitScorer(self, store, results)
        map_units(results, range(results.n_units), work, label="probe", **vars(context.workers))
        return results


@dataclass(frozen=True)
class _UnitScorer:
    scorer: TokenScorer
    store: Store
    results: RowResults

    def __call__(self, unit: int) -> pa.Table:
        scorer, store, rows = self.scorer, self.store, self.results.rows(unit)
        score = scorer.on(torch.device("cpu"))
        size = max(1, BLOCK_BYTES // store.array(scorer.site).row_bytes)
        pieces = (store.read(scorer.site, rows[i : i + size]) for i in range(0, len(rows), size))
        scores = torch.cat([score(x)["score"] for x in pieces])
        places = store.read_rows(rows, ["item", "position"])
        return scorer.table({"score": scores}, places.append_column("row", pa.array(rows)))


class SavedScores:
    """Reads saved scores by row, for rows that come in ascending order.

    A probe of several sites saves each one's share, and those are summed.
    """

    def __init__(self, *shares: RowResults) -> None:
        self.shares = shares
        self._last_read: list[dict[int, Array]] = [{} for _ in shares]

    def read(self, rows: Array) -> Array:
        """[rows, outputs]."""
        return np.asarray(sum(self._share(index, rows) for index in range(len(self.shares))))

    def _share(self, index: int, rows: Array) -> Array:
        units, places = self.shares[index].locate(rows)
        return np.concatenate(
            [self._unit(index, u)[places[units == u]] for u in np.unique(units).tolist()]
        )

    def _unit(self, index: int, unit: int) -> Array:
        if (scores := self._last_read[index].get(unit)) is None:
            column = self.shares[index].read_unit(unit)["score"]
            flat = pc.list_flatten(column) if pa.types.is_list(column.type) else column
            scores = np.asarray(flat).reshape(len(column), -1)
            self._last_read[index] = {unit: scores}
        return scores


def score_column(scores: Array) -> pa.Array:
    """From `scores` [rows, outputs]: a number for each row, or a list if there are several."""
    column = pa.array(scores.astype(np.float32, copy=False).ravel())
    if scores.shape[1] == 1:
        return column
    return pa.ListArray.from_arrays(np.arange(len(scores) + 1) * scores.shape[1], column)
