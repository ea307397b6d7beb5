"""`bench query`: how long a MechELK query takes on this device, and how long it could."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from tailrace.engine.model import Model
from tailrace.engine.models.random_weights import SHAPES, RandomCheckpoint
from tailrace.engine.parallel.memory import Sizes
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import progress_bar
from tailrace.jobs.core.scoring import on_gpu
from tailrace.jobs.papers.mechelk.algorithm import MechELK, spare_device
from tailrace.jobs.papers.mechelk.audit import STRENGTH, THRESHOLD, Audit, run_audit
from tailrace.jobs.papers.mechelk.naive_baseline import Printed
from tailrace.jobs.papers.mechelk.settings import Settings
from tailrace.jobs.patching.queries import Query, borrowed
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.load import SAEs
from tailrace.kernels.linear import linear
from tailrace.store.schema import dtype_name

PAPER_MS = 3200.0
_WARM_UP = {False: 1, True: 6}  # a GPU compiles kernels and records graphs in its first queries


@dataclass(frozen=True, kw_only=True)
class Work:
    """The shape of the queries, whose tokens are random. None depends on the model or device."""

    prompt_tokens: int = 32
    answer_tokens: int = 10
    choices: int = 4
    latents: int | None = None  # 16 × d_model
    layer: int | None = None  # ℓ* is held here, half way up, since random weights have no best
    queries: int | None = None  # 200 on a GPU and 10 on a CPU
    batch: int | None = None  # 64 and 4

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and value < (least := 2 if name == "choices" else 1):
                raise InputError(f"{name} must be {least} or more, not {value}.")

    def draw(self, vocab_size: int) -> Iterator[Query]:
        rng = np.random.default_rng(0)
        while True:
            prompt = rng.integers(vocab_size, size=self.prompt_tokens)
            answers = rng.integers(vocab_size, size=(self.choices, self.answer_tokens))
            yield Query([np.concatenate([prompt, own]) for own in answers], len(prompt))


def bench_query(model: ModelOrName, *, baseline: bool = True, **options: Any) -> dict[str, Any]:
    """Time `audit` on a model, or on random weights if `model` is one of the named shapes."""
    work = Work(**{f.name: options.pop(f.name) for f in fields(Work) if f.name in options})
    settings, load_options = Settings.split(options, "bench_query")
    source = RandomCheckpoint(model) if isinstance(model, str) and model in SHAPES else model
    with borrowed(source, load_options) as ours:
        checkpoint, gpu, device = ours.checkpoint, on_gpu(ours), spare_device(ours)
        layer = work.layer or max(1, checkpoint.depth // 2)
        checkpoint.check_length(0, work.prompt_tokens + work.answer_tokens)
        latents = work.latents or 16 * checkpoint.d_model
        saes = random_saes(ours, latents, device)
        method = MechELK.of(ours, saes, replace(settings, layers=layer))
        queries = work.draw(checkpoint.vocab_size)
        stages, found = _latencies(method, queries, work.queries or (200 if gpu else 10))
        batch = work.batch or (64 if gpu else 4)
        rate = batch / _fastest(lambda: _run_batch(method, queries, batch), 1 + gpu)
    ms = float(np.median(stages["query"]))
    others = {"the paper, on an A100 with Llama-3-8B": PAPER_MS}
    notes = []
    placement = ours.placement
    spread = (placement.stages or 1) * (placement.replicas or 1) > 1 or placement.address
    if spread or placement.memory or gpu != (device.type == "cuda"):
        notes.append("The floor and Algorithm 1 need the model on one device: try --device cuda:0.")
    else:
        others["this device's floor"] = 1e3 * floor_seconds(ours, work, layer, latents, device)
        if baseline and checkpoint.adapter is None:  # ours is closed by now, to leave it room
            printed = Printed(checkpoint, device, ours.dtype)
            query, k = next(work.draw(checkpoint.vocab_size)), min(settings.k, latents)
            effects = printed.run(query, 0, saes, k, layer).effects
            seconds = _fastest(lambda: printed.run(query, 0, saes, k, layer), 1 + 2 * gpu)
            others["Algorithm 1 as printed"] = 1e3 * seconds
            error = (effects - found.effects).norm() / effects.norm()
            notes.append(f"Its layer effects and Algorithm 1's differ by {error:.1e} in norm.")
    return {
        "model": checkpoint.name,
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else placement.device_type(),
        "dtype": dtype_name(ours.dtype),
        "work": vars(
            replace(work, latents=latents, layer=layer, queries=len(stages["query"]), batch=batch)
        ),
        "latency": [
            {"stage": name, "median_ms": float(np.median(x)), "p99_ms": float(np.quantile(x, 0.99))}
            for name, x in stages.items()
        ],
        "queries_per_second": rate,
        "beside": [{"what": name, "ms": x, "times_ours": x / ms} for name, x in others.items()],
        "notes": notes,
    }


def random_saes(model: Model, n_latents: int, device: torch.device) -> SAEs:
    """One at every layer. They share their weights, or eighty would outweigh the model."""
    d_model, generator = model.checkpoint.d_model, torch.Generator(device).manual_seed(0)
    weights = torch.empty(2, n_latents, d_model, device=device, dtype=model.dtype)
    encoder, decoder = weights.normal_(std=d_model**-0.5, generator=generator)
    zeros = torch.zeros(n_latents + d_model, device=device).split([n_latents, d_model])
    sae = SAE(
        W_enc=encoder.T,
        b_enc=zeros[0],
        W_dec=decoder,
        b_dec=zeros[1],
        k=min(64, n_latents),
        subtract_b_dec=False,
    )
    layers = range(1, model.checkpoint.depth + 1)
    return SAEs({layer: replace(sae, layer=layer) for layer in layers}, cache_bytes=2**62)


def _latencies(
    method: MechELK, queries: Iterator[Query], count: int
) -> tuple[dict[str, list[float]], Audit]:
    """Milliseconds by stage, and the first query's result. A stage ends with values on the host."""
    marks: dict[str, float] = {}
    times: dict[str, list[float]] = {}

    def one() -> Audit:
        query = next(queries)
        marks["query"] = time.perf_counter()
        return run_audit(
            method, query, [], 0, on_stage=lambda name: marks.update({name: time.perf_counter()})
        )

    first, *_ = [one() for _ in range(_WARM_UP[on_gpu(method.model)])]
    with progress_bar("timing", count, unit="queries") as bar:
        for _ in range(count):
            one()
            spans = dict(zip(list(marks)[1:], np.diff(list(marks.values())), strict=True))
            for name, seconds in (spans | {"query": time.perf_counter() - marks["query"]}).items():
                times.setdefault(name, []).append(1e3 * seconds)
            bar.update()
    return times, first


