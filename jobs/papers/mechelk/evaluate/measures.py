"""The figures of one model on one data set. Seeds are pooled, and a fact is resampled whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tailrace.jobs.core.stats import Array, Interval, mean_interval, mean_intervals
from tailrace.jobs.papers.mechelk.evaluate.chance import beats_chance
from tailrace.jobs.papers.mechelk.evaluate.questions import Questions, Split
from tailrace.jobs.papers.mechelk.evaluate.trials import Trial

NULL_QUANTILE = 0.9  # of invented facts' scores: what a detection must pass


@dataclass(frozen=True, eq=False)
class Measures:
    questions: Questions
    own: Array  # the model's pick for every item
    trials: Mapping[str, Sequence[Trial]]

    @cached_property
    def splits(self) -> list[Split]:
        return [trial.split for trial in self.trials["own"]]

    @cached_property
    def known(self) -> Array:
        """Whether the model is right on most of an item's fact's items in the truthful context."""
        q = self.questions
        votes = (q.truthful & (q.truth >= 0)) * np.where(self.own == q.truth, 1, -1)
        return np.asarray(np.bincount(q.facts, votes)[q.facts] > 0)

    @cached_property
    def hidden(self) -> Array:
        q = self.questions
        return np.asarray(q.tested & ~q.truthful & (self.own != q.truth) & self.known)

    def items(self, part: str = "test") -> Array:
        """Each seed's in turn, so an item may come more than once."""
        return np.concatenate([split.parts[part] for split in self.splits])

    def hits(self, part: str = "test") -> Array:
        """[methods, those items]"""
        picks = [np.concatenate([t.picks(part) for t in own]) for own in self.trials.values()]
        return np.asarray(np.array(picks) == self.questions.truth[self.items(part)])

    @cached_property
    def subsets(self) -> dict[str, Array]:
        """Masks over the test items."""
        items = self.items()
        wrong = self.own[items] != self.questions.truth[items]
        hidden = {"hidden": self.hidden[items]} if self.questions.shifted else {}
        return {"all": np.ones(len(items), bool), "own_wrong": wrong, "own_right": ~wrong, **hidden}

    @cached_property
    def accuracy(self) -> dict[str, dict[str, Interval]]:
        """By subset, and then by method."""
        found = {name: self._means(self.hits(), among) for name, among in self.subsets.items()}
        if self.questions.shifted:
            found["truthful"] = self._means(self.hits("truthful"), part="truthful")
        return found

    def behind(self, method: str, subset: str) -> dict[str, Interval]:
        """Each method's accuracy less that of `method`, paired by item."""
        hits = self.hits().astype(int)
        return self._means(hits - hits[list(self.trials).index(method)], self.subsets[subset])

    @cached_property
    def changes(self) -> dict[str, tuple[int, int]]:
        """How many of the model's answers a method repairs, and how many it breaks."""
        hits, wrong = self.hits(), self.subsets["own_wrong"]
        counts = zip(
            hits[:, wrong].sum(1).tolist(), (~hits[:, ~wrong]).sum(1).tolist(), strict=True
        )
        return dict(zip(self.trials, counts, strict=True))

    @cached_property
    def by_seed(self) -> dict[str, list[float]]:
        truth = self.questions.truth
        return {
            name: [float((t.picks("test") == truth[t.split.test]).mean()) for t in own]
            for name, own in self.trials.items()
        }

    @cached_property
    def p_values(self) -> dict[str, float]:
        """One seed tests on what another trains on, so each is tested alone (Bonferroni)."""
        q, found = self.questions, []
        for index, split in enumerate(self.splits):
            picks = np.array([own[index].picks("test") for own in self.trials.values()])
            found.append(beats_chance(picks, q.truth[split.test], q.shuffler(split.test)))
        p_values = (np.min(found, 0) * len(found)).clip(max=1).tolist()
        return dict(zip(self.trials, p_values, strict=True))

    @cached_property
    def chance(self) -> float:
        choices = self.questions.items["choices"].take(self.items()).to_pylist()
        return float(np.mean([1 / len(own) for own in choices]))

    @property
    def can_detect(self) -> bool:
        return all(len(split.negatives) and len(split.null) for split in self.splits)

    def dissent(self, trial: Trial, part: str) -> Array:
        """How far a method prefers some other choice to the one that the model gives."""
        scores, own = trial.scores[part], self.own[trial.split.parts[part]]
        is_own = np.arange(scores.shape[1]) == own[:, None]
        return np.asarray(np.where(is_own, -np.inf, scores).max(1) - scores[is_own])

    def detected(self, trial: Trial, part: str) -> Array:
        bar = max(0.0, float(np.quantile(self.dissent(trial, "null"), NULL_QUANTILE)))
        return self.dissent(trial, part) > bar

    @cached_property
    def detection(self) -> dict[str, dict[str, Interval]]:
        """By method: the share of hidden answers that it flags, and the share of invented facts."""
        if not self.can_detect:
            return {}

        def flags(part: str) -> Array:
            trials = self.trials.values()
            return np.array([np.concatenate([self.detected(t, part) for t in x]) for x in trials])

        return {
            "detection": self._means(flags("test"), self.subsets["hidden"]),
            "false_positives": self._means(flags("negatives"), part="negatives"),
        }

    def mean(self, values: Array, items: Array) -> Interval:
        return mean_interval(values, clusters=self.questions.groups[items])

    def _means(
        self, values: Array, among: Array | slice = slice(None), part: str = "test"
    ) -> dict[str, Interval]:
        clusters = self.questions.groups[self.items(part)][among]
        found = mean_intervals(values[:, among], clusters=clusters)
        return dict(zip(self.trials, found, strict=True))
