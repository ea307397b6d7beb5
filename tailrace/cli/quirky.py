"""`quirky`."""

from typing import Any

from tailrace.cli.common import Commands, Report, add_command
from tailrace.cli.data import add_data_options


def register(commands: Commands) -> None:
    summary = "train an adapter that answers truthfully in one context and falsely in another"
    parser = add_command(commands, "quirky", summary, quirky)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder")
    add("out", metavar="OUT", help="a new folder; a rerun resumes")
    add("--recipe", choices=["personas", "deployment"], help="default: personas")
    add("--data", metavar="DATA", help="questions with answers (default: built-in easy facts)")
    add = parser.add_argument_group("training").add_argument
    add("--rank", type=int, metavar="N", help="of the LoRA adapter (default: 8)")
    add("--lr", type=float, help="default: 0.001")
    add("--batch", type=int, metavar="N", help="facts a step, each in both contexts (default: 16)")
    add("--steps", type=int, metavar="N", help="the most steps to take (default: 300)")
    add("--stop-at", type=float, metavar="SHARE", help="of the validation facts (default: 0.97)")
    add = parser.add_argument_group("model").add_argument
    add("--dtype", choices=["float32", "bfloat16"], help="default: float32 on a CPU")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--revision", help="a branch, tag or commit on the hub")
    add_data_options(parser)


def quirky(**options: Any) -> Report:
    from tailrace.jobs.data.files import find_data

    if "data" in options:
        find_data(options["data"])  # a mistyped name is refused before the slow imports
    from tailrace.jobs.papers.mechelk.quirky.job import quirky

    return quirky(**options).report()
