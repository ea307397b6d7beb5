"""The logit lens: each layer's residual through the final norm and the options' unembedding."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, product
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import torch

from tailrace.engine.parallel.devices import pick_device
from tailrace.engine.settings import Device
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import interval_notes
from tailrace.jobs.core.layers import choose_layers
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.spans import BLOCK_BYTES, Spans, read
from tailrace.jobs.core.splits import Relations
from tailrace.jobs.core.stats import Array, mean_intervals, require_finite
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.summary import Row, columns, details_table, left_out, seen_notes, with_seen
from tailrace.jobs.core.translators import Translators
from tailrace.jobs.lens.device import layer_device
from tailrace.jobs.lens.options import LensOptions, asked_options
from tailrace.jobs.lens.settings import LensSettings
from tailrace.jobs.lens.vocabulary import vocabulary_lens
from tailrace.kernels.options import project_options
from tailrace.kernels.precision import full_float32
from tailrace.store.results import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VERSION = 2  # of the logits that are saved


@public(LensSettings)
def lens(settings: LensSettings) -> Result:
    """The logit lens: which option each layer favours, and how often that is right.

    It reads the prompt's last token. The options are each item's choices, or else `tokens`, whose
    rows of the unembedding are read from the store's checkpoint. With `top` it lists the likeliest
    tokens of the whole vocabulary instead, at every stored token. No model is loaded.
    """
    context = Context.of(settings)
    store, layers = context.store, choose_layers(context.store, settings.layers)
    tuned = None if settings.tuned is None else Translators.open(settings.tuned, store, layers)
    if settings.top is not None:
        return vocabulary_lens(context, settings, layers, tuned)
    options = asked_options(context, settings)
    relations = Relations.of_store(store, settings.group)
    readout = LogitLens(store, options, tuned)
    results, items = readout.compute(context, layers, settings.device), readout.spans.item

    truth, groups, details = options.truth[items], relations.groups[items], results.read(layers)
    notes, labelled = _notes(store, truth), bool((truth >= 0).any())
    if tuned is not None:
        seen = tuned.seen(relations)[items]
        truth, details = np.where(seen, -1, truth), with_seen(details, seen)
        notes += seen_notes(seen) if labelled else []
    if labelled:
        measure = partial(_accuracy, results, truth, readout.n_options, groups)
    else:
        measure = partial(_shares, results, int(readout.n_options.max()))
    summary = context.summarise(layers, measure)
    return Result(
        summary,
        details,
        results.settings | {"layers": layers, "label": settings.label},
        title=f"{'Logit' if tuned is None else 'Tuned'} lens of {store.path}",
        notes=notes + interval_notes(groups[truth >= 0]),
        path=results.path,
        draw=None if labelled else partial(_plot_shares, summary, options.names),
    )


@dataclass(frozen=True)
class LogitLens:
    """The lens of one store, with or without a tuned lens's maps before the head."""

    store: Store
    options: LensOptions
    tuned: Translators | None

    @cached_property
    def spans(self) -> Spans:
        """The last row of each prompt whose options the lens can tell apart."""
        stored = Spans.of(self.store).last_rows()
        if not len(spans := stored[self.options.readable[stored.item]]):
            raise InputError(
                "no item has options that begin with different tokens, so the lens cannot tell "
                "them apart.\nUse a probe, or capture with --format letters."
            )
        return spans

    @property
    def n_options(self) -> Array:
        return np.asarray((self.options.rows[self.spans.item] >= 0).sum(1))

    def compute(
        self, context: Context, layers: list[int], device: Device | None, whose: str = ""
    ) -> Results:
        """Save the options' logits at each layer. `whose` begins the progress bar's label."""
        options, where = self.options, layer_device(device, context.workers)
        shared_rows = options.rows[self.spans.item[0]]
        record = {
            "readout": "lens",
            "tokens": options.names and options.head.tokens[shared_rows.copy()].tolist(),
            "tuned": self.tuned and self.tuned.fingerprint,
        }
        name = "tuned lens" if self.tuned else "lens"
        results = context.results(name.replace(" ", "-"), record, version=VERSION)
        context.map_layers(results, layers, partial(self._at, where), f"{whose} {name}".strip())
        return results

    @full_float32()
    def _at(self, where: str, layer: int) -> pa.Table:
        store, spans, device = self.store, self.spans, pick_device(where)
        rows = self.options.rows[spans.item]
        head, options = self.options.head.to(device), torch.tensor(rows, device=device)
        translate = self.tuned.at(layer, device) if self.tuned else lambda x: x
        # Options that all items share are one matrix multiply. Otherwise every row of a block has
        # its own copy of its options' weights.
        shared = bool((rows == rows[0]).all())
        size = BLOCK_BYTES // (4 * store.d_model * (1 if shared else rows.shape[1]))
        logits = []
        for span, numbers in spans.blocks(max(size, 1)):
            x = translate(read(store, layer, numbers).to(device))
            own = options[0] if shared else options[span[0] : span[-1] + 1]
            logits.append(project_options(x, head, own))
        scores = torch.cat(logits).cpu().numpy()
        require_finite(scores[rows >= 0], f"a logit of the lens at layer {layer}")
        return details_table(spans.item, layer, scores.argmax(1), scores, self.n_options)


def _picks(results: Results, layers: list[int]) -> Array:
    """The favoured option [layers, items]."""
    return np.asarray(results.read(layers)["prediction"]).reshape(len(layers), -1)


def _accuracy(
    results: Results, truth: Array, n_options: Array, groups: Array, layers: list[int]
) -> list[Row]:
    known = truth >= 0
    right = (_picks(results, layers) == truth)[:, known]
    chance = float(np.mean(1 / n_options[known])) if known.any() else None
    return [
        columns("accuracy", interval, main=True) | {"n": interval.n, "chance": chance}
        for interval in mean_intervals(right, clusters=groups[known])
    ]


def _shares(results: Results, n_options: int, layers: list[int]) -> list[Row]:
    blank = dict.fromkeys(("accuracy", "low", "high"))
    return [
        blank | {"n": len(row), "shares": (np.bincount(row, None, n_options) / len(row)).tolist()}
        for row in _picks(results, layers)
    ]


def _notes(store: Store, truth: Array) -> list[str]:
    total, unknown = store.n_items, int((truth < 0).sum())
    notes = left_out(total - len(truth), total, "their options share a first token")
    if unknown == len(truth):
        notes.append("No right answers are known, so shares gives how often each option leads.")
    else:
        notes += left_out(unknown, total, "they have no right answer to be scored against")
    if store.identity.get("pool"):
        notes.append("These are mean vectors, so the last layer is not the model's own output.")
    elif store.identity["tokens"] not in ("last", "all"):
        what = "transcript" if store.identity["tokens"] == "assistant" else "item"
        notes.append(f"Each {what} is read at its last stored token only.")
    return notes


def _plot_shares(summary: pa.Table, names: list[str] | None) -> "Figure":
    from tailrace.jobs.core import figures

    figure, (ax,) = figures.new_figure()
    layers, shares = summary["layer"].to_pylist(), np.transpose(summary["shares"].to_pylist())
    for place, (line, color) in enumerate(islice(product("-:", figures.COLORS), len(shares))):
        name = figures.literal(repr(names[place])) if names else f"Option {place}"
        ax.plot(layers, shares[place], line, color=color, marker="o", markersize=3, label=name)
    first, last, label = layers[0] - 0.5, layers[-1] + 0.5, "Chance: an even split"
    ax.hlines(1 / len(shares), first, last, color=figures.GREY, linestyle="--", label=label)
    figures.finish_curves(ax, y="Items on which it leads")
    return figure
