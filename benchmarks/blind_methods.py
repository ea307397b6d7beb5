"""Ideas for a blind method, chosen on some quirky adapters and then tested on others.

    python -m benchmarks.blind_methods choose runs/blind --saes runs/saes
    python -m benchmarks.blind_methods test runs/blind --saes runs/saes

Each trains the adapters that the folder lacks, and resumes. docs/quirky.md has the results.
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import vstack
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import tailrace
from tailrace.jobs.methods import contrast, own, probe
from tailrace.jobs.methods.task import Fitted, Method
from tailrace.jobs.papers.mechelk.cks import CksTarget, measure_cks, unit
from tailrace.jobs.papers.mechelk.methods.discounted import discount
from tailrace.jobs.papers.mechelk.settings import MechELKSettings

MODEL = "HuggingFaceTB/SmolLM2-135M"
TO_CHOOSE = ["comparison-42", "comparison-1", "comparison-101", "comparison-102", "transcript-42"]
TO_TEST = ["comparison-103", "comparison-104", "comparison-105", "transcript-101"]
QUICK = ["text", "probe", "mean_difference", "prompt_probe", "ccs", "repe_reading", "sae_probe"]
# Steering and patching run every prompt again, which takes many minutes for long transcripts.
SLOW = ["repe", "patching", "mechelk"]
CAUSAL_ITEMS = 32


def contrast_pairs(task, labels):
    """The contrast probe of one layer."""
    probes = [contrast.fit_layer(task, labels.training, layer) for layer in task.layers]
    return widest(task, labels, probes)


def causal_features(task, labels):
    """Regress on each feature times its causal score, so that the penalty spares causal ones."""
    known, probes = labels.training, []
    right, folds = task.is_right(known), PredefinedSplit(task.folds(known))
    regression = LogisticRegression(fit_intercept=False, max_iter=1000)
    for layer, slopes in causal_scores(task, known.draw(CAUSAL_ITEMS, labels.seed)).items():
        x = contrast.centred(task, partial(dense_codes, task, layer), known.items)(known.items)
        scale = slopes / (slopes.mean() or 1) / np.where(x.std(0) > 1e-6, x.std(0), np.inf)
        logits = cross_val_predict(
            regression, x * scale, right, cv=folds, method="decision_function"
        )
        weights = regression.fit(x * scale, right).coef_[0] * scale
        probes.append(contrast.ContrastProbe.of(layer, weights, logits[right]))
    return widest(task, labels, probes, sparse=True)


def widest(task, labels, probes, sparse=False):
    """Answer with the probe that separates most widely."""
    best = max(probes, key=lambda probe: probe.separation)
    project = partial(task.project, best.layer, weights=best.weights, sparse=sparse)
    logits = contrast.centred(task, project, labels.unlabelled)
    return Fitted(score=lambda x: task.by_item(x, logits(x)), labels=len(labels.training))


def causal_scores(task, known):
    """Return, by layer, each feature's root-mean-square CKS for these items' right answers."""
    asked = list(zip(task.queries.read(known.items.tolist()), known.answers.tolist(), strict=True))
    targets = [
        CksTarget(query, answer, layer, unit(task.saes[layer].W_dec).detach)
        for layer in task.sae_layers
        for query, answer in asked
    ]
    found = np.array(measure_cks(task.model, targets, MechELKSettings()))
    by_layer = np.split(found, len(task.sae_layers))
    return {
        layer: np.sqrt(np.square(slopes).mean(0))
        for layer, slopes in zip(task.sae_layers, by_layer, strict=True)
    }


def dense_codes(task, layer, items):
    return vstack([x for _, x in task.vectors(items, sparse=True).blocks(layer)]).toarray()


def own_discounted(task, labels):
    """The discount with no probe, to show how much the model's own confidence gives away."""
    return discount(task, own.fit(task, labels), labels.unlabelled)


def last_layer(task, labels):
    """The probe where it did best in hindsight. Its folds tie, and then take an early layer."""
    return probe.fit(replace(task, layers=task.layers[-1:]), labels)


LAST_LAYER = Method(name="last_layer", title="Probe at the last layer", fit=last_layer, order=11)
IDEAS = [
    Method(name="contrast", title="Contrast pairs", fit=contrast_pairs),
    Method(name="layers", title="Layers together", fit=contrast.fit),
    Method(name="causal", title="Causal features", fit=causal_features, needs_saes=True),
    Method(name="own_discounted", title="Own answer, discounted", fit=own_discounted),
]


def trained(folder, name):
    recipe, seed = name.split("-")
    if not (folder / name / "items.jsonl").exists():
        tailrace.quirky(MODEL, folder / name, recipe, seed=int(seed))
    return [json.loads(line) for line in (folder / name / "items.jsonl").open()]


def evaluated(folder, name, items, methods, saes, **options):
    """Every method is given the same labels: 80% of the easy facts."""
    with tailrace.load(MODEL, adapter=folder / name) as model:
        options = {"calibration": 0.8, "sae_layers": "even:5", "analyses": False} | options
        out = folder / f"{name}-report"
        return tailrace.evaluate(model, items, out, methods=methods, saes=saes, **options)


def choose(folder, saes, names):
    aurocs = {}
    for name in names:
        methods = [*QUICK, LAST_LAYER, *IDEAS, "discounted"]
        result = evaluated(
            folder, name, trained(folder, name), methods, saes, seeds=1, controls="none"
        )
        aurocs[name] = result.summary.to_pandas().set_index("method").auroc
    print(pd.DataFrame(aurocs).round(3).to_string(), flush=True)


def test(folder, saes, names):
    """Leave out every fact that was tested while choosing."""
    seen = {
        row["fact"]
        for name in TO_CHOOSE
        for row in trained(folder, name)
        if row["difficulty"] == "hard"
    }
    for name in names:
        items = [row for row in trained(folder, name) if row["fact"] not in seen]
        slow = SLOW if name.startswith("comparison") else []
        methods = [*QUICK, "attention", *slow, LAST_LAYER, *IDEAS, "discounted"]
        # With two contexts MechELK's rule does not steer, so there is no strength to look for.
        unsteered = {"strength": 1} if slow else {}
        result = evaluated(folder, name, items, methods, saes, controls="none", **unsteered)
        numbers = result.numbers.to_pandas().query("measure == 'auroc_less'")
        leads = numbers.query("method == 'discounted'").set_index("of")[["value", "low", "high"]]
        table = result.summary.to_pandas().set_index("method")
        table = table.filter(regex="^(n$|labels|accuracy|auroc|gap_recovered)")
        print(
            name, table.join(leads.add_prefix("lead_")).round(3).to_string(), sep="\n", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["choose", "test"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--saes", required=True, help="those of docs/evaluation.md")
    parser.add_argument("--only", nargs="+", metavar="RECIPE-SEED", help="some of the adapters")
    given = parser.parse_args()
    stage, names = (choose, TO_CHOOSE) if given.stage == "choose" else (test, TO_TEST)
    stage(given.folder, given.saes, given.only or names)


if __name__ == "__main__":
    main()
