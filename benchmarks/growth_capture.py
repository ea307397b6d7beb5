"""How the model's and the store's functions grow with their input, and how long commands take.

python -m benchmarks.growth_capture [growth [WORD…] | long]

The model is two random blocks of width 32 with SmolLM2's tokenizer, so that Tailrace's own work is
most of the time. Each call runs in a process of its own, forked after the imports. `long` runs one
4,000-token prompt through the real SmolLM2-135M.
"""

import os
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pandas  # noqa: F401 (pyarrow imports it on first use, which is start-up and not growth)
import psutil
import torch
import transformers

import tailrace
import tailrace.jobs.core.mapping
from benchmarks.timing import print_race, race, seconds
from tailrace import capture, load, plan

REAL = "HuggingFaceTB/SmolLM2-135M"
DATA = Path(__file__).parents[2] / "shared" / "data"


def save_tiny(folder, like=REAL, context=8192):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.from_pretrained(like, **sizes, **heads)
    config.max_position_embeddings = context
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.PreTrainedTokenizerFast.from_pretrained(like).save_pretrained(folder)


def words():
    return (DATA / "wikitext2" / "test.txt").read_text().split()


def passages(count, length):
    """Runs of WikiText's words. 3,100 of them are about 4,000 tokens."""
    text = words()
    starts = (i * 7919 % (len(text) - length) for i in range(count))
    return [" ".join(text[start : start + length]) for start in starts]


def cases(tiny, root):
    """Each title's smaller size, and a function from a size to the call that is timed."""

    def captured(name, data, **options):
        return lambda n: partial(capture, tiny, data(n), root / f"{name}{n}", **options)

    def sampled(name, path, **options):
        return lambda n: partial(capture, tiny, path, root / f"{name}{n}", sample=n, **options)

    def on_store(name, function):
        return lambda n: partial(function, tailrace.open(root / f"{name}{n}"))

    def on_model(function, data):
        return lambda n: partial(function, load(tiny), data(n))

    def norms(rows, x):
        return x.norm(dim=-1)

    def generate(model, prompts):
        model.generate(prompts, max_new_tokens=16)

    short, long, wiki = (partial(passages, length=length) for length in (6, 3100, 100))
    arc = DATA / "arc_easy"
    return {
        "capture ARC, letters": (57, sampled("arc", arc)),
        "capture ARC, cloze": (57, sampled("cloze", arc, format="cloze")),
        "capture ParaRel, cloze": (200, sampled("pararel", DATA / "pararel", format="cloze")),
        "capture WikiText, every token": (240, captured("wiki", wiki, tokens="all")),
        "capture 4,000-token prompts": (4, captured("long", long)),
        "capture short prompts": (20_000, captured("short", short)),
        "the same short capture again": (20_000, captured("short", short)),
        "plan short prompts": (20_000, lambda n: partial(plan, tiny, short(n))),
        "info, short": (20_000, on_store("short", lambda store: store.info())),
        "verify, short": (20_000, on_store("short", lambda store: store.verify())),
        "read, short": (20_000, on_store("short", lambda store: store.read(2))),
        "shuffled batches, WikiText": (
            240,
            on_store("wiki", lambda store: sum(1 for _ in store.batches(2, 256, seed=0))),
        ),
        "map, short": (20_000, on_store("short", lambda s: s.map(norms, name="norms", layers=2))),
        "residuals": (2_000, on_model(lambda model, texts: model.residuals(texts), short)),
        "score, answers": (
            200,
            on_model(lambda model, texts: model.score("Then", [f" {t}" for t in texts]), short),
        ),
        "generate, prompts": (20, on_model(generate, short)),
        "generate, words of one prompt": (310, on_model(generate, partial(passages, 1))),
    }


def measure(tiny, root, title, size):
    """The call's seconds, and how many MB it adds to its process's peak."""
    call = cases(tiny, root)[title][1](size)
    before = psutil.Process().memory_info().rss
    took = seconds(call)
    return took, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6


def apart(function, *arguments):
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def growth(tiny, root, *wanted):
    print(f"{'':<32}{'size':>8}{'s':>8}{'+MB':>6}{'size':>9}{'s':>8}{'+MB':>6}{'time':>7}")
    for title, (size, _) in cases(tiny, root).items():
        if not wanted or any(word in title for word in wanted):
            (a, a_mb), (b, b_mb) = (apart(measure, tiny, root, title, n) for n in (size, 10 * size))
            small, large = (
                f"{size:>8,}{a:>8.3f}{a_mb:>6.0f}",
                f"{10 * size:>9,}{b:>8.3f}{b_mb:>6.0f}",
            )
            print(f"{title:<32}{small}{large}{b / a:>6.1f}×", flush=True)


def long(tiny, root):
    model = load(REAL, device="cpu")
    ids = torch.tensor(model.encode(passages(1, 3500))[0][:4000])
    stock = transformers.AutoModel.from_pretrained(REAL, dtype=torch.float32).requires_grad_(False)
    last = {}
    stock.layers[-1].register_forward_hook(lambda _, __, x: last.update(theirs=x[0, -1]))
    contenders = {
        "tailrace": lambda: last.update(ours=model.residuals([ids])[-1, 0]),
        "transformers": lambda: stock(ids[None], use_cache=False),
    }
    print_race(f"Every layer at the last of {len(ids):,} tokens", race(contenders, rounds=1))
    assert (last["ours"] - last["theirs"]).norm() < 1e-4 * last["theirs"].norm()


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "true"  # no child has used it before it is forked
    _ = transformers.LlamaForCausalLM, transformers.PreTrainedTokenizerFast
    parts = {"growth": growth, "long": long}
    with tempfile.TemporaryDirectory() as folder:
        tiny = Path(folder, "tiny")
        apart(save_tiny, tiny)
        for name in sys.argv[1:2] or parts:
            parts[name](tiny, Path(folder), *sys.argv[2:])
