"""The command `capture`."""

from tailrace.cli.command import Command, Flag, Report, Typed
from tailrace.cli.stores import info
from tailrace.jobs.capture.settings import CaptureSettings


def capture(typed: Typed) -> Report:
    from tailrace.jobs.data.files import find_data

    find_data(typed["data"])  # a slip here should not wait for torch to be imported
    from tailrace.jobs.reduce import job

    return info({"path": job.capture(**typed).path})


COMMANDS = [
    Command(
        name="capture",
        summary="run a model over data, into a store",
        run=capture,
        settings=[CaptureSettings],
        flags={"path": Flag(metavar="STORE")},
    )
]
