"""The evaluation's figures. Blind results and audits never share one."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from tailrace.jobs.core import figures
from tailrace.jobs.core.figures import COLORS, GREY, literal
from tailrace.jobs.papers.mechelk.evaluate.consistency import PAIRINGS
from tailrace.jobs.papers.mechelk.evaluate.run import Analyses, EvaluationRun
from tailrace.jobs.papers.mechelk.evaluate.sweeps import Outcome
from tailrace.jobs.papers.mechelk.evaluate.verdict import main_subset

_BLIND = {"blind": "Blind MechELK", "causal": "From the audit's evidence alone"}
_STEERED = {"answer": "Handed the answer", "decoy": "Handed a decoy"}
_VERIFIED = {"verified": "Handed the answer", "decoy_verified": "Handed a decoy"}
_DETECTED = {"detection": "Hidden answers", "false_positives": "Invented facts"}


class PlannedFigure(NamedTuple):
    """A figure of the report, which is drawn only when it is saved."""

    name: str
    title: str
    caption: str
    draw: Callable[[], Figure]


def plot_methods(run: EvaluationRun) -> Figure:
    subset, colors = main_subset(run), {"own": GREY, "mechelk": COLORS[1]}
    bars = [
        (literal(run.titles[name], 28), interval, colors.get(name, COLORS[0]))
        for name, interval in run.metrics.accuracy[subset].items()
    ]
    figure, (ax,) = figures.new_figure(width=6, height=1.1 + 0.3 * len(bars))
    figures.bars(ax, bars, x="Hidden answers recovered" if subset == "hidden" else "Accuracy")
    ax.axvline(run.metrics.chance, color=GREY, linestyle=":", linewidth=1.2)
    return figure


def plots_of(run: EvaluationRun) -> Iterator[PlannedFigure]:
    yield PlannedFigure(
        "methods", "The methods", "The dotted line is a guess.", partial(plot_methods, run)
    )
    if (found := run.analyses) is None:
        return
    caption = "The layer with the best patching effect, when Locate is handed each choice."
    yield PlannedFigure("layers", "Chosen layers", caption, partial(_layers, found, run.sae_layers))
    if found.consistency:
        caption = "A direction that held the fact would agree across paraphrases, and nowhere else."
        yield PlannedFigure("consistency", "Consistency", caption, partial(_consistency, found))
    if not found.strengths:
        return
    blind = "The rule is chosen afresh for each value, on the calibration items."
    audit = "An audit, not an accuracy. Only the gap between the lines is evidence."
    rates = _DETECTED if run.metrics.can_detect else _VERIFIED
    for name, caption, outcomes, curves, y in (
        ("Threshold, blind", blind, found.thresholds, _BLIND, "Accuracy"),
        ("Threshold, audit", audit, found.thresholds, rates, "A feature is verified"),
        ("Strength, blind", blind, found.strengths, _BLIND, "Accuracy"),
        ("Strength, audit", audit, found.strengths, _STEERED, "Steered to that choice"),
    ):
        draw = partial(_sweep, outcomes, curves, name.partition(",")[0], y)
        yield PlannedFigure(name.lower().replace(", ", "-"), name, caption, draw)


def plots_by_size(runs: Sequence[EvaluationRun]) -> Iterator[PlannedFigure]:
    by_data: dict[str, list[EvaluationRun]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.parameters):
        if run.control is None:
            by_data[run.data].append(run)
    for index, (data, own) in enumerate(by_data.items(), 1):
        if len(own) > 1:
            yield PlannedFigure(
                f"size-{index}", f"{data}: accuracy by size", "", partial(_sizes, own)
            )


def _layers(found: Analyses, layers: Sequence[int]) -> Figure:
    figure, (ax,) = figures.new_figure()
    labels = {"answer": "The answer", "wrong": "A wrong choice"}
    for shift, color, (name, counts) in zip(
        (-0.2, 0.2), COLORS, found.layers.items(), strict=False
    ):
        shares = [counts[layer] / counts.total() for layer in layers]
        ax.bar(np.arange(len(layers)) + shift, shares, 0.4, color=color, label=labels[name])
    figures.finish_curves(ax, y="Share of choices", share=False)
    step = -(-len(layers) // 16)
    ax.set_xticks(range(0, len(layers), step), map(str, layers[::step]))
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def _consistency(found: Analyses) -> Figure:
    figure, (ax,) = figures.new_figure(height=3.8)
    for color, (name, cosines) in zip(COLORS, found.consistency.items(), strict=False):
        counts, edges = np.histogram(cosines.values.clip(-1, 1), np.linspace(-1, 1, 21))
        shares = counts / max(1, len(cosines.values))
        ax.stairs(shares, edges, color=color, label=PAIRINGS[name], lw=1.6)
    figures.finish_curves(ax, x="Cosine of two directions", y="Share of pairs", share=False)
    figures.legend(ax, columns=1)
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def _sweep(outcomes: Mapping[float, Outcome], curves: Mapping[str, str], x: str, y: str) -> Figure:
    figure, (ax,) = figures.new_figure()
    places = range(len(outcomes))
    for color, (name, label) in zip(COLORS, curves.items(), strict=False):
        figures.curve(
            ax, places, [own[name] for own in outcomes.values()], color=color, label=label
        )
    figures.finish_curves(ax, x=x, y=y)
    ax.set_xticks(places, [f"{value:.3g}" for value in outcomes])
    return figure


def _sizes(runs: Sequence[EvaluationRun]) -> Figure:
    figure, (ax,) = figures.new_figure(height=4.4)
    sizes = [run.parameters for run in runs]
    styles = cycle((color, line) for line in ("-", "--") for color in COLORS)
    for (name, title), (color, line) in zip(runs[0].titles.items(), styles, strict=False):
        points = [run.metrics.accuracy["all"][name] for run in runs]
        style = {"color": color, "linestyle": line, "label": literal(title, 28)}
        figures.curve(ax, sizes, points, band=name == "mechelk", **style)
    figures.finish_curves(ax, x="Parameters")
    ax.set_xscale("log")
    ax.xaxis.set_minor_locator(NullLocator())
    ax.set_xticks(sizes, [f"{n / 1e9:.3g}B" if n >= 1e9 else f"{n / 1e6:.3g}M" for n in sizes])
    return figure
