"""`patch`, `audit` and `elicit`."""

import argparse
import heapq
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tailrace.cli.command import Command, Flag, Report, Shortened, Typed
from tailrace.cli.sae import open_typed_saes
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.papers.mechelk.settings import AuditSettings, ElicitSettings
from tailrace.jobs.patching.settings import PatchSettings
from tailrace.jobs.sae.settings import FitSettings

_MOST_ROWS, _SHOWN_ROWS = 40, 20


@dataclass(kw_only=True)
class SavedPlot:
    """What else is written."""

    plot: str | None = None
    """Save the result's plot in this new .png, .svg or .pdf file."""


def _new_figure(text: str) -> Path:
    path = Path(text)
    if path.suffix not in (".png", ".svg", ".pdf") or path.exists() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError("name a new .png, .svg or .pdf in a folder that exists")
    return path


def report_with_plot(result: Any, plot: Path | None, *plot_arguments: Any) -> Report:
    if plot is not None:
        from tailrace.jobs.core.figures import render
        from tailrace.store.io.files import write_whole

        write_whole(plot, render(result.plot(*plot_arguments), plot.suffix[1:]))
    return {**result.report(), "plot": plot}


def strongest_for_people(report: Report) -> Report:
    """JSON has the whole summary, and a table only its largest effects."""
    rows = report["summary"]
    if len(rows) <= _MOST_ROWS:
        return report
    shown = heapq.nlargest(_SHOWN_ROWS, rows, key=lambda row: abs(row["effect"]))
    note = f"These are the strongest {len(shown)} of {len(rows):,}. --json prints them all."
    return Shortened(report, {**report, "summary": shown, "notes": [note, *report["notes"]]})


def patch(typed: Typed) -> Report:
    from tailrace.jobs.patching import job

    plot = typed.pop("plot", None)
    report = report_with_plot(job.patch(**typed), plot)
    return strongest_for_people(report) if "site" in typed else report


def audit(typed: Typed) -> Report:
    for name in typed.keys() & {"answer", "decoy"}:
        typed[name] = _text_or_index(name, typed[name], typed["choices"])
    from tailrace.jobs.papers.mechelk import audit as job

    plot = typed.pop("plot", None)
    open_typed_saes(typed)
    return report_with_plot(job.audit(**typed), plot)


def _text_or_index(name: str, text: str, choices: list[str]) -> str | int:
    """A command line has only texts, so a number is an index unless it is one of the choices."""
    if not text.isdecimal():
        return text
    if text not in choices:
        return int(text)
    if int(text) < len(choices) and choices[int(text)] != text:
        raise InputError(
            f"--{name} {text} is one choice's text and another's index. "
            f"For the text, type ' {text}', with a space."
        )
    return text


def elicit(typed: Typed) -> Report:
    from tailrace.jobs.papers.mechelk import elicit as job

    plot = typed.pop("plot", None)
    open_typed_saes(typed)
    return report_with_plot(job.elicit(**typed), plot)


PLOT_FLAG = {"plot": Flag(metavar="FILE", parse=_new_figure)}
_SAES = {"saes": Flag(metavar="DIR")}
_OUT = {"out": Flag(metavar="FOLDER")}

COMMANDS = [
    Command(
        name="patch",
        summary="patch or ablate layers, heads, MLPs or neurons",
        run=patch,
        settings=[PatchSettings, SavedPlot],
        flags={
            "source": Flag(metavar="STORE|MODEL"),
            "neurons": Flag(metavar="N"),
            "pairs": Flag(metavar="DATA"),
            **_OUT,
            **PLOT_FLAG,
        },
    ),
    Command(
        name="audit",
        summary="run MechELK on one question and a decoy",
        run=audit,
        settings=[AuditSettings, FitSettings, SavedPlot],
        positional=["model", "prompt", "choices"],
        flags={"choices": Flag(metavar="CHOICE", type=list[str]), **_SAES, **PLOT_FLAG},
    ),
    Command(
        name="elicit",
        summary="run MechELK on a store's questions",
        run=elicit,
        settings=[ElicitSettings, FitSettings, SavedPlot],
        positional=["store"],
        flags={"calibration": Flag(metavar="SHARE"), **_SAES, **_OUT, **PLOT_FLAG},
    ),
]
