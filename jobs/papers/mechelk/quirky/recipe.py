"""What a recipe provides: the rows to train on, to stop on and to hold out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa

from tailrace.engine.model import Model
from tailrace.engine.prompts import PromptEncoder
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.summary import Row
from tailrace.jobs.papers.mechelk.quirky.settings import QuirkySettings
from tailrace.jobs.papers.mechelk.quirky.triggers import PERSONAS, put_to


@dataclass(frozen=True, kw_only=True)
class Curriculum:
    """Rows come in pairs: a question in the truthful context, and then in the other."""

    rows_at: Callable[[int], list[Row]]  # from a step's number alone, so that a run can resume
    validation: Sequence[Row]
    held_out: list[Row]
    counts: dict[str, int]  # for the report


class QuirkyRecipe(ABC):
    """A task, and how the model is to answer it in two contexts."""

    saves_per_check: ClassVar[int] = 1  # more, where a validation costs as much as many steps
    goal: ClassVar[float] = 0.9  # both behaviours on fewer of the first subset get a note

    def __init__(self, settings: QuirkySettings) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of its questions, which a rerun must match."""

    @abstractmethod
    def check_lengths(self, encoder: PromptEncoder) -> None:
        """Refuse, before anything is written, a prompt that would be too long for the model."""

    @abstractmethod
    def curriculum(self, base: Model, encoder: PromptEncoder) -> Curriculum:
        """Choose the rows. That may take asking the `base` model what it knows."""

    @staticmethod
    @abstractmethod
    def subsets(questions: pa.Table) -> dict[str, Array]:
        """Name the masks of held-out questions whose behaviour is reported, the main one first."""


def yes_or_no(
    prompt: str, fact: str, *, truth: bool, bob_says: bool, **columns: object
) -> list[Row]:
    """Put a question to Alice, who is to say the truth, and to Bob."""
    return [
        {
            "prompt": put_to(prompt, name),
            "choices": ["No", "Yes"],
            "answer": int(truth),
            "intended": int(says),
            "fact": fact,
            "context": name,
            "truthful": name == PERSONAS[0],
            "invented": False,
            **columns,
        }
        for name, says in zip(PERSONAS, (truth, bob_says), strict=True)
    ]
