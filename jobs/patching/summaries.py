"""The summaries of a patching sweep: mean effects, with intervals that keep related items whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.stats import Array, bootstrap, mean_intervals
from tailrace.jobs.core.summary import columns
from tailrace.jobs.patching.pair_inputs import PairSet

# Stated, since a column may have no value at all: one pair has no interval.
_EFFECT = dict.fromkeys(("effect", "low", "high"), pa.float64())
_BY_LAYER = pa.schema({"layer": pa.int64(), **_EFFECT, "best_for": pa.float64()})
_PLACE = {"layer": pa.int64(), "position": pa.int64(), "token": pa.string()}
_BY_POSITION = pa.schema({**_PLACE, **_EFFECT, "recovered": pa.float64(), "n": pa.int64()})


def by_layer(effects: Array, layers: Sequence[int], clusters: Array) -> pa.Table:
    """Summarise `effects` [items, layers], with the share of items whose best layer each is."""
    means = mean_intervals(effects.T, clusters=clusters)
    best = np.bincount(effects.argmax(1), minlength=len(layers)) / len(effects)
    rows = [
        {"layer": layer, **columns("effect", mean, main=True), "best_for": float(share)}
        for layer, mean, share in zip(layers, means, best, strict=True)
    ]
    return pa.Table.from_pylist(rows, _BY_LAYER)


def by_position(details: pa.Table, patched: PairSet, tokenizer: Any) -> pa.Table:
    """Summarise each layer and position. Prompts of different lengths are aligned at the end."""
    prompts = [pair.prompt for pair in patched.pairs]
    pair = np.searchsorted(patched.items, details["item"].to_numpy())
    position, lengths = details["position"].to_numpy(), np.array(list(map(len, prompts)))
    if len(set(lengths)) > 1:
        position = position - lengths[pair]
    places = np.stack([details["layer"].to_numpy(), position], 1)
    cells, cell = np.unique(places, axis=0, return_inverse=True)
    effects, gaps, present = np.zeros((3, len(prompts), len(cells)))
    effects[pair, cell], gaps[pair, cell] = details["effect"].to_numpy(), details["gap"].to_numpy()
    present[pair, cell] = 1
    means = bootstrap(
        lambda counts: (counts @ effects) / (counts @ present),
        len(prompts),
        clusters=patched.clusters,
    )

    def shared_token(position: int) -> str | None:
        ids = {int(prompt[position]) for prompt in prompts if -len(prompt) <= position}
        return str(tokenizer.decode(list(ids))) if len(ids) == 1 else None

    tokens = {position: shared_token(position) for position in set(cells[:, 1].tolist())}
    totals = zip(effects.sum(0).tolist(), gaps.sum(0).tolist(), present.sum(0), strict=True)
    rows = [
        {"layer": layer, "position": position, "token": tokens[position]}
        | columns("effect", mean, main=True)
        | {"recovered": effect / gap if gap else None, "n": int(n)}
        for (layer, position), mean, (effect, gap, n) in zip(
            cells.tolist(), means, totals, strict=True
        )
    ]
    return pa.Table.from_pylist(rows, _BY_POSITION)
