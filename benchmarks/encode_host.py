"""The host's side of `sae encode`, with a kernel that costs nothing, against reading the store.

    python -m benchmarks.encode_host [--gb 6.5] [--k 64]

All that a GPU would do is replaced by one result, made beforehand. What is left is what would keep
a GPU waiting: reading, committing the codes, and adding up. Each pass starts with a cold cache.
"""

import argparse
import os
import shutil
import tempfile
from collections import deque
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from scipy import sparse

import tailrace
from benchmarks.store_passes import build, drop_cache, raw_pass
from benchmarks.timing import race
from tailrace.jobs.sae.quality import Firing, Measured, Variance
from tailrace.store.zarr.batches import read_ahead

D_MODEL, N_LATENTS, MOST_ROWS = 4096, 65_536, 1 << 14


def free_kernel(k):
    rng, width = np.random.default_rng(0), N_LATENTS // k
    latents = (rng.integers(width, size=(MOST_ROWS, k)) + np.arange(k) * width).astype(np.int32)
    values, starts = rng.random(latents.size, np.float32), np.arange(MOST_ROWS + 1, dtype=np.int32)
    sums = Variance(1, 1.0, 9e9, rng.normal(size=D_MODEL))
    firing = Firing.never(N_LATENTS)
    firing.add(torch.tensor(latents.ravel()).long(), torch.tensor(values))

    def measure(sae, x, first):
        n = len(x)
        parts = values[: n * k], latents.ravel()[: n * k], starts[: n + 1] * k
        return Measured(sparse.csr_array(parts, (n, N_LATENTS)), sums, sums, firing)

    return measure


class Weightless(tailrace.SAE):
    """It claims the real size, and has no weights to load or hash."""

    d_model, n_latents, encoder = D_MODEL, N_LATENTS, None


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--gb", type=float, default=6.5)
    parser.add_argument("--k", type=int, default=64)
    options = parser.parse_args()
    one = torch.ones(1, 1)
    sae = Weightless(W_enc=one, W_dec=one, b_enc=one[0], b_dec=one[0], layer=0)
    with tempfile.TemporaryDirectory() as folder:
        store = build(f"{folder}/store", options.gb, D_MODEL)
        paths = sorted(Path(store.path).glob("activations.zarr/resid/0/c.*"))
        parts = [store.shard_range(shard) for shard in range(store.n_shards)]

        def encode():
            tailrace.encode_sae(store, sae, device="cpu", out=f"{folder}/codes")
            shutil.rmtree(f"{folder}/codes")

        passes = {
            "raw files": lambda: sum(raw_pass(paths, os.O_RDONLY | os.O_DIRECT)),
            "store, with checksums": lambda: deque(read_ahead(store.array(0), parts), 0),
            "sae encode": encode,
        }
        cold = {name: lambda run=run: (drop_cache(paths), run()) for name, run in passes.items()}
        with patch("tailrace.jobs.sae.encode.measure", free_kernel(options.k)):
            times = race(cold)
    for name, time in times.items():
        share = time / times["sae encode"]
        print(f"{name:<24}{store.n_rows / time:>10,.0f} rows/s; encoding reaches {share:.0%}")


if __name__ == "__main__":
    main()
