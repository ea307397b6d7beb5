"""Latents' top examples from a whole store, each with the tokens around it."""

from typing import Any

import numpy as np

from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.view.latents import EXAMPLES, Searched
from tailrace.jobs.view.transcripts import MEAN, ItemTokens, Pieces, row_places

_BEFORE, _AFTER = 10, 4  # tokens
_EXAMPLE_BYTES = 64
_FEWEST = 3  # examples of a latent, below which some latents are left out instead


def example_data(
    store: Store, searched: Searched, shown: Any, pieces: Pieces, budget: float
) -> dict[str, Any]:
    """The examples that fit in `budget` bytes.

    `shown` has the codes of the page's rows. The latents that are largest there come first.
    """
    largest, room = searched.examples, int(budget / _EXAMPLE_BYTES)
    ranks, latents = largest.ranks, np.unique(largest.latents)
    each = int(np.clip(np.bincount(ranks).cumsum().searchsorted(room, "right"), _FEWEST, EXAMPLES))
    if np.count_nonzero(ranks < each) > room:
        peaks = np.zeros(len(searched.counts), np.float32)
        np.maximum.at(peaks, shown.indices, shown.data)
        peaks[searched.named.latents] = np.inf
        latents = np.sort(latents[np.argsort(-peaks[latents], kind="stable")[: room // each]])
    kept = (ranks < each) & np.isin(largest.latents, latents)
    rows = largest.rows[kept]
    distinct, places = np.unique(rows, return_inverse=True)
    return {
        "searched": searched.n_rows,
        "complete": len(latents) == np.count_nonzero(searched.counts),
        "latents": latents,
        "counts": searched.counts[latents],
        "starts": np.append(largest.latents[kept].searchsorted(latents), len(rows)),
        "values": largest.values[kept],
        "context": places,
        "contexts": _contexts(store, distinct, pieces),
    }


def _contexts(store: Store, rows: Array, pieces: Pieces) -> dict[str, Array]:
    """The tokens around each of these rows, and the place `at` which it stands among them."""
    places = row_places(store, rows)
    items, indices = np.unique(places["item"], return_inverse=True)
    tokens, windows, ats = ItemTokens(store, store.read_tokens(items)), [], []
    columns = (each.tolist() for each in (indices, places["candidate"], places["position"]))
    for index, candidate, position in zip(*columns, strict=True):
        ids = tokens.sequence(index, candidate)
        if position == MEAN:
            ids, position = np.append(ids, MEAN), len(ids)
        ats.append(min(position, _BEFORE))
        windows.append(ids[position - ats[-1] : position + 1 + _AFTER])
    return {
        "row": rows,
        "item": places["item"],
        "position": places["position"],
        "at": np.array(ats, np.int64),
        "starts": np.cumsum([0, *map(len, windows)]),
        "pieces": pieces.of_sequences(windows),
    }
