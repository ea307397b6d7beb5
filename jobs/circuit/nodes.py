"""Results with a number for each head and MLP: their tables, and their heat map."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.jobs.core.result import Result
from tailrace.jobs.core.stats import Array
from tailrace.jobs.patching.heat_map import HeatMap
from tailrace.jobs.patching.pairs import PairSet
from tailrace.jobs.patching.summaries import interval_columns


class NodeName(NamedTuple):
    """What a name such as a9.h6<q>, m3 or logits says. What it leaves out is None."""

    node: str  # the name without any <q>, <k> or <v>
    block: int | None
    head: int | None
    input: str | None

    @classmethod
    def of(cls, name: str) -> Self:
        match = re.fullmatch(r"([am](\d+)(?:\.h(\d+))?)(?:<([qkv])>)?", name)
        if match is None:
            return cls(name, None, None, None)
        return cls(match[1], int(match[2]), int(match[3]) if match[3] else None, match[4])


def node_result(
    names: Sequence[str],
    effects: Array,
    patched: PairSet,
    settings: dict[str, Any],
    *,
    title: str,
    unit: str,
    notes: Sequence[str],
    path: str | None,
    whole: str = "",
) -> Result:
    """Return the result of `effects` [pairs, nodes]. `unit` and `whole` are its heat map's."""
    parsed, rows = list(map(NodeName.of, names)), np.arange(len(names))
    nodes = pa.table(
        {
            "node": names,
            "block": pa.array([each.block for each in parsed], pa.int32()),
            "head": pa.array([each.head for each in parsed], pa.int32()),
        }
    )
    bounds = interval_columns(effects, patched.clusters, rows, len(names))
    summary = pa.table(_columns(nodes) | {"effect": effects.mean(0, dtype=np.float64)} | bounds)
    repeated = _columns(nodes.take(np.tile(rows, len(effects))))
    items = patched.items.repeat(len(names))
    details = pa.table({"item": items, **repeated, "effect": effects.ravel()})
    in_blocks = summary.filter(pc.is_valid(summary["block"]))
    draw = HeatMap(in_blocks, title, unit, whole=whole)
    return Result(summary, details, settings, title=title, notes=notes, path=path, draw=draw)


def _columns(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return dict(zip(table.column_names, table.columns, strict=True))
