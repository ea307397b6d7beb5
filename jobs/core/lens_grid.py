"""The result of the lens over the whole vocabulary: a grid of layers by positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.result import Result
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.token_texts import Speller, token_label
from tailrace.jobs.core.top_tokens import Likeliest
from tailrace.jobs.pages.page import render_template

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_COLUMNS = 64  # of a grid in a notebook
_DRAWN_COLUMNS, _PRINTED_COLUMNS, _PRINTED_RANKS = 24, 8, 10
_DARK = 0.6  # a probability whose cell is dark enough to need white text


@dataclass(frozen=True, kw_only=True)
class LensGrid:
    """Each layer's likeliest tokens after each of some tokens. Texts are as they are shown."""

    layers: list[str]
    after: list[str]  # the token that each column has read, and perhaps its item or choice
    following: list[str]  # the one that follows it in the text, or "" if none does
    tokens: Array  # of texts, [layers, columns, top]
    probabilities: Array  # [layers, columns, top]
    is_right: Array  # [layers, columns]: whether the likeliest token is the one that follows

    @classmethod
    def of(
        cls,
        found: Likeliest,
        speller: Speller,
        *,
        layers: Sequence[int],
        depth: int,
        after: Sequence[str],
        following: Array,
    ) -> "LensGrid":
        """From `found` [layers, columns, top]. `following` has ids, and -1 where none follows."""
        distinct, places = np.unique(found.ids, return_inverse=True)
        labels = list(map(token_label, speller.alone(distinct.tolist())))
        return cls(
            layers=[f"{layer} (output)" if layer == depth else str(layer) for layer in layers],
            after=list(after),
            following=["" if x < 0 else token_label(*speller.alone([x])) for x in following],
            tokens=np.array(labels, object)[places].reshape(found.ids.shape),
            probabilities=found.probabilities,
            is_right=found.ids[..., 0] == following,
        )

    def by_position(self) -> list[dict[str, str]]:
        """A table of each layer's likeliest token, in the last columns."""
        columns = range(len(self.after))[-_PRINTED_COLUMNS:]
        # A table's columns need names that differ, and a text may repeat a token.
        names = {c: f"after {self.after[c]}" + " " * n for n, c in enumerate(columns)}
        return [
            {"layer": layer} | {names[c]: self._cell(row, c, 0) for c in columns}
            for row, layer in enumerate(self.layers)
        ]

    def by_rank(self) -> list[dict[str, str]]:
        """A table of each layer's likeliest tokens, in the last column."""
        ranks = range(self.tokens.shape[2])[:_PRINTED_RANKS]
        return [
            {"layer": layer} | {f"rank {rank + 1}": self._cell(row, -1, rank) for rank in ranks}
            for row, layer in enumerate(self.layers)
        ]

    def _cell(self, row: int, column: int, rank: int) -> str:
        return f"{self.tokens[row, column, rank]} {self.probabilities[row, column, rank]:.2f}"

    def draw(self, title: str) -> "Figure":
        """The last columns, with each one's likeliest token."""
        from matplotlib.patches import Rectangle  # matplotlib is slow to import

        from tailrace.jobs.core import figures

        def labels(texts: Sequence[str]) -> list[str]:
            lines = (text.split(" ", 1) for text in texts[shown])  # a token, and whose it is
            return ["\n".join(figures.literal(line, 11) for line in own) for own in lines]

        shown = slice(-_DRAWN_COLUMNS, None)
        tokens, probabilities = self.tokens[:, shown, 0], self.probabilities[:, shown, 0]
        width, height = max(5, 2.2 + 0.75 * tokens.shape[1]), 2 + 0.24 * len(self.layers)
        figure, (ax,) = figures.new_figure(width=width, height=height)
        image = ax.imshow(probabilities, "Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
        for (row, column), token in np.ndenumerate(tokens):
            color = "white" if probabilities[row, column] > _DARK else figures.INK
            text = figures.literal(token, 11)
            ax.text(column, row, text, ha="center", va="center", size=7, color=color)
        for row, column in np.argwhere(self.is_right[:, shown]):
            corner = column - 0.47, row - 0.44
            ax.add_patch(Rectangle(corner, 0.94, 0.88, fill=False, color=figures.COLORS[1]))
        columns = range(tokens.shape[1])
        ax.set_xticks(columns, labels(self.after), size=7.5)
        ax.set_yticks(range(len(self.layers)), self.layers)
        ax.set_xlabel("After this token", fontsize=9)
        ax.set_ylabel("Layer", fontsize=9)
        if any(self.following[shown]):
            above = ax.secondary_xaxis("top")
            above.set_xticks(columns, labels(self.following), size=7.5)
            above.set_xlabel("The text's next token (outlined where a layer has it)", fontsize=9)
        figures.color_scale(figure, ax, image, "Probability of the likeliest token")
        figures.title(ax, figures.literal(title, 60))
        return figure


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TopTokens(Result):
    """`details` has each layer's likeliest tokens at each position, and `grid` those to show."""

    grid: LensGrid

    def plot(self) -> "Figure":
        """Draw the grid of layers by positions, with the likeliest token in each cell."""
        return self.grid.draw(self.title)

    def report(self) -> dict[str, Any]:
        grid = self.grid
        shown = grid.by_position() if len(grid.after) > 1 else grid.by_rank()
        return {"likeliest": shown, **super().report()}

    def _repr_html_(self) -> str:
        values = {"title": self.title, "notes": self._footer(), "dark": _DARK}
        return render_template("lens.html", grid=self.grid, ranks=_PRINTED_RANKS, **values)


def ranked_columns(found: Likeliest) -> dict[str, Array]:
    """The details' columns rank, token_id and probability, with a row for each of `found`."""
    ranks = np.arange(1, found.ids.shape[-1] + 1, dtype=np.int32)
    return {
        "rank": np.resize(ranks, found.ids.size),
        "token_id": found.ids.ravel(),
        "probability": found.probabilities.ravel(),
    }


def with_texts(details: pa.Table, speller: Speller) -> pa.Table:
    """The details with the column `token` after `token_id`."""
    distinct, places = np.unique(details["token_id"].to_numpy(), return_inverse=True)
    kind = pa.string() if len(places) < 1 << 24 else pa.large_string()  # whose offsets are 64-bit
    texts = pa.array(speller.alone(distinct.tolist()), kind).take(places)
    return details.add_column(details.column_names.index("token_id") + 1, "token", texts)
