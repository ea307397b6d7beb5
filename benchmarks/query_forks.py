"""What forks inside a block cost: the host's planning, and the rows that go through blocks.

Each fork replaces one head of GPT-2's size at one position of a 15-token prompt. No weight is run.
"""

import argparse
import time

import numpy as np
import torch

from tailrace.engine.edits import Edit
from tailrace.engine.models.random_weights import RandomCheckpoint
from tailrace.engine.request import Request
from tailrace.engine.tree.batch import Batch
from tailrace.engine.tree.plan import Planner

BLOCKS, HEADS, TOKENS = 12, 12, 15
SIZES = {"num_hidden_layers": BLOCKS, "hidden_size": 768, "intermediate_size": 2048, "head_dim": 64}


def main(forks):
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
    checkpoint = RandomCheckpoint("Llama-3-8B", **SIZES, **heads)
    planner = Planner(checkpoint, torch.float32, batch_rows=1024, cache_rows=0)
    sites, rng = checkpoint.sites.expand("blocks.*.attn.hook_z"), np.random.default_rng(0)
    cells = rng.integers([BLOCKS, HEADS, TOKENS], size=(forks, 3)).tolist()
    ids, value, marks = np.arange(TOKENS), torch.ones(64), [time.process_time()]

    edits = [Edit(site=sites[b], heads=h, positions=p, replace=value) for b, h, p in cells]
    marks.append(time.process_time())
    taps, by_fork = [(fork, -1) for fork in range(forks)], {n: [x] for n, x in enumerate(edits)}
    plan = planner.plan(Request(sequences=[ids] * forks, sites=[BLOCKS], taps=taps, edits=by_fork))
    marks.append(time.process_time())
    for start, stop in zip(plan.cuts, plan.cuts[1:], strict=False):
        Batch(plan, range(start, stop), range(BLOCKS + 1), BLOCKS)
    marks.append(time.process_time())

    for name, seconds in zip(("edits", "plan", "batches"), np.diff(marks), strict=True):
        print(f"  {name:<44}{1e6 * seconds / forks:>8.1f} µs a fork")
    rows = (plan.last_output_layer - plan.fork_layer.clip(0)).clip(0).sum() / forks
    print(f"  {'rows through a block':<44}{rows:>8.1f} a fork, of {BLOCKS * TOKENS} in a pass")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forks", type=int, default=32_491)
    main(**vars(parser.parse_args()))
