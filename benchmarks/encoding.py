"""Encoding on the CPU against SAELens, in time and in working memory."""

import os
import tempfile
import tracemalloc
from itertools import accumulate

import torch

import tailrace
from benchmarks.timing import matmul_rate, race

ACTIVE = 64
# architecture, d_model, n_latents, rows
CASES = [
    ("topk", 576, 16_384, 4096),
    ("jumprelu", 576, 16_384, 4096),
    ("standard", 576, 16_384, 4096),
    ("gated", 576, 16_384, 4096),
    ("topk", 2304, 16_384, 4096),
    ("jumprelu", 2304, 16_384, 4096),
    ("topk", 2304, 16_384, 4),
]


def autoencoders(kind, d_model, n_latents):
    """Random weights, with biases that leave about ACTIVE latents a row, as training would."""
    from sae_lens import SAE

    config = {"architecture": kind, "d_in": d_model, "d_sae": n_latents, "k": ACTIVE}
    theirs = SAE.from_dict(config).requires_grad_(False)
    theirs.W_enc.normal_(std=d_model**-0.5)
    edge = float(torch.special.ndtri(torch.tensor(1 - ACTIVE / n_latents)))
    if kind == "jumprelu":
        theirs.threshold.fill_(edge)
    elif kind != "topk":
        (theirs.b_gate if kind == "gated" else theirs.b_enc).fill_(-edge)
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_model(folder)
        return tailrace.load_sae(folder), theirs


def working_bytes(function):
    """The most that torch holds at once during a call, plus the most that NumPy does."""
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        function()
        python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return python + max(accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def compare(kind, d_model, n_latents, rows, rate):
    ours, theirs = autoencoders(kind, d_model, n_latents)
    x, codes = torch.randn(rows, d_model), {}
    calls = {"tailrace": lambda: ours.encode(x), "SAELens": lambda: theirs.encode(x)}
    ours.encode(x[:1])
    memory = {
        name: working_bytes(lambda name=name: codes.update({name: calls[name]()})) for name in calls
    }
    differ = (codes["tailrace"].to_dense() - codes.pop("SAELens")).abs() > 1e-4
    assert differ.sum() <= 1e-4 * ACTIVE * rows  # only at near-ties
    times = race(calls, rounds=3 if rows > 4 else 15)
    print(
        f"{kind:<9}{d_model:>5} × {n_latents:,}, {rows:>5} rows: {times['tailrace']:.4f} s, "
        f"{times['SAELens'] / times['tailrace']:.2f}× SAELens, "
        f"{2 * rows * d_model * n_latents / times['tailrace'] / rate:.0%} of the multiply rate; "
        f"{memory['tailrace'] / 1e6:.1f} MB against {memory['SAELens'] / 1e6:.1f}",
        flush=True,
    )


if __name__ == "__main__":
    os.environ["WANDB_MODE"] = "disabled"
    torch.manual_seed(0)
    limit = matmul_rate()
    print(f"matrix multiply: {limit / 1e9:.0f} GFLOP/s")
    for case in CASES:
        compare(*case, limit)
