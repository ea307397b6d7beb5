"""The time and size of a large store's page: python -m benchmarks.view

The store has random activations and token ids, at SmolLM2-135M's width and with its tokenizer. It
is made once in `--folder`. Each page is timed in Python, and as a whole command with its imports.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import tailrace
from benchmarks.timing import seconds

MODEL, D_MODEL, VOCABULARY, LAYER, PROMPT_TOKENS = "HuggingFaceTB/SmolLM2-135M", 576, 49152, 15, 24


def make_store(path, n_rows, rows_per_item):
    """With one row an item, it is a store of last tokens."""
    rng, n_items = np.random.default_rng(0), n_rows // rows_per_item
    length, n_rows = max(rows_per_item, PROMPT_TOKENS), n_items * rows_per_item
    words = rng.permutation(VOCABULARY).astype(np.int32)
    ids = words[rng.zipf(1.2, (n_items, length)) % VOCABULARY]
    items = {
        "prompt": [f"{path.name} {n}" for n in range(n_items)],
        "choices": pa.nulls(n_items, pa.list_(pa.string())),
        "answer": pa.nulls(n_items, pa.int64()),
        "label": rng.integers(2, size=n_items),
    }
    rows = {
        "item": np.arange(n_items).repeat(rows_per_item),
        "candidate": pa.nulls(n_rows, pa.int32()),
        "position": np.tile(np.arange(length, dtype=np.int32)[-rows_per_item:], n_items),
        "token": ids[:, -rows_per_item:].ravel(),
    }
    prompts = pa.ListArray.from_arrays(np.arange(n_items + 1) * length, ids.ravel())
    kept = "last" if rows_per_item == 1 else "all"
    store = tailrace.Store.create(
        path,
        items=pa.table(items),
        tokens=pa.table({"prompt": prompts}),
        rows=pa.table(rows),
        n_rows=n_rows,
        d_model=D_MODEL,
        dtype="bfloat16",
        shard_rows=16384,
        head=None,
        provenance={"model": MODEL, "depth": 30},
        identity={"weights": "random", "format": "text", "tokens": kept, "pool": None},
    )
    store.add_layers([LAYER])
    for shard in store.pending():
        store.write(shard, {LAYER: torch.randn(len(store.shard_range(shard)), D_MODEL).bfloat16()})
    return store


def prepare(folder, args):
    """The stores, and a probe and an autoencoder that were fitted on a small one like them."""
    small = make_store(folder / "small", 128 * 64, 128)
    probe = tailrace.probe(small, method="mean_difference", pool="mean", folds=2).probe()
    probe.save(folder / "mean.safetensors", overwrite=True)
    last = make_store(folder / "small-last", 256, 1)
    probe = tailrace.probe(last, method="mean_difference", folds=2).probe()
    probe.save(folder / "last.safetensors", overwrite=True)
    sizes = {"latents": args.latents, "k": 32, "epochs": 1, "held_out": 128, "splice": False}
    tailrace.train_sae(small, folder / "sae", **sizes)
    make_store(folder / "last", args.rows, 1)
    tokens = make_store(folder / "tokens", args.rows, 125)
    tailrace.encode_sae(tokens, folder / "sae", out=folder / "codes")
    (folder / "ready").touch()


def time_pages(page):
    """Of the stores in the current folder."""
    both = {"probe": "mean.safetensors", "saes": "sae"}
    cases = {
        "every token": ("tokens", {}),
        "  with a probe and stored codes": ("tokens", both | {"results": "codes"}),
        "  with a probe, encoding a sample": ("tokens", both),
        "last tokens, with both": ("last", both | {"probe": "last.safetensors"}),
    }
    for path in ("tokens", "last"):  # which also brings their files into the cache
        store = tailrace.open(path)
        blocks = [slice(start, start + 8192) for start in range(0, store.n_rows, 8192)]
        reading = seconds(lambda s=store, b=blocks: [len(s.read(LAYER, rows)) for rows in b])
    print(f"  {'only reading the rows':<36}{reading:>6.1f} s")
    for name, (store, options) in cases.items():
        flags = [f"--{key}={value}" for key, value in options.items()]
        command = [sys.executable, "-m", "tailrace", "view", store, *flags, "--out", page]
        shell = seconds(partial(subprocess.check_output, command))
        python = seconds(partial(tailrace.view, store, page, **options))
        size = page.stat().st_size / 1e6
        print(
            f"  {name:<36}{python:>6.1f} s, as a command {shell:.1f} s, {size:.1f} MB", flush=True
        )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--latents", type=int, default=2304)
    parser.add_argument("--folder", type=Path, help="keep the stores here, for the next run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        if not (folder / "ready").exists():
            prepare(folder, args)
        print(f"{args.rows:,} rows × {D_MODEL}, {args.latents:,} latents")
        with contextlib.chdir(folder):
            time_pages(Path(scratch, "page.html"))


if __name__ == "__main__":
    main()
