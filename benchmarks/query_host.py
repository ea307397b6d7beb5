"""The host's side of a MechELK query: `tailrace.audit` on a model whose blocks cost nothing.

The model has Llama-3-8B's depth and width, so every vector that the host handles has its real size.
On a GPU each pass is one graph, and the autoencoder is a kernel. Here those cost nothing, and all
the rest is what users run.
"""

import argparse
import statistics
import time
from unittest import mock

import numpy as np
import torch

import tailrace
from tailrace.engine.models.random_weights import RandomCheckpoint
from tailrace.engine.tree.graphs import WARM_PASSES, Graphs, Recording
from tailrace.engine.tree.state import OutputBuffers
from tailrace.jobs.papers.mechelk.bench import random_saes

TARGET_MS = 5
NARROW_BLOCKS = {
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 512,
}


def free_replay(compute):
    results = compute()
    return Recording(results, lambda: results)


def free_top_k(x, encoder):
    return torch.rand(len(x), encoder.k), torch.randint(len(encoder.weight), (len(x), encoder.k))


def host_model(width, graphs):
    """Without graphs, the stage's loop runs too, and its rows are copied by this CPU."""
    checkpoint = RandomCheckpoint("Llama-3-8B", hidden_size=width, **NARROW_BLOCKS)
    model = tailrace.load(checkpoint, device="cpu", dtype="bfloat16")
    stage = model.schedule.stage
    stage.weights.run_block = lambda layer, x, inputs, mixer: x.view_as(x)
    if graphs:
        stage.graphs = Graphs(
            OutputBuffers(checkpoint, stage.layers, stage.device), lambda: free_replay
        )
    return model


@mock.patch("tailrace.jobs.papers.mechelk.selection.top_k", free_top_k)
def milliseconds(model, queries, **options):
    """Of each of some queries with 32 prompt tokens and four choices of 10."""
    saes, rng = random_saes(model, 128, torch.device("cpu")), np.random.default_rng(0)
    times = []
    for _ in range(WARM_PASSES + 4 + queries):
        prompt, choices = rng.integers(512, size=32), list(rng.integers(512, size=(4, 10)))
        start = time.perf_counter()
        audit = tailrace.audit(model, saes, prompt, choices, 0, **options)
        times.append(1e3 * (time.perf_counter() - start))
        assert audit.direction.any()  # or the third pass would have been skipped
    return times[-queries:]


def main(queries):
    torch.set_num_threads(1)
    wide, narrow = host_model(4096, graphs=True), host_model(64, graphs=False)
    cases = {
        "graphs, one layer may be steered": (wide, {"layers": 16}),
        "graphs, any of 32 layers may be steered": (wide, {}),
        "no graphs, 64 wide, one layer": (narrow, {"layers": 16}),
    }
    print(f"The host's median ms for a query. The target with graphs is {TARGET_MS}.")
    for name, (model, options) in cases.items():
        print(f"  {name:<44}{statistics.median(milliseconds(model, queries, **options)):>8.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=200)
    main(**vars(parser.parse_args()))
