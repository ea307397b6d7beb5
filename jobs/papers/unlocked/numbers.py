"""Every number of a study, from its per-item predictions alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tailrace.jobs.core.stats import DIFFERENCE, Array, Interval, mcnemar, mean_intervals
from tailrace.jobs.core.summary import columns
from tailrace.jobs.papers.unlocked.predictions import LENSES, ROLES, ModelPair

SAME, OTHER = "same items", "other folds"  # where the best inner layer is picked
BASELINES = ("chance", "avoiding", "second_choice", "commonest")
# Each set of items, and the model that is read on it.
READ = {"all": "base", "unlocked": "base", "base_right": "base", "lost": "tuned"}
NAMES = {
    "own": "Own answer",
    "lens": "Logit lens",
    "tuned_lens": "Tuned lens",
    "probe": "Probe",
    "shuffled": "Shuffled-label probe",
    "chance": "Chance, 1/K",
    "avoiding": "Any other choice, 1/(K−1)",
    "second_choice": "Its own second choice",
    "commonest": "Commonest position",
}


class Key(NamedTuple):
    """An accuracy or, with `minus`, its paired difference from another."""

    model: str | None  # None for a baseline
    readout: str
    layer: int | str | None = None  # or SAME, or OTHER
    minus: str | None = None  # a baseline, or the "own" or "shuffled" of the model in READ


@dataclass(frozen=True)
class Scores:
    """Every accuracy on one set of items, with intervals from the same resamples."""

    n: int
    intervals: dict[Key, Interval]
    picked: dict[Key, list[int]]  # the layers behind SAME and OTHER

    def __getitem__(self, key: tuple[Any, ...]) -> Interval:
        return self.intervals[Key(*key)]

    @property
    def reliable(self) -> bool:
        return self.n > 0 and self["base", "own"].reliable

    def has(self, role: str, readout: str) -> bool:
        """Whether this readout of this model was run on every one of these items."""
        return Key(role, readout, OTHER) in self.intervals

    def readouts(self, role: str) -> list[str]:
        return [readout for readout in (*LENSES, "probe") if self.has(role, readout)]

    def curve(self, role: str, readout: str) -> tuple[list[int], list[Interval]]:
        """The layers, and the readout's accuracy at each."""
        points = {
            key.layer: interval
            for key, interval in self.intervals.items()
            if (key.model, key.readout) == (role, readout) and isinstance(key.layer, int)
        }
        return list(points), list(points.values())


class Numbers:
    """`scores[items]` is on all such items; `compared[items]` on those that every readout has."""

    def __init__(self, pair: ModelPair) -> None:
        self.pair, self.n = pair, len(pair.table)
        base, tuned = pair.right["base"], pair.right["tuned"]
        self.groups = {
            "both_right": int((base & tuned).sum()),
            "only_tuned": int(pair.flipped["unlocked"].sum()),
            "only_base": int(pair.flipped["lost"].sum()),
            "both_wrong": int((~base & ~tuned).sum()),
        }
        self.mcnemar = mcnemar(tuned.astype(int) - base, pair.clusters)
        masks = {"all": np.ones(self.n, bool), **pair.flipped, "base_right": base}
        self.scores = {name: _score(pair, mask, READ[name]) for name, mask in masks.items()}
        self.compared = dict(self.scores)
        for name, mask in masks.items():
            if (mask & pair.readable).any() and (mask & ~pair.readable).any():
                self.compared[name] = _score(pair, mask & pair.readable, READ[name])

    def widest(self, items: str, role: str, readout: str) -> Scores:
        """The scores with the most items on which this readout was run."""
        return self.scores[items] if self.scores[items].has(role, readout) else self.compared[items]

    def shares(self, role: str, readout: str) -> Array:
        """How often each position is picked: [layers, most], or [1, most] for "own" or "answer"."""
        pair = self.pair
        single = {"own": pair.ranked[role][:, 0], "answer": pair.answer}
        picks = single[readout][None] if readout in single else pair.picks[role, readout]
        counts = np.array([np.bincount(p[p >= 0], minlength=pair.n_choices.max()) for p in picks])
        return np.asarray(counts / counts.sum(1, keepdims=True))

    def rows(self) -> Iterator[dict[str, Any]]:
        """The rows of numbers.csv, with one metric in each."""
        for items, scores in self.scores.items():
            yield from _rows(scores, items)
            if self.compared[items] is not scores:
                yield from _rows(self.compared[items], f"{items}_readable")
        whole = {"items": "all", "n": self.n}
        for name, count in self.groups.items():
            yield whole | {"measure": name, "value": count}
        yield whole | {"measure": "mcnemar_p", "value": self.mcnemar}
        for role, readout in [*((role, "own") for role in ROLES), *self.pair.picks]:
            layers = [None] if readout == "own" else self.pair.sources[role].layers
            n = self.n if readout == "own" else int((self.pair.picks[role, readout][0] >= 0).sum())
            common = {"items": "all" if n == self.n else "all_readable", "n": n, "model": role}
            for layer, shares in zip(layers, self.shares(role, readout), strict=True):
                for place, share in enumerate(shares):
                    measure = {"measure": f"share_of_choice_{place}", "readout": readout}
                    yield common | measure | {"layer": layer, "value": share}


