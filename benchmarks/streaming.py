"""Streaming a model of four times the memory limit: its rate, and its peak memory.

python -m benchmarks.streaming [small] [large] [--rounds N]

small: SmolLM2-135M under 128 MiB, a limit that counts the model's tensors only.
large: 1.1 billion random weights under 1 GiB, a limit that counts the whole process.
"""

import argparse
import itertools
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import tailrace
from benchmarks.saved_weights import save_random
from benchmarks.timing import race
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.random_weights import RandomCheckpoint
from tailrace.engine.parallel.memory import Sizes
from tailrace.engine.parallel.placement import parse_bytes
from tests.models import relative_error

SMOL = "HuggingFaceTB/SmolLM2-135M"
LARGE = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 21,
    "num_key_value_heads": 4,
    "vocab_size": 49152,
}


def prompts(count):
    """A number and six random words each, so that shards cost the same."""
    words = ["the", "of", "river", "stone", "was", "north", "nine", "green", "under", "city"]
    rng = np.random.default_rng(0)
    return [f"{number} " + " ".join(rng.choice(words, 6)) for number in rng.permutation(count)]


def peak_bytes(field="VmHWM"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_peak(name, limit, items, path):
    """In a new process: its memory before any weight is read, and at its peak."""
    model = tailrace.load(name, device="cpu", memory=limit)
    tailrace.plan(model, prompts(items))  # which imports and tokenises as a capture does
    before = peak_bytes("VmRSS")
    tailrace.capture(model, prompts(items), path)
    return before, peak_bytes()


def benchmark(name, limit, items, rounds, folder):
    paths, stores = (folder / f"{limit}-{number}" for number in itertools.count()), {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        before, peak = pool.submit(measure_peak, name, limit, items, next(paths)).result()
    models = {m: tailrace.load(name, device="cpu", memory=m) for m in (None, limit)}
    for model in models.values():
        model.residuals(["Warm"])
        _ = model.checkpoint.fingerprints

    def capture(memory):
        stores[memory] = tailrace.capture(models[memory], prompts(items), next(paths))

    times = race({memory: lambda memory=memory: capture(memory) for memory in models}, rounds)
    for layer in stores[None].layers:
        assert relative_error(stores[limit].read(layer), stores[None].read(layer)) < 1e-5
    sizes = Sizes.of(models[None].checkpoint)
    print(
        f"{4 * sizes.weights(range(sizes.depth + 1)) / 1e6:.0f} MB of weights under "
        f"{parse_bytes(limit) / 1e6:.0f} MB, {items} prompts\n"
        f"  {times[limit]:.2f} s streamed, {times[None]:.2f} s in memory: "
        f"{times[None] / times[limit]:.0%} of the rate\n"
        f"  peak {peak / 1e6:.0f} MB, {(peak - before) / 1e6:.0f} MB above the process's own",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["small", "large"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if "small" in options.cases:
            benchmark(SMOL, "128MiB", 1024, options.rounds, Path(temporary))
        if "large" in options.cases:
            large = save_random(RandomCheckpoint("Llama-3-8B", **LARGE), Path(temporary, "large"))
            Checkpoint(SMOL).tokenizer.save_pretrained(large)
            benchmark(large, "1GiB", 192, options.rounds, Path(temporary))
