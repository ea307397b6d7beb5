"""The command `generate`, which with --steer runs a sweep."""

from typing import TYPE_CHECKING

from tailrace.cli.command import Command, Flag, Report, Typed
from tailrace.jobs.core.settings import options_of
from tailrace.jobs.generate.settings import SteeringSettings, SweepSettings

if TYPE_CHECKING:
    from tailrace.jobs.core.store import Store

_SHOWN_COMPLETIONS = 5
PLOT = "steering.png"


def generate(typed: Typed) -> Report:
    from tailrace.jobs.data.files import find_data

    find_data(typed["data"])  # a slip here should not wait for torch to be imported
    if typed.keys() & {option.name for option in options_of(SteeringSettings)}:
        return _sweep(typed)
    from tailrace.jobs.generate import job

    return _describe(job.generate(**typed))


def _describe(store: "Store") -> Report:
    first = range(min(store.n_items, _SHOWN_COMPLETIONS))
    shown = store.read_items(first, ["input_item", "stop_reason", "completion"]).to_pylist()
    return {
        "path": store.path,
        "completions": store.n_items,
        "new_tokens": store.n_rows,
        "sites": store.sites,
        "first": shown,
    }


def _sweep(typed: Typed) -> Report:
    SweepSettings(**typed)  # as above
    from tailrace.jobs.core.figures import render
    from tailrace.jobs.generate.sweep import steering_sweep
    from tailrace.jobs.report.publish import replace_files

    result = steering_sweep(**typed)
    folder = replace_files(f"{result.path}/results", {PLOT: render(result.plot(), "png")})
    return result.report() | {"plot": f"{folder}/{PLOT}"}


COMMANDS = [
    Command(
        name="generate",
        summary="continue prompts into a store, or sweep a steering direction",
        run=generate,
        settings=[SweepSettings],
        flags={
            "path": Flag(metavar="STORE"),
            "stop": Flag(metavar="TEXT", type=list[str]),
            "steer": Flag(metavar="PATH", type=str),
            "towards": Flag(metavar="CLASS", type=str),
            "strengths": Flag(metavar="LIST", type=str),
        },
    )
]
