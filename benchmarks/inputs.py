"""Reading and tokenising: python -m benchmarks.inputs [MMLU folder]"""

import csv
import gzip
import json
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.timing import print_race, race, seconds
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import tokenize_items

MODEL = "HuggingFaceTB/SmolLM2-135M"


def in_full(items, tokenizer):
    """The tokenizer's batch call on every prompt and every prompt + answer."""
    texts, choices = (items.table[name].to_pylist() for name in ("prompt", "choices"))
    answers = ["ABCD" if items.format == "letters" else each for each in choices]
    wholes = [
        f"{text} {answer.removeprefix(' ')}"
        for text, each in zip(texts, answers, strict=True)
        for answer in each
    ]
    ids = iter(tokenizer(wholes)["input_ids"])
    return [
        {"prompt": prompt, "answers": [next(ids)[len(prompt) :] for _ in each]}
        for prompt, each in zip(tokenizer(texts)["input_ids"], answers, strict=True)
    ]


def compare_tokenising(title, items, checkpoint):
    contenders = {
        "tailrace": lambda: tokenize_items(items, checkpoint, DataSettings()),
        "prompt + each answer, batched": lambda: in_full(items, checkpoint.tokenizer),
    }
    assert contenders["tailrace"]().to_pylist() == in_full(items, checkpoint.tokenizer)
    print_race(title, race(contenders))


def compare_reading(folder):
    """Reading, checking and writing the prompts, beside parsing the files and nothing else."""

    def parse_only():
        for path in folder.iterdir():
            with path.open(newline="", encoding="utf-8") as file:
                list(csv.reader(file))

    rows = read_items(folder, DataSettings()).table.drop_columns("prompt").to_pylist()
    with tempfile.TemporaryDirectory() as scratch:
        packed = Path(scratch, "mmlu.jsonl.gz")
        packed.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
        contenders = {
            "tailrace": lambda: read_items(folder, DataSettings()),
            "tailrace, from one .jsonl.gz file": lambda: read_items(packed, DataSettings()),
            "the csv module alone": parse_only,
        }
        print_race(f"Reading MMLU's {len(rows):,} test rows", race(contenders))


def scale(count, checkpoint):
    choices = ["red", "green", "blue", "grey"]
    data = [{"question": f"What colour is box {n}?", "choices": choices} for n in range(count)]
    kept, process = [], psutil.Process()
    loading = seconds(lambda: kept.append(read_items(data, DataSettings())))
    before = process.memory_info().rss
    tokenising = seconds(lambda: kept.append(tokenize_items(kept[0], checkpoint, DataSettings())))
    grown = process.memory_info().rss - before
    print(
        f"{count:>8,} prompts: items {loading:.2f} s, tokens {tokenising:.2f} s, a table of "
        f"{kept[1].nbytes / 1e6:.0f} MB, process {grown / 1e6:+.0f} MB"
    )


def main(mmlu="../shared/data/mmlu"):
    test, dev = Path(mmlu) / "test", Path(mmlu) / "dev"
    checkpoint = Checkpoint(MODEL)
    compare_reading(test)
    for title, settings in {
        "1,000 MMLU questions, letters": DataSettings(sample=1000),
        "1,000 MMLU questions, cloze": DataSettings(sample=1000, format="cloze"),
        "200 MMLU questions, five-shot": DataSettings(sample=200, shots=5, shots_from=dev),
    }.items():
        compare_tokenising(title, read_items(test, settings), checkpoint)
    print()
    for count in (5_000, 50_000):
        scale(count, checkpoint)


if __name__ == "__main__":
    main(*sys.argv[1:])
