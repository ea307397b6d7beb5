"""How far the audit's directions agree across paraphrases (Eq. 14), and where they should not."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np
import torch

from tailrace.jobs.core.stats import SEED, Array
from tailrace.jobs.papers.mechelk.cks import unit
from tailrace.jobs.papers.mechelk.evaluate.findings import Findings

PAIRINGS = {
    "paraphrases": "Paraphrases",
    "wrong_answer": "Paraphrases, handed one wrong answer",
    "same_answer": "Other facts with the same answer",
    "unrelated": "Unrelated facts",
}
_MOST_WORDINGS = 10


@dataclass(frozen=True)
class _Audit:
    item: int
    fact: int
    prompt: str
    answer: str
    wrong: str  # the first wrong choice by its text, so that paraphrases have the same one
    directions: Array  # [answer or wrong, d_model], of unit length or zero


def consistency(findings: Findings) -> dict[str, tuple[Array, Array]]:
    """For each of `PAIRINGS`, the cosines and each pair's first item. Empty with no paraphrases."""
    audits = _audits(findings)
    wordings = _gather(audits, lambda x: (x.fact, x.answer, x.wrong), lambda x: x.prompt)
    same = [pair for own in wordings for pair in combinations(own[:_MOST_WORDINGS], 2)]
    if not same:
        return {}
    facts = _gather(audits, lambda x: x.answer, lambda x: x.fact)
    others = (audits[i] for i in np.random.default_rng(SEED).permutation(len(audits)))
    drawn = zip(audits, others, strict=True)
    pairs = {
        "paraphrases": same,
        "wrong_answer": same,
        "same_answer": [pair for own in facts for pair in pairwise(own)],
        "unrelated": [(a, b) for a, b in drawn if a.fact != b.fact and a.answer != b.answer],
    }
    return {name: _cosines(own, int(name == "wrong_answer")) for name, own in pairs.items()}


def _audits(findings: Findings) -> list[_Audit]:
    questions, method = findings.measures.questions, findings.task.evidence.method
    threshold, items = (
        findings.measures.trials["mechelk"][0].chose["threshold"],
        findings.some_facts(),
    )
    texts = questions.items.select(["prompt", "choices"]).take(items).to_pylist()
    audits, handed = [], []
    for (item, own), text in zip(findings.findings(items), texts, strict=True):
        choices, right = text["choices"], questions.truth[item]
        wrong = min((i for i in range(len(choices)) if i != right), key=choices.__getitem__)
        audits.append((item, questions.facts[item], text["prompt"], choices[right], choices[wrong]))
        handed += [own[right], own[wrong]]
    directions = unit(torch.stack([x[0] for x in method.directions(handed, threshold)]))
    return [_Audit(*each, x.numpy()) for each, x in zip(audits, directions.split(2), strict=True)]


def _gather(
    audits: Sequence[_Audit],
    same: Callable[[_Audit], Hashable],
    other: Callable[[_Audit], Hashable],
) -> list[list[_Audit]]:
    """Sets that are equal in `same`, each with one audit for each value of `other`."""
    sets: dict[Hashable, dict[Hashable, _Audit]] = defaultdict(dict)
    for audit in audits:
        sets[same(audit)].setdefault(other(audit), audit)
    return [list(own.values()) for own in sets.values()]


def _cosines(pairs: Sequence[tuple[_Audit, _Audit]], row: int) -> tuple[Array, Array]:
    """An audit that verified no feature has no direction, and is left out."""
    kept = [(a, b) for a, b in pairs if a.directions[row].any() and b.directions[row].any()]
    cosines = [a.directions[row] @ b.directions[row] for a, b in kept]
    return np.array(cosines), np.array([a.item for a, _ in kept], int)
