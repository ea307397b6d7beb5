"""`patch`: how much the answer's score moves when a residual is replaced by a donor's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa
from torch import Tensor

from tailrace.engine.model import Model
from tailrace.engine.request import Ints
from tailrace.engine.scoring import SequenceRequest, run_groups
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.fingerprints import fingerprints_of
from tailrace.jobs.core.items import answers
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.core.models import closing_own, resolve_model
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.result_cache import ResultCache, stack_columns
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.splits import related_groups
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.core.summary import left_out
from tailrace.jobs.patching.answer_sweep import sweep
from tailrace.jobs.patching.pair_inputs import PairSet, listed_pairs, stored_pairs
from tailrace.jobs.patching.pairs import PromptPair, attribution_patching, sweep_pairs
from tailrace.jobs.patching.queries import Query, StoredQueries
from tailrace.jobs.patching.settings import PatchSettings
from tailrace.jobs.patching.summaries import by_layer, by_position
from tailrace.kernels.hashing import array_digest, digest
from tailrace.store.results import Results
from tailrace.store.schema import dtype_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VERSION = 1  # of the cached effects
_ESTIMATES = (
    "These effects are first-order estimates (attribution patching). "
    "Check the large ones with method exact."
)

OpenResults: TypeAlias = Callable[[Mapping[str, Any]], Results | None]


@public(PatchSettings)
def patch(settings: PatchSettings) -> Result:
    """Sweep activation patching over layers, or over layers and positions.

    patch(store): at each layer, the prompt's last token takes the residual of the last token of
        prompt + right answer (MechELK's Eq. 5).
    patch(store, donor="column"): each position takes the residual of that column's prompt.
    patch(model, pairs=data): likewise `corrupted` from `clean`, scoring `answer` less any `wrong`.
    """
    result = _patch_store(settings) if settings.pairs is None else _patch_listed(settings)
    estimated = [_ESTIMATES] if settings.method == "gradient" else []
    return replace(result, notes=[*result.notes, *estimated])


def _patch_listed(settings: PatchSettings) -> Result:
    source: Any = settings.source
    if isinstance(source, Store):
        raise InputError("pairs go with a model, and a donor column with a store. Give one.")
    model = resolve_model(source, settings.part(ModelSettings))

    def open_results(inputs: Mapping[str, Any]) -> Results | None:
        if settings.out is None:
            return None
        key, origin = {**inputs, "algorithm": VERSION}, fingerprints_of(model.checkpoint)
        return Results.create(f"{settings.out}/patch-{digest([key, origin])[:12]}", key, origin)

    with closing_own(model, source):
        return _PatchSweep(model, settings, open_results).of_pairs(listed_pairs(model, settings))


def _patch_store(settings: PatchSettings) -> Result:
    source: Any = settings.source
    if isinstance(source, Model):
        raise InputError("give a store, or give this model some pairs of prompts.")
    store, loading = open_store(source), settings.part(ModelSettings)
    with Context(store, settings.out, given_model=settings.model, loading=loading) as context:
        model = context.model
        job = _PatchSweep(model, settings, partial(context.results, "patch", version=VERSION))
        queries = StoredQueries(store, model, job.layers)
        items = np.flatnonzero(answers(store.items) >= 0)
        if not len(items):
            raise InputError(f"no item of {store.path} has a right answer to score.")
        if settings.donor is None:
            result = job.of_answers(queries, items)
        else:
            result = job.of_pairs(stored_pairs(model, queries, items, settings))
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
        depth = self.model.checkpoint.depth
        if self.settings.layers is not None:
            return parse_layers(self.settings.layers, depth)
        return list(range(0 if self.settings.has_donor_prompts else 1, depth + 1))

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

        inputs = self._inputs | {"format": format, "answers": array_digest(truth)}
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
        return Result(summary, details, inputs, title=title, notes=notes, path=cache.path)

    def of_pairs(self, patched: PairSet) -> Result:
        """Patch each position of each prompt from its donor prompt."""
        model, pairs, layers = self.model, patched.pairs, np.array(self.layers, np.int32)
        float32 = self.settings.upcast and model.needs_float32()

        def compute(some: list[int]) -> pa.Table:
            own = [pairs[index] for index in np.searchsorted(patched.items, some)]
            found = sweep_pairs(model, own, self.layers, self.settings.method, float32=float32)
            parts = [
                {
                    "item": item,
                    "layer": layers[:, None],
                    "position": pair.positions.astype(np.int32),
                }
                | {"effect": effects.float(), "gap": np.float32(gap)}
                for item, pair, (effects, gap) in zip(some, own, found, strict=True)
            ]
            return stack_columns(parts)

        inputs = self._inputs | {"pairs": _digest_of(patched), "upcast": float32}
        donor_vectors = len(layers) * max(len(pair.positions) for pair in pairs)
        item_bytes = donor_vectors * model.checkpoint.d_model * 4
        cache = ResultCache(self.open_results(inputs), patched.items, item_bytes=item_bytes)
        details = cache.fill(compute, model, "patching")
        summary = by_position(details, patched, model.tokenizer)
        title, draw = "Patching from a donor prompt", partial(_heat_map, summary)
        return Result(summary, details, inputs, title=title, path=cache.path, draw=draw)

    @property
    def _inputs(self) -> dict[str, Any]:
        dtype = dtype_name(self.model.dtype)
        return {"layers": self.layers, "method": self.settings.method, "dtype": dtype}

    def _answer_effects(self, queries: Sequence[Query], truth: Sequence[int]) -> list[Tensor]:
        """Return each query's effects, [layers]."""
        model, layers, answered = self.model, self.layers, list(zip(queries, truth, strict=True))
        if self.settings.method == "exact":
            tasks = [(query, [choice]) for query, choice in answered]
            return [effects[0] for _, effects, _ in sweep(model, tasks, layers)]
        pairs = [_answer_pair(query, choice) for query, choice in answered]
        donors = [
            {layer: x[choice, None] for layer, x in query.ends.items()}
            for query, choice in answered
        ]
        if missing := [layer for layer in layers if layer not in donors[0]]:
            groups = [[SequenceRequest(p.donor, taps=[-1], keep=len(p.prompt) - 1)] for p in pairs]
            for donor, output in zip(
                donors, run_groups(model, groups, layers=missing), strict=True
            ):
                donor.update(output.activations)
        return [found.effects[:, 0] for found in attribution_patching(model, pairs, donors, layers)]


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


def _digest_of(patched: PairSet) -> str:
    parts = [(p.prompt, p.donor, p.positions, p.sources, *p.answers) for p in patched.pairs]
    arrays = [array for own in parts for array in own]
    return array_digest(patched.items, np.array(list(map(len, arrays))), *arrays)


def _heat_map(summary: pa.Table) -> "Figure":
    from tailrace.jobs.patching.plots import plot_heat_map  # matplotlib is slow to import

    return plot_heat_map(summary)
