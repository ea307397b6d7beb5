"""The heat map of a summary whose cells are layers or blocks, heads or neurons, and positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.stats import Array
from tailrace.jobs.patching.summaries import UsualToken, strongest

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_LABELS = 60
_MOST_ROWS = 36  # of heads or neurons, beside positions
_NEURONS_PER_BLOCK = 10
_MIXER, _MLP = 2**31, 2**31 + 1  # in place of a head's number, so that they sort last


class _Axis(NamedTuple):
    name: str
    labels: list[str]
    places: Array  # for each row of the summary, its place on this axis, or -1 if it is not drawn


@dataclass(frozen=True)
class HeatMap:
    """Call it to draw the mean effects, on a scale that is white at 0."""

    summary: pa.Table
    title: str
    unit: str
    tokens: Mapping[int, UsualToken] = field(default_factory=dict)  # by position
    whole: str = ""  # a sentence on the effect of everything together, to compare cells with

    def __call__(self) -> "Figure":
        return draw_heat_maps([self])

    @property
    def size(self) -> tuple[float, float]:
        """Its width and height in inches."""
        per_column = 0.45 if self._ranks_neurons else 0.22
        width = np.clip(2.2 + per_column * len(self._columns().labels), 5.6, 14)
        return float(width), float(np.clip(1.9 + 0.17 * len(self._rows().labels), 4.4, 9))

    def draw(self, figure: "Figure", ax: "Axes") -> None:
        from tailrace.jobs.core import figures  # matplotlib is slow to import

        rows, columns = self._rows(), self._columns()
        drawn = (rows.places >= 0) & (columns.places >= 0)
        cells = np.full((len(rows.labels), len(columns.labels)), np.nan)
        cells[rows.places[drawn], columns.places[drawn]] = self._column("effect")[drawn]
        limit = float(np.nanmax(np.abs(cells))) or 1.0
        image = ax.imshow(
            cells, cmap="RdBu", vmin=-limit, vmax=limit, origin="lower", aspect="auto"
        )
        figures.mark(figures.color_scale(figure, ax, image, self.unit), 0, "0: no effect")
        for axis, drawn_axis in ((columns, ax.xaxis), (rows, ax.yaxis)):
            step = -(-len(axis.labels) // _MOST_LABELS)
            labels = [figures.literal(label, 18) for label in axis.labels[::step]]
            drawn_axis.set_ticks(range(0, len(axis.labels), step), labels)
            drawn_axis.set_label_text(axis.name, fontsize=9)
        if self._has("position") or len(columns.labels) > 16:
            ax.tick_params(axis="x", labelrotation=90)
        if self._ranks_neurons:
            self._name_neurons(ax, rows.places, columns.places, limit)
        figures.title(ax, f"{figures.literal(self.title, 60)}\n{self.whole}".strip())

    @property
    def _ranks_neurons(self) -> bool:
        return self._has("neuron") and not self._has("position")

    def _has(self, name: str) -> bool:
        return name in self.summary.column_names

    def _column(self, name: str) -> Array:
        return np.asarray(self.summary[name].to_numpy())

    def _plain(self, name: str) -> _Axis:
        values, places = np.unique(self._column(name), return_inverse=True)
        return _Axis(name.capitalize(), list(map(str, values)), places)

    def _rows(self) -> _Axis:
        """Layers or blocks. Beside positions, the heads or neurons with the largest effects."""
        part = next(filter(self._has, ("head", "neuron")), None)
        if part is None or not self._has("position"):
            return self._plain("layer" if self._has("layer") else "block")
        names = np.stack([self._column("block"), self._column(part)], 1)
        parts, places = np.unique(names, axis=0, return_inverse=True)
        largest = np.zeros(len(parts))
        np.maximum.at(largest, places, np.abs(self._column("effect")))
        shown, place_of = np.sort(strongest(largest, _MOST_ROWS)), np.full(len(parts), -1)
        place_of[shown] = np.arange(len(shown))
        some = f", the {len(shown)} strongest of {len(parts):,}" if len(shown) < len(parts) else ""
        labels = [f"{block}.{number}" for block, number in parts[shown]]
        return _Axis(f"Block.{part}{some}", labels, place_of[places])

    def _columns(self) -> _Axis:
        if self._has("position"):
            return self._positions()
        if self._ranks_neurons:
            return self._ranks()
        if self._has("head"):
            return self._heads()
        return _Axis("", ["All positions"], np.zeros(len(self.summary), int))

    def _heads(self) -> _Axis:
        """After the heads come the nodes that are none: a mixer with no heads, and the MLP."""
        heads = self._column("head").astype(float)
        if self._has("node"):
            is_mlp = np.char.startswith(self._column("node").astype(str), "m")
            heads = np.where(np.isnan(heads), np.where(is_mlp, _MLP, _MIXER), heads)
        values, places = np.unique(heads, return_inverse=True)
        labels = [{_MIXER: "Mixer", _MLP: "MLP"}.get(x, f"{x:.0f}") for x in values]
        return _Axis("Head", labels, places)

    def _positions(self) -> _Axis:
        axis = self._plain("position")
        tokens = [self.tokens[int(position)] for position in axis.labels]
        labels = [
            f"{token.text if token.is_shared else f'({token.text.strip()})'} {position}"
            for token, position in zip(tokens, axis.labels, strict=True)
        ]
        differ = not all(token.is_shared for token in tokens)
        name = "Position" + (" (in brackets, the commonest of several tokens)" if differ else "")
        return _Axis(name, labels, axis.places)

    def _ranks(self) -> _Axis:
        """Each block's strongest neurons in turn: all of them would be thinner than a pixel."""
        blocks, effects = self._column("block"), self._column("effect")
        places = np.full(len(blocks), -1)
        for block in np.unique(blocks):
            rows = np.flatnonzero(blocks == block)
            best = rows[strongest(effects[rows], _NEURONS_PER_BLOCK)]
            places[best] = np.arange(len(best))
        labels = [str(rank + 1) for rank in range(places.max() + 1)]
        return _Axis("The block's strongest neurons, by rank", labels, places)

    def _name_neurons(self, ax: "Axes", rows: Array, columns: Array, limit: float) -> None:
        neurons, effects = self._column("neuron"), self._column("effect")
        for index in np.flatnonzero(columns >= 0):
            color = "white" if abs(effects[index]) > 0.6 * limit else "black"
            place = columns[index], rows[index]
            ax.text(*place, str(neurons[index]), ha="center", va="center", size=7, color=color)


def draw_by_layer(summary: pa.Table, title: str) -> "Figure":
    """Return the curve of a sweep that has one effect for each layer."""
    from tailrace.jobs.core import figures

    figure, (ax,) = figures.new_figure(width=5.6)
    points = [figures.interval_of(row, "effect") for row in summary.to_pylist()]
    style = {"color": figures.COLORS[0], "label": "Patched, with its 95% interval"}
    figures.curve(ax, summary["layer"].to_pylist(), points, band=True, **style)
    figures.level(ax, 0, "Unpatched")
    figures.title(ax, title)
    figures.finish_curves(ax, y="Effect on the answer's\nlog-probability (nats)", share=False)
    return figure


def draw_heat_maps(maps: Sequence[HeatMap]) -> "Figure":
    """Return one figure with these maps, each above the next."""
    from tailrace.jobs.core import figures

    width, height = np.max([each.size for each in maps], 0).tolist()
    figure, axes = figures.new_figure(len(maps), width=width, height=height)
    for each, ax in zip(maps, axes, strict=True):
        each.draw(figure, ax)
    return figure
