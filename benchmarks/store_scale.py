"""What must stay quick as a store grows: 1,000 shards against 100,000.

python -m benchmarks.store_scale [--folder KEPT_BETWEEN_RUNS]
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

LAYERS = 80


def build(path, n_shards):
    n_rows = 64 * n_shards
    keywords = arguments(1, 2) | {"n_rows": n_rows, "rows": pa.table({"item": np.arange(n_rows)})}
    store = Store.create(path, **keywords)
    store.add_layers(range(LAYERS))
    with mock.patch.object(os, "fsync"):  # writing is not what is timed
        for shard, layers in store.pending().items():
            store.write(shard, dict.fromkeys(layers, torch.ones(64, 2)))
    return store


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for n_shards in 13, 1250:
            store = build(f"{options.folder or temporary}/{n_shards}", n_shards)
            info = [sys.executable, "-m", "tailrace", "info", store.path]
            steps = {
                "tailrace info": partial(subprocess.run, info, check=True, capture_output=True),
                "pending": store.pending,
                "open, read a row": lambda store=store: Store(store.path).read(7, [500]),
            }
            times = ", ".join(f"{name} {1e3 * t:.1f} ms" for name, t in race(steps).items())
            print(f"{n_shards * LAYERS:>7,} shards: {times}")


if __name__ == "__main__":
    main()
