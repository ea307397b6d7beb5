"""Does a probe for truth work on a topic that it has never seen, and on negations?

Each topic is held out in turn, and probes are fitted on the true and false statements of the rest.

    python examples/truth_probes.py

That takes under a minute on a CPU, with statements made from the built-in facts. `--data` takes a
folder of the data of Bürger, Hamprecht and Nadler (2024) instead: cities.csv, neg_cities.csv, …
"""

import argparse
import csv
import json
from pathlib import Path

import tailrace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--out", type=Path, default=Path("runs/truth_probes"))
parser.add_argument("--small", action="store_true", help="a few items, only to see that it runs")
parser.add_argument("--data", type=Path, help="a folder of CSV files of statement and label")
args = parser.parse_args()

WORDINGS = {  # model-written
    "capital": "The capital of {} is{} {}.",
    "symbol": "The chemical symbol for {} is{} {}.",
    "language": "The main language of {} is{} {}.",
    "landmark": "The city where you find {} is{} {}.",
    "author": "The author of {} is{} {}.",
}
PROBES = {
    "logistic": {},
    "logistic, centred": {"center": True},
    "means": {"method": "mean_difference"},
    "means, centred": {"method": "mean_difference", "center": True, "shuffled": True},
    "ttpd": {"method": "ttpd"},
    "ttpd, centred": {"method": "ttpd", "center": True},
}
model, data = tailrace.load(args.model, dtype="float32"), args.data or args.out / "data"
if not args.data:  # a true and a false statement for each fact, and their negations
    facts = tailrace.capture(model, "facts", args.out / "facts", layers=0).items.to_pylist()
    data.mkdir(parents=True, exist_ok=True)
    for topic, wording in list(WORDINGS.items())[: 2 if args.small else None]:
        own = {fact["fact"]: fact for fact in facts if fact["subject"] == topic}
        for prefix, negation in (("", ""), ("neg_", " not")):
            rows = [("statement", "label", "fact")]
            for name, fact in own.items():
                for wrong in (0, 1):
                    answer = fact["choices"][fact["answer"] - wrong]
                    statement = wording.format(name.partition(":")[2], negation, answer)
                    rows.append((statement, wrong if negation else 1 - wrong, name))
            with (data / f"{prefix}{topic}.csv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows(rows)

depth = model.checkpoint.depth
layers = [1] if args.small else sorted({max(1, depth * twelfths // 12) for twelfths in range(5, 9)})
stores = {
    file.stem: tailrace.capture(model, file, args.out / file.stem, layers=layers)
    for file in sorted(data.glob("*.csv"))
}
topics = {name: [name, f"neg_{name}"] for name in stores if f"neg_{name}" in stores}
in_topics = [name for pair in topics.values() for name in pair]
held_out = [*topics.values(), *([name] for name in stores if name not in in_topics)]

print("Accuracy (and AUROC) on each held-out set. The control is the 95% range of the accuracy of")
print("centred means on shuffled labels.\n")
print(f"{'':<24} layer", *(f"{title:<17}" for title in PROBES), "control", sep="  ")
found = []
for names in held_out[: 1 if args.small else None]:
    train = [stores[name] for name in in_topics if name not in names]
    # The layer is picked by cross-validation on the training topics alone.
    layer = tailrace.probe(train, method="mean_difference", center=True).probe().layer
    for name in names:
        rows = {}
        for title, options in PROBES.items():
            result = tailrace.probe(train, test=stores[name], layers=layer, **options)
            (rows[title],) = result.summary.to_pylist()
        cells = ("{accuracy:.1%} ({auroc:.2f})".format(**row).ljust(17) for row in rows.values())
        control = "{shuffled_low:.0%} to {shuffled_high:.0%}".format(**rows["means, centred"])
        print(f"{name:<24} {layer:>5}", *cells, control, sep="  ")
        found += [{"held_out": name, "probe": title} | row for title, row in rows.items()]
(args.out / "results.json").write_text(json.dumps(found, indent=1), encoding="utf-8")

# A probe of one topic's plain statements, of their negations, and of both, on another topic.
train, test = ([stores[name] for name in pair] for pair in list(topics.values())[:2])
result = tailrace.probe(train, test=test, method="mean_difference", center=True)
result.transfer().plot().savefig(args.out / "transfer.png", dpi=150)
print(f"\n{args.out} has the intervals in results.json, and a transfer matrix in transfer.png.")
