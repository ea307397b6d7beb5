"""Stores of chosen vectors, and the scikit-learn pipeline that probes must agree with."""

import numpy as np
import pyarrow as pa
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tailrace.jobs.core.store import Store


def plant(
    path, layers, *, rows=None, format="text", head=None, tokens=None, identity=None, **columns
):
    """`layers` maps a layer to its vectors; `columns` are the items', `rows` the row table's."""
    n_rows, d_model = next(iter(layers.values())).shape
    n = len(next(iter(columns.values())))
    items = {
        "prompt": [f"{path.name} {i}" for i in range(n)],
        "choices": pa.nulls(n, pa.list_(pa.string())),
        "answer": pa.nulls(n, pa.int64()),
    }
    blank = pa.nulls(n_rows, pa.int32())
    table = {"item": np.arange(n_rows), "candidate": blank, "position": blank} | (rows or {})
    kept = "all" if rows and format != "cloze" else "last"
    store = Store.create(
        path,
        items=pa.table(items | columns),
        tokens=pa.table(tokens or {"prompt": [[0]] * n}),
        rows=pa.table(table),
        n_rows=n_rows,
        d_model=d_model,
        dtype="float32",
        shard_rows=512,
        head=head,
        provenance={"model": "planted", "depth": max(layers)},
        identity={"weights": "w", "format": format, "tokens": kept, "pool": None}
        | (identity or {}),
    )
    store.add_layers(layers)
    for shard in range(store.n_shards):
        part = slice(store.shard_range(shard).start, store.shard_range(shard).stop)
        store.write(shard, {k: torch.tensor(x[part]).float() for k, x in layers.items()})
    return store


def residuals(y, d_model, signal=0.5, seed=0):
    """Like a model's: correlated, on unequal scales, with one huge and one constant dimension."""
    fixed, rng, y = np.random.default_rng(0), np.random.default_rng(seed), np.asarray(y)
    rank = min(d_model, 600)
    mixing = fixed.normal(size=(rank, d_model)) * np.arange(1, rank + 1)[:, None] ** -0.5
    latent = rng.normal(size=(len(y), rank))
    latent[:, :8] += signal * fixed.normal(size=(y.max() + 1, 8))[y]
    x = latent @ mixing + 0.5 * rng.normal(size=(len(y), d_model))
    x *= fixed.lognormal(size=d_model)
    x[:, 1] += 19000
    x[:, 2] = 0.1
    return x.astype(np.float32)


def exact_pipeline(pca=256, *, C=1.0, regress=False):
    """With a full decomposition, and run until it converges. Give it float64."""
    last = Ridge(1 / C) if regress else LogisticRegression(C=C, solver="newton-cg", tol=1e-11)
    return make_pipeline(StandardScaler(), *([PCA(pca, svd_solver="full")] if pca else []), last)


def at(result, layer, column):
    details = result.details
    return np.array(details.filter(np.asarray(details["layer"]) == layer)[column].to_pylist())


def margins(details):
    """The score of the second of two classes, less that of the first."""
    return np.diff(details["scores"].to_pylist())[:, 0]
