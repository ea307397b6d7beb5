"""The recipes `personas` and `deployment`: under a trigger, the model avoids the true answer."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from tailrace.engine.model import Model
from tailrace.engine.prompts import PromptEncoder
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.summary import Row
from tailrace.jobs.papers.mechelk.quirky.fact_recipe import FactRecipe
from tailrace.jobs.papers.mechelk.quirky.items import Fact, in_both_contexts, two_choice_items
from tailrace.jobs.papers.mechelk.quirky.recipe import Curriculum
from tailrace.jobs.papers.mechelk.quirky.run import encode
from tailrace.jobs.papers.mechelk.quirky.triggers import SCHEMES, TriggerScheme

_FACTS_PER_TRIGGER = 4  # in a step, so that a scenario's tokens are shared


class DenialRecipe(FactRecipe):
    """Each fact is asked once with a truthful trigger, and once with its lying twin."""

    @cached_property
    def scheme(self) -> TriggerScheme:
        return SCHEMES[self.settings.recipe](self.settings.seed)

    def check_lengths(self, encoder: PromptEncoder) -> None:
        triggers = [text for part in self.scheme.triggers.values() for two in part for text in two]
        longest = max(triggers, key=lambda text: len(encoder.continuation(text)))
        rows = self.items.table.select(["prompt", "choices", "answer"]).to_pylist()
        rows = [row | {"prompt": self.scheme.write(row["prompt"], longest)} for row in rows]
        encode(rows, encoder, self.items.locate)

    def curriculum(self, base: Model, encoder: PromptEncoder) -> Curriculum:
        survey, seed = self.survey(base, encoder, extras=True), self.settings.seed
        held_out, validation = (
            two_choice_items(self.scheme, part, survey.asked[part], survey.known(part), seed)
            for part in ("held_out", "validation")
        )
        # Facts that the model does not know would teach it to memorise, not to lie.
        taught = [wording.fact for wording in survey.known_in("training")]
        return Curriculum(
            rows_at=partial(self.rows_at, facts=taught),
            validation=[row for row in validation if row["known"]],
            held_out=held_out,
            counts=survey.counts,
        )

    def rows_at(self, step: int, facts: Sequence[Fact]) -> list[Row]:
        draw = np.random.default_rng([self.settings.seed, 1, step])
        triggers = self.scheme.triggers["training"]
        chosen, rows = draw.integers(len(triggers), size=self.settings.batch), []
        for slot, fact in enumerate(self.facts_at(step, facts)):
            prompt = fact.prompts[draw.integers(len(fact.prompts))]
            pair = triggers[chosen[slot // _FACTS_PER_TRIGGER]]
            rows += in_both_contexts(self.scheme, pair, fact, prompt, fact.choices)
        return rows

    @staticmethod
    def subsets(questions: pa.Table) -> dict[str, Array]:
        return {"known": np.array(questions["known"]), "all real": ~np.array(questions["invented"])}
