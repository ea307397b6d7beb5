"""A task that also has MechELK's evidence, which several methods and the analyses share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from tailrace.jobs.core.context import Context
from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import Task
from tailrace.jobs.papers.mechelk.algorithm import MechELK
from tailrace.jobs.papers.mechelk.evidence import Evidence


@dataclass(frozen=True, eq=False, kw_only=True)
class MechELKTask(Task):
    """What `evaluate` gives to every method when it has autoencoders."""

    mechelk: MechELK

    @classmethod
    def of(
        cls,
        context: Context,
        layers: list[int],
        mechelk: MechELK,
        unused: Sequence[int] | Array = (),
    ) -> Self:
        return cls(context, layers, mechelk.saes, mechelk.layers, unused, mechelk=mechelk)

    @cached_property
    def evidence(self) -> Evidence:
        """What Locate and Verify find for every choice of every item, as `elicit` saves it."""
        _ = self.codes  # with the codes in the store, no round has to load every encoder
        evidence = Evidence(self.context, self.mechelk, self.used)
        evidence.fill(evidence.saved)
        return evidence


def evidence_of(task: Task) -> Evidence:
    """Return the evidence of the task that a method with `needs_saes` is given."""
    assert isinstance(task, MechELKTask)
    return task.evidence
