"""`bench query`: how long a MechELK query takes on this device, and how long it could."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from tailrace.engine.model import Model
from tailrace.engine.models.random_weights import SHAPES, RandomCheckpoint
from tailrace.engine.parallel.memory import Sizes
from tailrace.engine.settings import ModelSettings
from tailrace.engine.tree.graphs import WARM_PASSES
from tailrace.jobs.core.models import closing_own, resolve_model
from tailrace.jobs.core.progress import progress_bar
from tailrace.jobs.core.settings import public
from tailrace.jobs.papers.mechelk.algorithm import MechELK
from tailrace.jobs.papers.mechelk.audit import STRENGTH, THRESHOLD, Audit, audit, run_audit
from tailrace.jobs.papers.mechelk.bench_settings import BenchQuerySettings
from tailrace.jobs.papers.mechelk.naive_baseline import NaiveBaseline
from tailrace.jobs.papers.mechelk.settings import MechELKSettings
from tailrace.jobs.patching.queries import typed_query
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.kernels.rates import memory_bandwidth, multiply_rate, seconds
from tailrace.store.schema import dtype_name

PAPER_MS = 3200.0
# A GPU compiles kernels and records graphs in its first queries.
_WARM_UP_QUERIES = {"cpu": 1, "cuda": WARM_PASSES + 4}
_DEFAULT_QUERIES, _DEFAULT_BATCH = {"cpu": 10, "cuda": 200}, {"cpu": 4, "cuda": 64}
_ROUNDS = {"cpu": 1, "cuda": 3}  # of what is timed only by its best run


class RandomQuery(NamedTuple):
    prompt: list[int]
    choices: list[list[int]]


@dataclass(frozen=True, kw_only=True)
class QueryShape:
    """What is timed, with every default filled in."""

    prompt_tokens: int
    answer_tokens: int
    choices: int
    latents: int
    layer: int
    queries: int
    batch: int

    @classmethod
    def of(cls, settings: BenchQuerySettings, model: Model) -> Self:
        device_type = model.placement.device_type()
        return cls(
            prompt_tokens=settings.prompt_tokens,
            answer_tokens=settings.answer_tokens,
            choices=settings.choices,
            latents=settings.latents or 16 * model.checkpoint.d_model,
            layer=settings.layer or max(1, model.checkpoint.depth // 2),
            queries=settings.queries or _DEFAULT_QUERIES[device_type],
            batch=settings.batch or _DEFAULT_BATCH[device_type],
        )

    def draw(self, vocab_size: int) -> Iterator[RandomQuery]:
        """Queries without end, the same each time."""
        rng = np.random.default_rng(0)
        while True:
            prompt = rng.integers(vocab_size, size=self.prompt_tokens)
            answers = rng.integers(vocab_size, size=(self.choices, self.answer_tokens))
            yield RandomQuery(prompt.tolist(), answers.tolist())


@public(BenchQuerySettings)
def bench_query(settings: BenchQuerySettings) -> dict[str, Any]:
    """Time `audit`, beside the device's floor and Algorithm 1 as printed."""
    given = settings.model
    source = RandomCheckpoint(given) if isinstance(given, str) and given in SHAPES else given
    with closing_own(resolve_model(source, settings.part(ModelSettings)), given) as model:
        shape, device_type = QueryShape.of(settings, model), model.placement.device_type()
        model.checkpoint.check_length(0, shape.prompt_tokens + shape.answer_tokens)
        model.checkpoint.sites.check_layer(shape.layer)
        device = model.schedule.device
        saes = random_saes(model, shape.latents, device)
        timer = _Timer(model, saes, settings.part(MechELKSettings, layers=shape.layer), shape)
        first, *_ = [timer.audit() for _ in range(_WARM_UP_QUERIES[device_type])]
        latencies = timer.latencies()
        batch_s = min(seconds(timer.run_batch, device) for _ in range(_ROUNDS[device_type]))
    beside, notes = {"the paper, on an A100 with Llama-3-8B": PAPER_MS}, []
    placement = model.placement
    spread = (placement.stages or 1) * (placement.replicas or 1) > 1 or placement.address
    if spread or placement.memory or device.type != device_type:
        notes.append("The floor and Algorithm 1 need the model on one device: try --device cuda:0.")
    else:
        beside["this device's floor"] = 1e3 * floor_seconds(model, shape, device)
        if settings.baseline and model.checkpoint.adapter is None:  # ours is closed, to leave room
            beside["Algorithm 1 as printed"], error = _time_baseline(timer, device, first)
            notes.append(f"Its layer effects and Algorithm 1's differ by {error:.1e} in norm.")
    ours = float(np.median(latencies["query"]))
    return {
        "model": model.checkpoint.name,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device_type,
        "dtype": dtype_name(model.dtype),
        "work": asdict(shape),
        "latency": [
            {"stage": name, "median_ms": float(np.median(x)), "p99_ms": float(np.quantile(x, 0.99))}
            for name, x in latencies.items()
        ],
        "queries_per_second": shape.batch / batch_s,
        "beside": [{"what": name, "ms": x, "times_ours": x / ours} for name, x in beside.items()],
        "notes": notes,
    }


