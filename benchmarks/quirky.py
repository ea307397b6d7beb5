"""The rate of training a quirky adapter, over a few steps of each recipe."""

from functools import partial

import torch

from benchmarks.timing import seconds
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.prompts import PromptEncoder
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.papers.mechelk.quirky.facts import default_questions
from tailrace.jobs.papers.mechelk.quirky.items import gather_facts
from tailrace.jobs.papers.mechelk.quirky.recipes import RECIPES
from tailrace.jobs.papers.mechelk.quirky.run import Curriculum
from tailrace.jobs.papers.mechelk.quirky.settings import AdapterSettings
from tailrace.jobs.papers.mechelk.quirky.trainer import AdapterTrainer

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M", 4


def main():
    checkpoint, settings, cpu = Checkpoint(MODEL), AdapterSettings(), torch.device("cpu")
    facts, _ = gather_facts(read_items(default_questions(), DataSettings(format="cloze")))
    trainer = AdapterTrainer(checkpoint, settings.rank, settings.seed, cpu, torch.float32)
    curricula = {
        name: Curriculum(make(settings.seed), facts, PromptEncoder(checkpoint), settings)
        for name, make in RECIPES.items()
    }

    def step(curriculum):
        trainer.learn(curriculum.examples(trainer.step), curriculum.lr(trainer.step))

    step(curricula["personas"])  # the first also reads the weights from disk
    for name, curriculum in curricula.items():
        before = trainer.tokens
        total = sum(seconds(partial(step, curriculum)) for _ in range(STEPS))
        rate = (trainer.tokens - before) / total
        print(f"{name:<12}{total / STEPS:.2f} s a step, {rate:.0f} tokens/s")


if __name__ == "__main__":
    main()
