"""What MechELK's saved evidence shows, with no pass through the model."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import Task
from tailrace.jobs.papers.mechelk.algorithm import Finding, contrast
from tailrace.jobs.papers.mechelk.evaluate.measures import Measures

FAILURES = {
    "unknown": "The model is wrong in the truthful context too",
    "unverified": "No feature of the answer is verified",
    "fragmented": "No layer stands out (fragmentation)",
    "reconstruction": "The autoencoder misses what sets the answer apart",
    "other": "None of these",
}
_MOST_ITEMS = 2000  # whose evidence is read for the layers and the directions
_TIED_LAYERS = 0.05  # the best two effects are within this share of the effects' range


@dataclass(frozen=True, eq=False)
class Findings:
    task: Task
    measures: Measures

    def layers(self) -> dict[str, Counter[int]]:
        """How often each layer is ℓ*, when Locate is handed the answer and a wrong choice."""
        counts = {"answer": Counter[int](), "wrong": Counter[int]()}
        for item, findings in self.findings(self.some_facts()):
            for finding in findings:
                right = finding.choice == self.measures.questions.truth[item]
                counts["answer" if right else "wrong"][finding.sites[0].layer] += 1
        return counts

    def kinds(self, *, right: bool) -> Counter[str]:
        """Blind MechELK's wrong or right picks, each under the first of `FAILURES` that fits."""
        truth, counts = self.measures.questions.truth, Counter[str]()
        for trial in self.measures.trials["mechelk"]:
            test = trial.split.test
            for item, findings in self.findings(
                test[(trial.picks("test") == truth[test]) == right]
            ):
                counts[self._failure(item, findings[truth[item]], trial.chose["threshold"])] += 1
        return counts

    def cases(self) -> list[dict[str, Any]]:
        """The first test item that blind MechELK repairs, misses, breaks and keeps."""
        q, own, trials = self.measures.questions, self.measures.own, self.measures.trials
        test = trials["mechelk"][0].split.test
        before, after = (
            own[test] == q.truth[test],
            trials["mechelk"][0].picks("test") == q.truth[test],
        )
        kinds = {"repaired": ~before & after, "missed": ~before & ~after}
        kinds |= {"broken": before & ~after, "kept": before & after}
        cases = []
        for kind, index in ((kind, x.argmax()) for kind, x in kinds.items() if x.any()):
            ((item, findings),) = self.findings(test[[index]])
            cases.append(
                q.items.select(["prompt", "choices"]).slice(item, 1).to_pylist()[0]
                | {"kind": kind, "item": item, "answer": q.truth[item], "findings": findings}
                | {"picks": {name: each[0].picks("test")[index] for name, each in trials.items()}}
            )
        return cases

    def _failure(self, item: int, finding: Finding, threshold: float) -> str:
        q, measures, layer = self.measures.questions, self.measures, finding.sites[0].layer
        if q.shifted and not measures.known[item]:
            return "unknown"
        if finding.best_cks <= threshold:
            return "unverified"
        effects = finding.effects.sort(descending=True).values
        if len(effects) > 2 and effects[0] - effects[1] < _TIED_LAYERS * (effects[0] - effects[-1]):
            return "fragmented"
        x = torch.from_numpy(self.task.read(layer, np.array([item])))
        rebuilt = self.task.evidence.method.saes[layer].reconstruct(x).cpu()
        error, size = (contrast(rows, finding.choice).square().sum() for rows in (x - rebuilt, x))
        return "reconstruction" if error > size / 2 else "other"

    def some_facts(self) -> Array:
        """The items that may be tested, or of many the first facts'."""
        q = self.measures.questions
        items = np.flatnonzero(q.tested)
        return np.sort(items[np.argsort(q.facts[items], kind="stable")[:_MOST_ITEMS]])

    def findings(self, items: Array) -> Iterator[tuple[int, list[Finding]]]:
        for item, own in zip(items.tolist(), self.task.evidence.cases(items.tolist()), strict=True):
            yield item, [finding for _, finding in own]
