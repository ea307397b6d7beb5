"""A fitted probe: a direction in residual space, to save, score other stores with or steer by."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from tailrace.engine.request import Edit
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import Workers, choose_layers
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.probe.apply import Reading, score_store, stored_codes
from tailrace.jobs.probe.labels import Label
from tailrace.kernels.hashing import array_digest
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    from tailrace.engine.model import Model

_KEY = "tailrace_probe"


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """Its outputs are `x @ weight.T + bias`: standardising and PCA are folded into the two.

    There is one output for a number, or for two classes (the log-odds of the second), and one for
    each class if there are more.
    """

    layer: int
    weights: Array  # float64 [d_model + 1, outputs], the bias last
    reading: Reading

    @property
    def classes(self) -> list[Any]:
        return self.reading.label.classes

    @property
    def weight(self) -> Tensor:
        return torch.tensor(self.weights[:-1].T)

    @property
    def bias(self) -> Tensor:
        return torch.tensor(self.weights[-1])

    @property
    def direction(self) -> Tensor:
        """The unit vector [d_model] along which the output grows, or one a class."""
        if self.reading.saes:
            raise InputError("a probe on features has no direction. Its .weight is by latent.")
        return torch.nn.functional.normalize(self.weight, dim=1).float().squeeze(0)

    def __call__(self, x: Tensor) -> Tensor:
        """Outputs [...] or [..., classes] for residuals [..., d_model], such as each token's."""
        outputs = x.double() @ self.weight.to(x.device).T + self.bias.to(x.device)
        return outputs.float().squeeze(-1)

    def apply(
        self,
        store: Location | Store,
        *,
        other_weights: bool = False,
        features: Any = None,
        out: Location | None = None,
        workers: int | None = None,
        address: str | None = None,
    ) -> Result:
        """Predict every item of `store`, and score those that have the probe's label."""
        where, store = Workers(workers=workers, address=address), open_store(store)
        layers, weights = choose_layers(store, self.layer), self.weights
        codes = stored_codes(store, layers, features or bool(self.reading.saes), out)
        vectors = self.reading.vectors(store, other_weights, codes)
        source = {"weights": array_digest(weights)}
        return score_store(self.reading, vectors, layers, lambda _: weights, source, out, where)

    def steer(
        self,
        model: "Model",
        strength: float,
        *,
        towards: Any = None,
        positions: int | Sequence[int] | Literal["all"] = "all",
        other_weights: bool = False,
    ) -> Edit:
        """An edit for `model` that adds `strength` times the direction, or that of `towards`."""
        checkpoint, direction = model.checkpoint, self.direction
        self.reading.check(checkpoint.fingerprints, checkpoint.d_model, other_weights)
        if towards is not None or direction.ndim == 2:
            if towards not in self.classes:
                raise InputError(
                    f"towards must be one of the probe's classes: {self.classes[:10]}."
                )
            each = direction if direction.ndim == 2 else torch.stack([-direction, direction])
            direction = each[self.classes.index(towards)]
        return Edit(layer=self.layer, positions=positions, add=strength * direction)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write one safetensors file: `weight`, `bias`, and what they were fitted on."""
        if "://" in str(path):
            raise InputError("a probe is saved to a local file. Copy it elsewhere from there.")
        record = json.dumps({"layer": self.layer, **asdict(self.reading)})
        tensors = {"weight": self.weights[:-1].T.copy(), "bias": self.weights[-1].copy()}
        content, path = save(tensors, {_KEY: record}), Path(path).expanduser()
        if not overwrite and path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} exists already. Choose another name, or delete it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def __repr__(self) -> str:
        label = self.reading.label
        return f"<Probe for {label.name!r} at layer {self.layer} of {self.reading.model}>"


def load_probe(path: str | Path) -> Probe:
    """A probe that `Probe.save` wrote."""
    try:
        with safe_open(Path(path).expanduser(), "numpy") as file:
            record = json.loads(file.metadata()[_KEY])
            weights = np.vstack([file.get_tensor("weight").T, file.get_tensor("bias")])
        layer, label = record.pop("layer"), Label(**record.pop("label"))
        return Probe(layer, weights, Reading(label=label, **record))
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a probe that Tailrace saved, or is damaged.") from error
