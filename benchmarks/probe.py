"""`probe` against the scikit-learn pipeline in a loop: python -m benchmarks.probe"""

import argparse
import itertools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed, parallel_config
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import tailrace
from benchmarks.timing import print_race, race
from tests.readouts.planted import at, exact_pipeline, plant, residuals

FOLDS = StratifiedKFold(5, shuffle=True, random_state=42)


def plain(x, y):
    """As people write it. At this size scikit-learn's PCA is a randomised approximation."""
    steps = StandardScaler(), PCA(256, random_state=42), LogisticRegression(max_iter=1000)
    with warnings.catch_warnings(action="ignore"):
        return cross_val_predict(make_pipeline(*steps), x, y, cv=FOLDS)


def main():
    parser = argparse.ArgumentParser()
    for name, default in (("items", 2000), ("width", 4096), ("layers", 10), ("rounds", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--check", type=int, default=1, help="layers to check, slowly, in float64")
    parser.add_argument("--every", type=int, default=1, help="time the slowest on every Nth layer")
    args = parser.parse_args()
    y = np.random.default_rng(0).integers(4, size=args.items)
    layers = {
        layer: residuals(y, args.width, signal=0.6 * layer / args.layers, seed=layer)
        for layer in range(1, args.layers + 1)
    }
    cores = torch.get_num_threads()

    def one_thread():
        with threadpool_limits(1):
            return [plain(x, y) for x in layers.values()]

    def side_by_side():
        with parallel_config("loky", inner_max_num_threads=1):
            return Parallel(cores)(delayed(plain)(x, y) for x in layers.values())

    with tempfile.TemporaryDirectory() as folder:
        store, fresh = plant(Path(folder, "store"), layers, label=y), itertools.count()

        def ours(layers=None):  # a new folder each time, so that nothing is reused
            return tailrace.probe(store.path, layers=layers, out=f"{folder}/{next(fresh)}")

        for layer in list(layers)[::-1][: args.check]:
            exact = cross_val_predict(exact_pipeline(), layers[layer].astype(float), y, cv=FOLDS)
            same = (at(ours([layer]), layer, "prediction") == exact).mean()
            with threadpool_limits(1):
                rough = (plain(layers[layer], y) == exact).mean()
            print(f"layer {layer}: as the exact pipeline: tailrace {same:.2%}, plain {rough:.2%}")
            assert same >= 0.999, "they may differ only at near-ties"
        with parallel_config("loky", inner_max_num_threads=1):  # start its processes beforehand
            Parallel(cores)(delayed(plain)(layers[1][:400, :300], y[:400]) for _ in range(cores))
        some = list(layers.values())[:: args.every]
        loop = f"scikit-learn loop (from {len(some)} layers)"
        contenders = {
            "tailrace": ours,
            loop: lambda: [plain(x, y) for x in some],
            "scikit-learn loop, one BLAS thread": one_thread,
            "the same, layers side by side": side_by_side,
        }
        title = f"Probe, {args.items:,} × {args.width:,} × {args.layers} layers, {cores} cores"
        times = race(contenders, args.rounds)
        print_race(title, times | {loop: times[loop] * len(layers) / len(some)})


if __name__ == "__main__":
    main()
