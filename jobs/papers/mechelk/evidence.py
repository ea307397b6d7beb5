"""Locate's and Verify's findings for a store's items, saved so that later runs only steer."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tailrace.engine.request import Ints
from tailrace.jobs.capture.rows import Sequences
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.result_cache import ResultCache
from tailrace.jobs.core.stats import Array
from tailrace.jobs.papers.mechelk.algorithm import Case, ChosenLayer, Finding, MechELK
from tailrace.jobs.papers.mechelk.settings import WORDS
from tailrace.jobs.papers.mechelk.verdict import VERDICT_VERSION, by_decoys
from tailrace.jobs.patching.queries import StoredQueries
from tailrace.jobs.sae.attach import require_fit
from tailrace.kernels.hashing import array_digest
from tailrace.store.schema import dtype_name

VERSION = 1  # of the findings, and of every cached result that follows from them
_FIT_ITEMS = 16

_INTS, _FLOATS, _DOUBLES = (pa.list_(kind) for kind in (pa.int32(), pa.float32(), pa.float64()))
SCHEMA = pa.schema(
    {
        "item": pa.int64(),
        "choice": pa.int32(),
        "scores": _DOUBLES,  # of every choice, unedited
        "effects": _DOUBLES,  # at each of the settings' layers
        "layers": _INTS,  # those chosen; the next four have an entry for each
        "lengths": _DOUBLES,  # the norm of the unedited residual
        "features": pa.list_(_INTS),
        "differences": pa.list_(_FLOATS),
        "cks": pa.list_(_DOUBLES),
        "profile_features": pa.list_(_INTS),  # in blind mode, for each of the settings' layers
        "profile_differences": pa.list_(_FLOATS),
    }
)


class Evidence:
    """For each of `items`, the findings for its `targets` [all items, n], or for every choice.

    Without targets no answer is read, so nothing here can depend on one. `ablation` names a
    subclass's change to the algorithm, so that its findings are saved apart.
    """

    def __init__(
        self,
        context: Context,
        method: MechELK,
        items: Ints,
        targets: Ints | None = None,
        *,
        ablation: str | None = None,
    ) -> None:
        self.context, self.targets = context, targets
        self.queries = StoredQueries(context.store, method.model, method.layers)
        self.method = replace(method, stored=self.queries)
        deciding = ("n_layers", "k", "cks", "metric", "epsilon")
        self.settings: dict[str, Any] = {
            "layers": method.layers,
            **{name: getattr(method.settings, name) for name in deciding},
            "format": context.store.identity["format"],
            "dtype": dtype_name(method.model.dtype),
            "saes": [method.saes.entries[layer].fingerprint for layer in method.layers],
            "targets": None if targets is None else array_digest(targets),
        }
        if ablation is not None:
            self.settings["ablation"] = ablation
        self.saved = self.cache("evidence", items)
        self._caches = [self.saved]

    def cache(self, name: str, items: Ints, inputs: Mapping[str, Any] | None = None) -> ResultCache:
        """Open the cache of results that follow from this evidence, these items and `inputs`."""
        settings = {**self.settings, "items": array_digest(items), **(inputs or {})}
        results = self.context.results(name, settings, version=VERSION)
        # For each choice, a round holds a residual from every layer, and at each layer that is
        # steered the decoder directions and the residuals of the choice's own tokens.
        steered = self.method.settings.n_layers * (self.method.settings.k + self.queries.longest)
        item_bytes = self.queries.item_bytes(len(self.method.layers) + steered)
        return ResultCache(results, items, item_bytes=item_bytes)

    def ahead(self, items: Ints) -> list[list[Case]]:
        """Return the cases of some scattered items before the others'. They are saved apart."""
        if not self.saved.complete:
            cache = self.cache("calibration-evidence", items)
            self.fill(cache)
            self._caches.append(cache)
        return self.cases(items.tolist())

    def fill(self, cache: ResultCache) -> None:
        """Examine and save those of the cache's items that it lacks."""
        cache.compute(lambda some: _table(some, self.cases(some)), self.method.model, "examining")

    def examine(self, items: Sequence[int]) -> list[list[Case]]:
        """Compute each item's cases, whether or not they are saved."""
        tasks = [
            (query, query.choices if self.targets is None else self.targets[item].tolist())
            for item, query in zip(items, self.queries.read(items), strict=True)
        ]
        cases = iter(self.method.examine(tasks, profile=self.targets is None))
        return [[next(cases) for _ in handed] for _, handed in tasks]

    def cases(self, items: Sequence[int], *, save: bool = False) -> list[list[Case]]:
        """Return each item's cases, read where they are saved. To `save`, give whole units."""
        rows: dict[int, list[dict[str, Any]]] = defaultdict(list)
        for cache in self._caches:
            for row in cache.find([item for item in items if item not in rows]):
                rows[row["item"]].append(row)
        new = [item for item in items if item not in rows]
        found = dict(zip(new, self.examine(new) if new else (), strict=True))
        for item, own in rows.items():
            query = self.queries.bare(item)
            found[item] = [(query, _finding(row, self.method.layers)) for row in own]
        cases = [found[item] for item in items]
        if save:
            self.saved.commit(items, _table(items, cases))
        return cases

    def detected(self, items: Ints, choices: Ints) -> Array:
        """Return the verdict against decoys, as `audit` gives it, on one choice of each item.

        `items` ascend, and each of `choices` must have been examined. The verdicts are saved.
        """
        choice_of = dict(zip(items.tolist(), choices.tolist(), strict=True))

        def compute(some: list[int]) -> pa.Table:
            cases = [
                next(case for case in own if case[1].choice == choice_of[item])
                for item, own in zip(some, self.cases(some), strict=True)
            ]
            verdicts = by_decoys(self.method, cases, WORDS)
            return pa.table({"item": some, "detected": list(map(bool, verdicts))})

        if not len(items):
            return np.zeros(0, bool)
        inputs = {"choices": array_digest(choices), "verdict": VERDICT_VERSION}
        table = self.cache("verdicts", items, inputs).fill(compute, self.method.model, "judging")
        return np.asarray(table["detected"].to_numpy())


