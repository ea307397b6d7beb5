"""Sparse encoding: matrix multiply, bias, activation and selection, with no dense code in memory.

The work is done by one of three routes: `encoder_triton` on a GPU, `encoder_blocked` on a CPU, or
`encoder_reference` where the device's own route failed its check.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from tailrace.kernels import checks, encoder_blocked, encoder_reference
from tailrace.kernels.encoder_reference import Active, Encoder, TopK, pre_activations, reference
from tailrace.kernels.precision import full_float32
from tailrace.kernels.readback import read_later

__all__ = ["Encoder", "EncoderRoute", "encode", "reference", "start_encoding", "top_k"]


class EncoderRoute(Protocol):
    """What each route's module has."""

    def top_k(self, x: Tensor, encoder: Encoder, values: Tensor, latents: Tensor) -> None:
        """Fill `values` and `latents` [rows, k]."""

    def above_threshold(self, x: Tensor, encoder: Encoder) -> Callable[[], Active]:
        """Start the work, and return the function that finishes it."""


def encode(x: Tensor, encoder: Encoder, route: EncoderRoute | None = None) -> Tensor:
    """The code of `x` [rows, d_model]: a coalesced sparse float32 [rows, n_latents], no zeros.

    A `route` that is given runs unchecked. That is for tests and benchmarks.
    """
    return start_encoding(x, encoder, route)()


@torch.no_grad()
@full_float32()
def start_encoding(
    x: Tensor, encoder: Encoder, route: EncoderRoute | None = None
) -> Callable[[], Tensor]:
    """Queue `encode` on the current stream without waiting, and return what gives the code.

    That function needs the number of active latents, so it waits for this work, but for none that
    was queued later. Start the next batch before calling it, and a GPU is never idle. Call it on
    the same stream, and leave `x` as it is until then.
    """
    encoder.check(x)
    n_latents = len(encoder.weight)
    if encoder.k is None:
        finish = (route or _checked_route(x, encoder)).above_threshold(x, encoder)
    else:
        finish = _drop_padding(top_k(x, encoder, route), n_latents)

    def code() -> Tensor:
        places, values = finish()
        indices = torch.stack([places // n_latents, places % n_latents])
        return torch.sparse_coo_tensor(
            indices, values, (len(x), n_latents), is_coalesced=True, check_invariants=False
        )

    return code


@torch.no_grad()
@full_float32()
def top_k(x: Tensor, encoder: Encoder, route: EncoderRoute | None = None) -> TopK:
    """Each row's k largest latents. It never waits for a GPU, so a CUDA graph can hold it."""
    encoder.check(x)
    assert encoder.k is not None
    values = x.new_empty(len(x), encoder.k, dtype=torch.float32)
    latents = torch.empty_like(values, dtype=torch.int64)
    (route or _checked_route(x, encoder)).top_k(x, encoder, values, latents)
    return TopK(values, latents)


def _drop_padding(best: TopK, n_latents: int) -> Callable[[], Active]:
    latents, order = best.latents.sort()
    values = best.values.gather(1, order).flatten()
    places = latents.add_(torch.arange(len(latents), device=values.device)[:, None] * n_latents)
    read_count = read_later(values.count_nonzero()[None])

    def finish() -> Active:
        (count,) = read_count()
        if count == len(values):
            return Active(places.flatten(), values)
        kept = values.nonzero_static(size=count)[:, 0]
        return Active(places.flatten()[kept], values[kept])

    return finish


def _checked_route(x: Tensor, encoder: Encoder) -> EncoderRoute:
    if encoder.grouped:  # it has no kernel, and runs as plain PyTorch on any device
        return encoder_blocked

    def own_route() -> EncoderRoute:
        if not x.is_cuda:
            return encoder_blocked
        from tailrace.kernels import encoder_triton

        return encoder_triton

    few_rows = len(x) <= 32  # every route multiplies these in another way
    shape = few_rows, x.shape[1], len(encoder.weight) % 16 == 0, encoder.k
    passed = checks.passes(
        "JumpReLU encoder" if encoder.k is None else "top-k encoder",
        x.device,
        lambda: _trial(own_route(), x, encoder, rows=3 if few_rows else 131),
        variant=(x.dtype, encoder.weight.dtype, encoder.gain is None, *shape),
    )
    return own_route() if passed else encoder_reference


def _trial(route: EncoderRoute, x: Tensor, like: Encoder, rows: int) -> checks.Comparison:
    """A small random encoder of the same kind, whose last tile of latents is not full."""
    d_model, host = x.shape[1], torch.empty(0, dtype=torch.float32, device="cpu")
    n_latents = 512 * ((like.k or 0) // 256 + 1) - (15 if len(like.weight) % 16 else 16)
    weight = checks.noise(n_latents, d_model, like=host, seed=1) / d_model**0.5
    bias, gain, threshold = checks.noise(3, n_latents, like=host, seed=2) / 4
    bias[:24] += 2  # neighbours that all win
    encoder = Encoder(
        weight=weight.to(like.weight.dtype),
        bias=bias,
        gain=None if like.gain is None else gain + 1,
        threshold=threshold.abs() + 1.5 if like.k is None else None,
        k=like.k,
    )
    inputs = checks.noise(rows, d_model, like=host).to(x.dtype)
    actual = encode(inputs.to(x.device), encoder.to(x.device), route).cpu().to_dense()
    expected, values = (
        reference(inputs.double(), encoder),
        pre_activations(inputs.double(), encoder),
    )
    # Within rounding of the selection's edge, a latent may rightly fall on either side.
    edge = values.topk(like.k + 1).values[:, -2:].mean(1, True) if like.k else encoder.threshold
    assert edge is not None
    clear = (values - edge).abs() > 1e-3
    # Tensor cores truncate their running sum, so their error grows with its length.
    return checks.Comparison(actual * clear, expected * clear, max(5e-5, d_model * 2**-25))
