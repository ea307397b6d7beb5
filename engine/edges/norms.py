"""A norm as plain tensors, so that it can be split among heads and folded into a projection."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

_LARGE, _SMALL = 128.0, 2.0**-10  # inputs at which eps does not count, and at which it does


class SplitNorm(NamedTuple):
    """It computes `centered(x) * scale(x) * weight + bias`."""

    weight: Tensor  # float32 [d_model]
    bias: Tensor
    centers: bool
    eps: float | None  # None if it does not normalise at all, as where a block has no norm

    @classmethod
    def measured(cls, norm: Callable[[Tensor], Tensor], like: Tensor) -> Self:
        """From a module's answers to a few rows like `like` [d_model]. The caller must check it."""
        signs = torch.ones_like(like)
        signs[::2] = -1
        rows = [0 * signs, signs.abs(), _LARGE * signs, 2 * _LARGE * signs, _SMALL * signs]
        answers = norm(torch.stack(rows)[None])[0].float()
        constant, large, larger, small = answers[1:] - answers[0]
        if larger.norm() > 1.5 * large.norm():
            return cls(large * signs / _LARGE, answers[0], False, None)
        eps = _SMALL**2 * (float(large.norm() / small.norm()) ** 2 - 1)
        return cls(large * signs, answers[0], bool(constant.norm() < 0.1 * large.norm()), abs(eps))

    def centered(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centers else x

    def scale(self, centered: Tensor) -> Tensor:
        """What each row is multiplied by, [..., 1]."""
        if self.eps is None:
            return torch.ones_like(centered[..., :1])
        norms = torch.linalg.vector_norm(centered, dim=-1, keepdim=True)
        return torch.rsqrt(norms**2 / centered.shape[-1] + self.eps)

    def unit(self, x: Tensor) -> Tensor:
        """`x` normalised, before the weight."""
        if self.eps is None:
            return x
        centered = self.centered(x)
        return centered * self.scale(centered)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias, self.unit(x), self.weight)
