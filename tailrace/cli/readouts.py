"""`lens`, `probe`, `apply-probe` and `train-lens`: commands that read a store and load no model."""

import argparse
from typing import Any

from tailrace.cli.common import Commands, Report, add_command, add_worker_options


def register(commands: Commands) -> None:
    parser = _add(commands, "lens", "which answer each layer favours", lens)
    add = parser.add_argument
    add("--tokens", nargs="+", metavar="TEXT", help="compare these tokens, as in ' yes' ' no'")
    add("--token-ids", dest="tokens", nargs="+", type=int, metavar="ID", help="or these ids")
    add("--label", metavar="COLUMN", help="the column that names the right one of those tokens")
    add("--tuned", metavar="PATH", help="a tuned lens, or the store that train-lens was given")
    add("--model", help="the store's model, if it has moved")

    parser = _add(commands, "probe", "how well a linear probe reads a label at each layer", probe)
    add = parser.add_argument
    add("--label", metavar="COLUMN", help="what to predict (default: the right answer)")
    add("--task", choices=["classify", "regress"], help="default: by the label's values")
    add("--positive", metavar="CLASS", help="which of two classes is to be detected")
    add("--group", metavar="COLUMN", help="keep items with the same value in one fold")
    add("--pool", choices=["last", "mean", "none"], help="of an item's tokens; none fits on each")
    add("--pca", type=int, metavar="N", help="components to keep, or 0 for no PCA (default: 256)")
    add("-C", type=float, help="the inverse of the L2 penalty (default: 1)")
    add("--folds", type=int, metavar="N", help="default: 5")
    add("--seed", type=int, metavar="N", help="for the folds (default: 42)")
    add("--shuffled", action="store_true", help="also fit a control on shuffled labels")
    _add_features(parser)
    add("--test", metavar="STORE", help="fit on all of STORE, and score this other store")
    add("--other-weights", action="store_true", help="allow a test store from another model")
    add("--save", metavar="FILE", help="save the best layer's probe, fitted on all of STORE")

    parser = add_command(commands, "apply-probe", "score a store with a saved probe", apply_probe)
    parser.add_argument("path", metavar="PROBE", help="a file from probe --save")
    parser.add_argument("--other-weights", action="store_true", help="allow another model's store")
    _add_features(parser)
    _add_store(parser)

    summary = "train a tuned lens on an all-token store of plain text"
    add = _add(commands, "train-lens", summary, train_lens).add_argument
    add("--steps", type=int, metavar="N", help="of 256 tokens each, for a layer (default: 100)")
    add("--learning-rate", type=float, metavar="RATE", help="default: 0.2")
    add("--vocabulary", type=int, metavar="N", help="tokens sampled for a step (default: 2048)")
    add("--held-out-rows", type=int, metavar="N", help="tokens to score on (default: 1024)")
    add("--seed", type=int, metavar="N", help="default: 42")
    add("--model", help="the store's model, if it has moved")


def _add(commands: Commands, name: str, summary: str, run: Any) -> argparse.ArgumentParser:
    parser = add_command(commands, name, summary, run)
    _add_store(parser)
    parser.add_argument("--layers", help="even:10, 3,7,11 or 4-8 (default: all that are stored)")
    return parser


def _add_features(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--features", action="store_true", help="read the features that `sae encode` stored")
    add(
        "--saes", dest="features", metavar="DIR", help="the same, naming whose if there are several"
    )


def _add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE", help="a folder or s3://…, from capture")
    parser.add_argument("--out", metavar="FOLDER", help="save here, not in the store's results/")
    add_worker_options(parser)


def lens(**options: Any) -> Report:
    from tailrace.jobs.lens import logit_lens as job

    return job.lens(**options).report()


def probe(save: str | None = None, **options: Any) -> Report:
    from tailrace.jobs.probe import job

    result = job.probe(**options)
    if save is None:
        return result.report()
    fitted = result.probe()
    fitted.save(save)
    return result.report() | {"saved": save, "saved_layer": fitted.layer}


def apply_probe(path: str, **options: Any) -> Report:
    from tailrace.jobs.probe.direction import load_probe

    return load_probe(path).apply(**options).report()


def train_lens(**options: Any) -> Report:
    from tailrace.jobs.lens import tuned_lens as job

    return job.train_lens(**options).report()
