"""A fitted probe: a direction in residual space, to save, score other stores with or steer by."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from tailrace.engine.request import Edit
from tailrace.jobs import opened
from tailrace.jobs.errors import InputError
from tailrace.jobs.readouts.items import facts, n_choices, subset
from tailrace.jobs.readouts.labels import Label
from tailrace.jobs.readouts.layers import (
    Layers,
    Row,
    Workers,
    choose_layers,
    fingerprint,
    left_out,
    open_results,
    require_weights,
)
from tailrace.jobs.readouts.vectors import Pool, Spans, Vectors, stored_pool
from tailrace.jobs.result import Result
from tailrace.jobs.sae.features import Features, encoded_layers
from tailrace.jobs.sae.features import features as open_features
from tailrace.jobs.stats import Array
from tailrace.store.files import Location
from tailrace.store.results import Results
from tailrace.store.store import Store

if TYPE_CHECKING:
    from tailrace.engine.model import Model

_KEY = "tailrace_probe"
_MEANT = "If that is meant, pass other_weights=True (--other-weights)."


@dataclass(frozen=True, kw_only=True)
class Reading:
    """All that a probe is, besides its layer and its weights."""

    label: Label
    pool: Pool
    d_model: int
    model: str
    origin: dict[str, Any]  # the model's fingerprints
    saes: dict[str, str] | None = None  # by layer, the autoencoders whose features it reads

    def vectors(
        self, store: Store, other_weights: bool, codes: dict[int, Features] | None
    ) -> Vectors:
        """What this probe reads in `store`, if it can be used there."""
        self.check(store.identity, store.d_model, other_weights)
        for layer, code in (codes or {}).items():
            if code.sae != (self.saes or {}).get(str(layer)):
                raise InputError(
                    f"the probe does not read the features that {store.path} has at layer {layer}. "
                    "Encode both stores with the same autoencoder."
                )
        by_candidate = self.label.kind == "candidate"
        if self.label.of_choices and (store.identity["format"] == "cloze") != by_candidate:
            format = "cloze" if by_candidate else "letters"
            raise InputError(
                f"this probe picks answers in {format}; capture with --format {format}."
            )
        spans = Spans.of(store, candidates=by_candidate)
        if self.label.of_choices:
            spans = spans[n_choices(store.items)[spans.item] > 0]
        if not len(spans):
            raise InputError(f"{store.path} has no choices for this probe to pick from.")
        return Vectors(store, spans, stored_pool(store) or self.pool, codes).pooled()

    def check(self, identity: dict[str, Any], d_model: int, other_weights: bool) -> None:
        if d_model != self.d_model:
            raise InputError(
                f"the probe reads vectors of {self.d_model}, and these have {d_model}."
            )
        if not other_weights:
            require_weights(self.origin, identity, "the probe", _MEANT)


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
        where, store = Workers(workers=workers, address=address), opened.open(store)
        layers, weights = choose_layers(store, self.layer), self.weights
        codes = stored_codes(store, layers, features or bool(self.reading.saes), out)
        vectors = self.reading.vectors(store, other_weights, codes)
        source = {"weights": fingerprint(weights)}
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


def stored_codes(
    store: Store, layers: Layers, source: Any, out: Location | None
) -> dict[int, Features] | None:
    """The features that `sae encode` left, in `out` or the store. `source`: True, or which ones."""
    if not source:
        return None
    folder = out if out and encoded_layers(store, out) else None
    chosen = choose_layers(
        store, (encoded_layers(store, folder) or None) if layers is None else layers
    )
    sae = None if source is True else source
    return {layer: open_features(store, layer, sae=sae, out=folder) for layer in chosen}


def score_store(
    reading: Reading,
    vectors: Vectors,
    layers: list[int],
    weights_at: Callable[[int], Array],
    source: dict[str, Any],
    out: Location | None,
    where: Workers,
) -> Result:
    """Apply fitted weights to a store. `source` is what identifies the weights."""
    store, label = vectors.store, reading.label
    items = np.unique(vectors.spans.item)
    labelled = label.name in store.items.column_names
    truth = label.truth(store.items)[items] if labelled else np.full(len(items), np.nan)
    settings = {"readout": "applied probe", **asdict(reading), "source": source}
    results = open_results(store, "applied-probe", settings, out)
    score = partial(_score, label, vectors, weights_at, n_choices(store.items))
    where.compute(results, layers, score, "probe")
    notes = left_out(int(np.isnan(truth).sum()), len(items), f"they have no {label.name!r}")
    if np.isnan(truth).all():
        notes = [f"No item has {label.name!r}, so there are predictions and no scores."]
    if vectors.pool != ("mean" if reading.pool == "none" else reading.pool):
        notes.append(f"It was fitted with pool {reading.pool}, and this store has {vectors.pool}.")
    return Result(
        summarise(label, results, layers, truth, subset(facts(store.items), items), where),
        results.read(layers),
        settings | {"layers": layers},
        title=f"Probe for {label.name!r}, applied to {store.path}",
        notes=notes + label.notes(),
        path=results.path,
    )


def summarise(
    label: Label,
    results: Results,
    layers: list[int],
    truth: Array,
    clusters: Array | None,
    where: Workers,
) -> pa.Table:
    return where.summarise(layers, partial(_measure, label, results, truth, clusters))


def _measure(
    label: Label, results: Results, truth: Array, clusters: Array | None, layers: list[int]
) -> list[Row]:
    known = ~np.isnan(truth)
    if not known.any():
        figure = "r2" if label.kind == "number" else "accuracy"
        return [{figure: None, "low": None, "high": None, "n": 0} for _ in layers]
    parts = [results.read([layer]).filter(known) for layer in layers]
    return label.measure(parts, truth[known], subset(clusters, known))


def _score(
    label: Label,
    vectors: Vectors,
    weights_at: Callable[[int], Array],
    n_options: Array,
    layer: int,
) -> pa.Table:
    weights = weights_at(layer)
    outputs = np.vstack([x @ weights[:-1] + weights[-1] for _, x in vectors.blocks(layer)])
    return label.details(layer, vectors.spans, outputs, n_options)
