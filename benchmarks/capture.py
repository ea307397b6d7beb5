"""`tailrace.capture` beside its peers on MMLU: every layer, float32, ours writing its store.

python -m benchmarks.capture [WORK ...] [--items N] [--rounds N] [--peer NAME] [--model NAME]
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import tailrace
from benchmarks import capture_peers
from benchmarks.capture_peers import USUAL
from benchmarks.timing import matmul_rate, print_race, race, seconds
from tailrace.engine.models import projections
from tailrace.jobs.data.items import load_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.kernels import log_probs
from tailrace.kernels.linear import linear
from tests.models import relative_error

MMLU = Path(__file__).parents[2] / "shared" / "data" / "mmlu"
FIVE_SHOT = {"shots": 5, "shots_from": MMLU / "dev"}
WORK = {  # its keywords, and how many items
    "zero-shot": ({}, 40),
    "five-shot": (FIVE_SHOT, 96),
    "five-shot-shuffled": (FIVE_SHOT, 8),
    "cloze": ({"format": "cloze"}, 30),
}


def questions(work, count):
    """The seeded sample. In file order: the run of items that starts at the sample's first."""
    table, _ = load_items(MMLU / "test", DataSettings())
    order = np.random.default_rng(42).permutation(len(table))
    chosen = np.arange(order[0], order[0] + count) if work == "five-shot" else order[:count]
    return table.select(["question", "choices", "answer", "subject"]).take(chosen)


def run_peer(peer, tokenizer, items, cloze):
    """The rows that we store. A peer reads a `cloze` prompt's row from its first candidate."""
    prompts = tokenizer(items["prompt"].to_pylist()).input_ids
    if not cloze:
        return capture_peers.run(peer, prompts, [[len(ids) - 1] for ids in prompts])
    sequences, wanted = [], []
    for item, prompt in zip(items.to_pylist(), prompts, strict=True):
        answered = tokenizer([f"{item['prompt']} {text}" for text in item["choices"]]).input_ids
        wanted += [[len(prompt) - 1] * (i == 0) + [len(ids) - 1] for i, ids in enumerate(answered)]
        sequences += answered
    return capture_peers.run(peer, sequences, wanted)


def benchmark(work, count, rounds, model, peers, folder):
    keywords, data = WORK[work][0], questions(work, count or WORK[work][1])
    items, _ = load_items(data, DataSettings(**keywords))
    values = {}

    def ours():
        model.schedule.planner.cache.clear()
        values["store"] = tailrace.capture(model, data, tempfile.mkdtemp(dir=folder), **keywords)

    def theirs(name):
        return lambda: values.update({name: run_peer(peers[name], model.tokenizer, items, cloze)})

    cloze = keywords.get("format") == "cloze"
    times = race({"tailrace": ours, **{name: theirs(name) for name in peers}}, rounds)
    stored = torch.stack([values["store"].read(layer) for layer in values["store"].layers])
    for name in peers:
        assert relative_error(stored, values[name]) < 1e-4, name
    tokens = sum(map(len, values["store"].tokens["prompt"].to_pylist()))
    print_race(f"{work}: {len(items)} items, {tokens:,} prompt tokens", times)
    return ours


def profile(capture):
    """The share of our time in the weights' matrix multiplies, and their rate."""
    spent = flop = 0

    def timed(x, weight, bias=None):
        nonlocal spent, flop
        start = time.perf_counter()
        y = linear(x, weight, bias)
        spent, flop = spent + time.perf_counter() - start, flop + 2 * x.numel() * len(weight)
        return y

    with patch.object(projections, "linear", timed), patch.object(log_probs, "linear", timed):
        total = seconds(capture)
    rates = f"{flop / spent / 1e9:.0f} of {matmul_rate() / 1e9:.0f} GFLOP/s"
    print(f"  matrix multiplies: {spent / total:.0%} of our time, at {rates}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=list(WORK), help=", ".join(WORK))
    parser.add_argument("--items", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--peer", default="", help="only those with this in their names")
    options = parser.parse_args()
    model, makers = tailrace.load(options.model, device="cpu"), capture_peers.PEERS | USUAL
    peers = {name: make(options.model) for name, make in makers.items() if options.peer in name}
    with tempfile.TemporaryDirectory() as folder:
        tailrace.capture(model, questions("zero-shot", 4), Path(folder, "warm"), format="cloze")
        for peer in peers.values():
            capture_peers.run(peer, [[1] * 256] * 4, [[255]] * 4)
        for work in options.work:
            rivals = {n: peer for n, peer in peers.items() if work == "zero-shot" or n not in USUAL}
            capture = benchmark(work, options.items, options.rounds, model, rivals, folder)
            profile(capture)


if __name__ == "__main__":
    main()
