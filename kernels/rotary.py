"""Rotary position embedding (RoPE) of queries and keys: on a GPU, one launch of Liger's kernel.

Dimension i of a head is rotated with dimension i + width / 2. Those past `width` are left alone.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from tailrace.kernels import checks

Rotate: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def reference(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`rotate` as it is defined."""
    half = cos.shape[-1] // 2
    cos, sin = cos[:, None, :half], sin[:, None, :half]

    def turn(x: Tensor) -> Tensor:
        first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    return turn(query), turn(key)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """New tensors from `query` and `key`, each [1, rows, its heads, d_head].

    `cos` and `sin` are [rows, width], with each angle in both halves, as transformers makes them.
    """
    backward = query.requires_grad and torch.is_grad_enabled()
    if query.is_cpu and backward:
        return reference(query, key, cos, sin)
    kernel = with_liger if query.is_cuda else _in_place
    heads, d_head, width = [query.shape[2], key.shape[2]], query.shape[3], cos.shape[-1]

    def trial() -> checks.Comparison:
        def on_slices(function: Rotate) -> Callable[..., Tensor]:
            """Queries and keys as they come from one product, with the values beside them."""
            return lambda qkv, *angles: torch.cat(
                function(*qkv.split([*heads, 1], 2)[:2], *angles), 2
            ).flatten(2)

        qkv = checks.noise(1, 5, sum(heads) + 1, d_head, like=query)
        angles = checks.noise(5, width // 2, like=cos, seed=1).repeat(1, 2)
        return checks.against_float64(
            on_slices(kernel),
            on_slices(reference),
            qkv,
            angles.cos(),
            angles.sin(),
            backward=backward,
        )

    variant = query.dtype, cos.dtype, *heads, d_head, width, backward
    if checks.passes("rotary embedding", query.device, trial, variant=variant):
        return kernel(query, key, cos, sin)
    return reference(query, key, cos, sin)


def with_liger(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The route of a GPU, with a fused backward pass too."""
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    rows_dimension = 1
    with torch.cuda.device_of(query):  # Triton launches on the current device
        query, key = LigerStridedRopeFunction.apply(
            query, key, cos, sin, cos.shape[-1], rows_dimension
        )
    return query, key


def _in_place(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """For a CPU: each output is the only tensor that is made."""
    width, half = cos.shape[-1], cos.shape[-1] // 2
    if width < query.shape[-1]:
        cos = torch.nn.functional.pad(cos, (0, query.shape[-1] - width), value=1.0)
    cos, sin = cos[:, None], sin[:, None, :half]

    def turn(x: Tensor) -> Tensor:
        out = x * cos
        out[..., :half].addcmul_(x[..., half:width], sin, value=-1)
        out[..., half:width].addcmul_(x[..., :half], sin)
        return out

    return turn(query), turn(key)
