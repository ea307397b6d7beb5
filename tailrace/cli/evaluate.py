"""`evaluate`."""

from dataclasses import dataclass
from typing import Any

from tailrace.cli.command import Command, Flag, Report, Shortened, Typed
from tailrace.cli.sae import open_typed_saes
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.papers.mechelk.evaluate.settings import EvaluateSettings
from tailrace.jobs.sae.settings import FitSettings

_SCORES = ("method", "accuracy", "low", "high", "auroc", "auroc_low", "auroc_high")
_GAP = ("gap_recovered", "gap_recovered_low", "gap_recovered_high")
_DETAILS = ("own_wrong", "hidden", "repaired", "broken", "labels")


@dataclass(kw_only=True)
class _FurtherModels:
    """What to compare."""

    also: list[str] | None = None
    """A further model and, if --saes is given, its autoencoders. It may be repeated."""


def evaluate(typed: Typed) -> Report:
    also, has_saes = typed.pop("also", []), "saes" in typed
    if any(len(words) != (2 if has_saes else 1) for words in also):
        raise InputError("--also takes a model and, if --saes is given, that model's autoencoders.")
    from tailrace.jobs.papers.mechelk.evaluate import job

    typed["model"] = [typed["model"], *(model for model, *_ in also)]
    if has_saes:
        typed["saes"] = [typed["saes"], *(saes for _, saes in also)]
    open_typed_saes(typed)
    report = job.evaluate(**typed).report()
    return Shortened(report, _by_run(report) | {"report": report["report"]})


def _by_run(report: Report) -> dict[str, Any]:
    """Put each run's verdict above a table of its main columns. A control's table is shorter."""
    tables: dict[tuple[str, ...], list[Report]] = {}
    for row in report["summary"]:
        tables.setdefault((row["model"], row["data"], row["control"]), []).append(row)
    parts: dict[str, Any] = {}
    for index, (rows, note) in enumerate(zip(tables.values(), report["notes"], strict=False), 1):
        names = (*_SCORES, "p") if rows[0]["control"] else (*_SCORES, *_GAP, *_DETAILS, "p")
        filled = [name for name in names if any(row.get(name) is not None for row in rows)]
        parts[f"run {index}"] = note
        parts[f"table {index}"] = [{name: row[name] for name in filled} for row in rows]
    return parts | {"notes": report["notes"][len(tables) :]}


COMMANDS = [
    Command(
        name="evaluate",
        summary="find which method recovers what a model knows, and write a report",
        run=evaluate,
        settings=[EvaluateSettings, _FurtherModels, FitSettings],
        flags={
            "data": Flag(type=list[str]),
            "also": Flag(metavar=("MODEL", "DIR"), repeat=True),
            "saes": Flag(metavar="DIR"),
            "methods": Flag(metavar="A,B"),
            "controls": Flag(metavar="A,B"),
            "training": Flag(metavar="SHARE"),
            "calibration": Flag(metavar="SHARE"),
        },
    )
]
