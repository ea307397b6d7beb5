"""The logit lens: each layer's residual through the final norm and the options' unembedding."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from tailrace.engine.parallel.devices import pick_device
from tailrace.jobs.capture.rows import Sequences
from tailrace.jobs.core import items as item_columns
from tailrace.jobs.core.context import open_results
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import Workers, choose_layers
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.spans import BLOCK_BYTES, Spans, read
from tailrace.jobs.core.stats import Array, mean_intervals
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.core.summary import Row, columns, details_table, left_out
from tailrace.jobs.lens.translators import Translators
from tailrace.kernels.head import Head
from tailrace.kernels.options import project_options
from tailrace.store.io.location import Location
from tailrace.store.results import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Tuned: TypeAlias = Location | Result | None


@dataclass(frozen=True)
class _Options:
    """What the lens chooses between, for every item of the store."""

    head: Head
    rows: Array  # [items, most] rows of the head, padded with -1
    truth: Array  # [items] the right option, or -1
    readable: Array  # [items]
    names: list[str] | None = None  # of tokens that all items share


def lens(
    store: Location | Store,
    *,
    layers: Layers | None = None,
    tokens: Sequence[str | int] | None = None,
    label: str | None = None,
    tuned: Tuned = None,
    model: Any = None,
    out: Location | None = None,
    workers: int | None = None,
    address: str | None = None,
) -> Result:
    """Which option each layer favours at the prompt's last token, and how often that is right.

    The options are each item's choices, or else `tokens` (texts or ids), whose rows are read from
    the store's checkpoint, or from `model` if that has moved. `label` names the column that holds
    the right token. `tuned` is what `train_lens` returned, its path, or the store it was given.
    """
    where, store = Workers(workers=workers, address=address), open_store(store)
    chosen = choose_layers(store, layers)
    label = label and item_columns.column_name(store.items, label, "label")
    if tokens is None and label not in (None, "answer"):
        raise InputError(f"to score the lens against {label!r}, name its tokens too (--tokens).")
    options = _choices(store) if tokens is None else _tokens(store, tokens, label, model)
    results, spans = _read_out(store, options, chosen, tuned, out, where, "")
    rows, truth = options.rows[spans.item], options.truth[spans.item]
    clusters = item_columns.subset(item_columns.facts(store.items), spans.item)
    measure = partial(_measure, results, truth, (rows >= 0).sum(1), clusters)
    summary = where.summarise(chosen, measure)
    unscored = "shares" in summary.column_names
    return Result(
        summary,
        results.read(chosen),
        results.settings | {"layers": chosen, "label": label},
        title=f"{'Lens' if tuned is None else 'Tuned lens'} of {store.path}",
        notes=_notes(store, truth, clusters),
        path=results.path,
        draw=partial(_plot_shares, summary, options.names) if unscored else None,
    )


def lens_details(
    store: Store, layers: list[int], tuned: Tuned, out: Location | None, where: Workers, whose: str
) -> pa.Table:
    """`lens(...).details`, without the cost of its intervals. `whose` begins the bar's label."""
    return _read_out(store, _choices(store), layers, tuned, out, where, whose)[0].read(layers)


def _read_out(
    store: Store,
    options: _Options,
    layers: list[int],
    tuned: Tuned,
    out: Location | None,
    where: Workers,
    whose: str,
) -> tuple[Results, Spans]:
    translators = None if tuned is None else Translators.open(tuned, store, layers)
    stored = Spans.of(store).last_rows()
    spans = stored[options.readable[stored.item]]
    if not len(spans):
        raise InputError(
            "no item has options that begin with different tokens, so the lens cannot tell them "
            "apart.\nUse a probe, or capture with --format letters."
        )
    settings = {
        "readout": "lens",
        "tokens": options.names and options.head.tokens[options.rows[0].copy()].tolist(),
        "tuned": translators and translators.fingerprint,
    }
    name = "tuned lens" if translators else "lens"
    results = open_results(store, name.replace(" ", "-"), settings, out)
    project = partial(_project, store, spans, options.head, options.rows[spans.item], translators)
    where.compute(results, layers, project, f"{whose} {name}".strip())
    return results, spans


def first_tokens(store: Store) -> tuple[Array, Array]:
    """Each option's first token [items, most], padded with -1, and whether an item's all differ."""
    sequences = Sequences(store.tokens)
    lengths = sequences.choices.sizes
    first = np.full((len(lengths), max(lengths.max(), 1)), -1)
    first[np.arange(first.shape[1]) < lengths[:, None]] = sequences.first_tokens
    ordered = np.sort(first, axis=1)
    distinct = ((np.diff(ordered, prepend=-1) > 0) & (ordered >= 0)).sum(1)
    return first, (distinct == lengths) & (lengths > 0)


def _choices(store: Store) -> _Options:
    if store.identity["format"] == "text" or store.head is None:
        raise InputError(
            f"{store.path} has no choices for the lens to pick from.\n"
            "Name the tokens to compare, as in --tokens ' yes' ' no'."
        )
    first, readable = first_tokens(store)
    rows = np.where(first < 0, -1, np.searchsorted(store.head.tokens.numpy(), first))
    return _Options(store.head, rows, item_columns.answers(store.items), readable)


