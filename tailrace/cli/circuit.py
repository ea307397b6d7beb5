"""`circuit`, `path-patch`, `attribute` and `ioi`."""

from dataclasses import dataclass

from tailrace.cli.causal import PLOT_FLAG, SavedPlot, report_with_plot, strongest_for_people
from tailrace.cli.command import Command, Flag, Report, Typed
from tailrace.jobs.circuit.settings import CircuitSettings, LogitAttributionSettings, PathSettings
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.papers.ioi_settings import IoiSettings


@dataclass(kw_only=True)
class _SavedGraph(SavedPlot):
    """What else is written."""

    plot_edges: int = 40
    """How many of the strongest edges the plot draws."""


def circuit(typed: Typed) -> Report:
    plot, edges = typed.pop("plot", None), typed.pop("plot_edges", None)
    if edges is not None and (plot is None or edges < 1):
        raise InputError("--plot-edges is 1 or more, and goes with --plot.")
    from tailrace.jobs.circuit import job

    result = job.circuit(**typed)
    return strongest_for_people(report_with_plot(result, plot, *filter(None, [edges])))


def path_patch(typed: Typed) -> Report:
    from tailrace.jobs.circuit import paths

    plot = typed.pop("plot", None)
    return strongest_for_people(report_with_plot(paths.path_patch(**typed), plot))


def logit_attribution(typed: Typed) -> Report:
    from tailrace.jobs.circuit import logits

    plot = typed.pop("plot", None)
    return strongest_for_people(report_with_plot(logits.logit_attribution(**typed), plot))


def ioi(typed: Typed) -> Report:
    from tailrace.jobs.papers import ioi as job

    plot = typed.pop("plot", None)
    return report_with_plot(job.ioi(**typed), plot)


_FLAGS = {"pairs": Flag(metavar="DATA"), "out": Flag(metavar="FOLDER"), **PLOT_FLAG}
_ONE_DEVICE = ("stages", "replicas", "backend", "tensor_parallel", "vllm_options")

COMMANDS = [
    Command(
        name="circuit",
        summary="score every edge between heads and MLPs",
        run=circuit,
        settings=[CircuitSettings, _SavedGraph],
        omit=_ONE_DEVICE,
        flags={"best": Flag(metavar="N"), **_FLAGS},
    ),
    Command(
        name="path-patch",
        summary="patch the paths from each head and MLP to some receivers",
        run=path_patch,
        settings=[PathSettings, SavedPlot],
        omit=_ONE_DEVICE,
        flags={"receivers": Flag(metavar="NAME", type=list[str]), **_FLAGS},
    ),
    Command(
        name="attribute",
        summary="split the logit difference among heads and MLPs",
        run=logit_attribution,
        settings=[LogitAttributionSettings, SavedPlot],
        flags=_FLAGS,
    ),
    Command(
        name="ioi",
        summary="find the heads of the indirect-object circuit",
        run=ioi,
        settings=[IoiSettings, SavedPlot],
        flags=_FLAGS,
    ),
]
