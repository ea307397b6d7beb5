"""`probe` against scikit-learn's pipeline at its best, with layers side by side.

python -m benchmarks.probe [ITEMSxWIDTHxLAYERS ...] [--classes K] [--store STORE ...]

scikit-learn gets float32 vectors that are already in memory, a warm process for each core with one
BLAS thread, and the solvers that are fastest on one fold of each input. Tailrace also reads the
store, saves its predictions and bootstraps them.
"""

import argparse
import itertools
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed, parallel_config
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import tailrace
from benchmarks.timing import print_race, race, seconds
from tests.readouts.planted import at, exact_pipeline, plant, residuals

SHAPES = ["2000x4096x4", "500x2048x8", "200x768x12", "2000x576x8", "20000x768x2"]
COMPONENTS = 256
PEER = "scikit-learn"


def n_components(x):
    """Tailrace keeps all the components of a fold that has fewer, which is the same as no PCA."""
    return COMPONENTS if min(len(x) * 4 // 5 - 1, x.shape[1]) > COMPONENTS else None


def steps(x, svd_solver, solver):
    """Its default solvers are "auto" and "lbfgs"."""
    pca = PCA(n_components(x), copy=False, svd_solver=svd_solver, random_state=42)
    regression = LogisticRegression(solver=solver, max_iter=1000)
    return [
        StandardScaler(copy=False),
        *([pca] if svd_solver and n_components(x) else []),
        regression,
    ]


def fastest_solvers(x, y):
    """Of PCA and of the regression. The randomised PCA is an approximation, and is allowed."""
    n, width = x.shape
    svd_solvers = ["randomized"] if n_components(x) else [None]
    svd_solvers += ["covariance_eigh"] if n_components(x) and width <= min(n, 2048) else []
    svd_solvers += (
        ["full"] if n_components(x) and min(n, width) < 3 * COMPONENTS and n < width else []
    )
    training = np.arange(n) % 5 > 0

    def reduce(svd_solver):
        return make_pipeline(*steps(x, svd_solver, "lbfgs")[:-1]).fit_transform(x[training])

    def regress(solver):
        return steps(x, None, solver)[-1].fit(reduced, y[training])

    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        svd_solver = min(svd_solvers, key=lambda name: seconds(partial(reduce, name)))
        reduced = reduce(svd_solver)
        solvers = ["lbfgs", "newton-cg"] + ["newton-cholesky"] * (reduced.shape[1] <= COMPONENTS)
        return svd_solver, min(solvers, key=lambda name: seconds(partial(regress, name)))


def peer(x, y, folds, solvers):
    with warnings.catch_warnings(action="ignore"):
        pipeline = make_pipeline(*steps(x, *solvers))
        return cross_val_predict(pipeline, x, y, cv=PredefinedSplit(folds))


def side_by_side(layers, *arguments):
    with parallel_config("loky", inner_max_num_threads=1):
        return Parallel(torch.get_num_threads())(delayed(peer)(x, *arguments) for x in layers)


def compare(name, layers, y, folder, options):
    """Race on `layers`, a dict of vectors [items, width], in the folds that Tailrace draws."""
    store, fresh = plant(Path(folder, "store"), layers, label=y), itertools.count()
    cores, last = torch.get_num_threads(), max(layers)

    def ours(layers=None):  # a new folder each time, so that nothing is reused
        return tailrace.probe(store.path, layers=layers, out=f"{folder}/{next(fresh)}")

    result, x = ours([last]), layers[last]
    folds, solvers = at(result, last, "fold"), fastest_solvers(layers[last], y)
    title = f"{name}: {len(x):,} × {x.shape[1]:,} × {len(layers)} layers, {y.max() + 1} classes"
    theirs = partial(side_by_side, layers.values(), y, folds)
    best = f"{PEER}, {' and '.join(filter(None, solvers))}"
    contenders = {"tailrace": ours, best: partial(theirs, solvers)}
    if options.defaults:
        contenders[f"{PEER}, default solvers"] = partial(theirs, ("auto", "lbfgs"))
    print_race(f"{title}, {cores} cores", race(contenders, options.rounds))
    if options.check:
        exact = peer_exactly(x, y, folds)
        same = (at(result, last, "prediction") == exact).mean()
        rough = (peer(x, y, folds, solvers) == exact).mean()
        print(f"  predictions as the exact pipeline's: tailrace {same:.2%}, {PEER} {rough:.2%}")
        assert same >= 0.999, "they may differ only at near-ties"


def peer_exactly(x, y, folds):
    with threadpool_limits(1):
        pipeline = exact_pipeline(n_components(x))
        return cross_val_predict(pipeline, x.astype(float), y, cv=PredefinedSplit(folds))


def synthetic(shape, n_classes):
    """The signal grows from layer to layer."""
    n, width, depth = map(int, shape.split("x"))
    y = np.random.default_rng(0).integers(n_classes, size=n)
    return {i: residuals(y, width, 0.6 * i / depth, seed=i) for i in range(1, depth + 1)}, y


def captured(paths):
    store = tailrace.open(paths)
    labels = store.items["label" if "label" in store.columns else "answer"]
    _, y = np.unique(labels, return_inverse=True)
    return {layer: store.read(layer).float().numpy() for layer in store.layers}, y


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="of synthetic inputs")
    parser.add_argument("--classes", type=int, default=4)
    parser.add_argument("--store", nargs="+", action="append", default=[], help="read as one")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--defaults", action="store_true", help="also time its default solvers")
    parser.add_argument("--check", action="store_true", help="the last layer, slowly, in float64")
    options = parser.parse_args()
    shapes = options.shapes or ([] if options.store else SHAPES)
    inputs = [("Synthetic", partial(synthetic, shape, options.classes)) for shape in shapes]
    inputs += [(Path(paths[0]).name, partial(captured, paths)) for paths in options.store]
    layers, y = synthetic("100x20x1", 2)
    small = [layers[1]] * 8 * torch.get_num_threads()
    side_by_side(small, y, np.arange(100) % 5, (None, "lbfgs"))  # which starts the processes
    for name, make in inputs:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, *make(), folder, options)


if __name__ == "__main__":
    main()
