"""The pieces of a result's tables and notes."""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tailrace.engine.sites import Site
from tailrace.jobs.core.stats import Array, Interval

Row: TypeAlias = dict[str, Any]


def details_table(items: Array, site: Site, prediction: Any, scores: Array, n: Array) -> pa.Table:
    """One site's details. Item i keeps the first `n[i]` of its `scores` [items, most]."""
    offsets = np.append(0, np.cumsum(n)).astype(np.int32)
    kept = scores[np.arange(scores.shape[1]) < n[:, None]].astype(np.float32)
    name, kind = ("site", pa.string()) if isinstance(site, str) else ("layer", pa.int32())
    return pa.table(
        {
            "item": items,
            name: pa.repeat(pa.scalar(site, kind), len(items)),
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
    """A note on the items that a metric leaves out, if there are any."""
    return [f"{count:,} of {total:,} items are left out: {reason}."] if count else []


def with_seen(details: pa.Table, seen: Array) -> pa.Table:
    """The details of some layers, with a column that says which items were trained on."""
    return details.append_column("seen", pa.array(np.resize(seen, len(details))))


def seen_notes(seen: Array, group: str | None = None) -> list[str]:
    """A note on the items that are scored but count in no metric, if there are any."""
    related = "a copy, a paraphrase" + (f", the same {group}" if group else "")
    note = (
        f"{seen.sum():,} of {len(seen):,} items were in the training data or are related to it "
        f"({related}). They have scores, marked `seen` in the details, and count in no metric."
    )
    return [note] if seen.any() else []
