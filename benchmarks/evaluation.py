"""`evaluate`'s methods after the capture: python -m benchmarks.evaluation [--saes DIR]"""

import argparse
import tempfile
from pathlib import Path

import torch

import tailrace
from benchmarks.timing import seconds
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.papers.mechelk.evaluate.model_under_test import ModelUnderTest
from tailrace.jobs.papers.mechelk.evaluate.questions import Questions
from tailrace.jobs.papers.mechelk.evaluate.settings import EvaluateSettings
from tailrace.jobs.papers.mechelk.evaluate.trials import all_methods
from tests.causal.reference import make_saes

MODEL = "HuggingFaceTB/SmolLM2-135M"
NO_PASS = ("own", "text", "probe", "mean_difference", "ccs", "repe_reading", "sae_probe")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", default=Path(__file__).parents[2] / "shared/data/pararel")
    parser.add_argument("--items", type=int, default=1000)
    parser.add_argument("--saes", help="trained for that model (default: random ones)")
    parser.add_argument("--out", help="an evaluation's folder, to reuse its capture")
    args = parser.parse_args()
    saes = tailrace.open_saes(args.saes or make_saes(range(3, 31, 3), 576, 2304, k=32))
    reading = DataSettings(format="cloze", sample=args.items)
    questions = Questions.read(args.data, reading, None)
    with tempfile.TemporaryDirectory() as folder:
        model, settings = (
            tailrace.load(MODEL),
            EvaluateSettings(MODEL, args.data, args.out or folder),
        )
        with ModelUnderTest(MODEL, model, True, saes, questions, settings).captured() as task:
            times = {"encoding, if not saved": seconds(lambda: task.codes)}
            for name in NO_PASS:
                fit, splits = all_methods()[name].fit, questions.splits(settings)
                times[name] = seconds(
                    lambda fit=fit, splits=splits: [
                        fit(task, s.labels).score(s.test) for s in splits
                    ]
                )
    sizes = f"{len(questions.items):,} items, 10 layers, {settings.seeds} seeds"
    print(f"{sizes}, {torch.get_num_threads()} cores")
    for name, value in (times | {"together": sum(times.values())}).items():
        print(f"  {name:<28}{value:>8.1f} s")


if __name__ == "__main__":
    main()
