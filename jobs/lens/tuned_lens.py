"""`train_lens`: a tuned lens from a store of plain text, and how well it does on held-out text."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tailrace.engine.parallel.devices import count_gpus, pick_device
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import padded
from tailrace.jobs.core.layers import choose_layers
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.splits import Relations
from tailrace.jobs.core.stats import Array, mean_intervals
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.summary import Row, columns
from tailrace.jobs.core.translators import READOUT
from tailrace.jobs.lens.device import layer_device
from tailrace.jobs.lens.settings import TrainLensSettings, TranslatorSettings
from tailrace.jobs.lens.training import TextSplit, TranslatorTrainer, draw_rows, sample_batches
from tailrace.kernels.hashing import array_digest
from tailrace.store.results import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VERSION = 2  # of the maps that are saved
_FEWEST_TOKENS_PER_DIMENSION = 4


@public(TrainLensSettings)
def train_lens(settings: TrainLensSettings) -> Result:
    """Train a tuned lens on an all-token store that has the last layer. Only the head is loaded.

    The summary has each layer's held-out KL divergence from the model's output, in nats, beside
    the `plain` logit lens's. Give the result, or its `.path`, to `lens` as `tuned`.
    """
    context, recipe = Context.of(settings), settings.part(TranslatorSettings)
    store, device = context.store, layer_device(settings.device, context.workers)
    depth = store.provenance["depth"]
    layers = [layer for layer in choose_layers(store, settings.layers) if layer != depth]
    has_tokens = store.identity["tokens"] != "last" and not store.identity.get("pool")
    if not has_tokens or depth not in store.layers or not layers:
        raise InputError(
            f"a tuned lens is trained on every token of some layers and of the last, {depth}.\n"
            "Capture plain text with --tokens all and no --pool."
        )
    choose_layers(store, depth)
    split = _split(store, recipe)
    record = {"readout": READOUT, "depth": depth, **asdict(recipe)}
    record["split"] = array_digest(split.training.item, split.held_out_rows)
    results = context.results(READOUT, record, version=VERSION)
    if set(layers) - results.committed():
        with waiting("loading the head"):
            head = context.checkpoint.head()
        # This process samples the vocabulary for Ray's tasks too, and may lack their GPU.
        here = head.to(pick_device(settings.device if count_gpus() else "cpu"))
        batches = list(sample_batches(store, here, split.training, recipe))
        head = head if context.workers.on_ray else here
        train = TranslatorTrainer(
            store=store, head=head, split=split, batches=batches, settings=recipe, device=device
        )
        context.map_layers(results, layers, train, "tuned lens", threads=1)  # torch uses every core
    summary = context.summarise(layers, partial(_measure, results, split.held_out_groups))
    return Result(
        summary,
        _details(results, layers, split),
        results.settings | {"layers": layers},
        title=f"Tuned lens for {store.provenance['model']}",
        notes=_notes(summary, split),
        path=results.path,
        draw=partial(_plot, summary),
    )


def _split(store: Store, settings: TranslatorSettings) -> TextSplit:
    """A tenth of the groups of related items is held out."""
    spans, rng = Spans.of(store), np.random.default_rng(settings.seed)
    relations = Relations.of_store(store)
    groups = relations.groups[spans.item]
    distinct = np.unique(groups)
    held_out = np.isin(groups, rng.permutation(distinct)[: -(-len(distinct) // 10)])
    training, needed = spans[~held_out], _FEWEST_TOKENS_PER_DIMENSION * store.d_model
    if training.n_rows < needed:
        raise InputError(
            f"{store.path} leaves {training.n_rows:,} tokens to train on once a tenth of its items "
            f"is held out. A tuned lens needs {needed:,} or more: capture more text."
        )
    rows = np.sort(draw_rows(spans[held_out], settings.held_out_rows, rng))
    items = spans.item[np.searchsorted(spans.start, rows, "right") - 1]
    return TextSplit(
        training, relations.record(training.item), rows, items, relations.groups[items]
    )


def _notes(summary: pa.Table, split: TextSplit) -> list[str]:
    trained, scored = split.training.n_rows, len(split.held_out_rows)
    notes = [f"Trained on {trained:,} tokens; scored on {scored:,} from other items."]
    if worse := [row["layer"] for row in summary.to_pylist() if row["divergence"] >= row["plain"]]:
        notes.append(f"It is no better than the logit lens at layers {worse}. Use more text.")
    return notes


def _held_out(results: Results, layers: list[int]) -> list[Array]:
    """The tuned and the plain divergences, [layers, rows]. Parts are large, so one at a time."""
    parts = pa.concat_tables(results.read([n]).select(["divergence", "plain"]) for n in layers)
    return [padded(column, np.nan) for column in parts]


def _measure(results: Results, groups: Array, layers: list[int]) -> list[Row]:
    intervals = mean_intervals(np.vstack(_held_out(results, layers)), clusters=groups)
    return [
        columns("divergence", tuned, main=True) | columns("plain", plain)
        for tuned, plain in zip(intervals[: len(layers)], intervals[len(layers) :], strict=True)
    ]


def _details(results: Results, layers: list[int], split: TextSplit) -> pa.Table:
    rows, items = split.held_out_rows, split.held_out_items
    tuned, plain = _held_out(results, layers)
    keys = {"item": np.tile(items, len(layers)), "row": np.tile(rows, len(layers))}
    metrics = {"divergence": tuned.ravel(), "plain": plain.ravel()}
    return pa.table(keys | {"layer": np.repeat(layers, len(rows))} | metrics)


def _plot(summary: pa.Table) -> "Figure":
    from tailrace.jobs.core import figures

    figure, (ax,) = figures.new_figure()
    rows = summary.to_pylist()
    lines = {
        "divergence": {"label": "Tuned lens", "color": figures.COLORS[0]},
        "plain": {"label": "Logit lens, untrained", "color": figures.COLORS[1], "linestyle": "--"},
    }
    for measure, style in lines.items():
        points = [figures.interval_of(row, measure) for row in rows]
        figures.curve(ax, summary["layer"].to_pylist(), points, band=True, **style)
    figures.title(ax, "Distance from the model's own output: lower is closer")
    ax.set_ylim(bottom=0)
    figures.finish_curves(ax, y="Held-out KL divergence (nats)", share=False)
    return figure