def _run_batch(method: MechELK, queries: Iterator[Query], count: int) -> None:
    """The same work as `count` audits, with each pass shared."""
    tasks = [(next(queries), [0]) for _ in range(count)]
    cases = method.locate(tasks, range(1, method.model.checkpoint.depth + 1))
    method.select(cases)
    method.verify(cases)
    findings = [finding for _, finding in cases]
    directions = zip(findings, method.directions(findings, THRESHOLD), strict=True)
    method.steer(cases, [method.shifts(finding, x, STRENGTH) for finding, x in directions])


def floor_seconds(
    model: Model, work: Work, layer: int, latents: int, device: torch.device
) -> float:
    """Three passes, each bound by reading its weights once or by its matrix multiplies.

    Locate goes through every block, and the other two through those above ℓ*.
    """
    sizes, depth, dtype = Sizes.of(model.checkpoint), model.checkpoint.depth, model.dtype
    size = 8192 if device.type == "cuda" else 1536
    x, bulk = torch.randn(size, size, device=device, dtype=dtype), torch.ones(2**27, device=device)
    flops = 2 * size**3 / _fastest(lambda: float(linear(x, x)[0, 0]), 4)
    numbers = bulk.nbytes / _fastest(lambda: float(bulk.sum()), 4) / dtype.itemsize
    tokens, answers = work.answer_tokens, work.choices * work.answer_tokens
    upper = (depth - layer) * sizes.block + sizes.unembedding
    forks = tokens * depth * ((depth - 1) / 2 * sizes.block + sizes.unembedding)
    encoder = latents * model.checkpoint.d_model
    whole = depth * sizes.block + sizes.unembedding
    passes = [  # the numbers read, and the multiply-adds
        (whole, answers * whole + work.prompt_tokens * depth * sizes.block + forks),
        (encoder, work.choices * encoder),
        (upper, 2 * tokens * upper),
        (upper, answers * upper),
    ]
    return float(sum(max(read / numbers, 2 * products / flops) for read, products in passes))


def _fastest(function: Callable[[], object], rounds: int) -> float:
    """Seconds. The function must wait for its device."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)
