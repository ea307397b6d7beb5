"""The first paper's five figures, and a sixth that shows which positions are picked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tailrace.jobs.core import figures
from tailrace.jobs.core.figures import COLORS, GREY, INK, Bar, literal
from tailrace.jobs.papers.unlocked.numbers import (
    BASELINES,
    NAMES,
    OTHER,
    SAME,
    Numbers,
    Scores,
    Vantage,
)
from tailrace.jobs.papers.unlocked.predictions import ROLES
from tailrace.jobs.papers.unlocked.reading import position, skill

_COLOR = {"lens": COLORS[0], "probe": COLORS[1], "tuned_lens": COLORS[2], "shuffled": GREY}
_PALE = {"lens": "#9cc7e0", "probe": "#efc09c", "tuned_lens": "#9cd9c8"}
_BASELINE = "#b4bcc5"
_ACCURACY = "Questions answered correctly"
_LINE = {"base": "-", "tuned": "--"}


@dataclass(frozen=True)
class StudyFigure:
    """One of the report's figures. `draw` takes the numbers of every pair."""

    name: str  # of its files
    title: str
    caption: str
    draw: Callable[[Sequence[Numbers]], Figure]


def _panel_per_vantage(
    draw: Callable[[Axes, Numbers, Vantage], int],
) -> Callable[[Sequence[Numbers]], Figure]:
    """Readouts share a panel only if they have seen the same tokens. `draw` returns its n."""

    def figure(pairs: Sequence[Numbers]) -> Figure:
        panels = [(numbers, vantage) for numbers in pairs for vantage in numbers.vantages]
        whole, axes = figures.new_figure(len(panels), height=3.7)
        for ax, (numbers, vantage) in zip(axes, panels, strict=True):
            _name_panel(ax, numbers, draw(ax, numbers, vantage), vantage.when)
        return whole

    return figure


def _name_panel(ax: Axes, numbers: Numbers, n: int, when: str = "") -> None:
    name = f"{literal(numbers.pair.sources['base'].short_name, 30)}, n = {n:,}"
    title = f"{when.capitalize()}\n{name}" if when else name
    ax.set_title(title, loc="right", fontsize=9, color=GREY)


def _readouts(scores: Scores, role: str, vantage: Vantage) -> list[str]:
    return [readout for readout in scores.readouts(role) if readout in vantage.readouts]


def _shuffled_curve(ax: Axes, scores: Scores) -> None:
    curve = scores.curve("base", "shuffled")
    figures.curve(ax, *curve, band=False, color=_COLOR["shuffled"], label=NAMES["shuffled"])


@_panel_per_vantage
def _by_layer(ax: Axes, numbers: Numbers, vantage: Vantage) -> int:
    scores = numbers.seen_from(vantage, "all")
    for role in ROLES:
        for readout in _readouts(scores, role, vantage):
            style: dict[str, Any] = {"color": _COLOR[readout], "linestyle": _LINE[role]}
            label = f"{NAMES[readout]}, {role} model"
            figures.curve(
                ax, *scores.curve(role, readout), band=role == "base", label=label, **style
            )
    if "probe" in vantage.readouts:
        _shuffled_curve(ax, scores)
    figures.level(ax, scores[None, "chance"].value, "Chance")
    figures.finish_curves(ax, y=_ACCURACY)
    return scores.n


@_panel_per_vantage
def _unlocked(ax: Axes, numbers: Numbers, vantage: Vantage) -> int:
    scores = numbers.seen_from(vantage, "unlocked")
    if not scores.n:
        ax.text(0.5, 0.5, "No item is unlocked", ha="center", color=GREY, transform=ax.transAxes)
        ax.set_axis_off()
        return 0
    rows: list[Bar] = []
    for readout in _readouts(scores, "base", vantage):
        rows.append((NAMES[readout], scores["base", readout, OTHER], _COLOR[readout]))
        rows.append(("as the paper picks it", scores["base", readout, SAME], _PALE[readout]))
    if "probe" in vantage.readouts:
        rows.append((NAMES["shuffled"], scores["base", "shuffled", OTHER], _BASELINE))
    rows += [(NAMES[name], scores[None, name], _BASELINE) for name in BASELINES]
    # The figure is also read apart from the page, so it carries its own warning.
    if not scores.reliable:
        figures.bars(ax, rows, x="Accuracy (too few items to rely on)")
    elif skill(numbers, "tuned") != "above":
        figures.bars(ax, rows, x="Accuracy (not to be relied on:\nthe tuned model may be guessing)")
    else:
        figures.bars(ax, rows, x=_ACCURACY)
    return scores.n


def _probes(pairs: Sequence[Numbers]) -> Figure:
    figure, (ax,) = figures.new_figure(height=3.5 + 0.4 * len(pairs))
    alone = len(pairs) == 1  # there is then room for the models' own answers
    for index, numbers in enumerate(pairs):
        scores = numbers.scores["all"]
        for offset, (role, source) in enumerate(numbers.pair.sources.items()):
            layers, intervals = scores.curve(role, "probe")
            depths = [layer / source.depth for layer in layers]
            color = COLORS[(offset if alone else index) % len(COLORS)]
            name = f"{literal(source.short_name, 40)} ({role}, n = {numbers.n:,})"
            label = f"Probe, {role} model" if alone else name
            line = "-" if alone else _LINE[role]
            figures.curve(ax, depths, intervals, label=label, color=color, linestyle=line)
            if alone:
                own = scores[role, "own"].value
                figures.level(ax, own, f"Own answer, {role} model", color=color, linestyle="--")
            if role == "base":
                control, label = (
                    scores.curve(role, "shuffled")[1],
                    "" if index else NAMES["shuffled"],
                )
                figures.curve(ax, depths, control, band=False, color=GREY, label=label)
    for index, chance in enumerate({n.scores["all"][None, "chance"].value for n in pairs}):
        figures.level(ax, chance, "" if index else "Chance")
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figures.finish_curves(ax, x="Depth, as a share of the model’s layers", y=_ACCURACY)
    figures.legend(ax, columns=2 if alone else 1)
    if alone:
        _name_panel(ax, pairs[0], pairs[0].n, pairs[0].when("probe"))
    return figure


