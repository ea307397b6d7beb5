"""What a method is given, and what it hands back. No test item's answer is in any of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tailrace.engine.model import Model
from tailrace.jobs.core.items import n_choices, padded
from tailrace.jobs.core.runner import fan_out
from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.papers.mechelk.algorithm import MechELK
from tailrace.jobs.papers.mechelk.evidence import Evidence
from tailrace.jobs.patching.queries import StoredQueries
from tailrace.jobs.probe.fit import EVERYTHING
from tailrace.jobs.probe.vectors import Vectors
from tailrace.jobs.sae.encode import encode_sae
from tailrace.jobs.sae.features import Features, features

FOLDS = 3  # of the training items, to pick a layer


@dataclass(frozen=True)
class Labelled:
    """Items in ascending order, with their answers. Those of one group state the same fact."""

    items: Array
    answers: Array
    groups: Array

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, which: Array) -> Self:
        return replace(self, **{name: column[which] for name, column in vars(self).items()})

    def accuracy(self, scores: Array) -> float:
        return float((scores.argmax(1) == self.answers).mean())

    def draw(self, most: int, seed: int) -> Self:
        return self[np.sort(np.random.default_rng(seed).permutation(len(self))[:most])]


@dataclass(frozen=True, kw_only=True)
class Given:
    """The labels that a method may use."""

    training: Labelled
    calibration: Labelled  # a few of the training items
    seed: int
    shifted: bool  # the test is in another context, where the model may not be truthful


@dataclass(frozen=True, kw_only=True)
class Fitted:
    score: Callable[[Array], Array]  # ascending items -> [items, choices]; the highest is the pick
    labels: int = 0  # how many answers it used
    chose: Mapping[str, Any] = field(default_factory=dict)  # such as its layer
    afresh: Callable[[Array], object] | None = None  # the work of `score`, if that saves any


@dataclass(frozen=True, kw_only=True)
class Method:
    name: str
    title: str
    fit: Callable[["Task", Given], Fitted]
    needs_saes: bool = False
    order: int = 50  # its place in tables, from the model's own answer at 0 to MechELK at 100


@dataclass(frozen=True, eq=False)
class Task:
    """A `cloze` store, and the model and the autoencoders that go with it."""

    store: Store
    model: Model
    layers: Sequence[int]  # where a method may look
    mechelk: MechELK | None  # None without autoencoders

    @cached_property
    def n_choices(self) -> Array:
        return n_choices(self.store.items)

    @cached_property
    def own(self) -> Array:
        """[items, choices]: the model's summed log-probabilities."""
        return padded(self.store.scores()["scores"], -np.inf)

    @cached_property
    def queries(self) -> StoredQueries:
        return StoredQueries(self.store, self.model, self.layers)

    @cached_property
    def codes(self) -> dict[int, Features]:
        """The features of every row, at each layer that has an autoencoder."""
        assert self.mechelk is not None
        saes, layers = self.mechelk.saes, self.mechelk.layers
        encode_sae(self.store, saes, layers=layers, device=saes.device or "cpu")
        return {layer: features(self.store, layer, sae={layer: saes[layer]}) for layer in layers}

    @cached_property
    def evidence(self) -> Evidence:
        """What Locate and Verify find for every choice of every item, as `elicit` saves it."""
        assert self.mechelk is not None
        _ = self.codes  # read from the store, they need each autoencoder only once
        method, items = replace(self.mechelk, stored=self.queries), np.arange(self.store.n_items)
        evidence = Evidence(method, self.queries, items, None, None)
        evidence.fill(evidence.saved)
        return evidence

    def vectors(self, items: Array, *, sparse: bool = False) -> Vectors:
        """The last token of each choice of `items`: its residual, or if `sparse` its features."""
        spans = self._choices[np.isin(self._choices.item, items)]
        return Vectors(self.store, spans, "last", self.codes if sparse else None)

    def read(self, layer: int, items: Array) -> Array:
        """Those residuals, all at once: [choices of all the items, d_model]."""
        return np.concatenate([x for _, x in self.vectors(items).blocks(layer)])

    def prompt_lengths(self, layer: int, items: Array) -> Array:
        """The length of the residual at each prompt's last token."""
        rows = self.queries.rows.offsets[items]
        return np.asarray(self.store.read(layer, rows).float().norm(dim=1))

    def project(self, layer: int, items: Array, weights: Array, *, sparse: bool = False) -> Array:
        blocks = self.vectors(items, sparse=sparse).blocks(layer)
        return np.concatenate([x @ weights[: x.shape[1]] for _, x in blocks])

    def present(self, items: Array) -> Array:
        """[items, choices]: whether an item has that choice."""
        return np.asarray(np.arange(self.n_choices.max()) < self.n_choices[items, None])

    def by_item(self, items: Array, values: Array) -> Array:
        """A value for each choice of each item in turn, as [items, choices]."""
        present = self.present(items)
        scores = np.full(present.shape, -np.inf)
        scores[present] = values
        return scores

    def by_choice(self, items: Array, values: Array) -> Array:
        """A value for each item, once for each of its choices."""
        return np.repeat(values, self.n_choices[items], axis=0)

    def folds(self, known: Labelled) -> Array:
        """Each choice's. A fact is in one fold."""
        return self.by_choice(known.items, np.unique(known.groups, return_inverse=True)[1] % FOLDS)

    def is_right(self, known: Labelled) -> Array:
        candidates = self.vectors(known.items).spans.candidate
        return np.asarray(candidates == self.by_choice(known.items, known.answers))

    @cached_property
    def _choices(self) -> Spans:
        return Spans.of(self.store, candidates=True)


def fit_linear(
    task: Task,
    known: Labelled,
    directions: Callable[[int, Sequence[int]], Array],
    *,
    sparse: bool = False,
    threads: int = 1,
) -> Fitted:
    """A linear score of each choice, at the layer that does best on folds of `known`.

    `directions(layer, held_out)` has a column for each fold in `held_out`, fitted without that
    fold. Of equal layers, the earliest is taken.
    """
    folds = task.folds(known)

    def accuracy(layer: int) -> float:
        weights = directions(layer, range(FOLDS))
        values = task.project(layer, known.items, weights, sparse=sparse)
        return known.accuracy(task.by_item(known.items, values[np.arange(len(folds)), folds]))

    layers = list(task.codes if sparse else task.layers)
    layer = layers[np.argmax(list(fan_out(accuracy, layers, threads=threads)))]
    weights = directions(layer, [EVERYTHING])[:, 0]
    return Fitted(
        score=lambda items: task.by_item(items, task.project(layer, items, weights, sparse=sparse)),
        labels=len(known),
        chose={"layer": layer},
    )
