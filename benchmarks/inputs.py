"""Reading and tokenising: python -m benchmarks.inputs [MMLU folder]"""

import sys
from pathlib import Path

import psutil
import transformers

from benchmarks.timing import print_race, race, seconds
from tailrace.jobs.data.items import load_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import tokenize

MODEL = "HuggingFaceTB/SmolLM2-135M"


def ours(items, format, tokenizer):
    limits = {"context": 8192, "vocab_size": len(tokenizer)}
    return tokenize(items, format, DataSettings(), tokenizer, **limits)


def in_full(items, format, tokenizer):
    """The tokenizer's batch call on every prompt and every prompt + answer."""
    texts = items["prompt"].to_pylist()
    answers = ["ABCD" if format == "letters" else each for each in items["choices"].to_pylist()]
    wholes = [f"{text} {a}" for text, each in zip(texts, answers, strict=True) for a in each]
    ids = iter(tokenizer(wholes)["input_ids"])
    return [
        {"prompt": prompt, "answers": [next(ids)[len(prompt) :] for _ in each]}
        for prompt, each in zip(tokenizer(texts)["input_ids"], answers, strict=True)
    ]


def compare(title, items, format, tokenizer):
    assert ours(items, format, tokenizer).to_pylist() == in_full(items, format, tokenizer)
    contenders = {
        "tailrace": lambda: ours(items, format, tokenizer),
        "prompt + each answer, batched": lambda: in_full(items, format, tokenizer),
    }
    print_race(title, race(contenders))


def scale(count, tokenizer):
    choices = ["red", "green", "blue", "grey"]
    data = [{"question": f"What colour is box {n}?", "choices": choices} for n in range(count)]
    kept, process = [], psutil.Process()
    loading = seconds(lambda: kept.extend(load_items(data, DataSettings())))
    before = process.memory_info().rss
    tokenising = seconds(lambda: kept.append(ours(*kept, tokenizer)))
    grown = process.memory_info().rss - before
    print(
        f"{count:>8,} prompts: items {loading:.2f} s, tokens {tokenising:.2f} s, a table of "
        f"{kept[2].nbytes / 1e6:.0f} MB, process {grown / 1e6:+.0f} MB"
    )


def main(mmlu="../shared/data/mmlu"):
    test, dev = Path(mmlu) / "test", Path(mmlu) / "dev"
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    reading = race({"tailrace": lambda: load_items(test, DataSettings())})
    print_race("Reading MMLU's 14,042 test rows", reading)
    for title, settings in {
        "1,000 MMLU questions, letters": DataSettings(sample=1000),
        "1,000 MMLU questions, cloze": DataSettings(sample=1000, format="cloze"),
        "200 MMLU questions, five-shot": DataSettings(sample=200, shots=5, shots_from=dev),
    }.items():
        compare(title, *load_items(test, settings), tokenizer)
    print()
    for count in (20_000, 200_000):
        scale(count, tokenizer)


if __name__ == "__main__":
    main(*sys.argv[1:])
