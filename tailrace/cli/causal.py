"""`patch`, `audit`, `elicit` and `bench query`."""

import argparse
from pathlib import Path
from typing import Any

from tailrace.cli.common import Commands, Report, add_command, add_model_options
from tailrace.jobs.core.errors import InputError

_LAYERS = "even:10, 3,7,11 or 4-8"


def register(commands: Commands) -> None:
    _register_patch(commands)
    _register_audit(commands)
    _register_elicit(commands)
    _register_bench(commands)


def _register_patch(commands: Commands) -> None:
    parser = add_command(commands, "patch", "sweep activation patching over layers", patch)
    add = parser.add_argument
    add("source", metavar="STORE", help="a store; or with --pairs, a model")
    add("--donor", metavar="COLUMN", help="patch each position from the prompt in this column")
    add("--pairs", metavar="DATA", help="a file with clean, corrupted, answer and perhaps wrong")
    add("--positions", help="all (default), last or 3,4; from the end: --positions=-2,-1")
    add("--layers", help=f"{_LAYERS} (default: all)")
    add("--method", choices=["exact", "gradient"], help="gradient is a quick first-order estimate")
    add("--no-upcast", dest="upcast", action="store_false", help="leave pairs in half precision")
    _add_plot(parser)
    _add_store_options(parser)


def _register_audit(commands: Commands) -> None:
    parser = add_command(commands, "audit", "run MechELK on one question and a decoy", audit)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder")
    add("prompt", metavar="PROMPT", help="used as typed")
    add("choices", metavar="CHOICE", nargs="+", help="each follows the prompt after a space")
    add("--answer", required=True, help="the choice to audit: its text, or its index from 0")
    add("--decoy", help="a wrong choice to compare with (default: the least likely)")
    add("--chat", action="store_true", help="put the prompt in the model's chat template")
    _add_plot(parser)
    _add_method(parser, "0", "1")
    add_model_options(parser)


def _register_elicit(commands: Commands) -> None:
    parser = add_command(commands, "elicit", "run MechELK on a store's questions", elicit)
    add = parser.add_argument
    add("store", metavar="STORE", help="a capture of questions with choices")
    add("--mode", choices=["blind", "audit"], help="blind (default) never reads a test answer")
    add("--calibration", type=float, metavar="SHARE", help="of the items (default: 0.1)")
    add("--seed", type=int, metavar="N", help="for the split and the decoys (default: 42)")
    add("--signals", help="what the blind rule may use (default: own,audit,features)")
    _add_plot(parser)
    _add_method(parser, "calibrated", "calibrated")
    _add_store_options(parser)


def _register_bench(commands: Commands) -> None:
    summary = "time Tailrace on this machine"
    bench = commands.add_parser("bench", help=summary, description=summary)
    kinds = bench.add_subparsers(required=True, metavar="WORK")
    parser = add_command(kinds, "query", "time a MechELK query", bench_query)
    add = parser.add_argument
    shapes = "for random weights, Llama-3-8B, Mistral-7B or Llama-3-70B"
    add("model", metavar="MODEL", help=f"a hub name or a folder; or {shapes}")
    for name, text in {
        "prompt-tokens": "default: 32",
        "answer-tokens": "default: 10",
        "choices": "default: 4",
        "latents": "of each random autoencoder (default: 16 × d_model)",
        "layer": "where ℓ* is held (default: half way)",
        "k": "candidate features (default: 20)",
        "queries": "how many to time (default: 200 on a GPU, 10 on a CPU)",
        "batch": "queries at once, for the rate (default: 64 on a GPU, 4 on a CPU)",
    }.items():
        add(f"--{name}", type=int, metavar="N", help=text)
    add("--cks", choices=["exact", "central"], help="default: exact")
    add("--no-baseline", dest="baseline", action="store_false", help="skip Algorithm 1 as printed")
    add_model_options(parser)


def _add_method(parser: argparse.ArgumentParser, threshold: str, strength: str) -> None:
    group = parser.add_argument_group("MechELK")
    add = group.add_argument
    add("--saes", required=True, metavar="DIR", help="autoencoders: a folder or a hub name")
    add("--layers", help=f"where to look: {_LAYERS} (default: wherever there is an autoencoder)")
    add_method_options(group, threshold, strength)


def add_method_options(group: "argparse._ArgumentGroup", threshold: str, strength: str) -> None:
    """The settings of a MechELK query. `threshold` and `strength` name their defaults."""
    add = group.add_argument
    add("--preset", choices=["paper"], help="the paper's constants, under any given here")
    add("--n-layers", type=int, metavar="N", help="steer the best N layers at once (default: 1)")
    add("-k", "--k", type=int, metavar="N", help="candidate features (default: 20)")
    add("--cks", choices=["exact", "central"], help="default: exact")
    add("--metric", choices=["logprob", "prob", "choice"], help="default: logprob")
    add("--epsilon", type=float, help="the central difference's step (default: 0.1)")
    add("--threshold", type=float, help=f"the CKS that verifies a feature (default: {threshold})")
    add("--strength", type=float, help=f"of the steering (default: {strength})")
    add("--scale", choices=["norm", "raw"], help="norm (default): strength × the residual's length")


def _add_store_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="default: the one that the store names")
    parser.add_argument("--out", metavar="FOLDER", help="save here, not in the store's results/")
    add_model_options(parser)


def _add_plot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=_new_figure, metavar="FILE", help="a .png, .svg or .pdf")


def _new_figure(text: str) -> Path:
    path = Path(text)
    if path.suffix not in (".png", ".svg", ".pdf") or path.exists() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError("name a new .png, .svg or .pdf in a folder that exists")
    return path


def _report(result: Any, plot: Path | None) -> Report:
    if plot is not None:
        from tailrace.jobs.core.figures import render

        plot.write_bytes(render(result.plot(), plot.suffix[1:]))
    return {**result.report(), "plot": plot}


def patch(plot: Path | None = None, **options: Any) -> Report:
    from tailrace.jobs.patching import job

    return _report(job.patch(**options), plot)


def audit(plot: Path | None = None, **options: Any) -> Report:
    from tailrace.jobs.papers.mechelk import audit as job

    choices = options["choices"]
    for name in ("answer", "decoy"):
        if (text := options.get(name, "")).isdecimal():
            if text not in choices:
                options[name] = int(text)
            elif int(text) < len(choices) and choices[int(text)] != text:
                raise InputError(
                    f"--{name} {text} is one choice's text and another's index. "
                    f"For the text, type ' {text}', with a space."
                )
    return _report(job.audit(**options), plot)


def elicit(plot: Path | None = None, **options: Any) -> Report:
    from tailrace.jobs.papers.mechelk import elicit as job

    return _report(job.elicit(**options), plot)


def bench_query(**options: Any) -> Report:
    from tailrace.jobs.papers.mechelk import bench

    return bench.bench_query(**options)
