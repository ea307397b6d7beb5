"""How much memory a model's parts take, from its config alone, and what fits beside them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from tailrace.engine.models.build import empty_model
from tailrace.engine.models.checkpoint import Checkpoint

# Past these, a batch is no faster: a CPU's falls out of cache, and a GPU is already full.
_MAX_BATCH_ROWS = {"cpu": 2048, "cuda": 16384}
# Each stage runs one batch behind the stage before it, so a pipeline's are smaller.
_PIPELINE_BATCH_ROWS = {"cpu": 1024, "cuda": 4096}
_MIN_BATCH_ROWS = 16
# Over this many rows, a block computes for longer than a disk takes to give the next one.
_SWEEP_ROWS = {"cpu": 1 << 14, "cuda": 1 << 18}
_MAX_TURN_BLOCKS = 4  # more would only lengthen the wait for the first turn
OUTPUTS_IN_FLIGHT = 3  # one being computed, one being written, and one between
# Enough for the outputs of three full batches of Llama-3-8B at every layer, and a few on a CPU.
_MAX_OUTPUT_BYTES = {"cpu": 2 << 30, "cuda": 16 << 30}
# A request is cut into even batches, so from three batches on each is at least three quarters full.
# On a CPU any shard of a capture is enough.
_BATCHES_PER_REQUEST = {"cpu": 0, "cuda": 3}


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How many numbers (not bytes) a model's parts hold."""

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
        family = checkpoint.family
        weights = list(empty_model(checkpoint).get_submodule(f"{family.blocks}.0").parameters())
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
        """How many weights the stage that makes `layers` holds. Layer 0 is the embedding."""
        count = self.block * len(range(max(1, layers.start), layers.stop))
        if 0 in layers:
            count += self.embedding
        if self.depth in layers and not (0 in layers and self.tied):
            count += self.unembedding
        return count


class RequestSize(NamedTuple):
    """A request should compute at least `tokens`, unless its output would pass `output_bytes`."""

    tokens: int = 0
    output_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class StreamingBudget:
    """How a device is shared between weights that come and go, and the rows that wait for them."""

    turn_blocks: int  # how many blocks are run in one turn
    prefetch: bool  # whether the next turn's weights fit beside this one's
    whole_tables: bool  # whether the embedding and the unembedding fit too
    sweep_bytes: int  # of the rows that wait between turns


@dataclass(frozen=True, kw_only=True)
class Budget:
    """How one device's memory is spent.

    Of what the weights leave, a batch, the prefix cache and the outputs each get a quarter at most,
    and the backward pass an eighth. When weights are streamed, the rows that wait between turns get
    a quarter, which includes their backward pass, and the outputs an eighth.
    """

    weight_bytes: int
    batch_rows: int
    batch_bytes: int
    cache_rows: int
    output_bytes: int  # of all the outputs that are being computed or written
    backward_bytes: int  # of what a forward pass keeps for its gradients
    request_size: RequestSize
    streaming: StreamingBudget | None = None

    @property
    def peak_bytes(self) -> int:
        """The weights, a batch and a sweep. The rest depends on what a job asks for."""
        sweep_bytes = self.streaming.sweep_bytes if self.streaming else 0
        return self.weight_bytes + self.batch_bytes + sweep_bytes

    @classmethod
    def resident(
        cls, sizes: Sizes, stages: Sequence[range], memory: int, device: str, dtype: torch.dtype
    ) -> Self:
        """For devices that each keep one of `stages`."""
        weight_bytes = max(map(sizes.weights, stages)) * dtype.itemsize
        max_rows = (_PIPELINE_BATCH_ROWS if len(stages) > 1 else _MAX_BATCH_ROWS)[device]
        quarter = max(0, memory - weight_bytes) // 4
        row_bytes = sizes.activations * dtype.itemsize
        batch_rows = max(_MIN_BATCH_ROWS, min(quarter // row_bytes, max_rows))
        kv_bytes = sizes.keys_and_values * max(map(len, stages)) * dtype.itemsize
        output_bytes = min(quarter, _MAX_OUTPUT_BYTES[device])
        return cls(
            weight_bytes=weight_bytes,
            batch_rows=batch_rows,
            batch_bytes=batch_rows * row_bytes,
            cache_rows=quarter // kv_bytes,
            output_bytes=output_bytes,
            backward_bytes=quarter // 2,
            request_size=_request_size(batch_rows, output_bytes, device),
        )

    @classmethod
    def streamed(cls, sizes: Sizes, memory: int, device: str, dtype: torch.dtype) -> Self:
        """For a device that holds a few blocks at a time."""
        block_bytes, table_bytes = sizes.block * dtype.itemsize, sizes.embedding * dtype.itemsize
        turn_blocks = max(1, min(memory // 8 // block_bytes, _MAX_TURN_BLOCKS))
        prefetch = 2.5 * block_bytes <= memory
        whole_tables = table_bytes <= (memory - 2 * block_bytes) // 8
        weight_bytes = (2 if prefetch else 1) * turn_blocks * block_bytes
        if whole_tables:
            weight_bytes += table_bytes
        quarter = max(0, memory - weight_bytes) // 4
        row_bytes = sizes.activations * dtype.itemsize
        batch_rows = max(_MIN_BATCH_ROWS, min(quarter // row_bytes, _MAX_BATCH_ROWS[device]))
        enough = _SWEEP_ROWS[device] * sizes.d_model * dtype.itemsize
        output_bytes = min(quarter // 2, _MAX_OUTPUT_BYTES[device])
        return cls(
            weight_bytes=weight_bytes,
            batch_rows=batch_rows,
            batch_bytes=batch_rows * row_bytes,
            cache_rows=quarter // (sizes.keys_and_values * sizes.depth * dtype.itemsize),
            output_bytes=output_bytes,
            backward_bytes=quarter,
            request_size=_request_size(batch_rows, output_bytes, device),
            streaming=StreamingBudget(
                turn_blocks=turn_blocks,
                prefetch=prefetch,
                whole_tables=whole_tables,
                sweep_bytes=max(1, min(quarter, enough)),
            ),
        )


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    """The layers of each stage, and how many times that pipeline is repeated."""

    device_type: str
    dtype: torch.dtype
    stages: list[range]
    replicas: int
    budget: Budget

    @property
    def streams(self) -> bool:
        return self.budget.streaming is not None

    @property
    def n_devices(self) -> int:
        return len(self.stages) * self.replicas

    def device_bytes(self, output_bytes: int) -> int:
        """The most that one device holds, in a job whose outputs come to `output_bytes` in all."""
        outputs = min(self.budget.output_bytes, output_bytes // len(self.stages))
        return self.budget.peak_bytes + outputs


def _request_size(batch_rows: int, output_bytes: int, device: str) -> RequestSize:
    return RequestSize(_BATCHES_PER_REQUEST[device] * batch_rows, output_bytes // OUTPUTS_IN_FLIGHT)
