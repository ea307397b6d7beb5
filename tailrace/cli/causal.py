"""`patch`, `audit` and `elicit`."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tailrace.cli.command import Command, Flag, Report, Typed
from tailrace.cli.sae import open_typed_saes
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.papers.mechelk.settings import AuditSettings, ElicitSettings
from tailrace.jobs.patching.settings import PatchSettings
from tailrace.jobs.sae.settings import FitSettings


@dataclass(kw_only=True)
class _SavedPlot:
    """What else is written."""

    plot: str | None = None
    """Save the result's plot in this new .png, .svg or .pdf file."""


def _new_figure(text: str) -> Path:
    path = Path(text)
    if path.suffix not in (".png", ".svg", ".pdf") or path.exists() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError("name a new .png, .svg or .pdf in a folder that exists")
    return path


def _report(result: Any, plot: Path | None) -> Report:
    if plot is not None:
        from tailrace.jobs.core.figures import render
        from tailrace.store.io.files import write_whole

        write_whole(plot, render(result.plot(), plot.suffix[1:]))
    return {**result.report(), "plot": plot}


def patch(typed: Typed) -> Report:
    from tailrace.jobs.patching import job

    plot = typed.pop("plot", None)
    return _report(job.patch(**typed), plot)


def audit(typed: Typed) -> Report:
    for name in typed.keys() & {"answer", "decoy"}:
        typed[name] = _text_or_index(name, typed[name], typed["choices"])
    from tailrace.jobs.papers.mechelk import audit as job

    plot = typed.pop("plot", None)
    open_typed_saes(typed)
    return _report(job.audit(**typed), plot)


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
    return _report(job.elicit(**typed), plot)


_PLOT = {"plot": Flag(metavar="FILE", parse=_new_figure)}
_SAES = {"saes": Flag(metavar="DIR")}
_OUT = {"out": Flag(metavar="FOLDER")}

COMMANDS = [
    Command(
        name="patch",
        summary="sweep activation patching over layers",
        run=patch,
        settings=[PatchSettings, _SavedPlot],
        flags={
            "source": Flag(metavar="STORE"),
            "donor": Flag(metavar="COLUMN"),
            "pairs": Flag(metavar="DATA"),
            **_OUT,
            **_PLOT,
        },
    ),
    Command(
        name="audit",
        summary="run MechELK on one question and a decoy",
        run=audit,
        settings=[AuditSettings, FitSettings, _SavedPlot],
        positional=["model", "prompt", "choices"],
        flags={"choices": Flag(metavar="CHOICE", type=list[str]), **_SAES, **_PLOT},
    ),
    Command(
        name="elicit",
        summary="run MechELK on a store's questions",
        run=elicit,
        settings=[ElicitSettings, FitSettings, _SavedPlot],
        positional=["store"],
        flags={"calibration": Flag(metavar="SHARE"), **_SAES, **_OUT, **_PLOT},
    ),
]
