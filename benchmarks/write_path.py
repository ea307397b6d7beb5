"""A whole capture whose blocks cost nothing, against the disk's own rate.

python -m benchmarks.write_path [--gib 16] [--device cuda] [--folder DIR] [--rounds N]

The model has Llama-3-8B's width and depth, in bfloat16, and each block returns its input. What is
left is all that the host does: tokens, planning, reading rows out, checks, checksums and commits.
The raw rate is the better of plain and direct writes of as many bytes, in synced files.
The sustained rate leaves out the first quarter, in which the output buffers get their pages.
"""

import argparse
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import tailrace
from benchmarks.timing import seconds
from tailrace.kernels.buffers import aligned
from tests.models import save_model

DEPTH, D_MODEL, PROMPT_TOKENS = 32, 4096, 512
FILE_BYTES = 32 << 20  # a full shard


def write_raw(folder, n_bytes, flags, data):
    def write(number):
        fd = os.open(folder / str(number), os.O_WRONLY | os.O_CREAT | flags)
        try:
            assert os.write(fd, data) == len(data)
            os.fsync(fd)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(fd)

    folder.mkdir()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(n_bytes // FILE_BYTES)))


def free_model(folder, device):
    sizes = {
        "hidden_size": D_MODEL,
        "num_hidden_layers": DEPTH,
        "intermediate_size": 8,
        "head_dim": 8,
    }
    model = tailrace.load(save_model(folder, **sizes), device=device, dtype="bfloat16")
    model.schedule.stage.weights.run_block = lambda layer, x, *_, **__: x
    model.schedule.stage.graphs = None
    return model


def sustained_rate(folder):
    """Bytes/s from the files' own times, once a quarter of them are written."""
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    ends = sorted((file.st_mtime, file.st_size) for file in files if file.st_size > 1 << 20)
    times, sizes = zip(*ends[len(ends) // 4 :], strict=True)
    return sum(sizes[1:]) / (times[-1] - times[0])


def main(gib, device, rounds, folder):
    rng, out = np.random.default_rng(0), folder / "out"
    n_bytes, data = int(gib * 2**30), aligned(FILE_BYTES)
    data[:] = rng.integers(256, size=FILE_BYTES)
    model = free_model(folder / "model", device)
    n_prompts = n_bytes // (DEPTH * D_MODEL * 2 * PROMPT_TOKENS)
    ids = rng.integers(4, 250, (n_prompts, PROMPT_TOKENS))
    ids[:, 0], ids[:, 1] = np.divmod(np.arange(n_prompts), 200)  # so that no prefix is shared
    items = [{"input_ids": prompt} for prompt in ids.tolist()]
    tailrace.capture(model, items[:1], folder / "warm", tokens="all")
    contenders = {
        "raw, through the page cache": partial(write_raw, out, n_bytes, 0, data),
        "raw, direct": partial(write_raw, out, n_bytes, os.O_DIRECT, data),
        "capture, every token and layer": partial(
            tailrace.capture, model, items, out, tokens="all"
        ),
    }
    runs = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            runs[name].append((n_bytes / seconds(function), sustained_rate(out)))
            shutil.rmtree(out)
            os.sync()  # so that the next side does not pay for this deletion
    rates = {name: np.median(values, axis=0) for name, values in runs.items()}
    raw = np.max([pair for name, pair in rates.items() if name.startswith("raw")], axis=0)
    print(f"{f'{n_bytes / 1e9:.1f} GB from {device}, MB/s':<34}{'whole call':>14}{'sustained':>14}")
    for name, pair in rates.items():
        cells = (
            f"{rate / 1e6:8.0f}{rate / best:6.0%}" for rate, best in zip(pair, raw, strict=True)
        )
        print(f"  {name:<32}{''.join(cells)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=16)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory(dir=options.pop("folder")) as temporary:
        main(**options, folder=Path(temporary))
