"""A fitted probe: a direction at one site, to save, score other stores with or steer by."""

import json
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tailrace.engine.edits import Edit, Positions
from tailrace.engine.sites import Site
from tailrace.jobs.core.common_settings import StoreOrPath
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import choose_sites
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public_method
from tailrace.jobs.core.stats import Array, require_finite
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.probe.apply import VERSION, FittedLayers
from tailrace.jobs.probe.conditions import filter_notes, kept_items
from tailrace.jobs.probe.labels import Label
from tailrace.jobs.probe.outputs import ProbeMap, ProbeOutputs, StoreScorer
from tailrace.jobs.probe.reading import ProbeReading
from tailrace.jobs.probe.settings import ApplySettings, CalibrateSettings, MethodName, ScoreSettings
from tailrace.jobs.probe.sites import Probed, parts_of
from tailrace.jobs.probe.threshold import Threshold
from tailrace.jobs.probe.token_scores import SavedScores, TokenScorer, score_column
from tailrace.jobs.probe.vectors import Vectors, stored_codes
from tailrace.kernels.hashing import array_digest
from tailrace.store.errors import StoreError
from tailrace.store.io.location import Location
from tailrace.store.rows import Rows, as_array, select
from tailrace.store.segment import site_words
from tailrace.store.tensors import load_tensors, save_tensors

if TYPE_CHECKING:
    from tailrace.engine.model import Model
    from tailrace.engine.models.checkpoint import Checkpoint

