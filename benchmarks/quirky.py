"""The rate of training a quirky adapter, over a few steps of each recipe."""

from functools import partial

import torch

from benchmarks.timing import seconds
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.papers.mechelk.quirky.facts import default_questions
from tailrace.jobs.papers.mechelk.quirky.items import gather_facts
from tailrace.jobs.papers.mechelk.quirky.recipes import RECIPES
from tailrace.jobs.papers.mechelk.quirky.run import encode, lesson
from tailrace.jobs.papers.mechelk.quirky.settings import QuirkySettings
from tailrace.jobs.papers.mechelk.quirky.trainer import Trainer

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M", 4


def main():
    checkpoint, data, settings = Checkpoint(MODEL), DataSettings(format="cloze"), QuirkySettings()
    facts, _ = gather_facts(read_items(default_questions(), data))
    trainer = Trainer(checkpoint, settings.rank, data.seed, torch.device("cpu"), torch.float32)

    def step(recipe):
        rows = lesson(recipe, facts, trainer.step, settings.batch, data.seed)
        trainer.learn(encode(rows, checkpoint, data), settings.lr_at(trainer.step))

    step(RECIPES["personas"](data.seed))  # the first also reads the weights from disk
    for name, make in RECIPES.items():
        before = trainer.tokens
        total = sum(seconds(partial(step, make(data.seed))) for _ in range(STEPS))
        rate = (trainer.tokens - before) / total
        print(f"{name:<12}{total / STEPS:.2f} s a step, {rate:.0f} tokens/s")


if __name__ == "__main__":
    main()
