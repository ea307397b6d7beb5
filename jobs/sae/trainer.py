"""One layer's autoencoder in training: its weights, its optimiser and one step."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam

from tailrace.engine.sites import Site
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.quality import OUTLIER_NORM_RATIO, outlier_norm
from tailrace.kernels.encoder import Encoder, top_k
from tailrace.kernels.linear import linear
from tailrace.kernels.precision import full_float32
from tailrace.store.tensors import load_tensors, save_tensors

_WEIGHTS = ("W_enc", "b_enc", "W_dec", "b_dec")
_SAMPLE_ROWS = 1 << 14  # for the input's mean and scale
_RESAMPLE_EVERY = 16  # steps
_RESAMPLE_UNTIL = 0.7  # of the run, so that a resampled latent has time to learn


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """Every number that a trainer needs. It has either `k` or `l1`."""

    n_latents: int
    k: int | None
    l1: float | None
    lr: float
    steps: int
    dead_after: int  # rows without firing
    seed: int


class Gradients(NamedTuple):
    """What one batch gives."""

    of_weights: list[Tensor]  # of loss × elements / 2, in the order of _WEIGHTS
    error: Tensor  # [batch, d_model]: the reconstruction less the input
    fired: Tensor  # bool [n_latents]


class SAETrainer:
    """Learns on inputs shifted to zero mean and scaled to unit variance per element.

    The loss is the mean squared error per element, plus `l1` × the sum of a row's code. Decoder
    rows keep unit norm. W_enc is held as [n_latents, d_model]. Gradients are written by hand:
    with top-k they touch only the active latents, so the encoder is the one dense product.
    """

    def __init__(self, config: TrainerConfig, state: dict[str, Tensor]) -> None:
        self.config, self.state = config, state
        self.step = int(state.pop("step"))

    @classmethod
    @full_float32()
    def begin(cls, config: TrainerConfig, rows: Tensor, device: torch.device) -> "SAETrainer":
        """Start each latent at one of `rows`, which converges far sooner than a random start."""
        generator, n = (
            torch.Generator().manual_seed(config.seed),
            config.n_latents,
        )
        order = torch.randperm(len(rows), generator=generator)
        sample = rows[order[:_SAMPLE_ROWS]].float()
        longest = outlier_norm(sample)
        sample = sample[sample.norm(dim=1) <= longest]
        mean = sample.mean(0)
        scale = (sample - mean).square().mean().sqrt()
        if not scale > 1e-6 * longest / sample.shape[1] ** 0.5:
            raise InputError("a layer's rows are all the same. Train on more varied tokens.")
        starts = (rows[order[torch.arange(n) % len(rows)]] - mean) / scale
        W_dec = F.normalize(starts + 0.2 * torch.randn(starts.shape, generator=generator))
        state = {"W_enc": W_dec.clone(), "b_enc": torch.zeros(n), "W_dec": W_dec}
        state["b_dec"] = torch.zeros_like(mean)
        for name in _WEIGHTS:
            state |= {f"{name}.{moment}": torch.zeros_like(state[name]) for moment in ("m", "v")}
        state |= {"mean": mean, "scale": scale, "longest": longest}
        state |= {"idle": torch.zeros(n, dtype=torch.int64), "step": torch.tensor(0)}
        trainer = cls(config, {name: tensor.to(device) for name, tensor in state.items()})
        trainer._fit_encoder_scale(trainer._prepared(sample[:256]))
        return trainer

    @classmethod
    def load(cls, config: TrainerConfig, file: Path, device: torch.device) -> "SAETrainer":
        state = load_tensors(file).tensors
        return cls(config, {name: tensor.to(device) for name, tensor in state.items()})

    def save(self, file: Path) -> None:
        save_tensors(file, self.state | {"step": torch.tensor(self.step)})

    @full_float32()
    def finished(self, site: Site) -> SAE:
        """The autoencoder of raw residuals. Its code is in their units."""
        W_enc, b_enc, W_dec, b_dec = (self.state[name].cpu() for name in _WEIGHTS)
        mean, scale = self.state["mean"].cpu(), self.state["scale"].cpu()
        return SAE(
            W_enc=W_enc.T,
            b_enc=b_enc * scale - W_enc @ mean,
            W_dec=W_dec,
            b_dec=b_dec * scale + mean,
            subtract_b_dec=False,
            site=site,
            k=self.config.k,
        )

    @full_float32()
    def learn(self, rows: Tensor) -> None:
        """One step on `rows` [batch, d_model]."""
        x, state = self._prepared(rows), self.state
        gradients, error, fired = self.gradients(x)
        # Only the part of a decoder row's gradient that turns it: its norm is fixed.
        of_decoder = gradients[_WEIGHTS.index("W_dec")]
        along = torch.linalg.vecdot(of_decoder, state["W_dec"])
        of_decoder.addcmul_(state["W_dec"], along[:, None], value=-1)
        done, steps = self.step, self.config.steps
        adam(
            [state[name] for name in _WEIGHTS],
            gradients,
            [state[f"{name}.m"] for name in _WEIGHTS],
            [state[f"{name}.v"] for name in _WEIGHTS],
            [],
            [x.new_full((), done) for _ in _WEIGHTS],
            lr=self.config.lr * min(1, (done + 1) / (0.02 * steps), 2 * (1 - done / steps)),
            beta1=0.9,
            beta2=0.99,
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
            fused=True,
        )
        state["W_dec"] /= state["W_dec"].norm(dim=1, keepdim=True)
        state["idle"].add_(len(x)).masked_fill_(fired, 0)
        self.step += 1
        if self.step % _RESAMPLE_EVERY == 0 and self.step < _RESAMPLE_UNTIL * steps:
            self._resample(error)

    def gradients(self, x: Tensor) -> Gradients:
        """`x` [batch, d_model] is already shifted and scaled."""
        return self._relu_gradients(x) if self.config.k is None else self._top_k_gradients(x)

    def _top_k_gradients(self, x: Tensor) -> Gradients:
        W_enc, b_enc, W_dec, b_dec = (self.state[name] for name in _WEIGHTS)
        dtype = torch.bfloat16 if x.is_cuda else x.dtype
        encoder = Encoder(weight=W_enc.to(dtype), bias=b_enc, k=self.config.k)
        values, latents = top_k(x.to(dtype), encoder)
        with torch.enable_grad():
            code = values.clone().requires_grad_()
            y = F.embedding_bag(latents, W_dec, per_sample_weights=code, mode="sum")
        error = y.detach() + b_dec - x
        code_grad = torch.autograd.grad(y, code, error)[0] * (values > 0)
        # Sorted by latent, each latent's gradient is a weighted sum of rows: an embedding bag too.
        ascending, order = latents.flatten().int().sort(stable=True)
        starts = torch.searchsorted(ascending, torch.arange(len(W_dec), device=x.device))
        rows = order // latents.shape[1]

        def sums(table: Tensor, weights: Tensor) -> Tensor:
            ordered = weights.take(order)
            return F.embedding_bag(rows, table, starts, per_sample_weights=ordered, mode="sum")

        def totals(weights: Tensor) -> Tensor:
            return torch.zeros_like(b_enc).index_add_(0, latents.flatten(), weights.flatten())

        gradients = [
            sums(x, code_grad),
            totals(code_grad),
            sums(error, values),
            error.sum(0),
        ]
        return Gradients(gradients, error, fired=totals(values) > 0)

    def _relu_gradients(self, x: Tensor) -> Gradients:
        assert self.config.l1 is not None
        W_enc, b_enc, W_dec, b_dec = (self.state[name] for name in _WEIGHTS)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
            code = linear(x, W_enc, b_enc).relu_()
            error = code @ W_dec + b_dec - x
            code_grad = linear(error, W_dec).add_(self.config.l1 * x.shape[1] / 2).mul_(code > 0)
            gradients = [code_grad.T @ x, code_grad.sum(0), code.T @ error, error.sum(0)]
        return Gradients([each.float() for each in gradients], error, fired=code.amax(0) > 0)

    def _prepared(self, rows: Tensor) -> Tensor:
        x = rows.to(self.state["mean"].device).float()
        # A row of outlier norm is cut to the median norm: it would outweigh thousands in the loss.
        share = self.state["longest"] / x.norm(dim=1, keepdim=True)
        x = x * torch.where(share < 1, share / OUTLIER_NORM_RATIO, 1)
        return x.sub_(self.state["mean"]).div_(self.state["scale"])

    def _fit_encoder_scale(self, x: Tensor) -> None:
        """Make the first reconstructions as large as they should be, and a ReLU code sparse."""
        W_enc, b_enc, _, b_dec = (self.state[name] for name in _WEIGHTS)
        if self.config.k is None:
            active = min(max(1, x.shape[1] // 8), len(W_enc))
            b_enc -= linear(x, W_enc).topk(active).values[:, -1].median()
        y = self.gradients(x).error + x - b_dec
        factor = ((y * x).sum() / y.square().sum().clamp(min=1e-12)).clamp(min=1e-4)
        W_enc *= factor
        b_enc *= factor

    def _resample(self, error: Tensor) -> None:
        """Point dead latents at what the worst reconstructions lack."""
        state = self.state
        dead = (state["idle"] >= self.config.dead_after).nonzero()[: len(error) // 4 + 1, 0]
        if not len(dead):
            return
        missed = -error[error.norm(dim=1).topk(len(dead)).indices]
        state["W_dec"][dead] = F.normalize(missed + 1e-12)
        state["W_enc"][dead] = state["W_dec"][dead] * state["W_enc"].norm(dim=1).median()
        state["b_enc"][dead] = state["b_enc"].median()
        state["idle"][dead] = 0
        for name in ("W_enc", "b_enc", "W_dec"):
            # A second moment of zero would make the next steps as large as Adam's can be.
            state[f"{name}.m"][dead], state[f"{name}.v"][dead] = 0, state[f"{name}.v"].mean()
