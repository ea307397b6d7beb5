"""A MechELK query and its layer sweep, against hooks on eager transformers, on TruthfulQA."""

import argparse
from functools import partial
from pathlib import Path

import torch

import tailrace
from benchmarks.timing import print_race, race
from tailrace.jobs.data.items import load_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.papers.mechelk.bench import random_saes
from tailrace.jobs.papers.mechelk.naive_baseline import NaiveBaseline
from tailrace.jobs.patching.answer_sweep import sweep
from tailrace.jobs.patching.queries import typed_query
from tests.models import relative_error

SHARED = Path(__file__).parents[2] / "shared" / "data" / "truthfulqa" / "mc_task.json"


@torch.no_grad()
def main(name, data, count, rounds):
    model, cpu = tailrace.load(name, device="cpu"), torch.device("cpu")
    baseline = NaiveBaseline(model.checkpoint, cpu, model.dtype)
    saes = random_saes(model, 8 * model.checkpoint.d_model, cpu)
    items = load_items(data, DataSettings(format="cloze", sample=817))[0].to_pylist()
    items = [item for item in items if len(item["choices"]) == 4][:count]
    layers, results = range(1, model.checkpoint.depth + 1), {}

    def each(key, function):
        results[key] = [function(i["prompt"], i["choices"], i["answer"]) for i in items]

    def our_sweep(prompt, choices, answer):
        (swept,) = sweep(model, [(typed_query(model, prompt, choices), [answer])], layers)
        return swept.effects[0]

    def hooked_sweep(prompt, choices, answer):
        query = typed_query(model, prompt, choices)
        return baseline.effects(query, answer, *baseline.read(query, answer))

    def algorithm(prompt, choices, answer):
        return baseline.run(typed_query(model, prompt, choices), answer, saes, 20)

    audit = partial(tailrace.audit, model, saes, metric="prob", scale="raw", strength=1.2)
    audit(items[0]["prompt"], items[0]["choices"], 0)  # reads the embedding and the head
    works = {
        "A query": {"tailrace": audit, "Algorithm 1 as printed": algorithm},
        "The layer sweep": {"tailrace": our_sweep, "a hook and a full pass a layer": hooked_sweep},
    }
    times = {
        title: race({key: partial(each, fn, fn) for key, fn in sides.items()}, rounds)
        for title, sides in works.items()
    }
    for ours, theirs in zip(results[audit], results[algorithm], strict=True):
        assert ours.layer == theirs.layer and torch.equal(ours.features, theirs.features)
        assert relative_error(ours.cks, theirs.cks) < 0.05  # exact against central
        assert relative_error(ours.scores, theirs.scores) < 1e-4
    for ours, theirs in zip(results[our_sweep], results[hooked_sweep], strict=True):
        assert relative_error(ours, theirs) < 1e-4
    queries = [typed_query(model, item["prompt"], item["choices"]) for item in items]
    spans = [(q.start, len(q.span(i["answer"]))) for q, i in zip(queries, items, strict=True)]
    print("Tokens of each prompt and its right answer:", spans)
    for title, own in times.items():
        print_race(f"{title}, each of {count}", {key: value / count for key, value in own.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", default=SHARED if SHARED.exists() else "truthfulqa")
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
