"""Option projection: the final norm, then only the options' rows of the unembedding.

The norm's weight is folded into those rows, so a logit is a dot product with the raw residual
times one scale a row, and the normed vector is never written.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from tailrace.kernels import checks, options_cuda
from tailrace.kernels.head import Head
from tailrace.kernels.linear import linear
from tailrace.kernels.precision import full_float32

# Fills its last argument, logits before their bias and cap, from the three of `project_options`.
OptionsRoute: TypeAlias = Callable[[Tensor, Head, Tensor | None, Tensor], None]

MAX_FUSED_OPTIONS = 26  # more are a matrix multiply
BLOCK_ELEMENTS = 1 << 20  # of residuals: read twice, the second time from the cache
_SMALL_TABLE = 32  # up to this, multiplying by every row is quicker than gathering some


@full_float32()
def reference(x: Tensor, head: Head, options: Tensor | None = None) -> Tensor:
    """`project_options` as the model computes it, in float32 or wider. It is differentiable."""
    normed = head.normalize(x)
    weights = (head.unembed if options is None else head.unembed[options]).to(normed.dtype)
    logits = normed @ weights.T if weights.ndim == 2 else (weights @ normed[:, :, None])[..., 0]
    logits = head.finish(logits, slice(None) if options is None else options)
    return logits if options is None else logits.masked_fill(options < 0, -torch.inf)


@full_float32()
def project_options(
    x: Tensor, head: Head, options: Tensor | None = None, route: OptionsRoute | None = None
) -> Tensor:
    """Float32 logits [rows, n_options] of residuals `x` [rows, d_model].

    `options` indexes rows of `head.unembed`: [n_options] when shared, [rows, n_options] when not,
    None for all of them. An entry of -1 is padding, and its logit is -inf. A `route` that is
    given, `fused` or `blocked`, runs unchecked. That is for tests and benchmarks.
    """
    table, d_model = head.unembed, len(head.norm_weight)
    if x.ndim != 2 or x.shape[1] != d_model or x.device != table.device:
        expected = f"[rows, {d_model}] on {table.device}"
        raise ValueError(f"expected {expected}, not {list(x.shape)} on {x.device}")
    if options is not None:
        if not options.ndim or options.shape[:-1] not in ((), (len(x),)):
            raise ValueError(f"options must be [n] or [{len(x)}, n], not {list(options.shape)}")
        options = options.to(x.device, torch.int64)
    is_norm = head.norm in ("rms", "layer")
    if x.dtype == torch.float64 or (x.requires_grad and torch.is_grad_enabled()) or not is_norm:
        return reference(x, head, options)
    n_options = len(table) if options is None else options.shape[-1]
    logits = x.new_empty(len(x), n_options, dtype=torch.float32)
    if not logits.numel():
        return logits
    route = route or _checked_route(x, head, options, n_options)
    if route is None:
        return reference(x, head, options)
    route(x, head, options, logits)
    logits = head.finish(logits, slice(None) if options is None else options)
    return logits if options is None else logits.masked_fill_(options < 0, -torch.inf)


def fused(x: Tensor, head: Head, options: Tensor | None, logits: Tensor) -> None:
    """The route of a GPU: one kernel, which reads each residual once."""
    rows: Tensor | slice = slice(None)
    if options is not None and options.ndim == 1:
        rows, options = options, None
    elif options is not None and options.numel() < len(head.unembed):
        rows = options.flatten()
        options = torch.arange(len(rows), device=x.device).view(options.shape)
    weights, offsets = _fold_norm(head, rows)
    layer_norm = head.norm == "layer"
    options_cuda.launch(x, weights, offsets, options, logits, layer_norm=layer_norm, eps=head.eps)


def blocked(x: Tensor, head: Head, options: Tensor | None, logits: Tensor) -> None:
    """The route of any device: a matrix multiply for each block of rows."""
    size = max(1, BLOCK_ELEMENTS * (64 if x.is_cuda else 1) // x.shape[1])
    shared: Tensor | slice = slice(None)
    if options is not None and options.ndim == 1:
        shared, options = options, None
    if options is not None and len(head.unembed) > _SMALL_TABLE:
        size = max(1, size // options.shape[1])
        for part, chosen, out in zip(*(t.split(size) for t in (x, options, logits)), strict=True):
            # Gathering costs most here, and folding would be another pass over what is gathered.
            table = head.unembed.index_select(0, chosen.flatten().relu()).float()
            out[:] = (head.normalize(part)[:, None] @ table.unflatten(0, chosen.shape).mT)[:, 0]
        return
    weights, offsets = _fold_norm(head, shared)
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
        logits[rows] = found if options is None else found.gather(1, options[rows].relu())


class _FoldedHead(NamedTuple):
    """A logit is (x · weights) × scale + offset, where the scale is the norm's for that x."""

    weights: Tensor  # float32 [n, d_model]
    offsets: Tensor | None  # float32 [n]


def _fold_norm(head: Head, rows: Tensor | slice) -> _FoldedHead:
    """Under layer norm each row of weights sums to 0, so that any constant may be taken from x."""
    table = head.unembed[rows].float()
    weights = table * head.norm_weight
    if head.norm == "layer":
        weights -= weights.mean(-1, keepdim=True)
    offsets = None if head.norm_bias is None else (table * head.norm_bias).sum(-1)
    return _FoldedHead(weights, offsets)


def _checked_route(
    x: Tensor, head: Head, options: Tensor | None, n_options: int
) -> OptionsRoute | None:
    """The fastest route that equals the reference on this device, if any does."""
    per_row = options is not None and options.ndim == 2
    kind = x.dtype, x.shape[1], head.norm, per_row

    def passes(name: str, route: OptionsRoute, count: int) -> bool:
        def trial() -> checks.Comparison:
            return _trial(route, x, head, count, per_row)

        return checks.passes(name, x.device, trial, variant=(*kind, count))

    fits = x.is_cuda and n_options <= MAX_FUSED_OPTIONS
    if fits and passes("fused option projection", fused, n_options):
        return fused
    return blocked if passes("blocked option projection", blocked, 5) else None


def _trial(
    route: OptionsRoute, x: Tensor, like: Head, n_options: int, per_row: bool
) -> checks.Comparison:
    """Nineteen rows, which fill no last warp, with an outlier and a large mean among them."""
    d_model, host = x.shape[1], torch.empty(0, dtype=torch.float32, device="cpu")
    norm_weight, norm_bias = checks.noise(2, d_model, like=host, seed=1)
    head = Head(
        norm=like.norm,
        eps=1e-2,
        norm_weight=norm_weight,
        norm_bias=norm_bias if like.norm == "layer" else None,
        tokens=torch.arange(29),
        unembed=checks.noise(29, d_model, like=host, seed=2) / d_model**0.5,
        softcap=None,
    )
    rows = checks.noise(19, d_model, like=host) * torch.logspace(-1, 2, 19)[:, None]
    rows[0, 0] = 19_000
    rows[9] += 100
    rows = rows.to(x.dtype)
    options = (torch.arange(19 * n_options) * 7 % 29).view(19, n_options)
    options = options if per_row else options[0]
    actual = project_options(rows.to(x.device), head.to(x.device), options, route)
    # As one row, since a row of one small logit would make its rounding look large.
    return checks.Comparison(actual.flatten(), reference(rows.double(), head, options).flatten())
