"""`study`, `compare` and `report`."""

from dataclasses import dataclass

from tailrace.cli.command import Command, Flag, Report, Typed
from tailrace.jobs.papers.unlocked.settings import CompareSettings, ReportSettings, StudySettings


@dataclass(frozen=True, kw_only=True)
class MorePairs:
    """Several pairs in one report."""

    pair: tuple[str, str] | None = None
    """A further pair. It may be repeated."""


def study(typed: Typed) -> Report:
    from tailrace.jobs.data.files import find_data

    find_data(typed["data"])  # a slip here should not wait for torch to be imported
    from tailrace.jobs.papers.unlocked import study as job

    return job.study(**_with_pairs(typed)).report()


def compare(typed: Typed) -> Report:
    from tailrace.jobs.papers.unlocked import compare as job

    return job.compare(**_with_pairs(typed)).report()


def report(typed: Typed) -> Report:
    from tailrace.jobs.papers.unlocked import report as job

    return job.report(**typed).report()


def _with_pairs(typed: Typed) -> Typed:
    """In Python, `base` and `tuned` are lists."""
    pairs = [(typed["base"], typed["tuned"]), *typed.pop("pair", ())]
    bases, tuned = zip(*pairs, strict=True)
    return typed | {"base": bases, "tuned": tuned}


_PAIR = Flag(metavar=("BASE", "TUNED"), repeat=True)

COMMANDS = (
    Command(
        name="study",
        summary="capture a base and a tuned model, and report what the base model's layers hold",
        run=study,
        settings=(StudySettings, MorePairs),
        omit=("revision", "pool"),
        flags={"pair": _PAIR, "tuned_lens": Flag(metavar="TEXT")},
    ),
    Command(
        name="compare",
        summary="the same report, from two stores",
        run=compare,
        settings=(CompareSettings, MorePairs),
        flags={"pair": _PAIR, "lenses": Flag(metavar="PATH"), "results": Flag(metavar="FOLDER")},
    ),
    Command(
        name="report",
        summary="rebuild a study's numbers and page from its predictions; several make one report",
        run=report,
        settings=(ReportSettings,),
        flags={"predictions": Flag(metavar="STUDY", type=list[str]), "out": Flag(metavar="FOLDER")},
    ),
)
