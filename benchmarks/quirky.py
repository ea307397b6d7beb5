"""The rate of training a quirky adapter, over a few steps of each recipe."""

import torch

import tailrace
from benchmarks.timing import seconds
from tailrace.engine.prompts import PromptEncoder
from tailrace.jobs.papers.mechelk.quirky.job import RECIPES
from tailrace.jobs.papers.mechelk.quirky.run import AdapterRun
from tailrace.jobs.papers.mechelk.quirky.settings import QuirkySettings
from tailrace.jobs.papers.mechelk.quirky.trainer import AdapterTrainer

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M", 4


def main():
    base = tailrace.load(MODEL, device="cpu")
    encoder = PromptEncoder(base.checkpoint)
    trainer = AdapterTrainer(base.checkpoint, 8, 0, torch.device("cpu"), torch.float32)
    for name, recipe in RECIPES.items():
        # Few facts, since the model is first asked for each.
        settings = QuirkySettings(MODEL, "unused", name, sample=90)
        run = AdapterRun(trainer, recipe(settings).curriculum(base, encoder), encoder, settings)
        run.learn()  # the first also reads the weights from disk
        before = trainer.tokens
        total = sum(seconds(run.learn) for _ in range(STEPS))
        rate = (trainer.tokens - before) / total
        print(f"{name:<12}{total / STEPS:.2f} s a step, {rate:.0f} tokens/s")


if __name__ == "__main__":
    main()
