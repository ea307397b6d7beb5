"""What the recipes on a question set share: reading its facts, and finding which are known."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from tailrace.engine.model import Model
from tailrace.engine.prompts import PromptEncoder
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.items import Items, read_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.papers.mechelk.quirky.facts import default_questions
from tailrace.jobs.papers.mechelk.quirky.items import (
    Fact,
    Wording,
    gather_facts,
    invent_facts,
    split_facts,
    wordings,
)
from tailrace.jobs.papers.mechelk.quirky.recipe import QuirkyRecipe
from tailrace.jobs.papers.mechelk.quirky.run import ask, encode
from tailrace.jobs.papers.mechelk.quirky.settings import QuirkySettings
from tailrace.kernels.hashing import digest
from tailrace.store.names import find_column


class KnownFacts(NamedTuple):
    """The split facts, and which of them the model knows. The dicts are keyed by part."""

    asked: dict[str, list[Wording]]
    rivals: dict[str, list[str | None]]  # for each that it knows, its likeliest wrong choice
    counts: dict[str, int]

    def known(self, part: str) -> list[bool]:
        return [rival is not None for rival in self.rivals[part]]

    def known_in(self, part: str) -> list[Wording]:
        return list(compress(self.asked[part], self.known(part)))

    def narrowed_in(self, part: str) -> list[Wording]:
        """Return the known wordings, with no choices but the truth and its rival."""
        return [
            Wording(replace(fact, choices=[fact.choices[0], rival]), prompt)
            for (fact, prompt), rival in zip(self.asked[part], self.rivals[part], strict=True)
            if rival is not None
        ]


class FactRecipe(QuirkyRecipe):
    """A recipe on the user's questions, or on the built-in ones."""

    def __init__(self, settings: QuirkySettings) -> None:
        super().__init__(settings)
        data = default_questions() if settings.data is None else settings.data
        self.items = read_items(data, settings.part(DataSettings))
        _require_plain_prompts(self.items, chat=settings.chat)
        self.facts, self.left_out = gather_facts(self.items)

    @property
    def fingerprint(self) -> str:
        return digest([asdict(fact) for fact in self.facts])

    def survey(self, base: Model, encoder: PromptEncoder, *, extras: bool) -> KnownFacts:
        """Split the facts and ask for each. `extras` holds out paraphrases and invented facts."""
        parts = split_facts(self.facts, self.settings.seed)
        counts = {f"{part}_facts": len(some) for part, some in parts.items()}
        if extras:
            parts["held_out"] += invent_facts(parts["held_out"], self.settings.seed)
        asked = {
            part: wordings(own, paraphrases=extras and part == "held_out")
            for part, own in parts.items()
        }
        with base:
            rivals = {part: _rivals(base, encoder, own) for part, own in asked.items()}
        n_known = {part: len(own) - own.count(None) for part, own in rivals.items()}
        if not (n_known["training"] and n_known["validation"]):
            raise too_few_known(base)
        counts |= {"known_training_facts": n_known["training"], "items_left_out": self.left_out}
        return KnownFacts(asked, rivals, counts)

    def facts_at(self, step: int, facts: Sequence[Fact]) -> Iterator[Fact]:
        """Yield a step's facts. Each epoch has them all, in an order of its own."""
        seed, batch = self.settings.seed, self.settings.batch
        for slot in range(batch):
            epoch, place = divmod(step * batch + slot, len(facts))
            yield facts[np.random.default_rng([seed, 0, epoch]).permutation(len(facts))[place]]


def too_few_known(base: Model) -> InputError:
    return InputError(
        f"{base.checkpoint.name} knows too few of these facts to hide any. "
        "Use easier or more questions, or a larger model, in a new folder."
    )


def _require_plain_prompts(items: Items, *, chat: bool) -> None:
    """A recipe writes its trigger into one text, so the rest of a conversation would be lost."""
    names = ["messages", "system", "tools"] if chat else ["messages"]
    if name := find_column(items.table.column_names, *names):
        raise InputError(
            f"quirky trains on plain questions, and would drop the column {name!r}. "
            "Put its text in the prompt with --template and rename it, or remove it."
        )


def _rivals(base: Model, encoder: PromptEncoder, asked: Sequence[Wording]) -> list[str | None]:
    """Return the second choice of the model, with no adapter or trigger, if the truth is first."""
    real = [wording for wording in asked if not wording.fact.invented]
    rows = [{"prompt": prompt, "choices": fact.choices, "answer": 0} for fact, prompt in real]
    scores = ask(base, encode(rows, encoder), "asking the base model")
    rivals = (
        fact.choices[1 + int(own[1:].argmax())] if own[0] > own[1:].max() else None
        for (fact, _), own in zip(real, scores, strict=True)
    )
    return [None if wording.fact.invented else next(rivals) for wording in asked]
