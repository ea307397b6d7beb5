"""How good an autoencoder is: its FVU, and the model's loss with its reconstruction spliced in."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.request import Ints, Request
from tailrace.engine.sites import Site
from tailrace.jobs.core.stats import Array
from tailrace.jobs.sae.autoencoder import SAE

if TYPE_CHECKING:  # it imports transformers, which encoding does not need
    from tailrace.engine.model import Model

# Attention sinks, usually the first token, have residuals 10 to 100 times the others' norm.
# A few of them would hold most of the variance, and make any autoencoder look good.
OUTLIER_NORM_RATIO = 5
POOR_FVU = 0.8  # the mean of the rows alone gives 1
_ELEMENTS_PER_BATCH = {"cpu": 1 << 21, "cuda": 1 << 25}  # a CPU's batch stays in its cache


def outlier_norm(x: Tensor) -> Tensor:
    """The norm past which a row of `x` [rows, d_model] is an outlier."""
    norms: Tensor = x.norm(dim=1, dtype=torch.float32)
    return OUTLIER_NORM_RATIO * norms.median()


@dataclass
class Variance:
    """Sums over rows that add up across batches, in float64."""

    rows: int = 0
    error: float = 0.0  # of squared reconstruction errors; NaN if any are unknown
    squares: float = 0.0
    total: Array | float = 0.0  # [d_model]

    @classmethod
    def from_json(cls, sums: Mapping[str, Any]) -> Self:
        total = sums["total"]  # Tailrace 0.2 stored a list of numbers
        vector = np.frombuffer(b64decode(total), "<f8") if isinstance(total, str) else total
        return cls(sums["rows"], sums["error"], sums["squares"], np.asarray(vector))

    def to_json(self) -> dict[str, Any]:
        """The vector goes as base64: printing its digits would slow encoding by a quarter."""
        return vars(self) | {"total": b64encode(np.asarray(self.total, "<f8").tobytes()).decode()}

    def merge(self, other: "Variance") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    @property
    def fvu(self) -> float | None:
        """The fraction of variance unexplained, if the rows vary about their mean at all."""
        spread = self.squares - float(np.square(self.total).sum()) / max(self.rows, 1)
        known = spread > 1e-12 * self.squares and not np.isnan(self.error)
        return self.error / spread if known else None


@dataclass
class Firing:
    """For each latent, over some rows: on how many it is active, and its sum and largest value."""

    counts: Tensor
    sums: Tensor
    largest: Tensor

    @classmethod
    def never(cls, n_latents: int, device: torch.device | None = None) -> Self:
        dtypes = torch.int64, torch.float64, torch.float32
        return cls(*(torch.zeros(n_latents, dtype=dtype, device=device) for dtype in dtypes))

    def add(self, latents: Tensor, values: Tensor) -> None:
        """Count a sparse code's active latents, with their values."""
        self.counts.index_add_(0, latents, torch.ones_like(latents))
        self.sums.index_add_(0, latents, values.double())
        self.largest.scatter_reduce_(0, latents, values, "amax")

    def merge(self, other: "Firing") -> None:
        self.counts += other.counts
        self.sums += other.sums
        torch.maximum(self.largest, other.largest, out=self.largest)

    def cpu(self) -> "Firing":
        return Firing(self.counts.cpu(), self.sums.cpu(), self.largest.cpu())


class Measured(NamedTuple):
    """Some rows' code, and their sums. All are on the host."""

    code: Any  # a SciPy CSR array [rows, n_latents]
    all: Variance
    ordinary: Variance  # without first tokens and outliers
    firing: Firing

    def sums(self) -> dict[str, Any]:
        """What is saved beside the code, as JSON."""
        return {"all": self.all.to_json(), "ordinary": self.ordinary.to_json()}


