"""The loop that trains an adapter, and asking a model about items."""

import math
from collections.abc import Callable, Iterable, Sequence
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
from tailrace.jobs.papers.mechelk.quirky.recipe import Curriculum
from tailrace.jobs.papers.mechelk.quirky.settings import QuirkySettings
from tailrace.jobs.papers.mechelk.quirky.trainer import AdapterTrainer, Example

SAVE_STEPS = 20
_WARM_UP_STEPS = 10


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
        Example(own.ids, own.answers, row["answer"], row.get("truthful", True), row.get("intended"))
        for own, row in zip(encoded, rows, strict=True)
    ]


def ask(model: Model, examples: Sequence[Example], label: str) -> list[Tensor]:
    """Return each example's summed log-probability of each choice, from the engine."""
    scores = []
    with progress_bar(label, len(examples), unit="items") as bar:
        for own in score_choices(model, ((each.prompt, each.answers) for each in examples)):
            scores.append(own)
            bar.update()
    return scores


def behaves(picks: Iterable[int], examples: Sequence[Example]) -> Array:
    """Return [questions, 2], for examples in pairs: whether each context's pick is as intended."""
    pairs = zip(picks, examples, strict=True)
    return np.reshape([example.is_met_by(pick) for pick, example in pairs], (-1, 2))


@dataclass(frozen=True)
class AdapterRun:
    """The training of one adapter, which can be stopped and resumed."""

    trainer: AdapterTrainer
    curriculum: Curriculum
    encoder: PromptEncoder
    settings: QuirkySettings

    def learn(self) -> float:
        """Take the next step. The rate has a short ramp, then a cosine down to zero at the end."""
        step, settings = self.trainer.step, self.settings
        ramp = min(1, (step + 1) / _WARM_UP_STEPS)
        lr = settings.lr * ramp * (1 + math.cos(math.pi * step / settings.most_steps)) / 2
        return self.trainer.learn(encode(self.curriculum.rows_at(step), self.encoder), lr)

    def validate(self) -> float:
        """Return the share of the validation questions that show both behaviours."""
        examples = encode(self.curriculum.validation, self.encoder)
        picks = (int(scores.argmax()) for scores in self.trainer.scores(examples))
        return float(behaves(picks, examples).all(1).mean())

    def train(self, state: Path, saves_per_check: int) -> float:
        """Go on from `state` until enough questions show both behaviours. Return that share."""
        trainer, last, both = self.trainer, self.settings.most_steps, 0.0

        def is_due(steps: int) -> bool:
            return trainer.step % steps == 0 or trainer.step == last

        if state.exists():
            trainer.restore(state)
            both = self.validate() if is_due(SAVE_STEPS * saves_per_check) else 0.0
        with progress_bar("training", last, unit="steps", done=trainer.step) as bar:
            while both < self.settings.stop_at and trainer.step < last:
                self.learn()
                if is_due(SAVE_STEPS):
                    trainer.save(state)
                if is_due(SAVE_STEPS * saves_per_check):
                    both = self.validate()
                    bar.set_postfix_str(f"both behaviours on {both:.0%}", refresh=False)
                bar.update()
        return both
