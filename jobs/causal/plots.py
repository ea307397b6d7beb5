"""The figures of patching and of MechELK."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tailrace.jobs import figures
from tailrace.jobs.figures import COLORS, INK
from tailrace.jobs.stats import Interval

_EFFECT = "Effect on log-probability"
_MOST_LABELS = 60


def plot_audit(effects: Sequence[float], decoy: Sequence[float], chosen: Sequence[int]) -> Figure:
    figure, (ax,) = figures.new_figure()
    layers = range(1, len(effects) + 1)
    ax.plot(layers, effects, color=COLORS[0], label="Answer")
    ax.plot(layers, decoy, color=COLORS[1], label="Decoy", linestyle="--")
    ax.plot(chosen, [effects[layer - 1] for layer in chosen], "o", color=INK, label="Steered")
    figures.finish_curves(ax, y=_EFFECT, share=False)
    return figure


def plot_heat_map(summary: pa.Table) -> Figure:
    """The mean effect at each layer and position, on a scale that is white at 0."""
    layers, rows = np.unique(summary["layer"].to_numpy(), return_inverse=True)
    positions, firsts, columns = np.unique(
        summary["position"].to_numpy(), return_index=True, return_inverse=True
    )
    grid = np.zeros((len(layers), len(positions)))
    grid[rows, columns] = summary["effect"].to_numpy()
    width = float(np.clip(2 + 0.22 * len(positions), 5, 14))
    figure, (ax,) = figures.new_figure(width=width, height=4.4)
    limit = float(np.abs(grid).max()) or 1.0
    image = ax.imshow(grid, cmap="RdBu", vmin=-limit, vmax=limit, origin="lower", aspect="auto")
    figure.colorbar(image, label=_EFFECT)
    tokens = summary["token"].take(firsts).to_pylist()
    labels = [figures.literal(f"{t or ''} {p}", 18) for t, p in zip(tokens, positions, strict=True)]
    step = -(-len(positions) // _MOST_LABELS)
    ax.set_xticks(range(0, len(positions), step), labels[::step], rotation=90)
    ticks = np.array(MaxNLocator(integer=True).tick_values(0, len(layers) - 1), int)
    ticks = np.unique(ticks.clip(0, len(layers) - 1))
    ax.set_yticks(ticks, layers[ticks])
    ax.set(xlabel="Position", ylabel="Layer")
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
