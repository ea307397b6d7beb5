"""The lens over the whole vocabulary: each layer's likeliest tokens at the rows of a store."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from tailrace.engine.parallel.devices import pick_device
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import interval_notes
from tailrace.jobs.core.lens_grid import (
    MOST_COLUMNS,
    LensGrid,
    TopTokens,
    ranked_columns,
    with_texts,
)
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.spans import BLOCK_BYTES, read
from tailrace.jobs.core.splits import Relations
from tailrace.jobs.core.stats import Array, mean_intervals
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.summary import Row, columns
from tailrace.jobs.core.token_texts import Speller, token_label
from tailrace.jobs.core.top_tokens import Likeliest, likeliest
from tailrace.jobs.core.translators import Translators
from tailrace.jobs.lens.device import layer_device
from tailrace.jobs.lens.item_rows import ItemRows, parse_items
from tailrace.jobs.lens.settings import LensSettings
from tailrace.kernels.hashing import array_digest
from tailrace.kernels.head import Head
from tailrace.store.results import Results

VERSION = 1  # of the tokens that are saved
_SOFTMAX_FLOPS = 400  # as many as take the time of one logit's share of the softmax and the top
_FIRST_ITEMS = 12  # side by side in the grid, where each has one row


@dataclass(frozen=True)
class VocabularyLens:
    """Reads a store's rows through the whole head, here or in a Ray task."""

    store: Store
    head: Head
    tuned: Translators | None
    top: int
    device: str

    @property
    def flops(self) -> int:
        """About what one row costs at one layer."""
        return len(self.head.unembed) * (2 * self.store.d_model + _SOFTMAX_FLOPS)

    def at(self, layer: int, rows: Array) -> Likeliest:
        """The likeliest tokens [rows, top] of these rows, which ascend."""
        device = pick_device(self.device)
        translate = self.tuned.at(layer, device) if self.tuned else None
        size = max(1024, BLOCK_BYTES // (4 * self.store.d_model))
        blocks = (read(self.store, layer, rows[i : i + size]) for i in range(0, len(rows), size))
        found = [likeliest(x, self.head, self.top, device, translate) for x in blocks]
        return Likeliest(*map(np.concatenate, zip(*found, strict=True)))


def vocabulary_lens(
    context: Context, settings: LensSettings, layers: list[int], tuned: Translators | None
) -> TopTokens:
    """What `lens` gives with `top`."""
    store, top, depth = context.store, settings.top or 1, context.store.provenance["depth"]
    items = None if settings.items is None else parse_items(settings.items, store.n_items)
    rows = np.arange(store.n_rows) if items is None else ItemRows.of(store).rows(items)
    with waiting("loading the tokenizer"):
        checkpoint = context.checkpoint
        speller = Speller.of(checkpoint.tokenizer)
    if top > checkpoint.vocab_size:
        raise InputError(f"top is {top:,}; the model has {checkpoint.vocab_size:,} tokens.")
    record = {"readout": "top tokens", "top": top, "tuned": tuned and tuned.fingerprint}
    record["items"] = None if items is None else array_digest(items)
    results = context.results("top-tokens", record, version=VERSION)
    if set(layers) - results.committed():
        with waiting("loading the head"):
            head = checkpoint.head()
        lens = VocabularyLens(
            store, head, tuned, top, layer_device(settings.device, context.workers)
        )
        # One layer at a time, since torch uses every core.
        context.map_layers(results, layers, partial(_saved, lens, rows), "lens", threads=1)

    places = store.read_rows(rows, ["item", "candidate", "position", "token"])
    groups = _groups(store, items, settings.group)[places["item"].to_numpy()]
    output = _read(results, [depth], top).ids[0, :, 0] if depth in layers else None
    summary = context.summarise(layers, partial(_measure, results, top, output, groups))
    details = _details(results, layers, places.append_column("row", pa.array(rows)), top)
    shown, note = _shown_rows(places)
    found = Likeliest(*(each[:, shown] for each in _read(results, layers, top)))
    after, following = _columns_of(places[shown], speller)
    return TopTokens(
        summary,
        with_texts(details, speller),
        results.settings | {"layers": layers},
        title=f"{'Tuned' if tuned else 'Logit'} lens of {store.path}",
        notes=[note, *_notes(store, output is not None, groups)],
        path=results.path,
        grid=LensGrid.of(
            found, speller, layers=layers, depth=depth, after=after, following=following
        ),
    )


def _saved(lens: VocabularyLens, rows: Array, layer: int) -> pa.Table:
    return pa.table(ranked_columns(lens.at(layer, rows)))


def _read(results: Results, layers: list[int], top: int) -> Likeliest:
    """What was saved, as [layers, rows, top]."""
    table, names = results.read(layers), ("token_id", "probability")
    return Likeliest(*(table[name].to_numpy().reshape(len(layers), -1, top) for name in names))


def _groups(store: Store, items: Array | None, group: str | None) -> Array:
    """A number for each of the store's items, which is equal for related ones among `items`."""
    if items is None:
        return Relations.of_store(store, group).groups
    groups, template = np.zeros(store.n_items, np.int64), store.provenance.get("template")
    groups[items] = Relations.of(store.read_items(items), group, template).groups
    return groups


def _measure(
    results: Results, top: int, output: Array | None, groups: Array, layers: list[int]
) -> list[Row]:
    """`output` is the last layer's likeliest token at each row."""
    ids, probabilities = (each[..., 0] for each in _read(results, layers, top))
    agreeing = [] if output is None else list(ids == output)
    means = mean_intervals([*probabilities, *agreeing], clusters=groups)
    rows = [columns("probability", mean, main=True) for mean in means[: len(layers)]]
    for row, share in zip(rows, means[len(layers) :], strict=False):
        row |= columns("agreement", share)
    return [row | {"n": len(groups)} for row in rows]


def _details(results: Results, layers: list[int], places: pa.Table, top: int) -> pa.Table:
    names = ["item", "row", "position"]
    names += ["candidate"] if places["candidate"].null_count < len(places) else []
    repeated = places.select(names).take(np.arange(len(places)).repeat(top))
    table = pa.concat_tables(
        repeated.add_column(2, "layer", pa.repeat(pa.scalar(layer, pa.int32()), len(repeated)))
        for layer in layers
    )
    saved = results.read(layers)
    return pa.table([*table.columns, *saved.columns], [*table.column_names, *saved.column_names])


def _shown_rows(places: pa.Table) -> tuple[slice, str]:
    """The rows for the grid, and a note that says which: one item's, or else the first items'."""
    items = places["item"].to_numpy()
    n_rows = int(items.searchsorted(items[0], "right"))
    if items[0] != items[-1] and n_rows == 1:
        shown = slice(0, _FIRST_ITEMS)
        what = f"items {items[0]} to {items[shown][-1]}"
    else:
        shown = slice(max(0, n_rows - MOST_COLUMNS), n_rows)
        what = f"{'the end of ' if shown.start else ''}item {items[0]}"
    return shown, f"The grid is of {what}. Choose others with items (--items)."


def _columns_of(places: pa.Table, speller: Speller) -> tuple[list[str], Array]:
    """The label of each of the grid's rows of the store, and the id of the token that follows."""
    item, candidate, position, token = (x.fill_null(-1).to_numpy() for x in places.columns)
    follows = (np.diff(item) == 0) & (np.diff(candidate) == 0) & (np.diff(position) == 1)
    texts = speller.texts(np.split(token.clip(0), np.flatnonzero(~follows) + 1))
    labels = []
    for number, choice, text in zip(
        item, candidate, np.where(token < 0, "mean", texts), strict=True
    ):
        label = token_label(text) + (f" item {number}" if item[0] != item[-1] else "")
        labels.append(label if choice < 0 else f"{label} choice {choice}")
    return labels, np.append(np.where(follows, token[1:], -1), -1)


def _notes(store: Store, has_output: bool, groups: Array) -> list[str]:
    note = "probability is that of a layer's likeliest token, averaged over the rows."
    if has_output:
        note += " agreement is how often that token is the last layer's."
    pooled = "These are mean vectors, so the last layer is not the model's own output."
    few = interval_notes(groups) if np.ptp(groups) else []  # one item gives no narrow interval
    return [note, *([pooled] if store.identity.get("pool") else []), *few]
