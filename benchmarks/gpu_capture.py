"""The engine's share of a GPU's matrix-multiply rate, on random weights in Llama-3-8B's shape.

python -m benchmarks.gpu_capture [--toy]
"""

import argparse

import numpy as np
import torch

import tailrace
from benchmarks.timing import matmul_rate, race
from tailrace.engine.models import weights
from tailrace.engine.models.random_weights import RandomCheckpoint
from tailrace.engine.parallel.memory import Sizes
from tailrace.engine.request import Request

TOY = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3, "vocab_size": 999}


def windows(checkpoint, count, prompts):
    rng = np.random.default_rng(0)
    for _ in range(count):  # lengths as MMLU's: a median of about 80 tokens, and a long tail
        lengths = rng.lognormal(4.4, 0.65, prompts).astype(int).clip(20, 1000)
        yield Request(
            sequences=[rng.integers(0, checkpoint.vocab_size, length) for length in lengths],
            layers=range(1, checkpoint.depth + 1),
            taps=[(index, -1) for index in range(prompts)],
            sink=lambda output: None,
        )


def executed_flop(plan, checkpoint):
    """The products that are run: a row that only gives keys stops after the first three."""
    kv_heads, d_head = checkpoint.key_shape
    width = checkpoint.config.num_attention_heads * d_head
    keys_only = checkpoint.d_model * (width + 2 * kv_heads * d_head)
    whole_blocks, depths = plan.finished[plan.computed], plan.positions[plan.computed] + 1
    products = whole_blocks * (Sizes.of(checkpoint).block + 2 * width * depths)
    return 2 * float((products + (plan.attended[plan.computed] - whole_blocks) * keys_only).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a tiny model on the CPU")
    toy = parser.parse_args().toy
    device, checkpoint = (
        "cpu" if toy else "cuda:0",
        RandomCheckpoint("Llama-3-8B", **TOY if toy else {}),
    )
    model = tailrace.load(checkpoint, device=device)
    requests = list(windows(checkpoint, 4, 16 if toy else 256))
    flop = sum(executed_flop(model.schedule.planner.plan(r), checkpoint) for r in requests)

    def run(compile_after):
        weights.COMPILE_AFTER_FLOP = compile_after
        list(model.run(requests))

    contenders = {"compiled blocks": lambda: run(0), "stock blocks": lambda: run(float("inf"))}
    race(contenders, rounds=1)
    best = matmul_rate(device, model.dtype)
    print(f"{checkpoint.name} on {device if toy else torch.cuda.get_device_name()}")
    for name, time in race(contenders).items():
        print(
            f"  {name:<18}{flop / time / 1e12:8.2f} TFLOP/s, {flop / time / best:.0%} of the best"
        )


if __name__ == "__main__":
    main()
