"""The pictures of autoencoders' quality, each metric beside what it is to be compared with."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tailrace.jobs.core import figures
from tailrace.jobs.core.summary import Row

_MOST_DENSITIES = 6  # sites, whose curves can still be told apart


def plot_training(summary: pa.Table) -> Figure:
    """The FVU of held-out rows and, if it was measured, the model's loss with each spliced in."""
    rows = summary.to_pylist()
    has_loss = all(row.get("spliced_loss") is not None for row in rows)
    figure, axes = _panels(rows, 1 + has_loss)
    _variance(axes[0], rows, "Reconstruction of held-out documents")
    if has_loss:
        _by_site(axes[1], rows, "spliced_loss", "With the reconstruction", "{:.2f}")
        figures.level(axes[1], rows[0]["loss"], f"The model's own: {rows[0]['loss']:.2f}")
        figures.title(axes[1], "The model's loss")
        figures.finish_curves(axes[1], x=_key(rows), y="Loss (nats per token)", share=False)
    return figure


def plot_encoding(summary: pa.Table, details: pa.Table, n_rows: int, sizes: list[int]) -> Figure:
    """The FVU, and how often latents are active. `sizes` has each site's number of latents."""
    rows = summary.to_pylist()
    figure, (above, below) = _panels(rows, 2)
    _variance(above, rows, "Reconstruction of the store's rows")
    key, step = summary.column_names[0], -(-len(rows) // _MOST_DENSITIES)
    for row, size, color in zip(rows[::step], sizes[::step], cycle(figures.COLORS)):
        shares = details["rows"].to_numpy()[np.asarray(details[key]) == row[key]] / n_rows
        label = f"{_name(row)}, {row['unused']:.0%} dead"
        edges = np.geomspace(0.7 / n_rows, 1, 30)
        below.stairs(np.histogram(shares, edges)[0], edges, color=color, label=label, linewidth=1.4)
        below.axvline(row["active"] / size, color=color, linestyle=":", linewidth=1.2)
    below.plot([], [], ":", color=figures.GREY, label="If all were used alike")
    below.set_xscale("log")
    figures.title(below, "How often latents are active")
    figures.finish_curves(below, x="Share of the rows", y="Number of latents", share=False)
    return figure


def _panels(rows: Sequence[Row], count: int) -> tuple[Figure, list[Axes]]:
    return figures.new_figure(count, width=min(12, max(5, 1.5 + 0.45 * len(rows))))


def _variance(ax: Axes, rows: Sequence[Row], title: str) -> None:
    _by_site(ax, rows, "unexplained_variance", "The autoencoder", "{:.0%}")
    figures.level(ax, 1, "The mean alone")
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figures.title(ax, title)
    figures.finish_curves(ax, x=_key(rows), y="Variance left unexplained (FVU)", share=False)


def _by_site(ax: Axes, rows: Sequence[Row], column: str, label: str, pattern: str) -> None:
    """A bar for each site, with its value. A transcoder's may be unknown."""
    values = np.array([row[column] for row in rows], float)
    bars = ax.bar(
        range(len(rows)), np.nan_to_num(values), 0.6, color=figures.COLORS[0], label=label
    )
    texts = ["unknown" if np.isnan(value) else pattern.format(value) for value in values]
    ax.bar_label(bars, texts, size=8, color=figures.INK)
    names = [figures.literal(str(next(iter(row.values()))), 28) for row in rows]
    rotation, side = (0, "center") if _key(rows) == "Layer" else (30, "right")
    ax.set_xticks(range(len(rows)), names, rotation=rotation, ha=side)
    ax.set_xlim(-1, len(rows))
    ax.margins(y=0.1)


def _key(rows: Sequence[Row]) -> str:
    return "Layer" if "layer" in rows[0] else "Site"


def _name(row: Row) -> str:
    return f"Layer {row['layer']}" if "layer" in row else figures.literal(row["site"], 28)
