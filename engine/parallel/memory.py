"""How much memory a model's parts take, from its config alone, and what fits beside them."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import nn

from tailrace.engine.mixing import Mixing
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.kernels.recurrence_layout import TILE_ROWS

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


class BlockCost(NamedTuple):
    """How many numbers one block holds."""

    weights: int
    multiplied: int  # the weights that one token meets, which leaves out the experts that it skips
    cached: int  # what one token leaves in the KV cache
    activations: int  # the most that one row holds while it is inside

    @classmethod
    def of(cls, block: nn.Module, calls: Sequence[Mixing], d_model: int) -> Self:
        weights = multiplied = widest = in_experts = 0
        for module in block.modules():
            for weight in module.parameters(recurse=False):
                weights += weight.numel()
                if "Experts" in type(module).__name__ and weight.ndim > 1:
                    chosen = _experts_per_token(block, module, len(weight))
                    multiplied += weight.numel() // len(weight) * chosen
                    # A row is copied for each of its experts, and so is what each gives back.
                    in_experts = max(in_experts, chosen * 2 * sum(weight.shape[1:]))
                else:
                    multiplied += weight.numel()
                    widest = max([widest, *weight.shape])
        in_recurrence = max((_in_recurrence(call) for call in calls if call.rule), default=0)
        activations = max(4 * widest + in_recurrence, in_experts) + 8 * d_model
        return cls(weights, multiplied, sum(call.size for call in calls), activations)


def _experts_per_token(block: nn.Module, experts: nn.Module, count: int) -> int:
    """Experts that are not told who chose them, as in Llama 4, all run on every row."""
    if len(inspect.signature(experts.forward).parameters) == 1:
        return count
    return min(count, *(getattr(module, "top_k", count) for module in block.modules()))


def _in_recurrence(call: Mixing) -> int:
    """A row's share of a tile's working tensors and states. Those are float32, so count twice."""
    tile = max(TILE_ROWS.values())
    return 2 * (4 * call.size + 5 * call.heads * tile + 4 * math.prod(call.state) // tile)


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How many numbers (not bytes) a model's parts hold."""

    d_model: int
    blocks: tuple[BlockCost, ...]  # they may all differ
    embedding: int
    unembedding: int
    tied: bool  # whether those two are one table
    embedding_on_every_stage: bool  # whether each block takes an input that is made from the token

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Sizes":
        blocks = checkpoint.skeleton.get_submodule(checkpoint.paths.blocks)[: checkpoint.depth]
        return cls(
            d_model=checkpoint.d_model,
            blocks=tuple(
                BlockCost.of(block, checkpoint.mixings[layer], checkpoint.d_model)
                for layer, block in enumerate(blocks, 1)
            ),
            embedding=checkpoint.embedding_weights,
            unembedding=checkpoint.unembedding_weights,
            tied=checkpoint.tied,
            embedding_on_every_stage=checkpoint.structure.arguments_read_tokens,
        )

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def block(self) -> int:
        """The weights of the largest block."""
        return max(block.weights for block in self.blocks)

    @property
    def activations(self) -> int:
        """The most that one row holds while it is inside a block."""
        return max(block.activations for block in self.blocks)

    def weights(self, layers: range) -> int:
        """How many weights the stage that makes `layers` holds. Layer 0 is the embedding."""
        count = sum(block.weights for block in self._blocks(layers))
        embeds = 0 in layers or self.embedding_on_every_stage
        if embeds:
            count += self.embedding
        if self.depth in layers and not (embeds and self.tied):
            count += self.unembedding
        return count

    def multiplied(self, layers: range) -> int:
        """How many weights one token meets in the blocks that make `layers`."""
        return sum(block.multiplied for block in self._blocks(layers))

    def cached(self, layers: range) -> int:
        """What one token leaves in the KV cache of the blocks that make `layers`."""
        return sum(block.cached for block in self._blocks(layers))

    def _blocks(self, layers: range) -> tuple[BlockCost, ...]:
        return self.blocks[max(0, layers.start - 1) : max(0, layers.stop - 1)]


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
        output_bytes = min(quarter, _MAX_OUTPUT_BYTES[device])
        return cls(
            weight_bytes=weight_bytes,
            batch_rows=batch_rows,
            batch_bytes=batch_rows * row_bytes,
            cache_rows=_cache_rows(sizes, stages, quarter, dtype),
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
            cache_rows=_cache_rows(sizes, [range(sizes.depth + 1)], quarter, dtype),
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


def _cache_rows(sizes: Sizes, stages: Sequence[range], room: int, dtype: torch.dtype) -> int:
    """Every stage has the same slots, so the one that keeps the most of a token decides."""
    return room // max(1, *map(sizes.cached, stages)) // dtype.itemsize


def _request_size(batch_rows: int, output_bytes: int, device: str) -> RequestSize:
    return RequestSize(_BATCHES_PER_REQUEST[device] * batch_rows, output_bytes // OUTPUTS_IN_FLIGHT)
