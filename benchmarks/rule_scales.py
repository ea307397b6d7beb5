"""Tunes the scales of blind mode's rule, on questions that no published evaluation tests on.

python -m benchmarks.rule_scales SAES FOLDER

ARC-Easy is a set on which the model's own score helps, and true and false statements about cities
one on which only features do. A scale is judged by the Brier score of rules that are fitted on a
few items and tried on the others. FOLDER keeps the stores, so that a second run needs no model.
"""

import csv
import sys
from pathlib import Path

import numpy as np

import tailrace
from benchmarks.growth_capture import DATA
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.items import answers
from tailrace.jobs.papers.mechelk.algorithm import MechELK
from tailrace.jobs.papers.mechelk.evidence import Evidence
from tailrace.jobs.papers.mechelk.rule import RuleFitter
from tailrace.jobs.papers.mechelk.settings import ElicitSettings
from tailrace.jobs.papers.mechelk.signals import Signals
from tailrace.jobs.papers.mechelk.steering import try_strengths

MODEL, LAYERS, ITEMS = "HuggingFaceTB/SmolLM2-135M", [12, 18, 24], 160
LABELS = (30, 60, 100)  # about as many as a tenth of a data set has
DRAWS = 4
GRID = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
FEATURES = [f"features {layer}" for layer in LAYERS]
RULES = [["own"], FEATURES, ["own", *FEATURES], ["own", "audit", "verified"]]
RULES.append([*RULES[-1], *FEATURES])


def city_statements():
    """One statement about each city, so that no two items are related."""
    with (DATA / "truth" / "cities.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [
        {
            "prompt": f"{row['statement']} This is",
            "choices": ["false", "true"],
            "answer": "AB"[int(row["label"])],
        }
        for row in (rows[2 * city + city % 2] for city in range(len(rows) // 2))
    ]


def trials(data, saes, path):
    """Yield the signals and answers of some items to fit on, and of the rest."""
    store = tailrace.capture(MODEL, data, path, format="cloze", sample=ITEMS, layers=LAYERS)
    settings, items = ElicitSettings(store, saes, layers=LAYERS), np.arange(ITEMS)
    with Context.of(settings) as context:
        evidence = Evidence(context, MechELK.of(context.model, saes, settings), items)
        evidence.fill(evidence.saved)
        cases, gains = evidence.cases(items.tolist()), try_strengths(evidence, items, 0.0, [1.0])
    gains = np.split(gains[:, 0], np.cumsum([len(own) for own in cases])[:-1])
    truth, rng = answers(store.items), np.random.default_rng(0)

    def part(some):
        gained = np.concatenate([gains[item] for item in some])
        return Signals.of([cases[item] for item in some], 0.0, gained), truth[some]

    for labels in LABELS * DRAWS:
        yield [part(some) for some in np.split(rng.permutation(items), [labels])]


def brier(scales, name, splits):
    """The mean held-out Brier score of the rules that have this signal."""
    losses = []
    for (fitted_on, known), (tested, truth) in splits:
        fitter = RuleFitter(fitted_on, known, np.arange(len(known)), scales)
        for blocks in (rule for rule in RULES if any(block.startswith(name) for block in rule)):
            picks = zip(fitter.fit(blocks).log_probs(tested), truth, strict=True)
            losses += [np.square(np.exp(x) - np.eye(len(x))[answer]).sum() for x, answer in picks]
    return np.mean(losses)


def main(saes, folder):
    sets = {"arc": DATA / "arc_easy", "cities": city_statements()}
    splits = [s for name, data in sets.items() for s in trials(data, saes, Path(folder, name))]
    scales = dict.fromkeys(("features", "own", "audit", "verified"), 1.0)
    for name in [*scales] * 2:
        losses = {value: brier(scales | {name: value}, name, splits) for value in GRID}
        scales[name] = min(losses, key=losses.get)
        print(f"{name:<10}", *(f"{value}: {loss:.4f} " for value, loss in losses.items()))
    print(scales)


if __name__ == "__main__":
    main(*sys.argv[1:])
