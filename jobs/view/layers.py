"""What a page shows of a token's layers: each one's norm, and its likeliest tokens."""

from typing import Any

import numpy as np
import torch

from tailrace.engine.sites import Site
from tailrace.jobs.core.progress import progress_bar
from tailrace.jobs.core.spans import BLOCK_BYTES, read
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.lens.vocabulary import VocabularyLens
from tailrace.jobs.view.transcripts import Pieces
from tailrace.store.segment import site_words

LENS_BYTES = 11  # in the page, for one of the lens's tokens


def n_heads(store: Store, site: Site) -> int:
    """The norms that a row of this site has: one for each head, or else one."""
    shape = store.shape(site)
    return shape[0] if len(shape) == 2 else 1


def site_data(store: Store, sites: list[Site], rows: Array) -> list[dict[str, Any]]:
    """Each site's norms [rows, heads], at these rows, which ascend."""
    found = []
    with progress_bar("reading", len(sites), unit="sites") as bar:
        for site in sites:
            heads, size = n_heads(store, site), max(1, BLOCK_BYTES // store.array(site).row_bytes)
            blocks = (read(store, site, rows[i : i + size]) for i in range(0, len(rows), size))
            norms = torch.cat([x.reshape(len(x), heads, -1).float().norm(dim=2) for x in blocks])
            found.append({"name": site_words(site), "heads": heads, "norms": norms.numpy()})
            bar.update()
    return found


def lens_data(
    lens: VocabularyLens, layers: list[int], rows: Array, chosen: Array, pieces: Pieces
) -> dict[str, Any]:
    """The lens at those of the page's `rows` whose places among them are `chosen`, which ascend."""
    found = []
    with progress_bar("lens", len(layers), unit="layers") as bar:
        for layer in layers:
            found.append(lens.at(layer, rows[chosen]))
            bar.update()
    ids, probabilities = (np.stack(each, 1) for each in zip(*found, strict=True))
    slots = np.full(len(rows), -1)
    slots[chosen] = np.arange(len(chosen))
    return {
        "name": "Tuned lens" if lens.tuned else "Logit lens",
        "sites": list(map(site_words, layers)),
        "top": lens.top,
        "slots": slots,
        "pieces": pieces.of_tokens(ids.ravel()),
        "probabilities": probabilities,
    }
