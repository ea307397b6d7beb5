"""What the commands share: declaring one, and the options that several take."""

import argparse
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from tailrace.cli.command import Report as Report
from tailrace.cli.command import Shortened as Shortened

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[Any]
else:
    Commands = Any


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[..., Report]
) -> argparse.ArgumentParser:
    """Declare a command. `run` gets the options that were typed as keywords, and returns a report.

    Options that were not typed are left out, so each default is written once, in the job.
    """
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=lambda typed: run(**typed))
    return parser


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """The keywords of `tailrace.load`."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: float32 on a CPU, the checkpoint's on a GPU",
    )
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: every visible GPU)")
    group.add_argument("--revision", help="a branch, tag or commit on the hub")
    group.add_argument("--adapter", help="a LoRA adapter: a folder or a hub name")
    group.add_argument("--stages", type=int, metavar="N", help="split the model over N devices")
    group.add_argument("--replicas", type=int, metavar="N", help="share the work among N copies")
    group.add_argument("--memory", metavar="8GiB", help="the most that one device may hold")
    group.add_argument("--address", metavar="RAY", help="the Ray cluster to run on")
    group.add_argument("--backend", choices=["native", "vllm"], help="default: native")
    group.add_argument(
        "--tensor-parallel", type=int, metavar="N", help="vllm: split each block over N devices"
    )
    group.add_argument(
        "--vllm-options", type=json.loads, metavar="JSON", help='such as {"max_num_seqs": 64}'
    )


def add_worker_options(parser: argparse.ArgumentParser) -> None:
    """Where a job that needs no model runs."""
    group = parser.add_argument_group("workers")
    group.add_argument("--workers", type=int, metavar="N", help="run as N Ray tasks at a time")
    group.add_argument("--address", metavar="RAY", help="the Ray cluster to run on")
