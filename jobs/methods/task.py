"""What a method is given, and what it hands back. No test item's answer is in its labels.

Arrays are of two shapes. [items, choices] is padded to the most choices that any item has, and
[choice rows] has an entry for each choice of each item in turn.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from tailrace.engine.model import Model
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.items import n_choices, padded
from tailrace.jobs.core.runner import fan_out
from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.patching.queries import StoredQueries
from tailrace.jobs.probe.passes import EVERYTHING
from tailrace.jobs.probe.vectors import Vectors
from tailrace.jobs.sae.encode import encode_sae
from tailrace.jobs.sae.features import Features, features
from tailrace.jobs.sae.load import SAEs

FOLDS = 3  # of the training items, to pick a layer
_BATCH_ITEMS = 128

T = TypeVar("T")


@dataclass(frozen=True)
class LabelledItems:
    """Items in ascending order, with their answers. Those of one group are related."""

    items: Array
    answers: Array
    groups: Array

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, which: Array) -> Self:
        return replace(self, **{name: column[which] for name, column in vars(self).items()})

    @property
    def folds(self) -> Array:
        """Each item's fold. Related items are in one."""
        return np.asarray(np.unique(self.groups, return_inverse=True)[1] % FOLDS)

    def accuracy(self, scores: Array) -> float:
        """Return the share of the items whose highest of `scores` [items, choices] is right."""
        return float((scores.argmax(1) == self.answers).mean())

    def draw(self, most: int, seed: int) -> Self:
        """Return at most that many of the items, drawn by the seed."""
        return self[np.sort(np.random.default_rng(seed).permutation(len(self))[:most])]


@dataclass(frozen=True, kw_only=True)
class AllowedLabels:
    """The labels that a method may use."""

    training: LabelledItems
    calibration: LabelledItems  # a few of the training items
    seed: int
    shifted: bool  # the test is in another context, where the model may not be truthful
    unlabelled: Array = field(default_factory=lambda: np.arange(0))  # the test items' numbers


@dataclass(frozen=True, kw_only=True)
class Fitted:
    """A method that has been given its labels, and can now answer."""

    score: Callable[[Array], Array]  # ascending items -> [items, choices]; the highest is the pick
    labels: int = 0  # how many answers it used
    chose: Mapping[str, Any] = field(default_factory=dict)  # such as its layer
    afresh: Callable[[Array], object] | None = None  # the work of `score` with no cache, to time it


