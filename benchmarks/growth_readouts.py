"""How reading, the readouts, the study, the autoencoders and elicitation grow with their input.

python -m benchmarks.growth_readouts [PART] [WORD…], where PART is in `PARTS`

Stores hold real items and tokens, and made-up vectors of width 32 at two layers, so that Tailrace's
own work is most of the time. Each call runs in a process of its own, forked after the imports, on
one thread.
"""

import csv
import os
import re
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import sklearn.model_selection  # noqa: F401 (imported on first use, which is not growth)
import torch
import transformers

import tailrace
from benchmarks.growth_capture import DATA, apart, passages, save_tiny
from tailrace.jobs.core import figures
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import tokenize_items
from tailrace.jobs.sae.formats import write_saelens
from tests.causal.reference import make_saes

D_MODEL, LAYERS, SHARD_ROWS = 32, (1, 2), 4096
ROOT = Path(tempfile.gettempdir())  # replaced by a new folder when this runs


@cache
def checkpoint():
    return tailrace.load(ROOT / "tiny").checkpoint


def quiz(n):
    """A CSV file of short questions, with a label of two classes and one of numbers."""
    if not (path := ROOT / f"quiz{n}.csv").exists():
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", "question", *"ABCD", "answer", "odd", "size"])
            for i in range(n):
                choices, labels = (
                    ["red", "green", "blue", "grey"],
                    [["no", "yes"][i % 2], i % 4 + i % 7 / 8],
                )
                writer.writerow([i, f"What colour is box {i}?", *choices, "ABCD"[i % 4], *labels])
    return path


def wikitext(n):
    """A text file of `n` passages of about 130 tokens."""
    if not (path := ROOT / f"wiki{n}.txt").exists():
        path.write_text("\n".join(passages(n, 100)), encoding="utf-8")
    return path


SOURCES = {
    "short": lambda n: (quiz(n), {}),
    "ARC": lambda n: (DATA / "arc_easy", {"sample": n}),
    "ParaRel": lambda n: (DATA / "pararel", {"sample": n}),
    "WikiText": lambda n: (wikitext(n), {}),
    "4,000 tokens": lambda n: (passages(n, 3100), {}),
}


def tokenised(items):
    return tokenize_items(items, checkpoint(), DataSettings())


def read(source, n):
    data, options = SOURCES[source](n)
    return read_items(data, DataSettings(**options))


def made_up(source, n, seed=0):
    """A store as `capture` would leave it, with every token if the items have no choices."""
    path = ROOT / f"{source}-{n}-{seed}"
    if not path.exists():
        apart(write_store, path, source, n, seed)
    return path


def write_store(path, source, n, seed):
    given, rng = read(source, n), np.random.default_rng(seed)
    items, format, tokens = given.table, given.format, tokenised(given)
    lengths = np.asarray(pa.compute.list_value_length(tokens["prompt"]))
    counts = {"text": lengths, "letters": np.full(n, 1), "cloze": np.full(n, 5)}[format]
    item = np.repeat(np.arange(n), counts)
    place = np.arange(len(item)) - np.repeat(np.cumsum(counts) - counts, counts)
    candidate = place - 1 if format == "cloze" else np.full(len(item), -1)
    rows = {"item": item, "candidate": pa.array(candidate, pa.int32(), mask=candidate < 0)}
    rows["position"] = place if format == "text" else lengths[item] - 1
    answers = tokens["answers"].to_pylist()
    if format == "text":
        items = items.append_column("odd", pa.array(np.arange(n) % 2))
    store = Store.create(
        path,
        items=items,
        tokens=tokens,
        rows=pa.table(rows),
        n_rows=len(item),
        d_model=D_MODEL,
        dtype="float32",
        shard_rows=SHARD_ROWS,
        head=checkpoint().head(sorted({ids[0] for own in answers for ids in own or ()} or {0})),
        provenance={"model": str(ROOT / "tiny"), "depth": LAYERS[-1], "data": source}
        | dict.fromkeys(["revision", "adapter"]),
        identity=checkpoint().fingerprints
        | {"format": format, "tokens": "all" if format == "text" else "last", "pool": None}
        | {"dtype": "float32", "backend": "native", "token_ids": str(seed)},
    )
    store.add_layers(LAYERS)
    truth = np.asarray(items["odd"] if format == "text" else items["answer"])
    for shard in range(store.n_shards):
        own = item[store.shard_range(shard).start : store.shard_range(shard).stop]
        x = rng.normal(size=(len(own), D_MODEL)) + np.eye(D_MODEL)[truth[own]]
        store.write(shard, dict.fromkeys(LAYERS, torch.tensor(x).float()))
        if format != "text":
            owned = np.array_split(np.arange(n), store.n_shards)[shard]
            right = [np.arange(len(answers[i])) == truth[i] for i in owned]
            scores = [each + rng.normal(size=len(each)) for each in right]
            store.results("scores", {}).commit(shard, pa.table({"item": owned, "scores": scores}))


