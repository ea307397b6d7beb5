"""What must stay quick as a store grows: 1,000 shards, 100,000 shards, and 1,000 segments.

python -m benchmarks.store_scale [--folder KEPT_BETWEEN_RUNS] [--layers 80] [--segments 1000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from unittest import mock

import numpy as np
import pyarrow as pa
import torch

from benchmarks.timing import race
from tailrace.jobs.core.store import Store
from tests.store.making import arguments


def build(path, layers, n_segments, n_shards):
    """`n_shards` of 64 rows in each segment."""
    n_rows = 64 * n_shards
    keywords = arguments(1, 2) | {
        "n_rows": n_rows,
        "rows": pa.table({"item": np.zeros(n_rows, int)}),
    }
    with mock.patch.object(os, "fsync"):  # writing is not what is timed
        store = Store.create(path, **keywords)
        store.add_layers(range(layers))
        for _ in range(len(store.segments), n_segments):
            store.add_segment(**keywords, ended=False)
        for part in store.unchecked_parts():
            for shard, lacking in part.pending().items():
                part.write(shard, dict.fromkeys(lacking, torch.ones(64, 2)))
        store.finish()
    return store


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder")
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--segments", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for n_segments, n_shards in (1, 13), (1, 1250), (options.segments, 1):
            path = f"{options.folder or temporary}/{options.layers}-{n_segments}-{n_shards}"
            store = build(path, options.layers, n_segments, n_shards)
            info = [sys.executable, "-m", "tailrace", "info", path]
            steps = {
                "tailrace info": partial(subprocess.run, info, check=True, capture_output=True),
                "pending": store.pending,
                "open, read a row": lambda path=path: Store(path).read(0, [500]),
            }
            times = ", ".join(f"{name} {1e3 * t:.1f} ms" for name, t in race(steps).items())
            size = f"{store.n_shards * options.layers:>7,} shards in {n_segments:>5,} segments"
            print(f"{size}: {times}")


if __name__ == "__main__":
    main()
