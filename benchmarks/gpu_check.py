"""Check and time Tailrace on a GPU, in parts of under eight minutes, the most valuable first.

python -m benchmarks.gpu_check [PART ...] [--out DIR] [--folder DIR] [--device cuda:N] [--toy]

It installs nothing and needs no network. Each part runs in a process of its own, on random weights,
and saves each figure to DIR/PART.json as soon as it has it. A part that lacks a package is skipped,
and the wheels to bring are printed.
"""

import argparse
import importlib
import os
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
LIMIT_S = 470


class Part(NamedTuple):
    function: str  # module:name in this folder. It takes a `GpuRun`
    summary: str
    needs: tuple[str, ...] = ()  # modules beyond torch, Triton, CuPy and transformers


STORE = ("pyarrow", "google_crc32c")
PYTEST = ("pytest", "hypothesis")
PARTS = {
    "doctor": Part("gpu_jobs:doctor", "each kernel against its reference, and the device's limits"),
    "engine": Part("gpu_capture:engine", "MMLU with no store, beside hand-tuned transformers"),
    "capture": Part("gpu_capture:cold", "MMLU at every layer, cold, into a real store", STORE),
    "query": Part("gpu_jobs:query", "a MechELK query", ("pyarrow", "scipy")),
    "generate": Part("gpu_generate:part", "generation, beside transformers and any vLLM"),
    "engine-tests": Part("gpu_tests:engine", "the engine's GPU tests", PYTEST),
    "tokens": Part("gpu_capture:every_token", "every token, at one layer and at all", STORE),
    "sae-encode": Part("gpu_encoding:whole_job", "`sae encode` on a real store", (*STORE, "scipy")),
    "kernel-tests": Part("gpu_tests:kernels", "the kernels' GPU tests", PYTEST),
    "job-tests": Part("gpu_tests:jobs", "every job's GPU tests", PYTEST + STORE),
    "encoder": Part("gpu_encoding:kernel", "the encoder's kernel, beside addmm and topk"),
    "options": Part("gpu_options:kernel", "option projection, beside its compiled reference"),
    "probe": Part("gpu_probe:part", "the logistic and attention probes, beside the CPU"),
    "streaming": Part("gpu_streaming:part", "Llama-3-70B's blocks, streamed from files"),
    "tiles": Part("gpu_encoding:tiles", "other tile sizes for the encoder's kernel"),
}
# Every part runs without these, but on slower paths than users get.
SPEEDUPS = ("liger_kernel", "cupy")
WHEELS = {"google_crc32c": "google-crc32c", "liger_kernel": "liger-kernel", "cupy": "cupy-cuda13x"}


def missing(modules):
    return [module for module in modules if find_spec(module) is None]


def run_here(name, out, folder, device, toy):
    """One part, in this process. `folder` takes its stores and weights."""
    from benchmarks.gpu_run import GpuRun

    module, function = PARTS[name].function.split(":")
    run = GpuRun(name, out / f"{name}.json", folder, device, toy)
    getattr(importlib.import_module(f"benchmarks.{module}"), function)(run)
    run.finish()


def run_apart(name, options):
    """One part in a new process, so that it starts cold and a crash costs no other part."""
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        arguments = [name, "--out", options.out, "--folder", folder, "--device", options.device]
        command = [sys.executable, "-m", "benchmarks.gpu_check", "--here", *arguments]
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        command += ["--toy"] if options.toy else []
        with subprocess.Popen(command, cwd=ROOT, env=offline, start_new_session=True) as child:
            try:
                return "failed" if child.wait(options.limit) else "done"
            except subprocess.TimeoutExpired:
                return "out of time"
            finally:
                if child.poll() is None:  # with any workers that it has started
                    os.killpg(child.pid, signal.SIGKILL)


def print_wheels(modules):
    lacking = sorted(WHEELS.get(module, module) for module in set(missing(modules)))
    whole = [wheel for wheel in lacking if wheel != "liger-kernel"]
    if not lacking:
        return
    print(f"\nWheels to bring: {' '.join(lacking)}")
    print(f"On a like machine that has a network and Python {sys.version.split()[0]}:")
    if whole:
        print(f"  pip download --dest wheels {' '.join(whole)}")
    if whole != lacking:  # it would bring another torch
        print("  pip download --dest wheels --no-deps liger-kernel")
    print(
        f"Then here:\n  pip install --no-index --find-links wheels {' '.join(lacking)}", flush=True
    )


def parse(argv):
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:<14}{p.summary}" for name, p in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    folder = lambda text: Path(text).resolve()  # noqa: E731
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all, in this order")
    parser.add_argument("--out", type=folder, default="runs/gpu-check", help="for the figures")
    parser.add_argument(
        "--folder", type=folder, help="on the disk to use; by default the temporary"
    )
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--limit", type=float, default=LIMIT_S, help="seconds for each part")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from {', '.join(PARTS)}")
    return options


def main(argv=None):
    options = parse(argv)
    names = options.parts or list(PARTS)
    if options.here:
        run_here(*names, options.out, options.folder, options.device, options.toy)
        return 0
    wanted = [*SPEEDUPS, *(module for name in names for module in PARTS[name].needs)]
    print_wheels(wanted)
    import torch

    if not torch.cuda.is_available():
        print("torch sees no CUDA device. `tailrace doctor` checks a CPU.")
        return 1
    outcomes = {}
    for name in names:
        print(f"\n== {name}: {PARTS[name].summary}", flush=True)
        lacking = ", ".join(missing(PARTS[name].needs))
        outcomes[name] = f"skipped: needs {lacking}" if lacking else run_apart(name, options)
    print(f"\nThe figures are in {options.out}")
    print("\n".join(f"  {name:<14}{outcome}" for name, outcome in outcomes.items()))
    print_wheels(wanted)
    return 1 if {"failed", "out of time"} & set(outcomes.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
