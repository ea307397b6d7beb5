"""A probe's heat maps: by head, and by training and test store.

matplotlib is slow to import, so each function imports it when it draws.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.summary import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_WRITTEN_ROWS = 16  # with more, a cell is too low for two lines of text


def heads_plot(summary: pa.Table) -> Callable[[], "Figure"] | None:
    """What draws a summary by head. Any other has the default plot."""
    return partial(_plot_heads, summary) if "head" in summary.column_names else None


def matrix_plot(summary: pa.Table) -> Callable[[], "Figure"]:
    """What draws a summary that has a column `test`."""
    return partial(plot_matrices, [summary])


def _plot_heads(summary: pa.Table) -> "Figure":
    from tailrace.jobs.core import figures

    rows: list[Row] = summary.to_pylist()
    metric, sites = _metric(summary), list(dict.fromkeys(row["site"] for row in rows))
    grid = np.full((len(sites), 1 + max(row["head"] for row in rows)), np.nan)
    for row in rows:
        grid[sites.index(row["site"]), row["head"]] = row[metric]
    figure, (ax,) = figures.new_figure(width=6.0, height=max(2.6, 1.4 + 0.22 * len(sites)))
    chance = rows[0].get("chance") or 0
    image = ax.imshow(grid, aspect="auto", cmap="Blues", vmin=chance, vmax=1)
    scale = figures.color_scale(figure, ax, image, "R²" if metric == "r2" else "Accuracy")
    figures.mark(scale, chance, f"Chance: {chance:.2f}")
    ax.set_yticks(range(len(sites)), [figures.literal(site, 28) for site in sites])
    ax.set_xticks(range(0, grid.shape[1], -(-grid.shape[1] // 16)))
    ax.set_xlabel("Head", fontsize=9, color=figures.INK)
    return figure


def plot_matrices(summaries: Sequence[pa.Table]) -> "Figure":
    """A panel for each summary. Its columns are test stores, and its rows the probes."""
    from tailrace.jobs.core import figures

    tables = [summary.to_pylist() for summary in summaries]
    paths = [
        row[side] for rows in tables for row in rows for side in row.keys() & {"train", "test"}
    ]
    names = short_names(paths)
    n_tests = len({row["test"] for row in tables[0]})
    n_rows = [len(rows) // n_tests for rows in tables]
    heights = [1.7 + (0.5 if n <= _MOST_WRITTEN_ROWS else 0.18) * n for n in n_rows]
    figure, axes = figures.new_figure(
        len(tables), width=3.6 + 1.05 * n_tests, height=float(np.mean(heights))
    )
    axes[0].get_gridspec().set_height_ratios(heights)  # type: ignore[union-attr]
    for ax, rows, summary in zip(axes, tables, summaries, strict=True):
        _matrix(figure, ax, rows, _metric(summary), names)
    return figure


def _matrix(
    figure: "Figure", ax: "Axes", rows: list[Row], metric: str, names: dict[str, str]
) -> None:
    """Each cell has its metric in writing, and its lead over that store's chance as its colour."""
    from tailrace.jobs.core import figures

    tests = list(dict.fromkeys(row["test"] for row in rows))
    probes = list(dict.fromkeys(_probe_name(row, names) for row in rows))
    leads, chances = np.full((len(probes), len(tests)), np.nan), {}
    reach = 1.0 if metric == "r2" else 1 - min(row.get("chance") or 0.5 for row in rows) or 0.5
    for row in rows:
        y, x = probes.index(_probe_name(row, names)), tests.index(row["test"])
        if row[metric] is not None:
            chances[x] = row.get("chance") or 0
            leads[y, x] = row[metric] - chances[x]
        if len(probes) <= _MOST_WRITTEN_ROWS:
            color = "white" if abs(leads[y, x]) > 0.6 * reach else figures.INK
            ax.text(x, y, _cell_text(row, metric), ha="center", va="center", size=8, color=color)
    image = ax.imshow(leads, aspect="auto", cmap="RdBu", vmin=-reach, vmax=reach)
    unit = "R²" if metric == "r2" else "Accuracy less chance"
    figures.mark(figures.color_scale(figure, ax, image, unit), 0, "Chance")
    columns = [
        figures.literal(names[test], 18) + (f"\nchance {chances[x]:.0%}" if chances.get(x) else "")
        for x, test in enumerate(tests)
    ]
    ax.set_xticks(range(len(tests)), columns, fontsize=8)
    ax.set_yticks(range(len(probes)), [figures.literal(name, 36) for name in probes])
    ax.set_xlabel("Tested on", fontsize=9, color=figures.INK)
    ax.set_ylabel("Fitted on" if "train" in rows[0] else "Read at", fontsize=9, color=figures.INK)
    whose = "Each training store's probe" if "train" in rows[0] else "All training items' probe"
    figures.title(ax, f"{whose}: {'R²' if metric == 'r2' else 'accuracy'}")


def _probe_name(row: Row, names: dict[str, str]) -> str:
    place = f"layer {row['layer']}" if "layer" in row else row["site"]
    place += f", head {row['head']}" if "head" in row else ""
    return f"{names[row['train']]}, {place}" if "train" in row else str(place)


def _cell_text(row: Row, metric: str) -> str:
    if row[metric] is None:
        return "not\nmeasured"
    value = f"{row[metric]:.2f}" if metric == "r2" else f"{row[metric]:.1%}"
    return value if row.get("auroc") is None else f"{value}\nAUROC {row['auroc']:.2f}"


def _metric(summary: pa.Table) -> str:
    return "r2" if "r2" in summary.column_names else "accuracy"


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """Each store's folder name, or its whole path where two stores' folders have one name."""
    names = {path: ",".join(map(os.path.basename, path.split(","))) for path in paths}
    taken = list(names.values())
    return {path: name if taken.count(name) == 1 else path for path, name in names.items()}