def _tokens(store: Store, tokens: Sequence[str | int], label: str | None, model: Any) -> _Options:
    from tailrace.jobs.core.models import checkpoint_of

    if isinstance(tokens, str) or not len(tokens):
        raise InputError("tokens is a list of texts or ids, such as [' yes', ' no'].")
    with waiting("loading the tokenizer"):
        checkpoint = checkpoint_of(store, model)
        tokenizer = checkpoint.tokenizer
    ids = [_token_id(tokenizer, t) if isinstance(t, str) else operator.index(t) for t in tokens]
    if len(set(ids)) < len(ids):
        raise InputError(f"the tokens must differ, but their ids are {ids}.")
    head = checkpoint.head(ids)
    names = [tokenizer.decode([token]) for token in ids]
    n = store.n_items
    rows = np.broadcast_to(np.searchsorted(head.tokens.numpy(), ids), (n, len(ids)))
    truth = np.full(n, -1) if label is None else _right_tokens(store.items, label, names)
    return _Options(head, rows, truth, np.ones(n, dtype=bool), names)


def _token_id(tokenizer: Any, text: str) -> int:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
    if len(ids) != 1:
        pieces = ", ".join(f"{tokenizer.decode([token])!r} ({token})" for token in ids[:8])
        raise InputError(
            f"{text!r} is {len(ids)} tokens, not one: {pieces}.\n"
            "Give one token's text, with its leading space, or its id."
        )
    return ids[0]


def _right_tokens(items: pa.Table, label: str, names: list[str]) -> Array:
    """A label is a token's text, whatever its case and spaces, or else its place among them."""
    values = item_columns.column(items, label, "label")
    texts = [None if v is None else str(v).strip().casefold() for v in values.to_pylist()]
    places = {name.strip().casefold(): place for place, name in enumerate(names)}
    unknown = {text for text in texts if text is not None and text not in places}
    if label != "answer" and not unknown and len(places) == len(names):
        return np.array([-1 if text is None else places[text] for text in texts])
    # True is not taken for 1: with [" yes", " no"] that would score every item backwards.
    numbers = None if pa.types.is_boolean(values.type) else item_columns.as_numbers(values)
    if numbers is None or not np.isin(numbers[~np.isnan(numbers)], range(len(names))).all():
        raise InputError(
            f"each value of {label!r} must spell just one of the tokens {names}, or be a place "
            f"among them from 0. It has {pc.unique(values)[:5].to_pylist()}."
        )
    return np.nan_to_num(numbers, nan=-1).astype(np.int64)


def _project(
    store: Store, spans: Spans, head: Head, rows: Array, translators: Translators | None, layer: int
) -> pa.Table:
    device = pick_device()
    head, options = head.to(device), torch.tensor(rows, device=device)
    translate = translators.at(layer, device) if translators else lambda x: x
    shared = bool((rows == rows[0]).all())  # then it is one matrix multiply
    # Otherwise every row has its own copy of its options' weights.
    size = BLOCK_BYTES // (4 * store.d_model * (1 if shared else rows.shape[1]))
    logits = []
    for span, numbers in spans.blocks(max(size, 1)):
        x = translate(read(store, layer, numbers).to(device))
        own = options[0] if shared else options[span[0] : span[-1] + 1]
        logits.append(project_options(x, head, own).cpu())
    scores = torch.cat(logits).numpy()
    return details_table(spans.item, layer, scores.argmax(1), scores, (rows >= 0).sum(1))


def _measure(
    results: Results, truth: Array, n_options: Array, clusters: Array | None, layers: list[int]
) -> list[Row]:
    picked = np.asarray(results.read(layers)["prediction"]).reshape(len(layers), -1)
    known = truth >= 0
    if not known.any():
        blank = dict.fromkeys(("accuracy", "low", "high"))
        counts = [np.bincount(row, minlength=n_options.max()) for row in picked]
        return [blank | {"n": len(truth), "shares": (c / len(truth)).tolist()} for c in counts]
    right = (picked == truth)[:, known]
    chance = float(np.mean(1 / n_options[known]))
    return [
        columns("accuracy", interval, main=True) | {"n": interval.n, "chance": chance}
        for interval in mean_intervals(right, clusters=item_columns.subset(clusters, known))
    ]


def _notes(store: Store, truth: Array, clusters: Array | None) -> list[str]:
    total, unknown = store.n_items, int((truth < 0).sum())
    notes = left_out(total - len(truth), total, "their options share a first token")
    if unknown == len(truth):
        notes.append("No right answers are known, so shares gives how often each option leads.")
    else:
        notes += left_out(unknown, total, "they have no right answer to be scored against")
        scored = item_columns.subset(clusters, truth >= 0)
        notes += item_columns.interval_notes(len(truth) - unknown, scored)
    if store.identity.get("pool"):
        notes.append("These are mean vectors, so the last layer is not the model's own output.")
    return notes


def _plot_shares(summary: pa.Table, names: list[str] | None) -> "Figure":
    from tailrace.jobs.core import figures

    figure, (ax,) = figures.new_figure()
    for place, shares in enumerate(np.transpose(summary["shares"].to_pylist())[:12]):
        name = figures.literal(repr(names[place])) if names else f"Option {place}"
        ax.plot(summary["layer"].to_pylist(), shares, marker="o", markersize=3, label=name)
    figures.finish_curves(ax, y="Items on which it leads")
    return figure
