"""What a sparse autoencoder's encoder computes, in plain PyTorch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.precision import full_float32

DENSE_ELEMENTS = 1 << 26  # of the code that is held at once, when this file stands in for a kernel


@dataclass(frozen=True, kw_only=True, eq=False)
class Encoder:
    """A latent's pre-activation is (x · weight) × gain + bias. It is active if it is selected.

    The selection is `threshold` (JumpReLU, or ReLU at 0), or `k`: the k largest (TopK), or with
    `grouped` the largest of each of k runs of latents. A value of 0 or less is never active.
    """

    weight: Tensor  # [n_latents, d_model], contiguous
    bias: Tensor  # float32 [n_latents]
    gain: Tensor | None = None  # float32 [n_latents]; apart from `weight`, which it would round
    threshold: Tensor | None = None  # float32 [n_latents], none below 0
    k: int | None = None
    grouped: bool = False

    def __post_init__(self) -> None:
        if (self.k is None) == (self.threshold is None):
            raise ValueError("an encoder has either k or a threshold")
        if self.k is not None and not 1 <= self.k <= len(self.weight):
            raise ValueError(f"k must be from 1 to {len(self.weight)}, not {self.k}")

    def check(self, x: Tensor) -> None:
        """Refuse an `x` that is not [rows, d_model] on this encoder's device."""
        if x.ndim != 2 or x.shape[1] != self.weight.shape[1] or x.device != self.weight.device:
            raise ValueError(
                f"expected [rows, {self.weight.shape[1]}] on {self.weight.device}, "
                f"not {list(x.shape)} on {x.device}"
            )

    def to(self, device: torch.device | str) -> "Encoder":
        """The same encoder on another device."""
        return replace(
            self,
            weight=self.weight.to(device),
            bias=self.bias.to(device),
            gain=None if self.gain is None else self.gain.to(device),
            threshold=None if self.threshold is None else self.threshold.to(device),
        )


class TopK(NamedTuple):
    """Each row's k largest, in no order. A row with fewer positive values is padded with zeros."""

    values: Tensor  # float32 [rows, k]
    latents: Tensor  # int64 [rows, k]


class Active(NamedTuple):
    """The active latents of some rows."""

    places: Tensor  # int64, ascending: row × n_latents + latent
    values: Tensor  # float32

    @classmethod
    def join(cls, parts: list["Active"], like: Tensor) -> "Active":
        """The parts one after another, on the device of `like`. There may be none."""
        if not parts:
            return cls(like.new_empty(0, dtype=torch.int64), like.new_empty(0, dtype=torch.float32))
        return parts[0] if len(parts) == 1 else cls(*map(torch.cat, zip(*parts, strict=True)))


@full_float32()
def pre_activations(x: Tensor, encoder: Encoder) -> Tensor:
    """Every latent's value before the selection: [rows, n_latents], in float32 or wider."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    values = x.to(dtype) @ encoder.weight.to(dtype).T
    return (values if encoder.gain is None else values * encoder.gain) + encoder.bias


def reference(x: Tensor, encoder: Encoder) -> Tensor:
    """The dense code [rows, n_latents], in float32 or wider."""
    values = pre_activations(x, encoder)
    if encoder.k is None:
        assert encoder.threshold is not None
        return values * (values > encoder.threshold)
    groups = values.unflatten(1, (encoder.k if encoder.grouped else 1, -1))
    best, where = groups.topk(1 if encoder.grouped else encoder.k)
    return torch.zeros_like(groups).scatter(2, where, best.relu()).flatten(1)


def top_k(x: Tensor, encoder: Encoder, values: Tensor, latents: Tensor) -> None:
    """Fill `values` and `latents` [rows, k] from the dense code."""
    for rows, code in _dense_codes(x, encoder):
        values[rows], latents[rows] = code.topk(values.shape[1], sorted=False)


def above_threshold(x: Tensor, encoder: Encoder) -> Callable[[], Active]:
    """The active latents, from the dense code."""
    parts = []
    for rows, code in _dense_codes(x, encoder):
        places = code.flatten().nonzero()[:, 0]
        parts.append(Active(places + rows.start * code.shape[1], code.flatten()[places].float()))
    return lambda: Active.join(parts, like=x)


def _dense_codes(x: Tensor, encoder: Encoder) -> Iterator[tuple[slice, Tensor]]:
    wide = replace(encoder, weight=encoder.weight.float())  # once, and not for each run of rows
    step = max(1, DENSE_ELEMENTS // len(encoder.weight))
    for start in range(0, len(x), step):
        yield slice(start, start + step), reference(x[start : start + step], wide)
