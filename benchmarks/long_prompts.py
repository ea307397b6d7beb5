"""The host's time for each token of a capture, on short and on long prompts.

python -m benchmarks.long_prompts [--tokens 256000] [--lengths 500 4000 32000]

The model is two random blocks of width 32 with SmolLM2's tokenizer. Its attention only lays out the
keys as the GPU's kernel takes them, so what is timed is what a GPU would wait for.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path
from unittest import mock

import tailrace
from benchmarks.growth_capture import passages, save_tiny

TOKENS_PER_WORD = 1.29
TURN_WORDS = 100


def only_the_layout(query, kv, layout, call):
    assert layout.packed
    return query


def as_chat(text):
    words, roles = text.split(), itertools.cycle(["user", "assistant"])
    turns = (" ".join(words[at : at + TURN_WORDS]) for at in range(0, len(words), TURN_WORDS))
    return {"messages": [{"role": next(roles), "content": turn} for turn in turns]}


def microseconds(model, items, path):
    """The CPU time of a capture of every token, over all threads, for each token."""
    start = time.process_time()
    with mock.patch("tailrace.engine.tree_mixer.tree_attention", only_the_layout):
        store = tailrace.capture(model, items, path, layers=2, tokens="all")
    return 1e6 * (time.process_time() - start) / len(store.rows)


def main(tokens, lengths, folder):
    save_tiny(folder / "tiny", "HuggingFaceTB/SmolLM2-135M-Instruct", 2 * max(lengths))
    model = tailrace.load(folder / "tiny", device="cpu")
    paths = (folder / str(number) for number in itertools.count())
    microseconds(model, [as_chat(text) for text in passages(2, 300)], next(paths))
    print(f"{'tokens in a prompt':<20}{'µs a token: text':>18}{'chat':>8}")
    for length in lengths:
        texts = passages(tokens // length, int(length / TOKENS_PER_WORD))
        inputs = texts, list(map(as_chat, texts))
        text, chat = (microseconds(model, items, next(paths)) for items in inputs)
        print(f"{length:<20,}{text:>18.1f}{chat:>8.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256_000)
    parser.add_argument("--lengths", type=int, nargs="+", default=[500, 4000, 32_000])
    with tempfile.TemporaryDirectory() as temporary:
        main(**vars(parser.parse_args()), folder=Path(temporary))
