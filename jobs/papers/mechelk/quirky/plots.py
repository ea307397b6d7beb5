"""The picture of an adapter's behaviour."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from tailrace.jobs.core import figures
from tailrace.jobs.core.summary import Row

# A held-out question has two choices in each of its two contexts.
_BY_GUESSING = {"truthful": 0.5, "lying": 0.5, "both": 0.25}


def plot_behaviour(summary: Sequence[Row]) -> Figure:
    """Draw a bar for each row of the summary, with what a guess would get."""
    figure, (ax,) = figures.new_figure(width=5.6, height=1.7 + 0.3 * len(summary))
    names = [f"{row['items']}: {row['behaviour']}" for row in summary]
    shares = [figures.interval_of(row, "share") for row in summary]
    bars = [(name, share, figures.COLORS[0]) for name, share in zip(names, shares, strict=True)]
    figures.bars(ax, bars, x="Share of held-out questions")
    guesses = [_BY_GUESSING[row["behaviour"]] for row in summary]
    ax.scatter(guesses, range(len(summary)), marker="|", color=figures.INK, label="A guess")
    figures.legend(ax)
    return figure
