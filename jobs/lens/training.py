"""Training one layer's affine map, after which the logit lens matches the model's output.

The whole vocabulary costs many times more than the map itself, so it is used sparingly. Each map
starts as the least-squares fit to the last layer, which needs no vocabulary at all. It is then
trained on the KL divergence from the model's output over a sample of the vocabulary. Only choosing
those samples, once for all layers, and the held-out metrics use every token.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.engine.parallel.devices import pick_device
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import progress_bar
from tailrace.jobs.core.spans import BLOCK_BYTES, Spans, read
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.translators import translator_table
from tailrace.jobs.lens.settings import TranslatorSettings
from tailrace.kernels.head import Head
from tailrace.kernels.precision import full_float32

_BATCH_ROWS = 256
_NORMS: dict[str, Callable[..., Tensor]] = {"rms": F.rms_norm, "layer": F.layer_norm}
_RIDGE = 1e-3  # of the median variance
_EVEN_SHARE = 0.25  # of the sampled tokens are drawn evenly, so that none can gain mass unseen


class TextSplit(NamedTuple):
    """A store's text, with no related items on both sides."""

    training: Spans
    trained_on: Array  # the record by which those items are recognised
    held_out_rows: Array
    held_out_items: Array  # each of those rows' item
    held_out_groups: Array  # and its group of related items


class LensBatch(NamedTuple):
    """One step's rows, and the sample of the vocabulary that it is trained on."""

    rows: Array
    tokens: Tensor
    offsets: Tensor  # minus the log of each token's chance of being sampled


