"""A sweep over layers × positions on GPT-2's indirect-object task, against TransformerLens's."""

import argparse

import torch

import tailrace
from benchmarks.timing import print_race, race
from tests.causal.ioi import ioi_pairs, lens_sweep, load_lens


def main(count, rounds):
    model, lens, rows = tailrace.load("gpt2", device="cpu"), load_lens(), ioi_pairs(count)
    # The prompts first differ at position 10, and Tailrace runs no patch before that. These differ
    # from their second token, so nearly every patch is run.
    early = [row | {"corrupted": row["corrupted"].replace("When", "After")} for row in rows]
    grids = {}

    def ours(pairs, method="exact"):
        summary = tailrace.patch(model, pairs=pairs, layers="0-11", method=method).summary
        return torch.tensor(summary["effect"].to_pylist()).view(12, -1)

    ours(rows[:1], "gradient")  # reads the embedding and the head
    contenders = {
        "tailrace": lambda: ours(rows),
        "TransformerLens, the pairs in one batch": lambda: lens_sweep(lens, rows),
        "tailrace, prompts that differ from the start": lambda: ours(early),
        "tailrace, attribution patching": lambda: ours(rows, "gradient"),
    }
    keep = {name: lambda n=name, f=fn: grids.update({n: f()}) for name, fn in contenders.items()}
    times = race(keep, rounds)
    found, expected, *_ = grids.values()
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
    print_race(f"{count} pairs, 12 layers × {found.shape[1]} positions", times)
    print(f"  The maps differ by at most {(found - expected).abs().max():.1e}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