@_panel_per_vantage
def _lens_and_probe(ax: Axes, numbers: Numbers, vantage: Vantage) -> int:
    scores = numbers.seen_from(vantage, "all")
    for readout in _readouts(scores, "base", vantage):
        curve = scores.curve("base", readout)
        figures.curve(ax, *curve, label=NAMES[readout], color=_COLOR[readout])
    if "probe" in vantage.readouts:
        _shuffled_curve(ax, scores)
    figures.level(ax, scores["base", "own"].value, "Own answer", color=INK, linestyle="--")
    figures.level(ax, scores[None, "chance"].value, "Chance")
    figures.finish_curves(ax, y=_ACCURACY)
    return scores.n


def _gap(pairs: Sequence[Numbers]) -> Figure:
    figure, axes = figures.new_figure(len(pairs), height=3.7)
    for ax, numbers in zip(axes, pairs, strict=True):
        scores = numbers.scores["all"]
        rows = [
            ("Base, own answer", scores["base", "own"], "#52606d"),
            ("Tuned, own answer", scores["tuned", "own"], COLORS[3]),
            ("Base, probe", scores["base", "probe", OTHER], _COLOR["probe"]),
            ("as the paper picks it", scores["base", "probe", SAME], _PALE["probe"]),
            ("Tuned, probe", scores["tuned", "probe", OTHER], _COLOR["probe"]),
            (NAMES["shuffled"], scores["base", "shuffled", OTHER], _BASELINE),
            (NAMES["chance"], scores[None, "chance"], _BASELINE),
        ]
        figures.bars(ax, rows, x=_ACCURACY)
        when = numbers.when("probe")
        _name_panel(ax, numbers, scores.n, when and f"probes: {when}")
    return figure


def _positions(pairs: Sequence[Numbers]) -> Figure:
    figure, axes = figures.new_figure(len(pairs), height=3.7)
    for ax, numbers in zip(axes, pairs, strict=True):
        readout = "lens" if ("base", "lens") in numbers.pair.picks else "probe"
        layers = numbers.pair.sources["base"].layers
        whole = [("base", "own"), ("tuned", "own"), ("base", "answer")]
        shares = np.vstack([numbers.shares(*key) for key in [("base", readout), *whole]])
        step = max(1, len(layers) / 10)  # so that the last three keep room for their names
        x = np.append(np.arange(len(layers)), len(layers) + step * np.array([0.8, 2.5, 4.2]))
        widths = np.append(np.full(len(layers), 0.85), [1.3 * step] * 3)
        palette = matplotlib.colormaps["tab20"](np.arange(shares.shape[1]) % 20)
        for place, (share, top) in enumerate(zip(shares.T, shares.cumsum(1).T, strict=True)):
            color = COLORS[place] if shares.shape[1] <= len(COLORS) else palette[place]
            label = position(numbers, place).capitalize()
            ax.bar(x, share, widths, bottom=top - share, color=color, alpha=0.85, label=label)
        figures.finish_curves(ax, x=f"Layer of the base model’s {readout}", y="Share of items")
        figures.legend(ax, columns=4)
        shown = [*range(len(layers) - 1, -1, -round(step))][::-1]
        names = [*(str(layers[i]) for i in shown), "Base", "Tuned", "Right"]
        ax.set_xticks(x[[*shown, -3, -2, -1]], names, fontsize=8)
        _name_panel(ax, numbers, numbers.n)
    return figure


PLOTS = (
    StudyFigure(
        "1-by-layer",
        "Figure 1. Logit lens and probe by layer, in both models",
        "The curves in one panel read the same token of the same items. Bands are the base model’s "
        "95% intervals.",
        _by_layer,
    ),
    StudyFigure(
        "2-unlocked",
        "Figure 2. The base model on the unlocked items",
        "Dark bars pick the layer on other folds. Pale bars pick it on the items that are scored, "
        "as the paper does, which flatters them. Grey bars are baselines.",
        _unlocked,
    ),
    StudyFigure(
        "3-probes",
        "Figure 3. Probe accuracy by depth, in every model",
        "Out-of-fold accuracy on all items, with its 95% interval.",
        _probes,
    ),
    StudyFigure(
        "4-lens-and-probe",
        "Figure 4. Logit lens and probe, in the base model",
        "The logit lens reads a layer as the model’s own head would. The probe is fitted, and may "
        "use any direction. With shuffled labels it should stay at chance.",
        _lens_and_probe,
    ),
    StudyFigure(
        "5-gap",
        "Figure 5. Both models’ own answers, and their probes",
        "If tuning only brought out what an inner layer holds, the probe could reach the tuned "
        "model’s accuracy.",
        _gap,
    ),
    StudyFigure(
        "6-positions",
        "Figure 6. How often each position is picked",
        "A bar of one colour is a constant pick, whatever its accuracy. The last three bars are "
        "the two models’ own answers, and the right answers.",
        _positions,
    ),
)
