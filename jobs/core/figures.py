"""The look that all figures share, and the few marks that they are made of."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colorbar import Colorbar
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import AutoLocator, MaxNLocator, PercentFormatter

from tailrace.jobs.core.stats import FEWEST_ITEMS, Interval

# Okabe and Ito's palette, which readers with any kind of colour blindness can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
INK, GREY, FAINT = "#1f2933", "#6b7683", "#e4e7eb"

Bar: TypeAlias = tuple[str, Interval, str]  # label, estimate, colour


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks show a plain Figure only once pyplot has been imported."""
        return render(self, "png", dpi=120)


def new_figure(
    panels: int = 1, *, width: float = 5.0, height: float = 3.4, columns: int = 1
) -> tuple[Figure, list[Axes]]:
    """Panels of that size in inches, stacked, so that they stay legible on a narrow page."""
    rows = -(-panels // columns)
    figure = _Figure(figsize=(width * columns, height * rows), layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    axes = [figure.add_subplot(grid[panel]) for panel in range(panels)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[["left", "bottom"]].set_color(GREY)
        ax.tick_params(color=GREY, labelcolor=INK, labelsize=9)
        ax.set_axisbelow(True)
    return figure, axes


def literal(text: str, limit: int = 48) -> str:
    """Users' text as a label: on one line, cut to `limit`, and never read as mathematics."""
    text = "".join(c if c.isprintable() else " " for c in text)
    if len(text) > limit:
        text = text[: limit // 2 - 1] + "…" + text[-(limit // 2) :]
    # A legend drops any label that starts with an underscore.
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def title(ax: Axes, text: str) -> None:
    ax.set_title(text, loc="left", fontsize=10, color=INK)


def curve(
    ax: Axes, x: Sequence[float], points: Sequence[Interval], *, band: bool = True, **style: Any
) -> None:
    """A line with its interval as a band. `style` takes label, color, linestyle and the like."""
    numbers = [(point.value, point.low, point.high) for point in points]
    value, low, high = np.array(numbers, dtype=float).reshape(-1, 3).T
    (line,) = ax.plot(x, value, **{"marker": "o", "markersize": 3, "linewidth": 1.6, **style})
    if band and len(x) == 1:  # a band would have no width
        ax.vlines(x, low, high, color=line.get_color(), alpha=0.4, linewidth=3)
    elif band:
        ax.fill_between(x, low, high, color=line.get_color(), alpha=0.13, linewidth=0)


def level(ax: Axes, value: float, label: str, **style: Any) -> None:
    """A horizontal line to compare curves with, such as chance."""
    ax.axhline(value, label=label, **{"color": GREY, "linestyle": ":", "linewidth": 1.2, **style})


def color_scale(figure: Figure, ax: Axes | list[Axes], image: AxesImage, unit: str) -> Colorbar:
    """The key to a heat map's colours, beside it."""
    scale = figure.colorbar(image, ax=ax, aspect=30)
    scale.set_label(unit, fontsize=9, color=INK)
    scale.ax.tick_params(color=GREY, labelcolor=INK, labelsize=9)
    return scale


def mark(scale: Colorbar, value: float, label: str) -> None:
    """Name a value on a colour scale to compare cells with, such as no effect."""
    low, high = scale.ax.get_ylim()
    ticks = [x for x in scale.get_ticks() if low <= x <= high and abs(x - value) > (high - low) / 9]
    scale.set_ticks([*ticks, value], labels=[*(f"{x:.3g}".replace("-", "−") for x in ticks), label])
    scale.ax.axhline(value, color=INK, linewidth=1)


def finish_curves(ax: Axes, *, x: str = "Layer", y: str = "Accuracy", share: bool = True) -> None:
    """Label the axes and add a legend. A `share` is drawn from 0 to 100%, so noise looks small."""
    ax.set_xlabel(x, fontsize=9, color=INK)
    ax.set_ylabel(y, fontsize=9, color=INK)
    ax.grid(axis="y", color=FAINT)
    if isinstance(ax.xaxis.get_major_locator(), AutoLocator) and x == "Layer":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if share:
        ax.set_ylim(0, 1.02)
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    legend(ax)


def legend(ax: Axes, columns: int = 2) -> None:
    """Under the axes, where it can cover no data."""
    if ax.get_legend_handles_labels()[0]:
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.46, 0)}
        is_slanted = any(label.get_rotation() for label in ax.get_xticklabels())
        below = 10 if is_slanted else 4.2
        ax.legend(**place, ncols=columns, borderaxespad=below, frameon=False, fontsize=8.5)


def bars(ax: Axes, rows: Sequence[Bar], *, x: str = "Accuracy") -> None:
    """Horizontal bars of shares, top to bottom, each with its interval and its value."""
    for y, (_, interval, color) in enumerate(rows):
        value, low, high, n, _ = interval
        text, end = (f"{value:.1%}", value) if n else ("no items", 0)
        ax.barh(y, end, height=0.66, color=color, alpha=0.85)
        if interval.reliable:
            ax.plot([low, high], [y, y], color=INK, linewidth=1.2)
            end = max(value, high)
        ax.text(end + 0.02, y, text, va="center", fontsize=8.5, color=INK)
    ax.set_yticks(range(len(rows)), [label for label, _, _ in rows])
    ax.set(xlim=(0, 1.18), ylim=(len(rows) - 0.4, -0.6), xticks=np.linspace(0, 1, 5))
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.spines["bottom"].set_bounds(0, 1)
    ax.tick_params(axis="y", length=0)
    ax.set_xlabel(x, fontsize=9, color=INK)
    ax.grid(axis="x", color=FAINT)


def plot_summary(rows: Sequence[Mapping[str, Any]]) -> Figure:
    """A summary's main metric, with its interval, chance, and any control on shuffled labels.

    It is a curve by layer, or else a bar for each row.
    """
    names = list(rows[0])
    *keys, measure = names[: names.index("low")] if "low" in names else names[:2]
    chance = 0.0 if measure == "r2" else rows[0].get("chance")
    baseline = "Predicting the mean" if measure == "r2" else "Chance"
    unit = "R²" if measure == "r2" else measure.replace("_", " ").capitalize()
    points = [interval_of(row, measure) for row in rows]
    shuffled = [interval_of(row, "shuffled") for row in rows if "shuffled" in row]
    if keys == ["layer"]:
        figure, (ax,) = new_figure()
        layers = [row["layer"] for row in rows]
        curve(ax, layers, points, color=COLORS[0], label=f"{unit}, with its 95% interval")
        if shuffled:
            curve(ax, layers, shuffled, color=COLORS[1], linestyle="--", label="Shuffled labels")
        if chance is not None:
            level(ax, chance, baseline)
        finish_curves(ax, y=unit, share=measure == "accuracy")
    else:
        figure, (ax,) = new_figure(width=5.6, height=1.4 + 0.35 * len(rows))
        labels = [literal(", ".join(str(row[key]) for key in keys), 32) for row in rows]
        bars(ax, [(a, b, COLORS[0]) for a, b in zip(labels, points, strict=True)], x=unit)
        if controls := [point.value for point in shuffled]:
            ax.plot(controls, range(len(rows)), "D", color=COLORS[4], label="Shuffled labels")
        if chance is not None:
            ax.axvline(chance, color=INK, linestyle=":", linewidth=1.2, label=baseline)
        if negative := [x.value for x in points + shuffled if x.value < 0]:  # as R² may be
            ax.set_xlim(left=min(negative) - 0.05)
        legend(ax)
    if all(row[measure] is None for row in rows):
        title(ax, "No item could be measured")
    return figure


def interval_of(row: Mapping[str, Any], measure: str) -> Interval:
    """A summary's metric. Its bounds are `x_low` and `x_high`, or else `low` and `high`."""
    prefix = f"{measure}_" if f"{measure}_low" in row else ""
    numbers = [row[measure], row.get(f"{prefix}low"), row.get(f"{prefix}high")]
    value, low, high = np.array(numbers, float)
    return Interval(value, low, high, row.get("n", FEWEST_ITEMS))


def render(figure: Figure, kind: str, *, dpi: int = 200) -> bytes:
    """The figure as "svg", "png" or "pdf". With no date in them, equal figures give equal bytes."""
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    buffer = io.BytesIO()
    # Journals refuse matplotlib's default Type 3 fonts.
    with matplotlib.rc_context({"svg.hashsalt": "", "pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=kind, dpi=dpi, metadata=undated)
    return buffer.getvalue()
