"""`plan`: what a capture would need, from the model's config and tokenizer alone."""

from typing import Any, NamedTuple

import numpy as np
import torch

from tailrace.engine.model import Model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.devices import pick_device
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
from tailrace.jobs.sae.load import open_saes
from tailrace.jobs.sae.settings import SAESource
from tailrace.kernels.rates import multiply_rate
from tailrace.store.schema import dtype_name

_A100_MEMORY, _A100_TFLOPS = "80GiB", 312.0  # from its data sheet, in bfloat16
_ACHIEVED = 0.7  # the share of the matrix-multiply rate that a capture is assumed to reach


class _Rate(NamedTuple):
    """One device's matrix-multiply rate, and where that number comes from."""

    tflops: float
    source: str


class _TokenCounts(NamedTuple):
    tokens: int  # that are computed
    keys: int  # that those tokens attend to, in all


@public(PlanSettings)
def plan(settings: PlanSettings) -> dict[str, Any]:
    """The placement, memory, store size and time of a capture. It reads no weights."""
    items = read_items(settings.data, settings.part(DataSettings))
    model = resolve_model(settings.model, settings)
    if model.vllm:
        raise InputError("plan covers the native back end only. Leave out --backend.")
    checkpoint, placement = model.checkpoint, model.placement
    layers = parse_layers(settings.layers, checkpoint.depth)
    rows = map_rows(items, checkpoint, settings, settings.part(DataSettings))
    if settings.gpus is None:
        devices = placement.devices()
    else:
        devices = Devices.gpus(settings.gpus, parse_bytes(placement.memory or _A100_MEMORY))
    arrangement, sizes = placement.arrange(checkpoint, devices), Sizes.of(checkpoint)
    if settings.download:
        checkpoint.download()
    rate, saes = _rate(settings, model, arrangement), settings.saes
    work = _work(rows, scored=checkpoint.depth in layers, shares=model.executor == "tree")
    # The stage with the most to compute sets the pace. Stages on one CPU share its rate.
    run = (range(max(s.start, 1), min(s.stop, layers[-1] + 1)) for s in arrangement.stages)
    flop = max(
        2 * sizes.multiplied(blocks) * work.tokens + 4 * sizes.d_model * len(blocks) * work.keys
        for blocks in run
    )
    share = min(1, devices.count / arrangement.n_devices)
    flop_rate = _ACHIEVED * rate.tflops * 1e12 * share * arrangement.replicas
    stored = torch.float32 if rows.pooled or settings.upcast else arrangement.dtype
    output_bytes = rows.n_rows * len(layers) * sizes.d_model * stored.itemsize
    return {
        "model": checkpoint.name,
        "executor": model.executor,
        "executor_reason": model.executor_reason,
        "device": devices.kind,
        "dtype": dtype_name(arrangement.dtype),
        "stages": [{"first_layer": s[0], "last_layer": s[-1]} for s in arrangement.stages],
        "replicas": arrangement.replicas,
        "streaming": arrangement.streams,
        "weight_bytes": sizes.weights(range(sizes.depth + 1)) * arrangement.dtype.itemsize,
        "device_bytes": arrangement.device_bytes(output_bytes),
        "items": len(rows),
        "tokens_computed": work.tokens,
        "layers": layers,
        "rows": rows.n_rows,
        "store_bytes": output_bytes,
        "seconds": flop / flop_rate,
        "assumes": f"{_ACHIEVED:.0%} of {rate.tflops:.3g} TFLOP/s per device ({rate.source}), "
        "without loading",
        "autoencoders": None if saes is None else _count_autoencoders(saes, checkpoint),
    }


def _rate(settings: PlanSettings, model: Model, arrangement: Arrangement) -> _Rate:
    if settings.tflops is not None:
        return _Rate(settings.tflops, "as given")
    if arrangement.device_type == "cuda" and (settings.gpus or model.placement.address):
        return _Rate(_A100_TFLOPS, "an A100's")
    device = pick_device(model.placement.device or arrangement.device_type)
    return _Rate(multiply_rate(device, arrangement.dtype) / 1e12, "measured here")


def _count_autoencoders(saes: SAESource, checkpoint: Checkpoint) -> dict[str, int]:
    opened = open_saes(saes)
    opened.check(d_model=checkpoint.d_model, depth=checkpoint.depth)
    return {"count": len(opened), "bytes": opened.nbytes, "resident_bytes": opened.resident_bytes}


def _work(rows: RowMap, *, scored: bool, shares: bool) -> _TokenCounts:
    """The tree `shares` every prefix. The plain executor skips only a sequence that is one."""
    answered = rows.cloze or (scored and bool((rows.answers.sizes > 1).any()))
    sequences = [rows.prompts[item] for item in range(len(rows))]
    if answered:
        sequences += [ids for item in range(len(rows)) for ids in rows.answered(item)]
    order, shared = sort_by_prefix(sequences)
    stops = np.array([len(sequences[index]) for index in order], np.int64)
    starts = np.array(shared, np.int64)
    if not shares:
        stops = stops[stops > np.append(starts[1:], 0)]
        starts = np.zeros_like(stops)
    return _TokenCounts(int((stops - starts).sum()), int((stops**2 - starts**2).sum()) // 2)
