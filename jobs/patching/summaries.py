"""The summaries of a patching sweep: mean effects, with intervals that keep related items whole."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.stats import Array, bootstrap, mean_intervals
from tailrace.jobs.core.summary import columns
from tailrace.jobs.patching.pairs import PairSet

# Stated, since a column may have no value at all: one pair has no interval.
_EFFECT = dict.fromkeys(("effect", "low", "high"), pa.float64())
_BY_LAYER = pa.schema({"layer": pa.int64(), **_EFFECT, "best_for": pa.float64()})
_MOST_INTERVALS = 20_000  # resampling every neuron would take longer than patching it


class UsualToken(NamedTuple):
    text: str
    is_shared: bool  # whether every prompt has it there


def by_layer(effects: Array, layers: Sequence[int], clusters: Array) -> pa.Table:
    """Summarise `effects` [items, layers], with the share of items whose best layer each is."""
    means = mean_intervals(effects.T, clusters=clusters)
    best = np.bincount(effects.argmax(1), minlength=len(layers)) / len(effects)
    rows = [
        {"layer": layer, **columns("effect", mean, main=True), "best_for": float(share)}
        for layer, mean, share in zip(layers, means, best, strict=True)
    ]
    return pa.Table.from_pylist(rows, _BY_LAYER)


def by_cell(details: pa.Table, patched: PairSet, tokenizer: Any) -> pa.Table:
    """Summarise each cell over the pairs. Prompts of different lengths are aligned at the end."""
    pair = np.searchsorted(patched.items, details["item"].to_numpy())
    names = [name for name in details.column_names if name not in ("item", "effect", "gap")]
    keys = {name: details[name].to_numpy().astype(np.int64) for name in names}
    lengths = np.array([len(each.prompt) for each in patched.pairs])
    if "position" in keys and len(set(lengths)) > 1:
        keys["position"] -= lengths[pair]
    shifted = [key - key.min() for key in keys.values()]
    codes = np.ravel_multi_index(shifted, [key.max() + 1 for key in shifted])
    _, firsts, cell = np.unique(codes, return_index=True, return_inverse=True)
    table: dict[str, Any] = {name: key[firsts] for name, key in keys.items()}
    if "position" in keys:
        tokens = tokens_by_position(patched, tokenizer)
        shared = {position: each.text for position, each in tokens.items() if each.is_shared}
        table["token"] = pa.array(map(shared.get, table["position"].tolist()), pa.string())

    effects, counts = details["effect"].to_numpy(), np.bincount(cell)
    table["effect"] = means = np.bincount(cell, effects) / counts
    chosen = np.sort(strongest(means, _MOST_INTERVALS))
    rows = np.isin(cell, chosen)
    values = np.full((len(lengths), len(chosen)), np.nan)
    values[pair[rows], chosen.searchsorted(cell[rows])] = effects[rows]
    table |= interval_columns(values, patched.clusters, chosen, len(means))
    if "gap" in details.column_names:
        gaps = np.bincount(cell, details["gap"].to_numpy()) / counts
        shares = means / np.where(gaps, gaps, 1) + 0.0  # the sum turns -0.0 into 0.0
        table["recovered"] = pa.array(shares, mask=gaps == 0)
    return pa.table(table | {"n": counts})


def strongest(effects: Array, count: int) -> Array:
    """Return the indices of the `count` effects that are largest in size, the largest first."""
    return np.argsort(-np.abs(effects), kind="stable")[:count]


def interval_columns(values: Array, clusters: Array, rows: Array, n_rows: int) -> dict[str, Any]:
    """Return `low` and `high` for a summary, which are null but in `rows`.

    `values` [pairs, rows] are NaN where a pair has none.
    """
    bounds = np.full((2, n_rows), np.nan)
    if len(set(clusters.tolist())) > 1:
        filled, present = np.nan_to_num(values, nan=0.0), np.isfinite(values).astype(np.float64)
        means = bootstrap(
            lambda counts: (counts @ filled) / (counts @ present), len(values), clusters=clusters
        )
        bounds[:, rows] = np.array([(mean.low, mean.high) for mean in means]).T
    low, high = (pa.array(bound, mask=np.isnan(bound)) for bound in bounds)
    return {"low": low, "high": high}


def tokens_by_position(patched: PairSet, tokenizer: Any) -> dict[int, UsualToken]:
    """Return the commonest token at each position, as a summary numbers them."""
    prompts = [pair.prompt.tolist() for pair in patched.pairs]
    from_end = len(set(map(len, prompts))) > 1
    seen: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for prompt in prompts:
        for position, token in enumerate(prompt, -len(prompt) if from_end else 0):
            seen[position][token] += 1
    return {
        position: UsualToken(tokenizer.decode([ids.most_common(1)[0][0]]), len(ids) == 1)
        for position, ids in seen.items()
    }
