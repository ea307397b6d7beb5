"""The figures of MechELK."""

from collections.abc import Sequence

import pyarrow as pa
from matplotlib.figure import Figure

from tailrace.jobs.core import figures
from tailrace.jobs.core.figures import COLORS, INK
from tailrace.jobs.core.stats import Interval
from tailrace.jobs.patching.plots import EFFECT_LABEL


def plot_audit(effects: Sequence[float], decoy: Sequence[float], chosen: Sequence[int]) -> Figure:
    figure, (ax,) = figures.new_figure()
    layers = range(1, len(effects) + 1)
    ax.plot(layers, effects, color=COLORS[0], label="Answer")
    ax.plot(layers, decoy, color=COLORS[1], label="Decoy", linestyle="--")
    ax.plot(chosen, [effects[layer - 1] for layer in chosen], "o", color=INK, label="Steered")
    figures.finish_curves(ax, y=EFFECT_LABEL, share=False)
    return figure


def plot_rates(summary: pa.Table) -> Figure:
    """Audit mode's rates, each above its decoy's."""
    bars = [
        (
            f"{row['measure']}: {name}",
            Interval(row[name], row[f"{name}_low"], row[f"{name}_high"], row["n"]),
            color,
        )
        for row in summary.to_pylist()
        for name, color in (("answer", COLORS[0]), ("decoy", COLORS[1]))
    ]
    figure, (ax,) = figures.new_figure(width=6, height=1 + 0.35 * len(bars))
    figures.bars(ax, bars, x="Share of test items")
    return figure