def fresh():
    return tempfile.mkdtemp(dir=ROOT)


def on(source, function, **options):
    return lambda n: partial(function, made_up(source, n), out=fresh(), **options)


def inputs():
    def reading(source):
        return lambda n: SOURCES[source](n) and partial(read, source, n)

    def tokenising(source):
        return lambda n: partial(tokenised, read(source, n))

    return {
        "read a CSV file of short questions": (20_000, reading("short")),
        "read WikiText passages": (2_400, reading("WikiText")),
        "tokenise short questions": (20_000, tokenising("short")),
        "tokenise ARC": (57, tokenising("ARC")),
        "tokenise ParaRel, cloze": (1_000, tokenising("ParaRel")),
        "tokenise 4,000-token prompts": (20, tokenising("4,000 tokens")),
    }


def readouts():
    def applied(n):
        path = Path(fresh(), "probe.safetensors")
        apart(save_probe, made_up("short", 20_000), path)
        store = made_up("short", n)
        return lambda: tailrace.load_probe(path).apply(store, out=fresh())

    def plotted(n):
        result = tailrace.lens(made_up("ARC", n))
        return lambda: figures.render(result.plot(), "png")

    probe, lens = tailrace.probe, tailrace.lens
    return {
        "lens, short": (20_000, on("short", lens)),
        "lens, ParaRel": (1_000, on("ParaRel", lens)),
        "lens, one prompt and ten": (1, on("ARC", lens)),
        "plot": (57, plotted),
        "probe, ARC": (57, on("ARC", probe)),
        "probe, ParaRel": (1_000, on("ParaRel", probe)),
        "probe, short": (20_000, on("short", probe)),
        "probe with AUROC, short": (20_000, on("short", probe, label="odd")),
        "probe of a number, short": (20_000, on("short", probe, label="size")),
        "probe, every token of WikiText": (240, on("WikiText", probe, label="odd")),
        "load_probe and apply, short": (20_000, applied),
        "train_lens, WikiText": (
            240,
            on("WikiText", tailrace.train_lens, steps=10, held_out_rows=256),
        ),
    }


def save_probe(store, path):
    tailrace.probe(store, layers=1, test=store, out=fresh()).probe().save(path)


def compare(base, tuned, out):
    tailrace.compare(base, tuned, out, results=fresh())


def study():
    def compared(source):
        return lambda n: partial(
            compare, made_up(source, n), made_up(source, n, 1), ROOT / f"report-{source}-{n}"
        )

    def whole(n):
        tiny = ROOT / "tiny"
        return partial(tailrace.study, tiny, tiny, DATA / "arc_easy", fresh(), sample=n)

    return {
        "compare, short": (20_000, compared("short")),
        "report, short": (20_000, lambda n: partial(tailrace.report, ROOT / f"report-short-{n}")),
        "compare, ParaRel": (1_000, compared("ParaRel")),
        "study, ARC": (57, whole),
    }


def train(source, out, **options):
    tailrace.train_sae(source, out, layers=1, latents=256, k=8, epochs=1, batch=256, **options)