class _LeastSquaresMap(NamedTuple):
    """The least-squares map: x -> weight @ whiten @ (x - mean) + bias."""

    mean: Tensor
    whiten: Tensor
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True, kw_only=True)
class TranslatorTrainer:
    """Trains any layer's map, here or in a Ray task."""

    store: Store
    head: Head
    split: TextSplit
    batches: list[LensBatch]
    settings: TranslatorSettings
    device: str

    @full_float32()
    def __call__(self, layer: int) -> pa.Table:
        head = self.head.to(pick_device(self.device))
        with torch.inference_mode(False), torch.enable_grad():
            weight, bias = self._descend(head, layer, self._least_squares(head, layer))
        tuned, plain = self._divergences(head, layer, weight, bias)
        tensors = {"weight": weight, "bias": bias, "divergence": tuned, "plain": plain}
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        if not all(np.isfinite(values).all() for values in arrays.values()):
            raise InputError(
                f"the tuned lens is not finite at layer {layer}. Use a smaller --learning-rate."
            )
        return translator_table(layer, **arrays, trained_on=self.split.trained_on)

    def _read(self, layer: int, rows: Array, device: torch.device) -> tuple[Tensor, Tensor]:
        """Float32 residuals [rows, d_model] at `layer`, and at the last."""
        layers = (layer, self.store.provenance["depth"])
        x, final = (read(self.store, n, rows).to(device).float() for n in layers)
        return x, final

    def _least_squares(self, head: Head, layer: int) -> _LeastSquaresMap:
        """The fit of the normed last layer on this one, whitened."""
        d, device = self.store.d_model, head.unembed.device
        moments = torch.zeros(d + 1, 2 * d + 1, dtype=torch.float64, device=device)
        for _, rows in self.split.training.blocks(BLOCK_BYTES // (4 * d)):
            x, final = (each.double() for each in self._read(layer, rows, device))
            # Only a head that begins with a norm is blind to the scale that this takes away.
            norm = _NORMS.get(head.norm)
            target = norm(final, (d,)) if norm else final
            x = F.pad(x, (0, 1), value=1)
            moments.addmm_(x.T, torch.cat([x, target], 1))
        moments = moments / moments[d, d]
        mean, target_mean = moments[d, :d], moments[d, d + 1 :]
        covariance = moments[:d, :d] - mean.outer(mean)
        cross = moments[:d, d + 1 :] - mean.outer(target_mean)
        ridge = _RIDGE * covariance.diagonal().median().clamp(min=1e-12)
        eye = torch.eye(d, dtype=torch.float64, device=device)
        factor = torch.linalg.cholesky(covariance + ridge * eye)
        whiten = torch.linalg.solve_triangular(factor, eye, upper=False)
        weight = (whiten @ cross).T.float().contiguous()
        return _LeastSquaresMap(mean.float(), whiten.float(), weight, target_mean.float())

    def _descend(self, head: Head, layer: int, start: _LeastSquaresMap) -> tuple[Tensor, Tensor]:
        """Adam, in whitened coordinates. The weight and bias that it returns apply to residuals."""
        mean, whiten, weight, bias = start
        device, steps = weight.device, self.settings.steps
        optimizer = torch.optim.Adam([weight.requires_grad_(), bias.requires_grad_()])
        for step in range(steps):
            batch = self.batches[step % len(self.batches)]
            x, final = self._read(layer, batch.rows, device)
            sampled = head.of_rows(batch.tokens.to(device))
            offsets = batch.offsets.to(device)
            translated = F.linear(F.linear(x - mean, whiten), weight, bias)
            ours = _log_probs(sampled, translated, offsets)
            theirs = _log_probs(sampled, final, offsets).exp_()
            optimizer.zero_grad()
            (-(theirs * ours).sum(1).mean()).backward()
            rate = self.settings.learning_rate / self.store.d_model * (1 - step / steps)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        weight = weight.detach() @ whiten
        return weight, bias.detach() - weight @ mean

    def _divergences(self, head: Head, layer: int, weight: Tensor, bias: Tensor) -> Tensor:
        """KL from the model's output to the tuned and to the logit lens: [2, held-out rows]."""
        head, rows, found = head.of_rows(slice(None)), self.split.held_out_rows, []
        for part in np.array_split(rows, -(-len(rows) // _BATCH_ROWS)):
            x, final = self._read(layer, part, weight.device)
            theirs = _log_probs(head, final)
            odds, lenses = theirs.exp(), (F.linear(x, weight, bias), x)
            gaps = (_log_probs(head, each).sub_(theirs) for each in lenses)
            found.append(torch.stack([-gap.mul_(odds).sum(1) for gap in gaps]))
        return torch.cat(found, 1)


def draw_rows(spans: Spans, count: int, rng: np.random.Generator) -> Array:
    """Up to `count` distinct rows of `spans`, in random order."""
    ends = np.cumsum(spans.stop - spans.start)
    places = rng.choice(ends[-1], min(count, ends[-1]), replace=False)
    span = np.searchsorted(ends, places, "right")
    return np.asarray(spans.stop[span] - (ends[span] - places))


def _log_probs(head: Head, x: Tensor, offsets: Tensor | float = 0.0) -> Tensor:
    return torch.log_softmax(
        head.finish(F.linear(head.normalize(x), head.unembed)) + offsets, dim=1
    )


def sample_batches(
    store: Store, head: Head, spans: Spans, settings: TranslatorSettings
) -> Iterator[LensBatch]:
    """Batches of rows, each with tokens drawn mostly by the probability that its rows give them."""
    rng = np.random.default_rng(settings.seed)
    rows, head = draw_rows(spans, settings.steps * _BATCH_ROWS, rng), head.of_rows(slice(None))
    n_batches = -(-len(rows) // _BATCH_ROWS)
    with progress_bar("sampling tokens", n_batches, unit="batches") as bar:
        for part in map(np.sort, np.array_split(rows, n_batches) if n_batches else ()):
            final = read(store, store.provenance["depth"], part).to(head.unembed.device)
            with full_float32():
                mass = _log_probs(head, final).exp_().mean(0).cpu()
            mass = (1 - _EVEN_SHARE) * mass + _EVEN_SHARE / len(mass)
            chances = _inclusion(mass, settings.vocabulary)
            tokens = torch.from_numpy(np.flatnonzero(rng.random(len(mass)) < chances.numpy()))
            yield LensBatch(part, tokens, -chances[tokens].log())
            bar.update()


def _inclusion(mass: Tensor, count: int) -> Tensor:
    """Chances in proportion to `mass`, capped at 1, that add up to about `count`."""
    if count >= len(mass):
        return torch.ones_like(mass)
    chances = mass
    for _ in range(20):
        chances = (chances * count / chances.sum()).clamp(max=1)
    return chances
