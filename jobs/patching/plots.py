"""The heat map of a patching sweep."""

import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tailrace.jobs.core import figures

EFFECT_LABEL = "Effect on log-probability"
_MOST_LABELS = 60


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
    figure.colorbar(image, label=EFFECT_LABEL)
    tokens = summary["token"].take(firsts).to_pylist()
    labels = [figures.literal(f"{t or ''} {p}", 18) for t, p in zip(tokens, positions, strict=True)]
    step = -(-len(positions) // _MOST_LABELS)
    ax.set_xticks(range(0, len(positions), step), labels[::step], rotation=90)
    ticks = np.array(MaxNLocator(integer=True).tick_values(0, len(layers) - 1), int)
    ticks = np.unique(ticks.clip(0, len(layers) - 1))
    ax.set_yticks(ticks, layers[ticks])
    ax.set(xlabel="Position", ylabel="Layer")
    return figure
