"""The schedule of a training run, which follows from its settings and the number of rows."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.sae.settings import TrainingSettings
from tailrace.jobs.sae.trainer import TrainerConfig


@dataclass(frozen=True)
class BufferFill:
    """One fill of the shuffle buffer, gone through once."""

    blocks: list[int]
    steps: range


@dataclass(frozen=True)
class TrainingSchedule:
    config: TrainerConfig
    fills: list[BufferFill]
    rows: int  # each counted once, whatever the number of epochs
    epochs: int
    buffer_rows: int

    @property
    def fits_buffer(self) -> bool:
        return self.buffer_rows == self.rows

    @classmethod
    def of(cls, settings: TrainingSettings, sizes: list[int], d_model: int) -> Self:
        """`sizes` has the number of rows in each of the source's blocks."""
        n_latents, rows, counts = settings.latents or 8 * d_model, sum(sizes), np.array(sizes)
        k = (settings.k or min(32, n_latents)) if settings.activation == "topk" else None
        if (k or 0) > n_latents:
            raise InputError(f"k is {k}, and there are only {n_latents} latents.")
        epochs = settings.epochs or min(20, math.ceil(250 * n_latents / rows))
        # The power of two that gives about 1,000 steps, from 64 to 4,096.
        batch = settings.batch or 2 ** min(max(round(math.log2(rows * epochs / 1000)), 6), 12)
        n_fills = min(len(sizes), math.ceil(rows / settings.buffer))
        fills, steps, buffer_rows = [], 0, 0
        for epoch in range(epochs):
            order = np.random.default_rng([settings.seed, epoch]).permutation(len(sizes))
            for blocks in np.array_split(order, n_fills):
                size = int(counts[blocks].sum())
                own_steps = range(steps, steps + math.ceil(size / batch))
                fills.append(BufferFill(sorted(blocks.tolist()), own_steps))
                steps, buffer_rows = own_steps.stop, max(buffer_rows, size)
        config = TrainerConfig(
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
        return cls(config, fills, rows, epochs, buffer_rows)
