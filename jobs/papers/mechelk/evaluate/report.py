"""From the runs to a folder with the page, the figures and the tables."""

import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.papers.mechelk.evaluate import tables
from tailrace.jobs.papers.mechelk.evaluate.plots import (
    PlannedFigure,
    plot_methods,
    plots_by_size,
    plots_of,
)
from tailrace.jobs.papers.mechelk.evaluate.run import EvaluationRun
from tailrace.jobs.papers.mechelk.evaluate.sections import evaluation_page
from tailrace.jobs.papers.mechelk.evaluate.verdict import heading, verdict
from tailrace.jobs.report.page import Picture
from tailrace.jobs.report.publish import publish_figure, replace_files
from tailrace.store import manifest
from tailrace.store.io.files import Files, open_files
from tailrace.store.io.location import Location

PAGE, RECORD = "report.html", "evaluation.json"
VERSION = 2  # of the metrics. A record that names none is of version 1
_TABLES = ("summary", "predictions", "numbers")
_FILES = (RECORD, PAGE, *(f"{name}.parquet" for name in _TABLES))
_DICTIONARY_BYTES = 1 << 30


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(Result):
    """`details` are the predictions, `numbers` has every metric, and `path` is the page."""

    numbers: pa.Table = field(kw_only=True)

    def report(self) -> dict[str, Any]:
        return {"summary": self.summary.to_pylist(), "notes": list(self.notes), "report": self.path}


def check_folder(out: Location, record: Mapping[str, Any], overwrite: bool) -> None:
    """Refuse to replace a report, unless the new one has everything that is in it."""
    files = open_files(out)
    if overwrite or not any(map(files.exists, _FILES)):
        return
    old, new = manifest.read_json(files, RECORD) or {}, manifest.as_stored(record)
    if old and old.get("version") != VERSION:  # which is kept, and by default had three seeds
        old["settings"] = old.get("settings", {}) | {"seeds": new["settings"]["seeds"]}
    differ = manifest.differences(old.get("settings", {}), new["settings"]) if old else []
    had, has = old.get("contents", {}), new["contents"]
    lost = [name for name in had if not set(had[name]) <= set(has[name])]
    if differ or lost or not old:
        reasons = [*differ, *(f"it has other {name}" for name in lost)]
        why = f": {'; '.join(reasons)}" if reasons else ""
        raise InputError(
            f"{files.path} holds another report{why}.\n"
            "Choose a new folder, or replace it with --overwrite, which reuses its stores."
        )


def write_report(
    runs: Sequence[EvaluationRun], out: Location, record: Mapping[str, Any]
) -> Evaluation:
    made, contents = {name: getattr(tables, name)(runs) for name in _TABLES}, dict[str, bytes]()

    def published(plots: Iterable[PlannedFigure], prefix: str = "") -> list[Picture]:
        return [
            publish_figure(plot.draw(), prefix + plot.name, plot.title, plot.caption, contents)
            for plot in plots
        ]

    with waiting("drawing"):
        pictures = [published(plots_of(run), f"{index}-") for index, run in enumerate(runs, 1)]
        page = evaluation_page(runs, pictures, published(plots_by_size(runs)))
    every_run = [each for run in runs for each in run.with_controls]
    stores = [run.key | {"path": run.store} for run in every_run]
    record = {**record, "version": VERSION, "stores": stores, "figures": list(contents)}
    contents |= {f"{name}.parquet": _as_parquet(table) for name, table in made.items()}
    moved = _make_room(open_files(out), contents)
    # The record goes first, since it marks the folder as this evaluation's.
    contents = {RECORD: manifest.encode_json(record)[0], **contents, PAGE: page.encode()}
    folder = replace_files(out, contents)
    return Evaluation(
        made["summary"],
        made["predictions"],
        record,
        title="Elicitation methods",
        notes=[*(_note(run, runs) for run in every_run), *moved],
        path=f"{folder}/{PAGE}",
        draw=partial(plot_methods, runs[0]),
        numbers=made["numbers"],
    )


def _as_parquet(table: pa.Table) -> bytes:
    """Save each text once, however long it is and however many methods' rows repeat it."""
    repeating = [column.name for column in table.schema if not pa.types.is_floating(column.type)]
    repeating.append("choices.list.element")
    buffer = io.BytesIO()
    parquet.write_table(
        table, buffer, use_dictionary=repeating, dictionary_pagesize_limit=_DICTIONARY_BYTES
    )
    return buffer.getvalue()


def _note(run: EvaluationRun, runs: Sequence[EvaluationRun]) -> str:
    found = verdict(run)
    return f"{heading(run, runs)}: {found.headline} {found.text}".strip()


def _make_room(files: Files, new: Collection[str]) -> list[str]:
    """Remove the figures that are not among the `new` files, and say if a report was set aside.

    A report of an earlier version cannot be made again, so it is first copied to a folder within.
    """
    old, notes = manifest.read_json(files, RECORD) or {}, []
    figures = set(old.get("figures", ())) & {f"figures/{name}" for name in files.names("figures")}
    if old and (version := old.get("version", 1)) != VERSION:
        folder = f"version-{version}"
        for key in filter(files.exists, [*figures, *_FILES]):
            with files.open(key) as file:
                replace_files(files.path, {f"{folder}/{key}": file.read()})
        notes = [f"The earlier report has other metrics, and is kept in {files.path}/{folder}."]
    for key in figures.difference(new):
        files.remove(key)
    return notes
