"""A fitted probe: a direction in residual space, to save, score other stores with or steer by."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import choose_layers
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public_method
from tailrace.jobs.core.stats import Array
from tailrace.jobs.probe.apply import FittedLayers
from tailrace.jobs.probe.labels import Label
from tailrace.jobs.probe.reading import ProbeReading
from tailrace.jobs.probe.settings import ApplySettings
from tailrace.jobs.probe.vectors import stored_codes
from tailrace.kernels.hashing import array_digest
from tailrace.store.errors import StoreError
from tailrace.store.io.location import Location
from tailrace.store.tensors import load_tensors, save_tensors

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
    reading: ProbeReading
    trained_on: Array | None = None  # hashes by which its training items are recognised

    def __post_init__(self) -> None:
        if not np.isfinite(self.weights).all():
            raise InputError("the probe's weights are not finite. Fit it again.")

    @property
    def classes(self) -> list[Any]:
        """The label's values, in the order of the scores."""
        return self.reading.label.classes

    @property
    def weight(self) -> Tensor:
        """Float64 [outputs, d_model], or [outputs, n_latents] for a probe on features."""
        return torch.tensor(self.weights[:-1].T)

    @property
    def bias(self) -> Tensor:
        """Float64 [outputs]."""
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
        if not outputs.isfinite().all():
            raise InputError("the probe was given residuals that are not finite.")
        return outputs.float().squeeze(-1)

    @public_method(ApplySettings)
    def apply(self, settings: ApplySettings) -> Result:
        """Predict every item of a store, and measure on those that have the probe's label.

        Items that are related to a training item get predictions, and count in no metric.
        """
        context, reading, weights = Context.of(settings), self.reading, self.weights
        store = context.store
        if settings.features and not reading.saes:
            raise InputError("this probe reads residuals. Leave out --features and --saes.")
        layers = choose_layers(store, self.layer)
        reading.check_model(store, store.d_model, settings.other_weights)
        codes = stored_codes(store, layers, settings.features or bool(reading.saes), context.out)
        fitted = FittedLayers(
            reading=reading,
            layers=layers,
            weights_at=lambda _: weights,
            source={"weights": array_digest(weights)},
            trained_on=self.trained_on,
        )
        return fitted.score(context, reading.vectors(store, codes, settings.pool), settings.group)

    def steer(
        self,
        model: "Model",
        strength: float,
        *,
        towards: Any = None,
        positions: int | Sequence[int] | Literal["all"] = "all",
        other_weights: bool = False,
    ) -> Edit:
        """An edit that adds `strength` times the probe's direction at the probe's layer.

        Args:
            model: The loaded model that the edit is for.
            strength: The norm of what is added.
            towards: The class whose direction is added. Of two, by default the positive one.
            positions: The tokens to edit.
            other_weights: Allow a model other than the one that the probe was fitted on.
        """
        checkpoint, direction = model.checkpoint, self.direction
        self.reading.check_model(checkpoint, checkpoint.d_model, other_weights)
        if towards is not None or direction.ndim == 2:
            if towards not in self.classes:
                raise InputError(
                    f"towards must be one of the probe's classes: {self.classes[:10]}."
                )
            each = direction if direction.ndim == 2 else torch.stack([-direction, direction])
            direction = each[self.classes.index(towards)]
        return Edit(layer=self.layer, positions=positions, add=strength * direction)

    def save(self, path: Location, *, overwrite: bool = False) -> None:
        """Write one safetensors file: `weight`, `bias`, and what they were fitted on.

        Without `overwrite`, a file at `path` that holds anything else is refused.
        """
        if "://" in str(path):
            raise InputError("a probe is saved to a local file. Copy it elsewhere from there.")
        record = json.dumps({"layer": self.layer, **asdict(self.reading)})
        tensors = {"weight": self.weight, "bias": self.bias}
        if self.trained_on is not None:
            tensors["trained_on"] = torch.tensor(self.trained_on)
        try:
            save_tensors(path, tensors, {_KEY: record}, overwrite=overwrite)
        except StoreError as error:
            raise InputError(str(error)) from None

    def __repr__(self) -> str:
        label = self.reading.label
        return f"<Probe for {label.name!r} at layer {self.layer} of {self.reading.model}>"


def load_probe(path: Location) -> Probe:
    """The probe that `Probe.save` wrote at `path`. A file that has changed since is refused."""
    try:
        tensors, metadata = load_tensors(path)
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        record = json.loads(metadata[_KEY])
        layer, label = record.pop("layer"), Label(**record.pop("label"))
        weights = np.vstack([arrays["weight"].T, arrays["bias"]])
        reading = ProbeReading(label=label, **record)
    except (StoreError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a probe that Tailrace saved, or is damaged.") from error
    return Probe(layer, weights, reading, arrays.get("trained_on"))
