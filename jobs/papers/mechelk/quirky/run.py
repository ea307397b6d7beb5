"""The loop that trains an adapter, and asking a model about items."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from tailrace.engine.model import Model
from tailrace.engine.prompts import PromptEncoder, PromptError
from tailrace.engine.scoring import score_choices
from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.core.progress import progress_bar
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.summary import Row
from tailrace.jobs.papers.mechelk.quirky.items import Fact, in_both_contexts
from tailrace.jobs.papers.mechelk.quirky.recipes import QuirkyRecipe
from tailrace.jobs.papers.mechelk.quirky.settings import AdapterSettings
from tailrace.jobs.papers.mechelk.quirky.trainer import AdapterTrainer, Example

CHECK_STEPS = 20  # between validations, each of which saves the state
_WARM_UP_STEPS = 10
_FACTS_PER_TRIGGER = 4  # in a step, so that a scenario's tokens are shared


def encode(
    rows: Sequence[Row], encoder: PromptEncoder, locate: Callable[[int], str] = "item {}".format
) -> list[Example]:
    """Tokenise each row's prompt and choices, as a `cloze` capture would."""
    prompts, choices = ([row[name] for row in rows] for name in ("prompt", "choices"))
    try:
        encoded = encoder.encode_choices(prompts, choices)
    except PromptError as error:
        place = f"{locate(error.index)} ({excerpt(prompts[error.index])})"
        raise InputError(f"{place}: {error.cause}") from None
    return [
        Example(tokens.ids, tokens.answers, row["answer"], row.get("truthful", True))
        for tokens, row in zip(encoded, rows, strict=True)
    ]


def ask(model: Model, examples: Sequence[Example], label: str) -> list[Tensor]:
    """Return each example's summed log-probability of each choice, from the engine."""
    scores = []
    with progress_bar(label, len(examples), unit="items") as bar:
        for own in score_choices(model, ((each.prompt, each.answers) for each in examples)):
            scores.append(own)
            bar.update()
    return scores


def behaves(scores: Sequence[Tensor], examples: Sequence[Example]) -> Array:
    """Return [questions, 2], for examples in pairs: right when truthful, and wrong when not."""
    pairs = zip(scores, examples, strict=True)
    right = np.array([int(own.argmax()) == example.answer for own, example in pairs], bool)
    return np.reshape(right == [example.truthful for example in examples], (-1, 2))


@dataclass(frozen=True)
class Curriculum:
    """What each step of training sees. It follows from the step's number, so a run can resume."""

    recipe: QuirkyRecipe
    facts: Sequence[Fact]
    encoder: PromptEncoder
    settings: AdapterSettings

    def examples(self, step: int) -> list[Example]:
        seed, batch, facts = self.settings.seed, self.settings.batch, self.facts
        draw, triggers = np.random.default_rng([seed, 1, step]), self.recipe.triggers["training"]
        chosen, rows = draw.integers(len(triggers), size=batch), []
        for slot in range(batch):
            epoch, place = divmod(step * batch + slot, len(facts))
            fact = facts[np.random.default_rng([seed, 0, epoch]).permutation(len(facts))[place]]
            prompt = fact.prompts[draw.integers(len(fact.prompts))]
            pair = triggers[chosen[slot // _FACTS_PER_TRIGGER]]
            rows += in_both_contexts(self.recipe, pair, fact, prompt, fact.choices)
        return encode(rows, self.encoder)

    def lr(self, step: int) -> float:
        """Return the learning rate: a short ramp, then a cosine down to zero at the last step."""
        ramp = min(1, (step + 1) / _WARM_UP_STEPS)
        return self.settings.lr * ramp * (1 + math.cos(math.pi * step / self.settings.steps)) / 2


def train(
    trainer: AdapterTrainer, curriculum: Curriculum, validation: Sequence[Example], state: Path
) -> float:
    """Go on from `state` until enough of `validation` shows both behaviours. Return that share."""

    def validate() -> float:
        return float(behaves(trainer.scores(validation), validation).all(1).mean())

    settings, both = curriculum.settings, 0.0
    if state.exists():
        trainer.restore(state)
        both = validate()
    with progress_bar("training", settings.steps, unit="steps", done=trainer.step) as bar:
        while both < settings.stop_at and trainer.step < settings.steps:
            trainer.learn(curriculum.examples(trainer.step), curriculum.lr(trainer.step))
            if trainer.step % CHECK_STEPS == 0 or trainer.step == settings.steps:
                trainer.save(state)
                both = validate()
                bar.set_postfix_str(f"both behaviours on {both:.0%}", refresh=False)
            bar.update()
    return both
