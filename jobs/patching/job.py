"""`patch`: how much the answer's score moves when a residual is replaced by a donor's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch

from tailrace.engine.model import Model
from tailrace.engine.request import Ints
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.context import open_results
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import answers, facts, subset
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.result_cache import ResultCache, stack_columns
from tailrace.jobs.core.scoring import Line, run_groups
from tailrace.jobs.core.stats import bootstrap, mean_intervals
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.core.summary import columns, left_out
from tailrace.jobs.data.settings import Data
from tailrace.jobs.papers.mechelk.settings import load_keywords, require_one_of
from tailrace.jobs.patching.answer_sweep import sweep
from tailrace.jobs.patching.pair_inputs import Positions, listed_pairs, stored_pairs
from tailrace.jobs.patching.pairs import Pair, approximate, sweep_pairs
from tailrace.jobs.patching.queries import Query, StoredQueries, borrowed
from tailrace.kernels.hashing import array_digest, digest
from tailrace.store.io.location import Location
from tailrace.store.results import Results
from tailrace.store.schema import dtype_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_APPROXIMATE = "These effects are first-order estimates. Check the large ones with method exact."


def patch(
    source: Location | Store | ModelOrName,
    *,
    donor: str | None = None,
    pairs: Data | None = None,
    positions: Positions = None,
    layers: Layers | None = None,
    method: str = "exact",
    upcast: bool = True,
    model: ModelOrName | None = None,
    out: Location | None = None,
    **options: Any,
) -> Result:
    """Sweep a patch over layers, or over layers × positions.

    patch(store): at each layer, the prompt's last token takes the residual of the last token of
        prompt + right answer (MechELK's Eq. 5).
    patch(store, donor="column"): each position takes the residual of the prompt in that column.
    patch(model, pairs=data): likewise `corrupted` from `clean`, scoring `answer` less any `wrong`.

    positions: "all", "last" or numbers. Negative ones count from the end of each prompt.
    method: "exact", or "gradient" for a first-order estimate from one backward pass.
    upcast: run pairs in float32, since most of their edits are too small for half precision.
    """
    require_one_of("method", method, ("exact", "gradient"))
    options = load_keywords(options, "patch")
    if pairs is not None and (donor or model or isinstance(source, Store)):
        raise InputError("pairs go with a model, and a donor column with a store. Give one.")
    if pairs is None and isinstance(source, Model):
        raise InputError("give a store, or give this model some pairs of prompts.")
    if pairs is None and donor is None and positions is not None:
        raise InputError("positions need a donor prompt: give --donor COLUMN or --pairs FILE.")
    given: Any = source
    store = None if pairs is not None else open_store(given)
    with borrowed(given if store is None else model, options, store) as ours:
        depth, by_position = ours.checkpoint.depth, pairs is not None or donor is not None
        every = range(0 if by_position else 1, depth + 1)
        chosen = list(every) if layers is None else parse_layers(layers, depth)
        job = _Job(
            ours, chosen, method, upcast and by_position and ours.dtype != torch.float32, out
        )
        if store is None:
            assert pairs is not None
            listed = listed_pairs(ours, pairs, positions)
            return job.of_pairs(listed, np.arange(len(listed)), None)
        queries, truth = StoredQueries(store, ours, chosen), answers(store.items)
        items = np.flatnonzero(truth >= 0)
        if not len(items):
            raise InputError(f"no item of {store.path} has a right answer to score.")
        if donor is None:
            return job.of_store(queries, items, truth)
        return job.of_pairs(stored_pairs(ours, queries, donor, items, positions), items, store)


@dataclass(frozen=True)
class _Job:
    model: Model
    layers: list[int]
    method: str
    float32: bool
    out: Location | None

    def of_store(self, queries: StoredQueries, items: Ints, truth: Ints) -> Result:
        store, layers = queries.store, np.array(self.layers, np.int32)

        def compute(some: list[int]) -> pa.Table:
            effects = self._effects(queries.read(some), truth[some].tolist())
            rows = zip(some, effects, strict=True)
            return stack_columns(
                [{"item": i, "layer": layers, "effect": e.float()} for i, e in rows]
            )

        settings = self._settings(format=store.identity["format"], answers=array_digest(truth))
        ledger = ResultCache(open_results(store, "patch", settings, self.out), items)
        details = ledger.fill(compute, self.model, "patching")
        effects = details["effect"].to_numpy().reshape(len(items), -1)
        means = mean_intervals(effects.T, clusters=subset(facts(store.items), items))
        best = np.bincount(effects.argmax(1), minlength=len(layers)) / len(items)
        summary = [
            {"layer": layer, **columns("effect", mean, main=True), "best_for": float(share)}
            for layer, mean, share in zip(self.layers, means, best, strict=True)
        ]
        notes = left_out(store.n_items - len(items), store.n_items, "they have no right answer")
        if lowered := int((effects.max(1) < 0).sum()):
            notes.append(
                f"Every layer's patch lowers the score for {lowered:,} of {len(items):,} items: "
                "the donor predicts what follows the answer. Try a donor prompt."
            )
        title = f"Patching from the answer's last token ({settings['format']} format)"
        return self._result(pa.Table.from_pylist(summary), details, settings, title, notes, ledger)

    def _effects(self, queries: list[Query], truth: list[int]) -> list[torch.Tensor]:
        if self.method == "exact":
            tasks = [(query, [choice]) for query, choice in zip(queries, truth, strict=True)]
            return [effects[0] for _, effects, _ in sweep(self.model, tasks, self.layers)]
        pairs = list(map(_own_pair, queries, truth))
        if missing := [layer for layer in self.layers if layer not in pairs[0].known]:
            groups = [[Line(p.donor, taps=[-1], keep=len(p.prompt) - 1)] for p in pairs]
            for pair, share in zip(
                pairs, run_groups(self.model, groups, layers=missing), strict=True
            ):
                pair.known.update(share.residuals)
        return [effects[:, 0] for effects, _ in approximate(self.model, pairs, self.layers, False)]

    def of_pairs(self, pairs: Sequence[Pair], items: Ints, store: Store | None) -> Result:
        by_item, layers = (
            dict(zip(items.tolist(), pairs, strict=True)),
            np.array(self.layers, np.int32),
        )

        def compute(some: list[int]) -> pa.Table:
            own, gradient = [by_item[item] for item in some], self.method == "gradient"
            found = sweep_pairs(
                self.model, own, self.layers, gradient=gradient, float32=self.float32
            )
            parts = []
            for item, pair, patched in zip(some, own, found, strict=True):
                pair.known.clear()
                place = {"layer": layers[:, None], "position": pair.positions.astype(np.int32)}
                values = {"effect": patched.effects.float(), "gap": np.float32(patched.gap)}
                parts.append({"item": item, **place, **values})
            return stack_columns(parts)

        arrays = [x for p in pairs for x in (p.prompt, p.donor, p.positions, p.sources, *p.answers)]
        tokens = array_digest(items, np.array(list(map(len, arrays))), *arrays)
        settings, results = self._settings(pairs=tokens, upcast=self.float32), None
        if store is not None:
            results = open_results(store, "patch", settings, self.out)
        elif self.out is not None:
            origin = self.model.checkpoint.fingerprints
            folder = f"{self.out}/patch-{digest([settings, origin])[:12]}"
            results = Results.create(folder, settings, origin)
        ledger = ResultCache(results, items)
        details = ledger.fill(compute, self.model, "patching")
        clusters = None if store is None else subset(facts(store.items), items)
        summary = _by_position(details, pairs, items, clusters, self.model.tokenizer)
        total = len(items) if store is None else store.n_items
        notes = left_out(total - len(items), total, "they have no right answer")
        title, draw = "Patching from a donor prompt", partial(_heat_map, summary)
        return self._result(summary, details, settings, title, notes, ledger, draw=draw)

    def _settings(self, **more: Any) -> dict[str, Any]:
        return {
            "layers": self.layers,
            "method": self.method,
            "dtype": dtype_name(self.model.dtype),
            **more,
        }

    def _result(
        self,
        summary: pa.Table,
        details: pa.Table,
        settings: dict[str, Any],
        title: str,
        notes: list[str],
        ledger: ResultCache,
        draw: "Callable[[], Figure] | None" = None,
    ) -> Result:
        notes = notes + [_APPROXIMATE] * (self.method == "gradient")
        return Result(
            summary, details, settings, title=title, notes=notes, path=ledger.path, draw=draw
        )


def _own_pair(query: Query, choice: int) -> Pair:
    """Eq. 5 as a pair: the donor is the prompt with its answer."""
    ids = query.sequences[choice]
    return Pair(
        prompt=ids[: query.start],
        donor=ids,
        answers=[ids[query.start :]],
        positions=np.array([query.last]),
        sources=np.array([len(ids) - 1]),
        known={layer: x[choice, None] for layer, x in query.ends.items()},
    )


def _by_position(
    details: pa.Table, pairs: Sequence[Pair], items: Ints, clusters: Ints | None, tokenizer: Any
) -> pa.Table:
    """The mean at each layer and position. Prompts of different lengths are aligned at the end."""
    item = np.searchsorted(items, details["item"].to_numpy())
    lengths = np.array([len(pair.prompt) for pair in pairs])
    position = details["position"].to_numpy() - lengths[item] * (lengths != lengths[0]).any()
    places = np.stack([details["layer"].to_numpy(), position], 1)
    cells, cell = np.unique(places, axis=0, return_inverse=True)
    effects, gaps, present = np.zeros((3, len(pairs), len(cells)))
    effects[item, cell], gaps[item, cell] = details["effect"].to_numpy(), details["gap"].to_numpy()
    present[item, cell] = 1
    means = bootstrap(lambda n: (n @ effects) / (n @ present), len(pairs), clusters=clusters)

    def shared_token(place: int) -> str | None:
        ids = {int(pair.prompt[place]) for pair in pairs if -len(pair.prompt) <= place}
        return str(tokenizer.decode(list(ids))) if len(ids) == 1 else None

    tokens = {place: shared_token(place) for place in set(cells[:, 1].tolist())}
    totals = zip(effects.sum(0).tolist(), gaps.sum(0).tolist(), present.sum(0), strict=True)
    rows = [
        {"layer": layer, "position": place, "token": tokens[place]}
        | columns("effect", mean, main=True)
        | {"recovered": effect / gap if gap else float("nan"), "n": int(n)}
        for (layer, place), mean, (effect, gap, n) in zip(
            cells.tolist(), means, totals, strict=True
        )
    ]
    return pa.Table.from_pylist(rows)


def _heat_map(summary: pa.Table) -> "Figure":
    from tailrace.jobs.patching.plots import plot_heat_map  # matplotlib is slow to import

    return plot_heat_map(summary)
