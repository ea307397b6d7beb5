"""Option projection: the final norm, then only the options' rows of the unembedding.

The norm's weight is folded into those rows, so a logit is a dot product with the raw residual
times one scale a row, and the normed vector is never written.
"""

import importlib.util
import warnings
from functools import cache

import torch
from torch import Tensor

from tailrace.kernels.head import Head
from tailrace.kernels.linear import linear

MAX_FUSED = 26  # options; more are a matrix multiply
BLOCK_ELEMENTS = 1 << 20  # of residuals: read twice, the second time from the cache
_SMALL_TABLE = 32  # up to this, multiplying by every row is quicker than gathering some


def reference(x: Tensor, head: Head, options: Tensor | None = None) -> Tensor:
    """`project_options` as the model computes it, in float32 or wider. It is differentiable."""
    normed = head.normalize(x)
    weights = (head.unembed if options is None else head.unembed[options]).to(normed.dtype)
    logits = normed @ weights.T if weights.ndim == 2 else (weights @ normed[:, :, None])[..., 0]
    logits = head.cap(logits)
    return logits if options is None else logits.masked_fill(options < 0, -torch.inf)


def project_options(x: Tensor, head: Head, options: Tensor | None = None) -> Tensor:
    """Float32 logits [rows, n_options] of residuals `x` [rows, d_model].

    `options` indexes rows of `head.unembed`: [n_options] when shared, [rows, n_options] when not,
    None for all of them. An entry of -1 is padding, and its logit is -inf.
    """
    table = head.unembed
    if x.ndim != 2 or x.shape[1] != table.shape[1] or x.device != table.device:
        expected = f"[rows, {table.shape[1]}] on {table.device}"
        raise ValueError(f"expected {expected}, not {list(x.shape)} on {x.device}")
    if options is not None:
        if not options.ndim or options.shape[:-1] not in ((), (len(x),)):
            raise ValueError(f"options must be [n] or [{len(x)}, n], not {list(options.shape)}")
        options = options.to(x.device, torch.int64)
    if x.dtype == torch.float64 or (x.requires_grad and torch.is_grad_enabled()):
        return reference(x, head, options)
    n_options = len(table) if options is None else options.shape[-1]
    logits = x.new_empty(len(x), n_options, dtype=torch.float32)
    if not logits.numel():
        return logits
    fused = x.is_cuda and n_options <= MAX_FUSED and _has_cupy()
    (_fused if fused else _blocked)(x, head, options, logits)
    logits = head.cap(logits)
    return logits if options is None else logits.masked_fill_(options < 0, -torch.inf)


def fold(head: Head, rows: Tensor | slice) -> tuple[Tensor, Tensor | None]:
    """Float32 weights and offsets such that a logit is (x · weights) × scale + offset.

    Under layer norm each row of weights sums to 0, so that any constant may be taken from x.
    """
    table = head.unembed[rows].float()
    weights = table * head.norm_weight
    if head.norm == "layer":
        weights -= weights.mean(-1, keepdim=True)
    return weights, None if head.norm_bias is None else (table * head.norm_bias).sum(-1)


def _fused(x: Tensor, head: Head, options: Tensor | None, logits: Tensor) -> None:
    from tailrace.kernels.options_cuda import launch

    rows: Tensor | slice = slice(None)
    if options is not None and options.ndim == 1:
        rows, options = options, None
    elif options is not None and options.numel() < len(head.unembed):
        rows = options.flatten()
        options = torch.arange(len(rows), device=x.device).view(options.shape)
    launch(x, *fold(head, rows), options, logits, layer_norm=head.norm == "layer", eps=head.eps)


def _blocked(x: Tensor, head: Head, options: Tensor | None, logits: Tensor) -> None:
    size = max(1, BLOCK_ELEMENTS * (64 if x.is_cuda else 1) // x.shape[1])
    if options is not None and options.ndim == 2 and len(head.unembed) > _SMALL_TABLE:
        size = max(1, size // options.shape[1])
        for part, chosen, out in zip(*(t.split(size) for t in (x, options, logits)), strict=True):
            # Gathering costs most here, and folding would be another pass over what is gathered.
            table = head.unembed.index_select(0, chosen.flatten().relu()).float()
            out[:] = (head.normalize(part)[:, None] @ table.unflatten(0, chosen.shape).mT)[:, 0]
        return
    shared = options is not None and options.ndim == 1
    weights, offsets = fold(head, options if shared else slice(None))  # type: ignore[arg-type]
    # One buffer for all blocks: a fresh one each time costs more in page faults than the work.
    scratch = logits.new_empty(min(size, len(x)), x.shape[1])
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        part = x[rows]
        if head.norm == "layer" or part.dtype != torch.float32:
            part = scratch[: len(part)].copy_(part)
        if head.norm == "layer":
            part -= part.mean(1, keepdim=True)
        squares = torch.linalg.vector_norm(part, dim=1, keepdim=True).square_()
        found = linear(part, weights).mul_(squares.div_(x.shape[1]).add_(head.eps).rsqrt_())
        found = found if offsets is None else found.add_(offsets)
        logits[rows] = found if options is None or shared else found.gather(1, options[rows].relu())


@cache
def _has_cupy() -> bool:
    if importlib.util.find_spec("cupy") is None:
        warnings.warn("The lens is slower without CuPy: pip install cupy-cuda13x", stacklevel=3)
        return False
    return True
