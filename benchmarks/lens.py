"""`lens` against the lenses that people write in PyTorch: python -m benchmarks.lens

Every side starts from the same store on disk. Tailrace also saves its results and bootstraps them,
so one baseline does the same in the usual way.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F

import tailrace
from benchmarks.timing import print_race, race, seconds
from tailrace.kernels.head import Head
from tests.readouts.planted import plant

OPTIONS = torch.arange(4)


def main():
    parser = argparse.ArgumentParser()
    sizes = (("items", 2000), ("width", 4096), ("layers", 10), ("vocabulary", 32000), ("rounds", 5))
    for name, default in sizes:
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    n, layers = args.items, range(1, args.layers + 1)
    weight, unembed = torch.rand(args.width), torch.randn(args.vocabulary, args.width)
    norm = {"norm": "rms", "eps": 1e-5, "norm_weight": weight, "norm_bias": None}
    answer = np.random.default_rng(0).integers(4, size=n)

    with tempfile.TemporaryDirectory() as folder:
        store = plant(
            Path(folder, "store"),
            {layer: torch.randn(n, args.width).numpy() for layer in layers},
            format="letters",
            head=Head(**norm, tokens=OPTIONS, unembed=unembed[OPTIONS], softcap=None),
            tokens={"prompt": [[0]] * n, "answers": [OPTIONS[:, None].tolist()] * n},
            choices=[list("abcd")] * n,
            answer=answer,
        )
        fresh = itertools.count()

        def ours():  # a new folder each time, so that nothing is reused
            return tailrace.lens(store.path, out=f"{folder}/{next(fresh)}")

        def logits(layer, rows):
            return F.rms_norm(store.read(layer), weight.shape, weight, 1e-5) @ rows.T

        def option_rows():
            return [logits(layer, unembed[OPTIONS]).argmax(1).numpy() for layer in layers]

        def with_intervals():
            picks = option_rows()
            pq.write_table(pa.table({"prediction": np.concatenate(picks)}), f"{folder}/picks")
            draws = np.random.default_rng(42).integers(n, size=(2000, n))
            return [np.percentile((p == answer)[draws].mean(1), [2.5, 97.5]) for p in picks]

        result = ours()
        assert np.equal(result.details["prediction"], np.concatenate(option_rows())).mean() > 0.9999
        assert np.allclose(result.summary["low"], np.array(with_intervals())[:, 0], atol=1 / n)
        contenders = {
            "tailrace": ours,
            "norm, option rows; saved, with intervals": with_intervals,
            "norm, option rows; predictions only": option_rows,
            "reading the layers, and nothing else": lambda: [store.read(i).shape for i in layers],
        }
        times = race(contenders, args.rounds)
        whole = seconds(lambda: logits(1, unembed)[:, OPTIONS].argmax(1))
        times[f"whole vocabulary (one layer timed, × {len(layers)})"] = whole * len(layers)
        print_race(f"Lens, {n:,} × {args.width:,} × {len(layers)} layers", times)


if __name__ == "__main__":
    main()
