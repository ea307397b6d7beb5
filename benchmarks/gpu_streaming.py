"""Random blocks in Llama-3-70B's shape, streamed from files through one GPU.

python -m benchmarks.gpu_streaming [--toy] [--blocks N] [--folder DIR]

There are as many blocks as the host's memory and disk hold, so they are read from the page cache.
The card is held to a quarter of their size. The whole model's times are projected, not measured.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import psutil
import torch

import tailrace
from benchmarks.gpu_capture import executed_flop
from benchmarks.gpu_capture import windows as random_requests
from benchmarks.streaming import save_random
from benchmarks.timing import matmul_rate, seconds
from tailrace.engine.models.random_weights import RandomCheckpoint
from tailrace.engine.parallel.memory import Sizes
from tailrace.engine.parallel.placement import Devices, Placement

TOY = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "vocab_size": 999}
A100_FLOP_S, MMLU_TOKENS = 312e12, 1.5e6  # the first from its data sheet, in bfloat16
SHAPE = "Llama-3-70B"


def blocks_that_fit(folder):
    room = min(psutil.virtual_memory().available, shutil.disk_usage(folder).free)
    sizes = Sizes.of(RandomCheckpoint(SHAPE))
    return min(80, int(0.8 * room / 2 - 2 * sizes.embedding) // sizes.block)


def project(streamed_share, resident_share):
    """The whole model on A100s that reach the same shares of their rate as this card did."""
    whole = RandomCheckpoint(SHAPE)
    block_s = 2 * Sizes.of(whole).block / A100_FLOP_S  # for one token
    print(f"Projection, not measured: {MMLU_TOKENS:,.0f} tokens through all 80 blocks, once loaded")
    for gpus in (1, 4, 64):
        found = Placement().arrange(whole, Devices.gpus(gpus, 80 << 30))
        stages = [len(range(max(1, s.start), s.stop)) for s in found.stages]
        token_s = max(stages) * block_s / (streamed_share if found.streams else resident_share)
        filling = (len(stages) - 1) * found.budget.batch_rows
        total = (MMLU_TOKENS / found.replicas + filling) * token_s
        how = "streamed" if found.streams else f"{len(stages)} stages × {found.replicas} replicas"
        print(f"  {gpus:>2} × A100, {how:<24}{total:8.0f} s")


def main(toy, blocks, folder):
    device, blocks = "cpu" if toy else "cuda:0", blocks or (24 if toy else blocks_that_fit(folder))
    random = RandomCheckpoint(SHAPE, num_hidden_layers=blocks, **TOY if toy else {})
    save_random(random, folder, device)
    block_bytes = Sizes.of(random).block * (4 if toy else 2)
    model = tailrace.load(folder, device=device, memory=max(blocks // 4, 5) * block_bytes)
    requests = list(random_requests(random, *(2, 4) if toy else (8, 256)))
    planner = model.schedule.sweeps.planner
    flop = sum(executed_flop(planner.plan(request), random) for request in requests)
    best = matmul_rate(device, model.dtype)
    if not toy:
        torch.cuda.reset_peak_memory_stats()
    streamed_s = seconds(lambda: list(model.run(requests)))
    peak = 0 if toy else torch.cuda.max_memory_allocated()
    weights, layers = model.schedule.weights, range(2, 4)
    weights.hold_only(range(0))
    read_s = seconds(lambda: weights.read(layers)) / len(layers)
    model.close()

    few = RandomCheckpoint(SHAPE, num_hidden_layers=4, **TOY if toy else {})
    stage, requests = (
        tailrace.load(few, device=device),
        list(random_requests(few, 2, 4 if toy else 256)),
    )
    stage_flop = sum(executed_flop(stage.schedule.planner.plan(r), few) for r in requests)
    stage_s = min(seconds(lambda: list(stage.run(requests))) for _ in range(2))

    shares = flop / streamed_s / best, stage_flop / stage_s / best
    print(f"{blocks} blocks on {device if toy else torch.cuda.get_device_name()}")
    print(f"  matrix multiply  {best / 1e12:8.2f} TFLOP/s")
    print(f"  streamed         {shares[0]:8.0%} of that, {streamed_s:.1f} s in all")
    print(f"  a resident stage {shares[1]:8.0%} of that")
    print(f"  reading a block  {read_s:8.3f} s, {block_bytes / read_s / 1e9:.1f} GB/s")
    if not toy:
        print(f"  peak memory      {peak / 1e9:8.1f} GB of {model.placement.memory / 1e9:.1f}")
    project(*shares)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny blocks on the CPU")
    parser.add_argument("--blocks", type=int)
    parser.add_argument("--folder", help="where to write the weights (default: the temporary one)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        main(options.toy, options.blocks, Path(temporary))
