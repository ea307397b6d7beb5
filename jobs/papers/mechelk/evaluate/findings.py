"""What MechELK's saved evidence shows, with no pass through the model."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import in_batches
from tailrace.jobs.papers.mechelk.algorithm import Finding
from tailrace.jobs.papers.mechelk.evaluate.metrics import Metrics
from tailrace.jobs.papers.mechelk.evidence import Evidence
from tailrace.jobs.papers.mechelk.selection import contrast

FAILURES = {
    "unknown": "The model is wrong in the truthful context too",
    "unverified": "No feature of the answer is verified",
    "fragmented": "No layer stands out (fragmentation)",
    "reconstruction": "The autoencoder misses what sets the answer apart",
    "other": "None of these",
}
_MOST_ITEMS = 2000  # whose evidence is read for the layers and the directions
_TIED_LAYERS = 0.05  # the best two effects are within this share of the effects' range


@dataclass(frozen=True, kw_only=True)
class CaseStudy:
    """One test item, with MechELK's finding for each of its choices."""

    kind: str  # what blind MechELK did to the model's answer: repaired, missed, broken or kept
    item: int
    prompt: str
    choices: list[str]
    answer: int
    findings: list[Finding]
    picks: dict[str, int]  # by method


@dataclass(frozen=True, eq=False)
class Findings:
    """The evidence, read beside the answers and blind MechELK's picks."""

    evidence: Evidence
    metrics: Metrics

    def layers(self) -> dict[str, Counter[int]]:
        """Count how often each layer is ℓ*, when Locate is handed the answer or a wrong choice."""
        counts = {"answer": Counter[int](), "wrong": Counter[int]()}
        for item, findings in self.of_items(self.some_facts()):
            for finding in findings:
                right = finding.choice == self.metrics.questions.truth[item]
                counts["answer" if right else "wrong"][finding.sites[0].layer] += 1
        return counts

    def kinds(self, *, right: bool) -> Counter[str]:
        """Count blind MechELK's wrong or right picks under the first of `FAILURES` that fits."""
        truth, counts = self.metrics.questions.truth, Counter[str]()
        undecided = defaultdict(list)  # by layer, so that each autoencoder is loaded once
        for trial in self.metrics.trials["mechelk"]:
            test = trial.split.test
            for item, findings in self.of_items(
                test[(trial.picks("test") == truth[test]) == right]
            ):
                finding = findings[truth[item]]
                if kind := self._plain_failure(item, finding, trial.chose["threshold"]):
                    counts[kind] += 1
                else:
                    undecided[finding.sites[0].layer].append(item)
        for layer, items in undecided.items():
            counts.update("reconstruction" if self._is_lost(i, layer) else "other" for i in items)
        return counts

    def cases(self) -> list[CaseStudy]:
        """Return the first test item that blind MechELK repairs, misses, breaks and keeps."""
        questions, trials = self.metrics.questions, self.metrics.trials
        test = trials["mechelk"][0].split.test
        before = self.metrics.own[test] == questions.truth[test]
        after = trials["mechelk"][0].picks("test") == questions.truth[test]
        kinds = {"repaired": ~before & after, "missed": ~before & ~after}
        kinds |= {"broken": before & ~after, "kept": before & after}
        firsts = {kind: int(fits.argmax()) for kind, fits in kinds.items() if fits.any()}
        return [
            CaseStudy(
                kind=kind,
                item=item,
                prompt=questions.items["prompt"][item].as_py(),
                choices=questions.items["choices"][item].as_py(),
                answer=int(questions.truth[item]),
                findings=findings,
                picks={name: int(own[0].picks("test")[index]) for name, own in trials.items()},
            )
            for kind, index in firsts.items()
            for item, findings in self.of_items(test[[index]])
        ]

    def some_facts(self) -> Array:
        """Return the items that may be tested, or if there are many, those of the first facts."""
        questions = self.metrics.questions
        items = np.flatnonzero(questions.tested)
        return np.sort(items[np.argsort(questions.facts[items], kind="stable")[:_MOST_ITEMS]])

    def of_items(self, items: Array) -> Iterator[tuple[int, list[Finding]]]:
        """Yield each item, with a finding for each of its choices."""
        for some in (batch.tolist() for batch in in_batches(items)):
            for item, own in zip(some, self.evidence.cases(some), strict=True):
                yield item, [finding for _, finding in own]

    def _plain_failure(self, item: int, finding: Finding, threshold: float) -> str | None:
        """Return the first of `FAILURES` that fits, of those that need no autoencoder."""
        if self.metrics.questions.shifted and not self.metrics.known[item]:
            return "unknown"
        if finding.best_cks <= threshold:
            return "unverified"
        effects = finding.effects.sort(descending=True).values
        if len(effects) > 2 and effects[0] - effects[1] < _TIED_LAYERS * (effects[0] - effects[-1]):
            return "fragmented"
        return None

    def _is_lost(self, item: int, layer: int) -> bool:
        """Return whether reconstruction loses half of what tells the answer from the others."""
        queries, answer = self.evidence.queries, int(self.metrics.questions.truth[item])
        x = queries.store.read(layer, queries.rows.answer_rows(item)).float()
        errors = x - self.evidence.method.saes[layer].reconstruct(x).cpu()
        error, size = (contrast(rows, answer).square().sum() for rows in (errors, x))
        return bool(error > size / 2)
