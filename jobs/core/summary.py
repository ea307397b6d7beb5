"""The pieces of a result's tables and notes."""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.stats import Array, Interval

Row: TypeAlias = dict[str, Any]


def details_table(items: Array, layer: int, prediction: Any, scores: Array, n: Array) -> pa.Table:
    """One layer's details. Item i keeps the first `n[i]` of its `scores` [items, most]."""
    offsets = np.append(0, np.cumsum(n)).astype(np.int32)
    kept = scores[np.arange(scores.shape[1]) < n[:, None]].astype(np.float32)
    return pa.table(
        {
            "item": items,
            "layer": np.full(len(items), layer, dtype=np.int32),
            "prediction": prediction,
            "scores": pa.ListArray.from_arrays(offsets, kept),
        }
    )


def columns(name: str, interval: Interval, *, main: bool = False) -> Row:
    """A metric as three columns of a summary. The main one's bounds are plain `low` and `high`.

    What is undefined is null, such as the bounds of one item's effect.
    """
    names = (name, "low", "high") if main else (name, f"{name}_low", f"{name}_high")
    numbers = (interval.value, interval.low, interval.high)
    return {key: None if np.isnan(x) else x for key, x in zip(names, numbers, strict=True)}


def left_out(count: int, total: int, reason: str) -> list[str]:
    return [f"{count:,} of {total:,} items are left out: {reason}."] if count else []
