"""The graph of a circuit's strongest edges, from the input at the bottom to the logits on top."""

from collections import defaultdict
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tailrace.jobs.circuit.nodes import NodeName
from tailrace.jobs.core import figures
from tailrace.jobs.core.stats import Array

Point: TypeAlias = tuple[float, float]
Edge: TypeAlias = dict[str, Any]  # a row of the summary

_COLORS = dict(zip("qkv", figures.COLORS, strict=False)) | {None: figures.GREY}
_INPUTS = {"q": "To a query", "k": "To a key", "v": "To a value", None: "To an MLP or the logits"}
_BOWS = {"q": 0.07, "k": -0.07, "v": 0.0, None: 0.0}  # so that a head's three edges stay apart
_NODE_SIZE = (0.27, 0.25)  # half a label's width and height, where neighbours are 1 apart
_WIDEST = 5.0  # points


def draw_circuit(edges: pa.Table, n_edges: int, unit: str, unpatched: str) -> Figure:
    """Draw these rows of a summary that has `n_edges`. A wider line has a larger effect.

    `unpatched` is a sentence on the metric with no edge patched, to compare effects with.
    """
    rows = edges.to_pylist()
    places = _lay_out(rows)
    xs, ys = np.array(list(places.values())).T
    width, height = np.clip(np.ptp(xs) + 2.5, 7, 24), np.clip(0.5 * ys.max() + 2, 4, 24)
    figure, (ax,) = figures.new_figure(width=float(width), height=float(height))
    ax.margins(0.08, 0.03)
    ax.set_axis_off()
    largest = max(abs(row["effect"]) for row in rows) or 1.0
    for row in reversed(rows):
        _draw_edge(ax, row, places, largest)
    for name, (x, y) in places.items():
        fill = "white" if NodeName.of(name).head is not None else figures.FAINT
        box = {"boxstyle": "round,pad=0.3", "facecolor": fill, "edgecolor": figures.GREY}
        ax.text(x, y, name, ha="center", va="center", size=8, color=figures.INK, bbox=box, zorder=3)
    keys = [Line2D([], [], color=_COLORS[kind], label=text) for kind, text in _INPUTS.items()]
    keys.append(Line2D([], [], color=figures.INK, label="Patching it lowers the metric"))
    keys.append(Line2D([], [], color=figures.INK, linestyle="--", label="Patching it raises it"))
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    heading = f"The strongest {len(rows):,} of {n_edges:,} edges"
    figures.title(ax, f"{heading}. The widest changes the {unit} by {largest:.2g}.\n{unpatched}.")
    return figure


def _draw_edge(ax: Axes, edge: Edge, places: dict[str, Point], largest: float) -> None:
    target = NodeName.of(edge["target"])
    others = [at for name, at in places.items() if name not in (edge["source"], target.node)]
    ax.plot(
        *_curve(places[edge["source"]], places[target.node], others, _BOWS[target.input]).T,
        color=_COLORS[target.input],
        linewidth=max(0.5, _WIDEST * (abs(edge["effect"]) / largest) ** 0.5),
        linestyle="--" if edge["effect"] > 0 else "-",
        alpha=0.7,
    )


def _curve(start: Point, end: Point, others: list[Point], least_bow: float) -> Array:
    """Return points [n, 2] of the flattest bow that is not drawn through the other nodes.

    An edge that passed behind a node would seem to end there.
    """
    along = np.linspace(0, 1, 60)[:, None]
    straight, sideways = (1 - along) * start + along * end, 4 * along * (1 - along) * [1, 0]
    bows = least_bow + np.array(sorted(np.linspace(-2, 2, 51), key=abs))
    curves = straight + bows[:, None, None] * sideways
    distances = np.abs(curves[:, :, None] - np.reshape(others, (-1, 2))) / _NODE_SIZE
    crossed = (distances.max(-1) < 1).any(1).sum(-1)
    return np.asarray(curves[crossed.argmin()])


def _lay_out(edges: list[Edge]) -> dict[str, Point]:
    """Give each block's heads a level, and its MLP the next. A node goes near its neighbours."""
    neighbours = defaultdict(list)
    for edge in edges:
        source, target = edge["source"], NodeName.of(edge["target"]).node
        neighbours[source].append(target)
        neighbours[target].append(source)
    levels = defaultdict(list)
    for name in sorted(neighbours):
        levels[_height(name)].append(name)
    ordered = [levels[height] for height in sorted(levels)]
    places = dict.fromkeys(neighbours, (0.0, 0.0))
    for _ in range(4):
        for y, names in enumerate(ordered):
            names.sort(key=lambda name: np.mean([places[x][0] for x in neighbours[name]]))
            # Levels are staggered, or the edges of their middle nodes would lie on one line.
            shift = (0.3 if y % 2 else -0.3) - (len(names) - 1) / 2
            places |= {name: (x + shift, y) for x, name in enumerate(names)}
    return places


def _height(name: str) -> float:
    node = NodeName.of(name)
    if node.block is None:
        return -1 if name == "input" else np.inf
    return node.block + (0.5 if node.head is None else 0)