def saes():
    def sae(n):
        return ROOT / f"saes{n}"

    def loaded(n):
        weights = {"W_enc": torch.randn(576, n), "W_dec": torch.randn(n, 576)}
        biases = {"b_enc": torch.zeros(n), "b_dec": torch.zeros(576)}
        write_saelens(tailrace.SAE(**weights, **biases, layer=1), ROOT / f"wide{n}", {})
        return partial(tailrace.load_sae, ROOT / f"wide{n}")

    def stored(use):
        return lambda n: partial(use, tailrace.features(made_up("WikiText", n), 1))

    return {
        "train_sae, stored WikiText": (
            240,
            lambda n: partial(train, made_up("WikiText", n), sae(n), splice=False),
        ),
        "train_sae, model and WikiText": (
            240,
            lambda n: partial(train, ROOT / "tiny", fresh(), corpus=wikitext(n), held_out=512),
        ),
        "load_sae, latents of width 576": (2_304, loaded),
        "encode_sae, WikiText": (
            240,
            lambda n: partial(tailrace.encode_sae, made_up("WikiText", n), sae(n)),
        ),
        "features: read 1,000 rows": (240, stored(lambda codes: codes.read(range(0, 20_000, 20)))),
        "features: top_examples": (240, stored(lambda codes: codes.top_examples(7))),
        "probe of features, WikiText": (
            240,
            lambda n: partial(tailrace.probe, made_up("WikiText", n), label="odd", features=True),
        ),
    }


def elicitation():
    tiny, autoencoders = ROOT / "tiny", make_saes(LAYERS, D_MODEL, 256, k=8)

    def captured(function, *arguments):
        def prepared(n):
            if not (path := ROOT / f"cloze{n}").exists():
                apart(partial(tailrace.capture, sample=n), tiny, DATA / "pararel", path)
            return partial(function, path, *arguments, out=fresh())

        return prepared

    def evaluated(n):
        items = read("ParaRel", n).table
        return partial(tailrace.evaluate, tiny, items, fresh(), saes=autoencoders, layers=LAYERS)

    return {
        "patch, ParaRel": (300, captured(tailrace.patch)),
        "elicit, ParaRel": (300, captured(tailrace.elicit, autoencoders)),
        "evaluate, ParaRel": (300, evaluated),
    }


def measure(part, title, size):
    """The call's CPU seconds, and how many MB it adds to its process's peak."""
    call = PARTS[part]()[title][1](size)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of preparing it
    before, start = psutil.Process().memory_info().rss, time.process_time()
    call()
    took = time.process_time() - start
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return took, (int(peak) * 1024 - before) / 1e6


def growth(part, wanted):
    print(f"{part:<36}{'size':>8}{'s':>8}{'+MB':>6}{'size':>9}{'s':>8}{'+MB':>6}{'time':>7}")
    for title, (size, _) in PARTS[part]().items():
        if not wanted or any(word in title for word in wanted):
            (a, a_mb), (b, b_mb) = (apart(measure, part, title, n) for n in (size, 10 * size))
            figures = f"{size:>8,}{a:>8.2f}{a_mb:>6.0f}{10 * size:>9,}{b:>8.2f}{b_mb:>6.0f}"
            print(f"{title:<36}{figures}{b / a:>6.1f}×", flush=True)


PARTS = {"inputs": inputs, "readouts": readouts, "study": study, "saes": saes}
PARTS["elicitation"] = elicitation

if __name__ == "__main__":
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)
    _ = transformers.LlamaForCausalLM, transformers.AutoTokenizer, transformers.GPT2Tokenizer
    _ = tailrace.study, tailrace.train_sae, tailrace.load_probe, tailrace.evaluate
    with tempfile.TemporaryDirectory() as folder:
        ROOT = Path(folder)
        apart(save_tiny, ROOT / "tiny")
        _ = checkpoint().tokenizer
        for part in sys.argv[1:2] or PARTS:
            growth(part, sys.argv[2:])
