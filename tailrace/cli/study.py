"""`study`, `compare` and `report`."""

import argparse
from collections.abc import Sequence
from typing import Any

from tailrace.cli.capture import add_capture_options
from tailrace.cli.common import Commands, Report, add_command, add_worker_options


def register(commands: Commands) -> None:
    summary = "capture a base and a tuned model, and report what the base model's layers hold"
    parser = add_command(commands, "study", summary, study)
    parser.epilog = "--layers defaults to even:10. --adapter is the tuned model's."
    add = parser.add_argument
    add("base", metavar="BASE", help="a hub name or a folder")
    add("tuned", metavar="TUNED", help="its tuned version")
    add("data", metavar="DATA", help="a file, a folder, mmlu, truthfulqa or facts")
    _add_shared(parser, "MODEL")
    add("--base-revision", metavar="REVISION", help="a branch, tag or commit on the hub")
    add("--tuned-revision", metavar="REVISION", help="the same for the tuned model")
    add("--tuned-lens", metavar="TEXT", help="also train a tuned lens for each model, on this data")
    add("--lens-sample", type=int, metavar="N", help="use N items of that text")
    add("--workers", type=int, metavar="N", help="run the readouts as N Ray tasks at a time")
    add_capture_options(parser)

    parser = add_command(commands, "compare", "the same report, from two stores", compare)
    add = parser.add_argument
    add("base", metavar="BASE_STORE", help="from capture, with the last layer")
    add("tuned", metavar="TUNED_STORE", help="of the same items")
    _add_shared(parser, "STORE")
    add("--layers", help="even:10, 3,7,11 or 4-8 (default: all that are stored)")
    add("--lenses", nargs="+", metavar="PATH", help="a tuned lens for each store, base first")
    add("--results", metavar="FOLDER", help="save the readouts here, not in the stores")
    add_worker_options(parser)

    summary = "rebuild a study's numbers and page from its predictions; several make one report"
    add = add_command(commands, "report", summary, report).add_argument
    add("predictions", nargs="+", metavar="STUDY", help="its folder, or its predictions.parquet")
    add("--out", metavar="FOLDER", help="default: the study's own folder")
    add("--overwrite", action="store_true", help="replace another study's report there")


def _add_shared(parser: argparse.ArgumentParser, kind: str) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", help="the folder for the report; a rerun resumes")
    names = (f"BASE_{kind}", f"TUNED_{kind}")
    add("--pair", action="append", nargs=2, metavar=names, help="a further pair; may be repeated")
    add("--group", metavar="COLUMN", help="keep items with the same value in one fold")
    add("--overwrite", action="store_true", help="replace another study's report in OUT")


def study(base: str, tuned: str, pair: Sequence[list[str]] = (), **options: Any) -> Report:
    from tailrace.jobs.data.files import find_data

    find_data(options["data"])  # a slip here should not wait for torch to be imported
    from tailrace.jobs.papers.unlocked import study as job

    bases, tuneds = zip([base, tuned], *pair, strict=True)
    return job.study(bases, tuneds, **options).report()


def compare(base: str, tuned: str, pair: Sequence[list[str]] = (), **options: Any) -> Report:
    from tailrace.jobs.papers.unlocked import compare as job

    bases, tuneds = zip([base, tuned], *pair, strict=True)
    return job.compare(bases, tuneds, **options).report()


def report(**options: Any) -> Report:
    from tailrace.jobs.papers.unlocked import report as job

    return job.report(**options).report()