def measure(
    sae: SAE, x: Tensor, first: Tensor | None = None, target: Tensor | None = None
) -> Measured:
    """Encode and decode a site's rows `x`. `first` [rows] marks the first tokens of contexts.

    A transcoder's error is against `target`, the rows that it predicts, and unknown without them.
    """
    x = sae.own_rows(x.to(sae.device, non_blocking=True))
    known = target is not None or not sae.is_transcoder
    target = x if target is None else target.to(sae.device, non_blocking=True).flatten(1)
    ordinary = x.norm(dim=1, dtype=torch.float32) <= outlier_norm(x)
    if first is not None:
        ordinary &= ~first.to(sae.device, non_blocking=True)
    # One row selects every row of `x`, and one the ordinary ones. A product sums each selection.
    masks = torch.stack([torch.ones_like(ordinary), ordinary]).double()
    size = max(512, _ELEMENTS_PER_BATCH[x.device.type] // sae.d_model)
    codes, totals = [], masks.new_zeros(2, target.shape[1])
    error_norms, input_norms = [], []
    firing = Firing.never(sae.n_latents, sae.device)
    for rows, wanted, mask in zip(
        x.split(size), target.split(size), masks.split(size, 1), strict=True
    ):
        codes.append(code := sae.encode(rows))
        firing.add(code.indices()[1], code.values())
        # On a GPU, widening the decoder would take as long as the encoder does.
        if known:
            error_norms.append(sae.decode(code, rows, widen=rows.is_cpu).sub_(wanted).norm(dim=1))
        in_float64 = wanted.double()
        input_norms.append(in_float64.norm(dim=1))
        totals += mask @ in_float64
    counts = masks.sum(1).long().tolist()
    errors = (masks @ torch.cat(error_norms).double().square()).tolist() if known else [np.nan] * 2
    squares = (masks @ torch.cat(input_norms).square()).tolist()
    everything, usual = map(Variance, counts, errors, squares, totals.cpu().numpy())
    matrix = sparse.vstack(list(map(to_csr, codes)), format="csr")
    return Measured(matrix, everything, usual, firing.cpu())


def to_csr(code: Tensor) -> Any:
    """What `SAE.encode` gives, as a SciPy CSR array on the host."""
    rows, latents = code.indices()
    starts = torch.searchsorted(rows, torch.arange(len(code) + 1, device=code.device))
    parts = (code.values(), latents.int(), starts.int())
    return sparse.csr_array(tuple(part.cpu().numpy() for part in parts), tuple(code.shape))


def held_out_metrics(sae: SAE, x: Tensor) -> dict[str, Any]:
    """The FVU, the L0 and the share of dead latents, under the names of the summary's columns."""
    measured = measure(sae, x)
    return {
        "unexplained_variance": measured.ordinary.fvu,
        "active": measured.code.nnz / len(x),
        "unused": 1 - int(measured.firing.counts.count_nonzero()) / sae.n_latents,
    }


def later_tokens(sequences: Sequence[Ints], sites: Iterable[Site]) -> Request:
    """A request for the activations of every token but each sequence's first."""
    lengths = [len(sequence) for sequence in sequences]
    owners = np.repeat(np.arange(len(lengths)), np.subtract(lengths, 1))
    positions = np.concatenate([np.arange(1, length) for length in lengths])
    return Request(sequences=sequences, sites=list(sites), taps=np.stack([owners, positions], 1))


def spliced_losses(
    model: "Model", saes: Mapping[Site, SAE], sequences: Sequence[Ints]
) -> tuple[float, dict[Site, float]]:
    """The model's loss in nats per token, and that with each site in turn reconstructed.

    The first token keeps its own values. All the sites are forks of one pass.
    """
    residuals = model.run_one(later_tokens(sequences, saes)).activations
    edits, sizes = {}, [len(sequence) - 1 for sequence in sequences]
    for fork, site in enumerate(saes, 1):
        x = residuals.pop(site)
        for index, y in enumerate(saes[site].reconstruct(x).view(x.shape).split(sizes)):
            edit = Edit(site=site, positions=range(1, len(y) + 1), replace=y)
            edits[fork * len(sequences) + index] = [edit]
    copies = list(sequences) * (1 + len(saes))
    request = Request(sequences=copies, scored=[(i, 1) for i in range(len(copies))], edits=edits)
    scores = model.run_one(request).scores
    assert scores is not None
    own, *spliced = (-scores.double().view(-1, len(sequences)).sum(1) / sum(sizes)).tolist()
    return own, dict(zip(saes, spliced, strict=True))
