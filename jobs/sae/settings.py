"""The keywords of `train_sae`, and the schedule that follows from them and the number of rows."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.keywords import positive_number, whole_number
from tailrace.jobs.sae.trainer import Recipe

PRESETS: dict[str, dict[str, Any]] = {"paper": {"l1": 5e-4, "latents": 65_536}}
MAX_LATENTS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """See docs/autoencoders.md. None means a default that depends on the model or the data."""

    activation: str | None = None  # "topk", or "relu" if `l1` is given
    latents: int | None = None
    k: int | None = None
    l1: float | None = None
    tokens: int | None = None
    epochs: int | None = None
    batch: int | None = None
    lr: float | None = None
    context: int | None = None
    buffer: int = 1 << 18
    held_out: int = 8192
    seed: int = 42

    def __post_init__(self) -> None:
        least = dict.fromkeys(["latents", "k", "tokens", "epochs", "batch", "held_out"], 1)
        for name, low in (least | {"context": 2, "buffer": 256, "seed": 0}).items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, low))
        for name in ("l1", "lr"):
            if (value := getattr(self, name)) is not None:
                positive_number(name, value)
        if (self.latents or 0) > MAX_LATENTS:
            raise InputError(f"latents is {self.latents:,}; the limit is {MAX_LATENTS:,}.")
        object.__setattr__(self, "activation", self.activation or ("relu" if self.l1 else "topk"))
        if self.activation not in ("topk", "relu"):
            raise InputError(f"activation is {self.activation!r}; use topk or relu.")
        if self.l1 if self.activation == "topk" else self.k:
            raise InputError("k is for a top-k autoencoder and l1 for a ReLU one. Give only one.")


@dataclass(frozen=True)
class Pass:
    """One fill of the shuffle buffer, gone through once."""

    blocks: list[int]
    steps: range


@dataclass(frozen=True)
class Schedule:
    recipe: Recipe
    passes: list[Pass]
    rows: int  # different ones
    epochs: int
    buffer_rows: int

    @property
    def fits_buffer(self) -> bool:
        return self.buffer_rows == self.rows

    @classmethod
    def of(cls, settings: TrainSettings, sizes: list[int], d_model: int) -> Self:
        """`sizes` are the rows of the source's blocks."""
        n_latents, rows, counts = settings.latents or 8 * d_model, sum(sizes), np.array(sizes)
        k = (settings.k or min(32, n_latents)) if settings.activation == "topk" else None
        if (k or 0) > n_latents:
            raise InputError(f"k is {k}, and there are only {n_latents} latents.")
        epochs = settings.epochs or min(20, math.ceil(250 * n_latents / rows))
        batch = settings.batch or 2 ** min(max(round(math.log2(rows * epochs / 1000)), 6), 12)
        fills = min(len(sizes), math.ceil(rows / settings.buffer))
        passes, steps, most = [], 0, 0
        for epoch in range(epochs):
            order = np.random.default_rng([settings.seed, epoch]).permutation(len(sizes))
            for blocks in np.array_split(order, fills):
                size = int(counts[blocks].sum())
                first, steps, most = steps, steps + math.ceil(size / batch), max(most, size)
                passes.append(Pass(sorted(blocks.tolist()), range(first, steps)))
        recipe = Recipe(
            n_latents=n_latents,
            k=k,
            # Shrinks each latent by one standard deviation of an input element, at any width.
            l1=None if k else settings.l1 or 2 / d_model,
            # Adam moves a unit row by lr × √d_model a step, and long runs want smaller steps.
            lr=settings.lr or 0.14 / d_model**0.5 * min(1, 500 / steps) ** (1 / 3),
            steps=steps,
            dead_after=min(max(rows * epochs // 16, 4 * n_latents), 10_000_000),
            seed=settings.seed,
        )
        return cls(recipe, passes, rows, epochs, most)
