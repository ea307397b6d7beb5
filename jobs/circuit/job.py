"""`circuit`: the effect of every edge, and how much of the behaviour the best edges keep."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tailrace.engine.edges.attribution import attributed_effects
from tailrace.engine.edges.circuits import measure_circuit
from tailrace.engine.edges.contrast import Contrast
from tailrace.engine.edges.exact import exact_effects
from tailrace.engine.edges.graph import EdgeGraph
from tailrace.engine.edges.graph_model import GraphModel
from tailrace.engine.request import Ints
from tailrace.jobs.circuit.settings import CircuitSettings
from tailrace.jobs.circuit.tasks import EdgeJob, EdgeUnit
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.stats import Array, bootstrap
from tailrace.jobs.core.summary import columns
from tailrace.jobs.patching.lines import sum_over_lines
from tailrace.jobs.patching.metrics import PatchMetric
from tailrace.jobs.patching.pairs import PairSet, PromptPair
from tailrace.jobs.patching.summaries import interval_columns, strongest
from tailrace.kernels.hashing import array_digest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BLOCKS_PER_UNIT = 3  # of exact edges; each unit makes the pair's two runs again
_MOST_INTERVALS = 300  # resampling every edge would take longer than estimating it
_MOST_DETAILS = 1 << 24  # rows
_FAITHFULNESS = pa.schema(
    {"edges": pa.int64(), **dict.fromkeys(("faithfulness", "low", "high", "metric"), pa.float64())}
)
_ESTIMATES = "These effects are first-order estimates. Method exact patches each edge."


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Circuit(Result):
    """`summary` has every edge, the strongest first, and `faithfulness` each number of the best."""

    faithfulness: pa.Table
    unit: str
    clean: float  # the mean metric of the clean runs
    corrupted: float  # and of the corrupted ones

    def plot(self, edges: int = 40) -> "Figure":
        """Draw the graph of the strongest `edges`."""
        from tailrace.jobs.circuit.drawing import draw_circuit  # matplotlib is slow to import

        if edges < 1:
            raise InputError(f"edges is {edges}; draw 1 or more.")
        unpatched = f"Unpatched, it is {self.clean:.3g} clean and {self.corrupted:.3g} corrupted"
        return draw_circuit(self.summary.slice(0, edges), len(self.summary), self.unit, unpatched)

    def report(self) -> dict[str, Any]:
        report = super().report()
        return {
            "summary": report.pop("summary"),
            "faithfulness": self.faithfulness.to_pylist(),
            **report,
        }

    def _footer(self) -> list[str]:
        rows = self.faithfulness.drop_columns(["low", "high"]).drop_null().to_pylist()
        kept = ", ".join(f"{row['faithfulness']:.2f} with {row['edges']:,} edges" for row in rows)
        return [*super()._footer(), *([f".faithfulness: {kept}"] if kept else [])]


@public(CircuitSettings)
def circuit(settings: CircuitSettings) -> Circuit:
    """Score every edge from the input, a head or an MLP to a later head, an MLP or the logits.

    An edge's effect is the change in the clean run's metric when that edge alone carries its value
    from the corrupted run. So an edge that the behaviour needs has a negative effect, or a positive
    one if the metric is KL.
    """
    with EdgeJob.opened(settings) as job:
        graph, patched, steps = job.graph, job.pairs, settings.n_steps
        inputs = job.inputs | {"method": settings.method, "steps": steps}
        if steps is None:
            values, path = job.fill("circuit", inputs, _exact_units(job), unit="edges")
        else:
            units = job.in_groups(partial(_estimates, job.metric, steps))
            values, path = job.fill("circuit", inputs, units)
        unpatched, effects = values[:, :2].astype(np.float64), values[:, 2:]
        # Between equal prompts no edge carries another value, so all that is found is rounding.
        same = [np.array_equal(pair.prompt, pair.donor) for pair in patched.pairs]
        effects[same], unpatched[same] = 0, unpatched[same, :1]
        means = effects.mean(0, dtype=np.float64)
        ranked = strongest(means, len(means))
        faithfulness = _faithfulness(job, ranked, settings.best, unpatched)

    names, resampled = _edge_names(graph, ranked), np.arange(min(len(ranked), _MOST_INTERVALS))
    bounds = interval_columns(
        effects[:, ranked[resampled]], patched.clusters, resampled, len(means)
    )
    plain_names = {name: column.cast(pa.string()) for name, column in names.items()}
    summary = pa.table(plain_names | {"effect": means[ranked]} | bounds)
    clean, corrupted = unpatched.mean(0)
    notes = [f"The mean {job.metric.unit} is {clean:.4g} clean and {corrupted:.4g} corrupted."]
    notes += [_ESTIMATES] if steps else []
    if (n_detailed := min(len(means), _MOST_DETAILS // len(effects))) < len(means):
        notes.append(f"The details have only the strongest {n_detailed:,} edges.")
    return Circuit(
        summary,
        _details(patched, names, effects[:, ranked[:n_detailed]]),
        inputs,
        title=f"The effect of each edge on the {job.metric.unit} ({settings.method})",
        notes=notes,
        path=path,
        faithfulness=faithfulness,
        unit=job.metric.unit,
        clean=float(clean),
        corrupted=float(corrupted),
    )


def _exact_units(job: EdgeJob) -> list[EdgeUnit]:
    """Return a unit for the edges into each few blocks of a pair, so that workers share a pair."""
    graph, receiving = job.graph, range(job.graph.depth + 1)
    groups = [
        receiving[block : block + _BLOCKS_PER_UNIT] for block in receiving[::_BLOCKS_PER_UNIT]
    ]
    sizes = np.add.reduceat(graph.fan_in, [graph.first_target(x.start) for x in groups]).tolist()
    return [
        EdgeUnit(range(pair, pair + 1), partial(_exact, job.metric, blocks), size)
        for pair in range(len(job.pairs.pairs))
        for blocks, size in zip(groups, sizes, strict=True)
    ]


def _exact(
    metric: PatchMetric, blocks: range, model: GraphModel, pairs: Sequence[PromptPair]
) -> Array:
    """Return the effects of the edges into some blocks. The first follow the two unpatched runs."""

    def compute(contrast: Contrast) -> Tensor:
        effects = [exact_effects(contrast, block) for block in blocks]
        return torch.cat(effects if blocks.start else [contrast.unpatched(), *effects], 1)

    return sum_over_lines(model, pairs, metric, compute, copies=model.most_rows)


def _estimates(
    metric: PatchMetric, steps: int, model: GraphModel, pairs: Sequence[PromptPair]
) -> Array:
    """Return the metric of the two unpatched runs, and then every edge's estimate."""

    def compute(contrast: Contrast) -> Tensor:
        at_once = max(1, model.most_rows // contrast.runs.rows_per_copy)
        effects = attributed_effects(contrast, steps, at_once)
        return torch.cat([contrast.unpatched(), effects], 1)

    return sum_over_lines(model, pairs, metric, compute, copies=steps)


def _in_circuits(
    metric: PatchMetric, circuits: list[Ints], model: GraphModel, pairs: Sequence[PromptPair]
) -> Array:
    def compute(contrast: Contrast) -> Tensor:
        return torch.stack([measure_circuit(contrast, edges) for edges in circuits], 1)

    return sum_over_lines(model, pairs, metric, compute)


def _faithfulness(job: EdgeJob, ranked: Ints, best: Sequence[int], unpatched: Array) -> pa.Table:
    """Run the circuit of each size. `unpatched` [pairs, 2] is the clean and corrupted metric."""
    sizes = sorted({min(int(size), len(ranked)) for size in best} - {0})
    if not sizes:
        return _FAITHFULNESS.empty_table()
    key = job.inputs | {"sizes": sizes, "edges": array_digest(ranked[: sizes[-1]])}
    units = job.in_groups(partial(_in_circuits, job.metric, [ranked[:size] for size in sizes]))
    measured = job.fill("faithfulness", key, units).values.astype(np.float64)
    clean, corrupted = unpatched[:, :1], unpatched[:, 1:]

    def share(counts: Array) -> Array:
        gap = counts @ (clean - corrupted)
        return np.asarray(counts @ (measured - corrupted) / np.where(gap, gap, np.nan))

    shares = bootstrap(share, len(measured), clusters=job.pairs.clusters)
    rows = [
        {"edges": size, **columns("faithfulness", own, main=True), "metric": mean}
        for size, own, mean in zip(sizes, shares, measured.mean(0).tolist(), strict=True)
    ]
    return pa.Table.from_pylist(rows, _FAITHFULNESS)


def _edge_names(graph: EdgeGraph, edges: Ints) -> dict[str, pa.DictionaryArray]:
    targets, sources = (ends[edges].astype(np.int32) for ends in graph.is_edge.nonzero())
    return {
        "source": pa.DictionaryArray.from_arrays(sources, graph.sources),
        "target": pa.DictionaryArray.from_arrays(targets, graph.targets),
    }


def _details(patched: PairSet, names: dict[str, pa.DictionaryArray], effects: Array) -> pa.Table:
    n_pairs, n_edges = effects.shape
    ends = {name: pa.chunked_array([column[:n_edges]] * n_pairs) for name, column in names.items()}
    return pa.table({"item": patched.items.repeat(n_edges), **ends, "effect": effects.ravel()})
