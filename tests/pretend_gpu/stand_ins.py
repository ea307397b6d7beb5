"""Our kernels and Liger's, on the host. Triton's interpreter is too slow for whole jobs."""

from typing import Any

import torch
from torch import Tensor

from tailrace.kernels import encoder_reference, gate, options_cuda, rotary
from tailrace.kernels.encoder import Encoder
from tests.kernels import warps
from tests.pretend_gpu import mixer_stand_ins
from tests.pretend_gpu.kernels import STAND_INS, run_kernel
from tests.pretend_gpu.streams import machine


def attend_tile(*arguments: Any, CAPPED: bool, SINKS: bool, TILE: int, **constants: Any) -> None:
    queries, cache, out, sinks, rows, firsts, keys, spans, ends, positions = arguments[:10]
    scale, cap = arguments[13:]
    heads_per_key = constants["HEADS"] // constants["KV_HEADS"]
    widths = [constants["D_KEY"], constants["D_VALUE"]]
    for tile, (start, stop) in enumerate(spans.view(-1, 2).tolist()):
        own = slice(tile * TILE, (tile + 1) * TILE)
        row, seen = rows[own].long()[:, None], keys[start:stop].long()
        k, v = cache[seen].float().repeat_interleave(heads_per_key, 1).split(widths, 2)
        logits = torch.einsum("qhd,khd->hqk", queries[own].float(), k) * scale
        logits = torch.tanh(logits / cap) * cap if CAPPED else logits
        visible = (seen <= row) & (row < ends[seen]) & (positions[seen] >= firsts[own, None])
        logits = logits.masked_fill(~visible, -torch.inf)
        weights = logits.softmax(-1)
        if SINKS:
            weights *= torch.sigmoid(logits.logsumexp(-1) - sinks[:, None])[..., None]
        out[own] = torch.einsum("hqk,khd->qhd", weights, v)


def attend_part(*arguments: Any, CAPPED: bool, GROUP: int, **constants: Any) -> None:
    """The first part takes all of a row's keys."""
    queries, keys, values, parts, log_sums, tables, firsts, lasts = arguments[:8]
    scale, cap = arguments[-2:]
    parts.zero_()
    log_sums.fill_(-torch.inf)
    for row, query in enumerate(queries):
        slots = tables[row, firsts[row] : lasts[row] + 1].long()
        k, v = (x[slots].float().repeat_interleave(GROUP, 1) for x in (keys, values))
        logits = torch.einsum("hd,khd->hk", query.float(), k) * scale
        logits = torch.tanh(logits / cap) * cap if CAPPED else logits
        parts[row, :, 0] = torch.einsum("hk,khd->hd", logits.softmax(-1), v)
        log_sums[row, :, 0] = logits.logsumexp(-1)


def merge_parts(*arguments: Any, HAS_SINKS: bool, **constants: Any) -> None:
    parts, log_sums, sinks, out = arguments[:4]
    shares = torch.sigmoid(log_sums[:, :, 0] - sinks.float())[..., None] if HAS_SINKS else 1
    out[:] = parts[:, :, 0] * shares


def shortlist(*arguments: Any, **constants: Any) -> None:
    """It only fills its outputs. `mend` finds the whole answer."""
    for output in arguments[4:7]:
        output.zero_()


def mend(*arguments: Any, **constants: Any) -> None:
    x, weight, gain, bias = arguments[:4]
    values, latents, k = arguments[-3:]
    encoder = Encoder(weight=weight, gain=gain, bias=bias, k=k)
    encoder_reference.top_k(x, encoder, values[: len(x)], latents[: len(x)])


def above(*arguments: Any, **constants: Any) -> None:
    x, weight, gain, bias, threshold, places, values, count, room = arguments[:9]
    encoder = Encoder(weight=weight, gain=gain, bias=bias, threshold=threshold)
    active = encoder_reference.above_threshold(x, encoder)()
    count += len(active.places)
    for output, found in zip((places, values), active, strict=True):
        output[: len(found)] = found.flip(0)[:room]  # the kernel's order is not the rows'


def rope(*arguments: Any, rd: int, BACKWARD_PASS: bool, **constants: Any) -> None:
    query, key, query_out, key_out, cos, sin = arguments[:6]
    sin = -sin if BACKWARD_PASS else sin
    wide = (tensor.float() for tensor in (query, key, cos[:, :rd], sin[:, :rd]))
    query_out[:], key_out[:] = rotary.reference(*wide)


def swiglu(gate_and_up: Tensor, out: Tensor, *strides: int, **constants: Any) -> None:
    out[:] = gate.reference(gate_and_up.float())


def swiglu_backward(
    gradient: Tensor, gate_and_up: Tensor, out: Tensor, *strides: int, **constants: Any
) -> None:
    gates, ups = gate_and_up.float().chunk(2, -1)
    at_gates = torch.ops.aten.silu_backward(gradient * ups, gates)
    out[:] = torch.cat([at_gates, gradient * torch.nn.functional.silu(gates)], -1)


def install() -> None:
    STAND_INS.update(
        attend_tile=attend_tile,
        attend_part=attend_part,
        merge_parts=merge_parts,
        walk_chain=mixer_stand_ins.walk_chain,
        convolve_rows=mixer_stand_ins.convolve_rows,
        _shortlist=shortlist,
        _mend=mend,
        _above=above,
        _triton_rope_strided=rope,
        _swiglu_fused_gate_up_forward_kernel=swiglu,
        _swiglu_fused_gate_up_backward_kernel=swiglu_backward,
    )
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
