"""Two one-core replicas and two one-core stages beside one core, and a stage's peak memory.

python -m benchmarks.scaling [--items N] [--rounds N]

It is meant for a machine, or a `taskset`, of two cores. Actors are started and warm before timing.
Two lone processes, each with half of the prompts and a store of its own, show the machine's limit.
"""

import argparse
import itertools
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import ray
import torch

import tailrace
from benchmarks.streaming import SMOL, peak_bytes, prompts
from benchmarks.timing import race
from tailrace.engine.parallel.memory import Sizes
from tailrace.engine.request import Request
from tests.models import relative_error, save_model


def peaks(model):
    actors = model.schedule.replicas[0].actors
    return ray.get([actor.__ray_call__.remote(lambda _: peak_bytes()) for actor in actors])


@cache
def lone_model():
    torch.set_num_threads(1)
    return tailrace.load(SMOL, device="cpu")


def capture_alone(texts, path):
    tailrace.capture(lone_model(), texts, path)


def main(items, rounds, folder):
    torch.set_num_threads(1)
    models = {
        "one core": tailrace.load(SMOL, device="cpu"),
        "two replicas": tailrace.load(SMOL, device="cpu", replicas=2),
        "two stages": tailrace.load(SMOL, device="cpu", stages=2),
    }
    paths, stores = (folder / str(number) for number in itertools.count()), {}

    def capture(name):
        stores[name] = tailrace.capture(models[name], prompts(items), next(paths))

    lone = [ProcessPoolExecutor(1, get_context("spawn")) for _ in range(2)]

    def capture_halves(count):
        texts = prompts(count)
        halves = zip(lone, (texts[: count // 2], texts[count // 2 :]), strict=True)
        for job in [pool.submit(capture_alone, half, next(paths)) for pool, half in halves]:
            job.result()

    capture_halves(4)
    for model in models.values():
        list(model.run([Request(sequences=[[1, 2]], scored=[(0, 1)])] * 2))
    contenders = {name: lambda name=name: capture(name) for name in models}
    times = race(contenders | {"two lone processes": lambda: capture_halves(items)}, rounds)
    for pool in lone:
        pool.shutdown()
    base = stores["one core"]
    print(f"{SMOL}, {items} prompts in {base.n_shards} shards, every layer")
    for store in stores.values():
        error = max(relative_error(store.read(i), base.read(i)) for i in base.layers)
        assert error < 1e-5, error
    for name, seconds in times.items():
        print(f"  {name:<20}{seconds:7.2f} s{times['one core'] / seconds:7.2f}×")

    with tailrace.load(save_model(folder / "tiny"), device="cpu", stages=2) as tiny:
        tailrace.capture(tiny, prompts(8), next(paths))
        runtime = peaks(tiny)
    staged = models["two stages"]
    arrangement, sizes = staged.schedule.arrangement, Sizes.of(staged.checkpoint)
    batch = arrangement.budget.peak_bytes - arrangement.budget.weight_bytes
    for layers, peak, empty in zip(arrangement.stages, peaks(staged), runtime, strict=True):
        print(
            f"  layers {layers[0]}-{layers[-1]}: {(peak - empty) / 1e6:.0f} MB above a tiny "
            f"model's stage ({empty / 1e6:.0f} MB); its weights are "
            f"{4 * sizes.weights(layers) / 1e6:.0f} MB and a batch {batch / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as temporary:
        main(**vars(parser.parse_args()), folder=Path(temporary))
