"""Training a tuned lens: for each layer, an affine map after which the lens matches the output.

The whole vocabulary costs many times more than the map itself, so it is used sparingly. Each map
starts as the least-squares fit to the last layer, which needs no vocabulary at all. It is then
trained on the divergence from the model's output over a sample of the vocabulary. Only choosing
those samples, once for all layers, and the held-out figures use every token.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.engine.parallel.devices import pick_device
from tailrace.jobs.core.context import open_results
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import padded
from tailrace.jobs.core.keywords import check_keywords, field_names, positive_number, whole_number
from tailrace.jobs.core.layers import Workers, choose_layers
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.progress import progress_bar, waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.spans import BLOCK_BYTES, Spans, read
from tailrace.jobs.core.splits import group_items
from tailrace.jobs.core.stats import Array, Interval, mean_intervals
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.core.summary import Row, columns
from tailrace.jobs.lens.translators import READOUT, translator_table
from tailrace.jobs.probe.vectors import stored_pool
from tailrace.kernels.head import Head
from tailrace.store.io.location import Location
from tailrace.store.results import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BATCH_ROWS = 256
_RIDGE = 1e-3  # of the mean variance, once each dimension is standardised
_EVEN_SHARE = 0.25  # of the sampled tokens are drawn evenly, so that none can gain mass unseen


@dataclass(frozen=True, kw_only=True)
class LensSettings:
    steps: int = 100
    learning_rate: float = 0.2  # divided by d_model, and falling evenly to zero
    vocabulary: int = 2048  # tokens sampled for each batch
    held_out_rows: int = 1024
    seed: int = 42

    def __post_init__(self) -> None:
        for name, least in (("steps", 0), ("vocabulary", 2), ("held_out_rows", 1), ("seed", 0)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        positive_number("learning_rate", self.learning_rate)


@dataclass(frozen=True)
class _Batch:
    rows: Array
    tokens: Tensor
    offsets: Tensor  # minus the log of each token's chance of being sampled


def train_lens(
    store: Location | Store,
    *,
    layers: Layers | None = None,
    model: Any = None,
    out: Location | None = None,
    workers: int | None = None,
    address: str | None = None,
    **options: Any,
) -> Result:
    """Train a tuned lens on an all-token store that has the last layer. Only the head is loaded.

    The summary has each layer's held-out divergence from the model's output, in nats, beside the
    plain lens's. Give the result, or its `.path`, to `lens` as `tuned`.
    Keywords: steps, learning_rate, vocabulary, held_out_rows, seed.
    """
    from tailrace.jobs.core.models import checkpoint_of

    check_keywords("train_lens", options, field_names(LensSettings), train_lens)
    where, settings = Workers(workers=workers, address=address), LensSettings(**options)
    store = open_store(store)
    depth = store.provenance["depth"]
    inner = [layer for layer in choose_layers(store, layers) if layer != depth]
    if stored_pool(store) or depth not in store.layers or not inner:
        raise InputError(
            f"a tuned lens is trained on every token of some layers and of the last, {depth}.\n"
            "Capture plain text with --tokens all and no --pool."
        )
    choose_layers(store, depth)
    training, held_rows, held_items = _split(store, settings)
    record = {"readout": READOUT, "depth": depth, **vars(settings)}
    results = open_results(store, "translators", record, out)
    if set(inner) - results.committed():
        with waiting("loading the head"):
            head = checkpoint_of(store, model).head()
        batches = list(_sample(store, head, training, settings))
        train = partial(_train, store, head, training, batches, held_rows, settings)
        where.compute(results, inner, train, "tuned lens", threads=1)  # torch uses every core
    summary = where.summarise(inner, partial(_measure, results, held_items))
    n_training = int((training.stop - training.start).sum())
    notes = [f"Trained on {n_training:,} tokens; scored on {len(held_rows):,} from other items."]
    if worse := [row["layer"] for row in summary.to_pylist() if row["divergence"] >= row["plain"]]:
        notes.append(f"It is no better than the plain lens at layers {worse}. Use more text.")
    return Result(
        summary,
        _details(results, inner, held_rows, held_items),
        record | {"layers": inner},
        title=f"Tuned lens for {store.provenance['model']}",
        notes=notes,
        path=results.path,
        draw=partial(_plot, summary),
    )


def _split(store: Store, settings: LensSettings) -> tuple[Spans, Array, Array]:
    """The spans to train on; and rows, with their items, from a tenth of the distinct prompts."""
    spans, rng = Spans.of(store), np.random.default_rng(settings.seed)
    groups = group_items(store.items, ["prompt"])[spans.item]
    distinct = np.unique(groups)
    held = np.isin(groups, rng.permutation(distinct)[: -(-len(distinct) // 10)])
    training = spans[~held]
    if (n := int((training.stop - training.start).sum())) < 4 * store.d_model:
        raise InputError(
            f"{store.path} leaves {n:,} tokens to train on once a tenth of its items is held out. "
            f"A tuned lens needs {4 * store.d_model:,} or more: capture more text."
        )
    rows = np.sort(_draw_rows(spans[held], settings.held_out_rows, rng))
    return training, rows, spans.item[np.searchsorted(spans.start, rows, "right") - 1]


def _draw_rows(spans: Spans, count: int, rng: np.random.Generator) -> Array:
    """Up to `count` distinct rows of `spans`, in random order."""
    ends = np.cumsum(spans.stop - spans.start)
    places = rng.choice(ends[-1], min(count, ends[-1]), replace=False)
    span = np.searchsorted(ends, places, "right")
    return np.asarray(spans.stop[span] - (ends[span] - places))


def _log_probs(head: Head, unembed: Tensor, x: Tensor, offsets: Tensor | float = 0.0) -> Tensor:
    return torch.log_softmax(head.cap(F.linear(head.normalize(x), unembed)) + offsets, dim=1)


def _sample(store: Store, head: Head, spans: Spans, settings: LensSettings) -> Iterator[_Batch]:
    """Batches of rows, each with tokens drawn mostly by the probability that its rows give them."""
    rng, head = np.random.default_rng(settings.seed), head.to(pick_device())
    rows, unembed = _draw_rows(spans, settings.steps * _BATCH_ROWS, rng), head.unembed.float()
    n_batches = -(-len(rows) // _BATCH_ROWS)
    with progress_bar("sampling tokens", n_batches, unit="batches") as bar:
        for part in map(np.sort, np.array_split(rows, n_batches) if n_batches else ()):
            final = read(store, store.provenance["depth"], part).to(unembed.device)
            mass = _log_probs(head, unembed, final).exp_().mean(0).cpu()
            mass = (1 - _EVEN_SHARE) * mass + _EVEN_SHARE / len(mass)
            chances = _inclusion(mass, settings.vocabulary)
            tokens = torch.from_numpy(np.flatnonzero(rng.random(len(mass)) < chances.numpy()))
            yield _Batch(part, tokens, -chances[tokens].log())
            bar.update()


def _inclusion(mass: Tensor, count: int) -> Tensor:
    """Chances in proportion to `mass`, capped at 1, that add up to about `count`."""
    if count >= len(mass):
        return torch.ones_like(mass)
    chances = mass
    for _ in range(20):
        chances = (chances * count / chances.sum()).clamp(max=1)
    return chances


def _least_squares(store: Store, head: Head, spans: Spans, layer: int) -> tuple[Tensor, ...]:
    """A layer's mean, a matrix that whitens it, and the fit of the normed last layer on that."""
    d, device = store.d_model, head.unembed.device
    moments = torch.zeros(d + 1, 2 * d + 1, dtype=torch.float64, device=device)
    for _, rows in spans.blocks(BLOCK_BYTES // (4 * d)):
        x, final = (
            read(store, n, rows).to(device).double() for n in (layer, store.provenance["depth"])
        )
        target = (F.rms_norm if head.norm == "rms" else F.layer_norm)(final, (d,))
        x = F.pad(x, (0, 1), value=1)
        moments.addmm_(x.T, torch.cat([x, target], 1))
    moments /= moments[d, d].item()
    mean, target_mean = moments[d, :d], moments[d, d + 1 :]
    covariance = moments[:d, :d] - mean.outer(mean)
    cross = moments[:d, d + 1 :] - mean.outer(target_mean)
    variance = covariance.diagonal()
    ridge = _RIDGE * variance.median().clamp(min=1e-12)
    eye = torch.eye(d, dtype=torch.float64, device=device)
    whiten = torch.linalg.solve_triangular(
        torch.linalg.cholesky(covariance + ridge * eye), eye, upper=False
    )
    return (
        mean.float(),
        whiten.float(),
        (whiten @ cross).T.float().contiguous(),
        target_mean.float(),
    )


def _train(
    store: Store,
    head: Head,
    spans: Spans,
    batches: list[_Batch],
    held_rows: Array,
    settings: LensSettings,
    layer: int,
) -> pa.Table:
    device, depth = pick_device(), store.provenance["depth"]
    head = head.to(device)
    mean, whiten, weight, bias = _least_squares(store, head, spans, layer)
    parameters = [weight.requires_grad_(), bias.requires_grad_()]
    optimizer = torch.optim.Adam(parameters)
    with torch.enable_grad():
        for step in range(settings.steps):
            batch = batches[step % len(batches)]
            x, final = (read(store, n, batch.rows).to(device).float() for n in (layer, depth))
            unembed, offsets = head.unembed[batch.tokens].float(), batch.offsets.to(device)
            ours = _log_probs(
                head, unembed, F.linear(F.linear(x - mean, whiten), weight, bias), offsets
            )
            theirs = _log_probs(head, unembed, final, offsets).exp_()
            optimizer.zero_grad()
            (-(theirs * ours).sum(1).mean()).backward()
            rate = settings.learning_rate / store.d_model * (1 - step / settings.steps)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
    weight = weight.detach() @ whiten
    bias = bias.detach() - weight @ mean
    tuned, plain = _divergences(store, head, held_rows, layer, weight, bias)
    return translator_table(layer, weight, bias, divergence=tuned, plain=plain)


def _divergences(
    store: Store, head: Head, rows: Array, layer: int, weight: Tensor, bias: Tensor
) -> Tensor:
    """KL from the model's output to the tuned and to the plain lens: [2, rows], all tokens."""
    unembed, found = head.unembed.float(), []
    for part in np.array_split(rows, -(-len(rows) // _BATCH_ROWS)):
        x, final = (read(store, n, part).to(weight) for n in (layer, store.provenance["depth"]))
        theirs = _log_probs(head, unembed, final)
        odds, lenses = theirs.exp(), (F.linear(x, weight, bias), x)
        gaps = (_log_probs(head, unembed, each).sub_(theirs) for each in lenses)
        found.append(torch.stack([-gap.mul_(odds).sum(1) for gap in gaps]))
    return torch.cat(found, 1)


def _held_out(results: Results, layers: list[int]) -> list[Array]:
    """The tuned and the plain divergences, [layers, rows]. Parts are large, so one at a time."""
    parts = pa.concat_tables(results.read([n]).select(["divergence", "plain"]) for n in layers)
    return [padded(column, np.nan) for column in parts]


def _measure(results: Results, items: Array, layers: list[int]) -> list[Row]:
    intervals = mean_intervals(np.vstack(_held_out(results, layers)), clusters=items)
    return [
        columns("divergence", tuned, main=True) | columns("plain", plain)
        for tuned, plain in zip(intervals[: len(layers)], intervals[len(layers) :], strict=True)
    ]


def _details(results: Results, layers: list[int], rows: Array, items: Array) -> pa.Table:
    tuned, plain = _held_out(results, layers)
    keys = {"item": np.tile(items, len(layers)), "row": np.tile(rows, len(layers))}
    figures = {"divergence": tuned.ravel(), "plain": plain.ravel()}
    return pa.table(keys | {"layer": np.repeat(layers, len(rows))} | figures)


def _plot(summary: pa.Table) -> "Figure":
    from tailrace.jobs.core import figures

    figure, (ax,) = figures.new_figure()
    rows = summary.to_pylist()
    lines = {
        "Plain lens": ("plain", "plain_low", "plain_high"),
        "Tuned lens": ("divergence", "low", "high"),
    }
    for (label, names), color in zip(lines.items(), figures.COLORS, strict=False):
        points = [Interval(row[names[0]], row[names[1]], row[names[2]], 1) for row in rows]
        figures.curve(ax, summary["layer"].to_pylist(), points, label=label, color=color)
    ax.set_ylim(bottom=0)
    figures.finish_curves(ax, y="Held-out divergence (nats)", share=False)
    return figure
