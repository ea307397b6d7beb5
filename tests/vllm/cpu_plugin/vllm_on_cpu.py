"""Runs the official vLLM wheel on a CPU, through vLLM's plugin entry points.

That wheel has CUDA kernels only. Here the few compiled CPU kernels that it lacks are written in
PyTorch, and its Triton kernels are interpreted. The scheduler, the paged cache, the model runner
(the one that GPUs use), the models and the parallelism are vLLM's own.
"""

import os
from functools import partial

import torch
import torch.nn.functional as F


def platform():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps Triton, although it has no driver
    os.environ["VLLM_CPU_CI_ENV"] = "1"
    return "vllm.platforms.cpu.CpuPlatform"


def supply_kernels():
    from vllm import _cpu_ops
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.model_executor.models import registry
    from vllm.v1.worker import cpu_worker  # noqa: F401 (it must precede the GPU's modules)
    from vllm.v1.worker.gpu import warmup
    from vllm.v1.worker.gpu.sample import sampler

    # Interpreted kernels need no warming, and would take longer to sample than the model to run.
    warmup.warmup_kernels = lambda *_: None
    sampler.gumbel_sample = partial(sample, sampler.gumbel_sample)
    # vLLM inspects each new architecture in a new interpreter, only to keep clear of CUDA.
    registry._run_in_subprocess = lambda inspect: inspect()
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.gelu_new = lambda out, x: out.copy_(F.gelu(x, approximate="tanh"))
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
    torch.ops._C.cpu_fused_moe = mix_experts


def sample(theirs, logits, requests, temperatures, *others, **keywords):
    if not temperatures[requests].any():
        return logits.argmax(-1)
    return theirs(logits, requests, temperatures, *others, **keywords)


def write_cache(key, value, key_cache, value_cache, slots, isa, **_):
    """The caches are [blocks, heads, block_size, d_head]."""
    real, size = slots >= 0, key_cache.shape[2]
    blocks, offsets = slots[real] // size, slots[real] % size
    key_cache[blocks, :, offsets] = key[: len(slots)][real]
    value_cache[blocks, :, offsets] = value[: len(slots)][real]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **how):
    starts, size = query_start_loc.tolist(), key_cache.shape[2]
    window, cap, sinks = how["sliding_window"], how["softcap"], how["s_aux"]
    for index, length in enumerate(seq_lens.tolist()):
        rows = slice(starts[index], starts[index + 1])
        blocks = block_table[index, : -(-length // size)]
        q = query[rows].transpose(0, 1)
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache)
        )
        behind = torch.arange(length - q.shape[1], length)[:, None] - torch.arange(length)
        seen = (behind >= 0) & (behind < (window if window > 0 else length))
        if cap or sinks is not None:
            k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
            scores = q @ k.mT * how["scale"]
            scores = (torch.tanh(scores / cap) * cap if cap else scores).masked_fill(
                ~seen, -torch.inf
            )
            total = scores.logsumexp(-1, keepdim=True)
            total = total if sinks is None else torch.logaddexp(total, sinks[:, None, None])
            mixed = (scores - total).exp() @ v
        else:
            mixed = F.scaled_dot_product_attention(
                q[None], k[None], v[None], seen, scale=how["scale"], enable_gqa=True
            )[0]
        output[rows] = mixed.transpose(0, 1)


def mix_experts(out, x, w13, w2, b13, b2, weights, chosen, weighted, activation, isa):
    total = torch.zeros_like(x)
    for expert in range(len(w13)):
        rows, ranks = (chosen == expert).nonzero(as_tuple=True)
        inner = F.linear(x[rows], w13[expert], None if b13 is None else b13[expert])
        if activation == "swigluoai":
            gate, up = inner[:, ::2].clamp(max=7), inner[:, 1::2].clamp(-7, 7)
            inner = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        else:
            gate, up = inner.chunk(2, -1)
            inner = {"silu": F.silu}[activation](gate) * up
        y = F.linear(inner, w2[expert], None if b2 is None else b2[expert])
        total.index_add_(0, rows, y if weighted else y * weights[rows, ranks, None].to(y))
    out.copy_(total)
