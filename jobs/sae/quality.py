"""How good an autoencoder is: unexplained variance, and the model's loss with it spliced in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.request import Edit, Ints, Request
from tailrace.jobs.core.stats import Array
from tailrace.jobs.sae.autoencoder import SAE

if TYPE_CHECKING:  # it imports transformers, which encoding does not need
    from tailrace.engine.model import Model

# Attention sinks, usually the first token, have residuals 10 to 100 times the others' length.
# A few of them would hold most of the variance, and make any autoencoder look good.
OUTSIZED = 5
_DECODED_ELEMENTS = 1 << 21


def outsized_length(x: Tensor) -> Tensor:
    """The length past which a row of `x` is outsized."""
    lengths: Tensor = x.norm(dim=1, dtype=torch.float32)
    return OUTSIZED * lengths.median()


@dataclass
class Variance:
    """Sums over rows that add up across batches, in float64."""

    rows: int = 0
    error: float = 0.0  # of squared reconstruction errors
    squares: float = 0.0
    total: Array | float = 0.0  # [d_model]

    def add(self, x: Tensor, errors: Tensor) -> None:
        x = x.double()
        sums = float(errors.double().sum()), float(x.square().sum()), x.sum(0).cpu().numpy()
        self.merge(Variance(len(x), *sums))

    def merge(self, other: "Variance") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    @property
    def unexplained(self) -> float | None:
        """The squared error as a share of the variance about the rows' mean, if they have any."""
        spread = self.squares - float(np.square(self.total).sum()) / max(self.rows, 1)
        return self.error / spread if spread > 1e-12 * self.squares else None


def measure(sae: SAE, x: Tensor, first: Tensor | None = None) -> tuple[Tensor, Variance, Variance]:
    """The code of `x`, and its sums over all rows and over those neither `first` nor outsized."""
    x, codes, everything, ordinary = x.to(sae.device), [], Variance(), Variance()
    usual = x.norm(dim=1, dtype=torch.float32) <= outsized_length(x)
    usual = usual if first is None else usual & ~first.to(sae.device)
    size = max(512, _DECODED_ELEMENTS // sae.d_model) * (16 if x.is_cuda else 1)
    for part, keep in zip(x.split(size), usual.split(size), strict=True):
        codes.append(sae.encode(part))
        errors = sae.decode(codes[-1], part).sub_(part).square_().sum(1)
        others = Variance()
        others.add(part[keep], errors[keep])
        ordinary.merge(others)
        everything.merge(others)
        everything.add(part[~keep], errors[~keep])
    return torch.cat(codes).coalesce().cpu(), everything, ordinary


def held_out_figures(sae: SAE, x: Tensor) -> dict[str, Any]:
    code, _, ordinary = measure(sae, x)
    return {
        "unexplained_variance": ordinary.unexplained,
        "active": len(code.values()) / len(x),
        "unused": 1 - len(code.indices()[1].unique()) / sae.n_latents,
    }


def later_tokens(sequences: Sequence[Ints], layers: Iterable[int]) -> Request:
    """A request for the residuals of every token but each sequence's first."""
    lengths = [len(sequence) for sequence in sequences]
    owners = np.repeat(np.arange(len(lengths)), np.subtract(lengths, 1))
    positions = np.concatenate([np.arange(1, length) for length in lengths])
    return Request(sequences=sequences, layers=list(layers), taps=np.stack([owners, positions], 1))


def spliced_losses(
    model: "Model", saes: Mapping[int, SAE], sequences: Sequence[Ints]
) -> tuple[float, dict[int, float]]:
    """Nats a token: the model's own, and with each layer in turn replaced by its reconstruction.

    The first token keeps its residual. All the layers are forks of one pass.
    """
    residuals = model.run_one(later_tokens(sequences, saes)).residuals
    edits, sizes = {}, [len(sequence) - 1 for sequence in sequences]
    for fork, layer in enumerate(saes, 1):
        for index, y in enumerate(saes[layer].reconstruct(residuals.pop(layer)).split(sizes)):
            edit = Edit(layer=layer, positions=range(1, len(y) + 1), replace=y)
            edits[fork * len(sequences) + index] = [edit]
    copies = list(sequences) * (1 + len(saes))
    request = Request(sequences=copies, scored=[(i, 1) for i in range(len(copies))], edits=edits)
    scores = model.run_one(request).scores
    assert scores is not None
    own, *spliced = (-scores.double().view(-1, len(sequences)).sum(1) / sum(sizes)).tolist()
    return own, dict(zip(saes, spliced, strict=True))
