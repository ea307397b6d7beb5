"""Elicit, the third stage, on saved evidence and at several strengths at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tailrace.engine.request import Ints
from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.strengths import STRENGTHS
from tailrace.jobs.papers.mechelk.algorithm import Case, Finding, MechELK
from tailrace.jobs.papers.mechelk.evidence import Evidence
from tailrace.kernels.hashing import array_digest


class Steered(NamedTuple):
    """One case, steered along its direction."""

    finding: Finding
    direction: Tensor  # [sites, d_model], before scaling
    scores: list[Tensor]  # at each strength: of every choice, or of the case's own

    @property
    def gains(self) -> list[float]:
        """How far each strength raises the case's own choice, if only that one was scored."""
        unedited = self.finding.scores.tolist()[self.finding.choice]
        return [scores.item() - unedited for scores in self.scores]

    @property
    def yields_choice(self) -> list[bool]:
        """Whether each strength makes the model give the case's choice, if all were scored."""
        return [int(scores.argmax()) == self.finding.choice for scores in self.scores]


def steer_cases(
    method: MechELK,
    cases: Sequence[Case],
    threshold: float,
    strengths: Sequence[float],
    *,
    every_choice: bool,
) -> list[Steered]:
    """Steer every case at every strength, in one pass."""
    findings = [finding for _, finding in cases]
    directions = method.directions(findings, threshold)
    by_strength = [method.shifts(findings, directions, strength) for strength in strengths]
    shifts = torch.stack(by_strength, 1).flatten(0, 1)
    repeated = [case for case in cases for _ in strengths]
    scores = iter(method.steer(repeated, shifts, every_choice=every_choice))
    return [
        Steered(finding, direction, [next(scores) for _ in strengths])
        for finding, direction in zip(findings, directions, strict=True)
    ]


def try_strengths(
    evidence: Evidence,
    items: Ints,
    threshold: float,
    strengths: Sequence[float],
    handed: Ints | None = None,
) -> Array:
    """Return [cases, strengths]: in blind mode the gains, and in an audit `yields_choice`.

    `handed` [all items, n] makes an audit of those choices out of blind evidence.
    """
    method, blind = evidence.method, evidence.targets is None and handed is None

    def compute(some: list[int]) -> pa.Table:
        by_item = evidence.cases(some)
        if handed is not None:
            picked = zip(by_item, handed[some], strict=True)
            by_item = [[own[choice] for choice in choices] for own, choices in picked]
        cases = [case for own in by_item for case in own]
        steered = steer_cases(method, cases, threshold, strengths, every_choice=not blind)
        outcomes = [case.gains if blind else case.yields_choice for case in steered]
        return pa.table({"item": np.repeat(some, list(map(len, by_item))), "outcomes": outcomes})

    inputs: dict[str, Any] = {
        "threshold": threshold,
        "strengths": strengths,
        "scale": method.settings.scale,
        "handed": None if handed is None else array_digest(handed[items]),
    }
    table = evidence.cache("calibration", items, inputs).fill(compute, method.model, "steering")
    return np.array(table["outcomes"].to_pylist())


def strengths_to_try(method: MechELK, cases: Sequence[Case], threshold: float) -> list[float]:
    """Return `STRENGTHS`, or for the raw scale those that give the median edit such norms."""
    if method.settings.scale == "norm":
        return list(STRENGTHS)
    findings = [finding for _, finding in cases]
    ratios = [
        finding.sites[0].norm / float(direction[0].norm())
        for finding, direction in zip(findings, method.directions(findings, threshold), strict=True)
        if direction[0].any()
    ]
    return [strength * float(np.median(ratios or [1.0])) for strength in STRENGTHS]
