"""The command `capture`."""

import argparse

from tailrace.cli.command import Command, Flag, Report, Typed
from tailrace.cli.common import add_model_options
from tailrace.cli.data import add_data_options
from tailrace.cli.stores import info
from tailrace.jobs.capture.settings import CaptureSettings


def add_capture_options(parser: argparse.ArgumentParser) -> None:
    """The keywords of `tailrace.capture`."""
    add = parser.add_argument_group("what to keep").add_argument
    add("--layers", help="all, even:10, 3,7,11 or 4-8")
    add("--tokens", choices=["last", "all", "assistant"], help="default: last")
    add("--pool", choices=["mean"], help="keep one vector for all of those tokens")
    add("--compression", choices=["zstd", "lz4"], help="default: none")
    add_data_options(parser)
    add_model_options(parser)


def capture(typed: Typed) -> Report:
    from tailrace.jobs.data.files import find_data

    find_data(typed["data"])  # a slip here should not wait for torch to be imported
    from tailrace.jobs.capture import job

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
