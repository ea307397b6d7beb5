"""The Triton encoder against `addmm` and `topk`, in bfloat16. `--tiles` also tries other tiles.

Targets on an H100: at 16,384 rows 1.5× with a tenth of the memory; at 4 rows 80% of bandwidth.
"""

import sys
from unittest.mock import patch

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.timing import matmul_rate, race
from tailrace.kernels import encoder_triton
from tailrace.kernels.encoder import Encoder, encode, reference, top_k

D_MODEL = 4096
# rows, latents and dimensions of a tile; warps; stages
TILES = {
    16_384: [
        (128, 256, 64, 8, 3),
        (128, 256, 64, 8, 4),
        (128, 128, 64, 4, 3),
        (256, 128, 64, 8, 3),
    ],
    4: [(16, 64, 128, 4, 4), (16, 64, 256, 4, 3), (16, 128, 128, 4, 4), (16, 128, 64, 4, 6)],
}


def inputs(rows, n_latents, k):
    x, weight = (torch.randn(n, D_MODEL, device="cuda").bfloat16() for n in (rows, n_latents))
    bias = torch.randn(n_latents, device="cuda").bfloat16().float() / 8
    threshold = None if k else torch.full_like(bias, 3.0)  # one latent in 700 or so
    return x, Encoder(weight=weight / D_MODEL**0.5, bias=bias, threshold=threshold, k=k)


def working_bytes(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


def compare(rows, n_latents, k, rate):
    x, encoder = inputs(rows, n_latents, k)
    differ = (encode(x[:256], encoder).to_dense() - reference(x[:256], encoder)).abs() > 1e-3
    assert differ.sum() <= 4  # only at near-ties
    bias = encoder.bias.bfloat16()

    def baseline():
        values = torch.addmm(bias, x, encoder.weight.T)
        return values.topk(k, sorted=False) if k else torch.threshold_(values, 3.0, 0.0)

    calls = {"ours": lambda: (top_k if k else encode)(x, encoder), "baseline": baseline}
    memory = {name: working_bytes(call) for name, call in calls.items()}
    repeats = 1 if rows > 4 else 20  # so that the wait at either end is not what is timed
    calls["copy"] = encoder.weight.clone
    times = race(
        {n: lambda c=c: [c() is None for _ in range(repeats)] for n, c in calls.items()}, 7
    )
    ours = times["ours"] / repeats
    limit = f"{2 * rows * D_MODEL * n_latents / ours / rate:.0%} of the multiply rate"
    if rows <= 4:
        limit = f"{times['copy'] / 2 / times['ours']:.0%} of bandwidth"
    print(
        f"{rows:>6} × {n_latents:>7,}, {f'k = {k}' if k else 'JumpReLU':<9}: {ours * 1e3:7.3f} ms, "
        f"{times['baseline'] / times['ours']:.2f}× the baseline, {limit}; "
        f"{memory['ours'] / 1e6:.0f} MB against {memory['baseline'] / 1e6:.0f}",
        flush=True,
    )


def try_tiles(rows):
    x, encoder = inputs(rows, 65_536, 64)
    for shape in TILES[rows]:
        sizes = dict(zip(encoder_triton.tiles(rows, x, x), shape, strict=True))
        with patch.object(encoder_triton, "tiles", return_value=sizes):
            try:
                time = race({"": lambda: [top_k(x, encoder) for _ in range(5)]}, 5)[""] / 5
                print(f"{rows} rows, tile {shape}: {time * 1e3:.3f} ms")
            except OutOfResources as error:
                print(f"{rows} rows, tile {shape}: {error}")


if __name__ == "__main__":
    torch.manual_seed(0)
    limit = matmul_rate("cuda", torch.bfloat16)
    print(f"{torch.cuda.get_device_name()}: {limit / 1e12:.0f} TFLOP/s")
    for rows in TILES:
        for n_latents in (65_536, 131_072):
            for k in (32, 192, None):
                compare(rows, n_latents, k, limit)
        if "--tiles" in sys.argv:
            try_tiles(rows)
