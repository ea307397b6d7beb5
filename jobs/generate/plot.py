"""A steering sweep's picture: score and fluency by strength, with a line for each layer."""

from itertools import cycle
from textwrap import fill

import pyarrow as pa
from matplotlib.figure import Figure

from tailrace.jobs.core import figures

_TITLES = {
    "score": "As each token is made",
    "text_score": "The same text, read by the unsteered model",
    "loss": "Fluency: lower is more likely under the unsteered model",
}


def plot_sweep(summary: pa.Table, score_name: str) -> Figure:
    """`score_name` says what the scores are. The random direction's lines are dashed."""
    unsteered, *rows = summary.to_pylist()
    key, measures = summary.column_names[1], [name for name in _TITLES if name in unsteered]
    figure, axes = figures.new_figure(len(measures), width=5.6, height=2.9)
    sites = list(dict.fromkeys(row[key] for row in rows))
    for ax, measure in zip(axes, measures, strict=True):
        for site, color in zip(sites, cycle(figures.COLORS)):
            for direction in ("given", "random"):
                own = [row for row in rows if (row["direction"], row[key]) == (direction, site)]
                own = sorted([unsteered, *own], key=lambda row: row["strength"])
                name = f"Layer {site}" if key == "layer" else figures.literal(site, 28)
                is_given = direction == "given"
                figures.curve(
                    ax,
                    [row["strength"] for row in own],
                    [figures.interval_of(row, measure) for row in own],
                    band=is_given,
                    color=color,
                    linestyle="-" if is_given else "--",
                    label=(name if is_given else f"{name}, a random direction")
                    if ax is axes[-1]
                    else None,
                )
        label = "Unsteered" if ax is axes[-1] else None
        ax.scatter(0, unsteered[measure], color=figures.INK, marker="D", label=label, zorder=3)
        figures.title(ax, _TITLES[measure])
        y = (
            "Loss (nats per token)"
            if measure == "loss"
            else fill(figures.literal(score_name, 72), 36)
        )
        figures.finish_curves(ax, x="Strength (the norm that is added)", y=y, share=False)
    return figure