_KEY = "tailrace_probe"


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """Its outputs are `x @ weight.T + bias`: standardising and PCA are folded into the two.

    There is one output for a number or for two classes (the score of the second), and one for each
    class if there are more. An attention probe has two: a token's value, and its weight's logit.
    """

    site: Site  # several that are read end to end are written as 12+16
    weights: Array  # float64 [d_model + 1, outputs], the bias last
    reading: ProbeReading
    trained_on: Array | None = None  # hashes by which its training items are recognised
    _: KW_ONLY
    head: int | None = None  # if it reads only this head of the site
    shape: tuple[int, ...] | None = None  # of the site's rows, where that is known
    widths: tuple[int, ...] | None = None  # of each site, if it reads several
    at_mean: Array | None = None  # if it is centred: its outputs at any store's mean vector
    control: Threshold | None = None  # if a control store set its threshold

    def __post_init__(self) -> None:
        if not np.isfinite(self.weights).all():
            raise InputError("the probe's weights are not finite. Fit it again.")

    @property
    def layer(self) -> int | None:
        """Its site, if that is a layer of the residual stream."""
        return self.site if isinstance(self.site, int) else None

    @property
    def sites(self) -> list[Site]:
        """The sites that it reads, in the order of its weights."""
        return [part.site for part in parts_of(self._key)]

    @property
    def method(self) -> MethodName:
        """How it was fitted."""
        return self.reading.method

    @property
    def threshold(self) -> float:
        """The score above which the positive class is predicted: 0, unless a control set it."""
        return 0.0 if self.control is None else self.control.value

    @property
    def unit(self) -> str:
        """What a token's score is, in words for an axis or a legend."""
        label = self.reading.label
        if label.kind == "number":
            return f"Probe's {label.name}"
        measure = {"mean_difference": "Projection towards", "attention": "Token's value for"}
        if len(label.classes) > 2:
            return f"{measure.get(self.method, 'Logit of')} each {label.name}"
        return f"{measure.get(self.method, 'Log-odds of')} {label.name} = {label.classes[-1]}"

    @property
    def scorers(self) -> list[TokenScorer]:
        """What scores the rows of each site, in a store or during a capture. Their sum is its."""
        if self.reading.saes:
            raise InputError("a probe on features scores only a store that is encoded already.")
        weight, bias = self.weights[:-1], self.weights[-1]
        shares = np.split(weight, np.cumsum(self.widths or [])[:-1].astype(np.int64))
        return [
            TokenScorer(part, np.vstack([share, bias / len(shares)]))
            for part, share in zip(parts_of(self._key), shares, strict=True)
        ]

    @property
    def scorer(self) -> TokenScorer:
        """The only one of `scorers`."""
        self._require_one_site("one site's rows do not give its score")
        return self.scorers[0]

    @property
    def _key(self) -> Site:
        return Probed(self.site, self.head).key

    @property
    def _n_scores(self) -> int:
        """How many of its outputs are scores. An attention probe's second one is not."""
        return 1 if self.reading.window else self.weights.shape[1]

    def _require_one_site(self, reason: str) -> None:
        if self.widths:
            raise InputError(
                f"this probe reads {len(self.widths)} sites at once, so {reason}. "
                "Fit one without --concatenate."
            )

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
        weight = self.weight[: self._n_scores]
        return torch.nn.functional.normalize(weight, dim=1).float().squeeze(0)

    def __call__(self, x: Tensor) -> Tensor:
        """Scores [...] or [..., classes] for vectors [..., d_model], such as each token's.

        A site that has heads may be given as [..., heads, d_head], and several sites end to end.
        A centred probe subtracts the mean of its training stores, since `x` may be one vector.
        """
        if self.shape and len(self.shape) > 1 and x.shape[-len(self.shape) :] == self.shape:
            x = x.flatten(-len(self.shape)) if self.head is None else x[..., self.head, :]
        if x.shape[-1:] != (width := len(self.weights) - 1,):
            raise InputError(f"the probe reads vectors of {width}, not shape {list(x.shape)}.")
        outputs = x.double() @ self.weight.to(x.device).T + self.bias.to(x.device)
        if not outputs.isfinite().all():
            raise InputError("the probe was given residuals that are not finite.")
        return outputs[..., : self._n_scores].float().squeeze(-1)

    @public_method(ApplySettings)
    def apply(self, settings: ApplySettings) -> Result:
        """Predict every item of a store, and measure on those that have the probe's label.

        Items that are related to a training item get predictions, and count in no metric.
        """
        context, fitted = Context.of(settings), self._fitted()
        kept = kept_items(context.store, settings.where)
        vectors = self._vectors(context, kept, settings, per_token=settings.per_token)
        result = fitted.score(context, vectors, settings.group)
        result = replace(result, notes=[*filter_notes(kept, settings.where), *result.notes])
        return self._by_token(result, context, vectors, kept) if settings.per_token else result

    def _by_token(self, result: Result, context: Context, vectors: Vectors, kept: Array) -> Result:
        """`result`, with each token's score as its details and at its path."""
        if not vectors.codes:  # these are saved by segment, so an append costs only its own rows
            saved = SavedScores(*(scorer.compute(context) for scorer in self.scorers))
            vectors = replace(vectors, scores=saved)
        places = _rows_of(context.store, kept)
        rows, item = np.asarray(places["row"]), np.asarray(places["item"])
        scores, weights = self._store_scorer(vectors).row_scores(vectors, rows, item)
        details = places.append_column("score", score_column(scores))
        if weights is not None:
            details = details.append_column("weight", pa.array(weights))
        record = result.settings | {"readout": "applied probe by token", "kept": array_digest(kept)}
        results = context.results("applied-probe-tokens", record, version=VERSION)
        results.commit(0, details)
        return replace(result, details=details, path=results.path)

    def outputs(
        self,
        store: StoreOrPath,
        items: Rows = None,
        *,
        per_token: bool = False,
        other_weights: bool = False,
    ) -> ProbeOutputs:
        """Its scores on a store, as arrays. Unlike `apply`, this saves and measures nothing.

        Args:
            store: A store, or several. It need not be complete if the `items` are.
            items: A slice, item numbers, or one boolean per item. By default all.
            per_token: Also score each row of those items.
            other_weights: Allow a store from another model.
        """
        context = Context(open_store(store))
        n_items, settings = context.store.n_items, ScoreSettings(store, other_weights=other_weights)
        kept = np.bincount(as_array(select(items, n_items, "item")), minlength=n_items) > 0
        if not kept.any():
            raise InputError("items is empty. Name at least one item to score.")
        whole = items is None or self.reading.center  # a store's mean needs all of it
        vectors = self._vectors(context, kept | whole, settings, per_token=True, whole=whole)
        scorer = self._store_scorer(vectors)
        chosen = replace(vectors, spans=vectors.spans[kept[vectors.spans.item]])
        found = ProbeOutputs(chosen.spans.item, require_finite(scorer.span_scores(chosen)))
        if not per_token:
            return found
        places = _rows_of(context.store, kept)
        rows = np.asarray(places["row"])
        scores, weights = scorer.row_scores(chosen, rows, np.asarray(places["item"]))
        return found._replace(rows=rows, row_scores=scores, row_weights=weights)

    @public_method(CalibrateSettings)
    def calibrate(self, settings: CalibrateSettings) -> Self:
        """The same probe, with its threshold set on a control: a store that should not be flagged.

        Items that are labelled positive, or are related to a training item, are not used.
        """
        context = Context.of(settings)
        vectors = self._vectors(context, kept_items(context.store, settings.where), settings)
        fitted = self._fitted().calibrated(context, vectors, settings.false_positives)
        return replace(self, control=fitted.thresholds[self._key], trained_on=fitted.trained_on)

    def _store_scorer(self, vectors: Vectors) -> StoreScorer:
        linear = ProbeMap(self.weights, self.at_mean)
        return StoreScorer(linear, self._key, self.reading.window, vectors)

    def _fitted(self) -> FittedLayers:
        linear = ProbeMap(self.weights, self.at_mean)
        return FittedLayers(
            reading=self.reading,
            layers=[self._key],
            map_at=lambda _: linear,
            source={"weights": array_digest(*(x for x in linear if x is not None))},
            trained_on=self.trained_on,
            thresholds={self._key: self.control} if self.control else {},
        )

    def _vectors(
        self,
        context: Context,
        kept: Array,
        settings: ScoreSettings,
        *,
        per_token: bool = False,
        whole: bool = True,
    ) -> Vectors:
        """What it reads of a store: features, activations, or its own scores.

        With `whole`, the store must be complete.
        """
        store, reading, sites = context.store, self.reading, self.sites
        if settings.features and not reading.saes:
            raise InputError("this probe reads residuals. Leave out --features and --saes.")
        reading.check_model(store, store.d_model, settings.other_weights)
        source = settings.features or bool(reading.saes)
        codes, scores = stored_codes(store, sites, None, source, context.out), None
        # A capture may have kept this probe's scores, and not the rows.
        if not (codes or set(sites) <= set(store.sites)):
            saved = [found for each in self.scorers if (found := each.find(store, context.out))]
            scores = SavedScores(*saved) if len(saved) == len(sites) else None
        if not (codes or scores):
            if whole:
                choose_sites(store, sites)
            self._check_shapes(list(map(store.shape, sites)))
        vectors = reading.vectors(store, kept, codes, settings.pool, per_token=per_token)
        return replace(vectors, scores=scores)

    def check_model(self, checkpoint: "Checkpoint", *, other_weights: bool = False) -> None:
        """Refuse a model that lacks its site or, without `other_weights`, that it is not of."""
        self.reading.check_model(checkpoint, checkpoint.d_model, other_weights)
        known = checkpoint.sites
        self._check_shapes([known.shape(*known.expand(site)) for site in self.sites])

    def _check_shapes(self, shapes: Sequence[Sequence[int]]) -> None:
        """`shapes` are those of a row at each of its sites."""
        found = tuple(map(math.prod, shapes)) if self.widths else tuple(shapes[0])
        if (own := self.widths or self.shape) not in (None, found):
            raise InputError(
                f"the probe reads rows of shape {list(own or ())}, and "
                f"{site_words(self.site)} has {list(found)} here."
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
        self._require_one_site("no one edit follows its direction")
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
        place = {"site": self.site, "head": self.head, "shape": self.shape, "widths": self.widths}
        fields = (place if self.layer is None else {"layer": self.layer}) | asdict(self.reading)
        record = json.dumps(fields | ({"control": asdict(self.control)} if self.control else {}))
        optional = {"trained_on": self.trained_on, "at_mean": self.at_mean}
        tensors = {"weight": self.weight, "bias": self.bias}
        tensors |= {name: torch.tensor(x) for name, x in optional.items() if x is not None}
        try:
            save_tensors(path, tensors, {_KEY: record}, overwrite=overwrite)
        except StoreError as error:
            raise InputError(str(error)) from None

    def __repr__(self) -> str:
        return f"<{self.reading.title} at {site_words(self._key)} of {self.reading.model}>"


def _rows_of(store: Store, kept: Array) -> pa.Table:
    """The row, item and position of each stored token of the `kept` items."""
    places = store.read_rows(range(store.n_rows), ["item", "position"])
    places = places.add_column(0, "row", pa.array(np.arange(store.n_rows)))
    return places.filter(kept[np.asarray(places["item"])])


def load_probe(path: Location) -> Probe:
    """The probe that `Probe.save` wrote at `path`. A file that has changed since is refused."""
    if Path(path).expanduser().is_dir():
        raise InputError(f"{path} is a folder. Name the file that `probe --save` wrote.")
    try:
        tensors, metadata = load_tensors(path)
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        record = json.loads(metadata[_KEY])
        site = record.pop("site" if "site" in record else "layer")
        head, shape, widths = (record.pop(name, None) for name in ("head", "shape", "widths"))
        control = Threshold(**record.pop("control")) if "control" in record else None
        label = Label(**record.pop("label"))
        weights = np.vstack([arrays["weight"].T, arrays["bias"]])
        reading = ProbeReading(label=label, **record)
    except (StoreError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a probe that Tailrace saved, or is damaged.") from error
    return Probe(
        site,
        weights,
        reading,
        arrays.get("trained_on"),
        head=head,
        shape=shape and tuple(shape),
        widths=widths and tuple(widths),
        at_mean=arrays.get("at_mean"),
        control=control,
    )
