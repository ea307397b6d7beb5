"""Every command on a small and a large input, and how much of its time is start-up.

python -m benchmarks.commands [WORD…] [--small-only]

The model is two random blocks of width 32, so that Tailrace's own work is most of the time. Each
command runs on the small input as a whole process. It also runs on both inputs in a fork of this
one, which has done the imports as a program or a notebook would have.
"""

import argparse
import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import sklearn.model_selection  # noqa: F401 (imported on first use, which is start-up)
import transformers

import tailrace
from benchmarks.growth_capture import DATA, apart, passages, save_tiny
from benchmarks.timing import seconds
from tailrace.cli.main import main as run_command

HEAVY = ("torch", "transformers", "sklearn", "scipy", "matplotlib", "ray")
TRAINING = ("--latents=256", "--k=8", "--batch=256", "--no-splice")
LARGE = 20  # times the small input


class Inputs:
    """Files and stores of a given size, each made once and in a process of its own."""

    def __init__(self, root):
        self.root, self.model, self.saes = root, root / "tiny", root / "saes"
        apart(save_tiny, self.model)
        apart(quietly, ["sae", "train", self.tokens(60), self.saes, *TRAINING, "--epochs=20"])

    def new(self, suffix=""):
        return Path(tempfile.mkdtemp(dir=self.root), f"out{suffix}")

    def text(self, count):
        path = self.root / f"text{count}.txt"
        path.write_text("\n".join(passages(count, 60)), encoding="utf-8")
        return path

    def tokens(self, count):
        return self._made(f"tokens{count}", "capture", self.model, self.text(count), "--tokens=all")

    def facts(self, count, name="facts"):
        options = f"--sample={count}", "--format=cloze"
        return self._made(f"{name}{count}", "capture", self.model, DATA / "pararel", *options)

    def probe(self):
        if not (path := self.root / "probe.safetensors").exists():
            apart(quietly, ["probe", self.facts(60), "--layers=2", "--save", path])
        return path

    def _made(self, name, *arguments):
        if not (path := self.root / name).exists():
            apart(quietly, [*arguments[:3], path, *arguments[3:]])
        return path


def cases(given):
    """Each command's small size, and a function from a size to its arguments."""
    model, saes, new, facts = given.model, given.saes, given.new, given.facts
    pararel = DATA / "pararel"

    def on_facts(*options):
        return 60, lambda n: [facts(n), *options, "--out", new()]

    def on_pairs(*options):
        return 4, lambda n: [model, "--pairs=ioi", f"--sample={n}", *options]

    return {
        "capture": (60, lambda n: [model, given.text(n), new(), "--tokens=all"]),
        "generate": (8, lambda n: [model, given.text(n), new(), "--max-new-tokens=16"]),
        "plan": (60, lambda n: [model, given.text(n)]),
        "info": (60, lambda n: [given.tokens(n)]),
        "verify": (60, lambda n: [given.tokens(n)]),
        "lens": on_facts(),
        "probe": on_facts(),
        "apply-probe": (60, lambda n: [given.probe(), facts(n), "--out", new()]),
        "pca": (60, lambda n: [given.tokens(n), "2", "--plot", new(".png")]),
        "logit-lens": (8, lambda n: [model, *passages(1, n)]),
        "view": (60, lambda n: [given.tokens(n), "--out", new(".html")]),
        "compare": (60, lambda n: [facts(n), facts(n, "other"), new(), "--results", new()]),
        "sae train": (60, lambda n: [given.tokens(n), new(), *TRAINING, "--epochs=1"]),
        "sae encode": (60, lambda n: [given.tokens(n), saes, "--out", new()]),
        "patch": on_pairs(),
        "attribute": on_pairs(),
        "path-patch": on_pairs(),
        "circuit": on_pairs(),
        "elicit": on_facts("--saes", saes),
        "evaluate": (100, lambda n: [model, pararel, new(), f"--sample={n}", "--saes", saes]),
    }


def quietly(arguments):
    """The seconds that a command takes in this process."""
    with contextlib.redirect_stderr(io.StringIO()) as log, contextlib.redirect_stdout(log):
        statuses = []
        took = seconds(lambda: statuses.append(run_command(list(map(str, arguments)))))
    assert statuses == [0], log.getvalue()
    return took


def as_a_process(arguments):
    """Its seconds, and the large libraries that it imports."""
    command, logs = [sys.executable, "-X", "importtime", "-m", "tailrace", *arguments], []
    run = partial(subprocess.run, command, capture_output=True, text=True, check=True)
    took = seconds(lambda: logs.append(run().stderr))
    return took, [name for name in HEAVY if re.search(rf"\| +{name}$", logs[0], re.MULTILINE)]


def main(root, words, small_only):
    print(f"{'':<13}{'size':>6}{'process':>9}{'warm':>7}{'size':>7}{'warm':>8}  imports")
    for title, (small, arguments) in cases(Inputs(root)).items():
        if words and not any(word in title for word in words):
            continue
        sizes = [small] if small_only else [small, LARGE * small]
        warm = [apart(quietly, [*title.split(), *arguments(size)]) for size in sizes]
        whole, imports = as_a_process([*title.split(), *arguments(small)])
        large = "" if small_only else f"{sizes[1]:>7,}{warm[1]:>8.2f}"
        figures = f"{small:>6}{whole:>9.2f}{warm[0]:>7.2f}{large:>15}"
        print(f"{title:<13}{figures}  {', '.join(imports)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--small-only", action="store_true")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "true"  # no child has used it before it is forked
    _ = transformers.LlamaForCausalLM, transformers.AutoTokenizer, transformers.GPT2Tokenizer
    _ = [getattr(tailrace, name) for name in tailrace.__all__]
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), **vars(options))
