"""The figures of MechELK."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure

from tailrace.jobs.core import figures
from tailrace.jobs.core.figures import COLORS, INK
from tailrace.jobs.core.stats import Interval


def plot_audit(effects: Sequence[float], decoy: Sequence[float], chosen: Sequence[int]) -> Figure:
    """Draw the patching effect at each layer, and mark the layers that were steered."""
    figure, (ax,) = figures.new_figure()
    layers = range(1, len(effects) + 1)
    ax.plot(layers, effects, color=COLORS[0], label="Answer")
    ax.plot(layers, decoy, color=COLORS[1], label="Decoy", linestyle="--")
    ax.plot(chosen, [effects[layer - 1] for layer in chosen], "o", color=INK, label="Steered")
    figures.level(ax, 0, "No effect")
    figures.finish_curves(ax, y="Effect on log-probability (nats)", share=False)
    return figure


def plot_rates(summary: pa.Table) -> Figure:
    """Draw audit mode's rates, each above its decoy's."""

    def interval(row: Mapping[str, Any], name: str) -> Interval:
        value, low, high = np.array([row[name + end] for end in ("", "_low", "_high")], float)
        return Interval(value, low, high, row["n"])

    bars = [
        (f"{row['measure']}: {name}", interval(row, name), color)
        for row in summary.to_pylist()
        for name, color in (("answer", COLORS[0]), ("decoy", COLORS[1]))
    ]
    figure, (ax,) = figures.new_figure(width=6, height=1 + 0.35 * len(bars))
    figures.bars(ax, bars, x="Share of test items")
    return figure
