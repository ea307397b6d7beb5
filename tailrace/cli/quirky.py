"""`quirky`."""

from tailrace.cli.command import Command, Flag, Report, Typed
from tailrace.jobs.papers.mechelk.quirky.settings import QuirkySettings


def quirky(typed: Typed) -> Report:
    from tailrace.jobs.data.files import find_data

    if "data" in typed:
        find_data(typed["data"])  # a mistyped name is refused before the slow imports
    from tailrace.jobs.papers.mechelk.quirky import job

    return job.quirky(**typed).report()


COMMANDS = [
    Command(
        name="quirky",
        summary="train an adapter that answers truthfully in one context and falsely in another",
        run=quirky,
        settings=[QuirkySettings],
        flags={"stop_at": Flag(metavar="SHARE")},
    )
]
