"""A fitted probe: a direction at one site, to save, score other stores with or steer by."""

import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edits import Edit, Positions
from tailrace.engine.sites import Site
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import choose_sites
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public_method
from tailrace.jobs.core.stats import Array
from tailrace.jobs.probe.apply import FittedLayers
from tailrace.jobs.probe.labels import Label
from tailrace.jobs.probe.reading import ProbeReading
from tailrace.jobs.probe.settings import ApplySettings
from tailrace.jobs.probe.sites import Probed
from tailrace.jobs.probe.token_scores import SavedScores, TokenScorer
from tailrace.jobs.probe.vectors import stored_codes
from tailrace.kernels.hashing import array_digest
from tailrace.store.errors import StoreError
from tailrace.store.io.location import Location
from tailrace.store.segment import site_words
from tailrace.store.tensors import load_tensors, save_tensors

if TYPE_CHECKING:
    from tailrace.engine.model import Model
    from tailrace.engine.models.checkpoint import Checkpoint

_KEY = "tailrace_probe"


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """Its outputs are `x @ weight.T + bias`: standardising and PCA are folded into the two.

    There is one output for a number, or for two classes (the log-odds of the second), and one for
    each class if there are more.
    """

    site: Site
    weights: Array  # float64 [d_model + 1, outputs], the bias last
    reading: ProbeReading
    trained_on: Array | None = None  # hashes by which its training items are recognised
    _: KW_ONLY
    head: int | None = None  # if it reads only this head of the site
    shape: tuple[int, ...] | None = None  # of the site's rows, where that is known

    def __post_init__(self) -> None:
        if not np.isfinite(self.weights).all():
            raise InputError("the probe's weights are not finite. Fit it again.")

    @property
    def layer(self) -> int | None:
        """Its site, if that is a layer of the residual stream."""
        return self.site if isinstance(self.site, int) else None

    @property
    def scorer(self) -> TokenScorer:
        """What scores each row of its site, in a store or during a capture."""
        if self.reading.saes:
            raise InputError("a probe on features scores whole items, in a store that is encoded.")
        return TokenScorer(Probed(self.site, self.head), self.weights)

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
        """Outputs [...] or [..., classes] for vectors [..., d_model], such as each token's.

        A site that has heads may be given as [..., heads, d_head].
        """
        if self.shape and len(self.shape) > 1 and x.shape[-len(self.shape) :] == self.shape:
            x = x.flatten(-len(self.shape)) if self.head is None else x[..., self.head, :]
        if x.shape[-1:] != (width := len(self.weights) - 1,):
            raise InputError(f"the probe reads vectors of {width}, not shape {list(x.shape)}.")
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
        reading.check_model(store, store.d_model, settings.other_weights)
        codes = stored_codes(
            store, [self.site], None, settings.features or bool(reading.saes), context.out
        )
        # A capture may have kept this probe's scores, and not the rows.
        saved = None if codes or self.site in store.sites else self.scorer.find(store, context.out)
        if not (codes or saved):
            choose_sites(store, [self.site])
            self._check_shape(store.shape(self.site))
        vectors = reading.vectors(store, codes, settings.pool, per_token=settings.per_token)
        fitted = FittedLayers(
            reading=reading,
            layers=[Probed(self.site, self.head).key],
            weights_at=lambda _: weights,
            source={"weights": array_digest(weights)},
            trained_on=self.trained_on,
        )
        vectors = replace(vectors, scores=SavedScores(saved) if saved else None)
        result = fitted.score(context, vectors, settings.group)
        if not settings.per_token:
            return result
        return replace(result, details=self.scorer.compute(context).read())

    def check_model(self, checkpoint: "Checkpoint", *, other_weights: bool = False) -> None:
        """Refuse a model that lacks its site or, without `other_weights`, that it is not of."""
        self.reading.check_model(checkpoint, checkpoint.d_model, other_weights)
        self._check_shape(checkpoint.sites.shape(*checkpoint.sites.expand(self.site)))

    def _check_shape(self, shape: Sequence[int]) -> None:
        if self.shape not in (None, tuple(shape)):
            raise InputError(
                f"the probe reads rows of shape {list(self.shape or ())}, and "
                f"{site_words(self.site)} has {list(shape)} here."
            )

    def steer(
        self,
        model: "Model",
        strength: float,
        *,
        towards: Any = None,
        positions: Positions = "all",
        other_weights: bool = False,
    ) -> Edit:
        """An edit that adds `strength` times the probe's direction at the probe's site.

        Args:
            model: The loaded model that the edit is for.
            strength: The norm of what is added.
            towards: The class whose direction is added. Of two, by default the positive one.
            positions: The tokens to edit.
            other_weights: Allow a model other than the one that the probe was fitted on.
        """
        direction = self.direction
        self.check_model(model.checkpoint, other_weights=other_weights)
        if towards is not None or direction.ndim == 2:
            if towards not in self.classes:
                raise InputError(
                    f"towards must be one of the probe's classes: {self.classes[:10]}."
                )
            each = direction if direction.ndim == 2 else torch.stack([-direction, direction])
            direction = each[self.classes.index(towards)]
        if self.layer is not None:
            return Edit(layer=self.layer, positions=positions, add=strength * direction)
        shape = (1, -1) if self.head is not None else self.shape or (-1,)
        add = strength * direction.view(shape)
        return Edit(site=self.site, heads=self.head, positions=positions, add=add)

    def save(self, path: Location, *, overwrite: bool = False) -> None:
        """Write one safetensors file: `weight`, `bias`, and what they were fitted on.

        Without `overwrite`, a file at `path` that holds anything else is refused.
        """
        if "://" in str(path):
            raise InputError("a probe is saved to a local file. Copy it elsewhere from there.")
        place = {"site": self.site, "head": self.head, "shape": self.shape}
        record = json.dumps(
            (place if self.layer is None else {"layer": self.layer}) | asdict(self.reading)
        )
        tensors = {"weight": self.weight, "bias": self.bias}
        if self.trained_on is not None:
            tensors["trained_on"] = torch.tensor(self.trained_on)
        try:
            save_tensors(path, tensors, {_KEY: record}, overwrite=overwrite)
        except StoreError as error:
            raise InputError(str(error)) from None

    def __repr__(self) -> str:
        label, place = self.reading.label, site_words(Probed(self.site, self.head).key)
        return f"<Probe for {label.name!r} at {place} of {self.reading.model}>"


def load_probe(path: Location) -> Probe:
    """The probe that `Probe.save` wrote at `path`. A file that has changed since is refused."""
    try:
        tensors, metadata = load_tensors(path)
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        record = json.loads(metadata[_KEY])
        site = record.pop("site" if "site" in record else "layer")
        head, shape = record.pop("head", None), record.pop("shape", None)
        label = Label(**record.pop("label"))
        weights = np.vstack([arrays["weight"].T, arrays["bias"]])
        reading = ProbeReading(label=label, **record)
    except (StoreError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a probe that Tailrace saved, or is damaged.") from error
    return Probe(
        site, weights, reading, arrays.get("trained_on"), head=head, shape=shape and tuple(shape)
    )
