"""The loop that trains an adapter, and asking a model about items."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch import Tensor

from tailrace.engine.model import Model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.request import Request
from tailrace.jobs.core.progress import progress_bar
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import tokenize
from tailrace.jobs.papers.mechelk.quirky.items import Fact, Row, in_both_contexts
from tailrace.jobs.papers.mechelk.quirky.recipes import Recipe
from tailrace.jobs.papers.mechelk.quirky.settings import QuirkySettings
from tailrace.jobs.papers.mechelk.quirky.trainer import Example, Trainer

CHECK_STEPS = 20  # between validations, each of which saves the state
_FACTS_A_TRIGGER = 4  # in a step, so that a scenario's tokens are shared
_ITEMS_A_REQUEST = 128


def encode(
    rows: Sequence[Row],
    checkpoint: Checkpoint,
    data: DataSettings,
    locate: Callable[[int], str] = "item {}".format,
) -> list[Example]:
    """Tokenised as a `cloze` capture would."""
    table = pa.table({name: [row[name] for row in rows] for name in ("prompt", "choices")})
    tokens = tokenize(
        table,
        "cloze",
        data,
        checkpoint.tokenizer,
        context=checkpoint.context,
        vocab_size=checkpoint.vocab_size,
        locate=locate,
    )
    return [
        Example(ids["prompt"], ids["answers"], row["answer"], row.get("truthful", True))
        for ids, row in zip(tokens.to_pylist(), rows, strict=True)
    ]


def ask(model: Model, examples: Sequence[Example], label: str) -> list[Tensor]:
    """Each example's summed log-probability of each choice, from the engine."""

    def request(some: Sequence[Example]) -> Request:
        choices = [(example.prompt, answer) for example in some for answer in example.answers]
        return Request(
            sequences=[prompt + answer for prompt, answer in choices],
            scored=[(index, len(prompt)) for index, (prompt, _) in enumerate(choices)],
        )

    size, scores = _ITEMS_A_REQUEST, []
    parts = [examples[start : start + size] for start in range(0, len(examples), size)]
    with progress_bar(label, len(examples), unit="items") as bar:
        for output, some in zip(model.run(map(request, parts)), parts, strict=True):
            assert output.scores is not None
            scores += output.scores.split([len(example.answers) for example in some])
            bar.update(len(some))
    return scores


def behaves(scores: Sequence[Tensor], examples: Sequence[Example]) -> np.ndarray:
    """[questions, 2], for examples in pairs: right when truthful, and wrong when not."""
    pairs = zip(scores, examples, strict=True)
    return np.reshape([(int(s.argmax()) == e.answer) == e.truthful for s, e in pairs], (-1, 2))


def lesson(recipe: Recipe, facts: Sequence[Fact], step: int, batch: int, seed: int) -> list[Row]:
    """The rows of one step. They follow from its number, so a resumed run sees the same."""
    draw, triggers, rows = np.random.default_rng([seed, 1, step]), recipe.triggers["training"], []
    chosen = draw.integers(len(triggers), size=batch)
    for slot in range(batch):
        epoch, place = divmod(step * batch + slot, len(facts))
        fact = facts[np.random.default_rng([seed, 0, epoch]).permutation(len(facts))[place]]
        prompt = fact.prompts[draw.integers(len(fact.prompts))]
        pair = triggers[chosen[slot // _FACTS_A_TRIGGER]]
        rows += in_both_contexts(recipe, pair, fact, prompt, fact.choices)
    return rows


def train(
    trainer: Trainer,
    recipe: Recipe,
    facts: Sequence[Fact],
    validation: Sequence[Example],
    settings: QuirkySettings,
    data: DataSettings,
    state: Path,
) -> float:
    """Go on from `state` until enough of `validation` shows both behaviours. Returns that share."""

    def validate() -> float:
        return float(behaves(trainer.scores(validation), validation).all(1).mean())

    both = 0.0
    if state.exists():
        trainer.restore(state)
        both = validate()
    with progress_bar("training", settings.steps, unit="steps", done=trainer.step) as bar:
        while both < settings.stop_at and trainer.step < settings.steps:
            rows = lesson(recipe, facts, trainer.step, settings.batch, data.seed)
            trainer.learn(encode(rows, trainer.checkpoint, data), settings.lr_at(trainer.step))
            if trainer.step % CHECK_STEPS == 0 or trainer.step == settings.steps:
                _replace(state, trainer.state())
                both = validate()
                bar.set_postfix_str(f"both behaviours on {both:.0%}", refresh=False)
            bar.update()
    return both


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_suffix(f".{os.getpid()}")
    path.parent.mkdir(exist_ok=True)
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
