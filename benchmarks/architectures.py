"""A mixture of experts and a hybrid, against hand-tuned transformers, in float32.

Both have random weights, SmolLM2-135M's tokenizer and about its size. transformers is timed at each
of its settings, and the ratio that counts is the smallest.

python -m benchmarks.architectures [--model moe|hybrid] [--work NAME] [--share X] [--rounds N]
"""

import argparse
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import transformers

import tailrace
from benchmarks import capture_peers
from benchmarks.capture import WORK, questions
from benchmarks.timing import print_race, race
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.jobs.data.items import load_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.kernels import linear

SMOLLM2 = {
    "hidden_size": 576,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
MODELS = {
    # Its eight experts together are SmolLM2's MLP.
    "moe": (
        "qwen3_moe",
        {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 192},
    ),
    # Three blocks in four are a gated delta net.
    "hybrid": (
        "qwen3_5_text",
        {
            "intermediate_size": 1280,
            "linear_num_key_heads": 4,
            "linear_num_value_heads": 8,
            "linear_key_head_dim": 64,
            "linear_value_head_dim": 64,
        },
    ),
}
ITEMS = {"cloze": 30, "five-shot": 96, "patching": 4}
SENTENCE = "When {0} and {1} went to the store, {2} gave a drink to"
NAMES = ["Mary", "John", "Paul", "Tom", "James", "David"]


def save(name, folder):
    kind, sizes = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMOLLM2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)
    Checkpoint("HuggingFaceTB/SmolLM2-135M").tokenizer.save_pretrained(folder)
    return model.eval().requires_grad_(False)


def settings_of(name, model):
    """What transformers may be tuned by: each way to run experts, and each size of batch."""
    if linear.uses_onednn():  # a library setting that it could use too
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                module.forward = partial(linear.linear, weight=module.weight, bias=module.bias)
    if name != "moe":
        return {f"{tokens} tokens": (None, tokens) for tokens in (512, 2048)}
    choices = [("grouped_mm", 512), ("grouped_mm", 2048), ("eager", 512), ("eager", 2048)]
    return {f"{experts}, {tokens} tokens": (experts, tokens) for experts, tokens in choices}


def capturing(work, count, ours, theirs, folder):
    """Our run and theirs, each of which gives every layer at the rows that a capture stores."""
    keywords, data = WORK[work][0], questions(work, count)
    items, _ = load_items(data, DataSettings(**keywords))
    sequences, wanted = [], []
    for item in items.to_pylist():
        prompt = ours.tokenizer(item["prompt"]).input_ids
        texts = [f"{item['prompt']} {text}" for text in item["choices"]] if work == "cloze" else []
        answered = ours.tokenizer(texts).input_ids if texts else []
        ends = [[len(prompt) - 1] * (i == 0) + [len(ids) - 1] for i, ids in enumerate(answered)]
        sequences, wanted = (
            sequences + (answered or [prompt]),
            wanted + (ends or [[len(prompt) - 1]]),
        )

    def tailrace_run():
        store = tailrace.capture(ours, data, tempfile.mkdtemp(dir=folder), **keywords)
        return torch.stack([store.read(layer) for layer in store.layers])

    def peer_run(tokens):
        norm = theirs.model.norm
        values = capture_peers.run(
            capture_peers.with_hooks(theirs.model), sequences, wanted, tokens
        )
        theirs.model.norm = norm
        return values

    return tailrace_run, peer_run


def patching(count, ours, theirs):
    """The same for the effect of a patch at each layer and position."""
    pairs = [
        {
            "clean": SENTENCE.format(one, other, other),
            "corrupted": SENTENCE.format(one, other, one),
            "answer": f" {one}",
            "wrong": f" {other}",
        }
        for one, other in pairwise(NAMES[: count + 1])
    ]
    layers = range(1, len(theirs.model.layers) + 1)

    def tailrace_run():
        details = tailrace.patch(ours, pairs=pairs, layers=list(layers)).details
        details = details.sort_by([(key, "ascending") for key in ("item", "layer", "position")])
        return torch.tensor(details["effect"].to_pylist()).view(len(pairs), -1)

    def peer_run(tokens):
        ids = [{key: ours.tokenizer(text).input_ids for key, text in p.items()} for p in pairs]
        return torch.stack([hooked_sweep(theirs, layers, tokens, **each) for each in ids])

    return tailrace_run, peer_run


@torch.no_grad()
def hooked_sweep(model, layers, tokens, clean, corrupted, answer, wrong):
    """Batches of copies of the prompt, each with its own patch. Only two logits are computed."""
    blocks, donors = model.model.layers, []
    direction = model.lm_head.weight[answer[0]] - model.lm_head.weight[wrong[0]]

    def measure(ids, hook):
        hooks = [blocks[layer - 1].register_forward_hook(partial(hook, layer)) for layer in layers]
        last = model.model(torch.tensor(ids), use_cache=False).last_hidden_state[:, -1]
        for each in hooks:
            each.remove()
        return last @ direction

    def patch(cells, layer, _, __, y):
        (rows,) = (cells[:, 0] == layer).nonzero(as_tuple=True)
        y[rows, cells[rows, 1]] = donors[layer - 1][cells[rows, 1]]

    plain = measure([clean, corrupted], lambda *arguments: donors.append(arguments[-1][0]))[1]
    cells = torch.cartesian_prod(torch.tensor(layers), torch.arange(len(corrupted)))
    batches = cells.split(tokens // len(corrupted))
    return torch.cat([measure([corrupted] * len(b), partial(patch, b)) for b in batches]) - plain


def compare(title, ours, theirs, runs, settings, rounds):
    values = {}

    def tailrace_run():
        ours.schedule.planner.cache.clear()
        values["tailrace"] = runs[0]()

    def peer_run(label, experts, tokens):
        if experts:
            theirs.set_experts_implementation(experts)
        values[label] = runs[1](tokens)

    peers = {f"transformers, {k}": partial(peer_run, k, *v) for k, v in settings.items()}
    times = race({"tailrace": tailrace_run, **peers}, rounds)
    for label in settings:
        errors = (values["tailrace"] - values[label]).norm(dim=-1) / values[label].norm(dim=-1)
        # Rounding may tip a near tie between two experts, and so change a few rows.
        assert errors.median() < 1e-3, (label, errors.median())
    print_race(title, times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--work", nargs="+", choices=ITEMS, default=list(ITEMS))
    parser.add_argument("--share", type=float, default=1.0, help="of the usual number of items")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", default="", help="only the settings with this in their names")
    options = parser.parse_args()
    for name in options.model:
        with tempfile.TemporaryDirectory() as folder:
            theirs = save(name, Path(folder, name))
            ours = tailrace.load(Path(folder, name), device="cpu", executor="tree")
            settings = {k: v for k, v in settings_of(name, theirs).items() if options.peer in k}
            tailrace_run, peer_run = capturing("cloze", 1, ours, theirs, folder)
            tailrace_run()  # each reads what it has not yet, and checks its kernels
            peer_run(512)
            for work in options.work:
                count = max(1, round(ITEMS[work] * options.share))
                if work == "patching":
                    runs = patching(count, ours, theirs)
                else:
                    runs = capturing(work, count, ours, theirs, folder)
                compare(
                    f"{name}, {work}: {count} items", ours, theirs, runs, settings, options.rounds
                )


if __name__ == "__main__":
    main()
