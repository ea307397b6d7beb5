"""From the runs to a folder with the page, the figures and the tables."""

import io
from collections.abc import Iterable, Mapping, Sequence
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
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location

PAGE, RECORD = "report.html", "evaluation.json"
_TABLES = ("summary", "predictions", "numbers")


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(Result):
    """`details` are the predictions, `numbers` has every metric, and `path` is the page."""

    numbers: pa.Table = field(kw_only=True)

    def report(self) -> dict[str, Any]:
        return {"summary": self.summary.to_pylist(), "notes": list(self.notes), "report": self.path}


def check_folder(out: Location, record: Mapping[str, Any], overwrite: bool) -> None:
    """Refuse to replace a report, unless the new one has everything that is in it."""
    files = open_files(out)
    if overwrite or not any(map(files.exists, [RECORD, PAGE, *(f"{x}.parquet" for x in _TABLES)])):
        return
    old, new = manifest.read_json(files, RECORD) or {}, manifest.as_stored(record)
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
        pictures = [
            published(() if run.control else plots_of(run), f"{index}-")
            for index, run in enumerate(runs, 1)
        ]
        page = evaluation_page(runs, pictures, published(plots_by_size(runs)))
    stores = [run.key | {"path": run.store} for run in runs]
    record, files = {**record, "stores": stores, "figures": list(contents)}, open_files(out)
    replaced = set((manifest.read_json(files, RECORD) or {}).get("figures", ())) - contents.keys()
    for key in replaced & {f"figures/{name}" for name in files.names("figures")}:
        files.remove(key)
    for name, table in made.items():
        parquet.write_table(table, buffer := io.BytesIO())
        contents[f"{name}.parquet"] = buffer.getvalue()
    # The record goes first, since it marks the folder as this evaluation's.
    contents = {RECORD: manifest.encode_json(record)[0], **contents, PAGE: page.encode()}
    folder, verdicts = replace_files(out, contents), [verdict(run, runs) for run in runs]
    return Evaluation(
        made["summary"],
        made["predictions"],
        record,
        title="Elicitation methods",
        notes=[
            f"{heading(run, runs)}: {each.headline} {each.text}".strip()
            for run, each in zip(runs, verdicts, strict=True)
        ],
        path=f"{folder}/{PAGE}",
        draw=partial(plot_methods, runs[0]),
        numbers=made["numbers"],
    )
