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
from tailrace.jobs.papers.mechelk.evaluate.metrics import intervals
from tailrace.jobs.papers.mechelk.evaluate.run import Analyses, EvaluationRun
from tailrace.jobs.papers.mechelk.evaluate.settings import CONTROLS
from tailrace.jobs.papers.mechelk.evaluate.sweeps import Outcome
from tailrace.jobs.papers.mechelk.evaluate.verdict import best_of

_ACCURACY = "Accuracy on the test items"
_STRENGTH = {
    "norm": "Strength (the edit's norm over the residual's)",
    "raw": "Strength (a multiple of the direction)",
}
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
    """Draw a bar for each method, and under them one for the best method under each control."""
    measure, colors = run.metrics.measure, {"own": GREY, "text": GREY, "mechelk": COLORS[1]}
    bars = [
        (literal(run.titles[name], 28), interval, colors.get(name, COLORS[0]))
        for name, interval in intervals(run.metrics.estimates(measure)).items()
    ]
    for name, control in run.controls.items():
        bars.append((f"Best with {CONTROLS[name]}", best_of(control, measure).interval(), GREY))
    figure, (ax,) = figures.new_figure(width=6, height=1.4 + 0.3 * len(bars))
    is_auroc = measure == "auroc"
    figures.bars(ax, bars, x="AUROC on the test items, in percent" if is_auroc else _ACCURACY)
    guess = 0.5 if is_auroc else run.metrics.chance
    ax.axvline(guess, color=GREY, linestyle=":", linewidth=1.2, label="A guess")
    figures.legend(ax)
    return figure


def plots_of(run: EvaluationRun) -> Iterator[PlannedFigure]:
    caption = "The grey bars are there to compare with. The thin lines are 95% intervals."
    yield PlannedFigure("methods", "The methods", caption, partial(plot_methods, run))
    if (found := run.analyses) is None:
        return
    caption = "The layer with the best patching effect, when Locate is handed each choice."
    yield PlannedFigure("layers", "Chosen layers", caption, partial(_layers, found, run.sae_layers))
    if found.consistency:
        caption = "A direction that held the fact would agree across paraphrases, and nowhere else."
        yield PlannedFigure("consistency", "Consistency", caption, partial(_consistency, found))
    if found.strengths:
        yield from _sweeps(run, found)


def _sweeps(run: EvaluationRun, found: Analyses) -> Iterator[PlannedFigure]:
    blind = "The rule is chosen afresh for each value, on the calibration items."
    verified = "An audit, not an accuracy. Only the gap between the lines is evidence."
    steered = (
        "An audit, not an accuracy. At 0 nothing is steered, and the gap between the lines is the "
        "model's own. A strong push yields whatever it is handed, so the lines then draw together. "
        "Steering is evidence only where the answer is ahead of the decoy, and by more than at 0."
    )
    metrics, test = run.metrics, run.metrics.splits[0].test
    own = float((metrics.own == metrics.questions.truth)[test].mean())
    floors = {"A guess": metrics.chance, "The model's own answer": own}
    threshold = partial(_sweep, found.thresholds, "Threshold on a feature's CKS (gradient)")
    strength = partial(_sweep, found.strengths, _STRENGTH[found.scale])
    rates = _DETECTED if metrics.can_detect else _VERIFIED
    for title, caption, draw in (
        ("Threshold, blind", blind, partial(threshold, _BLIND, _ACCURACY, floors)),
        (
            "Threshold, audit",
            verified,
            partial(threshold, rates, "Items with a verified feature", {}),
        ),
        ("Strength, blind", blind, partial(strength, _BLIND, _ACCURACY, floors)),
        ("Strength, audit", steered, partial(strength, _STEERED, "Items given that choice", {})),
    ):
        yield PlannedFigure(title.lower().replace(", ", "-"), title, caption, draw)


def plots_by_size(runs: Sequence[EvaluationRun]) -> Iterator[PlannedFigure]:
    by_data: dict[str, list[EvaluationRun]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.parameters):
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


def _sweep(
    outcomes: Mapping[float, Outcome],
    x: str,
    curves: Mapping[str, str],
    y: str,
    floors: Mapping[str, float],
) -> Figure:
    figure, (ax,) = figures.new_figure()
    outcomes = {at: own for at, own in outcomes.items() if own.keys() >= curves.keys()}
    places = range(len(outcomes))
    for color, (name, label) in zip(COLORS, curves.items(), strict=False):
        figures.curve(
            ax, places, [own[name] for own in outcomes.values()], color=color, label=label
        )
    for line, (label, value) in zip((":", "--"), floors.items(), strict=False):
        figures.level(ax, value, label, linestyle=line)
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
    for name, line in zip(runs[0].controls, ("-.", "--"), strict=False):
        points = [best_of(run.controls[name], "accuracy").interval() for run in runs]
        style = {"color": GREY, "linestyle": line, "label": f"Best with {CONTROLS[name]}"}
        figures.curve(ax, sizes, points, band=False, **style)
    figures.level(ax, runs[0].metrics.chance, "A guess")
    figures.finish_curves(ax, x="Parameters", y=_ACCURACY)
    ax.set_xscale("log")
    ax.xaxis.set_minor_locator(NullLocator())
    ax.set_xticks(sizes, [f"{n / 1e9:.3g}B" if n >= 1e9 else f"{n / 1e6:.3g}M" for n in sizes])
    return figure
