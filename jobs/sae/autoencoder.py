"""A sparse autoencoder of the residual stream: every supported format in one form."""

import json
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.jobs.core.errors import InputError
from tailrace.kernels.encoder import Encoder, encode, reference
from tailrace.kernels.hashing import sha256
from tailrace.kernels.precision import full_float32

Normalize = Literal["none", "center", "length", "standardize"]


class _Normalized(NamedTuple):
    """The encoder's input, and the mean and scale that take a reconstruction back."""

    input: Tensor
    mean: Tensor | float = 0.0
    scale: Tensor | float = 1.0


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SAE:
    """values = (u @ W_enc) × gain + b_enc, where u is the normalised input, less `b_dec` if asked.

    The code keeps the `k` largest positive values, or those above `threshold`, or with neither
    all the positive ones. The reconstruction is code @ W_dec + b_dec.
    """

    W_enc: Tensor  # [d_model, n_latents]
    b_enc: Tensor  # [n_latents]
    W_dec: Tensor  # [n_latents, d_model]
    b_dec: Tensor  # [d_model]
    layer: int | None = None  # None where the checkpoint does not say
    k: int | None = None
    grouped: bool = False  # the largest of each of k runs of latents, not the k largest
    threshold: Tensor | None = None  # [n_latents]
    gain: Tensor | None = None  # [n_latents]
    subtract_b_dec: bool = True
    normalize: Normalize = "none"  # of each row: zero mean, norm √d_model, or zero mean, unit std
    W_skip: Tensor | None = None  # [d_model, d_model]; adds x @ W_skip.T to the reconstruction
    check_fit: bool = True  # try it on a model's residuals before MechELK uses it

    def __post_init__(self) -> None:
        if self.W_dec.ndim != 2 or not self.W_dec.numel():
            raise InputError(f"W_dec must be [n_latents, d_model], not {list(self.W_dec.shape)}")
        n, d = self.W_dec.shape
        shapes = {"W_enc": [d, n], "W_dec": [n, d], "b_dec": [d], "W_skip": [d, d]}
        for name, tensor in self._tensors().items():
            if list(tensor.shape) != (shape := shapes.get(name, [n])):
                raise InputError(f"{name} is {list(tensor.shape)}, but W_dec calls for {shape}")
            # The kernels read a latent's weights as one run, and all else in float32.
            tensor = tensor.detach()
            tensor = tensor.T.contiguous().T if name == "W_enc" else tensor.contiguous()
            narrow = name in ("W_enc", "W_dec") and tensor.dtype.itemsize == 2
            object.__setattr__(self, name, tensor if narrow else tensor.float())
        if self.k is not None and (not 1 <= self.k <= n or self.threshold is not None):
            raise InputError(f"k must be from 1 to {n} and have no threshold beside it")
        if self.grouped and (self.k is None or n % self.k):
            raise InputError(f"{n} latents do not fall into k = {self.k} equal groups")

    @property
    def d_model(self) -> int:
        return self.W_dec.shape[1]

    @property
    def n_latents(self) -> int:
        return self.W_dec.shape[0]

    @property
    def device(self) -> torch.device:
        return self.W_dec.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any weight or setting that changes the numbers, and not with the device."""
        parts: list[Any] = []
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Tensor):
                stored = value.T if field.name == "W_enc" else value
                parts.append(stored.cpu().flatten().view(torch.uint8).numpy())
                value = [str(value.dtype), *value.shape]
            if field.name not in ("layer", "check_fit"):
                parts.append(json.dumps([field.name, value]).encode())
        return sha256(*parts)[:32]

    def to(
        self, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> Self:
        """On another device, or with W_enc and W_dec in another precision."""
        tensors = self._tensors()
        moved: dict[str, Any] = {
            name: tensor.to(device, dtype if name in ("W_enc", "W_dec") else None)
            for name, tensor in tensors.items()
        }
        return self if all(moved[n] is tensors[n] for n in moved) else replace(self, **moved)

    def encode(self, x: Tensor) -> Tensor:
        """The code of `x` [rows, d_model]: sparse (COO) float32 [rows, n_latents], on `device`."""
        u = self.encoder_input(x)
        # A NaN loses every comparison, so its row would get an empty code.
        if u.numel() and not torch.stack(u.aminmax()).isfinite().all():
            raise InputError("the vectors to encode hold NaN or infinity")
        return encode(u, self.encoder)

    @full_float32()
    def encode_dense(self, x: Tensor) -> Tensor:
        """The code as a dense tensor, for a few rows. Differentiable, and never waits for a GPU."""
        return reference(self.encoder_input(x), self.encoder)

    def encoder_input(self, x: Tensor) -> Tensor:
        """`x` [rows, d_model] as `encoder` takes it: on `device`, and normalised if need be."""
        return self._normalized(x).input

    @full_float32()
    def decode(self, code: Tensor, x: Tensor | None = None, *, widen: bool = True) -> Tensor:
        """Float32 [rows, d_model] from a sparse or dense code.

        An autoencoder that normalises each row, or has a skip connection, also needs the input `x`.
        Without `widen`, a 16-bit decoder's sums are rounded to 16 bits, which is quicker.
        """
        if code.ndim != 2 or code.shape[1] != self.n_latents:
            raise InputError(f"a code is [rows, {self.n_latents}], not {list(code.shape)}")
        code = code.to(self.device).to_sparse_coo().coalesce()
        (rows, latents), weights = code.indices(), self.W_dec
        if widen and weights.dtype != torch.float32:
            used, latents = latents.unique(return_inverse=True)
            weights = weights[used].float()
        starts = torch.searchsorted(rows, torch.arange(len(code), device=self.device))
        values = code.values().to(weights.dtype)
        y = F.embedding_bag(latents, weights, starts, mode="sum", per_sample_weights=values)
        y = y + self.b_dec
        if self.normalize == "none" and self.W_skip is None:
            return y
        if x is None:
            raise InputError("this autoencoder's output depends on its input: call decode(code, x)")
        _, mean, scale = self._normalized(x)
        if self.W_skip is not None:
            y += x.to(y) @ self.W_skip.T
        return y * scale + mean

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x), x)

    @cached_property
    def encoder(self) -> Encoder:
        """The encoder as the kernels take it, with `b_dec` folded into its bias."""
        weight, bias, threshold = self.W_enc.T, self.b_enc, None
        if self.subtract_b_dec:
            # Subtracting it from a 16-bit input would round that input again.
            shift = torch.cat([part.double() @ self.b_dec.double() for part in weight.split(256)])
            bias = (bias - (shift if self.gain is None else shift * self.gain)).float()
        if self.k is None:
            threshold = torch.zeros_like(bias) if self.threshold is None else self.threshold.relu()
        return Encoder(
            weight=weight,
            bias=bias,
            gain=self.gain,
            threshold=threshold,
            k=self.k,
            grouped=self.grouped,
        )

    def __repr__(self) -> str:
        kind = f"k={self.k}" if self.k else "ReLU" if self.threshold is None else "JumpReLU"
        return (
            f"SAE(layer={self.layer}, d_model={self.d_model}, n_latents={self.n_latents}, {kind})"
        )

    def _tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def _normalized(self, x: Tensor) -> _Normalized:
        if x.ndim != 2 or x.shape[1] != self.d_model:
            raise InputError(f"this autoencoder reads [rows, {self.d_model}], not {list(x.shape)}")
        x = x.to(self.device)
        if self.normalize == "none":
            return _Normalized(x)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.normalize == "length":
            scale = x.norm(dim=1, keepdim=True) / self.d_model**0.5
            scale = scale.masked_fill(scale == 0, 1)
            return _Normalized(x / scale, scale=scale)
        mean = x.mean(1, keepdim=True)
        if self.normalize == "center":
            return _Normalized(x - mean, mean)
        std = x.std(1, keepdim=True)
        return _Normalized((x - mean) / (std + 1e-5), mean, std)