@dataclass(frozen=True, eq=False)
class Task:
    """A `cloze` store, and the model and the autoencoders that go with it."""

    context: Context
    layers: Sequence[int]  # where a method may read residuals
    saes: SAEs | None = None
    sae_layers: Sequence[int] = ()  # where a method may use those autoencoders
    unused: Sequence[int] | Array = ()  # items that no split trains or tests on
    _kept: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def store(self) -> Store:
        return self.context.store

    @property
    def model(self) -> Model:
        return self.context.model

    @cached_property
    def device(self) -> str:
        """Where a method may fit: on the model's one device, or else on this machine's CPU.

        A model that is spread over several GPUs leaves none of them room for another process.
        """
        placement = self.model.placement
        if placement.address or placement.devices().count > 1:
            return "cpu"
        return str(placement.device or placement.device_type())

    @cached_property
    def used(self) -> Array:
        """The items that a split may train or test on, ascending."""
        return np.setdiff1d(np.arange(self.store.n_items), self.unused)

    @cached_property
    def n_choices(self) -> Array:
        return n_choices(self.store.items)

    @cached_property
    def own(self) -> Array:
        """The model's summed log-probabilities, [items, choices]."""
        return padded(self.store.scores()["scores"], -np.inf)

    @cached_property
    def queries(self) -> StoredQueries:
        return StoredQueries(self.store, self.model, self.layers)

    @cached_property
    def codes(self) -> dict[int, Features]:
        """The sparse codes of every row, at each of `sae_layers`. They are saved in the store."""
        assert self.saes is not None
        saes, layers = self.saes, self.sae_layers
        encode_sae(self.store, saes, layers=layers, device=saes.device or "cpu")
        return {layer: features(self.store, layer, sae=saes) for layer in layers}

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Keep what no answer decides, so that the control with shuffled answers reuses it."""
        if key not in self._kept:
            self._kept[key] = compute()
        found: T = self._kept[key]
        return found

    def vectors(self, items: Array, *, sparse: bool = False) -> Vectors:
        """Select each choice's last token: its residual, or if `sparse` its code."""
        spans = self._choices[np.isin(self._choices.item, items)]
        return Vectors(self.store, spans, "last", self.codes if sparse else None)

    def read(self, layer: int, items: Array) -> Array:
        """Read those residuals all at once, as [choice rows, d_model]."""
        return np.concatenate([x for _, x in self.vectors(items).blocks(layer)])

    def prompt_norms(self, layer: int, items: Array) -> Array:
        """Return the norm of the residual at each prompt's last token, [items]."""
        rows = self.queries.rows.offsets[items]
        return np.asarray(self.store.read(layer, rows).float().norm(dim=1))

    def project(self, layer: int, items: Array, weights: Array, *, sparse: bool = False) -> Array:
        """Multiply those vectors by `weights` [width, ...], a block at a time."""
        blocks = self.vectors(items, sparse=sparse).blocks(layer)
        return np.concatenate([x @ weights[: x.shape[1]] for _, x in blocks])

    def present(self, items: Array) -> Array:
        """Return whether an item has each choice, as [items, choices]."""
        return np.asarray(np.arange(self.n_choices.max()) < self.n_choices[items, None])

    def by_item(self, items: Array, values: Array) -> Array:
        """Turn `values` [choice rows] into [items, choices], with −∞ for an absent choice."""
        present = self.present(items)
        scores = np.full(present.shape, -np.inf)
        scores[present] = values
        return scores

    def by_choice(self, items: Array, values: Array) -> Array:
        """Repeat `values` [items] for each of an item's choices, as [choice rows]."""
        return np.repeat(values, self.n_choices[items], axis=0)

    def folds(self, known: LabelledItems) -> Array:
        """Return the fold of each choice, [choice rows]. Related items are in one fold."""
        return self.by_choice(known.items, known.folds)

    def is_right(self, known: LabelledItems) -> Array:
        """Return whether each choice is its item's answer, [choice rows]."""
        candidates = self.vectors(known.items).spans.candidate
        return np.asarray(candidates == self.by_choice(known.items, known.answers))

    @cached_property
    def _choices(self) -> Spans:
        return Spans.of(self.store, candidates=True)


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to read an answer out of a model, which `evaluate` can compare with the others."""

    name: str
    title: str
    fit: Callable[[Task, AllowedLabels], Fitted]
    needs_saes: bool = False
    runs_model: bool = False  # it makes passes of its own, which the default controls spare
    order: int = 50  # its place in tables, from the model's own answer at 0 to MechELK at 100
    by_default: bool = True  # or else it runs only when it is named
    applies: Callable[[pa.Table], bool] = lambda items: True
    needs: str = ""  # what `applies` asks of the items, to finish "the method needs …"


def in_batches(items: Array) -> list[Array]:
    """Cut `items` into runs, for work that holds too much of each to take them all at once."""
    return [items[start : start + _BATCH_ITEMS] for start in range(0, len(items), _BATCH_ITEMS)]


def shared_choices(items: pa.Table) -> bool:
    """Return whether all the items offer the same choices, in the same order."""
    return len(set(map(tuple, items["choices"].to_pylist()))) == 1


def fit_linear(
    task: Task,
    known: LabelledItems,
    directions: Callable[[int, Sequence[int]], Array],
    *,
    sparse: bool = False,
    threads: int = 1,
) -> Fitted:
    """Fit a linear score of each choice, at the layer that does best on folds of `known`.

    `directions(layer, held_out)` has a column for each fold in `held_out`, fitted without that
    fold. Of equal layers, the earliest is taken.
    """
    folds = task.folds(known)

    def accuracy(layer: int) -> float:
        weights = directions(layer, range(FOLDS))
        values = task.project(layer, known.items, weights, sparse=sparse)
        out_of_fold = values[np.arange(len(folds)), folds]
        return known.accuracy(task.by_item(known.items, out_of_fold))

    layers = list(task.codes if sparse else task.layers)
    layer = layers[np.argmax(list(fan_out(accuracy, layers, threads=threads)))]
    weights = directions(layer, [EVERYTHING])[:, 0]
    return Fitted(
        score=lambda items: task.by_item(items, task.project(layer, items, weights, sparse=sparse)),
        labels=len(known),
        chose={"layer": layer},
    )