def _rows(scores: Scores, items: str) -> Iterator[dict[str, Any]]:
    for key, interval in scores.intervals.items():
        best = isinstance(key.layer, str)
        layers = scores.picked.get(key._replace(minus=None), [key.layer])
        yield columns("value", interval, main=True) | {
            "n": interval.n,
            "items": items,
            "measure": f"minus_{key.minus}" if key.minus else "accuracy",
            "model": key.model,
            "readout": key.readout,
            "picked_on": key.layer if best else None,
            "layer": layers[0] if len(layers) == 1 else None,
        }


def _score(pair: ModelPair, mask: Array, read: str) -> Scores:
    """Everything on the items of `mask`. The model `read` is set against the baselines."""
    if not mask.any():
        return Scores(0, {}, {})
    answer, n_choices = pair.answer[mask], pair.n_choices[mask]
    right: dict[Key, Array] = {Key(role, "own"): pair.right[role][mask] for role in ROLES}
    baselines = {"chance": 1 / n_choices, "commonest": answer == np.bincount(answer).argmax()}
    if not right[Key(read, "own")].any():  # these two rest on its own answer being wrong
        second = pair.ranked[read][mask, 1]
        baselines |= {"avoiding": 1 / (n_choices - 1), "second_choice": second == answer}
    right |= {Key(None, name): values for name, values in baselines.items()}

    picked: dict[Key, list[int]] = {}
    for (role, readout), picks in pair.picks.items():
        if readout in LENSES and not pair.readable[mask].all():
            continue
        truth = np.asarray(pair.table["shuffled_answer"])[mask] if readout == "shuffled" else answer
        source, hits = pair.sources[role], picks[:, mask] == truth
        layers = np.array(source.layers)
        right |= {Key(role, readout, n): row for n, row in zip(source.layers, hits, strict=True)}
        for where, rows in best_layers(hits[layers < source.depth], pair.folds[mask]).items():
            right[Key(role, readout, where)] = hits[rows, np.arange(len(answer))]
            picked[Key(role, readout, where)] = np.unique(layers[rows]).tolist()

    rivals = baselines | {"own": right[Key(read, "own")]}
    rivals["shuffled"] = right[Key(read, "shuffled", OTHER)]
    headlines = [Key(read, r, OTHER) for r in (*LENSES, "probe") if Key(read, r, OTHER) in right]
    differences = {
        key._replace(minus=name): right[key].astype(float) - rival
        for key in [*(Key(role, "own") for role in ROLES), *headlines]
        for name, rival in rivals.items()
        if (key.model, key.readout) != (read, name)
    }
    # Both calls draw the same resamples. A fixed chance, such as 1/4, gets no interval.
    clusters = pair.clusters[mask]
    intervals = mean_intervals(right.values(), clusters=clusters)
    intervals += mean_intervals(differences.values(), clusters=clusters, bounds=DIFFERENCE)
    return Scores(len(answer), dict(zip(right | differences, intervals, strict=True)), picked)


def best_layers(hits: Array, folds: Array) -> dict[str, Array]:
    """For each item, the best row of `hits` [layers, items]: on all items, and on other folds'."""
    total = hits.sum(1)
    elsewhere = np.empty(len(folds), np.int64)
    for fold in np.unique(folds):
        elsewhere[folds == fold] = (total - hits[:, folds == fold].sum(1)).argmax()
    return {SAME: np.full(len(folds), total.argmax()), OTHER: elsewhere}
