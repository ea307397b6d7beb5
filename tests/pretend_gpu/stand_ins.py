"""Our own kernels on the pretend device. Triton's interpreter is too slow for whole jobs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels import encoder, encoder_triton, options_cuda
from tests.kernels import warps
from tests.pretend_gpu.kernels import STAND_INS, run_kernel
from tests.pretend_gpu.streams import machine
from tests.pretend_gpu.tensors import on_host


def attend_tile(*arguments: Any, CAPPED: bool, TILE: int, **constants: Any) -> None:
    queries, cache, out, rows, keys, offsets, ends, positions = arguments[:8]
    window, scale, cap = arguments[11:]
    heads_per_key = constants["HEADS"] // constants["KV_HEADS"]
    for tile in range(len(offsets) - 1):
        own = slice(tile * TILE, (tile + 1) * TILE)
        row, seen = rows[own].long()[:, None], keys[offsets[tile] : offsets[tile + 1]].long()
        k, v = cache[seen].float().repeat_interleave(heads_per_key, 2).unbind(1)
        logits = torch.einsum("qhd,khd->hqk", queries[own].float(), k) * scale
        logits = torch.tanh(logits / cap) * cap if CAPPED else logits
        visible = (seen <= row) & (row < ends[seen]) & (positions[row] - positions[seen] < window)
        weights = logits.masked_fill(~visible, -torch.inf).softmax(-1)
        out[own] = torch.einsum("hqk,khd->qhd", weights, v)


def _host_encoder(on_device: encoder.Encoder) -> encoder.Encoder:
    return encoder.Encoder(**{name: on_host(value) for name, value in vars(on_device).items()})


def top_k(x: Any, weights: encoder.Encoder, values: Any, latents: Any) -> None:
    def step() -> None:
        values.host[:], latents.host[:] = encoder.top_k(x.host, _host_encoder(weights))

    run_kernel("top_k", step, [x, values, latents, *vars(weights).values()])


def above(x: Any, weights: encoder.Encoder) -> Iterator[tuple[Tensor, Tensor]]:
    run_kernel("above", lambda: None, [x, *vars(weights).values()])
    keys, values = encoder._above(x.host, _host_encoder(weights))
    yield keys.to(x.device), values.to(x.device)


def install() -> None:
    STAND_INS["attend_tile"] = attend_tile
    vars(encoder_triton).update(top_k=top_k, above=above)
    real_launch = options_cuda.launch

    def launch(*arguments: Any, **options: Any) -> None:
        """The CUDA C kernel's own source runs on the host, by the tensors' addresses."""

        def step() -> None:
            with machine.lock:
                real_launch(*arguments, **options)

        if arguments[0].is_cuda:
            run_kernel("project_options", step, arguments)
        else:
            step()

    vars(options_cuda).update(launch=launch, run=warps.run)
