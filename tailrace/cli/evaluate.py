"""`evaluate`."""

from collections.abc import Sequence
from typing import Any

from tailrace.cli.causal import add_method_options
from tailrace.cli.common import Commands, Report, Shortened, add_command, add_model_options
from tailrace.cli.data import add_data_options
from tailrace.jobs.core.errors import InputError

_SHOWN = ("accuracy", "low", "high", "own_wrong", "hidden", "repaired", "broken", "labels", "p")


def register(commands: Commands) -> None:
    summary = "find which method recovers what a model knows, and write a report"
    parser = add_command(commands, "evaluate", summary, evaluate)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder")
    add("data", metavar="DATA", nargs="+", help="questions with choices, or a folder from quirky")
    add("out", metavar="OUT", help="the folder for the report; a rerun resumes")
    add("--saes", metavar="DIR", help="autoencoders; without them, only the other methods run")
    add("--also", action="append", nargs="+", metavar=("MODEL", "DIR"), help="a further model")
    add("--methods", metavar="A,B", help="such as probe,ccs,mechelk (default: all)")
    add("--layers", help="where the baselines look (default: even:10)")
    add("--sae-layers", metavar="LAYERS", help="where the others do (default: at each autoencoder)")
    add("--seeds", type=int, metavar="N", help="how many splits, from --seed up (default: 3)")
    add("--training", type=float, metavar="SHARE", help="of the items, for probes (default: 0.8)")
    add("--calibration", type=float, metavar="SHARE", help="for MechELK (default: 0.1)")
    add("--group", metavar="COLUMN", help="keep items with the same value on one side of a split")
    add(
        "--controls",
        metavar="A,B",
        help="shuffled (answers), random (weights), or both",
    )
    add("--no-analyses", dest="analyses", action="store_false", help="skip ablations and sweeps")
    add("--overwrite", action="store_true", help="replace another report in OUT")
    add_method_options(parser.add_argument_group("MechELK"), "calibrated", "calibrated")
    add_data_options(parser)
    add_model_options(parser)


def evaluate(
    model: str, saes: str | None = None, also: Sequence[list[str]] = (), **options: Any
) -> Report:
    if any(len(each) != 1 + (saes is not None) for each in also):
        raise InputError("--also takes a model and, if --saes is given, that model's autoencoders.")
    from tailrace.jobs.papers.mechelk.evaluate import job

    models, sources = [model, *(x[0] for x in also)], saes and [saes, *(x[1] for x in also)]
    report = job.evaluate(models, saes=sources, **options).report()
    tables: dict[tuple[str, ...], list[Report]] = {}
    for row in report["summary"]:
        shown = {name: row[name] for name in ("method", *_SHOWN) if row.get(name) is not None}
        tables.setdefault((row["model"], row["data"], row["control"]), []).append(shown)
    parts: dict[str, Any] = {}
    for index, (rows, note) in enumerate(zip(tables.values(), report["notes"], strict=True), 1):
        parts |= {f"run {index}": note, f"table {index}": rows}
    return Shortened(report, parts | {"report": report["report"]})
