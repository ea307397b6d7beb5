"""Log-probabilities of chosen tokens, without holding the whole vocabulary's logits."""

from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.head import Head
from tailrace.kernels.linear import linear
from tailrace.kernels.precision import full_float32

_LOGITS_PER_CHUNK = {"cpu": 2**20, "cuda": 2**27}  # on a CPU, what stays in cache


@full_float32()
def vocabulary_logits(x: Tensor, head: Head, tokens: slice = slice(None)) -> Tensor:
    """Float32 [rows, tokens] from `x` [rows, d_model], already normed and in its own precision."""
    weight = head.unembed[tokens]
    if x.is_cuda and x.dtype.itemsize == 2:
        logits = _UnroundedProduct.apply(x, weight.to(x.dtype))  # type: ignore[no-untyped-call]
        return head.finish(logits, tokens)
    return head.finish(linear(x, weight).float(), tokens)


class _UnroundedProduct(torch.autograd.Function):
    """Half-precision inputs and float32 sums: in bfloat16, logits past 16 would be 0.125 apart."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (weight,) = context.saved_tensors
        return gradient.to(weight.dtype) @ weight, None


class _ReduceChunk(torch.autograd.Function):
    """Each row's log-sum-exp, and the logits at some places. It overwrites `logits`.

    `logsumexp` and indexing would make five more tensors of the chunk's size, there and back.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
        picked = logits[rows, columns]
        largest = logits.amax(-1).clamp_(min=torch.finfo(logits.dtype).min)  # all may be masked
        weights = logits.detach().sub_(largest[:, None]).exp_()
        sums = weights.sum(-1)
        context.save_for_backward(weights, sums, rows, columns)
        return sums.log() + largest, picked

    @staticmethod
    def backward(context: Any, of_log_sums: Tensor, of_picked: Tensor) -> tuple[Tensor, None, None]:
        weights, sums, rows, columns = context.saved_tensors
        gradient = weights * (of_log_sums / sums)[:, None]
        return gradient.index_put_((rows, columns), of_picked, accumulate=True), None, None


@full_float32()
def log_probs(x: Tensor, head: Head, rows: Tensor, tokens: Tensor) -> Tensor:
    """For each i, the log-probability of `tokens[i]` after the last-layer residual `x[rows[i]]`."""
    normed = head.normalize(x).to(x.dtype)
    # Rows of the unembedding that have to be widened, or read from disk, fill a chunk too.
    in_place = x.is_cuda and isinstance(head.unembed, Tensor) and head.unembed.dtype == x.dtype
    height = max(1, len(x)) if in_place else max(x.shape)
    width = max(1024, _LOGITS_PER_CHUNK[x.device.type] // height // 64 * 64)
    if width >= len(head.unembed):
        return vocabulary_logits(normed, head).log_softmax(-1)[rows, tokens]
    starts = range(0, len(head.unembed), width)
    picked = torch.zeros(len(tokens), device=x.device)
    # Made first: small tensors left between the chunks would stop glibc from reusing their memory.
    log_sums = picked.new_empty(len(starts), len(x))
    for chunk, start in enumerate(starts):
        logits = vocabulary_logits(normed, head, slice(start, start + width))
        columns = (tokens - start).clamp(0, logits.shape[1] - 1)
        log_sums[chunk], here = _ReduceChunk.apply(logits, rows, columns)  # type: ignore[no-untyped-call]
        # Chunks ascend, so the last one to pass this test is the token's own.
        picked = torch.where(tokens >= start, here, picked)
    return picked - log_sums.logsumexp(0)[rows]
