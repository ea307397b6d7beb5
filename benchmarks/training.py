"""Training against sparsify, on the same tokens, judged on the same held-out documents.

sparsify first trains with several settings on ready-made residuals, which also compares the bare
steps. Its best setting then runs from the model, cut off after the layer, as Tailrace does.
"""

import contextlib
import io
import os
import tempfile
from pathlib import Path

import torch
import transformers

import tailrace
from benchmarks.timing import seconds
from tailrace.jobs.sae.quality import held_out_metrics
from tailrace.jobs.sae.schedule import TrainingSchedule
from tailrace.jobs.sae.settings import CorpusSettings, TrainingSettings
from tailrace.jobs.sae.sources import ModelRows, read_corpus
from tailrace.jobs.sae.trainer import SAETrainer

MODEL, LAYER, CONTEXT = "HuggingFaceTB/SmolLM2-135M", 9, 128
CORPUS = Path(__file__).parents[2] / "shared" / "data" / "wikitext2" / "valid.txt"
SETTINGS = {"latents": 2304, "k": 32, "epochs": 4, "batch": 512}
SPLIT = {"tokens": 16_000, "held_out": 2048, "seed": 42, "context": CONTEXT}
PEER = [("signum", None), ("adam", 3e-3), ("adam", 1e-2)]  # its default first


def documents(tokenizer):
    """Of one length, as sparsify needs, each opened by a token that it can be told to skip."""
    ids = torch.tensor(tokenizer(CORPUS.read_text("utf-8"), verbose=False)["input_ids"])
    chunks = tokenizer.batch_decode(ids.split(CONTEXT - 1)[:-1])
    texts = [tokenizer.bos_token + chunk for chunk in chunks]
    return [text for text in texts if len(tokenizer(text)["input_ids"]) == CONTEXT]


def train_sparsify(model, ids, optimizer, lr):
    """Its seconds and its autoencoder, for the model's last block."""
    import datasets
    import sparsify

    shuffled = torch.cat([ids[torch.randperm(len(ids))] for _ in range(SETTINGS["epochs"])])
    data = datasets.Dataset.from_dict({"input_ids": shuffled}).with_format("torch")
    quiet = contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO())
    with tempfile.TemporaryDirectory() as folder, quiet[0], quiet[1]:
        config = sparsify.TrainConfig(
            sparsify.SaeConfig(num_latents=SETTINGS["latents"], k=SETTINGS["k"]),
            batch_size=SETTINGS["batch"] // CONTEXT,
            layers=[len(model.layers) - 1],
            optimizer=optimizer,
            lr=lr,
            lr_warmup_steps=5,
            exclude_tokens=[0],
            log_to_wandb=False,
            save_dir=folder,
        )
        time = seconds(sparsify.Trainer(config, data, model).fit)
        return time, tailrace.load_sae(folder)


def lookup_model(x):
    """A model whose one block gives row i of `x` for token i + 1, at no cost."""

    class Block(torch.nn.Module):
        def forward(self, hidden, **_):
            return hidden

    sizes = {"hidden_size": x.shape[1], "num_hidden_layers": 1, "vocab_size": 1}
    model = transformers.LlamaModel(transformers.LlamaConfig(**sizes, use_cache=False))
    model.embed_tokens = torch.nn.Embedding.from_pretrained(torch.cat([x[:1], x]))
    model.layers[0], model.norm = Block(), torch.nn.Identity()
    return model


def train_on_rows(x):
    config = TrainingSchedule.of(TrainingSettings(**SETTINGS), [len(x)], x.shape[1]).config
    trainer = SAETrainer.begin(config, x, x.device)
    for _ in range(SETTINGS["epochs"]):
        for rows in torch.randperm(len(x)).tensor_split(config.steps // SETTINGS["epochs"]):
            trainer.learn(x[rows])
    return trainer.finished(LAYER)


def main():
    model = tailrace.load(MODEL, device="cpu")
    texts = documents(model.tokenizer)
    source = ModelRows(model, read_corpus(CorpusSettings(corpus=texts)), TrainingSettings(**SPLIT))
    x = torch.cat([part[LAYER] for part in source.read(range(len(source.sizes)), [LAYER])])
    held_out, tokens = source.read_held_out([LAYER])[LAYER], len(x) * SETTINGS["epochs"]

    def report(name, time, sae):
        figure = held_out_metrics(sae, held_out)["unexplained_variance"]
        print(f"  {name:<28}{tokens / time:>8,.0f} tokens/s, unexplained {figure:.3f}", flush=True)
        return figure

    print(f"{len(x):,} tokens × {SETTINGS['epochs']} epochs. From residuals in memory:")
    made = []
    report("tailrace", seconds(lambda: made.append(train_on_rows(x))), made[0])
    numbers = 1 + torch.randperm(len(x))[: len(x) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    figures = {
        peer: report(f"sparsify {peer}", *train_sparsify(lookup_model(x), numbers, *peer))
        for peer in PEER
    }
    print("From the model and the corpus:")
    with tempfile.TemporaryDirectory() as folder:
        options = SETTINGS | SPLIT | {"corpus": texts, "layers": [LAYER], "splice": False}
        time = seconds(lambda: tailrace.train_sae(model, folder, **options))
        report("tailrace", time, tailrace.load_sae(folder))
    theirs = transformers.AutoModel.from_pretrained(
        MODEL, dtype=torch.float32, num_hidden_layers=LAYER, use_cache=False
    )
    ids = torch.stack([torch.tensor(piece).long() for block in source._blocks for piece in block])
    best = min(figures, key=figures.get)
    report(f"sparsify {best}", *train_sparsify(theirs, ids, *best))


if __name__ == "__main__":
    os.environ |= {"WANDB_MODE": "disabled", "SPARSIFY_DISABLE_TRITON": "1"}
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    main()
