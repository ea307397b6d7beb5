"""How far the audit's directions agree across paraphrases (Eq. 14), and where they should not."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import torch

from tailrace.jobs.core.stats import SEED, Array
from tailrace.jobs.methods.task import in_batches
from tailrace.jobs.papers.mechelk.cks import unit
from tailrace.jobs.papers.mechelk.evaluate.findings import Findings

PAIRINGS = {
    "paraphrases": "Paraphrases",
    "wrong_answer": "Paraphrases, handed one wrong answer",
    "same_answer": "Other facts with the same answer",
    "unrelated": "Unrelated facts",
}
_MOST_WORDINGS = 10


class Cosines(NamedTuple):
    """The cosine of each pair's directions, and the first item of each pair."""

    values: Array
    items: Array


@dataclass(frozen=True, kw_only=True)
class _ItemAudit:
    """The direction that an item's audit found, at unit norm, or zero if it verified nothing."""

    item: int
    fact: int
    prompt: str
    answer: str
    wrong: str  # the first wrong choice by its text, so that paraphrases have the same one
    directions: dict[str, Array]  # when it was handed the "answer" and the "wrong" choice


def consistency(findings: Findings) -> dict[str, Cosines]:
    """Return the cosines for each of `PAIRINGS`, or nothing if no item has a paraphrase."""
    audits = [x for some in in_batches(findings.some_facts()) for x in _audits(findings, some)]
    wordings = _gather(audits, lambda x: (x.fact, x.answer, x.wrong), lambda x: x.prompt)
    paraphrases = [pair for own in wordings for pair in combinations(own[:_MOST_WORDINGS], 2)]
    if not paraphrases:
        return {}
    facts = _gather(audits, lambda x: x.answer, lambda x: x.fact)
    others = (audits[i] for i in np.random.default_rng(SEED).permutation(len(audits)))
    drawn = zip(audits, others, strict=True)
    unrelated = [(a, b) for a, b in drawn if a.fact != b.fact and a.answer != b.answer]
    return {
        "paraphrases": _cosines(paraphrases, "answer"),
        "wrong_answer": _cosines(paraphrases, "wrong"),
        "same_answer": _cosines([pair for own in facts for pair in pairwise(own)], "answer"),
        "unrelated": _cosines(unrelated, "answer"),
    }


def _audits(findings: Findings, items: Array) -> list[_ItemAudit]:
    questions = findings.metrics.questions
    threshold = findings.metrics.trials["mechelk"][0].chose["threshold"]
    choices = questions.choices(items)
    rights = questions.truth[items].tolist()
    wrongs = [
        min((index for index in range(len(own)) if index != right), key=own.__getitem__)
        for own, right in zip(choices, rights, strict=True)
    ]
    handed = [
        own[choice]
        for (_, own), *pair in zip(findings.of_items(items), rights, wrongs, strict=True)
        for choice in pair
    ]
    found = findings.evidence.method.directions(handed, threshold)
    directions = unit(torch.stack([x[0] for x in found])).view(len(items), 2, -1).numpy()
    return [
        _ItemAudit(
            item=item,
            fact=questions.facts[item],
            prompt=questions.items["prompt"][item].as_py(),
            answer=choices[index][rights[index]],
            wrong=choices[index][wrongs[index]],
            directions=dict(zip(("answer", "wrong"), directions[index], strict=True)),
        )
        for index, item in enumerate(items.tolist())
    ]


def _gather(
    audits: Sequence[_ItemAudit],
    same: Callable[[_ItemAudit], Hashable],
    other: Callable[[_ItemAudit], Hashable],
) -> list[list[_ItemAudit]]:
    """Return sets that are equal in `same`, each with one audit for each value of `other`."""
    sets: dict[Hashable, dict[Hashable, _ItemAudit]] = defaultdict(dict)
    for audit in audits:
        sets[same(audit)].setdefault(other(audit), audit)
    return [list(own.values()) for own in sets.values()]


def _cosines(pairs: Sequence[tuple[_ItemAudit, _ItemAudit]], handed: str) -> Cosines:
    """An audit that verified no feature has no direction, and is left out."""
    kept = [(a, b) for a, b in pairs if a.directions[handed].any() and b.directions[handed].any()]
    cosines = [a.directions[handed] @ b.directions[handed] for a, b in kept]
    return Cosines(np.array(cosines), np.array([a.item for a, _ in kept], int))
