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
from tailrace.jobs.papers.unlocked.reading import in_brief, too_few_unlocked
from tailrace.jobs.papers.unlocked.sections import study_page
from tailrace.jobs.papers.unlocked.settings import ReportSettings
from tailrace.jobs.report.publish import publish_figure, replace_files
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location

PAGE, NUMBERS = "report.html", "numbers.csv"
_RIVALS = {
    "avoiding": "any other choice",
    "commonest": "commonest position",
    "second_choice": "second choice",
}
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
    """A study's results. `details` has the predictions, and `path` is the report's page."""

    numbers: pa.Table = field(kw_only=True)  # every metric, as in numbers.csv

    def report(self) -> dict[str, Any]:
        summary, reading = self.summary.to_pylist(), " ".join(self.notes)
        return {"report": self.path, "summary": summary, "reading": reading}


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
    say_when = any(pair.probe_sees_choices for pair in pairs)
    for number, each in enumerate(all_numbers, 1):
        headlines += _headlines(each, f"pair {number}: " if several else "", say_when)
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


def _headlines(numbers: Numbers, prefix: str, say_when: bool) -> list[dict[str, Any]]:
    """The summary's rows. With `say_when`, each says how much its readout has seen."""
    every, unlocked = numbers.scores["all"], numbers.scores["unlocked"]
    found = [(f"{role} model", every[role, "own"], "") for role in ROLES]
    found.append(("chance", every[None, "chance"], ""))
    # The headline then rests on all items, and a handful of unlocked ones would only distract.
    with_unlocked = unlocked.n > 0 and not too_few_unlocked(numbers)
    for items in ("all", "unlocked") if with_unlocked else ("all",):
        for readout in numbers.compared[items].readouts("base"):
            scores, name = numbers.widest(items, "base", readout), readout.replace("_", " ")
            when = numbers.when(readout)
            found.append((f"base {name}, {items}", scores["base", readout, OTHER], when))
            if items == "all" and scores.has("tuned", readout):
                found.append((f"tuned model's {name}, all", scores["tuned", readout, OTHER], when))
    if with_unlocked:
        found += [(f"{name}, unlocked", unlocked[None, key], "") for key, name in _RIVALS.items()]
    return [
        {"measure": prefix + name, "accuracy": interval.value}
        | {end: getattr(interval, end) if interval.reliable else None for end in ("low", "high")}
        | {"n": interval.n}
        | ({"read": when} if say_when else {})
        for name, interval, when in found
    ]
