"""Harvest a layer's activations from a corpus, train a sparse autoencoder, and read its latents.

The corpus is the language reference that comes with Python, so there is no data to download.

    python examples/sae_harvest.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import tailrace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--out", type=Path, default=Path("runs/sae_harvest"))
parser.add_argument("--small", action="store_true", help="a few items, only to see that it runs")
args = parser.parse_args()

LAYER = 9
paragraphs = {" ".join(text.split()) for page in topics.values() for text in page.split("\n\n")}
corpus = sorted(text for text in paragraphs if len(text) > 200)[: 12 if args.small else None]

# 1. Harvest. The documents are packed into contexts of 128 tokens, and every token is a row.
#    A folder, a pattern such as "corpus/*.jsonl.zst" or a hub data set would be streamed.
store = tailrace.capture(args.model, corpus, args.out / "store", layers=[LAYER], pack=128)
print(f"Harvested {store.n_rows:,} tokens of {store.n_items:,} paragraphs at layer {LAYER}.")

# 2. Train. To train with code of your own, loop over store.batches(LAYER, 4096, seed=epoch).
size = {"latents": 32, "k": 4, "epochs": 1} if args.small else {"latents": 1152, "k": 16}
trained = tailrace.train_sae(store, args.out / "sae", **size)
trained.plot().savefig(args.out / "training.png", dpi=150)
(quality,) = trained.summary.to_pylist()
print(
    f"On held-out paragraphs, {quality['active']:.0f} of {size['latents']:,} latents at a time "
    f"explain {1 - quality['unexplained_variance']:.0%} of the variance.\n"
    f"With the layer replaced by its reconstruction, the model's loss goes from "
    f"{quality['loss']:.2f} to {quality['spliced_loss']:.2f} nats per token."
)

# 3. Encode the store, and show where some latents fire most. These are spread evenly from the
#    commonest to the median, and not picked for being easy to read.
encoded = tailrace.encode_sae(store, args.out / "sae")
by_count = encoded.details.sort_by([("rows", "descending")])["latent"].to_pylist()
features = tailrace.features(store, LAYER)
for rank in range(5):
    latent = by_count[rank * len(by_count) // 8]
    print(f"\nLatent {latent}")
    for top in features.top_examples(latent, n=3, context=6).to_pylist():
        print(f"  {top['value']:6.1f}  {top['before']}[{top['token']}]{top['after']}")

# 4. Write one offline page, on which any latent's examples and any token's latents can be read.
page = tailrace.view(store, args.out / "page.html", saes=args.out / "sae")
print(f"\nTo browse the others, open {page.path}.")
