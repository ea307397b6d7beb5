"""Writing and reading a store, against zarr-python, TensorStore and raw safetensors.

    python -m benchmarks.store [--shard-rows 128] [--gib 1] [--only NAME ...]

Each side gets one shard of every layer at a time, as a capture hands them over.
"""

import argparse
import os
import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.torch
import tensorstore
import torch
import zarr

import tailrace.store.zarr_bfloat16  # noqa: F401
from benchmarks.store_passes import drop_cache
from benchmarks.timing import seconds
from tailrace.jobs.core.store import Store
from tests.store.making import arguments

LAYERS, D_MODEL = 32, 4096


def to_numpy(x):
    return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)


def to_torch(x):
    return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)


class Side:
    """Writes `data` [layers, rows, d_model] in `write`, and gives a layer back in `read`."""

    def __init__(self, folder, data, shard_rows):
        self.folder, self.data, self.shard_rows = folder, data, shard_rows
        self.n_rows = data.shape[1]
        self.shards = [
            slice(i, min(i + shard_rows, self.n_rows)) for i in range(0, self.n_rows, shard_rows)
        ]

    def create_store(self):
        store = Store.create(
            self.folder, **arguments(self.n_rows, D_MODEL, "bfloat16", shard_rows=self.shard_rows)
        )
        store.add_layers(range(LAYERS))
        return store


class Tailrace(Side):
    def prepare(self):
        self.store = self.create_store()

    def write(self):
        for shard, rows in enumerate(self.shards):
            self.store.write(shard, dict(enumerate(self.data[:, rows])))

    def read(self, layer):
        return self.store.read(layer)


class ZarrSame(Side):
    """The arrays that Tailrace declares: sharded, with a checksum for each chunk."""

    def prepare(self):
        self.create_store()
        self.arrays = [
            zarr.open_array(f"{self.folder}/activations.zarr/resid/{n}") for n in range(LAYERS)
        ]

    def write(self):
        for rows in self.shards:
            for array, x in zip(self.arrays, self.data, strict=True):
                array[rows] = to_numpy(x[rows])

    def read(self, layer):
        return to_torch(self.arrays[layer][:])


class ZarrDefault(ZarrSame):
    """What `create_array` gives with a chunk for each shard: zstd, and no checksum."""

    options = ()

    def prepare(self):
        create = partial(
            zarr.create_array,
            shape=(self.n_rows, D_MODEL),
            chunks=(self.shard_rows, D_MODEL),
            dtype="bfloat16",
            **dict(self.options),
        )
        self.arrays = [create(f"{self.folder}/{layer}") for layer in range(LAYERS)]


class ZarrTuned(ZarrDefault):
    """Its fastest settings: plain chunks, with no codec and no search for empty ones."""

    options = (("compressors", None), ("config", {"write_empty_chunks": True}))


class TensorStore(Side):
    """Tuned: one checksummed chunk a file, no locks, and reads by mapping."""

    def prepare(self):
        grid = {"chunk_shape": [self.shard_rows, D_MODEL]}
        metadata = {
            "shape": [self.n_rows, D_MODEL],
            "data_type": "bfloat16",
            "chunk_grid": {"name": "regular", "configuration": grid},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, "crc32c"],
        }
        context = {"file_io_locking": {"mode": "none"}, "file_io_mode": {"mode": "memmap"}}
        spec = {"driver": "zarr3", "metadata": metadata, "context": context, "create": True}
        specs = [spec | {"kvstore": f"file://{self.folder}/{layer}/"} for layer in range(LAYERS)]
        self.arrays = [tensorstore.open(spec).result() for spec in specs]

    def write(self):
        for rows in self.shards:
            writes = [
                array[rows].write(to_numpy(x[rows]), can_reference_source_data_indefinitely=True)
                for array, x in zip(self.arrays, self.data, strict=True)
            ]
            for write in writes:
                write.result()

    def read(self, layer):
        return to_torch(self.arrays[layer].read().result())


class Safetensors(Side):
    """The limit: one file a layer, written at once."""

    def prepare(self):
        Path(self.folder).mkdir()

    def write(self):
        for layer, x in enumerate(self.data):
            safetensors.torch.save_file({"x": x}, f"{self.folder}/{layer}")

    def read(self, layer):
        # The clone does the reading: what is loaded is only a mapping of the file.
        return safetensors.torch.load_file(f"{self.folder}/{layer}")["x"].clone()


SIDES = {
    "tailrace": (Tailrace, "yes"),
    "zarr-same-arrays": (ZarrSame, "no"),
    "zarr-defaults": (ZarrDefault, "no"),
    "zarr-tuned": (ZarrTuned, "no"),
    "tensorstore": (TensorStore, "yes"),
    "safetensors": (Safetensors, "no"),
}
STEPS = ("write", "write, then sync", "read from disk", "read from cache")


def measure(side, check):
    def read():
        for layer in range(LAYERS):
            side.read(layer)

    side.prepare()
    os.sync()  # so that this side does not pay for the last one's deletion
    write, sync = seconds(side.write), seconds(os.sync)
    drop_cache(path for path in Path(side.folder).rglob("*") if path.is_file())
    times = write, write + sync, seconds(read), seconds(read)
    for layer in range(0, LAYERS if check else 0, 7):
        assert torch.equal(side.read(layer), side.data[layer])
    shutil.rmtree(side.folder)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shard-rows", type=int, default=128)
    parser.add_argument("--gib", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    options = parser.parse_args()
    n_rows = int(options.gib * 2**30) // (LAYERS * D_MODEL * 2)
    base = torch.randn(n_rows, D_MODEL, generator=torch.Generator().manual_seed(0)).bfloat16()
    data = torch.stack([base.roll(layer, 0) for layer in range(LAYERS)])
    runs = {name: [] for name in ("tailrace", *options.only)}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for turn in range(options.rounds):
            for name, times in runs.items():
                side = SIDES[name][0](f"{folder}/{name}", data, options.shard_rows)
                times.append(measure(side, check=turn == 0))
    medians = {name: list(map(statistics.median, zip(*t, strict=True))) for name, t in runs.items()}
    print(f"{data.nbytes / 1e9:.2f} GB of bfloat16, {options.shard_rows} rows a shard")
    print("MB/s, and how many times faster Tailrace is")
    print(f"{'':<20}{'syncs':>6}" + "".join(f"{step:>18}" for step in STEPS))
    for name, times in medians.items():
        pairs = zip(times, medians["tailrace"], strict=True)
        cells = "".join(f"{data.nbytes / 1e6 / t:>10.0f}{t / ours:>7.2f}×" for t, ours in pairs)
        print(f"{name:<20}{SIDES[name][1]:>6}{cells}")


if __name__ == "__main__":
    main()
