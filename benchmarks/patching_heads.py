"""GPT-2's 144 heads, together and by position, against TransformerLens and batched plain hooks.

A peer runs one whole pass for each cell, so it is timed on a random sample of the cells, at each
batch size, and its best time per pair is scaled to all of them. Tailrace runs every cell.
"""

import argparse

import numpy as np
import torch

import tailrace
from benchmarks.hooked_gpt2 import HookedGpt2
from benchmarks.timing import print_race, race
from tests.causal.ioi import ioi_pairs, lens_heads, load_lens

BATCHES = (8, 32)


def hooked_heads(hooked):
    zs, plain = hooked.record(hooked.clean)[1], hooked.measure(hooked.corrupted)
    return lambda *cell: hooked.patch_head(zs, *cell) - plain


@torch.no_grad()
def main(count, cells, rounds, from_first_token):
    model, lens, gpt2 = tailrace.load("gpt2", device="cpu"), load_lens(), HookedGpt2.load()
    rows = ioi_pairs(max(count, *BATCHES), from_first_token=from_first_token)
    peers = {("TransformerLens", n): lens_heads(lens, rows[:n]) for n in BATCHES}
    peers |= {("plain hooks", n): hooked_heads(HookedGpt2(*gpt2, rows[:n])) for n in BATCHES}
    tailrace.patch(model, pairs=rows[:1], site="head", blocks=11)  # finishes loading the model
    for positions, shape in (("all", (12, 12)), ("each", (12, 12, 15))):
        sample = np.random.default_rng(0).integers(shape, size=(cells, len(shape))).tolist()
        sample[0], found = [8, 6, 14][: len(shape)], {}  # a cell that has an effect, to compare

        n_pairs = count if positions == "all" else max(1, count // 4)

        def ours(positions=positions, found=found, n_pairs=n_pairs):
            result = tailrace.patch(model, pairs=rows[:n_pairs], site="head", positions=positions)
            found["tailrace"] = result.details["effect"].to_numpy()

        def theirs(name, sample=sample, found=found):
            return lambda: found.update({name: [float(peers[name](*cell)[0]) for cell in sample]})

        times = race({"tailrace": ours} | {name: theirs(name) for name in peers}, rounds)
        effects, per_pair = found["tailrace"].reshape(n_pairs, *shape)[0], {}
        for name, batch in peers:
            np.testing.assert_allclose(
                effects[*np.transpose(sample)], found[name, batch], atol=2e-4
            )
            seconds = times[name, batch] / (batch * cells) * np.prod(shape)
            per_pair[name] = min(seconds, per_pair.get(name, np.inf))
        title = f"Seconds per pair for {' × '.join(map(str, shape))} cells"
        print_race(title, {"tailrace": times["tailrace"] / n_pairs} | per_pair)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=16, help="its pairs; by position, a quarter")
    parser.add_argument("--cells", type=int, default=3, help="how many cells a peer runs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--from-first-token", action="store_true", help="the prompts share nothing")
    main(**vars(parser.parse_args()))
