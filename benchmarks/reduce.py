"""A capture that encodes and scores as it goes, beside the model alone and one that stores rows.

python -m benchmarks.reduce [--tokens 8192] [--device cuda]
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch

import tailrace
from benchmarks.timing import print_race, race
from tailrace.engine.request import Request


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--autoencoders", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = tailrace.load(options.model, device=options.device)
    with tempfile.TemporaryDirectory() as folder:
        compare(model, options, (Path(folder, str(n)) for n in itertools.count()))


def compare(model, options, paths):
    checkpoint, count = model.checkpoint, options.autoencoders
    shape = options.tokens // options.context, options.context
    documents = np.random.default_rng(0).integers(3, checkpoint.vocab_size, shape)
    items = [{"input_ids": ids, "label": n % 2} for n, ids in enumerate(documents.tolist())]
    layers = [checkpoint.depth * (n + 1) // count for n in range(count)]
    saes = {layer: random_sae(checkpoint.d_model, layer) for layer in layers}
    short = [item | {"input_ids": item["input_ids"][:4]} for item in items]
    fitted = tailrace.probe(tailrace.capture(model, short, next(paths), layers=layers), pca=2)
    probes = [fitted.probe(layer) for layer in layers]
    taps = np.argwhere(np.ones(shape))

    def capture(**keywords):
        return lambda: tailrace.capture(model, items, next(paths), tokens="all", **keywords)

    request = Request(sequences=list(documents), sites=layers[-1:], taps=taps)
    contenders = {
        "the model alone": lambda: model.run_one(request),
        "codes and scores": capture(saes=saes, probes=probes),
        "the same layers' rows": capture(layers=layers),
    }
    times = race(contenders, options.rounds)
    title = f"{documents.size:,} tokens; {count} top-32 autoencoders of 8 × d_model, and probes"
    print_race(title, times, "the model alone")
    print(f"  {times['the model alone'] / times['codes and scores']:.0%} of the model's rate")


def random_sae(d_model, layer):
    W_dec = torch.nn.functional.normalize(torch.randn(8 * d_model, d_model), dim=1)
    biases = {"b_enc": torch.zeros(8 * d_model), "b_dec": torch.zeros(d_model)}
    return tailrace.SAE(W_enc=W_dec.T, W_dec=W_dec, layer=layer, k=32, **biases)


if __name__ == "__main__":
    main()
