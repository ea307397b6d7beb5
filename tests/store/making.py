"""Small stores of known values."""

import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from tailrace.jobs.core.store import Store
from tailrace.kernels.head import Head


def values(layer, n_rows=150, d_model=24, dtype="float32"):
    """A layer's rows: all different, and from arithmetic alone, so the same in any release."""
    cells = torch.arange(n_rows * d_model, dtype=torch.float64).reshape(n_rows, d_model)
    return ((cells * 7919 + layer * 104729) % 30011 / 16 - 900).to(getattr(torch, dtype))


def arguments(n_rows=150, d_model=24, dtype="float32", **changes):
    """The keywords of `Store.create`, with one row an item."""
    numbers = np.arange(n_rows)
    head = Head(
        norm="layer",
        eps=1e-5,
        norm_weight=values(90, 1, d_model)[0],
        norm_bias=values(91, 1, d_model)[0],
        tokens=torch.tensor([3, 5, 8]),
        unembed=values(92, 3, d_model, dtype),
        softcap=30.0,
    )
    return {
        "items": pa.table({"prompt": [f"p{i}" for i in numbers], "id": numbers + 1000}),
        "tokens": pa.table({"prompt": [[i, i + 1] for i in range(n_rows)]}),
        "rows": pa.table({"item": numbers, "position": numbers % 7}),
        "n_rows": n_rows,
        "d_model": d_model,
        "dtype": dtype,
        "shard_rows": 64,
        "head": head,
        "provenance": {"model": "tiny"},
        "identity": {"weights": "w1", "tokens": "last"},
    } | changes


def expected(store, layer):
    return values(layer, store.n_rows, store.d_model, store.dtype)


def write(store, index, layers, shift=0):
    rows = store.shard_range(index)
    store.write(index, {n: expected(store, n)[rows.start : rows.stop] + shift for n in layers})


def fill(store):
    """Write what is pending, as a capture does."""
    for index, layers in store.pending().items():
        write(store, index, layers)
    return store


def make_store(path, layers=(1, 2), **changes):
    store = Store.create(path, **arguments(**changes))
    store.add_layers(layers)
    return fill(store)


def segment_arguments(first, n_rows, d_model=24, dtype="float32", **changes):
    """The keywords of a segment that continues `arguments` from row `first`."""
    numbers = np.arange(first, first + n_rows)
    keywords = arguments(n_rows, d_model, dtype)
    own = {
        "items": pa.table({"prompt": [f"p{i}" for i in numbers], "id": numbers + 1000}),
        "tokens": pa.table({"prompt": [[i, i + 1] for i in numbers]}),
        "rows": pa.table({"item": numbers - first, "position": numbers % 7}),
        "identity": keywords["identity"] | {"token_ids": f"{first}+{n_rows}"},
    }
    return keywords | own | changes


def append(store, n_rows, **changes):
    """Add a segment and fill it, so that the store holds `expected` as a whole."""
    store.add_segment(
        **segment_arguments(store.n_rows, n_rows, store.d_model, store.dtype) | changes
    )
    return fill(store)


def shard(store, layer, index):
    return Path(store.path, store.array(layer).key(index))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def snapshot(path):
    """A hash of every file under `path`."""
    files = (file for file in Path(path).rglob("*") if file.is_file())
    return {str(f.relative_to(path)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files}
