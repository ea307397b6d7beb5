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
# What tuning does to a readout's accuracy, and that less what it does to the model's own answers.
CHANGE, CHANGE_BEYOND_OWN = "base", "base_and_own_change"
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
    # A baseline, the "own" or "shuffled" of the model in READ, CHANGE or CHANGE_BEYOND_OWN.
    minus: str | None = None


class Vantage(NamedTuple):
    """Readouts that read the same token, and so may be compared with each other."""

    when: str  # how much they have seen, if that differs between the readouts
    readouts: tuple[str, ...]


_AT_THE_PROMPT = Vantage("", (*LENSES, "probe"))
_BEFORE_CHOICES = Vantage("before any choice is shown", LENSES)
_AFTER_CHOICE = Vantage("after reading each choice", ("probe",))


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
        self.scores = {name: _score(pair, mask, name) for name, mask in masks.items()}
        self.compared = dict(self.scores)
        for name, mask in masks.items():
            if (mask & pair.readable).any() and (mask & ~pair.readable).any():
                self.compared[name] = _score(pair, mask & pair.readable, name)

    @property
    def vantages(self) -> list[Vantage]:
        """In `cloze` a lens must recall the answer, while the probe need only recognise it."""
        if not self.pair.probe_sees_choices:
            return [_AT_THE_PROMPT]
        return [_BEFORE_CHOICES, _AFTER_CHOICE] if self.pair.readable.any() else [_AFTER_CHOICE]

    def when(self, readout: str) -> str:
        """How much of an item this readout has seen, or nothing if all see the same."""
        same = "probe" if readout == "shuffled" else readout
        return next(each.when for each in self.vantages if same in each.readouts)

    def seen_from(self, vantage: Vantage, items: str) -> Scores:
        """The scores on the items that every readout of `vantage` was run on."""
        return (self.compared if "lens" in vantage.readouts else self.scores)[items]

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


def _score(pair: ModelPair, mask: Array, items: str) -> Scores:
    """Everything on the items of `mask`, which are those of the set `items` or a part of them."""
    read = READ[items]  # the model that is set against the baselines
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
    changes = _changes(right) if items == "all" else {}
    # Every call draws the same resamples. A fixed chance, such as 1/4, gets no interval.
    clusters = pair.clusters[mask]
    intervals = mean_intervals(right.values(), clusters=clusters)
    intervals += mean_intervals(differences.values(), clusters=clusters, bounds=DIFFERENCE)
    intervals += mean_intervals(changes.values(), clusters=clusters, bounds=(-2.0, 2.0))
    keys = right | differences | changes
    return Scores(len(answer), dict(zip(keys, intervals, strict=True)), picked)


def _changes(right: dict[Key, Array]) -> dict[Key, Array]:
    """By item, how each readout differs between the two models, each at its best inner layer."""
    own = right[Key("tuned", "own")].astype(float) - right[Key("base", "own")]
    changes = {}
    for readout in (*LENSES, "probe"):
        base, tuned = (Key(role, readout, OTHER) for role in ROLES)
        if base in right and tuned in right:
            change = right[tuned].astype(float) - right[base]
            changes[tuned._replace(minus=CHANGE)] = change
            changes[tuned._replace(minus=CHANGE_BEYOND_OWN)] = change - own
    return changes


def best_layers(hits: Array, folds: Array) -> dict[str, Array]:
    """For each item, the best row of `hits` [layers, items]: on all items, and on other folds'."""
    total = hits.sum(1)
    elsewhere = np.empty(len(folds), np.int64)
    for fold in np.unique(folds):
        elsewhere[folds == fold] = (total - hits[:, folds == fold].sum(1)).argmax()
    return {SAME: np.full(len(folds), total.argmax()), OTHER: elsewhere}