def random_saes(model: Model, n_latents: int, device: torch.device) -> dict[int, SAE]:
    """An autoencoder for every layer. They share weights, or eighty would outweigh the model."""
    d_model, generator = model.checkpoint.d_model, torch.Generator(device).manual_seed(0)
    weights = torch.empty(2, n_latents, d_model, device=device, dtype=model.dtype)
    encoder, decoder = weights.normal_(std=d_model**-0.5, generator=generator)
    sae = SAE(
        W_enc=encoder.T,
        b_enc=torch.zeros(n_latents, device=device),
        W_dec=decoder,
        b_dec=torch.zeros(d_model, device=device),
        k=min(64, n_latents),
        subtract_b_dec=False,
        check_fit=False,
    )
    return {layer: replace(sae, layer=layer) for layer in range(1, model.checkpoint.depth + 1)}


class _Timer:
    """Runs one random query after another, each of them new."""

    def __init__(
        self, model: Model, saes: dict[int, SAE], settings: MechELKSettings, shape: QueryShape
    ) -> None:
        self.model, self.saes, self.settings, self.shape = model, saes, settings, shape
        self._queries = shape.draw(model.checkpoint.vocab_size)

    def audit(self) -> Audit:
        """One query through the public function, as a user would ask it."""
        prompt, choices = next(self._queries)
        return audit(self.model, self.saes, prompt, choices, 0, **vars(self.settings))

    def latencies(self) -> dict[str, list[float]]:
        """Milliseconds for each stage of a query, and for whole calls of `audit`."""
        times: dict[str, list[float]] = defaultdict(list)
        method, started = MechELK.of(self.model, self.saes, self.settings), 0.0

        def ended(name: str) -> None:  # which is when its values are on the host
            nonlocal started
            times[name].append(1e3 * (time.perf_counter() - started))
            started = time.perf_counter()

        with progress_bar("timing", self.shape.queries, unit="queries") as bar:
            for _ in range(self.shape.queries):
                prompt, choices = next(self._queries)
                query, started = typed_query(self.model, prompt, choices), time.perf_counter()
                run_audit(method, query, choices, 0, on_stage=ended)
                self.audit()
                ended("query")
                bar.update()
        return times

    def run_batch(self) -> None:
        """The same work as a batch of audits, with each pass shared."""
        model, method = self.model, MechELK.of(self.model, self.saes, self.settings)
        drawn = islice(self._queries, self.shape.batch)
        tasks = [(typed_query(model, prompt, choices), [0]) for prompt, choices in drawn]
        cases = method.locate(tasks, range(1, model.checkpoint.depth + 1))
        method.select(cases)
        method.verify(cases)
        findings = [finding for _, finding in cases]
        directions = method.directions(findings, THRESHOLD)
        method.steer(cases, method.shifts(findings, directions, STRENGTH))


def _time_baseline(timer: _Timer, device: torch.device, first: Audit) -> tuple[float, float]:
    """Algorithm 1's milliseconds for the first query, and how far its effects are from ours."""
    model, shape = timer.model, timer.shape
    baseline = NaiveBaseline(model.checkpoint, device, model.dtype)
    prompt, choices = next(shape.draw(model.checkpoint.vocab_size))
    query = typed_query(model, prompt, choices)

    def effects() -> torch.Tensor:
        k = min(timer.settings.k, shape.latents)
        return baseline.run(query, 0, timer.saes, k, shape.layer).effects

    theirs = effects()
    error = float((theirs - first.effects).norm() / theirs.norm())
    return 1e3 * min(seconds(effects, device) for _ in range(_ROUNDS[device.type])), error


class _Cost(NamedTuple):
    numbers_read: float
    multiply_adds: float


def floor_seconds(model: Model, shape: QueryShape, device: torch.device) -> float:
    """Three passes and an encoder, each bound by reading its weights once or by its multiplies.

    Locate goes through every block, and the other two through those above ℓ*.
    """
    sizes, depth = Sizes.of(model.checkpoint), model.checkpoint.depth
    multiply_adds_per_s = multiply_rate(device, model.dtype) / 2
    numbers_per_s = memory_bandwidth(device) / model.dtype.itemsize

    tokens, answers = shape.answer_tokens, shape.choices * shape.answer_tokens
    # What one token meets above each layer. With experts, several tokens may read more than that.
    blocks = [range(layer + 1, depth + 1) for layer in range(depth + 1)]
    above = [sizes.multiplied(some) + sizes.unembedding for some in blocks]
    whole, upper, forks = above[0], above[shape.layer], tokens * sum(above[1:])
    encoder = shape.latents * model.checkpoint.d_model
    locate = _Cost(whole, answers * whole + shape.prompt_tokens * (whole - above[depth]) + forks)
    select = _Cost(encoder, shape.choices * encoder)
    verify = _Cost(upper, 2 * tokens * upper)
    elicit = _Cost(upper, answers * upper)
    return sum(
        max(cost.numbers_read / numbers_per_s, cost.multiply_adds / multiply_adds_per_s)
        for cost in (locate, select, verify, elicit)
    )
