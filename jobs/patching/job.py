"""`patch`: how much the answer's score moves when an activation is replaced by a donor's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from torch import Tensor

from tailrace.engine.model import Model
from tailrace.engine.request import Ints
from tailrace.engine.scoring import SequenceRequest, run_groups
from tailrace.engine.settings import ModelSettings
from tailrace.engine.sites import Site
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import answers
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.core.models import closing_own, resolve_model
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.result_cache import ResultCache, model_results, stack_columns
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.splits import related_groups
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.core.summary import left_out
from tailrace.jobs.patching.answer_sweep import sweep
from tailrace.jobs.patching.grid import Grid
from tailrace.jobs.patching.heat_map import HeatMap, draw_by_layer
from tailrace.jobs.patching.metrics import PatchMetric
from tailrace.jobs.patching.pair_inputs import listed_pairs, stored_pairs
from tailrace.jobs.patching.pairs import PairSet, PromptPair
from tailrace.jobs.patching.patched_pairs import PairPatcher
from tailrace.jobs.patching.queries import Query, StoredQueries
from tailrace.jobs.patching.settings import ABLATIONS, PatchSettings
from tailrace.jobs.patching.summaries import by_cell, by_layer, tokens_by_position
from tailrace.jobs.patching.sweep import Patches, Sweep
from tailrace.kernels.hashing import array_digest
from tailrace.store.names import find_column
from tailrace.store.results import Results
from tailrace.store.schema import dtype_name

VERSION = 1  # of the cached effects
_ESTIMATES = (
    "These effects are first-order estimates (attribution patching). "
    "Check the large ones with method exact."
)
_TITLES = {
    "clean": "Patching from a donor prompt",
    "corrupted": "Patching from the corrupted prompt",
    "mean": "Ablating to the mean",
    "zero": "Ablating to zero",
}

OpenResults: TypeAlias = Callable[[Mapping[str, Any]], Results | None]


@public(PatchSettings)
def patch(settings: PatchSettings) -> Result:
    """Sweep activation patching over layers, heads, MLPs, neurons or any site, and positions.

    patch(model, pairs=data): each layer and position of `corrupted` takes the residual of `clean`,
        and `answer` is scored, less any `wrong`.
    patch(model, pairs=data, site="head"): likewise each head, at all positions at once.
    patch(store, donor="column"): the store's prompts are patched from that column's.
    patch(store): at each layer, the prompt's last token takes the residual of the last token of
        prompt + right answer (MechELK's Eq. 5).
    """
    result = _patch_store(settings) if settings.pairs is None else _patch_listed(settings)
    estimated = [_ESTIMATES] if settings.method == "gradient" else []
    return replace(result, notes=[*result.notes, *estimated])


def _patch_listed(settings: PatchSettings) -> Result:
    source: Any = settings.source
    if isinstance(source, Store):
        raise InputError("pairs go with a model, and a donor column with a store. Give one.")
    model, donor = resolve_model(source, settings.part(ModelSettings)), settings.donor or "clean"
    with closing_own(model, source):
        pairs, metric = listed_pairs(
            model,
            settings.pairs,
            settings,
            settings.metric,
            donor=donor,
            positions=settings.positions,
        )
        open_results = partial(model_results, model, settings.out, "patch", version=VERSION)
        return _PatchSweep(model, settings, open_results).of_pairs(pairs, metric, donor)


def _patch_store(settings: PatchSettings) -> Result:
    source: Any = settings.source
    if isinstance(source, Model):
        raise InputError("give a store, or give this model some pairs of prompts.")
    store, loading = open_store(source), settings.part(ModelSettings)
    with Context(store, settings.out, given_model=settings.model, loading=loading) as context:
        model = context.model
        job = _PatchSweep(model, settings, partial(context.results, "patch", version=VERSION))
        queries = StoredQueries(store, model, [] if settings.has_donor else job.layers)
        items = np.flatnonzero(answers(store.items) >= 0)
        if not len(items):
            raise InputError(f"no item of {store.path} has a right answer to score.")
        if settings.donor is None:
            result = job.of_answers(queries, items)
        else:
            # A column that happens to be called `mean` or `zero` comes first.
            ablates = settings.donor in ABLATIONS
            ablates &= find_column(store.items.column_names, settings.donor) is None
            column, donor = (None, settings.donor) if ablates else (settings.donor, "clean")
            metric = PatchMetric.chosen(settings.metric, has_wrong=False)
            pairs = stored_pairs(
                model, queries, items, metric, column=column, positions=settings.positions
            )
            result = job.of_pairs(pairs, metric, donor)
    unanswered = left_out(store.n_items - len(items), store.n_items, "they have no right answer")
    return replace(result, notes=[*unanswered, *result.notes])


@dataclass(frozen=True)
class _PatchSweep:
    """One call's sweep, whose effects go through the result cache."""

    model: Model
    settings: PatchSettings
    open_results: OpenResults

    @cached_property
    def layers(self) -> list[int]:
        """Those of MechELK's sweep."""
        layers = "all" if self.settings.layers is None else self.settings.layers
        return parse_layers(layers, self.model.checkpoint.depth)

    def of_answers(self, queries: StoredQueries, items: Ints) -> Result:
        """Patch each prompt's last token from the last token of its right answer."""
        store, layers = queries.store, np.array(self.layers, np.int32)
        truth, format = answers(store.items), store.identity["format"]

        def compute(some: list[int]) -> pa.Table:
            effects = self._answer_effects(queries.read(some), truth[some].tolist())
            rows = zip(some, effects, strict=True)
            return stack_columns(
                [{"item": item, "layer": layers, "effect": own.float()} for item, own in rows]
            )

        inputs = {"layers": self.layers, **self._inputs}
        inputs |= {"format": format, "answers": array_digest(truth)}
        item_bytes = queries.item_bytes(2 * len(layers))  # the donors, and their edits' copies
        cache = ResultCache(self.open_results(inputs), items, item_bytes=item_bytes)
        details = cache.fill(compute, self.model, "patching")
        effects = details["effect"].to_numpy().reshape(len(items), -1)
        notes = []
        if lowered := int((effects.max(1) < 0).sum()):
            notes.append(
                f"Every layer's patch lowers the score for {lowered:,} of {len(items):,} items: "
                "the donor predicts what follows the answer. Try a donor prompt."
            )
        summary = by_layer(effects, self.layers, related_groups(store.items)[items])
        title = f"Patching from the answer's last token ({format} format)"
        draw = partial(draw_by_layer, summary, title)
        return Result(
            summary, details, inputs, title=title, notes=notes, path=cache.path, draw=draw
        )

    def of_pairs(self, patched: PairSet, metric: PatchMetric, donor: str) -> Result:
        """Patch each cell of each prompt from its donor prompt, or ablate it."""
        model, settings, grid = (
            self.model,
            self.settings,
            Grid.of(self.model.checkpoint, self.settings),
        )
        float32, ablates = settings.upcast and model.needs_float32(), donor in ABLATIONS
        cells = Sweep(model=model, grid=grid, metric=metric, float32=float32, ablates=ablates)
        patcher = PairPatcher(cells, patched, donor, settings.method)

        def compute(some: list[int]) -> pa.Table:
            pairs = patched.of_items(some)
            parts = [
                {"item": item, **grid.columns(pair.positions), "effect": effects.float()}
                | ({} if ablates else {"gap": np.float32(gap)})
                for item, pair, (effects, gap) in zip(
                    some, pairs, patcher.patch(pairs), strict=True
                )
            ]
            return stack_columns(parts)

        inputs = grid.describe() | self._inputs | {"pairs": patched.digest(), "upcast": float32}
        # The digest has the answers, which settle the other metrics. Older results have no key.
        if metric.is_probability or metric.name == "kl":
            inputs["metric"] = metric.name
        if donor != "clean":
            inputs["donor"] = donor
        row_numbers = sum(math.prod(model.checkpoint.sites.shape(site)) for site in cells.sites)
        item_bytes = 2 * 4 * row_numbers * max(len(pair.positions) for pair in patched.pairs)
        cache = ResultCache(self.open_results(inputs), patched.items, item_bytes=item_bytes)
        details = cache.fill(compute, model, "patching")
        summary = by_cell(details, patched, model.tokenizer)
        title = _TITLES[donor] + (f": {settings.site}" if settings.site else "")
        tokens = tokens_by_position(patched, model.tokenizer)
        effect = "Effect" if settings.method == "exact" else "Estimated effect"
        whole = "" if ablates else _whole_effect(details)
        draw = HeatMap(summary, title, f"{effect} on {metric.unit}", tokens, whole)
        notes = [] if settings.site is None else [f"Effects are changes in the {metric.unit}."]
        return Result(
            summary, details, inputs, title=title, notes=notes, path=cache.path, draw=draw
        )

    @property
    def _inputs(self) -> dict[str, Any]:
        return {"method": self.settings.method, "dtype": dtype_name(self.model.dtype)}

    def _answer_effects(self, queries: Sequence[Query], truth: Sequence[int]) -> list[Tensor]:
        """Return each query's effects, [layers]."""
        model, layers, answered = self.model, self.layers, list(zip(queries, truth, strict=True))
        if self.settings.method == "exact":
            tasks = [(query, [choice]) for query, choice in answered]
            return [effects[0] for _, effects, _ in sweep(model, tasks, layers)]
        pairs = [_answer_pair(query, choice) for query, choice in answered]
        donors: list[dict[Site, Tensor]] = [
            {layer: x[choice, None] for layer, x in query.ends.items()}
            for query, choice in answered
        ]
        if missing := [layer for layer in layers if layer not in donors[0]]:
            groups = [[SequenceRequest(p.donor, taps=[-1], keep=len(p.prompt) - 1)] for p in pairs]
            for donor, output in zip(
                donors, run_groups(model, groups, layers=missing), strict=True
            ):
                donor.update(output.activations)
        cells = Sweep(model=model, grid=Grid.of_layers(layers), metric=PatchMetric("logprob"))
        return [effects[:, 0] for effects in cells.attribute(list(map(Patches, pairs, donors)))]


def _whole_effect(details: pa.Table) -> str:
    """Return what the donor prompt itself does to the metric, on average over the pairs."""
    firsts = np.unique(details["item"].to_numpy(), return_index=True)[1]
    return f"The whole donor prompt changes it by {details['gap'].to_numpy()[firsts].mean():+.3g}"


def _answer_pair(query: Query, choice: int) -> PromptPair:
    """Write Eq. 5 as a pair, whose donor is the prompt with its answer."""
    ids = query.sequences[choice]
    return PromptPair(
        prompt=ids[: query.start],
        donor=ids,
        answers=[ids[query.start :]],
        positions=np.array([query.last]),
        sources=np.array([len(ids) - 1]),
    )
