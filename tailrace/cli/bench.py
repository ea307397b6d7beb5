"""`bench query`."""

from tailrace.cli.command import Command, Report, Typed
from tailrace.jobs.papers.mechelk.bench_settings import BenchQuerySettings


def bench_query(typed: Typed) -> Report:
    from tailrace.jobs.papers.mechelk import bench

    return bench.bench_query(**typed)


COMMANDS = [
    Command(
        name="bench query",
        summary="time a MechELK query",
        run=bench_query,
        settings=[BenchQuerySettings],
        omit=["layers", "n_layers"],
    )
]
