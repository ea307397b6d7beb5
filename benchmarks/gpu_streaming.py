"""The part of `gpu_check` that streams random blocks in Llama-3-70B's shape from files.

There are as many blocks as the host's memory holds and its disk writes in two minutes, so they are
read from the page cache. The GPU is held to a quarter of their size. The whole model's times are
projected, not measured.
"""

import shutil

import torch

import tailrace
from benchmarks.gpu_capture import needed_flop, random_requests
from benchmarks.gpu_run import TOY_MODEL
from benchmarks.saved_weights import save_random
from benchmarks.timing import seconds
from tailrace.engine.models.random_weights import RandomCheckpoint
from tailrace.engine.parallel.memory import Sizes
from tailrace.engine.parallel.placement import Devices, Placement
from tailrace.kernels import allowance

A100_FLOP_S, MMLU_TOKENS = 312e12, 1.5e6  # the first from its data sheet, in bfloat16
SHAPE, WRITING_S = "Llama-3-70B", 120


def blocks_that_fit(run):
    free = min(allowance.free_memory(), shutil.disk_usage(run.folder).free)
    room = min(0.8 * free, WRITING_S * min(run.disk.write, 5e8))  # safetensors writes on one core
    sizes = Sizes.of(RandomCheckpoint(SHAPE))
    return min(80, int(room / 2 - 2 * sizes.embedding) // sizes.block)


def random_model(run, blocks):
    return RandomCheckpoint(SHAPE, **run.size({}, TOY_MODEL) | {"num_hidden_layers": blocks})


def share_of_multiply_rate(run, model, n_requests):
    checkpoint = model.checkpoint
    requests = list(random_requests(checkpoint, n_requests, run.size(256, 2)))
    flop = sum(needed_flop(checkpoint, request.sequences) for request in requests)
    list(model.run(requests[:1]))  # kernels are compiled and checked
    return flop / seconds(lambda: list(model.run(requests))) / run.multiply_rate


def project(run, streamed_share, resident_share):
    """The whole model on A100s that reach the same shares of their rate as this GPU did."""
    whole = RandomCheckpoint(SHAPE)
    block_s = 2 * Sizes.of(whole).block / A100_FLOP_S  # for one token
    for gpus in (1, 4, 64):
        found = Placement().arrange(whole, Devices.gpus(gpus, 80 << 30))
        stages = [len(range(max(1, s.start), s.stop)) for s in found.stages]
        token_s = max(stages) * block_s / (streamed_share if found.streams else resident_share)
        filling = (len(stages) - 1) * found.budget.batch_rows
        total = (MMLU_TOKENS / found.replicas + filling) * token_s
        how = "streamed" if found.streams else f"{len(stages)} stages × {found.replicas} replicas"
        run.figure(f"projected, not measured: MMLU on {gpus} × A100, {how}", total, "s")


def part(run):
    blocks = 8 if run.toy else blocks_that_fit(run)
    random = random_model(run, blocks)
    block_bytes = Sizes.of(random).block * run.dtype.itemsize
    limit = max(blocks // 4, 5) * block_bytes
    with tailrace.load(save_random(random, run.folder), device=run.device, memory=limit) as model:
        _ = run.multiply_rate  # whose matrices are no part of the peak
        torch.cuda.reset_peak_memory_stats()
        streamed = share_of_multiply_rate(run, model, run.size(8, 2))
        run.figure(f"{blocks} blocks streamed, of the multiply rate", streamed, "%")
        run.figure("peak memory, of the limit", torch.cuda.max_memory_allocated() / limit, "%")
        model.schedule.weights.hold_only(range(0))
        layers = range(2, 4)
        read_s = seconds(lambda: model.schedule.weights.read(layers))
        run.figure("reading blocks", len(layers) * block_bytes / read_s / 1e9, "GB/s")
    with tailrace.load(random_model(run, run.size(4, 2)), device=run.device) as model:
        resident = share_of_multiply_rate(run, model, 2)
        run.figure("a resident stage, of the multiply rate", resident, "%")
    project(run, streamed, resident)
