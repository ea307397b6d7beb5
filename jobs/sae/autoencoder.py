"""A sparse autoencoder or a transcoder of any site: every supported format in one form."""

import json
import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.engine.edits import Edit, Positions
from tailrace.engine.sites import Site, canonical
from tailrace.jobs.core.errors import InputError
from tailrace.kernels.encoder import Encoder, encode, reference
from tailrace.kernels.hashing import sha256
from tailrace.kernels.precision import full_float32

_NOT_IN_FINGERPRINT = ("site", "layer", "output_site", "check_fit")
Normalize = Literal["none", "center", "length", "standardize"]


class _Normalized(NamedTuple):
    """The encoder's input, and the mean and scale that take a reconstruction back."""

    input: Tensor
    mean: Tensor | float = 0.0
    scale: Tensor | float = 1.0


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SAE:
    """A sparse autoencoder or a transcoder. `tailrace.load_sae` gives one.

    `n_latents` is its number of latents. Their values are (u @ W_enc) × gain + b_enc, where u is
    the normalised input, less `b_dec` if asked.

    The code keeps the `k` largest positive values, or those above `threshold`, or with neither
    all the positive ones. The reconstruction is code @ W_dec + b_dec. A transcoder's is that of
    another site. `d_model` is the width of what it reads, with any heads end to end.
    """

    W_enc: Tensor  # [d_model, n_latents]
    b_enc: Tensor  # [n_latents]
    W_dec: Tensor  # [n_latents, d_out]
    b_dec: Tensor  # [d_out]
    site: Site | None = None  # what it reads; None where the checkpoint does not say
    layer: int | None = None  # the same, for an autoencoder of the residual stream alone
    head: int | None = None  # if it reads only this head of the site
    output_site: Site | None = None  # what a transcoder predicts
    k: int | None = None
    grouped: bool = False  # the largest of each of k runs of latents, not the k largest
    threshold: Tensor | None = None  # [n_latents]
    gain: Tensor | None = None  # [n_latents]
    subtract_b_dec: bool = True
    normalize: Normalize = "none"  # of each row: zero mean, norm √d_model, or zero mean, unit std
    W_skip: Tensor | None = None  # [d_out, d_model]; adds x @ W_skip.T to the reconstruction
    check_fit: bool = True  # try it on a model's residuals before MechELK uses it

    def __post_init__(self) -> None:
        if self.W_dec.ndim != 2 or not self.W_dec.numel():
            raise InputError(f"W_dec must be [n_latents, d_model], not {list(self.W_dec.shape)}")
        self._settle_sites()
        n, d_out = self.W_dec.shape
        d = len(self.W_enc) if self.is_transcoder else d_out
        shapes = {"W_enc": [d, n], "W_dec": [n, d_out], "b_dec": [d_out], "W_skip": [d_out, d]}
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

    def _settle_sites(self) -> None:
        site = self.layer if self.site is None else canonical(self.site)
        if self.layer not in (None, site):
            raise InputError(f"give a layer or a site, and not both {self.layer} and {site}")
        if self.output_site is not None:
            vars(self)["output_site"] = canonical(self.output_site)
            if self.subtract_b_dec or self.normalize != "none":
                raise InputError("a transcoder can neither subtract b_dec nor normalise its input")
        is_layer = isinstance(site, Integral) and not self.is_transcoder
        vars(self).update(site=site, layer=site if is_layer else None)  # it is frozen

    @property
    def is_transcoder(self) -> bool:
        return self.output_site is not None

    @property
    def d_model(self) -> int:
        return self.W_enc.shape[0]

    @property
    def d_out(self) -> int:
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
            if field.name not in _NOT_IN_FINGERPRINT and (field.name, value) != ("head", None):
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
        """The code of `x` [rows, d_model]: sparse (COO) float32 [rows, n_latents], on `device`.

        `x` may also be [rows, heads, d_head], as a store gives a site that has heads.
        """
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
        """Float32 [rows, d_out] from a sparse or dense code.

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
            y += self.own_rows(x).to(y) @ self.W_skip.T
        return y * scale + mean

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x), x)

    def own_rows(self, x: Tensor) -> Tensor:
        """What it reads [rows, d_model] of a site's rows: all of each, or its own head."""
        given = x
        if x.ndim == 3:
            x = x.flatten(1) if self.head is None else x[:, self.head : self.head + 1].flatten(1)
        if x.ndim != 2 or x.shape[1] != self.d_model:
            shape = list(given.shape)
            raise InputError(f"this autoencoder reads [rows, {self.d_model}], not {shape}")
        return x

    def clamp(self, latent: int, value: float, *, positions: Positions = "all") -> Edit:
        """An edit that holds one latent at a value, and keeps the reconstruction's error.

        Each row moves along the latent's decoder direction, by `value` less its own activation.

        Args:
            latent: The latent's number, from 0.
            value: The activation that it is given. 0 ablates it.
            positions: The tokens to edit, as for any `Edit`.
        """
        self.check_latent(latent)
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise InputError(f"a latent is clamped to a finite number, not {value!r}.")
        if self.site is None:
            raise InputError("this autoencoder does not say where it reads. Load it with layer=.")
        if self.is_transcoder:
            raise InputError(
                "a transcoder reads one site and writes another, so one edit cannot clamp it.\n"
                f"To steer, add a multiple of its W_dec[{latent}] at {self.output_site}."
            )
        # Without top-k no other latent has a say in this one's activation.
        sae, index = (self, int(latent)) if self.k else (self._only(int(latent)), 0)
        clamp = _Clamp(sae.to("cpu"), index, float(value))
        return Edit(site=self.site, heads=self.head, positions=positions, fn=clamp)

    def check_latent(self, latent: object) -> None:
        """Refuse what is not one of its latents' numbers."""
        if not (isinstance(latent, Integral) and 0 <= int(latent) < self.n_latents):
            raise InputError(f"there is no latent {latent}: they are 0 to {self.n_latents - 1}.")

    def _only(self, latent: int) -> Self:
        """The autoencoder with this latent alone."""
        own = slice(latent, latent + 1)
        tensors = self._tensors()
        parts: dict[str, Any] = {
            name: tensors[name][own].clone()
            for name in ("b_enc", "W_dec", "threshold", "gain")
            if name in tensors
        }
        return replace(self, W_enc=self.W_enc[:, own].clone(), W_skip=None, **parts)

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

    def __getstate__(self) -> dict[str, Any]:
        """Without what is derived, so that using it changes no hash of it."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __repr__(self) -> str:
        kind = f"k={self.k}" if self.k else "ReLU" if self.threshold is None else "JumpReLU"
        place = f"site={self.site!r}" if self.layer is None else f"layer={self.layer}"
        place += "" if self.head is None else f", head={self.head}"
        place += f", output_site={self.output_site!r}" if self.is_transcoder else ""
        return f"SAE({place}, d_model={self.d_model}, n_latents={self.n_latents}, {kind})"

    def _tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def _normalized(self, x: Tensor) -> _Normalized:
        x = self.own_rows(x).to(self.device)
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


@dataclass(frozen=True, eq=False)
class _Clamp:
    """The function of the edit that `SAE.clamp` makes."""

    sae: SAE
    latent: int
    value: float

    def __call__(self, rows: Tensor) -> Tensor:
        if rows.device not in (copies := _copies.setdefault(self, {})):
            copies[rows.device] = self.sae.to(rows.device)
        sae, x = copies[rows.device], rows.flatten(1)
        change = self.value - sae.encode_dense(x)[:, self.latent, None]
        shift = change * sae._normalized(x).scale * sae.W_dec[self.latent].float()
        return rows + shift.view_as(rows)


# Apart from the clamp, whose contents are its identity in a store.
_copies: WeakKeyDictionary[_Clamp, dict[torch.device, SAE]] = WeakKeyDictionary()
