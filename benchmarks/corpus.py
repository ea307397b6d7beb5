"""A streamed capture's memory and times, with a model of negligible cost.

python -m benchmarks.corpus [--tokens 1e7 1e8] [--readouts] [--suffix .jsonl.zst] [--folder DIR]
python -m benchmarks.corpus --items 1e6

The corpus is one file of WikiText's passages, packed into contexts of 128 tokens. The model is one
random block of width 16 with SmolLM2's tokenizer, so the store takes 64 bytes a token. A capture is
killed at nine tenths and resumed. Each step has a fresh process, whose peak counts its imports.
`--items` counts the files of a store of 80 layers instead.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

import pyarrow as pa

REAL = "HuggingFaceTB/SmolLM2-135M"
WIKITEXT = Path(__file__).parents[2] / "shared" / "data" / "wikitext2" / "test.txt"
WORDS, TOKENS_PER_WORD = 400, 1.26  # of a document


def save_model(folder, depth):
    import torch
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": depth, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.from_pretrained(REAL, **sizes, **heads)
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(config).float().save_pretrained(folder)
    transformers.PreTrainedTokenizerFast.from_pretrained(REAL).save_pretrained(folder)


def save_corpus(path, n_documents, length):
    words = WIKITEXT.read_text().split()
    with pa.output_stream(path) as file:
        for number in range(n_documents):
            start = number * 7919 % (len(words) - length)
            record = {"text": " ".join(words[start : start + length]), "odd": number % 2}
            file.write(json.dumps(record).encode() + b"\n")


def capture(report, model, data, path, options, kill_at=None):
    """Report the seconds from the loaded model to the first commit, and to the end or the kill."""
    import tailrace
    from tailrace.store.segment import Segment

    _, model = tailrace.capture, tailrace.load(model, device="cpu")
    write, first, started = Segment.write, [], time.perf_counter()

    def finish():
        report({"first commit, s": first[0], "all, s": time.perf_counter() - started})

    def watched(segment, shard, activations, first_row):
        write(segment, shard, activations, first_row)
        first.append(time.perf_counter() - started)
        if kill_at and first_row + shard * segment.layout.shard_rows > kill_at:
            finish()

    Segment.write = watched
    tailrace.capture(model, data, path, **options)
    finish()


def readout(report, name, path):
    import tailrace

    saes = f"{path}-saes"
    training = {"layers": 1, "latents": 64, "k": 4, "epochs": 1, "tokens": 1_000_000}
    call = {
        "lens": lambda: tailrace.lens(path, tokens=[" yes", " no"]),
        "probe": lambda: tailrace.probe(path, label="odd", pool="mean"),
        "sae train": lambda: tailrace.train_sae(path, saes, **training),
        "sae encode": lambda: tailrace.encode_sae(path, saes),
    }[name]
    started = time.perf_counter()
    call()
    report({"all, s": time.perf_counter() - started})


def child(pipe, step, arguments):
    def report(figures):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        pipe.send(figures | {"peak, MiB": peak})
        os._exit(0)  # as a kill would, with writes under way

    step(report, *arguments)


def measure(title, step, *arguments):
    context = get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(theirs, step, arguments))
    process.start()
    process.join()
    figures = ours.recv() if process.exitcode == 0 else {"failed with status": process.exitcode}
    print(
        f"  {title:<20}" + "".join(f"{k} {x:,.1f}".ljust(24) for k, x in figures.items()),
        flush=True,
    )


def apart(function, *arguments):
    """So that this process imports no torch, whose memory its children's peaks would count."""
    process = get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()


def tokens(root, model, counts, suffix, readouts):
    for count in map(int, counts):
        data, path = root / f"{count}{suffix}", root / f"store-{count}"
        save_corpus(data, int(count / WORDS / TOKENS_PER_WORD), WORDS)
        print(f"About {count:,} tokens, in {data.stat().st_size / 1e6:,.0f} MB", flush=True)
        arguments = model, data, path, {"pack": 128}
        measure("capture, killed", capture, *arguments, 0.9 * count)
        measure("the same, resumed", capture, *arguments)
        describe(path)
        for name in ("lens", "probe", "sae train", "sae encode") if readouts else ():
            measure(name, readout, name, path)


def items(root, model, count):
    save_corpus(data := root / "items.jsonl", int(count), 3)
    print(f"{int(count):,} items at 80 layers", flush=True)
    measure("capture", capture, model, data, root / "store", {})
    describe(root / "store")


def describe(path):
    import tailrace

    store, n_files = tailrace.open(path), sum(len(files) for *_, files in os.walk(path))
    print(f"  {store.n_rows:,} rows, {len(store.segments)} segments, {n_files:,} files", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--tokens", type=float, nargs="+", default=[1e6, 1e7])
    parser.add_argument("--suffix", default=".jsonl.zst")
    parser.add_argument("--readouts", action="store_true")
    parser.add_argument("--items", type=float)
    parser.add_argument("--model", help="in place of the random one")
    parser.add_argument("--folder", help="where the files go until the end")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        if not (model := given.model):
            apart(save_model, model := Path(folder, "model"), 80 if given.items else 1)
        if given.items:
            items(Path(folder), model, given.items)
        else:
            tokens(Path(folder), model, given.tokens, given.suffix, given.readouts)
