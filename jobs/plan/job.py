"""`plan`: what a capture would need, from the model's config and tokenizer alone."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from tailrace.engine.model import Model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.devices import pick_device
from tailrace.engine.parallel.memory import Arrangement, Sizes
from tailrace.engine.parallel.placement import Devices, parse_bytes
from tailrace.engine.tree.token_tree import sort_by_prefix
from tailrace.jobs.capture.intake import Intake
from tailrace.jobs.capture.kinds import PackedRows
from tailrace.jobs.capture.pieces import PieceMaker
from tailrace.jobs.capture.rows import RowMap, chosen_sites
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.models import resolve_model
from tailrace.jobs.core.settings import public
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


class _Counts(NamedTuple):
    """Of some items of a capture."""

    items: int
    rows: int
    tokens: int  # that are computed
    keys: int  # that those tokens attend to, in all


@public(PlanSettings)
def plan(settings: PlanSettings) -> dict[str, Any]:
    """The executor, placement, memory, store size and time of a capture. It reads no weights."""
    intake = Intake.of(settings.data, settings.part(DataSettings), None)
    model = resolve_model(settings.model, settings)
    if model.vllm:
        raise InputError("plan covers the native back end only. Leave out --backend.")
    checkpoint, placement = model.checkpoint, model.placement
    sites = checkpoint.sites.in_order(chosen_sites(settings, checkpoint))
    if settings.gpus is None:
        devices = placement.devices()
    else:
        devices = Devices.gpus(settings.gpus, parse_bytes(placement.memory or _A100_MEMORY))
    arrangement, sizes = placement.arrange(checkpoint, devices), Sizes.of(checkpoint)
    counts = _count(intake, settings, model, scored=checkpoint.depth in sites)
    if settings.download:
        checkpoint.download()
    rate, saes = _rate(settings, model, arrangement), settings.saes
    flop = _busiest_stage(arrangement, sizes, counts, max(map(checkpoint.sites.layer, sites)))
    share = min(1, devices.count / arrangement.n_devices)  # stages on one CPU share its rate
    stored = torch.float32 if settings.pool or settings.upcast else arrangement.dtype
    row_size = sum(math.prod(checkpoint.sites.shape(site)) for site in sites)
    output_bytes = counts.rows * row_size * stored.itemsize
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
        "items": counts.items,
        "tokens_computed": counts.tokens,
        "layers": [site for site in sites if isinstance(site, int)],
        "sites": sites,
        "rows": counts.rows,
        "store_bytes": output_bytes,
        "seconds": flop / (_ACHIEVED * rate.tflops * 1e12 * share * arrangement.replicas),
        "assumes": f"{_ACHIEVED:.0%} of {rate.tflops:.3g} TFLOP/s per device ({rate.source}), "
        "without loading",
        "autoencoders": None if saes is None else _count_autoencoders(saes, checkpoint),
    }


def _busiest_stage(arrangement: Arrangement, sizes: Sizes, counts: _Counts, depth: int) -> int:
    """The floating-point operations of the stage that sets the pace, in a pass to `depth`."""
    run = (range(max(s.start, 1), min(s.stop, depth + 1)) for s in arrangement.stages)
    return max(
        2 * sizes.multiplied(blocks) * counts.tokens + 4 * sizes.d_model * len(blocks) * counts.keys
        for blocks in run
    )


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


def _count(intake: Intake, settings: PlanSettings, model: Model, *, scored: bool) -> _Counts:
    """The input is tokenised a segment at a time, as a capture would, so it may be of any size."""
    maker = PieceMaker(model.checkpoint, settings, intake.settings.dated(None))
    pieces = maker.pieces(map(maker.tokenised, intake.batches), intake)
    shares = model.executor == "tree"
    counts = [_count_segment(piece.rows, scored=scored, shares=shares) for piece in pieces]
    return _Counts(*map(sum, zip(*counts, strict=True)))


def _count_segment(rows: RowMap, *, scored: bool, shares: bool) -> _Counts:
    """The tree `shares` every prefix. The plain executor skips only a sequence that is one."""
    if isinstance(rows, PackedRows):
        sequences = rows.contexts(range(rows.n_rows)) if rows.n_rows else []
    else:
        sequences = [rows.prompts[item] for item in range(len(rows))]
    if rows.cloze or (scored and bool((rows.answers.sizes > 1).any())):
        sequences += [ids for item in range(len(rows)) for ids in rows.answered(item)]
    order, shared = sort_by_prefix(sequences)
    stops = np.array([len(sequences[index]) for index in order], np.int64)
    starts = np.array(shared, np.int64)
    if not shares:
        stops = stops[stops > np.append(starts, 0)[1:]]
        starts = np.zeros_like(stops)
    tokens, keys = int((stops - starts).sum()), int((stops**2 - starts**2).sum()) // 2
    return _Counts(len(rows), rows.n_rows, tokens, keys)
