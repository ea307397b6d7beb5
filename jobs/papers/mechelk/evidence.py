"""Locate's and Verify's findings for a store's items, saved so that later runs only steer."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from tailrace.engine.request import Ints
from tailrace.jobs.core.context import open_results
from tailrace.jobs.core.result_cache import ResultCache
from tailrace.jobs.papers.mechelk.algorithm import Case, Finding, MechELK, Site
from tailrace.jobs.patching.queries import StoredQueries
from tailrace.kernels.hashing import array_digest
from tailrace.store.io.location import Location
from tailrace.store.schema import dtype_name

_INTS, _FLOATS, _DOUBLES = (pa.list_(kind) for kind in (pa.int32(), pa.float32(), pa.float64()))
SCHEMA = pa.schema(
    {
        "item": pa.int64(),
        "choice": pa.int32(),
        "scores": _DOUBLES,  # of every choice, unedited
        "effects": _DOUBLES,  # at each of the settings' layers
        "layers": _INTS,  # those chosen; the next four have an entry for each
        "lengths": _DOUBLES,
        "features": pa.list_(_INTS),
        "differences": pa.list_(_FLOATS),
        "cks": pa.list_(_DOUBLES),
        "profile_features": pa.list_(_INTS),  # in blind mode, for each of the settings' layers
        "profile_differences": pa.list_(_FLOATS),
    }
)


class Evidence:
    """For each of `items`, the findings for its `targets` [all items, n], or for every choice.

    Without targets no answer is read, so nothing here can depend on one.
    """

    def __init__(
        self,
        method: MechELK,
        queries: StoredQueries,
        items: Ints,
        targets: Ints | None,
        out: Location | None,
        **more: Any,
    ) -> None:
        self.method, self.queries, self.targets, self.out = method, queries, targets, out
        own = ("n_layers", "k", "cks", "metric", "epsilon")
        self.settings: dict[str, Any] = {
            "layers": method.layers,
            **{name: getattr(method.settings, name) for name in own},
            "format": queries.store.identity["format"],
            "dtype": dtype_name(method.model.dtype),
            "saes": [method.saes.entries[layer].fingerprint for layer in method.layers],
            "targets": None if targets is None else array_digest(targets),
            **more,
        }
        self.saved = self.ledger("evidence", items)
        self._sources = [self.saved]

    def ledger(self, name: str, items: Ints, **more: Any) -> ResultCache:
        """A folder of results that follow from this evidence, these items and `more`."""
        settings = {**self.settings, "items": array_digest(items), **more}
        return ResultCache(open_results(self.queries.store, name, settings, self.out), items)

    def ahead(self, items: Ints) -> list[list[Case]]:
        """The cases of some scattered items, before all the others'. They are saved apart."""
        if not self.saved.complete:
            ledger = self.ledger("calibration-evidence", items)
            self.fill(ledger)
            self._sources.append(ledger)
        return self.cases(items.tolist())

    def fill(self, ledger: ResultCache) -> None:
        """Examine and save those of its items that it lacks."""
        ledger.compute(
            lambda some: self._table(some, self.cases(some)), self.method.model, "examining"
        )

    def examine(self, items: Sequence[int]) -> list[list[Case]]:
        """Each item's cases, computed whether or not they are saved."""
        tasks = [
            (query, query.choices if self.targets is None else self.targets[item].tolist())
            for item, query in zip(items, self.queries.read(items), strict=True)
        ]
        cases = iter(self.method.examine(tasks, profile=self.targets is None))
        return [[next(cases) for _ in own] for _, own in tasks]

    def cases(self, items: Sequence[int], *, save: bool = False) -> list[list[Case]]:
        """Each item's cases, read where they are saved. To `save`, give whole units."""
        rows: dict[int, list[dict[str, Any]]] = defaultdict(list)
        for source in self._sources:
            for row in source.find([item for item in items if item not in rows]):
                rows[row["item"]].append(row)
        new = [item for item in items if item not in rows]
        found = dict(zip(new, self.examine(new) if new else (), strict=True))
        for item, own in rows.items():
            query = self.queries.bare(item)
            found[item] = [(query, _finding(row, self.method.layers)) for row in own]
        cases = [found[item] for item in items]
        if save:
            self.saved.commit(items, self._table(items, cases))
        return cases

    @staticmethod
    def _table(items: Sequence[int], cases: Sequence[Sequence[Case]]) -> pa.Table:
        rows = [_row(item, f) for item, own in zip(items, cases, strict=True) for _, f in own]
        return pa.Table.from_pylist(rows, SCHEMA)


def _row(item: int, finding: Finding) -> dict[str, Any]:
    sites, profile = finding.sites, finding.profile.values()
    return {
        "item": item,
        "choice": finding.choice,
        "scores": finding.scores.tolist(),
        "effects": finding.effects.tolist(),
        "layers": [site.layer for site in sites],
        "lengths": [site.length for site in sites],
        "features": [site.features.tolist() for site in sites],
        "differences": [site.differences.tolist() for site in sites],
        "cks": [site.cks.tolist() for site in sites],
        "profile_features": [features.tolist() for features, _ in profile],
        "profile_differences": [differences.tolist() for _, differences in profile],
    }


def _finding(row: Mapping[str, Any], layers: Sequence[int]) -> Finding:
    def tensors(name: str, dtype: type) -> list[torch.Tensor]:
        return [torch.from_numpy(np.array(values, dtype)) for values in row[name]]

    sites = list(map(Site, row["layers"], row["lengths"]))
    columns = tensors("features", int), tensors("differences", np.float32), tensors("cks", float)
    for site, *own in zip(sites, *columns, strict=True):
        site.features, site.differences, site.cks = own
    kept = tensors("profile_features", int), tensors("profile_differences", np.float32)
    profile = dict(zip(layers, zip(*kept, strict=True), strict=False))  # empty in audit mode
    scores, effects = (torch.from_numpy(np.array(row[name])) for name in ("scores", "effects"))
    return Finding(row["choice"], scores, effects, sites, profile)