def require_fit_on(method: MechELK, tokens: Sequences) -> None:
    """Refuse autoencoders that cannot reconstruct the residuals of items from all over the data."""
    items = np.unique(np.linspace(0, len(tokens) - 1, _FIT_ITEMS).astype(int)).tolist()
    require_fit(method.saes, method.model, method.layers, [tokens.answered(i)[0] for i in items])


def _table(items: Sequence[int], cases: Sequence[Sequence[Case]]) -> pa.Table:
    by_item = zip(items, cases, strict=True)
    rows = [_row(item, finding) for item, own in by_item for _, finding in own]
    return pa.Table.from_pylist(rows, SCHEMA)


def _row(item: int, finding: Finding) -> dict[str, Any]:
    sites, profile = finding.sites, finding.profile.values()
    return {
        "item": item,
        "choice": finding.choice,
        "scores": finding.scores.tolist(),
        "effects": finding.effects.tolist(),
        "layers": [site.layer for site in sites],
        "lengths": [site.norm for site in sites],
        "features": [site.features.tolist() for site in sites],
        "differences": [site.differences.tolist() for site in sites],
        "cks": [site.cks.tolist() for site in sites],
        "profile_features": [features.tolist() for features, _ in profile],
        "profile_differences": [differences.tolist() for _, differences in profile],
    }


def _finding(row: Mapping[str, Any], layers: Sequence[int]) -> Finding:
    def tensor(values: list[Any], dtype: type) -> Tensor:
        return torch.from_numpy(np.array(values, dtype))  # several times as fast as torch.tensor

    sites = list(map(ChosenLayer, row["layers"], row["lengths"]))
    for index, site in enumerate(sites):
        site.features = tensor(row["features"][index], np.int64)
        site.differences = tensor(row["differences"][index], np.float32)
        site.cks = tensor(row["cks"][index], np.float64)
    # Audit mode keeps no profile, so its two lists are empty.
    kept = zip(layers, row["profile_features"], row["profile_differences"], strict=False)
    profile = {
        layer: (tensor(features, np.int64), tensor(differences, np.float32))
        for layer, features, differences in kept
    }
    scores, effects = tensor(row["scores"], np.float64), tensor(row["effects"], np.float64)
    return Finding(row["choice"], scores, effects, sites, profile)
