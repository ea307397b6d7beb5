"""What the commands share: declaring one, reading its options and printing its result."""

import argparse
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[Any]
else:
    Commands = Any

Rows: TypeAlias = Sequence[Mapping[str, Any]]
Report: TypeAlias = Mapping[str, Any]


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
    parser.set_defaults(run=run)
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


def show(report: Report, *, as_json: bool) -> None:
    """Print a report: a list of mappings as a table, anything else as a line."""
    if as_json:
        print(json.dumps(_finite(report), default=str))
        return
    for name, value in report.items():
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            _print_table(value)
        elif name == "notes":
            for note in value or ():
                print(_cell(note))
        elif value is not None and value != []:
            print(f"{name.replace('_', ' ')}: {_cell(value)}")


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot drive a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def _print_table(rows: Rows) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD)
    for name, value in rows[0].items():
        justify: Any = "right" if isinstance(value, int | float) else "left"
        table.add_column(Text(printable(name)), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row.values()))
    Console().print(table)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if value == 0 or abs(value) >= 1e-3 else f"{value:.2e}"
    if isinstance(value, list | tuple):
        return ", ".join(map(_cell, value))
    if isinstance(value, Mapping):
        return ", ".join(f"{_cell(key)}={_cell(item)}" for key, item in value.items())
    return "" if value is None else printable(str(value))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
