"""The command `capture`."""

from pathlib import Path

from tailrace.cli.command import Command, Flag, Report, Typed
from tailrace.cli.stores import info
from tailrace.jobs.capture.settings import CaptureSettings


def capture(typed: Typed) -> Report:
    from tailrace.jobs.data.files import find_data

    names = typed["data"]  # several, if the shell has expanded a pattern
    for name in names:
        find_data(name)  # a slip here should not wait for torch to be imported
    from tailrace.jobs.reduce import job

    data = names[0] if len(names) == 1 else list(map(Path, names))
    return info({"path": job.capture(**{**typed, "data": data}).path})


COMMANDS = [
    Command(
        name="capture",
        summary="run a model over data, into a store",
        run=capture,
        settings=[CaptureSettings],
        flags={
            "data": Flag(type=list[str]),
            "path": Flag(metavar="STORE"),
            "saes": Flag(repeat=True),
            "probes": Flag(repeat=True),
        },
    )
]
