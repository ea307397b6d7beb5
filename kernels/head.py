"""A model's final norm and some rows of its unembedding, as plain tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Head:
    """Everything between a residual and the logits of `tokens`.

    A logit is `cap(normalize(x) @ unembed.T + bias)`. A model's scaling of its logits is folded
    into the norm's weight and the biases.
    """

    norm: Literal["rms", "layer", "none", "own"]
    eps: float
    norm_weight: Tensor  # float32 [d_model]; what multiplies the normed vector, so Gemma's 1 + w
    norm_bias: Tensor | None  # float32 [d_model]
    tokens: Tensor  # int64 [n], ascending: the token id of each row of `unembed`
    unembed: Tensor  # [n, d_model]
    softcap: float | None
    bias: Tensor | None = None  # float32 [n]
    # Where `norm` is "own", the model's code from the residual to the unembedding's input.
    own: Callable[[Tensor], Tensor] | None = None

    def to(self, device: torch.device | str) -> Self:
        """The same head on another device."""
        moved: dict[str, Any] = {
            name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        return replace(self, **moved)

    def of_rows(self, rows: Tensor | slice) -> Self:
        """The head of some of these tokens, with their rows of the unembedding in float32."""
        bias = None if self.bias is None else self.bias[rows]
        return replace(
            self, tokens=self.tokens[rows], unembed=self.unembed[rows].float(), bias=bias
        )

    def normalize(self, x: Tensor) -> Tensor:
        """The final norm of `x` [rows, d_model], in float32 or wider."""
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.norm == "own":
            if self.own is None:
                raise ValueError("this head is a model's own code, which a store cannot hold")
            return self.own(x)
        if self.norm == "none":
            return x * self.norm_weight
        norm = F.rms_norm if self.norm == "rms" else F.layer_norm
        normed = norm(x, x.shape[-1:], self.norm_weight.to(x.dtype), eps=self.eps)
        return normed if self.norm_bias is None else normed + self.norm_bias

    def finish(self, products: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """The logits, from the normed vectors' products with these rows of the unembedding."""
        return self.cap(products if self.bias is None else products + self.bias[rows])

    def cap(self, logits: Tensor) -> Tensor:
        """Apply the logit soft cap, if the model has one."""
        if self.softcap is None:
            return logits
        return torch.tanh(logits / self.softcap) * self.softcap
