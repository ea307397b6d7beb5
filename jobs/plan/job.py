"""`plan`: what a capture would need, from the model's config and tokenizer alone."""

import time
from typing import Any

import numpy as np
import torch

from tailrace.engine.model import Model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.memory import Arrangement, Sizes
from tailrace.engine.parallel.placement import Devices, parse_bytes
from tailrace.engine.tree.token_tree import sort_by_prefix
from tailrace.jobs.capture.rows import RowMap, map_rows
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.core.models import resolve_model
from tailrace.jobs.core.settings import public
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.plan.settings import PlanSettings
from tailrace.jobs.sae.load import SAESource, open_saes
from tailrace.kernels.linear import linear
from tailrace.store.schema import dtype_name

_A100_MEMORY, _A100_TFLOPS = "80GiB", 312.0  # from its data sheet, in bfloat16
_ACHIEVED = 0.7  # the share of the matrix-multiply rate that a capture is assumed to reach


@public(PlanSettings)
def plan(settings: PlanSettings) -> dict[str, Any]:
    """The placement, memory, store size and time of a capture. It reads no weights."""
    gpus, tflops, saes = settings.gpus, settings.tflops, settings.saes
    read = read_items(settings.data, settings.part(DataSettings))
    ours = resolve_model(settings.model, settings)
    if ours.vllm:
        raise InputError("plan covers the native back end only. Leave out --backend.")
    checkpoint, placement = ours.checkpoint, ours.placement
    layers = parse_layers(settings.layers, checkpoint.depth)
    rows = map_rows(read, checkpoint, settings, settings.part(DataSettings))
    if gpus is None:
        devices = placement.devices()
    else:
        devices = Devices.gpus(gpus, parse_bytes(placement.memory or _A100_MEMORY))
    arrangement = placement.arrange(checkpoint, devices)
    if tflops is not None:
        rate = "as given"
    elif devices.kind == "cuda" and (gpus or placement.address):
        tflops, rate = _A100_TFLOPS, "an A100's"
    else:
        tflops, rate = _measure_tflops(ours, arrangement), "measured here"
    sizes, itemsize = Sizes.of(checkpoint), arrangement.dtype.itemsize
    computed, attended = _work(rows, scored=checkpoint.depth in layers)
    block_flop = 2 * sizes.block * computed + 4 * sizes.d_model * attended
    # The stage with the most blocks to run sets the pace. Stages on one CPU share its rate.
    busiest = max(
        len(range(max(s.start, 1), min(s.stop, layers[-1] + 1))) for s in arrangement.stages
    )
    share = min(1, devices.count / arrangement.n_devices)
    flop_rate = _ACHIEVED * tflops * 1e12 * share * arrangement.replicas
    return {
        "model": checkpoint.name,
        "device": devices.kind,
        "dtype": dtype_name(arrangement.dtype),
        "stages": [{"first_layer": s[0], "last_layer": s[-1]} for s in arrangement.stages],
        "replicas": arrangement.replicas,
        "streaming": arrangement.streams,
        "weight_bytes": sizes.weights(range(sizes.depth + 1)) * itemsize,
        "device_bytes": arrangement.budget.peak_bytes,
        "items": len(rows),
        "tokens_computed": computed,
        "layers": layers,
        "rows": rows.n_rows,
        "store_bytes": rows.n_rows * len(layers) * sizes.d_model * (4 if rows.pooled else itemsize),
        "seconds": busiest * block_flop / flop_rate,
        "assumes": f"{_ACHIEVED:.0%} of {tflops:.3g} TFLOP/s a device ({rate}), without loading",
        "autoencoders": None if saes is None else _count_autoencoders(saes, checkpoint),
    }


def _count_autoencoders(saes: SAESource, checkpoint: Checkpoint) -> dict[str, int]:
    opened = open_saes(saes)
    opened.check(d_model=checkpoint.d_model, depth=checkpoint.depth)
    return {"count": len(opened), "bytes": opened.nbytes, "resident_bytes": opened.resident_bytes}


def _work(rows: RowMap, *, scored: bool) -> tuple[int, int]:
    """How many tokens are computed, and how many keys they attend to in all."""
    answered = rows.cloze or (scored and bool((rows.answers.sizes > 1).any()))
    sequences = [rows.prompts[item] for item in range(len(rows))]
    if answered:
        sequences += [ids for item in range(len(rows)) for ids in rows.answered(item)]
    order, shared = sort_by_prefix(sequences)
    stops = np.array([len(sequences[index]) for index in order], np.int64)
    starts = np.array(shared, np.int64)
    return int((stops - starts).sum()), int((stops**2 - starts**2).sum()) // 2


def _measure_tflops(model: Model, arrangement: Arrangement) -> float:
    device = torch.device(model.placement.device or arrangement.device_type)
    size = 1024 if device.type == "cpu" else 8192
    x, weight = torch.randn(2, size, size, device=device, dtype=arrangement.dtype)

    def seconds() -> float:
        start = time.perf_counter()
        linear(x, weight)[0, 0].item()  # which waits for a GPU
        return time.perf_counter() - start

    return 2 * size**3 / min(seconds() for _ in range(6)) / 1e12
