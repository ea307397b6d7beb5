"""How much memory a model's parts take, from its config alone, and what fits beside them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.families import FAMILIES
from tailrace.engine.models.weights import skeleton
from tailrace.engine.parallel.devices import free_bytes as free_bytes

# Past these, a batch is no faster: a CPU's falls out of cache, and a GPU is already full.
_MAX_BATCH_ROWS = {"cpu": 2048, "cuda": 16384}
# Each stage runs one batch behind the stage before it, so a pipeline's are smaller.
_PIPELINE_BATCH_ROWS = {"cpu": 1024, "cuda": 4096}
_MIN_BATCH_ROWS = 16
# Over this many rows, a block computes for longer than a disk takes to give the next one.
_WINDOW_ROWS = {"cpu": 1 << 14, "cuda": 1 << 18}
_MAX_TURN_BLOCKS = 4  # more would only lengthen the wait for the first turn


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Counts of numbers, not of bytes."""

    depth: int
    d_model: int
    block: int
    embedding: int
    unembedding: int
    tied: bool  # whether those two are one table
    keys_and_values: int  # for one token in one block
    activations: int  # the most that one row holds while it is inside a block

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Sizes":
        family = FAMILIES[checkpoint.config.model_type]
        weights = list(getattr(skeleton(checkpoint), family.blocks)[0].parameters())
        widest = max(max(weight.shape) for weight in weights)
        positions = checkpoint.context if family.position_embedding else 0
        kv_heads, d_head = checkpoint.key_shape
        return cls(
            depth=checkpoint.depth,
            d_model=checkpoint.d_model,
            tied=bool(checkpoint.config.tie_word_embeddings),
            block=sum(weight.numel() for weight in weights),
            embedding=(checkpoint.vocab_size + positions) * checkpoint.d_model,
            unembedding=checkpoint.vocab_size * checkpoint.d_model,
            keys_and_values=2 * kv_heads * d_head,
            activations=4 * widest + 8 * checkpoint.d_model,
        )

    def weights(self, layers: range) -> int:
        """Of the stage that makes `layers`."""
        first, last = 0 in layers, self.depth in layers
        tables = first * self.embedding + (last and not (first and self.tied)) * self.unembedding
        return (len(layers) - first) * self.block + tables


@dataclass(frozen=True, kw_only=True)
class Budget:
    """How one device's memory is spent. A batch and the prefix cache each get a quarter of what
    the weights leave, and so does a window when the weights are streamed."""

    weight_bytes: int
    batch_rows: int
    cache_rows: int
    peak_bytes: int  # the weights, a batch and a window; the cache grows only with shared prefixes
    # For streaming only
    turn_blocks: int = 0  # how many blocks are run in one turn
    window_bytes: int = 0  # of the rows that wait between turns
    prefetch: bool = False  # whether the next turn's weights fit beside this one's
    whole_tables: bool = False  # whether the embedding and the unembedding fit too

    @classmethod
    def resident(
        cls, sizes: Sizes, stages: Sequence[range], memory: int, device: str, dtype: torch.dtype
    ) -> Self:
        """For devices that each keep one of `stages`."""
        weight_bytes = max(map(sizes.weights, stages)) * dtype.itemsize
        rows = (_PIPELINE_BATCH_ROWS if len(stages) > 1 else _MAX_BATCH_ROWS)[device]
        return cls._beside(weight_bytes, max(map(len, stages)), sizes, memory, rows, dtype)

    @classmethod
    def streamed(cls, sizes: Sizes, memory: int, device: str, dtype: torch.dtype) -> Self:
        block_bytes = sizes.block * dtype.itemsize
        turn_blocks = max(1, min(memory // 8 // block_bytes, _MAX_TURN_BLOCKS))
        prefetch = 2.5 * block_bytes <= memory
        table_bytes = sizes.embedding * dtype.itemsize
        whole_tables = table_bytes <= (memory - 2 * block_bytes) // 8
        weight_bytes = (1 + prefetch) * turn_blocks * block_bytes + whole_tables * table_bytes
        budget = cls._beside(
            weight_bytes, sizes.depth, sizes, memory, _MAX_BATCH_ROWS[device], dtype
        )
        enough = _WINDOW_ROWS[device] * sizes.d_model * dtype.itemsize
        window_bytes = max(1, min((memory - weight_bytes) // 4, enough))
        return replace(
            budget,
            peak_bytes=budget.peak_bytes + window_bytes,
            turn_blocks=turn_blocks,
            window_bytes=window_bytes,
            prefetch=prefetch,
            whole_tables=whole_tables,
        )

    @classmethod
    def _beside(
        cls, weights: int, blocks: int, sizes: Sizes, memory: int, rows: int, dtype: torch.dtype
    ) -> Self:
        quarter = max(0, memory - weights) // 4 // dtype.itemsize
        rows = max(_MIN_BATCH_ROWS, min(quarter // sizes.activations, rows))
        return cls(
            weight_bytes=weights,
            batch_rows=rows,
            cache_rows=quarter // (sizes.keys_and_values * blocks),
            peak_bytes=weights + rows * sizes.activations * dtype.itemsize,
        )
