"""From per-item predictions to a folder with the page, the figures and every number."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import csv

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import listed
from tailrace.jobs.core.progress import progress_bar, waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.papers.unlocked.numbers import OTHER, Numbers
from tailrace.jobs.papers.unlocked.plots import PLOTS
from tailrace.jobs.papers.unlocked.predictions import (
    FILE,
    ROLES,
    ModelPair,
    as_table,
    encode,
    locate,
    read_pairs,
)
from tailrace.jobs.papers.unlocked.reading import in_brief
from tailrace.jobs.papers.unlocked.sections import study_page
from tailrace.jobs.papers.unlocked.settings import ReportSettings
from tailrace.jobs.report.publish import publish_figure, replace_files
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location

PAGE, NUMBERS = "report.html", "numbers.csv"
_COLUMNS = pa.schema(
    {
        "pair": pa.int64(),
        **dict.fromkeys(("items", "measure", "model", "readout", "picked_on"), pa.string()),
        **dict.fromkeys(("layer", "n"), pa.int64()),
        **dict.fromkeys(("value", "low", "high"), pa.float64()),
    }
)


@dataclass(frozen=True, repr=False, eq=False)
class StudyResult(Result):
    """`details` are the predictions, `numbers` every metric, and `path` is the page."""

    numbers: pa.Table = field(kw_only=True)

    def report(self) -> dict[str, Any]:
        summary, reading = self.summary.to_pylist(), " ".join(self.notes)
        return {"summary": summary, "reading": reading, "report": self.path}


@public(ReportSettings)
def report(settings: ReportSettings) -> StudyResult:
    """Rebuild a study's numbers, figures and page from its predictions, with no store or model."""
    paths, out = listed(settings.predictions), settings.out
    if len(paths) != 1 and (out is None or not paths):
        raise InputError("give one study's folder, or several and a folder for the report (--out).")
    pairs = [pair for path in paths for pair in read_pairs(path)]
    own_folder, _ = locate(paths[0])
    return write_report(pairs, own_folder if out is None else out, settings.overwrite)


def check_folder(out: Location, overwrite: bool, what: str, values: Sequence[str]) -> None:
    """A report may replace only one on the same stores, as told by their records' field `what`."""
    files = open_files(out)
    if overwrite or not any(map(files.exists, (FILE, PAGE, NUMBERS))):
        return
    if files.exists(FILE):
        sources = [source for pair in read_pairs(out) for source in pair.sources.values()]
        if [getattr(source, what) for source in sources] == list(values)[: len(sources)]:
            return
    raise InputError(
        f"{files.path} holds another report. Choose a new folder, or replace it with --overwrite."
    )


def write_report(pairs: Sequence[ModelPair], out: Location, overwrite: bool) -> StudyResult:
    """Write the predictions, the numbers, the figures and the page into the folder `out`."""
    stores = [source.fingerprint for pair in pairs for source in pair.sources.values()]
    check_folder(out, overwrite, "fingerprint", stores)
    with waiting("resampling"):
        details, all_numbers = as_table(pairs), [Numbers(pair) for pair in pairs]
    rows = ({"pair": i, **row} for i, each in enumerate(all_numbers, 1) for row in each.rows())
    numbers, sheet = pa.Table.from_pylist(list(rows), _COLUMNS), io.BytesIO()
    csv.write_csv(numbers, sheet)
    # The predictions go first, since they mark the folder as this study's.
    contents = {FILE: encode(details), NUMBERS: sheet.getvalue()}
    pictures = []
    with progress_bar("drawing", len(PLOTS), unit="figures") as bar:
        for plot in PLOTS:
            figure = plot.draw(all_numbers)
            pictures.append(publish_figure(figure, plot.name, plot.title, plot.caption, contents))
            bar.update()
    # A file's name may hold bytes that are not text.
    contents[PAGE] = study_page(all_numbers, pictures).encode(errors="replace")
    folder = replace_files(out, contents)
    headlines, notes, several = [], [], len(pairs) > 1
    for number, each in enumerate(all_numbers, 1):
        headlines += _headlines(each, f"pair {number}: " if several else "")
        notes.append(f"{each.pair.name}: {in_brief(each)}" if several else in_brief(each))
    return StudyResult(
        pa.Table.from_pylist(headlines),
        details,
        {"pairs": [{role: vars(s) for role, s in pair.sources.items()} for pair in pairs]},
        title="; ".join(pair.name for pair in pairs),
        notes=notes,
        path=f"{folder}/{PAGE}",
        draw=partial(PLOTS[0].draw, all_numbers),
        numbers=numbers,
    )


def _headlines(numbers: Numbers, prefix: str) -> list[dict[str, Any]]:
    every, unlocked = numbers.scores["all"], numbers.scores["unlocked"]
    found = {f"{role} model": every[role, "own"] for role in ROLES}
    found["chance"] = every[None, "chance"]
    for items in ("all", "unlocked"):
        for readout in numbers.compared[items].readouts("base"):
            scores = numbers.widest(items, "base", readout)
            found[f"base {readout.replace('_', ' ')}, {items}"] = scores["base", readout, OTHER]
    if unlocked.n:
        found["any other choice, unlocked"] = unlocked[None, "avoiding"]
        found["commonest position, unlocked"] = unlocked[None, "commonest"]
        found["second choice, unlocked"] = unlocked[None, "second_choice"]
    return [
        {"measure": prefix + name, "accuracy": interval.value}
        | {end: getattr(interval, end) if interval.reliable else None for end in ("low", "high")}
        | {"n": interval.n}
        for name, interval in found.items()
    ]
