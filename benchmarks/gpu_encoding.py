"""The parts of `gpu_check` that time sparse encoding in bfloat16: the kernel, and the whole job."""

import itertools
from functools import partial

import torch
from triton.runtime.errors import OutOfResources

import tailrace
from benchmarks.gpu_capture import capture_tokens
from benchmarks.timing import seconds
from tailrace.kernels import encoder_triton
from tailrace.kernels.encoder import Encoder, encode, reference, top_k
from tailrace.kernels.encoder_triton import Tile

MANY_ROWS, FEW_ROWS = 16_384, 4
TILES = {
    MANY_ROWS: [
        Tile(128, 256, 64, 8, 3),
        Tile(128, 256, 64, 8, 4),
        Tile(128, 128, 64, 4, 3),
        Tile(256, 128, 64, 8, 3),
    ],
    FEW_ROWS: [
        Tile(16, 64, 128, 4, 4),
        Tile(16, 64, 256, 4, 3),
        Tile(16, 128, 128, 4, 4),
        Tile(16, 128, 64, 4, 6),
    ],
}


def inputs(run, rows, n_latents, k):
    torch.manual_seed(0)
    d_model, like = run.size(4096, 64), {"device": run.device, "dtype": run.dtype}
    x = torch.randn(run.size(rows, min(rows, 40)), d_model, **like)
    weight = torch.randn(run.size(n_latents, 512), d_model, **like).mul_(d_model**-0.5)
    bias = torch.randn(len(weight), **like).float() / 8
    threshold = None if k else torch.full_like(bias, 3.0)  # one latent in 700 or so
    return x, Encoder(weight=weight, bias=bias, threshold=threshold, k=k)


def working_bytes(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


def compare(run, rows, n_latents, k):
    x, encoder = inputs(run, rows, n_latents, k)
    code = encode(x[:256], encoder, encoder_triton).to_dense()
    differ = (code - reference(x[:256], encoder)).abs() > 1e-3
    assert differ.sum() <= 4 + code.count_nonzero() / 1000  # only at near-ties
    bias = encoder.bias.to(run.dtype)

    def baseline():
        values = torch.addmm(bias, x, encoder.weight.T)
        return values.topk(k, sorted=False) if k else torch.threshold_(values, 3.0, 0.0)

    ours = partial(top_k if k else encode, x, encoder, encoder_triton)
    ours_s = run.fastest(ours)
    case = f"{rows:,} × {n_latents:,}, {f'k = {k}' if k else 'JumpReLU'}"
    run.figure(case, ours_s * 1e3, "ms")
    if rows == FEW_ROWS:
        share = encoder.weight.nbytes / ours_s / run.bandwidth
        run.figure(f"{case}: share of bandwidth", share, "%", at_least=0.8)
        return
    share = 2 * len(x) * encoder.weight.numel() / ours_s / run.multiply_rate
    run.figure(f"{case}: share of the multiply rate", share, "%")
    run.figure(f"{case}: against PyTorch", run.fastest(baseline) / ours_s, "×", at_least=1.5)
    memory = working_bytes(ours) / working_bytes(baseline)
    run.figure(f"{case}: share of PyTorch's memory", memory, "%", at_most=0.1)


def kernel(run):
    widths = run.size((65_536, 131_072), (65_536,))
    for rows, n_latents, k in itertools.product(TILES, widths, (32, 192, None)):
        compare(run, rows, n_latents, k)


def tiles(run):
    """The first of each list is the tile that `choose_tile` gives."""
    for rows, candidates in TILES.items():
        x, encoder = inputs(run, rows, 65_536, 64)
        values, latents = top_k(x, encoder)
        for tile in candidates:
            launch = partial(encoder_triton.top_k, x, encoder, values, latents, tile)
            try:
                run.figure(f"{rows:,} rows, tile {tuple(tile)}", run.fastest(launch) * 1e3, "ms")
            except OutOfResources as error:
                print(f"  {rows:,} rows, tile {tuple(tile)}: {error}")


def whole_job(run):
    """From a store that is not in the page cache, to committed codes and their summary."""
    with tailrace.load(run.checkpoint(num_hidden_layers=1), device=run.device) as model:
        store, _ = capture_tokens(run, model, [1], run.size(1 << 21, 64))
    x, encoder = inputs(run, MANY_ROWS, 65_536, 64)
    sae = tailrace.SAE(
        W_enc=encoder.weight.T,
        b_enc=encoder.bias,
        W_dec=encoder.weight,
        b_dec=encoder.bias.new_zeros(store.d_model),
        layer=1,
        k=encoder.k,
    )
    limits = {
        "the kernel alone": len(x) / run.fastest(lambda: top_k(x, encoder)),
        "the disk alone": run.disk.read / x[0].nbytes,
    }
    for name, limit in limits.items():
        run.figure(name, limit, "rows/s")
    rate = store.n_rows / seconds(lambda: tailrace.encode_sae(store, sae, device=run.device))
    run.figure(f"{store.n_rows:,} rows into {sae.n_latents:,} latents", rate, "rows/s")
    run.figure("share of the slower of the two", rate / min(limits.values()), "%", at_least=0.8)
